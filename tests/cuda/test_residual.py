"""The layer norm that the matmuls share: its accuracy, its bits, and what one step leaves to the next."""

import numpy as np
import pytest
import torch

from gpt2_serve.engine.kernels.cuda.cards import TENSOR_CORE_TILES
from gpt2_serve.engine.kernels.interface import LayerNorm
from gpt2_serve.engine.kernels.reference import ReferenceKernels
from gpt2_serve.engine.model import Model
from tests.check_gpu.tiles import residual_of
from tests.cuda import DEVICE
from tests.cuda.stand_ins import kernels_here, sum_in_order
from tests.models import all_logits, checkpoint_of, random_ids, relative_error, tiny_model

pytestmark = pytest.mark.triton

WIDTH = 150


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def added_and_normed(kernels, stream):
    """Adds nothing to the stream, so that a matmul writes its moments, and then projects its norm."""
    add = kernels.linear(np.zeros((16, WIDTH), np.float32), np.zeros(WIDTH, np.float32), "linear")
    dtype = getattr(torch, kernels.precision)
    gain = 1 + normal(WIDTH) / 4
    gain[7] = 0.01  # as GPT-2 has, where its stream is largest
    project = kernels.normed_linear(LayerNorm(gain, gain - 1, 1e-5), normal(WIDTH, 32), normal(32), "linear")
    return kernels.read(project(add(torch.zeros(1, 16, dtype=dtype, device=DEVICE), stream)))


@pytest.mark.parametrize(
    ("spread", "mean", "outlier"),
    [(1, 0, 4000), (1, 0, 65000), (10000, 0, 0), (0.02, 0, 0), (1e-4, 0, 0), (0, 0, 0), (1, 3, 0)],
)
def test_it_is_accurate_at_any_scale(spread, mean, outlier):
    x = normal(1, WIDTH) * spread + mean
    x[0, 7] += outlier
    kernels, reference = kernels_here(), ReferenceKernels(DEVICE, "float32")
    expected = added_and_normed(reference, reference.upload(x))
    assert relative_error(added_and_normed(kernels, residual_of(kernels, x)), expected) < 2e-3


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_value_past_float16_gives_no_number():
    x, kernels = normal(1, WIDTH), kernels_here()
    x[0, 7] = 70000
    assert not np.isfinite(added_and_normed(kernels, residual_of(kernels, x))).any()


def test_every_tile_gives_the_same_moments():
    kernels, x = kernels_here(), 100 * normal(3, WIDTH)
    add, found = kernels.linear(np.zeros((16, WIDTH), np.float32), normal(WIDTH), "linear"), []
    for tile in TENSOR_CORE_TILES:
        kernels.tiles = (tile,)
        stream = add(torch.zeros(3, 16, device=DEVICE).half(), residual_of(kernels, x))
        assert not stream.zeros.any()
        found.append(stream.moments.tolist())
    assert found == found[:1] * len(found)
    np.testing.assert_allclose(found[0], residual_of(kernels, x + normal(WIDTH)).moments.cpu(), rtol=1e-4)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_logits_have_the_same_bits_in_chunks_with_another_tile_and_over_old_memory(monkeypatch):
    sum_in_order(monkeypatch)
    kernels, ids = kernels_here(), random_ids(68, 0, 16)
    oracle = tiny_model(n_embd=40, n_head=1, n_inner=16, vocab_size=16)
    model, empty = Model(checkpoint_of(oracle), kernels), kernels._empty
    kernels.tiles = TENSOR_CORE_TILES[3:4]
    whole = all_logits(model, ids)
    kernels.tiles = TENSOR_CORE_TILES[1:2]
    kernels._empty = lambda *shape, **options: empty(*shape, **options).fill_(12345)  # as a failed step might
    assert torch.equal(all_logits(model, ids, cuts=[62, 67]), whole)
