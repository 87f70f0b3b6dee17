"""The integer matmuls, against float64."""

import numpy as np
import pytest

from gpt2_serve.engine.kernels.cpu.arrays import padded_width
from gpt2_serve.engine.kernels.cpu.kernels import CpuKernels
from gpt2_serve.engine.kernels.interface import LayerNorm
from tests.engine.targets import runnable_targets

ERRORS = {
    "int16": 2**-11,
    "int8": 1.3e-2,
}  # relative, in the root mean square. The first is float16's rounding


@pytest.fixture(params=ERRORS)
def precision(request):
    return request.param


def buffer_of(kernels, x, padding=np.nan):
    rows = kernels.commands.buffer(len(x), padded_width(x.shape[1]))
    rows.view()[:] = padding  # what lies past a row's end must not matter
    rows.view()[:, : x.shape[1]] = x
    return rows


def multiply(kernels, x, weight, bias):
    return kernels.read(kernels.linear(weight, bias, "linear")(buffer_of(kernels, x)))[:, : len(bias)]


def normal(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    ("rows", "depth", "width"),
    [(9, 1, 50), (7, 57, 70), (1, 256, 300), (150, 600, 130), (5, 1600, 64), (1, 40_000, 200)],
)
def test_any_shape_is_close_beside_outliers_in_both_operands(precision, rows, depth, width, order):
    x, weight, bias = normal((rows, depth), (depth, width), width)
    x[:, 0] *= 50
    weight[-1] *= 50
    found = multiply(CpuKernels(precision, 3), x, np.asarray(weight, order=order), bias)
    assert relative_error(found, x.astype(np.float64) @ weight + bias) < ERRORS[precision]


@pytest.mark.parametrize("size", [1e-6, 1e6])
def test_the_size_of_the_operands_does_not_matter(precision, size):
    x, weight = normal((4, 300), (300, 70))
    found = multiply(CpuKernels(precision), x * size, weight * size, np.zeros(70, np.float32))
    assert relative_error(found, x.astype(np.float64) @ weight * size**2) < ERRORS[precision]


@pytest.mark.parametrize("target", runnable_targets())
def test_the_largest_sums_do_not_overflow(precision, target):
    """An input that is parallel to its weights meets the bound of Cauchy and Schwarz."""
    signs, even = np.sign(normal((256, 256))[0]), np.ones((1, 256), np.float32)
    few = [np.isin(np.arange(256), np.arange(0, 256, step)) for step in (256, 80, 32, 16, 3)]
    vectors = np.concatenate([even, -even, few, signs]).astype(np.float32)
    found = multiply(CpuKernels(precision, target=target), vectors, vectors.T.copy(), np.zeros(len(vectors)))
    np.testing.assert_allclose(found, vectors @ vectors.T, atol=256 * ERRORS[precision] * 2)


def test_a_row_of_zeros_gives_the_bias_and_one_that_is_not_finite_spoils_only_itself(precision):
    x = np.ones((4, 20), np.float32)
    x[0], x[1, 3], x[2, 19] = 0, np.nan, -np.inf
    found = multiply(CpuKernels(precision), x, np.ones((20, 1), np.float32), np.array([0.5]))[:, 0]
    np.testing.assert_allclose(found, [0.5, np.nan, np.nan, 20.5], rtol=ERRORS[precision])


def test_a_folded_norm_takes_gains_that_are_zero_negative_or_huge(precision):
    x, weight, gain, shift, bias = normal((6, 300), (300, 70), 300, 300, 70)
    x += 30
    gain[:3], weight[5] = (0, -2, 100), 0
    wide = x.astype(np.float64)
    normalized = (wide - wide.mean(axis=1, keepdims=True)) / np.sqrt(wide.var(axis=1, keepdims=True) + 1e-5)
    expected, kernels = (normalized * gain + shift) @ weight + bias, CpuKernels(precision)
    layer = kernels.normed_linear(LayerNorm(gain, shift, 1e-5), weight, bias, "linear")
    found = kernels.read(layer(buffer_of(kernels, x, padding=0)))[:, :70]
    assert relative_error(found, expected) < ERRORS[precision]


def test_an_mlp_that_rounds_its_own_activations_gives_the_same_bits(precision):
    x, first, second, ones = normal((150, 70), (70, 1100), (1100, 70), 1100)
    kernels = CpuKernels(precision)
    up = kernels.normed_linear(LayerNorm(ones[:70], ones[:70], 1e-5), first, ones, "sigmoid")
    down, rows = kernels.linear(second, ones[:70], "linear"), buffer_of(kernels, x, padding=0)
    assert type(up.rounded_for(down, rows, None)).__name__ == "Rounded"
    np.testing.assert_array_equal(
        kernels.read(kernels.mlp(up, down)(rows)), kernels.read(down(up(rows), rows))
    )
