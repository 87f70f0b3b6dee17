"""Builds Arrow columns from results. Their types come from the annotations, and never from the values."""

import dataclasses
import itertools
import types
import typing
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa

SCALARS = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}


def field_column(results: Sequence[Any], shape: type, field: str) -> pa.Array:
    """Returns one field of a dataclass's instances. It is null where the result is None."""
    values = [None if result is None else getattr(result, field) for result in results]
    return _column(values, typing.get_type_hints(shape)[field])


def vector_column(arrays: Sequence[np.ndarray | None], ndim: int) -> pa.Array:
    """Returns a list of float32 for each vector, or a list of such lists for each matrix."""
    vector = pa.list_(pa.float32())
    if ndim == 1:
        return pa.array(arrays, vector)
    return pa.array([None if array is None else list(array) for array in arrays], pa.list_(vector))


def _column(values: list[Any], annotation: Any) -> pa.Array:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        (present,) = set(arguments) - {type(None)}
        return _column(values, present)
    if origin is Literal:
        return _column(values, type(arguments[0]))
    if origin is dict:
        return pa.array(values, pa.map_(*(SCALARS[part] for part in arguments)))
    if annotation in SCALARS:
        return pa.array(values, SCALARS[annotation])
    nulls = pa.array([value is None for value in values], pa.bool_())
    if origin in (list, tuple):
        offsets = pa.array([0, *itertools.accumulate(len(value or ()) for value in values)], pa.int32())
        items = _column([item for value in values for item in value or ()], arguments[0])
        return pa.ListArray.from_arrays(offsets, items, mask=nulls)
    names = [field.name for field in dataclasses.fields(annotation)]
    fields = [field_column(values, annotation, name) for name in names]
    return pa.StructArray.from_arrays(fields, names, mask=nulls)
