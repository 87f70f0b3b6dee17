"""Finds the one type that holds all the values of a column of JSON, or of a workbook."""

import datetime
from typing import Any

# A shape is a class, None for no value yet, a list of one shape, or a dict of shapes.
Shape = Any

MAX_FIELDS, MAX_DEPTH = 1000, 30  # an object with more keys is likely a map, such as of counts by word
MIXED = object  # has no one type, and is written as text


class Long:
    """Whole numbers that a float would round."""


_WIDER = {
    frozenset((int, float)): float,
    frozenset((int, Long)): Long,
    frozenset((datetime.date, datetime.datetime)): datetime.datetime,
}


def widened(shape: Shape, value: Any, depth: int = 0) -> Shape:
    """Returns the shape that also holds this value. Lists and dicts are changed in place."""
    kind: Any = type(value)
    if value is None or shape is MIXED:
        return shape
    if kind in (list, dict):
        if depth > MAX_DEPTH or (shape is not None and type(shape) is not kind):
            return MIXED
        if kind is list:
            shape = shape or [None]
            for item in value:
                shape[0] = widened(shape[0], item, depth + 1)
            return shape
        shape = shape or {}
        for key, item in value.items():
            shape[key] = widened(shape.get(key), item, depth + 1)
        return shape if len(shape) <= MAX_FIELDS else MIXED
    if kind is int and abs(value) > 2**53:
        kind = Long if -(2**63) <= value < 2**63 else MIXED
    return kind if shape is kind else merged(shape, kind)


def merged(one: Shape, other: Shape) -> Shape:
    """Returns the shape that holds the values of both, as those of one column in two files."""
    if one is None or other is None:
        return other if one is None else one
    if isinstance(one, list) and isinstance(other, list):
        return [merged(one[0], other[0])]
    if isinstance(one, dict) and isinstance(other, dict):
        fields = {key: merged(one.get(key), other.get(key)) for key in one | other}
        return fields if len(fields) <= MAX_FIELDS else MIXED
    if isinstance(one, list | dict) or isinstance(other, list | dict):
        return MIXED
    return one if one is other else _WIDER.get(frozenset((one, other)), MIXED)
