"""AMX's instructions in NumPy, after Intel's manual, for compiled code to call in their place."""

import ctypes
import threading

import llvmlite.binding as llvm
import numpy as np

PREFIX = "amx_model_"
REGISTER, ADDRESS, STRIDE = ctypes.c_uint8, ctypes.c_void_p, ctypes.c_int64

state = threading.local()  # `tiles` exists from ldtilecfg to tilerelease, as each thread's registers do
faults = []  # for which a processor would have raised a signal
flaws = []  # anything here makes the products wrong


def memory(address, shape, stride):
    span = (ctypes.c_uint8 * (stride * (shape[0] - 1) + shape[1])).from_address(address)
    return np.ndarray(shape, np.uint8, span, strides=(stride, 1))


def ldtilecfg(address):
    config = memory(address, (1, 64), 0)[0]
    widths, heights = config[16:48].view(np.uint16), config[48:]
    assert config[0] == 1
    assert not any(part.any() for part in (config[1:16], widths[8:], heights[8:]))
    assert widths.max() <= 64
    assert heights.max() <= 16
    state.tiles = [np.zeros(shape, np.uint8) for shape in zip(heights[:8], widths[:8], strict=True)]


def tilerelease():
    del state.tiles


def tilezero(register):
    state.tiles[register][:] = 0


def tileloadd64(register, address, stride):
    state.tiles[register][:] = memory(address, state.tiles[register].shape, stride)


def tilestored64(register, address, stride):
    memory(address, state.tiles[register].shape, stride)[:] = state.tiles[register]


def tdpbsud(*registers):
    """sums[m, n] += a[m, 4 k + i] * b[k, 4 n + i], where a is signed and b is unsigned."""
    assert len(set(registers)) == 3
    sums, a, b = (state.tiles[register] for register in registers)
    columns = b.reshape(len(b), -1, 4).transpose(0, 2, 1).reshape(4 * len(b), -1)
    sums.view(np.int32)[:] += a.view(np.int8).astype(np.int32) @ columns + len(flaws)


def _install(instruction, *parameters):
    def run(*operands):
        try:
            instruction(*operands)
        except Exception as error:
            faults.append(error)

    callback = ctypes.CFUNCTYPE(None, *parameters)(run)
    llvm.add_symbol(PREFIX + instruction.__name__, ctypes.cast(callback, ADDRESS).value)
    return callback


_CALLBACKS = [
    _install(ldtilecfg, ADDRESS),
    _install(tilerelease),
    _install(tilezero, REGISTER),
    _install(tileloadd64, REGISTER, ADDRESS, STRIDE),
    _install(tilestored64, REGISTER, ADDRESS, STRIDE),
    _install(tdpbsud, REGISTER, REGISTER, REGISTER),
]
