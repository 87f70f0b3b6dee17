"""Rounds an adapter's factors for storage.

A step with many adapters is bound by reading them, so they are float16 unless the model is float32. Trained
factors can be far below float16's range, so each row is first scaled by a power of two, which is exact.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gpt2_serve.engine.batch import Floats
from gpt2_serve.models.formats.lora import Factors


class StoredFactors(NamedTuple):
    """They add `((x @ down.T) * scales) @ up` to a matmul's result."""

    down: np.ndarray  # [rank, inputs]
    up: np.ndarray  # [rank, outputs]
    scales: Floats  # [rank]


def factor_type(precision: str) -> str:
    return "float32" if precision == "float32" else "float16"


def stored_as(factors: Factors, dtype: DTypeLike) -> StoredFactors:
    with np.errstate(over="ignore", under="ignore"):  # an infinite scale fails only the adapter's own rows
        (down, first), (up, second) = _normalized(factors.down), _normalized(factors.up)
        scales = np.ldexp(factors.scale, first + second).astype(np.float32)
        return StoredFactors(down.astype(dtype, order="C"), up.astype(dtype, order="C"), scales)


def _normalized(matrix: Floats) -> tuple[Floats, np.ndarray]:
    """Brings each row's largest magnitude to between 1/2 and 1. Also returns the exponents that undo that."""
    _, exponents = np.frexp(np.abs(matrix).max(axis=1))
    exponents = exponents.clip(min=-126)  # so that the factor is a float32
    return matrix * np.ldexp(np.float32(1), -exponents)[:, None], exponents
