"""The tile sizes that suit each generation of card, and the choice of a matmul's tile for its shape."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch

from gpt2_serve.engine.sizing import ATTENTION_SPLITS, MAX_SPLIT_TOKENS

H100_MULTIPROCESSORS = 132
ATTENTION_PROGRAMS = 8  # for each multiprocessor, at most, in a step that is split. About half run at once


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
    amd: bool = False

    @property
    def warp_threads(self) -> int:
        """The most threads that a warp may have."""
        return 64 if self.amd else 32

    @property
    def matmul_options(self) -> dict[str, int]:
        """AMD's compiler would give the larger tiles another instruction, which adds 8 terms at a time."""
        return {"matrix_instr_nonkdim": 16} if self.amd else {}

    @property
    def sampler_options(self) -> dict[str, int]:
        """Unless it is told how many registers 16 warps may have, NVIDIA's assembler takes 64 and spills."""
        return {} if self.amd else {"maxnreg": 128}

    @property
    def low_rank_sizes(self) -> dict[str, int]:
        if self.cublas:  # with no tensor cores, larger tiles would spill
            return {"K_TILE": 16, "COLUMNS": 64}
        return {"K_TILE": 256, "COLUMNS": 256, "num_stages": 2 if self.amd else 4}

    @property
    def cublas(self) -> bool:
        """Whether the matmuls go to cuBLAS, whose choice of algorithm, and so bits, depend on the batch."""
        return not self.tiles

    def attention_shares(self, rows: int, heads: int) -> int:
        """Returns how many programs may share the splits of one head of one tile, in a step of this size."""
        if self.amd or rows > MAX_SPLIT_TOKENS:  # on AMD, a barrier does not wait for a program's stores
            return 1
        return min(max(ATTENTION_PROGRAMS * self.multiprocessors // (rows * heads), 1), ATTENTION_SPLITS)


def card_for(
    capability: tuple[int, int], multiprocessors: int = H100_MULTIPROCESSORS, amd: bool = False
) -> Card:
    if capability < (8, 0):  # Triton uses no tensor cores on a T4, and more keys would spill there
        return Card((), key_tile=16, multiprocessors=multiprocessors, amd=amd)
    return Card(TENSOR_CORE_TILES, key_tile=64, multiprocessors=multiprocessors, amd=amd)


def card_of(device: torch.device | str) -> Card:
    found = torch.cuda.get_device_properties(device)
    return card_for((found.major, found.minor), found.multi_processor_count, amd=bool(torch.version.hip))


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
