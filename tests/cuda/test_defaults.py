"""Prefix reuse, beams and a huge cache, as a server or an `LLM` has them by default.

A card runs GPT-2's width, and the interpreter a tiny model.
"""

import contextlib

import numpy as np
import pytest
import torch

from gpt2_serve.engine import load, sizing
from gpt2_serve.engine.batch import BLOCK_SIZE, Batch
from gpt2_serve.engine.beam_search import BeamSearch
from gpt2_serve.engine.kernels.cuda import engine as gpu_engine
from gpt2_serve.engine.kernels.cuda import load as gpu_load
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.engine.sizing import EngineOptions
from gpt2_serve.models.config import ModelConfig
from gpt2_serve.sampling_params import SamplingParams
from tests.cuda import DEVICE
from tests.cuda.stand_ins import kernels_here, stream_here
from tests.models import checkpoint_of, oracle_logits, random_ids, tiny_model

pytestmark = pytest.mark.triton

ON_CARD = DEVICE.type == "cuda"
PAST_INT32 = 2**31 + 2**26  # elements in a layer's cache
NATS = 0.05


@pytest.fixture(scope="module")
def oracle():
    if not ON_CARD:
        return tiny_model(n_layer=1, n_embd=16, n_head=1, n_inner=16, vocab_size=16, n_positions=32)
    model = tiny_model(n_layer=1, n_embd=768, n_head=12, vocab_size=50257, n_positions=32)
    with torch.no_grad():  # or at this width, sums would be far larger than a trained model's
        for parameter in model.parameters():
            parameter /= 5 if parameter.ndim == 2 else 1
    return model


@pytest.fixture
def start(oracle, monkeypatch):
    """Loads with the defaults, and so much memory for the cache. The interpreter takes small steps."""
    if not ON_CARD:
        monkeypatch.setattr(gpu_load, "triton_kernels", lambda device: kernels_here())
        monkeypatch.setattr(gpu_load, "device_stream", stream_here)
        for check in ("check_kernels", "check_graphs"):  # which have tests of their own
            monkeypatch.setattr(gpu_load, check, lambda *_: True)
        monkeypatch.setattr(gpu_load, "check_overlap", lambda engine: setattr(engine, "overlap", True))

    def load_with(cache_bytes, **options):
        for module in (sizing, gpu_engine):  # other tests run on the card meanwhile
            monkeypatch.setattr(module, "gpu_cache_bytes", lambda *_: cache_bytes)
        if ON_CARD:
            engine = load.load_engine(checkpoint_of(oracle), EngineOptions("cuda", **options))
        else:
            small = EngineOptions(**{"max_running_rows": 4, "max_step_tokens": 24} | options)
            engine = gpu_load.load_gpu_engine(checkpoint_of(oracle), "cpu", small, None)
        stack.callback(engine.close)
        assert engine.graphs
        return engine

    with contextlib.ExitStack() as stack:
        yield load_with


def run(engine, oracle, prompt, new, beams=1):
    """Returns a sequence whose log-probabilities are transformers'. Near ties could change its tokens."""
    sequence = Sequence(prompt.copy(), new, SamplingParams(temperature=0, num_beams=beams), logprobs=1)
    if beams > 1:
        BeamSearch([sequence])
    engine.run([sequence])
    assert (sequence.error, sequence.num_generated) == (None, new)
    table = oracle_logits(oracle, sequence.tokens)[len(prompt) - 1 : -1].log_softmax(dim=1)
    found = [score.logprob for score in sequence.scores.values()]
    assert found == pytest.approx(table[range(new), sequence.generated].tolist(), abs=NATS)
    return sequence


def test_a_server_reuses_prefixes_and_searches_at_the_end_of_its_cache(start, oracle):
    engine, prompt = start(2 * PAST_INT32, fill_device=True), random_ids(21, 0, 16)
    assert not ON_CARD or engine.caches[0].numel() > 2**31
    engine.scheduler.pool.clear()
    engine.scheduler.pool._free_blocks.reverse()  # so that the last blocks are taken first
    first, again = (run(engine, oracle, prompt, 2) for _ in range(2))
    assert (first.num_reused, again.num_reused, again.tokens) == (0, 20, first.tokens)
    if engine.kernels.batch_invariant and ON_CARD:
        assert again.scores == first.scores
    assert run(engine, oracle, prompt, 3, beams=3).num_reused


def test_a_library_grows_its_cache_for_a_search_and_goes_on_with_graphs(start, oracle):
    engine, prompt = start(1 << 28, max_running_rows=2), random_ids(15, 0, 16)
    own, first = engine.scheduler.num_common_blocks, run(engine, oracle, prompt, 2)
    assert run(engine, oracle, prompt, 3, beams=2).num_blocks > own == engine.scheduler.num_common_blocks
    engine.kernels.prepare = None  # which an eager step would call
    assert run(engine, oracle, prompt, 2).tokens == first.tokens


def test_attention_reads_and_writes_past_int32_elements():
    """On a CPU, the pages that it does not touch cost nothing."""
    kernels, config = kernels_here(), ModelConfig(n_embd=64, n_head=1)
    blocks = PAST_INT32 // (2 * 64 * BLOCK_SIZE)
    cache, layer = kernels.cache(config, blocks), kernels.attention(config, 0.125)
    qkv = torch.randn(3, 3 * 64, generator=torch.Generator().manual_seed(0)).half().to(DEVICE)
    rows, starts = np.arange(3, dtype=np.int32), np.array([0, 3], np.int32)
    low, high = (
        layer(qkv, kernels.prepare(Batch(rows, rows, starts, np.array([[block]], np.int32))), cache)
        for block in (0, blocks - 1)
    )
    assert torch.equal(cache[(blocks - 1) * BLOCK_SIZE :][:3].flatten(1), qkv[:, 64:])
    assert torch.equal(low, high)
