"""The passes of an integer tile, one for each kind of instruction. Their sums are the same."""

from abc import abstractmethod
from typing import Any

from llvmlite import ir

from gpt2_serve.engine.kernels.cpu.arrays import CACHE_LINE, PANEL
from gpt2_serve.engine.kernels.cpu.formats import BUNDLE, GROUP, PAIRED
from gpt2_serve.engine.kernels.cpu.tile_pass import FLOAT, I8, I16, I32, I64, Pass, loop

_X86_MULTIPLY_PAIRS = {
    128: "llvm.x86.sse2.pmadd.wd",
    256: "llvm.x86.avx2.pmadd.wd",
    512: "llvm.x86.avx512.pmaddw.d.512",
}

_X86_MULTIPLY_BYTES = {
    128: "llvm.x86.ssse3.pmadd.ub.sw.128",
    256: "llvm.x86.avx2.pmadd.ub.sw",
    512: "llvm.x86.avx512.pmaddubs.w.512",
}


class IntegerPass(Pass):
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


class WordPass(IntegerPass):
    """Multiplies 16-bit words: vpdpwssd, or vpmaddwd and smlal. It widens int8 weights as it loads them."""

    @property
    def words(self) -> ir.Type:
        return ir.VectorType(I16, self.format.terms * self.target.lanes)

    def emit_sums(self, steps: Any) -> None:
        self.emit_plain_steps(I64(0), steps)

    def emit_plain_steps(self, first: Any, end: Any) -> None:
        with loop(self.builder, first, end) as step:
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


class WinogradPass(WordPass):
    """Takes three steps with two multiplications and two additions, which fill all four of Zen 5's ports."""

    def clear_sums(self) -> None:
        for (_, c), slot in self.sums.items():  # they start from the weights' corrections
            self.builder.store(self.load(self.at(self.given["scales"], 4, PANEL + c), self.vector), slot)

    def emit_sums(self, steps: Any) -> None:
        builder, given, threes = self.builder, self.given, PAIRED // 2
        is_whole = builder.icmp_signed("==", steps, I64(GROUP // 2))
        with builder.if_then(is_whole), loop(builder, I64(0), I64(threes)) as i:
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


class BytePass(IntegerPass):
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
            with loop(builder, I64(0), steps) as step:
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


class LowBitPass(BytePass):
    """Unpacks weights of fewer than 8 bits into bytes. They are too small for vpmaddubsw to saturate."""

    def emit_sums(self, steps: Any) -> None:
        builder, bits, terms = self.builder, self.format.bits, self.format.terms
        with loop(builder, I64(0), builder.udiv(steps, I64(BUNDLE))) as bundle:
            for i in range(BUNDLE):
                stored, shift = divmod(i * bits, 8)
                step = builder.add(builder.mul(bundle, I64(bits)), I64(stored))
                w = self.at(self.given["w"], self.step_bytes, step)
                if shift < bits:  # no earlier weight starts in this step
                    self.emit_prefetches(step, w)
                inputs = self.rows_at(self.at(self.given["x"], BUNDLE * terms, bundle, i * terms))
                self.emit_step(inputs, {c: self.unpack(w, c, shift) for c in self.columns}, I32)

    def unpack(self, w: Any, column: int, shift: int) -> Any:
        builder, low = self.builder, self.load_weights(w, column)

        def each(value: int) -> Any:
            return low.type([value] * low.type.count)

        weights = builder.lshr(low, each(shift))
        if shift + self.format.bits > 8:
            high = self.load_weights(self.at(w, self.step_bytes, 1), column)
            weights = builder.or_(weights, builder.shl(high, each(8 - shift)))
        return builder.and_(weights, each(self.format.offset))

    def multiply_add(self, x: Any, w: Any, total: Any) -> Any:
        if self.target.dot_product != "plain":
            return super().multiply_add(x, w, total)
        lanes, words = self.target.lanes, ir.VectorType(I16, 2 * self.target.lanes)
        pairs = self.call(_X86_MULTIPLY_BYTES[32 * lanes], words, w, self.builder.bitcast(x, w.type))
        fours = self.call(_X86_MULTIPLY_PAIRS[32 * lanes], self.vector, pairs, words([1] * 2 * lanes))
        return self.builder.add(total, fours)

    def sum_at(self, row: int, column: int) -> Any:
        half = super().sum_at(row, column)
        return self.builder.add(half, half)


class MatrixPass(BytePass):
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
