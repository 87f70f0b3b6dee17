"""Joins rows of one word each into texts, and checks that each text's words are in a known order."""

import contextlib
import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, pairwise

from gpt2_serve.cli.errors import Failure
from gpt2_serve.cli.options import Files
from gpt2_serve.cli.reading.positions import PositionColumns
from gpt2_serve.cli.reading.rows import Passage, Row
from gpt2_serve.cli.reading.texts import Texts
from gpt2_serve.cli.terminal import Notes, tell
from gpt2_serve.errors import quote


def grouped(rows: Iterable[Row]) -> Iterator[Passage]:
    """Groups neighbouring rows. A bad row keeps its place, and does not end its group."""
    passage: Passage = []
    current = None
    for row in rows:
        if not row.error and row.group != current:
            if passage:
                yield _numbered(passage)
            passage, current = [], row.group
        passage.append(row)
    if passage:
        yield _numbered(passage)


def _numbered(passage: Passage) -> Passage:
    """Gives each row its word's index in the text. Rows at one position share a word."""
    words = [row for row in passage if not row.error]
    indices = {position: index for index, position in enumerate(sorted({row.position for row in words}))}
    for index, row in enumerate(words):
        row.word_index = indices[row.position] if row.position else index
    return passage


def words_of(passage: Passage) -> list[str]:
    words = {row.word_index: row.text for row in passage if not row.error}
    return [words[index] for index in range(len(words))]


def check_groups(parts: Sequence[Texts], files: Files) -> bool:
    """Refuses words whose order is in doubt. Returns whether the rows of some group lie apart."""
    with contextlib.closing(sqlite3.connect("")) as seen:  # a temporary file, so that memory does not grow
        seen.execute("CREATE TABLE runs (name TEXT PRIMARY KEY) WITHOUT ROWID")
        if files.order_by:
            return _check_positions(chain.from_iterable(parts), seen, files)
        warning = None
        for part in parts:
            columns = PositionColumns(part)
            for passage in grouped(part):
                if not passage[0].error and not _is_new(seen, passage[0]):
                    raise _comes_back(passage[0], part, files, several=len(parts) > 1)
                columns.watch(passage)
            warning = warning or columns.warning()
    if warning:
        tell(f"warning: {warning}")
    return False


def _is_new(seen: sqlite3.Connection, row: Row) -> bool:
    return bool(seen.execute("INSERT OR IGNORE INTO runs VALUES (?)", [json.dumps(row.group)]).rowcount)


def _comes_back(row: Row, part: Texts, files: Files, several: bool) -> Failure:
    """A group that comes back may be one text out of order, or the same text read again."""
    likely = "".join(f", perhaps {quote(name)}" for name in PositionColumns(part).named[:1])
    return Failure(
        f"Line {row.line} of {part.table.source.name} returns to {_named(files.group_by, row.group)} "
        f"after other rows. Give --order-by the column of each word's position{likely}, "
        "or sort the file so that each text's words are together, "
        f"or add a --group-by that tells its readings apart{', such as a --file-column' * several}."
    )


def _check_positions(rows: Iterable[Row], seen: sqlite3.Connection, files: Files) -> bool:
    seen.execute(
        "CREATE TABLE words (name, position, word, place, PRIMARY KEY (name, position)) WITHOUT ROWID"
    )
    notes, scattered, current, error = Notes(), False, None, None
    for row in rows:
        if row.error:
            error = error or f"First, {row.place}: {row.error}"
            continue
        if (row.file, row.group) != current:
            scattered, current = not _is_new(seen, row) or scattered, (row.file, row.group)
        key, word = (json.dumps(row.group), json.dumps(row.position)), json.dumps(row.text)
        if seen.execute(
            "INSERT OR IGNORE INTO words VALUES (?, ?, ?, ?)", (*key, word, ascii(row.place)[1:-1])
        ).rowcount:
            continue
        other, place = seen.execute(
            "SELECT word, place FROM words WHERE (name, position) = (?, ?)", key
        ).fetchone()
        where = f"{_named(files.group_by, row.group)}, {_named(files.order_by, row.position)}"
        if other != word:
            raise Failure(
                f"{where} is {quote(json.loads(other))} on {place}, and {quote(row.text)} on {row.place}. "
                "Add a --group-by or an --order-by that tells them apart."
            )
        notes.once(
            "again",
            f"{where} has several rows, as on {row.place}. The word is read once, and each gets its score.",
        )
    if current is None:
        raise Failure(f"No row can be put in order. {error}")
    _note_a_gap(seen, files)
    return scattered


def _note_a_gap(seen: sqlite3.Connection, files: Files) -> None:
    """Tells of words that seem to be left out, as outliers often are from a table of reading times."""
    starts: dict[float, str] = {}  # with the first run of words that starts there
    ends = set()
    for name, words in groupby(
        seen.execute("SELECT name, position FROM words ORDER BY name"), lambda word: word[0]
    ):
        positions = sorted(json.loads(position) for _, position in words)
        for outer, run in groupby(positions, lambda position: position[:-1]):
            where = _named([*files.group_by, *files.order_by[:-1]], json.loads(name) + outer)
            places = [position[-1] for position in run]
            gaps = [before + 1 for before, after in pairwise(places) if after - before > 1]
            if gaps and any(after - before == 1 for before, after in pairwise(places)):
                return _warn_of_a_gap(where, gaps[0], files)
            starts.setdefault(places[0], where)
            ends.add(places[-1])
    first = min(starts)
    # Positions may also run on from one text to the next.
    if first in (0, 1) and (late := [at for at in starts if at > first and at - 1 not in ends]):
        _warn_of_a_gap(starts[late[0]], late[0] - 1, files)


def _warn_of_a_gap(where: str, position: float, files: Files) -> None:
    missing = f"{where} has no {_named(files.order_by[-1:], [position])}"
    tell(f"warning: {missing}. If a word is missing there, the words after it are scored without it.")


def _named(columns: Sequence[str], values: Sequence[str | float]) -> str:
    shown = (quote(value) if isinstance(value, str) else f"{value:.15g}" for value in values)
    return ", ".join(f"{column} {value}" for column, value in zip(columns, shown, strict=True))
