"""Reads Parquet and Arrow files. A cell stays in Arrow's memory until it is asked for, and keeps its type."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from gpt2_serve.corpus.files import InputFormat
from gpt2_serve.corpus.notices import Failure
from gpt2_serve.corpus.reading.source import Source
from gpt2_serve.corpus.rows import InputRow
from gpt2_serve.errors import quote

BATCH_ROWS = 256


class Block:
    """Neighbouring rows of one file."""

    def __init__(self, batch: pa.RecordBatch) -> None:
        self.batch = batch
        self.names = dict.fromkeys(batch.schema.names)
        self._values: dict[str, list[Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Block, (self.batch,)

    def values(self, name: str) -> list[Any]:
        if name not in self._values:
            self._values[name] = python_values(self.batch.column(name))
        return self._values[name]


class ArrowCells(Mapping[str, Any]):
    __slots__ = ("block", "index")

    def __init__(self, block: Block, index: int) -> None:
        self.block, self.index = block, index

    def __getitem__(self, name: str) -> Any:
        if name not in self.block.names:
            raise KeyError(name)
        return self.block.values(name)[self.index]

    def __iter__(self) -> Iterator[str]:
        return iter(self.block.names)

    def __len__(self) -> int:
        return len(self.block.names)


def python_values(array: pa.Array) -> list[Any]:
    try:
        values: list[Any] = array.to_pylist()
    except (ValueError, OverflowError):  # such as a date past the year 9999, or a text that is not UTF-8
        is_text = pa.types.is_string(array.type) or pa.types.is_large_string(array.type)
        values = array.cast(pa.large_binary() if is_text else pa.string()).to_pylist()
    if pa.types.is_floating(array.type):
        return [value if value == value else None for value in values]  # JSON has no NaN
    return values


def describe(source: Source) -> tuple[pa.Schema, int]:
    """Returns the file's schema and its number of rows."""
    with _opened(source) as (schema, num_rows, batches):
        num_rows = sum(map(len, batches)) if num_rows is None else num_rows
    for name in schema.names:
        if len(schema.get_all_field_indices(name)) > 1:
            raise Failure(f"{source.name} has two columns named {quote(name)}. Rename one.")
    return schema, num_rows


def columnar_rows(
    source: Source, columns: list[str], constants: Mapping[str, str | None]
) -> Iterator[InputRow]:
    """Yields the rows, with their columns named as in `columns`. A row's `line` is its number."""
    line = 0
    with _opened(source) as (_, _, batches):
        for batch in batches:
            added = [pa.repeat(pa.scalar(value, pa.string()), len(batch)) for value in constants.values()]
            block = Block(pa.record_batch([*batch.columns, *added], [*columns, *constants]))
            for index in range(len(batch)):
                line += 1
                yield InputRow(line, ArrowCells(block, index))


def column_parts(source: Source, index: int) -> Iterator[pa.Array]:
    with _opened(source) as (_, _, batches):
        yield from (batch.column(index) for batch in batches)


@contextlib.contextmanager
def _opened(source: Source) -> Iterator[tuple[pa.Schema, int | None, Iterator[pa.RecordBatch]]]:
    """Yields the schema, the number of rows if the file states it, and small batches."""
    try:
        with source.seekable() as file:
            if source.binary == InputFormat.parquet:
                # With a buffer, a large row group is read as it is needed, and not all at once. Spark's
                # timestamps would overflow in nanoseconds, before 1678 and after 2261.
                table = pq.ParquetFile(
                    file, buffer_size=1 << 20, pre_buffer=False, coerce_int96_timestamp_unit="us"
                )
                yield (
                    table.schema_arrow,
                    table.metadata.num_rows,
                    table.iter_batches(BATCH_ROWS, use_threads=False),
                )
                return
            is_stream = file.read(1) != b"A"
            file.seek(0)
            reader = pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)
            stored = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
            yield reader.schema, None, _small(stored)
    except pa.ArrowException as error:
        raise Failure(f"{source.name} cannot be read as {str(source.binary).title()}: {error}") from None


def _small(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Yields copies, since a slice would hold on to its whole batch, and be pickled with it."""
    for batch in batches:
        batch.validate(full=True)  # Arrow's reader trusts the file's offsets
        for start in range(0, len(batch), BATCH_ROWS):
            yield pa.concat_batches([batch.slice(start, BATCH_ROWS)])
