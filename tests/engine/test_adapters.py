"""Adapters share their base's weights and batch, and each sequence gets what it would get alone."""

import functools
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2_serve.engine.beam_search import BeamSearch
from gpt2_serve.engine.kernels.cpu.kernels import CpuKernels
from gpt2_serve.engine.kernels.cpu.thread_pool import ThreadPool
from gpt2_serve.engine.kernels.reference import ReferenceKernels
from gpt2_serve.engine.model import Model
from gpt2_serve.engine.scoring import NOT_FINITE
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.engine.sizing import EngineOptions, build_engine
from gpt2_serve.engine.step import all_logits
from gpt2_serve.engine.weight_swap import stage_weights
from gpt2_serve.errors import StartupError
from gpt2_serve.models.config import ModelConfig
from gpt2_serve.models.formats.lora import MAX_RANK
from gpt2_serve.sampling_params import SamplingParams
from tests.engine.adapters import random_adapter, with_peft
from tests.models import (
    checkpoint_of,
    draft_itself,
    engine_of,
    oracle_generate,
    oracle_greedy,
    oracle_logits,
    oracle_states,
    random_ids,
    relative_error,
    tiny_model,
    wanting_states,
)

PRECISIONS = ["float32", "float16", "int16", "int8"]
PEFT_OPTIONS = [
    {"r": 8},
    {"r": 5, "target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"c_fc": 1, "c_attn": 18}},
    {"r": 2, "target_modules": ["c_proj"], "layers_to_transform": [1], "alpha_pattern": {"mlp.c_proj": 3}},
]
GREEDY = SamplingParams(temperature=0)


@pytest.fixture(scope="module")
def trained(oracle):
    return [with_peft(oracle, checkpoint_of(oracle).config, **options) for options in PEFT_OPTIONS]


@functools.cache
def wide_model(precision):
    """Its MLP has groups enough that one thread rounds them in the matmul before."""
    return Model(checkpoint_of(tiny_model(n_embd=140, n_head=2, n_inner=800)), CpuKernels(precision))


def sequence_of(adapter, seed=0, length=20, new=6, **options):
    return Sequence(random_ids(length, seed), new, seed=seed, logprobs=203, adapter=adapter, **options)


def results(engine, sequences):
    engine.run(sequences)
    return [(sequence.error, sequence.tokens, sequence.scores) for sequence in sequences]


def test_a_mixed_batch_generates_and_scores_as_peft_does_with_each_adapter(kernels, oracle, trained):
    engine = engine_of(oracle, kernels, max_step_tokens=50)
    pairs = [(oracle, None), *((model, engine.load_adapter(weights)) for model, weights in trained)]
    rows = [
        (model, Sequence(random_ids(21), 5, GREEDY, logprobs=0, score_prompt=scored, adapter=adapter))
        for scored in (False, True)
        for model, adapter in pairs
    ]
    engine.run([sequence for _, sequence in rows])
    assert len({tuple(sequence.generated) for _, sequence in rows}) == len(pairs)
    for model, sequence in rows:
        assert sequence.generated == oracle_greedy(model, random_ids(21), 5)
        expected = oracle_logits(model, sequence.tokens).log_softmax(dim=1).numpy()
        for position, score in sequence.scores.items():
            assert score.logprob == pytest.approx(expected[position - 1, sequence.tokens[position]], abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "precision"), [*((CpuKernels, each) for each in PRECISIONS), (ReferenceKernels, "float16")]
)
def test_an_adapter_is_about_as_close_to_peft_as_its_base_is_to_transformers(
    kind, precision, oracle, trained
):
    engine = engine_of(oracle, kind(precision) if kind is CpuKernels else kind("cpu", precision))

    def error(model, adapter):
        found = all_logits(engine.model, ids := random_ids(150), adapter=adapter)
        return np.abs(found - oracle_logits(model, ids).numpy()).mean()

    for model, weights in trained:
        assert error(model, engine.load_adapter(weights)) < 2 * error(oracle, None)


def test_beams_hidden_states_and_the_logit_lens_match_peft(kernels, oracle, trained):
    engine, (model, weights), ids = engine_of(oracle, kernels), trained[1], random_ids(19)
    adapter, inner = engine.load_adapter(weights), model.get_base_model()
    beams = [Sequence(ids.copy(), 6, SamplingParams(0, num_beams=3), adapter=adapter) for _ in range(3)]
    BeamSearch(beams)
    states = [wanting_states(ids, layer, first=7) for layer in (1, 2)]
    for sequence in states:
        sequence.adapter = adapter
    lens = Sequence(ids, 0, logprobs=0, score_prompt=True, score_layer=1, adapter=adapter)
    engine.add(beams)
    engine.run([sequence_of(None), *states, lens])

    options = {"num_beams": 3, "num_return_sequences": 3, "eos_token_id": None, "pad_token_id": 0}
    assert [beam.generated for beam in beams] == oracle_generate(inner, ids, max_new_tokens=6, **options)
    expected = oracle_states(inner, ids)
    for layer, sequence in enumerate(states, 1):
        assert relative_error(sequence.hidden_states.rows[0], expected[layer][7:]) < 1e-5
    with torch.no_grad():
        logprobs = inner.lm_head(inner.transformer.ln_f(torch.tensor(expected[1]))).log_softmax(dim=1)
    found = [score.logprob for score in lens.scores.values()]
    np.testing.assert_allclose(found, logprobs[range(18), ids[1:]], atol=1e-4)


@settings(max_examples=30)
@given(
    kinds=st.lists(
        st.tuples(st.sampled_from([1, 3, 8, 17, 70, MAX_RANK]), st.sets(st.integers(0, 7), min_size=1)),
        min_size=1,
        max_size=4,
    ),
    # Its adapter, its prompt's length, its new tokens, and whether its prompt is scored.
    rows=st.lists(
        st.tuples(st.integers(0, 4), st.integers(1, 100), st.integers(1, 9), st.booleans()),
        min_size=1,
        max_size=8,
    ),
    budget=st.integers(1, 300),
    threads=st.sampled_from([1, 2, 3, 17]),
    precision=st.sampled_from(PRECISIONS),
)
def test_a_sequence_has_the_same_bits_in_any_company(kinds, rows, budget, threads, precision):
    model = wide_model(precision)

    def engine_with(threads, **options):
        model.kernels.commands.pool = ThreadPool(threads)
        return build_engine(model, EngineOptions(**options))

    def sequences():
        return [
            sequence_of(adapters[which % len(adapters)], seed, length, new, score_prompt=scored)
            for seed, (which, length, new, scored) in enumerate(rows)
        ]

    engine = engine_with(1, max_running_rows=1, prefix_cache_bytes=0)
    weights = (random_adapter(model.config, seed, *kind) for seed, kind in enumerate(kinds))
    adapters = [*map(engine.load_adapter, weights), None]
    alone = [results(engine, [sequence])[0] for sequence in sequences()]
    assert not any(error for error, *_ in alone)
    assert results(draft_itself(engine_with(threads, max_step_tokens=budget)), sequences()) == alone


def test_the_low_bit_copy_drafts_with_each_sequences_adapter():
    engine = draft_itself(build_engine(wide_model("int16"), EngineOptions()))
    if not engine.self_draft:
        pytest.skip("this processor has no copy")
    engine.speculator.drafters = [engine.self_draft]
    adapters = [engine.load_adapter(random_adapter(engine.model.config, n, 8, size=0.5)) for n in range(2)]
    engine.run([sequence_of(adapter, new=100) for adapter in adapters])
    assert engine.counters.accepted > 120  # of 200. Without the adapters, it is under 30


def test_a_prefix_is_reused_only_by_the_very_adapter_that_computed_it(kernels, oracle):
    engine = engine_of(oracle, kernels)
    weights = random_adapter(engine.model.config, 0)

    def reused(adapter):
        engine.run([sequence := sequence_of(adapter, length=40)])
        return sequence.num_reused

    first = engine.load_adapter(weights)
    assert [reused(first), reused(None), reused(first), reused(None)] == [0, 0, 39, 39]
    del first  # so that a later one may get its address
    assert [reused(engine.load_adapter(weights)) for _ in range(3)] == [0, 0, 0]


@pytest.mark.parametrize("size", [1e6, 1e30])
@pytest.mark.parametrize("precision", ["float16", "int16", "reference"])
def test_an_adapter_that_overflows_fails_only_its_own_sequences(precision, size, oracle):
    engine = engine_of(
        oracle, ReferenceKernels("cpu", "float16") if precision == "reference" else CpuKernels(precision)
    )
    good, bad = (engine.load_adapter(random_adapter(engine.model.config, 0, size=s)) for s in (0.2, size))
    failing = [sequence_of(bad), sequence_of(bad, new=0, score_prompt=True)]
    found = results(engine, [sequence_of(good), *failing, sequence_of(None)])[::3]
    assert [sequence.error for sequence in failing] == [NOT_FINITE] * 2
    assert [error for error, *_ in found] == [None, None]
    if engine.kernels.batch_invariant:
        engine.scheduler.pool.clear()  # so they get the blocks that hold NaN
        assert found == results(engine, [sequence_of(good), sequence_of(None)])


def test_factors_far_outside_float16_lose_nothing(oracle):
    engine = engine_of(oracle, CpuKernels("int16"))
    weights = random_adapter(engine.model.config, 0)
    moved = {t: f._replace(down=f.down * 2**40, up=f.up / 2**40) for t, f in weights.factors.items()}
    usual, extreme = map(engine.load_adapter, (weights, weights._replace(factors=moved)))
    assert results(engine, [sequence_of(usual)]) == results(engine, [sequence_of(extreme)])


@pytest.mark.parametrize("precision", ["float16", "int16"])
def test_an_adapter_follows_its_bases_new_weights_and_norms_to_disk_and_back(precision, oracle):
    engine, other = engine_of(oracle, CpuKernels(precision)), tiny_model(seed=1)
    adapter = engine.load_adapter(weights := random_adapter(engine.model.config, 0))
    before = results(engine, [sequence_of(adapter)])
    stage_weights(engine, checkpoint_of(other)).commit()
    engine.kernels.commands.weights.swap_out()
    meanwhile = engine.load_adapter(weights)
    engine.kernels.commands.weights.swap_in()
    fresh = engine_of(other, CpuKernels(precision))
    expected = results(fresh, [sequence_of(fresh.load_adapter(weights))])
    assert results(engine, [sequence_of(adapter), sequence_of(meanwhile)]) == 2 * expected
    assert results(fresh, [sequence_of(adapter)]) == expected != before


def test_an_adapter_runs_on_no_other_kind_of_engine(oracle):
    engine = engine_of(oracle, CpuKernels("int16"))
    weights = random_adapter(engine.model.config, 0)
    for other in (
        engine_of(oracle, CpuKernels("float32")),
        build_engine(wide_model("int16"), EngineOptions()),
    ):
        other.run([sequence := sequence_of(engine.load_adapter(weights))])
        assert sequence.error == "adapter 'random 0' was loaded for another kind of engine"
    with pytest.raises(StartupError, match=r"'random 0' was read for .*width=57.* has .*width=140"):
        other.load_adapter(weights)


def test_adapters_come_and_go_on_another_thread_and_the_engine_keeps_none(oracle):
    engine = draft_itself(engine_of(oracle, CpuKernels("int16", threads=2)))
    weights = [random_adapter(engine.model.config, seed) for seed in range(12)]
    expected = results(engine, [sequence_of(engine.load_adapter(each)) for each in weights])
    found, memories = [], []
    gc.disable()
    try:
        with ThreadPoolExecutor(1) as loader:
            for adapter in loader.map(engine.load_adapter, weights):
                memories.append(weakref.ref(adapter.stored.memory))
                found += results(engine, [sequence_of(adapter)])
        del adapter
        assert not any(memory() is not None for memory in memories)
    finally:
        gc.enable()
    assert found == expected


@pytest.mark.parametrize(("precision", "itemsize"), [("int16", 2), ("float32", 4)])
@pytest.mark.parametrize("rank", [1, 8])
def test_an_adapter_of_gpt2_takes_little_more_memory_than_its_values(precision, itemsize, rank):
    weights = random_adapter(ModelConfig(), 0, rank, range(0, 48, 4))
    values = 12 * rank * (768 + 2304)
    assert 0 < CpuKernels(precision).store_adapter(weights).nbytes - itemsize * values < 2500
