"""No flow of other work holds up a request that is waiting for blocks. The scheduler runs with no model."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2_serve.engine.beam_search import BeamSearch, NextTokens
from gpt2_serve.engine.scheduler import Scheduler
from gpt2_serve.engine.sequence import HiddenStates, Priority, Sequence
from gpt2_serve.sampling_params import SamplingParams


def beams(length, new):
    leader = Sequence([0] * length, new, SamplingParams(num_beams=2))
    return BeamSearch([leader]).leader


KINDS = {
    "completion": lambda length, new: Sequence([0] * length, new),
    "beams": beams,
    "echo": lambda length, _: Sequence([0] * length, 0, score_prompt=True),
    "window": lambda length, _: Sequence([0] * length, 0, score_prompt=True, priority=Priority.SCORING),
    "states": lambda length, _: Sequence(
        [0] * length, 0, priority=Priority.SCORING, hidden_states=HiddenStates((0,), 0, length)
    ),
    "queued": lambda length, new: Sequence([0] * length, new, priority=Priority.QUEUED),
    "queued window": lambda length, _: Sequence([0] * length, 0, priority=Priority.QUEUED),
}


def step(scheduler):
    plan = scheduler.schedule()
    for row, count in plan:
        row.num_computed += count
        if row.num_computed < len(row.tokens):
            continue
        if search := row.search:
            if search.offer(row, NextTokens([(i, -i, -i) for i in range(search.num_top)], [])):
                search.advance([])
            continue
        row.tokens += [0] * bool(row.max_tokens)
        if row.num_generated == row.max_tokens:
            row.finish_reason = "length"
    return dict(plan)


def steps_to_start(scheduler, sequence, most, arrivals=lambda: ()):
    for count in range(most):
        if sequence in step(scheduler):
            return count
        for request in arrivals():
            scheduler.add(request)
    pytest.fail(f"it had not started after {most} steps")


@pytest.mark.parametrize("kind", ["window", "states"])
@pytest.mark.parametrize("requests", [1, 200])
def test_a_live_request_waits_for_no_more_than_one_window_that_has_yet_to_start(kind, requests):
    scheduler = Scheduler(80, 8, 256)
    for _ in range(requests):
        scheduler.add([KINDS[kind](300, 0) for _ in range(200 // requests)])
    step(scheduler)
    scheduler.add([live := KINDS["completion"](20, 1000)])
    assert steps_to_start(scheduler, live, 300) <= 3


@pytest.mark.parametrize("kind", ["completion", "echo", "window"])
def test_a_sequence_passes_only_if_its_prompt_too_would_be_read_in_time(kind):
    scheduler = Scheduler(100, 8, 64)
    scheduler.add([KINDS["completion"](630, 8)])
    for _ in range(10):
        step(scheduler)
    scheduler.add([live := KINDS["completion"](20, 1000)])
    scheduler.add([long := KINDS[kind](900, 1)])
    scheduler.add([short := KINDS[kind](10, 1)])
    assert steps_to_start(scheduler, live, 99) == 7
    assert (short.done, long.done) == (True, False)


SHAPES = st.tuples(st.sampled_from(list(KINDS)), st.integers(1, 100), st.integers(1, 8))


@settings(max_examples=150)
@given(
    running=st.lists(SHAPES, max_size=3),
    flow=st.lists(SHAPES, min_size=1, max_size=3),
    kind=st.sampled_from(["completion", "beams", "echo", "window", "states"]),
    length=st.integers(100, 150),
    max_rows=st.integers(2, 6),
    budget=st.sampled_from([32, 64, 256]),
    yields=st.booleans(),
)
def test_a_wait_is_bounded_by_the_work_that_came_before(
    running, flow, kind, length, max_rows, budget, yields
):
    scheduler = Scheduler(14, max_rows, budget)
    scheduler.yields = yields  # as beside another model's more urgent work
    for name, *sizes in running:
        scheduler.add([KINDS[name](*sizes)])
        step(scheduler)
    scheduler.add([waiting := KINDS[kind](length, 4)])
    newest = {}

    def arrivals():
        """Keeps a request of each shape waiting, for ever."""
        for index, (name, *sizes) in enumerate(flow):
            if index not in newest or newest[index].num_computed or newest[index].done:
                newest[index] = KINDS[name](*sizes)
                yield [newest[index], KINDS[name](*sizes)][::-1]

    # At worst, each runs alone on the smallest budget, and then so does the last of each shape to pass it.
    least = budget // (16 if yields else 4)
    steps_to_start(
        scheduler, waiting, 2 + sum(n // least + 1 + 2 * new for _, n, new in running + flow), arrivals
    )
