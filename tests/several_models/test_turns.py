"""How engines share the one thread's time."""

from collections import Counter
from types import SimpleNamespace

import pytest

from gpt2_serve.engine.scheduler import Scheduler
from gpt2_serve.engine.sequence import Priority, Sequence
from gpt2_serve.services.generator.engine_thread import LARGE_COST, QUEUED_COST, Turns


class Engine(SimpleNamespace):
    __hash__, __eq__ = object.__hash__, object.__eq__

    def __init__(self, step_s, priority=Priority.LIVE):
        super().__init__(step_s=step_s, idle=False, is_held=False, scheduler=Scheduler(100, 8, 64))
        self.scheduler.add([Sequence([0] * 200, 1, priority=priority)])


def run(turns, steps):
    seconds = Counter()
    for _ in range(steps):
        engine = turns.next()
        turns.charge(engine, engine.step_s)
        seconds[engine] += engine.step_s
    return seconds


def joined(*engines):
    turns = Turns()
    for engine in engines:
        turns.join(engine)
    return turns


def test_a_model_with_long_steps_gets_no_more_time_than_one_with_short_ones():
    quick, slow = Engine(1), Engine(20)
    seconds = run(joined(quick, slow), 2100)
    assert seconds[quick] == pytest.approx(seconds[slow], rel=0.02)


def test_a_model_that_comes_late_has_saved_no_time():
    early, late = Engine(1), Engine(1)
    run(turns := joined(early), 1000)
    turns.join(late)
    assert run(turns, 10) == {early: 5, late: 5}


def test_queued_work_has_short_steps_and_little_time_beside_a_stream_unless_it_is_being_drained():
    live, queued = Engine(1), Engine(1, Priority.QUEUED)
    turns = joined(live, queued)
    assert run(turns, 10 * (QUEUED_COST + 1))[queued] == 10
    assert [count for _, count in queued.scheduler.schedule()] == [16]
    assert [count for _, count in live.scheduler.schedule()] == [64]
    queued.scheduler.draining = True
    assert run(turns, 100)[queued] >= 49


def test_a_model_with_only_large_requests_gives_way_to_anothers_newcomer():
    large, other = Engine(1), Engine(1)
    other.scheduler.add([Sequence([0], 8)])
    for engine in (large, other):
        engine.scheduler.schedule()
    assert run(joined(large, other), 10 * (LARGE_COST + 1))[large] == 10


def test_a_model_that_waits_for_a_callback_takes_no_time_from_another():
    held, other = Engine(0.001), Engine(1, Priority.SCORING)
    held.is_held = True
    turns = joined(held, other)
    assert run(turns, 100)[other] == 50
    assert (held.may_wait, other.scheduler.yields) == (False, False)
