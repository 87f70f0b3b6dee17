"""The tile sizes that suit each generation of card, and the choice of a matmul's tile for its shape."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

H100_MULTIPROCESSORS = 132


class Tile(NamedTuple):
    """The part of a matmul's result that one program computes, `depth` terms of each sum at a time."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}x{self.depth}"


# Tensor cores add 16 terms at a time, in order, so a tile's sizes change no sum. The instruction might:
# from 64 rows on 4 warps, Hopper takes wgmma in place of mma.sync. Here that is the last tile alone.
TENSOR_CORE_TILES = (
    Tile(16, 16, 128, warps=2, stages=5),
    Tile(32, 32, 128, warps=4, stages=4),
    Tile(32, 64, 128, warps=4, stages=3),
    Tile(64, 64, 64, warps=2, stages=3),
    Tile(128, 128, 64, warps=8, stages=3),
)


@dataclass(frozen=True)
class Card:
    tiles: tuple[Tile, ...]  # from the smallest, whose bits the others must give
    key_tile: int
    multiprocessors: int

    @property
    def cublas(self) -> bool:
        """Whether the matmuls go to cuBLAS, whose choice of algorithm, and so bits, depend on the batch."""
        return not self.tiles


def card_for(capability: tuple[int, int], multiprocessors: int = H100_MULTIPROCESSORS) -> Card:
    if capability < (8, 0):  # Triton uses no tensor cores on a T4, and more keys would spill there
        return Card((), key_tile=16, multiprocessors=multiprocessors)
    return Card(TENSOR_CORE_TILES, key_tile=64, multiprocessors=multiprocessors)


def grid_for(tile: Tile, rows: int, columns: int) -> tuple[int, int]:
    return -(-rows // tile.rows), -(-columns // tile.columns)


@lru_cache(4096)
def best_tile(tiles: tuple[Tile, ...], multiprocessors: int, rows: int, columns: int) -> Tile:
    """Returns the first tile with which the busiest multiprocessor reads the least.

    Small tiles read the same operands again and again, and large ones leave multiprocessors idle.
    """

    def most_read(tile: Tile) -> int:
        down, across = grid_for(tile, rows, columns)
        return -(-down * across // multiprocessors) * (tile.rows + tile.columns)

    return min(tiles, key=most_read)
