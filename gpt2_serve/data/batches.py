"""Reads and extends a batch in any of Ray Data's formats: a dict of NumPy arrays, pandas, or Arrow."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from gpt2_serve.corpus.rows import find_column, unused_name

DataBatch = Any


def column_names(batch: DataBatch) -> list[Any]:
    return list(batch.column_names if isinstance(batch, pa.Table) else batch.keys())


def read_column(batch: DataBatch, names: Sequence[str], option: str) -> list[Any]:
    """Returns the one column that has one of these names, in any letter case. Every kind of null is None."""
    columns = column_names(batch)
    if not columns:
        return []
    column = batch[find_column(columns, names, option, "The batch")]
    if isinstance(batch, pa.Table):
        values = column.to_pylist()
    elif isinstance(batch, Mapping):
        values = column.tolist() if isinstance(column, np.ndarray) else column
    else:
        values = column.to_numpy(object, na_value=None).tolist()
    return list(map(_plain, values))


def _plain(cell: Any) -> Any:
    if isinstance(cell, list | tuple) and any(isinstance(each, np.generic) for each in cell):
        return list(map(_plain, cell))
    if hasattr(cell, "__array__"):
        cell = np.asarray(cell).tolist()
    return None if isinstance(cell, float) and cell != cell else cell


def with_columns(batch: DataBatch, rows: Sequence[int], results: Mapping[str, pa.Array]) -> DataBatch:
    """Returns these rows of a batch, in its format, with the results after its own columns.

    The results stay in Arrow in every format, since a NumPy array of nulls would have no type.
    """
    taken = list(map(str, column_names(batch)))
    results = {unused_name(name, taken): column for name, column in results.items()}
    repeats = len(set(rows)) < len(rows)
    if isinstance(batch, pa.Table):
        table = batch.take(list(rows)) if repeats else batch
        for name, column in results.items():
            table = table.append_column(name, column)
        return table
    if isinstance(batch, Mapping):
        return {name: _take(column, rows) if repeats else column for name, column in batch.items()} | results

    from pandas.arrays import ArrowExtensionArray

    frame = batch.take(rows).reset_index(drop=True) if repeats else batch
    return frame.assign(**{name: ArrowExtensionArray(column) for name, column in results.items()})


def _take(column: Any, rows: Sequence[int]) -> Any:
    return column[list(rows)] if isinstance(column, np.ndarray) else [column[row] for row in rows]
