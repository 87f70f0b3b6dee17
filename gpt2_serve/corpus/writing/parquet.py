"""Writes Parquet. Columns that came from Parquet are copied as Arrow holds them."""

from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq
from more_itertools import constrained_batches

from gpt2_serve.cli.tasks import Task
from gpt2_serve.corpus.reading.columnar import ArrowCells, Block, python_values
from gpt2_serve.corpus.reading.corpus import Corpus
from gpt2_serve.corpus.reading.rows import Row
from gpt2_serve.corpus.writing.layout import Columns, Results, Tally, Writer
from gpt2_serve.corpus.writing.schema import array_of, input_types
from gpt2_serve.corpus.writing.values import utf8

ROW_GROUP_BYTES = 8 << 20
MANY_CATEGORIES = 1000
# These keep their own types in the footer, such as a label's class names. Spark's would hide the results.
KEPT_METADATA = (b"pandas", b"huggingface", b"geo")

_RESULT_TYPES = {
    **dict.fromkeys(("completion", "finish_reason", "word", "token", "error"), pa.string()),
    **dict.fromkeys(("choice", "num_tokens", "word_index", "token_index", "token_id", "rank"), pa.int64()),
    **dict.fromkeys(
        ("logprob", "mean_nll", "perplexity", "surprisal_bits", "entropy", "variance"), pa.float64()
    ),
    "shares_token": pa.bool_(),
    "top": pa.list_(pa.struct({"id": pa.int64(), "text": pa.string(), "logprob": pa.float64()})),
    "embedding": pa.list_(pa.float32()),
}


class ParquetWriter(Writer):
    longest_repeated = 20_000  # since a row group stores a repeated text once

    def __init__(self, columns: Columns, corpus: Corpus, task: Task) -> None:
        self.columns = columns
        results = [_RESULT_TYPES[field] for field in columns.results]
        if task.options.get("pooling") == "none":
            results[0] = pa.list_(results[0])  # a vector for each token
        types = [*input_types(corpus), *results]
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
                array_of([None if name in row.omitted else row.cells.get(name) for row in rows], next(types))
                for name in columns.inputs
            ]
        found = [
            array_of([fields.get(field) for _, fields in results], next(types)) for field in columns.results
        ]
        return pa.record_batch([*inputs, *found], schema=self._schema)


def _copied(block: Block, rows: list[Row], name: str, kind: pa.DataType) -> pa.Array:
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
        return array_of(python_values(array), kind)
