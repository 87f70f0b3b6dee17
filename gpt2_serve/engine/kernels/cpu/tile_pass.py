"""Describes a register tile, and emits one pass of it: the loops for all its rows and some of its columns."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from gpt2_serve.engine.kernels.cpu.arrays import CACHE_LINE, PANEL
from gpt2_serve.engine.kernels.cpu.formats import RUN, WeightFormat
from gpt2_serve.engine.kernels.cpu.host import LANES

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
FLOAT, POINTER = ir.FloatType(), I8.as_pointer()
STRIPS = PANEL // LANES
NON_TEMPORAL, TO_L2, TO_L1 = 0, 2, 3  # LLVM's localities of a prefetch
STREAM_DISTANCE = 6144  # bytes that a tile fetches ahead, where it alone reads its weights


@dataclass(frozen=True)
class RegisterTile:
    format: WeightFormat
    packed: bool = True  # one slab of a panel. Otherwise each strip of LANES columns has its own pointer
    width: int = PANEL  # or LANES, for one strip of a packed panel

    @property
    def name(self) -> str:
        return f"tile_{self.format.name}_{self.width if self.packed else 'strips'}"

    @property
    def parameters(self) -> tuple[str, ...]:
        """The names of the tile function's parameters.

        Strides are in bytes. The memory at `ahead` is prefetched, `ahead_stride` further at each step.
        """
        shared = "rows", "depth", "x", "x_stride", "start", "start_stride", "out", "out_stride"
        if self.packed:
            return *shared, "w", "ahead", "ahead_stride", "scales"
        w, ahead = ([f"{name}{i}" for i in range(STRIPS)] for name in ("w", "ahead"))
        return *shared, *w, "w_stride", *ahead


class Pass(ABC):
    """Emits the loops for all of a tile's rows and some of its columns."""

    element: ir.Type  # of the sums

    def __init__(
        self, builder: Any, tile: RegisterTile, given: dict[str, Any], rows: int, columns: range
    ) -> None:
        self.builder, self.tile, self.format, self.target = builder, tile, tile.format, tile.format.target
        self.given, self.rows, self.columns = given, rows, columns
        self.floats, self.vector = (ir.VectorType(kind, self.target.lanes) for kind in (FLOAT, self.element))
        self.step_bytes = PANEL * self.format.terms * self.format.itemsize
        # LLVM turns these stack slots into registers.
        self.sums = {place: cgutils.alloca_once(builder, self.vector) for place in self.places()}

    @abstractmethod
    def emit(self) -> None: ...

    @abstractmethod
    def multiply_add(self, x: Any, w: Any, total: Any) -> Any: ...

    def places(self) -> list[tuple[int, int]]:
        """Returns the first row and column of each register of sums."""
        return [(r, c) for r in range(self.rows) for c in self.columns]

    def clear_sums(self) -> None:
        for slot in self.sums.values():
            self.builder.store(self.vector(None), slot)

    def accumulate(self, place: tuple[int, int], x: Any, w: Any) -> None:
        slot = self.sums[place]
        self.builder.store(self.pinned(self.multiply_add(x, w, self.builder.load(slot))), slot)

    def emit_step(self, inputs: list[Any], weights: dict[int, Any], scalar: ir.Type) -> None:
        """Multiplies the weights by the `scalar` at each row's address, and adds the products to the sums."""
        for r, address in enumerate(inputs):
            x = self.broadcast(address, scalar)
            for c in self.columns:
                self.accumulate((r, c), x, weights[c])

    def emit_prefetches(self, step: Any, w: Any) -> None:
        """Prefetches the weights of a later step. A prefetch cannot fault, so it may point past an array.

        `w` is where this step's packed weights start.
        """
        given, format, bypass = self.given, self.format, self.target.non_temporal
        strips = [column // LANES for column in self.columns if column % LANES == 0]
        lines = range(0, self.step_bytes, CACHE_LINE)
        if not self.tile.packed:
            level = TO_L1
            addresses = [self.at(given[f"ahead{i}"], LANES * format.itemsize, step) for i in strips]
        elif self.tile.width < PANEL:  # its strip is a quarter of each step
            level, addresses = TO_L1, [self.at(w, STREAM_DISTANCE, STRIPS)] * len(strips)
        elif bypass == "all":  # in one stream, which is no further ahead than it must be, or L1 would lose it
            ahead = self.at(given["ahead"], given["ahead_stride"], step)
            level, addresses = NON_TEMPORAL, [self.at(ahead, line, 1) for line in lines]
        elif bypass == "one row" and self.rows == 1 and format.itemsize > 1:  # it alone reads these weights
            level = NON_TEMPORAL
            addresses = [self.at(w, STREAM_DISTANCE, 1, line) for line in lines]
        else:  # in four streams, which memory serves faster than one. L1 holds the slab that is in use
            offsets = (i * format.slab_bytes // STRIPS for i in strips)
            level, addresses = (
                TO_L2,
                [self.at(given["ahead"], given["ahead_stride"], step, n) for n in offsets],
            )
        for address in addresses:
            self.call("llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(level), I32(1))

    def store_output(self, total: Any, row: int, column: int) -> None:
        address = self.at(self.given["out"], self.given["out_stride"], row, 4 * column)
        self.builder.store(total, self.builder.bitcast(address, self.floats.as_pointer()), align=1)

    def broadcast(self, address: Any, scalar: ir.Type) -> Any:
        builder, lanes = self.builder, self.target.lanes
        first = builder.insert_element(ir.VectorType(scalar, lanes)(None), self.load(address, scalar), I32(0))
        return builder.shuffle_vector(first, first, ir.VectorType(I32, lanes)(None))

    def pinned(self, value: Any) -> Any:
        """Passes a value through an empty assembly statement, which LLVM can neither move nor see through.

        Left free, it loads the inputs of all rows first, and then has too few registers for the sums. It
        also works out each row's address from the last one's, at every step.
        """
        register = "r" if value.type == POINTER else "w" if self.target.arm else "v"
        return self.builder.asm(
            ir.FunctionType(value.type, [value.type]), "", f"={register},0", [value], True
        )

    def at(self, pointer: Any, stride: Any, index: Any, offset: int = 0) -> Any:
        stride, index = (I64(value) if isinstance(value, int) else value for value in (stride, index))
        return self.builder.gep(self.builder.gep(pointer, [self.builder.mul(stride, index)]), [I64(offset)])

    def load(self, address: Any, kind: ir.Type) -> Any:
        return self.builder.load(self.builder.bitcast(address, kind.as_pointer()), align=1)

    def call(self, name: str, result: ir.Type, *operands: Any) -> Any:
        signature = ir.FunctionType(result, [operand.type for operand in operands])
        return self.builder.call(
            cgutils.get_or_insert_function(self.builder.module, signature, name), operands
        )

    def fma(self, a: Any, b: Any, c: Any) -> Any:
        return self.call(f"llvm.fma.v{self.target.lanes}f32", self.floats, a, b, c)


class FloatPass(Pass):
    """Multiplies float32 inputs by float32 or float16 weights."""

    element = FLOAT

    def emit(self) -> None:
        builder, given = self.builder, self.given
        inputs = [self.pinned(self.at(given["x"], given["x_stride"], r)) for r in range(self.rows)]
        with loop(builder, I64(0), given["depth"], RUN) as first:
            end = builder.add(first, I64(RUN))
            end = builder.select(builder.icmp_signed("<", end, given["depth"]), end, given["depth"])
            self.clear_sums()
            with loop(builder, first, end) as k:
                w = self.at(given["w"], self.step_bytes, k) if self.tile.packed else None
                weights = {c: self._load_weights(w, k, c) for c in self.columns}
                self.emit_prefetches(k, w)
                self.emit_step([self.at(row, 4, k) for row in inputs], weights, FLOAT)
            is_first = builder.icmp_signed("==", first, I64(0))
            source = builder.select(is_first, given["start"], given["out"])
            stride = builder.select(is_first, given["start_stride"], given["out_stride"])
            for (r, c), slot in self.sums.items():
                so_far = self.load(self.at(source, stride, r, 4 * c), self.floats)
                self.store_output(builder.fadd(so_far, builder.load(slot)), r, c)

    def multiply_add(self, x: Any, w: Any, total: Any) -> Any:
        return self.fma(x, w, total)

    def _load_weights(self, w: Any, k: Any, column: int) -> Any:
        given, size = self.given, self.format.itemsize
        if self.tile.packed:
            address = self.at(w, size, column)
        else:
            address = self.at(given[f"w{column // LANES}"], given["w_stride"], k, column % LANES * size)
        if size == 4:
            return self.load(address, self.floats)
        return self.builder.fpext(
            self.load(address, ir.VectorType(ir.HalfType(), self.target.lanes)), self.floats
        )


@contextmanager
def loop(builder: Any, first: Any, end: Any, step: int = 1) -> Iterator[Any]:
    """Emits a loop that runs at least once, and that LLVM does not unroll."""
    before, body = builder.block, builder.append_basic_block("loop")
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(I64)
    index.add_incoming(first, before)
    yield index
    following = builder.add(index, I64(step))
    index.add_incoming(following, builder.block)
    after = builder.append_basic_block("after")
    branch = builder.cbranch(builder.icmp_signed("<", following, end), body, after)
    options = builder.module.add_metadata([body.name + builder.function.name])
    options.operands = options, builder.module.add_metadata(["llvm.loop.unroll.disable"])
    branch.set_metadata("llvm.loop", options)
    builder.position_at_end(after)
