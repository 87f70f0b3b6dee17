"""Generates the register tile behind every matmul, as an LLVM function for a given processor.

    out[r, c] = start[r, c] + x[r, 0] * w[0, c] + x[r, 1] * w[1, c] + ...

A tile is up to MAX_ROWS rows by PANEL columns. It is computed in passes over as many columns as the
registers hold. Each output is summed in order of k, in runs of a fixed length, so neither the tile's shape
nor the registers' width changes a bit.

Float weights meet float32 inputs in fused multiply-adds. An integer tile covers one group: its sum is exact
whatever instruction makes it, and is then multiplied by the weights' scale and the inputs'. formats.py has
the layouts of both operands.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from gpt2_serve.engine.kernels.cpu.arrays import CACHE_LINE, PANEL
from gpt2_serve.engine.kernels.cpu.formats import GROUP, PAIRED, RUN, WeightFormat
from gpt2_serve.engine.kernels.cpu.host import LANES

MAX_ROWS = 6

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
FLOAT, POINTER = ir.FloatType(), I8.as_pointer()
STRIPS = PANEL // LANES
NON_TEMPORAL, TO_L2, TO_L1 = 0, 2, 3  # LLVM's localities of a prefetch
STREAM_DISTANCE = 6144  # bytes that a tile fetches ahead, where it alone reads its weights
_X86_MULTIPLY_PAIRS = {
    128: "llvm.x86.sse2.pmadd.wd",
    256: "llvm.x86.avx2.pmadd.wd",
    512: "llvm.x86.avx512.pmaddw.d.512",
}
# LLVM does not always detect Arm's instructions, and it splits vpdpwssd in two unless it is tuning for Zen.
_ATTRIBUTES = {
    "vnni": '"tune-cpu"="znver4"',
    "sdot": '"target-features"="+dotprod"',
    "smmla": '"target-features"="+i8mm"',
}


@dataclass(frozen=True)
class Tile:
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

    @property
    def kind_of_pass(self) -> "type[_Pass]":
        if self.format.winograd:
            return _WinogradPass
        if not self.format.planes:
            return _WordPass if self.format.integer else _FloatPass
        return _MatrixPass if self.format.target.dot_product == "smmla" else _BytePass


def pass_width(tile: Tile, rows: int) -> int:
    """Returns the most columns for which the registers hold the sums, the weights, an input and a product."""
    target, rows = tile.format.target, rows + rows % 2 * (tile.kind_of_pass is _MatrixPass)
    widths = (n * target.lanes for n in (8, 4, 2, 1) if (rows + 1) * n + 2 <= target.registers)
    return next(width for width in widths if width <= tile.width)


def define_tile(module: ir.Module, tile: Tile) -> ir.Function:
    """Adds the function to a module, once. It is never inlined, so it compiles alike wherever it is used."""
    if tile.name in module.globals:
        return module.globals[tile.name]
    kinds = [I64 if p in ("rows", "depth") or p.endswith("stride") else POINTER for p in tile.parameters]
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), kinds), tile.name)
    function.linkage = "linkonce_odr"
    function.attributes.add("noinline")
    if attribute := _ATTRIBUTES.get(tile.format.target.dot_product):
        set.add(function.attributes, attribute)  # llvmlite's own `add` takes no attribute with a value

    builder = ir.IRBuilder(function.append_basic_block("entry"))
    given = dict(zip(tile.parameters, function.args, strict=True))
    done = function.append_basic_block("done")
    switch = builder.switch(given["rows"], done)
    for rows in range(1, MAX_ROWS + 1):
        switch.add_case(rows, case := function.append_basic_block(f"rows{rows}"))
        builder.position_at_end(case)
        width = pass_width(tile, rows)
        for first in range(0, tile.width, width):
            columns = range(first, first + width, tile.format.target.lanes)
            tile.kind_of_pass(builder, tile, given, rows, columns).emit()
        builder.branch(done)
    builder.position_at_end(done)
    builder.ret_void()
    return function


class _Pass(ABC):
    """Emits the loops for all of a tile's rows and some of its columns."""

    element: ir.Type  # of the sums

    def __init__(self, builder: Any, tile: Tile, given: dict[str, Any], rows: int, columns: range) -> None:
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


class _FloatPass(_Pass):
    """Multiplies float32 inputs by float32 or float16 weights."""

    element = FLOAT

    def emit(self) -> None:
        builder, given = self.builder, self.given
        inputs = [self.pinned(self.at(given["x"], given["x_stride"], r)) for r in range(self.rows)]
        with _loop(builder, I64(0), given["depth"], RUN) as first:
            end = builder.add(first, I64(RUN))
            end = builder.select(builder.icmp_signed("<", end, given["depth"]), end, given["depth"])
            self.clear_sums()
            with _loop(builder, first, end) as k:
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


class _IntegerPass(_Pass):
    """Sums one group modulo 2**32. The whole sum fits int32, so it is right however its parts wrap."""

    element = I32

    @abstractmethod
    def emit_sums(self, steps: Any) -> None: ...

    def emit(self) -> None:
        builder, given, record = self.builder, self.given, self.format.record_bytes
        self.clear_sums()
        self.emit_sums(builder.udiv(given["depth"], I64(self.format.terms)))
        for r in range(self.rows):
            line = self.at(given["x"], record, r + 1, -CACHE_LINE)
            input_scale, correction = self.broadcast(line, FLOAT), self.broadcast(self.at(line, 4, 1), I32)
            for c in self.columns:
                exact = self.sum_at(r, c)
                if self.format.offset or self.format.winograd:
                    exact = builder.add(exact, correction)
                scales = self.load(self.at(given["scales"], 4, c), self.floats)
                part = builder.fmul(builder.sitofp(exact, self.floats), scales)
                so_far = self.load(self.at(given["start"], given["start_stride"], r, 4 * c), self.floats)
                self.store_output(self.fma(part, input_scale, so_far), r, c)

    def sum_at(self, row: int, column: int) -> Any:
        return self.builder.load(self.sums[row, column])

    def rows_at(self, x: Any) -> list[Any]:
        return [self.at(x, self.format.record_bytes, r) for r in range(self.rows)]


class _WordPass(_IntegerPass):
    """Multiplies 16-bit words: vpdpwssd, or vpmaddwd and smlal. It widens int8 weights as it loads them."""

    @property
    def words(self) -> ir.Type:
        return ir.VectorType(I16, self.format.terms * self.target.lanes)

    def emit_sums(self, steps: Any) -> None:
        self.emit_plain_steps(I64(0), steps)

    def emit_plain_steps(self, first: Any, end: Any) -> None:
        with _loop(self.builder, first, end) as step:
            self.emit_plain_step(step, self.rows_at(self.at(self.given["x"], 2 * self.format.terms, step)))

    def emit_plain_step(self, step: Any, inputs: list[Any]) -> None:
        weights = self.load_words(step, self.columns)
        self.emit_prefetches(step, self.at(self.given["w"], self.step_bytes, step))
        self.emit_step(inputs, weights, ir.IntType(16 * self.format.terms))

    def load_words(self, step: Any, columns: range) -> dict[int, Any]:
        terms, size = self.format.terms, self.format.itemsize
        stored = ir.VectorType(ir.IntType(8 * size), terms * self.target.lanes)
        addresses = {c: self.at(self.given["w"], self.step_bytes, step, c * terms * size) for c in columns}
        return {
            c: self.builder.sext(self.load(address, stored), self.words) for c, address in addresses.items()
        }

    def multiply_add(self, x: Any, w: Any, total: Any) -> Any:
        x, bits = self.builder.bitcast(x, w.type), 32 * self.target.lanes
        if self.target.dot_product == "vnni":
            return self.call(f"llvm.x86.avx512.vpdpwssd.{bits}", self.vector, total, w, x)
        name = "llvm.aarch64.neon.smull.v4i32" if self.target.arm else _X86_MULTIPLY_PAIRS[bits]
        return self.builder.add(total, self.call(name, self.vector, w, x))


class _WinogradPass(_WordPass):
    """Takes three steps with two multiplications and two additions, which fill all four of Zen 5's ports."""

    def clear_sums(self) -> None:
        for (_, c), slot in self.sums.items():  # they start from the weights' corrections
            self.builder.store(self.load(self.at(self.given["scales"], 4, PANEL + c), self.vector), slot)

    def emit_sums(self, steps: Any) -> None:
        builder, given, threes = self.builder, self.given, PAIRED // 2
        is_whole = builder.icmp_signed("==", steps, I64(GROUP // 2))
        with builder.if_then(is_whole), _loop(builder, I64(0), I64(threes)) as i:
            first = builder.mul(i, I64(3))
            a, b, plain = (builder.add(first, I64(n)) for n in range(3))
            x_a, x_b, x_plain = (self.rows_at(self.at(given["x"], 4, i, 2 * PAIRED * n)) for n in range(3))
            # Two registers of columns at a time, since each needs the weights of two steps.
            for columns, step in zip((self.columns[:2], self.columns[2:]), (a, b), strict=True):
                self.emit_prefetches(step, self.at(given["w"], self.step_bytes, step))
                w_a, w_b = self.load_words(a, columns), self.load_words(b, columns)
                for r in range(self.rows if columns else 0):
                    both = [builder.bitcast(self.broadcast(x[r], I32), self.words) for x in (x_a, x_b)]
                    for c in columns:
                        self.accumulate((r, c), builder.add(both[0], w_b[c]), builder.add(both[1], w_a[c]))
            self.emit_plain_step(plain, x_plain)
        self.emit_plain_steps(builder.select(is_whole, I64(3 * threes), I64(0)), steps)


class _BytePass(_IntegerPass):
    """Multiplies bytes in fours: vpdpbusd, or sdot.

    int16 takes four sweeps, by Horner's rule:

        (high * high * 256 + high * low + low * high) * 256 + low * low
    """

    def emit_sums(self, steps: Any) -> None:
        builder, terms = self.builder, self.format.terms
        sweeps = [(0, 0), (0, 1), (1, 0), (1, 1)][: self.format.planes**2]
        for sweep, (x_plane, w_plane) in enumerate(sweeps):
            for slot in self.sums.values() if w_plane else ():
                builder.store(builder.shl(builder.load(slot), self.vector([8] * self.target.lanes)), slot)
            with _loop(builder, I64(0), steps) as step:
                w = self.at(self.given["w"], self.step_bytes, step, w_plane * PANEL * terms)
                self.emit_prefetches(builder.add(step, I64(sweep * GROUP // terms)), w)
                self.emit_products(self.rows_at(self.at(self.given["x"], terms, step, x_plane * GROUP)), w)

    def emit_products(self, inputs: list[Any], w: Any) -> None:
        self.emit_step(inputs, {c: self.load_weights(w, c) for c in self.columns}, I32)

    def load_weights(self, w: Any, column: int) -> Any:
        return self.load(self.at(w, self.format.terms, column), ir.VectorType(I8, 4 * self.target.lanes))

    def multiply_add(self, x: Any, w: Any, total: Any) -> Any:
        x86 = f"llvm.x86.avx512.vpdpbusd.{32 * self.target.lanes}"
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8" if self.target.arm else x86
        return self.call(name, self.vector, total, w, self.builder.bitcast(x, w.type))


class _MatrixPass(_BytePass):
    """Multiplies bytes in eights with smmla, whose register of sums is two rows by two columns."""

    def places(self) -> list[tuple[int, int]]:
        return [(r, c + half) for r in range(0, self.rows, 2) for c in self.columns for half in (0, 2)]

    def emit_products(self, inputs: list[Any], w: Any) -> None:
        eights = [self.load(address, ir.VectorType(I8, 8)) for address in inputs]
        both = ir.VectorType(I32, 16)(list(range(16)))
        pairs = {  # an odd last row is paired with itself
            r: self.builder.shuffle_vector(eights[r], eights[min(r + 1, self.rows - 1)], both)
            for r in range(0, self.rows, 2)
        }
        for c in range(self.columns.start, self.columns.stop, 2):
            weights = self.load_weights(w, c)
            for r, x in pairs.items():
                self.accumulate((r, c), x, weights)

    def multiply_add(self, x: Any, w: Any, total: Any) -> Any:
        return self.call("llvm.aarch64.neon.smmla.v4i32.v16i8", self.vector, total, x, w)

    def sum_at(self, row: int, column: int) -> Any:
        left, right = (self.builder.load(self.sums[row - row % 2, column + half]) for half in (0, 2))
        return self.builder.shuffle_vector(
            left, right, self.vector([2 * (row % 2) + i for i in (0, 1, 4, 5)])
        )


@contextmanager
def _loop(builder: Any, first: Any, end: Any, step: int = 1) -> Iterator[Any]:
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
