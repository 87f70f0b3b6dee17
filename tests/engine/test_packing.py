"""The compiled passes that load weights compute what NumPy would, and stay within the caller's memory."""

import ctypes
import mmap

import numpy as np
import pytest

from gpt2_serve.engine.kernels.cpu import balance
from gpt2_serve.engine.kernels.cpu.arrays import PANEL
from gpt2_serve.engine.kernels.cpu.command_buffer import CommandBuffer, Workspace
from gpt2_serve.engine.kernels.cpu.formats import GROUP, WeightFormat
from gpt2_serve.engine.kernels.cpu.host import TARGET, CpuTarget
from gpt2_serve.engine.kernels.cpu.kernels import CpuKernels
from gpt2_serve.engine.kernels.cpu.packing import pack_integers
from gpt2_serve.engine.kernels.cpu.source import Source
from gpt2_serve.engine.kernels.folded_head import fold_head
from gpt2_serve.engine.kernels.interface import LayerNorm

PRECISIONS = ["float32", "float16", "int16", "int8"]


def normal(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


@pytest.mark.parametrize("width", [1, 7, 8, 128, 129, 333, 2304, 6400])
def test_a_rows_squares_are_summed_in_numpys_order(width):
    (weight,) = normal((70, width))
    found = balance._by_rows(CommandBuffer(Workspace(2)), Source(weight, by_columns=False))
    np.testing.assert_array_equal(found, np.square(weight).sum(axis=1))


def test_a_heads_squares_are_summed_in_parts():
    (head,) = normal((1501, 300))
    found = balance._by_columns(CommandBuffer(Workspace(2)), Source(head.T, by_columns=True))
    parts = [np.square(part).sum(axis=0) for part in np.array_split(head, 4)]
    np.testing.assert_array_equal(found, np.sum(parts, axis=0, dtype=np.float64))


def test_a_norms_bias_goes_through_the_weights_in_order():
    weight, bias, factors = normal((300, 70), 300, 300)
    source, format = Source(weight, by_columns=False), WeightFormat("int16", TARGET)
    _, found = pack_integers(CommandBuffer(Workspace(2)), format, source, factors, bias)
    np.testing.assert_array_equal(found, (weight * bias[:, None]).sum(axis=0))


@pytest.mark.parametrize("dot_product", ["plain", "sdot", "smmla"])
@pytest.mark.parametrize("precision", ["int16", "int8"])
def test_arms_layouts_hold_the_same_integers_as_that_of_x86(precision, dot_product):
    def unpacked(target):
        format, commands = WeightFormat(precision, target), CommandBuffer(Workspace(1))
        address, _ = pack_integers(commands, format, Source(weight, by_columns=False), factors)
        slab = ctypes.string_at(int(address), format.slab_bytes)
        scales, steps = slab[: format.header_bytes], slab[format.header_bytes :]
        if format.planes == 2:
            planes = np.frombuffer(steps, np.int8).reshape(-1, 2, PANEL, format.terms).astype(int)
            integers = 256 * planes[:, 0] + planes[:, 1]
        else:
            integers = np.frombuffer(steps, precision).reshape(-1, PANEL, format.terms)
        return scales, integers.transpose(0, 2, 1).reshape(GROUP, PANEL).tolist()

    weight, factors = normal((GROUP, PANEL), GROUP)
    assert unpacked(CpuTarget.aarch64(dot_product)) == unpacked(CpuTarget.x86(["+avx2"]))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_head_that_is_folded_as_it_is_packed_has_the_bits_of_one_folded_in_numpy(precision, threads):
    head, gain, bias, states = normal((1501, 300), 300, 300, (5, 300))
    kernels = CpuKernels(precision, threads)
    x = kernels.commands.buffer(5, 320)
    x.view()[:] = np.pad(states, [(0, 0), (0, 20)])
    found = kernels.read(kernels.normed_head(LayerNorm(gain, bias, 1e-5), head + 3)(x))
    np.testing.assert_array_equal(found, kernels.read(kernels.head(fold_head(head + 3, gain, bias), 1e-5)(x)))


def guarded(array):
    """Returns a copy that cannot be written, and that ends where memory cannot be read."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, size + mmap.PAGESIZE)
    copy = np.ndarray(array.shape, array.dtype, memory, size - array.nbytes)
    copy[:] = array
    start, protect = np.frombuffer(memory, np.uint8).ctypes.data, ctypes.CDLL(None).mprotect
    assert protect(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.PROT_READ) == 0
    assert protect(ctypes.c_void_p(start + size), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return copy


@pytest.mark.parametrize("shape", [(1, 2), (67, 3), (131, 261)], ids=str)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_nothing_is_written_to_a_weight_or_read_past_its_end(precision, shape):
    def stored(weight):
        kernels, (rows, columns) = CpuKernels(precision, 2), normal(*shape)
        kernels.embedding(weight, None)
        kernels.linear(weight.T, rows, "linear")
        kernels.normed_linear(LayerNorm(rows, rows, 1e-5), weight, columns, "linear")
        kernels.normed_head(LayerNorm(columns, columns, 1e-5), weight)
        return [bytes(mapping) for mapping in kernels.commands.weights.mappings]

    (weight,) = normal(shape)
    assert stored(guarded(weight)) == stored(weight)
