"""The model's low-bit copy, and when it drafts. That it changes no bit is in test_same_bits.py."""

import math
from dataclasses import replace

import numpy as np
import pytest

from gpt2_serve.engine import load, self_draft
from gpt2_serve.engine.kernels.cpu import draft
from gpt2_serve.engine.kernels.cpu.formats import WeightFormat
from gpt2_serve.engine.kernels.cpu.host import LANES, TARGET
from gpt2_serve.engine.kernels.cpu.kernels import CpuKernels
from gpt2_serve.engine.kernels.folded_head import FoldedHead
from gpt2_serve.engine.sampler import Sampler
from gpt2_serve.engine.sequence import Priority, Sequence
from gpt2_serve.engine.sizing import EngineOptions
from gpt2_serve.sampling_params import SamplingParams
from tests.engine.gumbel import random_keys, set_keys
from tests.engine.targets import runnable_targets
from tests.models import checkpoint_of, draft_itself, engine_of, lookups, random_ids

pytestmark = pytest.mark.skipif(TARGET.arm and TARGET.dot_product == "plain", reason="it has no copy")

GREEDY = SamplingParams(0)
INPUTS, VOCABULARY = 256 + 123, 3000  # a whole group, and a padded one
TARGETS = [each for each in runnable_targets() if draft.formats_for(WeightFormat("int8", *each.values))]
# AMX's layout is read by the register tile too.
LAYOUTS = [pytest.param(replace(TARGET, amx=True, winograd=False), id="AMX's")] * (
    TARGET.dot_product == "vnni"
)


def both_ways(precision, target=TARGET, threads=1, rows=5):
    """Returns the model's and the copy's outputs, of a layer and then of a head."""
    kernels, random = (
        CpuKernels(precision, threads, target=replace(target, amx=False)),
        np.random.default_rng(0),
    )
    kernels._format = replace(kernels._format, target=target)
    weight, zeros = random.standard_normal((INPUTS, VOCABULARY), np.float32), np.zeros(VOCABULARY, np.float32)
    layers = (
        kernels.linear(weight, zeros, "linear"),
        kernels.head(FoldedHead(weight, zeros, weight[:, 0]), 1e-5),
    )
    kernels.low_bit_copy().make()
    x = kernels.commands.buffer(rows, 384)
    x.view()[:] = np.pad(random.standard_normal((rows, INPUTS)), [(0, 0), (0, 384 - INPUTS)])
    found = []
    for layer in layers:
        for kernels.commands.drafting in (False, True):
            found.append(kernels.read(layer(x))[:, :VOCABULARY])
    return found


@pytest.mark.parametrize("precision", draft.BITS)
def test_the_copy_errs_no_more_than_its_bits_must(precision):
    exact, copied, *_ = both_ways(precision)
    least = math.sqrt(draft.ERRORS[draft.BITS[precision][0] - 2])
    assert 0.8 * least < np.std(copied - exact) / np.std(exact) < 1.1 * least
    assert np.vdot(copied, exact) / np.vdot(exact, exact) == pytest.approx(1, abs=0.005)


@pytest.mark.parametrize("precision", draft.BITS)
def test_the_likeliest_logits_are_the_models_own(precision):
    *_, exact, copied = both_ways(precision)
    same = exact == copied
    assert np.take_along_axis(same, np.argsort(-exact)[:, :3], 1).all()
    assert same.sum(axis=1).tolist() == pytest.approx(
        [draft.SHORTLISTS * draft.SHORTLIST_STRIPS * LANES] * 5, abs=9
    )


@pytest.mark.parametrize("target", TARGETS + LAYOUTS)
@pytest.mark.parametrize("precision", draft.BITS)
def test_each_instruction_and_layout_gives_the_same_copy(precision, target):
    np.testing.assert_array_equal(both_ways(precision, target, rows=3), both_ways(precision, rows=3))


def test_threads_that_share_a_panel_of_the_copy_agree_with_one():
    np.testing.assert_array_equal(both_ways("int16", threads=100, rows=1), both_ways("int16", rows=1))


@pytest.mark.parametrize("threads", [1, 9])
@pytest.mark.parametrize("temperature", [0, 0.5])
def test_a_pick_holds_while_its_logit_falls_by_less_than_its_margin(temperature, threads):
    kernels, logits = CpuKernels("int16", threads), np.random.default_rng(0).normal(size=256) * 2

    def pick(logits, key):
        rows = set_keys(Sampler(256).pack([Sequence([0], 1, SamplingParams(temperature))]), [key])
        (array := kernels.commands.buffer(1, 256)).view()[:] = logits
        tokens, margins = kernels._queue_picks(array, rows, 256)
        kernels.finish()
        return tokens[0], margins[0]

    for key in random_keys(5):
        token, margin = pick(logits, key)
        lowered = [logits - (np.arange(256) == token) * (margin + more) for more in (-1e-3, 1e-3)]
        assert [pick(each, key)[0] == token for each in lowered] == [True, False]


def texts(engine, lengths=(60,), **options):
    engine.run(sequences := [Sequence(random_ids(9), n, seed=n, **options) for n in lengths])
    assert not any(sequence.error for sequence in sequences)
    return [sequence.generated for sequence in sequences]


@pytest.fixture
def engine(oracle):
    """Its copy is not yet made, and would cost a tenth of a step."""
    engine = engine_of(oracle, CpuKernels("int16"))
    engine.speculator, copy = lookups(), engine.kernels.low_bit_copy()
    copy.share = 0.1 - self_draft.DRAFT_OVERHEAD
    engine.draft_with(copy)
    engine.self_draft.learn_cost = lambda *_: None
    return engine


@pytest.fixture(scope="module")
def expected(oracle):
    return texts(engine_of(oracle, CpuKernels("int16")))


def test_the_copy_is_made_for_a_long_generation_and_not_for_a_short_one(engine, monkeypatch):
    monkeypatch.setattr(self_draft, "LEAST_USEFUL_STEPS", 130)
    engine.run([Sequence(random_ids(50), 0, logprobs=0, score_prompt=True)])
    assert not engine.self_draft.is_due
    texts(engine)
    assert (engine.self_draft.is_due, engine.self_draft.held_bytes) == (True, 0)
    texts(engine, [100])
    assert engine.self_draft.held_bytes > 0
    assert engine.counters.accepted > 40


def test_the_copy_may_go_and_come_back_in_the_middle_of_a_draft(engine, expected):
    engine.make_draft()
    extend, calls = engine.self_draft.extend, []

    def interrupted(sequences):
        calls.append(engine.self_draft.copy.is_made)
        if len(calls) % 7 == 0:  # as another thread would, just after the drafter has looked
            engine.self_draft.copy.release()
            engine.self_draft.copy.is_made = True
        elif len(calls) % 7 == 1:
            engine.make_draft()
        return extend(sequences)

    engine.self_draft.extend = interrupted
    assert texts(engine) == expected
    assert len(calls) > 20


def test_it_drafts_as_well_after_the_cache_is_replaced(oracle, expected):
    engine, accepted = draft_itself(engine_of(oracle, CpuKernels("int16"))), []
    for _ in range(2):
        assert texts(engine) == expected
        accepted.append(engine.counters.accepted - sum(accepted))
        engine.release_memory()
    assert accepted[0] == accepted[1] > 30


@pytest.mark.parametrize("part", ["make", "record"])
def test_a_copy_with_no_memory_fails_no_request(engine, expected, part, caplog):
    def fail(*_):
        raise MemoryError

    setattr(engine.self_draft.copy, part, fail)
    engine.make_draft()
    assert texts(engine) == expected
    assert caplog.text.count("draft is given up") == 1
    assert engine.self_draft.held_bytes == 0


def drafts(engine, *sequences):
    """Returns the drafts of the step after the prompts'."""
    engine.make_draft()
    engine.add(list(sequences))
    engine.step()
    engine.speculator.propose(list(sequences))
    return [sequence.draft for sequence in sequences]


def test_each_sequence_uses_the_drafter_that_pays(engine):
    looping = Sequence([5] * 30, 7, replace(GREEDY, logit_bias=((5, 100.0),)))
    engine.self_draft.cost = lambda _: 0.02
    run, copied = engine.self_draft._runner.run, set()
    engine.self_draft._runner.run = lambda sequences: copied.update(sequences) or run(sequences)
    loop, own = drafts(engine, looping, fresh := Sequence(list(range(9)), 40))
    assert (set(loop), copied) == ({5}, {fresh})
    assert own


def test_a_draft_ends_at_a_close_call(engine):
    def length(margin):
        engine.self_draft._runner.run = lambda _: (np.array([1]), np.array([margin]))
        (found,) = drafts(engine, sequence := Sequence(list(range(9)), 40))
        sequence.error = "cancelled"
        return len(found)

    assert length(0.0) < 3 < 10 < length(5.0)


def test_lookup_takes_over_a_draft_that_repeats_the_text(engine):
    sequence, guesses = Sequence(list(range(30)), 40, replace(GREEDY, logit_bias=((99, 100.0),))), []
    engine.self_draft.cost = lambda _: 0.4
    engine.self_draft._runner.run = lambda _: (
        guesses.append(len(guesses)) or (np.array(guesses[-1:]), np.array([5.0]))
    )
    (found,) = drafts(engine, sequence)
    assert found == list(range(len(found)))
    assert len(guesses) < 4 < 10 < len(found)


def test_a_copy_that_keeps_guessing_wrong_is_left_alone(engine, expected):
    guesses = []
    engine.self_draft.cost = lambda _: 0.6
    engine.self_draft._runner.run = lambda s: (
        guesses.append(s[0].num_generated) or (np.array([0]), np.array([5.0]))
    )
    engine.make_draft()
    assert texts(engine) == expected
    assert 0 < max(guesses) < 20


def test_a_copy_that_proves_slow_is_left_alone_and_later_tried_again(engine):
    drafter, sequences = engine.self_draft, [Sequence([0], 9)]
    for _ in range(40):
        drafter._guess_s = 2.0
        type(drafter).learn_cost(drafter, 1, 3, 1.0)
    assert drafts(engine, Sequence(list(range(9)), 40)) == [[]]
    assert [drafter.cost(sequences) for _ in range(1000)][-1] < 0.2


def test_no_request_waits_for_the_copy(engine):
    """Neither one that has just arrived, nor one beside it that can take no drafts."""
    pair = Sequence(list(range(9)), 40), Sequence(list(range(9)), 40, may_draft=False)
    assert drafts(engine, *pair) == [[], []]
    pair[1].error = "cancelled"
    engine.interrupt_for(Priority.LIVE)
    engine.speculator.propose([pair[0]])
    assert pair[0].draft == []
    engine.forget_interruptions()
    for engine.scheduler.yields in (True, False):  # to another model
        engine.speculator.propose([pair[0]])
        assert bool(pair[0].draft) != engine.scheduler.yields


@pytest.mark.parametrize(
    ("options", "least", "has_copy"),
    [
        ({}, 0, True),
        ({}, 10**6, False),
        ({"speculation": False}, 0, False),
        ({"precision": "float16"}, 0, False),
    ],
    ids=str,
)
def test_a_large_model_in_integers_has_a_copy(oracle, monkeypatch, options, least, has_copy):
    monkeypatch.setattr(load, "LEAST_DRAFTED_WEIGHTS", least)
    engine = load.load_engine(checkpoint_of(oracle), EngineOptions("cpu", **options))
    assert (engine.self_draft is not None) == has_copy
