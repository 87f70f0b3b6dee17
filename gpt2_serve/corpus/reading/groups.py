"""Joins rows of one word each into texts, and checks that each has all its words, in a known order."""

import contextlib
import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from operator import itemgetter

from gpt2_serve.cli.errors import Failure
from gpt2_serve.cli.options import Files
from gpt2_serve.cli.terminal import Notes
from gpt2_serve.corpus.reading.positions import AS_IT_STANDS, Gaps, PositionColumns, named
from gpt2_serve.corpus.reading.rows import Passage, Row
from gpt2_serve.corpus.reading.texts import Texts
from gpt2_serve.errors import quote


def grouped(rows: Iterable[Row], ordered: bool) -> Iterator[Passage]:
    """Groups neighbouring rows. One with no group goes with the next text. `ordered` rows have positions."""
    passage: Passage = []
    waiting: Passage = []
    for row in rows:
        waiting.append(row)
        if row.group:
            if passage and row.group != passage[-1].group:
                yield _numbered(passage, ordered)
                passage = []
            passage += waiting
            waiting = []
    if passage or waiting:
        yield _numbered(passage + waiting, ordered)


def _numbered(passage: Passage, ordered: bool) -> Passage:
    """Gives each row its word's index in the text, and fails the words that follow one that failed.

    Rows at one position share a word. A word with no position could be the first.
    """
    members = [row for row in passage if row.group or (row.lost and not ordered)]
    places = [row.position if ordered else (index,) for index, row in enumerate(members)]
    words = {place for place, row in zip(places, members, strict=True) if not row.error}
    holes = [(place, row) for place, row in zip(places, members, strict=True) if place not in words]
    hole, missing = min(holes, key=lambda each: each[0], default=((), None))
    indices = {place: index for index, place in enumerate(sorted(words))}
    for place, row in zip(places, members, strict=True):
        row.word_index = indices.get(place, 0)
        if missing and place > hole and not row.error:
            row.error = f"The text lacks the word on {missing.place}, which failed."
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
        for part in parts:
            columns = PositionColumns(part, files.group_by)
            for passage in grouped(part, ordered=False):
                group = next((row.group for row in passage if row.group), ())
                is_new, words = _is_new(seen, group), [row for row in passage if not row.error]
                if words and not is_new:
                    raise _comes_back(words[0], part, files, several=len(parts) > 1)
                if words:
                    columns.watch(words)
            if not files.allow_gaps:
                columns.check()
    return False


def _is_new(seen: sqlite3.Connection, group: tuple[str, ...]) -> bool:
    return bool(seen.execute("INSERT OR IGNORE INTO runs VALUES (?)", [json.dumps(group)]).rowcount)


def _comes_back(row: Row, part: Texts, files: Files, several: bool) -> Failure:
    """A group that comes back may be one text out of order, or the same text read again."""
    likely = "".join(f", perhaps {quote(name)}" for name in PositionColumns(part, ()).named[:1])
    return Failure(
        f"Line {row.line} of {part.table.source.name} returns to {named(files.group_by, row.group)} "
        f"after other rows. Give --order-by the column of each word's position{likely}, "
        "or sort the file so that each text's words are together, "
        f"or add a --group-by that tells its readings apart{', such as a --file-column' * several}."
    )


def _check_positions(rows: Iterable[Row], seen: sqlite3.Connection, files: Files) -> bool:
    seen.execute(
        "CREATE TABLE words (name, position, word, place, PRIMARY KEY (name, position)) WITHOUT ROWID"
    )
    notes, scattered, current, any_word = Notes(), False, None, False
    failed = lost = None
    for row in rows:
        failed, lost = failed or (row if row.error else None), lost or (row if row.lost else None)
        if not row.group:
            continue
        if (row.file, row.group) != current:
            scattered, current = not _is_new(seen, row.group) or scattered, (row.file, row.group)
        key = json.dumps(row.group), json.dumps(row.position)
        word, any_word = None if row.error else json.dumps(row.text), any_word or not row.error
        added = seen.execute(
            "INSERT INTO words VALUES (?, ?, ?, ?) ON CONFLICT (name, position) "
            "DO UPDATE SET word = excluded.word, place = excluded.place WHERE word IS NULL",
            (*key, word, ascii(row.place)[1:-1]),
        )
        if added.rowcount or row.error:
            continue
        other, place = seen.execute(
            "SELECT word, place FROM words WHERE (name, position) = (?, ?)", key
        ).fetchone()
        where = f"{named(files.group_by, row.group)}, {named(files.order_by, row.position)}"
        if other != word:
            raise Failure(
                f"{where} is {quote(json.loads(other))} on {place}, and {quote(row.text)} on {row.place}. "
                "Add a --group-by or an --order-by that tells them apart."
            )
        notes.once(
            "again",
            f"{where} has several rows, as on {row.place}. The word is read once, and each gets its score.",
        )
    if failed and not any_word:
        raise Failure(f"No row can be put in order. First, {failed.place}: {failed.error}")
    if not files.allow_gaps:
        _refuse_a_gap(seen, files, lost)
    return scattered


def _refuse_a_gap(seen: sqlite3.Connection, files: Files, lost: Row | None) -> None:
    """Stops if words seem to be left out, as outliers often are from a table of reading times."""
    levels = [Gaps(column, has_start=column == files.order_by[-1]) for column in files.order_by]
    stored = seen.execute("SELECT name, position FROM words ORDER BY name")
    for name, words in groupby(stored, lambda word: word[0]):
        positions = sorted(json.loads(position) for _, position in words)
        if not positions[0]:  # a word has no position, so the whole text fails anyway
            continue
        for level, gaps in enumerate(levels):
            places: list[float] = []
            for outer, run in groupby(positions, itemgetter(slice(level))):
                where = named([*files.group_by, *files.order_by[:level]], json.loads(name) + outer)
                last, places = places[-1:], [position[level] for position in run]
                gaps.watch(where, places, goes_on=last == [places[0] - 1])
    problem = next(filter(None, (gaps.first() for gaps in levels)), None)
    if lost and (problem or not levels[-1].unit):  # otherwise the positions show that no word is missing
        cause = f"The row on {lost.place} may be a word of any text, and failed: {lost.error}"
        raise Failure(f"{problem}. " * bool(problem) + f"{cause} Mend it, {AS_IT_STANDS}")
    if problem:
        raise Failure(f"{problem}, and the words after it would be scored without it. Add it, {AS_IT_STANDS}")
