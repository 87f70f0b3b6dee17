"""Gives results their Arrow types, in Parquet and in `gpt2_serve.data`.

A type comes from an annotation, and never from the values, so that it is the same in every batch.
"""

import dataclasses
import itertools
import types
import typing
from collections.abc import Sequence
from typing import Any, Literal

import pyarrow as pa

from gpt2_serve.corpus.tasks import Float32

SCALARS: dict[Any, pa.DataType] = {
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
    str: pa.string(),
    Float32: pa.float32(),
}


def arrow_type(annotation: Any) -> pa.DataType:
    return _column([], annotation).type


def field_column(results: Sequence[Any], shape: type, field: str) -> pa.Array:
    """Returns one field of a dataclass's instances. It is null where the result is None."""
    values = [None if result is None else getattr(result, field) for result in results]
    return _column(values, typing.get_type_hints(shape)[field])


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
