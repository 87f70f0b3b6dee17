"""int8's integer matmul, against the same arithmetic in NumPy."""

import numpy as np
import pytest
import torch

from gpt2_serve.engine.kernels.cpu.kernels import CpuKernels
from gpt2_serve.engine.kernels.cpu.microkernel import GROUP
from gpt2_serve.engine.kernels.cpu.quantize import LARGEST_INPUT, quantize_weights


def multiply(x, weight, bias):
    kernels = CpuKernels("int8", threads=3)
    layer = kernels.linear(torch.from_numpy(weight), torch.from_numpy(bias), "linear")
    rows = kernels.commands.buffer(len(x), -(-x.shape[1] // 16) * 16)
    rows.view()[:] = np.nan  # what lies past a row's end must not matter
    rows.view()[:, : x.shape[1]] = x
    return kernels.read(layer(rows))[:, : len(bias)]


@pytest.mark.parametrize(("rows", "depth", "width"), [(1, 1, 1), (7, 57, 70), (140, 600, 130)])
def test_inputs_keep_sixteen_bits_beside_an_outlier(rows, depth, width):
    random = np.random.default_rng(0)
    x, weight, bias = (
        random.standard_normal(shape, np.float32) for shape in ((rows, depth), (depth, width), width)
    )
    x[:, 0] *= 50
    rounded, scales = quantize_weights(weight)
    stored = (rounded * scales.repeat(GROUP, axis=0).astype(np.float64))[:depth]
    half_steps = np.abs(x).max(axis=1, keepdims=True) / LARGEST_INPUT / 2
    error = np.abs(multiply(x, weight, bias) - (x @ stored + bias))
    assert (error <= 3 * half_steps * np.linalg.norm(stored, axis=0) + 1e-4).all()


def test_the_largest_sums_are_exact():
    signs = np.array([[1], [-1]], np.float32)
    x, weight = np.tile(signs * LARGEST_INPUT, GROUP), np.tile(signs.T * 127, (GROUP, 1))
    assert (
        multiply(x, weight, np.zeros(2, np.float32)) == signs * signs.T * GROUP * 127 * LARGEST_INPUT
    ).all()


def test_a_row_of_zeros_gives_the_bias_and_one_that_is_not_finite_spoils_only_itself():
    x = np.ones((4, 20), np.float32)
    x[0], x[1, 3], x[2, 19] = 0, np.nan, -np.inf
    found = multiply(x, np.ones((20, 1), np.float32), np.array([0.5], np.float32))[:, 0]
    np.testing.assert_allclose(found, [0.5, np.nan, np.nan, 20.5], rtol=1e-6)
