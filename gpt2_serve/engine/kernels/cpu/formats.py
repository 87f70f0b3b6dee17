"""The weight formats: how a matrix and its inputs lie in memory, for one precision on one processor.

A matrix [K, N] is cut into panels of PANEL columns, and each panel into slabs along K. A tile goes through a
slab in steps. Each step holds `terms` consecutive weights of one column, then of the next, and so on:

    floats      slab = RUN steps of [PANEL]
    words       slab = header, then GROUP / terms steps of [PANEL, terms]
    bytes       slab = header, then GROUP / terms steps of [planes, PANEL, terms]
    low-bit     as bytes, but each BUNDLE of steps is stored in `bits` steps

A header has each column's float32 scale, and for Winograd's method each one's int32 correction after those.
Integers are multiplied as 16-bit words or as bytes, whichever the processor's best instruction takes. As
bytes, an int16 is 256 * high + low, in two planes of signed bytes, the high one first.

Low-bit weights are for drafts. A byte and those at its place in a bundle's other steps hold BUNDLE unsigned
integers, from the lowest bit of the first byte up. Each integer q stands for 2q - offset. Inputs are int8.

Integer inputs lie as [groups, rows] records. A record has GROUP words, or each plane's GROUP bytes, and then
a line with the float32 scale and the int32 correction (see `offset` and `winograd`).
"""

from dataclasses import dataclass
from functools import cached_property

from gpt2_serve.engine.kernels.cpu.arrays import CACHE_LINE, PANEL, padded_width
from gpt2_serve.engine.kernels.cpu.host import CpuTarget

RUN = 128  # float terms that are summed apart: one chain of thousands loses a digit to rounding
GROUP = 4 * PANEL  # integer terms that share a scale. A row's last group may be a shorter multiple of PANEL
PAIRED = 80  # by Winograd's method, each of a whole group's first terms is paired with the one this far on
BUNDLE = 8


@dataclass(frozen=True)
class WeightFormat:
    precision: str
    target: CpuTarget

    @cached_property
    def name(self) -> str:
        """Names all that a tile's code depends on."""
        return "_".join(map(str, [self.precision, *vars(self.target).values()])).replace(" ", "_")

    @cached_property
    def integer(self) -> bool:
        return self.precision.startswith("int")

    @cached_property
    def bits(self) -> int:
        return int(self.precision.removeprefix("int").removeprefix("float"))

    @cached_property
    def low_bit(self) -> bool:
        return self.bits < 8

    @cached_property
    def itemsize(self) -> int:
        """The bytes of a weight, once it is unpacked."""
        return -(-self.bits // 8)

    @cached_property
    def planes(self) -> int:
        """The bytes of an integer that are multiplied apart, or 0 if the instruction takes 16-bit words."""
        target = self.target
        words = target.dot_product == "plain" or (self.itemsize == 2 and not target.arm and not target.amx)
        return self.itemsize if self.low_bit or (self.integer and not words) else 0

    @cached_property
    def terms(self) -> int:
        """How many terms of a sum one lane of a multiplication covers."""
        if self.planes:
            return 8 if self.target.dot_product == "smmla" else 4
        return 2 if self.integer and not self.target.arm else 1

    @cached_property
    def offset(self) -> int:
        """What is added to each weight, since x86 multiplies unsigned bytes by signed ones.

        That adds `offset` times the sum of a group's inputs to each of its sums. The correction undoes it.
        """
        if self.low_bit:
            return (1 << self.bits) - 1
        return 0 if self.target.arm else (0, 0x80, 0x8080)[self.planes]

    @cached_property
    def winograd(self) -> bool:
        """Whether whole groups trade a third of their multiplications for additions, by Winograd's method:

            x[a] * w[a] + x[b] * w[b] = (x[a] + w[b]) * (x[b] + w[a]) - x[a] * x[b] - w[a] * w[b]

        The last two products belong to one operand each, so they go into its correction. Modulo 2**32 the
        sum is the same. The steps are stored in threes, a and b and a plain one, and then the rest.
        """
        return self.target.winograd and self.precision == "int16"

    @cached_property
    def record_bytes(self) -> int:
        """The size of one group of one row of integer inputs."""
        return GROUP * (self.planes or 2) + CACHE_LINE

    @cached_property
    def slab_depth(self) -> int:
        return GROUP if self.integer else RUN

    @cached_property
    def header_bytes(self) -> int:
        if not self.integer:
            return 0
        return 4 * PANEL * (2 if self.winograd else 1)

    @cached_property
    def slab_bytes(self) -> int:
        return self.header_bytes + self.slab_depth * PANEL * self.bits // 8

    @cached_property
    def slab_steps(self) -> int:
        """The steps that a tile takes through a slab: it sweeps it once for each pair of planes."""
        return self.slab_depth // self.terms * max(self.planes, 1) ** 2 * min(self.bits, 8) // 8

    def depth(self, inputs: int) -> int:
        """Returns how many terms each sum has. Integer ones are padded with zeros."""
        return padded_width(inputs) if self.integer else inputs

    def panel_bytes(self, inputs: int) -> int:
        depth = self.depth(inputs)
        return -(-depth // self.slab_depth) * self.header_bytes + depth * PANEL * self.bits // 8
