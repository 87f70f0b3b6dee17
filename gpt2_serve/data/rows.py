"""Runs a batch's rows through an LLM, so that a bad row fails alone."""

import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from more_itertools import chunked, flatten

from gpt2_serve.corpus.cell_text import Failed
from gpt2_serve.errors import GenerationFailed, InvalidRequest

Call = Callable[[list[Any]], Sequence[Any]]  # returns a result for each row


def checked_seed(value: Any) -> Any:
    """Returns a row's seed, whose type and range the LLM checks."""
    if value is None:
        return Failed("The seed is null.")
    if isinstance(value, float) and value.is_integer():  # a null makes NumPy's integers floats
        if abs(value) >= 2**53:
            return Failed('The seed was rounded to a float. Use batch_format="pyarrow".')
        return int(value)
    return value


def paired(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    """Returns each row's two cells, or the first of them that failed."""
    pairs = zip(first, second, strict=True)
    return [next((cell for cell in pair if isinstance(cell, Failed)), pair) for pair in pairs]


def run_rows(call: Call, rows: Sequence[Any], rows_per_call: int, calls_at_once: int) -> list[Any]:
    """Returns each row's result, or its `Failed`. The engine batches the calls that run at once."""
    chunks = chunked((row for row in rows if not isinstance(row, Failed)), rows_per_call)
    with ThreadPoolExecutor(calls_at_once, "rows") as pool:
        results = flatten(pool.map(lambda chunk: _bisecting(call, chunk), chunks))
        return [row if isinstance(row, Failed) else next(results) for row in rows]


def _bisecting(call: Call, rows: list[Any]) -> list[Any]:
    """A bad row fails a whole call, so a call that fails is halved until that row is alone."""
    try:
        return list(call(rows))
    except (InvalidRequest, GenerationFailed) as error:
        if len(rows) == 1:
            message = error.message.removeprefix("prompt[0]: ")  # the index is the call's, not the batch's
            return [Failed(re.sub(r"\binputs\[0\]", "the text", message, count=1))]
    half = len(rows) // 2
    return _bisecting(call, rows[:half]) + _bisecting(call, rows[half:])
