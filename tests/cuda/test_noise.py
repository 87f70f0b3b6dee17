"""The Triton sampler's noise and picks, against Gumbel-max in NumPy."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from gpt2_serve.engine.batch import noise_bits
from gpt2_serve.engine.kernels.cuda.sampling import _draws
from gpt2_serve.engine.sampler import Sampler
from gpt2_serve.engine.sequence import Sequence
from tests.cuda import DEVICE
from tests.cuda.stand_ins import kernels_here
from tests.engine.gumbel import picks, random_keys, set_keys

pytestmark = pytest.mark.triton


def rows_with(keys, size):
    return set_keys(Sampler(size).pack([Sequence([0], 1) for _ in keys]), keys)


@pytest.mark.parametrize(
    ("size", "count"), [(1, 1), (61, 4), (257, 4), (4097, 4), (50257, 4), (2**20 + 1, 1)]
)
def test_it_picks_what_the_oracle_picks(size, count):
    logits, keys = np.random.default_rng(0).normal(size=size).astype(np.float32), random_keys(count, size)
    found = kernels_here().sample(
        torch.from_numpy(logits).to(DEVICE).repeat(count, 1), rows_with(keys, size), size
    )
    assert found.tolist() == picks(np.exp(logits.astype(np.float64)), keys).tolist()


@triton.jit
def draw(counters, params, out, COUNT: tl.constexpr):
    i = tl.arange(0, COUNT)
    tl.store(out + i, _draws(tl.load(counters + i), params))


def test_the_smallest_and_the_largest_draws_are_accurate():
    key = 2**24 - 1, 2**23 + 5
    counters = np.array([3438697, 3389416, 1512648, 11869299])
    bits = noise_bits(counters, *key)
    assert bits.tolist() == [0, 1, 2**23 - 2, 2**23 - 1]
    kernels, out = kernels_here(), torch.empty(4, device=DEVICE)
    given = counters.astype(np.int32), rows_with([key], 1).params
    kernels.launch(draw, (1,), *map(kernels._put, given), out, COUNT=4)
    np.testing.assert_allclose(out.cpu(), -np.log((bits + 0.5) / 2**23), rtol=1e-6)
