"""Generates the register tile behind every matmul, as an LLVM function for a given processor.

    out[r, c] = start[r, c] + x[r, 0] * w[0, c] + x[r, 1] * w[1, c] + ...

A tile is up to MAX_ROWS rows by PANEL columns. It is computed in passes over as many columns as the
registers hold. Each output is summed in order of k, in runs of a fixed length, so neither the tile's shape
nor the registers' width changes a bit.

Float weights meet float32 inputs in fused multiply-adds. int8 weights meet 16-bit integer inputs: a run's
sum is then exact, and is multiplied by that run's scale. quantize.py has the layouts of both operands.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from gpt2_serve.engine.kernels.cpu.arrays import CACHE_LINE, PANEL
from gpt2_serve.engine.kernels.cpu.host import LANES
from gpt2_serve.engine.kernels.cpu.target import Target

MAX_ROWS = 6
RUN = 128  # float terms that are summed apart: one chain of thousands loses a digit to rounding
GROUP = 64  # integer terms that share a scale. Their sum stays below 2**28
# The rows of a panel of packed weights that stay in the first-level cache while tile after tile reads them.
FLOAT_SLAB, INTEGER_SLAB = RUN, 4 * GROUP

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
FLOAT, POINTER = ir.FloatType(), I8.as_pointer()
STRIPS = PANEL // LANES
NON_TEMPORAL, TO_L2, TO_L1 = 0, 2, 3  # LLVM's localities of a prefetch
NON_TEMPORAL_DISTANCE = 6144  # bytes
_X86_MULTIPLY_PAIRS = {
    128: "llvm.x86.sse2.pmadd.wd",
    256: "llvm.x86.avx2.pmadd.wd",
    512: "llvm.x86.avx512.pmaddw.d.512",
}


@dataclass(frozen=True)
class Weights:
    """How a tile's weights are stored."""

    itemsize: int  # 4 for float32, 2 for float16, 1 for int8
    packed: bool  # [depth, PANEL] in one piece. Otherwise each strip of LANES columns has its own pointer

    @property
    def slab_bytes(self) -> int:
        return (INTEGER_SLAB if self.itemsize == 1 else FLOAT_SLAB) * PANEL * self.itemsize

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


def registers_per_row(target: Target, rows: int) -> int:
    """Returns the widest pass that fits: its sums, one row of weights, one input and one product."""
    return next(n for n in (8, 4, 2) if n * target.lanes <= PANEL and (rows + 1) * n + 2 <= target.registers)


def define_tile(module: ir.Module, target: Target, weights: Weights) -> ir.Function:
    """Adds the function to a module, once. It is never inlined, so it compiles alike wherever it is used."""
    name = f"tile_{weights.itemsize}_{'packed' if weights.packed else 'strips'}"
    if name in module.globals:
        return module.globals[name]
    kinds = [I64 if p in ("rows", "depth") or p.endswith("stride") else POINTER for p in weights.parameters]
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), kinds), name)
    function.linkage = "linkonce_odr"
    function.attributes.add("noinline")
    if target.dot_product:
        # LLVM does not always detect Arm's sdot, and it splits vpdpwssd in two unless it is tuning for Zen.
        attribute = '"target-features"="+dotprod"' if target.arm else '"tune-cpu"="znver4"'
        set.add(function.attributes, attribute)  # llvmlite's own `add` takes no attribute with a value

    builder = ir.IRBuilder(function.append_basic_block("entry"))
    given = dict(zip(weights.parameters, function.args, strict=True))
    done = function.append_basic_block("done")
    switch = builder.switch(given["rows"], done)
    for rows in range(1, MAX_ROWS + 1):
        switch.add_case(rows, case := function.append_basic_block(f"rows{rows}"))
        builder.position_at_end(case)
        width = registers_per_row(target, rows) * target.lanes
        for first in range(0, PANEL, width):
            columns = range(first, first + width, target.lanes)
            kind = _IntegerPass if weights.itemsize == 1 else _FloatPass
            kind(builder, target, weights, given, rows, columns).emit()
        builder.branch(done)
    builder.position_at_end(done)
    builder.ret_void()
    return function


class _Pass(ABC):
    """Emits the loops for all of a tile's rows and some of its columns."""

    run: int
    element: ir.Type  # of the sums

    def __init__(
        self, builder: Any, target: Target, weights: Weights, given: dict[str, Any], rows: int, columns: range
    ) -> None:
        self.builder, self.target, self.weights, self.given = builder, target, weights, given
        self.rows, self.columns = rows, columns
        self.floats, self.vector = (ir.VectorType(kind, target.lanes) for kind in (FLOAT, self.element))
        self.inputs = [self.pinned(self.at(given["x"], given["x_stride"], r)) for r in range(rows)]
        # LLVM turns these stack slots into registers.
        self.sums = {(r, c): cgutils.alloca_once(builder, self.vector) for r in range(rows) for c in columns}

    @abstractmethod
    def emit_run(self, first: Any, end: Any) -> None:
        """Adds the terms from `first` to `end` to the sums."""

    @abstractmethod
    def multiply_add(self, x: Any, w: Any, total: Any) -> Any: ...

    @abstractmethod
    def add_run(self, so_far: Any, part: Any, first: Any, column: int) -> Any: ...

    def emit(self) -> None:
        builder, given = self.builder, self.given
        with _loop(builder, I64(0), given["depth"], self.run) as first:
            end = builder.add(first, I64(self.run))
            for slot in self.sums.values():
                builder.store(self.vector(None), slot)
            self.emit_run(
                first, builder.select(builder.icmp_signed("<", end, given["depth"]), end, given["depth"])
            )
            is_first = builder.icmp_signed("==", first, I64(0))
            source = builder.select(is_first, given["start"], given["out"])
            stride = builder.select(is_first, given["start_stride"], given["out_stride"])
            for (r, c), slot in self.sums.items():
                so_far = self.load(self.at(source, stride, r, 4 * c), self.floats)
                total = self.add_run(so_far, builder.load(slot), first, c)
                address = self.at(given["out"], given["out_stride"], r, 4 * c)
                builder.store(total, builder.bitcast(address, self.floats.as_pointer()), align=1)

    def emit_step(self, step: Any, weights: dict[int, Any], scalar: ir.Type) -> None:
        """Multiplies the weights by one `scalar` of each row, and adds the products to the sums."""
        builder = self.builder
        self.emit_prefetches(step)
        for r in range(self.rows):
            value = builder.load(builder.gep(builder.bitcast(self.inputs[r], scalar.as_pointer()), [step]))
            first = builder.insert_element(ir.VectorType(scalar, self.target.lanes)(None), value, I32(0))
            x = builder.shuffle_vector(first, first, ir.VectorType(I32, self.target.lanes)(None))
            for c in self.columns:
                slot = self.sums[r, c]
                builder.store(self.pinned(self.multiply_add(x, weights[c], builder.load(slot))), slot)

    def emit_prefetches(self, step: Any) -> None:
        """Prefetches the weights of a later step. A prefetch cannot fault, so it may point past an array."""
        given, size, bypass = self.given, self.weights.itemsize, self.target.non_temporal
        short = {"none": False, "one float row": self.rows == 1 and size > 1, "all": self.rows <= 3}[bypass]
        strips = [column // LANES for column in self.columns if column % LANES == 0]
        if not self.weights.packed:
            level, addresses = TO_L1, [self.at(given[f"ahead{i}"], LANES * size, step) for i in strips]
        elif short:  # it is usually the only tile to read these weights, so it fetches them as it goes
            stride = PANEL * (self.target.terms_per_step if size == 1 else size)
            lines = range(NON_TEMPORAL_DISTANCE, NON_TEMPORAL_DISTANCE + stride, CACHE_LINE)
            level, addresses = NON_TEMPORAL, [self.at(given["w"], stride, step, line) for line in lines]
        else:  # in four streams, which memory serves faster than one. L1 holds the slab that is in use
            offsets = (i * self.weights.slab_bytes // STRIPS for i in strips)
            addresses = [self.at(given["ahead"], given["ahead_stride"], step, offset) for offset in offsets]
            level = NON_TEMPORAL if bypass == "all" else TO_L2
        for address in addresses:
            self.call("llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(level), I32(1))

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

    run, element = RUN, FLOAT

    def emit_run(self, first: Any, end: Any) -> None:
        with _loop(self.builder, first, end) as k:
            self.emit_step(k, {c: self._load_weights(k, c) for c in self.columns}, FLOAT)

    def multiply_add(self, x: Any, w: Any, total: Any) -> Any:
        return self.fma(x, w, total)

    def add_run(self, so_far: Any, part: Any, first: Any, column: int) -> Any:
        return self.builder.fadd(so_far, part)

    def _load_weights(self, k: Any, column: int) -> Any:
        given, size = self.given, self.weights.itemsize
        if self.weights.packed:
            address = self.at(given["w"], PANEL * size, k, column * size)
        else:
            address = self.at(given[f"w{column // LANES}"], given["w_stride"], k, column % LANES * size)
        if size == 4:
            return self.load(address, self.floats)
        return self.builder.fpext(
            self.load(address, ir.VectorType(ir.HalfType(), self.target.lanes)), self.floats
        )


class _IntegerPass(_Pass):
    """Multiplies 16-bit inputs by int8 weights.

    Arm's sdot multiplies only bytes. With it a run goes over its weights twice: with the inputs' high
    bytes, and then with their low ones.
    """

    run, element = GROUP, I32

    def emit_run(self, first: Any, end: Any) -> None:
        builder, terms, by_bytes = self.builder, self.target.terms_per_step, self.target.multiplies_bytes
        steps, sweeps, count = GROUP // terms, 2 if by_bytes else 1, terms * self.target.lanes
        w = self.at(self.given["w"], PANEL, first)
        first_step = builder.udiv(first, I64(terms // sweeps))
        for sweep in range(sweeps):
            for slot in self.sums.values() if sweep else ():
                builder.store(builder.shl(builder.load(slot), self.vector([8] * self.target.lanes)), slot)
            with _loop(builder, I64(0), I64(steps)) as i:
                addresses = {c: self.at(w, terms * PANEL, i, terms * c) for c in self.columns}
                weights = {
                    c: self.load(address, ir.VectorType(I8, count)) for c, address in addresses.items()
                }
                if not by_bytes:
                    weights = {c: builder.sext(v, ir.VectorType(I16, count)) for c, v in weights.items()}
                step = builder.add(builder.add(first_step, I64(sweep * steps)), i)
                self.emit_step(step, weights, I16 if terms == 1 else I32)

    def multiply_add(self, x: Any, w: Any, total: Any) -> Any:
        builder, target = self.builder, self.target
        x, bits = builder.bitcast(x, w.type), 32 * target.lanes
        if target.dot_product:
            name = "llvm.aarch64.neon.sdot.v4i32.v16i8" if target.arm else f"llvm.x86.avx512.vpdpwssd.{bits}"
            return self.call(name, self.vector, total, w, x)
        name = "llvm.aarch64.neon.smull.v4i32" if target.arm else _X86_MULTIPLY_PAIRS[bits]
        return builder.add(total, self.call(name, self.vector, w, x))

    def add_run(self, so_far: Any, part: Any, first: Any, column: int) -> Any:
        scales = self.load(self.at(self.given["scales"], 4 * PANEL // GROUP, first, 4 * column), self.floats)
        return self.fma(self.builder.sitofp(part, self.floats), scales, so_far)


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
