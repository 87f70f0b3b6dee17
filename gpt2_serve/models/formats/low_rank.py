"""The arithmetic of merging an adapter. Its bits depend on no BLAS, thread count or processor."""

import numpy as np

from gpt2_serve.engine.batch import Floats

SLICE_VALUES = 1 << 16  # are in float64 at a time, so that they stay in the cache
BLAS_RANK = 48  # below it, waking BLAS's threads costs more than they save, and takes cores from the engine
BLAS_SLICE_VALUES = 1 << 21


def add_product(weight: Floats, left: np.ndarray, right: np.ndarray, scale: float) -> None:
    """Adds `scale * left @ right` to a weight, in place.

    Each row of `left` and column of `right` is first rounded to a grid about as fine as float32's. Then every
    product and partial sum is exact in float64, so the order in which they are added cannot show.
    """
    bits = (53 - (len(right) - 1).bit_length()) // 2
    left, right = _on_grid(left, bits), np.ascontiguousarray(_on_grid(right.T, bits).T)
    blas = len(right) >= BLAS_RANK
    for rows in _slices(weight, BLAS_SLICE_VALUES if blas else SLICE_VALUES):
        product = left[rows] @ right if blas else np.einsum("ir,ro->io", left[rows], right)
        product *= scale
        product += weight[rows]
        weight[rows] = product


def set_norms(weight: Floats, norms: np.ndarray) -> None:
    """Scales each column of a weight to the given norm, in place, as DoRA does."""
    squares = np.zeros(weight.shape[1])
    for rows in _slices(weight, SLICE_VALUES):
        squares += np.square(weight[rows], dtype=np.float64, order="C").sum(axis=0)
    weight *= (norms / np.sqrt(squares)).astype(np.float32)


def _on_grid(matrix: np.ndarray, bits: int) -> np.ndarray:
    """Rounds each row to integers of at most 2**bits, times one power of two."""
    wide = matrix.astype(np.float64)
    _, exponents = np.frexp(np.abs(wide).max(axis=1, keepdims=True))
    rounded: np.ndarray = np.ldexp(np.rint(np.ldexp(wide, bits - exponents)), exponents - bits)
    return rounded


def _slices(weight: Floats, values: int) -> list[slice]:
    step = max(values // weight.shape[1], 1)
    return [slice(start, start + step) for start in range(0, len(weight), step)]
