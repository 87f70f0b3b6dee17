"""Reads and extends a batch in any of Ray Data's formats: a dict of NumPy arrays, pandas, or Arrow."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from gpt2_serve.errors import InvalidRequest, quote

Batch = Any


def column_names(batch: Batch) -> list[Any]:
    return list(batch.column_names if isinstance(batch, pa.Table) else batch.keys())


def read_column(batch: Batch, names: Sequence[str], option: str) -> list[Any]:
    """Returns the one column that has one of these names, in any letter case. Every kind of null is None."""
    columns = column_names(batch)
    if not columns:
        return []
    found = [column for column in columns if str(column).casefold() in map(str.casefold, names)]
    if len(names) == 1 and names[0] in columns:
        found = list(names)
    if len(found) != 1:
        problem = (
            f"has both {' and '.join(map(quote, found))}"
            if found
            else f"has no column named {' or '.join(map(quote, names))}"
        )
        listing = ", ".join(map(quote, columns))
        raise InvalidRequest(f"The batch {problem}. Set {option} to one of its columns: {listing}.", option)
    column = batch[found[0]]
    if isinstance(batch, pa.Table):
        values = column.to_pylist()
    elif isinstance(batch, Mapping):
        values = column.tolist() if isinstance(column, np.ndarray) else column
    else:
        values = column.to_numpy(object, na_value=None).tolist()
    return [None if isinstance(value, float) and value != value else value for value in values]


def with_columns(batch: Batch, rows: Sequence[int], results: Mapping[str, pa.Array]) -> Batch:
    """Returns these rows of a batch, in its format, with the results after its own columns.

    The results stay in Arrow in every format, since a NumPy array of nulls would have no type.
    """
    taken = {str(name).casefold() for name in column_names(batch)}
    results = {_unused_name(name, taken): column for name, column in results.items()}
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


def _unused_name(name: str, taken: set[str]) -> str:
    choices = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(choice for choice in choices if choice not in taken)
