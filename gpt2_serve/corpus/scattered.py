"""Scores texts whose words lie all over the input, as in a corpus that is sorted by spelling.

The texts are gathered and scored first, and each row then looks up its word. Both wait on disk.
"""

import contextlib
import json
import sqlite3
from collections.abc import Callable, Generator, Iterable
from itertools import groupby
from typing import Any

from more_itertools import chunked

from gpt2_serve.corpus.reading.corpus import Corpus
from gpt2_serve.corpus.reading.groups import grouped
from gpt2_serve.corpus.rows import Fields, InputRow, Passage, Results

ROWS_PER_WRITE = 1000

# A word that failed is null, unless another row has it.
_ADD_WORD = (
    "INSERT INTO words VALUES (?, ?, ?, ?, ?) "
    "ON CONFLICT (name, position) DO UPDATE SET word = excluded.word WHERE word IS NULL"
)


def scattered_results(
    score: Callable[[Iterable[Passage]], Generator[Results, None, None]],
    corpus: Corpus,
    skip: int,
    store: str,
    show: Callable[[int], None],
) -> Generator[Results, None, None]:
    """Yields the results of the rows after the first `skip`. Texts that `store` has are not scored again."""
    with contextlib.closing(sqlite3.connect(store)) as database:
        database.executescript(
            "CREATE TABLE IF NOT EXISTS scores (name, position, fields, PRIMARY KEY (name, position));"
            "CREATE TEMP TABLE words (name, position, word, line, file, PRIMARY KEY (name, position))"
            " WITHOUT ROWID"
        )
        with database:
            database.executemany(_ADD_WORD, (_stored(row) for row in corpus.rows() if row.group))
            (total,) = database.execute("SELECT count(*) FROM words").fetchone()
            done = database.execute("DELETE FROM words WHERE name IN (SELECT name FROM scores)").rowcount
        # A cursor that is left open keeps the file locked, even after its connection is closed.
        with (
            contextlib.closing(database.execute("SELECT * FROM words ORDER BY name")) as words,
            contextlib.closing(score(grouped(map(_word, words), ordered=True))) as found,
        ):
            for results in found:
                by_word = groupby(results, lambda each: _key(each[0]))
                scores = [(*key, json.dumps([fields for _, fields in each])) for key, each in by_word]
                with database:
                    done += database.executemany("INSERT INTO scores VALUES (?, ?, ?)", scores).rowcount
                show(corpus.num_rows * done // total)
        for rows in chunked(corpus.rows(skip), ROWS_PER_WRITE):
            yield [(row, fields) for row in rows for fields in _scores(database, row)]


def _key(row: InputRow) -> tuple[str, str]:
    return json.dumps(row.group), json.dumps(row.position)


def _stored(row: InputRow) -> tuple[Any, ...]:
    return *_key(row), None if row.error else json.dumps(row.text), row.line, json.dumps(row.file)


def _word(stored: tuple[Any, ...]) -> InputRow:
    group, position, word, line, file = stored
    row = InputRow(
        line, {}, "It failed." if word is None else None, text=json.loads(word or '""'), file=json.loads(file)
    )
    row.group, row.position = tuple(json.loads(group)), tuple(json.loads(position))
    return row


def _scores(database: sqlite3.Connection, row: InputRow) -> list[Fields]:
    if row.error:
        return [{"error": row.error}]
    (stored,) = database.execute(
        "SELECT fields FROM scores WHERE (name, position) = (?, ?)", _key(row)
    ).fetchone()
    return list(json.loads(stored))
