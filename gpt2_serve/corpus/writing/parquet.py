"""Writes Parquet, with a type for each column that holds its values in every file of the input.

Columns that came from Parquet are copied as Arrow holds them.
"""

import datetime
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
from more_itertools import constrained_batches

from gpt2_serve.corpus.columns import arrow_type
from gpt2_serve.corpus.notices import tell
from gpt2_serve.corpus.reading.columnar import ArrowCells, Block, column_parts, python_values
from gpt2_serve.corpus.reading.corpus import Corpus
from gpt2_serve.corpus.reading.shapes import MIXED, Long, Shape, merged
from gpt2_serve.corpus.reading.table import UNDECLARED_TYPES, Table
from gpt2_serve.corpus.rows import InputRow, Results, Tally
from gpt2_serve.corpus.tasks import Task
from gpt2_serve.corpus.writing.writer import Columns, Writer, as_text, utf8
from gpt2_serve.errors import quote

ROW_GROUP_BYTES = 8 << 20
MANY_CATEGORIES = 1000
# These keep their own types in the footer, such as a label's class names. Spark's would hide the results.
KEPT_METADATA = (b"pandas", b"huggingface", b"geo")
_TYPES = {
    None: pa.null(),
    bool: pa.bool_(),
    int: pa.int64(),
    Long: pa.int64(),
    float: pa.float64(),
    datetime.date: pa.date32(),
    datetime.datetime: pa.timestamp("us"),
    datetime.time: pa.time64("us"),
    datetime.timedelta: pa.duration("us"),
}


class ParquetWriter(Writer):
    longest_repeated = 20_000  # since a row group stores a repeated text once

    def __init__(self, columns: Columns, corpus: Corpus, task: Task) -> None:
        self.columns = columns
        types = [
            *_input_types(corpus),
            *map(arrow_type, task.fields.values()),
            pa.string(),
        ]  # and the error's
        schemas = [table.schema for table in corpus.tables]
        alike = schemas and all(each is not None and each.equals(schemas[0]) for each in schemas)
        names = [utf8(name).decode() for name in columns.names]
        metadata = (alike and schemas[0].metadata) or {}
        kept = {key: value for key, value in metadata.items() if key in KEPT_METADATA}
        self._schema = pa.schema(list(zip(names, types, strict=True)), kept)

    def encode(self, results: Results, tally: Tally) -> bytes:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, self._schema) as stream:
            for block, run in groupby(results, lambda each: getattr(each[0].cells, "block", None)):
                stream.write_batch(self._batch(block, list(run)))
        return bytes(sink.getvalue())

    def assemble(self, chunks: Iterable[bytes], file: IO[bytes], scratch: Path | None = None) -> None:
        with pq.ParquetWriter(file, self._schema, compression="zstd") as writer:
            for group in constrained_batches(chunks, ROW_GROUP_BYTES, strict=False):
                tables = (pa.ipc.open_stream(chunk).read_all() for chunk in group)
                writer.write_table(pa.concat_tables(tables).combine_chunks())

    def _batch(self, block: Block | None, results: Results) -> pa.RecordBatch:
        columns, rows, types = self.columns, [row for row, _ in results], iter(self._schema.types)
        if block:
            inputs = [_copied(block, rows, name, next(types)) for name in columns.inputs]
        else:
            inputs = [
                _array_of([None if name in row.omitted else row.cells.get(name) for row in rows], next(types))
                for name in columns.inputs
            ]
        found = [
            _array_of([fields.get(field) for _, fields in results], next(types)) for field in columns.results
        ]
        return pa.record_batch([*inputs, *found], schema=self._schema)


def _copied(block: Block, rows: list[InputRow], name: str, kind: pa.DataType) -> pa.Array:
    if name not in block.names:
        return pa.nulls(len(rows), kind)
    column = block.batch.column(name)
    indices = [
        None if name in row.omitted else row.cells.index for row in rows if isinstance(row.cells, ArrowCells)
    ]
    try:
        array = column.take(pa.array(indices, pa.int64()))
    except pa.ArrowNotImplementedError:  # as for Polars' string views
        array = pa.concat_arrays(
            [pa.nulls(1, column.type) if at is None else column.slice(at, 1) for at in indices]
        )
    if (
        pa.types.is_dictionary(array.type)
        and not array.type.ordered
        and len(array.dictionary) > MANY_CATEGORIES
    ):
        array = array.dictionary_decode().dictionary_encode()  # or every chunk would hold them all
    if array.type == kind:
        return array
    try:
        return array.cast(kind)
    except pa.ArrowException:
        return _array_of(python_values(array), kind)


def _input_types(corpus: Corpus) -> list[pa.DataType]:
    """Returns a type for each column that holds its values in every file."""
    shapes: dict[str, Shape] = {}
    declared: dict[str, dict[pa.DataType, None]] = {column: {} for column in corpus.columns}
    for table in corpus.tables:
        if table.format in UNDECLARED_TYPES:
            assert table.shapes is not None  # the corpus was opened as typed
            for column, shape in table.shapes.items():
                shapes[column] = merged(shapes.get(column), shape)
        else:
            for column, kind in zip(table.columns, _declared_types(table), strict=True):
                declared[column][kind] = None
    types, as_texts = [], []
    for column in corpus.columns:
        kind = _common([*declared[column], _shape_type(shapes.get(column))])
        converted = corpus.tables if declared[column].keys() - {kind} else ()
        if kind is not None and (
            (shapes.get(column) is Long and pa.types.is_floating(kind))
            or not all(_holds(kind, table, column) for table in converted if table.schema)
        ):
            kind = None
        if kind is not None and pa.types.is_dictionary(kind):  # each file or row group has its own categories
            kind = pa.dictionary(pa.int32(), kind.value_type, kind.ordered)
        if kind is None or shapes.get(column) is MIXED:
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


def _shape_type(shape: Shape) -> pa.DataType:
    if isinstance(shape, list):
        return pa.list_(_shape_type(shape[0]))
    if isinstance(shape, dict):  # Parquet has no empty struct
        fields = [(key, _shape_type(each)) for key, each in shape.items()]
        return pa.struct(fields) if shape and all(map(_is_utf8, shape)) else pa.string()
    return _TYPES.get(shape, pa.string())


def _is_utf8(text: str) -> bool:
    return utf8(text).decode() == text


def _array_of(values: list[Any], kind: pa.DataType) -> pa.Array:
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
