"""Random weights of GPT-2's real shapes, on a real card."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import triton
from transformers import GPT2Config, GPT2LMHeadModel

from gpt2_serve.engine.load import load_engine
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.engine.sizing import EngineOptions, SharedDevice, graph_bytes
from gpt2_serve.sampling_params import SamplingParams
from tests.cuda import DEVICE
from tests.engine.adapters import random_adapter
from tests.engine.alibi import alibi_checkpoint, plain_logits
from tests.models import (
    all_logits,
    checkpoint_of,
    oracle_logits,
    oracle_states,
    random_ids,
    relative_error,
    wanting_states,
)

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(DEVICE.type != "cuda", reason="there is no CUDA device")]


@pytest.fixture(
    scope="module",
    params=[{}, {"n_embd": 1600, "n_head": 25, "n_layer": 4}, None],
    ids=["small", "as wide as XL", "ALiBi"],
)
def pair(request):
    """Gives a function from ids to the right logits, and an engine."""
    if request.param is None:
        checkpoint = alibi_checkpoint(n_head=12, n_embd=768, vocab_size=50257, n_positions=2048)
        oracle = partial(plain_logits, checkpoint)
    else:
        torch.manual_seed(0)
        model = GPT2LMHeadModel(GPT2Config(**request.param)).eval()
        checkpoint, oracle = checkpoint_of(model), partial(oracle_logits, model)
    # With no prefix cache, so that a prompt that comes again is computed again.
    options = EngineOptions("cuda", gpus_per_replica=0.4, prefix_cache_bytes=0)
    with contextlib.closing(load_engine(checkpoint, options)) as engine:
        yield oracle, engine


def generate(engine, rows, adapters=(None,)):
    sampling = SamplingParams(temperature=0.9, top_k=200, top_p=0.9, repetition_penalty=1.2)
    sequences = [
        Sequence(random_ids(3 + 7 * (i % 40), i, 50257), 5 + i % 20, sampling, i, logprobs=2) for i in rows
    ]
    for row, sequence in zip(rows, sequences, strict=True):
        sequence.adapter = adapters[row % len(adapters)]
    engine.run(sequences)
    assert [sequence.error for sequence in sequences] == [None] * len(rows)
    return [
        (sequence.tokens, [score.logprob for score in sequence.scores.values()]) for sequence in sequences
    ]


def generate_with_arrivals(engine):
    """Prompts of many lengths join rows that decode. No option here makes the host wait for a step."""
    sequences = [
        Sequence(random_ids(1 + 37 * i % 500, i, 50257), 3 + i % 25, SamplingParams(top_p=0.95), i)
        for i in range(120)
    ]
    for start in range(0, len(sequences), 3):
        engine.add(sequences[start : start + 3])
        engine.step()
    engine.run([])
    assert [sequence.error for sequence in sequences] == [None] * len(sequences)
    return [sequence.tokens for sequence in sequences]


def skip_on_cublas(engine):
    if engine.kernels.name.endswith("cublas"):
        pytest.skip("this card makes no such promise")


def test_the_fastest_path_passes_its_checks(pair):
    _, engine = pair
    assert [warning for warning in engine.warnings if " tile" not in warning] == []
    assert engine.kernels.name.startswith("triton")
    assert engine.graphs is not None
    assert engine.overlap


def test_every_tile_gives_the_same_bits(pair):
    """On Hopper the largest takes wgmma. If this alone fails, answers are right, and prefill is slower."""
    assert [warning for warning in pair[1].warnings if " tile" in warning] == []


def test_nothing_is_compiled_after_the_start(pair, monkeypatch):
    _, engine = pair
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **given: compiled.append(given["repr"])
    )
    generate(engine, range(300))
    generate(engine, range(99), [engine.load_adapter(random_adapter(engine.model.config, 0, size=0.02))])
    generate_with_arrivals(engine)
    engine.run([Sequence(random_ids(1024, i, 50257), 0, score_prompt=True, detailed=i > 0) for i in range(2)])
    engine.run([wanting_states(random_ids(99, i, 50257), i) for i in (1, engine.model.config.n_layer)])
    assert compiled == []


def test_a_whole_context_matches_its_oracle(pair):
    oracle, engine = pair
    ids = random_ids(context := engine.model.config.n_positions, vocab_size=50257)
    expected = oracle(ids).double().log_softmax(dim=1)
    found = all_logits(engine.model, ids, cuts=[context - 24, context - 1]).double().log_softmax(dim=1)
    assert (expected.exp() * (expected - found)).sum(dim=1).mean() < 1e-5


def test_a_long_sequence_decodes_with_the_bits_of_its_prefill(pair):
    """Programs share each decoding row's attention, so a race among them would show here."""
    _, engine = pair
    skip_on_cublas(engine)
    ids = random_ids(context := engine.model.config.n_positions, vocab_size=50257)
    assert torch.equal(all_logits(engine.model, ids, cuts=range(500, context)), all_logits(engine.model, ids))


def test_variances_and_alternatives_match_the_oracle(pair):
    oracle, engine = pair
    ids = random_ids(200, vocab_size=50257)
    engine.run([sequence := Sequence(ids, 0, logprobs=100, score_prompt=True, detailed=True)])
    table = oracle(ids)[:-1].double().log_softmax(dim=1)
    variances = (table.exp() * table**2).sum(dim=1) - (table.exp() * table).sum(dim=1) ** 2
    scores = list(sequence.scores.values())
    assert [score.variance for score in scores] == pytest.approx(variances.tolist(), rel=0.02)
    top = torch.tensor([[logprob for _, logprob in score.top] for score in scores])
    assert (top - table.topk(100).values).abs().max() < 0.05


def test_a_row_has_the_same_bits_alone_and_in_a_crowd(pair):
    _, engine = pair
    skip_on_cublas(engine)
    crowd = generate(engine, range(300))
    assert [generate(engine, [i])[0] for i in (0, 19, 299)] == [crowd[i] for i in (0, 19, 299)]


def test_an_adapter_has_the_same_bits_alone_and_among_others_and_leaves_the_base_its_own(pair, monkeypatch):
    _, engine = pair
    skip_on_cublas(engine)
    kinds = [(8, None), (40, [1, 2, 7]), (1, [0, 4]), (256, [3])]
    weights = (random_adapter(engine.model.config, i, *kind, size=0.02) for i, kind in enumerate(kinds))
    adapters = [None, *map(engine.load_adapter, weights)]
    monkeypatch.setattr(engine.kernels, "prepare", None)  # which an eager step would call
    crowd, base = generate(engine, range(300), adapters), generate(engine, range(300))
    rows = (0, 6, 22, 38, 299)
    assert [generate(engine, [i], adapters)[0] for i in rows] == [crowd[i] for i in rows]
    assert [own == other for own, other in zip(crowd, base, strict=True)] == [i % 5 == 0 for i in range(300)]


def test_overlapped_graphs_of_mixed_steps_give_the_tokens_of_serial_eager_steps(pair, monkeypatch):
    _, engine = pair
    skip_on_cublas(engine)
    with monkeypatch.context() as patch:
        patch.setattr(engine.kernels, "prepare", None)  # which an eager step would call
        found = generate_with_arrivals(engine)
    monkeypatch.setattr(engine, "overlap", False)
    monkeypatch.setattr(engine, "graphs", None)
    assert found == generate_with_arrivals(engine)


@pytest.mark.parametrize("arrivals", [0, 2], ids=["decoding", "mixed"])
def test_a_step_makes_one_copy_each_way(pair, arrivals):
    _, engine = pair
    engine.add([Sequence([1, 2], 5) for _ in range(3)])
    engine.step()
    engine.add([Sequence(random_ids(40, i, 50257), 2) for i in range(arrivals)])
    torch.cuda.synchronize()  # a step is still in flight when the call returns
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        engine.step()
        torch.cuda.synchronize()
    engine.run([])
    assert [sum(way in event.name for event in profile.events()) for way in ("HtoD", "DtoH")] == [1, 1]


def test_it_keeps_within_its_share_of_the_card(pair):
    generate(pair[1], range(256))
    assert torch.cuda.memory_allocated() < 0.4 * torch.cuda.mem_get_info()[1]


def test_its_graphs_take_no_more_than_the_budget_counts(pair):
    _, engine = pair
    engine.graphs = None
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    engine.graphs = engine.capture(engine)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - before < graph_bytes(engine.model.config, EngineOptions(), "cuda")


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("float16", 1e-2)])
def test_hidden_states_match_transformers_alone_and_in_a_crowd(precision, tolerance):
    torch.manual_seed(0)
    model, ids = GPT2LMHeadModel(GPT2Config(n_layer=2)).eval(), random_ids(300, vocab_size=50257)
    limits = {"max_running_rows": 8, "max_step_tokens": 128, "kv_cache_bytes": 1 << 28}
    alone, crowded = ([wanting_states(ids, layer) for layer in range(3)] for _ in range(2))
    with contextlib.closing(
        load_engine(checkpoint_of(model), EngineOptions("cuda", precision, **limits))
    ) as engine:
        for sequence in alone:
            engine.run([sequence])
        engine.run([*(Sequence([i], 40, seed=i) for i in range(5)), *crowded])
    for one, other, expected in zip(alone, crowded, oracle_states(model, ids), strict=True):
        assert relative_error(other.hidden_states.rows[0], expected) < tolerance
        if engine.kernels.batch_invariant:
            assert one.hidden_states.rows.tobytes() == other.hidden_states.rows.tobytes()


@pytest.mark.parametrize("shared", [SharedDevice(2, 1 << 30), None], ids=["one pool", "two LLMs"])
def test_a_model_loads_and_closes_on_another_thread_while_one_steps(shared):
    torch.manual_seed(0)
    checkpoint = checkpoint_of(GPT2LMHeadModel(GPT2Config(n_layer=2)).eval())
    limits = {"max_running_rows": 8, "max_step_tokens": 64, "prefix_cache_bytes": 0}
    options = EngineOptions("cuda", shared=shared, **limits)

    def generate_on_another():
        with contextlib.closing(load_engine(checkpoint, options)) as other:
            return other.warnings, generate(other, range(4))

    with contextlib.closing(load_engine(checkpoint, options)) as engine, ThreadPoolExecutor(1) as pool:
        expected, loading = generate(engine, range(4)), pool.submit(generate_on_another)
        while not loading.done():
            assert generate(engine, range(4)) == expected
        assert loading.result() == (engine.warnings, expected)
