"""What is reused between sequences, on every set of kernels. test_same_bits.py shows that no bit changes."""

import pytest

from gpt2_serve.engine.sequence import Priority, Sequence
from gpt2_serve.sampling_params import SamplingParams
from tests.models import engine_of, oracle_greedy, random_ids, tiny_model

TEXT = random_ids(100)


@pytest.fixture(scope="module")
def oracle():
    return tiny_model()


@pytest.fixture
def engine(oracle, kernels):
    return engine_of(oracle, kernels)


def greedy(ids, new=2, **options):
    return Sequence(list(ids), new, SamplingParams(temperature=0), **options)


def test_a_later_prompt_skips_the_full_blocks_that_it_shares(engine, oracle):
    engine.run([greedy(TEXT[:60])])
    engine.release_memory()
    engine.run([later := greedy(TEXT[:40] + TEXT[70:])])
    assert (later.num_reused, engine.counters.tokens) == (32, 61 + 71 - 32)
    assert later.generated == oracle_greedy(oracle, TEXT[:40] + TEXT[70:], 2)


@pytest.mark.parametrize("length", [5, 17, 40])
def test_choices_read_their_prompt_once(engine, oracle, length):
    engine.add(choices := [greedy(TEXT[:length], choice=i) for i in range(4)])
    engine.run([])
    assert engine.counters.tokens == length - 1 + 4 * 2
    assert [choice.generated for choice in choices] == [oracle_greedy(oracle, TEXT[:length], 2)] * 4


def test_a_text_can_be_continued_from_what_was_generated(engine):
    engine.run([first := greedy(TEXT[:3], 15)])
    engine.run([second := greedy(first.tokens)])
    assert second.num_reused == 16


def test_nothing_is_shared_between_owners_or_when_it_is_off(engine, oracle, kernels):
    off = engine_of(oracle, kernels, prefix_cache_bytes=0)
    for each, owners in ((engine, "ab"), (off, "aa")):
        each.run(rows := [greedy(TEXT[:20], cache_salt=owner) for owner in owners])
        assert [row.num_reused for row in rows] == [0, 0]


def test_a_context_is_reused_but_no_token_that_is_scored(engine):
    rows = [Sequence(TEXT[:50], 0, score_prompt=True, first_scored=first) for first in (36, 36, 1)]
    engine.run(rows)
    assert [(row.num_reused, len(row.scores)) for row in rows] == [(0, 14), (35, 14), (0, 49)]


def test_a_choice_does_not_wait_for_one_that_was_cancelled_or_for_queued_work(oracle, kernels):
    engine = engine_of(oracle, kernels, max_step_tokens=16)
    engine.add([greedy(TEXT[:40], priority=Priority.QUEUED)])
    engine.step()
    engine.add([first := greedy(TEXT[:40]), second := greedy(TEXT[:40])])
    assert engine.step() == [first]
    first.error = "cancelled"
    assert engine.step() == [second]
    assert (second.num_reused, second.generated) == (32, oracle_greedy(oracle, TEXT[:40], 1))
