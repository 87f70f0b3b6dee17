"""Chooses the tile sizes that suit each generation of card."""

from dataclasses import dataclass
from typing import NamedTuple

FEW_ROWS = 16


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


@dataclass(frozen=True)
class Card:
    k_tile: int
    few_rows: Tile  # narrow, so that enough programs read the weights at once
    many_rows: Tile
    key_tile: int
    cublas: bool = False  # for the matmuls. Its choice of algorithm, and so its bits, depend on the batch


def card_for(capability: tuple[int, int]) -> Card:
    if capability < (8, 0):  # Triton uses no tensor cores on a T4, and larger tiles spill there
        return Card(16, Tile(16, 16, 2, 2), Tile(32, 32, 4, 2), key_tile=16, cublas=True)
    # From 64 rows Hopper would switch to another instruction, which need not round in the same way.
    return Card(128, Tile(16, 16, 2, 5), Tile(32, 64, 4, 3), key_tile=64)
