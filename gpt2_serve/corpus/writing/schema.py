"""Chooses an Arrow type for each column of the output, and converts values to it."""

import datetime
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from gpt2_serve.cli.options import InputFormat
from gpt2_serve.cli.terminal import tell
from gpt2_serve.corpus.reading.columnar import column_parts
from gpt2_serve.corpus.reading.corpus import Corpus
from gpt2_serve.corpus.reading.table import Table
from gpt2_serve.corpus.writing.values import as_text, utf8
from gpt2_serve.errors import quote

# A shape is a class, None for no value yet, a list of one shape, or a dict of shapes.
Shape = Any

MAX_FIELDS, MAX_DEPTH = 1000, 30  # an object with more keys is likely a map, such as of counts by word
_MIXED = object  # has no one type, and is written as text


class _Long:
    """Whole numbers that a float would round."""


_WIDER = {
    frozenset((int, float)): float,
    frozenset((int, _Long)): _Long,
    frozenset((datetime.date, datetime.datetime)): datetime.datetime,
}
_TYPES = {
    None: pa.null(),
    bool: pa.bool_(),
    int: pa.int64(),
    _Long: pa.int64(),
    float: pa.float64(),
    datetime.date: pa.date32(),
    datetime.datetime: pa.timestamp("us"),
    datetime.time: pa.time64("us"),
    datetime.timedelta: pa.duration("us"),
}


def input_types(corpus: Corpus) -> list[pa.DataType]:
    """Returns a type for each column that holds its values in every file."""
    shapes: dict[str, Shape] = {}
    declared: dict[str, dict[pa.DataType, None]] = {column: {} for column in corpus.columns}
    for table in corpus.tables:
        if table.format in (InputFormat.jsonl, InputFormat.xlsx):
            for row in table.rows():
                for column, value in row.cells.items():
                    shapes[column] = _widened(shapes.get(column), value)
        else:
            for column, kind in zip(table.columns, _declared_types(table), strict=True):
                declared[column][kind] = None
    types, as_texts = [], []
    for column in corpus.columns:
        kind = _common([*declared[column], _arrow_type(shapes.get(column))])
        converted = corpus.tables if declared[column].keys() - {kind} else ()
        if kind is not None and (
            (shapes.get(column) is _Long and pa.types.is_floating(kind))
            or not all(_holds(kind, table, column) for table in converted if table.schema)
        ):
            kind = None
        if kind is not None and pa.types.is_dictionary(kind):  # each file or row group has its own categories
            kind = pa.dictionary(pa.int32(), kind.value_type, kind.ordered)
        if kind is None or shapes.get(column) is _MIXED:
            as_texts.append(column)
        types.append(pa.string() if kind is None or corpus.text is not None else kind)
    if as_texts:
        tell(f"note: No one type holds all of {' or '.join(map(quote, as_texts))}, which is written as text.")
    return types


def _declared_types(table: Table) -> list[pa.DataType]:
    own = table.schema.types if table.schema else []
    return own + [pa.string()] * (len(table.columns) - len(own))


def _holds(kind: pa.DataType, table: Table, column: str) -> bool:
    """Returns whether a Parquet file's column loses nothing in the type that it shares with other files."""
    own = dict(zip(table.columns, table.schema.types, strict=False)).get(column, kind)
    if own == kind or pa.types.is_null(own) or pa.types.is_dictionary(own):
        return True
    try:
        for array in column_parts(table.source, table.columns.index(column)):
            array.cast(kind)
    except pa.ArrowInvalid:
        return False
    except pa.ArrowException:  # Arrow has no such cast, so each value is converted
        pass
    return True


def _common(types: Sequence[pa.DataType]) -> pa.DataType | None:
    def unify(types: Sequence[pa.DataType]) -> pa.DataType | None:
        try:
            return pa.unify_schemas(
                [pa.schema({"": kind}) for kind in types], promote_options="permissive"
            ).types[0]
        except pa.ArrowException:
            return None

    # A file of categories goes with one that has the same values plain.
    return unify(types) or unify(
        [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in types]
    )


def _widened(shape: Shape, value: Any, depth: int = 0) -> Shape:
    """Returns the shape that also holds this value. Lists and dicts are changed in place."""
    kind: Any = type(value)
    if value is None or shape is _MIXED:
        return shape
    if kind in (list, dict):
        if depth > MAX_DEPTH or (shape is not None and type(shape) is not kind):
            return _MIXED
        if kind is list:
            shape = shape or [None]
            for item in value:
                shape[0] = _widened(shape[0], item, depth + 1)
            return shape
        shape = shape or {}
        for key, item in value.items():
            shape[key] = _widened(shape.get(key), item, depth + 1)
        return shape if len(shape) <= MAX_FIELDS else _MIXED
    if kind is int and abs(value) > 2**53:
        kind = _Long if -(2**63) <= value < 2**63 else _MIXED
    if shape is None or shape is kind:
        return kind
    return _MIXED if isinstance(shape, list | dict) else _WIDER.get(frozenset((shape, kind)), _MIXED)


def _arrow_type(shape: Shape) -> pa.DataType:
    if isinstance(shape, list):
        return pa.list_(_arrow_type(shape[0]))
    if isinstance(shape, dict):  # Parquet has no empty struct
        fields = [(key, _arrow_type(each)) for key, each in shape.items()]
        return pa.struct(fields) if shape and all(map(_is_utf8, shape)) else pa.string()
    return _TYPES.get(shape, pa.string())


def _is_utf8(text: str) -> bool:
    return utf8(text).decode() == text


def array_of(values: list[Any], kind: pa.DataType) -> pa.Array:
    if all(value is None for value in values):
        return pa.nulls(len(values), kind)
    try:
        return pa.array(values, kind)
    except (pa.ArrowException, TypeError, ValueError, OverflowError):
        return pa.array([_converted(value, kind) for value in values], kind)


def _converted(value: Any, kind: pa.DataType) -> Any:
    if value is None:
        return None
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return [_converted(item, kind.value_type) for item in value]
    if pa.types.is_struct(kind):
        return {field.name: _converted(value.get(field.name), field.type) for field in kind}
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return utf8(as_text(value))
    if pa.types.is_floating(kind):
        return float(value)
    if pa.types.is_timestamp(kind) and type(value) is datetime.date:
        return datetime.datetime.combine(value, datetime.time())
    return value
