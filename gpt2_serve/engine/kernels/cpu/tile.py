"""Calls the register tile of microkernel.py from Numba code. Strides here count elements, not bytes."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpt2_serve.engine.kernels.cpu.formats import WeightFormat
from gpt2_serve.engine.kernels.cpu.host import TARGET
from gpt2_serve.engine.kernels.cpu.microkernel import define_tile
from gpt2_serve.engine.kernels.cpu.tile_pass import I64, POINTER, Tile


def packed_tile(tile: Tile) -> Any:
    @intrinsic
    def multiply(
        _: Any, rows: Any, depth: Any, x: Any, start: Any, out: Any, w: Any, ahead: Any, scales: Any
    ) -> Any:
        """Multiplies by one slab, and prefetches the slab at `ahead` as it goes.

        x, start, out and ahead are (pointer, stride). Only integer weights read `scales`.
        """
        operands = *map(_strided, (x, start, out)), w, _strided(ahead), scales
        return types.void(types.intp, types.intp, *operands), _calling(tile)

    return multiply


@intrinsic
def strips_tile(_: Any, rows: Any, depth: Any, x: Any, start: Any, out: Any, w: Any, ahead: Any) -> Any:
    """Multiplies by four strips of float columns, and prefetches the four strips at `ahead` as it goes.

    x, start and out are (pointer, stride), and w is (four pointers, stride).
    """
    tile = Tile(WeightFormat(f"float{ahead.dtype.dtype.bitwidth}", TARGET), packed=False)
    return types.void(types.intp, types.intp, *map(_strided, (x, start, out, w)), ahead), _calling(tile)


def _strided(pair: Any) -> Any:
    return types.Tuple((pair[0], types.intp))


def _calling(tile: Tile) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        arguments, itemsize = [], 1
        for kind, value in _flattened(builder, signature.args, values):
            if isinstance(kind, types.CPointer):
                arguments.append(builder.bitcast(value, POINTER))
                itemsize = kind.dtype.bitwidth // 8
            else:  # a stride follows its pointer
                arguments.append(builder.mul(value, I64(itemsize)))
        builder.call(define_tile(builder.module, tile), arguments)

    return emit


def _flattened(builder: Any, kinds: Any, values: Any) -> Any:
    for kind, value in zip(kinds, values, strict=True):
        if isinstance(kind, types.BaseTuple):
            yield from _flattened(builder, kind.types, cgutils.unpack_tuple(builder, value))
        else:
            yield kind, value
