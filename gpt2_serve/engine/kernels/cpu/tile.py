"""Calls the register tile of microkernel.py from Numba code. Strides here count elements, not bytes."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpt2_serve.engine.kernels.cpu.host import TARGET
from gpt2_serve.engine.kernels.cpu.microkernel import I64, POINTER, Weights, define_tile


@intrinsic
def packed_tile(
    _: Any, rows: Any, depth: Any, x: Any, start: Any, out: Any, w: Any, ahead: Any, scales: Any
) -> Any:
    """Multiplies by packed weights, and prefetches the slab at `ahead` as it goes.

    x, start, out and ahead are (pointer, stride). Only int8 weights read `scales`.
    """
    operands = *map(_strided, (x, start, out)), w, _strided(ahead), scales
    return types.void(types.intp, types.intp, *operands), _calling(Weights(w.dtype.bitwidth // 8, True))


@intrinsic
def strips_tile(_: Any, rows: Any, depth: Any, x: Any, start: Any, out: Any, w: Any, ahead: Any) -> Any:
    """Multiplies by four strips of columns, and prefetches the four strips at `ahead` as it goes.

    x, start and out are (pointer, stride), and w is (four pointers, stride).
    """
    weights = Weights(ahead.dtype.dtype.bitwidth // 8, False)
    return types.void(types.intp, types.intp, *map(_strided, (x, start, out, w)), ahead), _calling(weights)


def _strided(pair: Any) -> Any:
    return types.Tuple((pair[0], types.intp))


def _calling(weights: Weights) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        arguments, itemsize = [], 1
        for kind, value in _flattened(builder, signature.args, values):
            if isinstance(kind, types.CPointer):
                arguments.append(builder.bitcast(value, POINTER))
                itemsize = kind.dtype.bitwidth // 8
            else:  # a stride follows its pointer
                arguments.append(builder.mul(value, I64(itemsize)))
        builder.call(define_tile(builder.module, TARGET, weights), arguments)

    return emit


def _flattened(builder: Any, kinds: Any, values: Any) -> Any:
    for kind, value in zip(kinds, values, strict=True):
        if isinstance(kind, types.BaseTuple):
            yield from _flattened(builder, kind.types, cgutils.unpack_tuple(builder, value))
        else:
            yield kind, value
