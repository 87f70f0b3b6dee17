"""When drafts are made, and what they cost. That they change no bit is in test_same_bits.py."""

import numpy as np
import pytest

from gpt2_serve.engine.kernels.cpu.kernels import CpuKernels
from gpt2_serve.engine.load import load_engine
from gpt2_serve.engine.sequence import Priority, Sequence
from gpt2_serve.engine.sizing import EngineOptions
from gpt2_serve.sampling_params import SamplingParams
from tests.models import FREE_ROWS, checkpoint_of, engine_of, lookups, oracle_greedy, random_ids

GREEDY = SamplingParams(temperature=0)
LOOP = [5, 6, 7] * 5


def drafts(step_seconds, *sequences):
    lookups(step_seconds).propose(list(sequences))
    return [sequence.draft for sequence in sequences]


def speculating(oracle, **options):
    engine = engine_of(oracle, CpuKernels("float16"), **options)
    engine.speculator = lookups()
    return engine


def test_a_draft_continues_the_latest_of_the_longest_matches():
    (draft,) = drafts(FREE_ROWS, Sequence([1, 2, 3, 8, 1, 2, 3, 9, 4, 3, 7, 1, 2, 3], 99, GREEDY))
    assert draft[:3] == [9, 4, 3]
    assert drafts(FREE_ROWS, Sequence([1, 2, 3], 99, GREEDY)) == [[]]


def test_a_draft_goes_round_a_loop_and_stays_within_the_answer():
    assert drafts(FREE_ROWS, Sequence(list(LOOP), 6, GREEDY)) == [[5, 6, 7, 5, 6]]
    assert drafts(FREE_ROWS, Sequence(list(LOOP), 1, GREEDY)) == [[]]


def test_rows_are_drafted_only_while_they_cost_less_than_they_gain():
    def count(step_seconds, sequences=1):
        return sum(
            map(len, drafts(step_seconds, *(Sequence(list(LOOP), 99, GREEDY) for _ in range(sequences))))
        )

    knee_at_four = {1: 4, 4: 4, 16: 16}
    assert [count(knee_at_four, sequences) for sequences in (1, 3, 4, 16, 40)] == [3, 1, 0, 0, 0]
    assert count({1: 1, 16: 16}) == 0
    assert count(FREE_ROWS, 2) == 14


def test_less_urgent_work_gets_no_draft_beside_a_live_stream():
    live, queued = (
        Sequence(list(LOOP), 3, GREEDY, priority=priority) for priority in (Priority.LIVE, Priority.QUEUED)
    )
    assert drafts(FREE_ROWS, live, queued) == [[5, 6], []]


def test_it_backs_off_from_wrong_guesses_and_returns_when_they_come_right():
    speculator, sequence, sizes = lookups(), Sequence([0], 999, GREEDY), []
    # 0 is followed by a new token each time, and in the end always by 1.
    for token in [token for new in range(2, 42) for token in (new, 0)] + [1, 0] * 20:
        sequence.tokens.append(token)
        speculator.propose([sequence])
        sizes.append(len(sequence.draft))
        sequence.draft = []
    assert any(sizes[:10])
    assert not any(sizes[20:80])
    assert sizes[-1] == 15


def test_it_saves_steps_and_counts_its_drafts(oracle):
    engine, sequence = speculating(oracle), Sequence(random_ids(9), 100, GREEDY)
    engine.run([sequence])
    counters = engine.counters
    assert sequence.generated == oracle_greedy(oracle, random_ids(9), 100)
    assert counters.steps + counters.accepted == counters.generated == 100
    assert counters.drafted > counters.accepted > 0
    assert engine.scheduler.num_free_blocks == engine.scheduler.num_blocks


def test_a_rejected_token_that_overflows_fails_nothing(oracle):
    kernels, expected = CpuKernels("float16"), oracle_greedy(oracle, [1, 2], 9)
    embedding = kernels.embedding
    kernels.embedding = lambda tokens, positions: embedding(
        np.where(np.arange(len(tokens))[:, None] == 13, np.float32(3e38), tokens), positions
    )
    engine, sequence = engine_of(oracle, kernels), Sequence([1, 2], 9, GREEDY)
    engine.add([sequence])
    engine.step()
    sequence.draft = [13]
    engine.step()
    assert (sequence.num_generated, sequence.may_draft) == (1, False)
    engine.run([])
    assert (sequence.error, sequence.generated) == (None, expected)


def test_a_step_that_fails_is_run_again_without_its_drafts(oracle):
    engine, sequence = speculating(oracle), Sequence(random_ids(9), 60, GREEDY)
    sample, failures = engine.kernels.sample, []

    def one_row_only(logits, rows, size):
        if logits.rows > 1:
            failures.append(logits.rows)
            raise MemoryError
        return sample(logits, rows, size)

    engine.kernels.sample = one_row_only
    engine.run([sequence])
    assert failures
    assert sequence.generated == oracle_greedy(oracle, random_ids(9), 60)


@pytest.mark.parametrize(
    ("options", "on"),
    [
        ({}, True),
        ({"max_running_rows": 1, "max_step_tokens": 1}, True),
        ({"speculation": False}, False),
        ({"kernels": "reference"}, False),
    ],
    ids=str,
)
def test_it_is_on_by_default_where_it_can_change_no_bit(oracle, options, on):
    engine = load_engine(checkpoint_of(oracle), EngineOptions("cpu", **options))
    assert (engine.speculator is not None) == on
    assert (engine.counters.steps, engine.scheduler.idle) == (0, True)
