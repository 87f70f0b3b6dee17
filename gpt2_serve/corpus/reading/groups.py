"""Joins rows of one word each into texts, and checks that each has all its words, in a known order."""

import contextlib
import json
import math
import re
import shlex
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, pairwise
from operator import itemgetter

from gpt2_serve.corpus.files import FileOptions
from gpt2_serve.corpus.notices import Failure, Notes
from gpt2_serve.corpus.reading.table import TextRows, number
from gpt2_serve.corpus.rows import InputRow, Passage, fold
from gpt2_serve.errors import quote

AS_IT_STANDS = "or give --allow-gaps to score each text as it stands."

_TELLING_NAME = re.compile(
    r"((w|word|token|ia|region)?(zone|pos|position|index|idx|order)|(w|word|token|ia)(n|no|nr|num|number|id))"
    r"((with)?in(sent|sentence|text|item|trial))?"
)
# With no telling name, a few neighbouring numbers could be anything, such as the words' lengths.
_WORDS_FROM_ONE, _WORDS_FROM_ANY = 3, 8


def grouped(rows: Iterable[InputRow], ordered: bool) -> Iterator[Passage]:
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


def check_groups(parts: Sequence[TextRows], files: FileOptions) -> bool:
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


def _comes_back(row: InputRow, part: TextRows, files: FileOptions, several: bool) -> Failure:
    """A group that comes back may be one text out of order, or the same text read again."""
    likely = "".join(f", perhaps {quote(name)}" for name in PositionColumns(part, ()).named[:1])
    return Failure(
        f"Line {row.line} of {part.table.source.name} returns to {named(files.group_by, row.group)} "
        f"after other rows. Give --order-by the column of each word's position{likely}, "
        "or sort the file so that each text's words are together, "
        f"or add a --group-by that tells its readings apart{', such as a --file-column' if several else ''}."
    )


def _check_positions(rows: Iterable[InputRow], seen: sqlite3.Connection, files: FileOptions) -> bool:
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


def _refuse_a_gap(seen: sqlite3.Connection, files: FileOptions, lost: InputRow | None) -> None:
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
        advice = f"{cause} Mend it, {AS_IT_STANDS}"
        raise Failure(f"{problem}. {advice}" if problem else advice)
    if problem:
        raise Failure(f"{problem}, and the words after it would be scored without it. Add it, {AS_IT_STANDS}")


def named(columns: Sequence[str], values: Sequence[str | float]) -> str:
    shown = (quote(value) if isinstance(value, str) else f"{value:.15g}" for value in values)
    return ", ".join(f"{column} {value}" for column, value in zip(columns, shown, strict=True))


class Gaps:
    """Watches one column's positions in each text.

    Positions count words if they go up by 1 or, as 10, 20 and 30 do, by some other unit. Those that do not,
    such as offsets or times, cannot show a gap.
    """

    def __init__(self, column: str, has_start: bool = True) -> None:
        """With `has_start`, a text that starts later than it should has a gap too."""
        self._column, self._has_start = column, has_start
        self._steps: dict[float, tuple[str, float]] = {}  # with the first text and position that each follows
        self._starts: dict[float, str] = {}
        self._ends: set[float] = set()
        self._counts = Counter[float]()  # of the texts at each start

    def watch(self, text: str, positions: Sequence[float], goes_on: bool = False) -> None:
        """A sentence that `goes_on` from the last one's positions has no start of its own."""
        for before, after in pairwise(positions):
            if (step := after - before) > 0:
                self._steps.setdefault(step if float(step).is_integer() else 0.5, (text, before))
        if self._has_start and not goes_on and not math.isnan(positions[0] + positions[-1]):
            self._starts.setdefault(positions[0], text)
            self._ends.add(positions[-1])
            self._counts[positions[0]] += 1

    @property
    def unit(self) -> float | None:
        least = 1 if 1 in self._steps else min(self._steps, default=0)
        return least if least == 1 or (least > 1 and not any(step % least for step in self._steps)) else None

    def first(self) -> str | None:
        """Says which text lacks which position."""
        if (unit := self.unit) is None:
            return None
        missing = [(text, before + unit) for step, (text, before) in self._steps.items() if step > unit]
        # Texts start at 0 or one unit, or most go on from another's end. High starts that differ are ids.
        lowest = min((at for at in self._starts if at >= 0), default=math.inf)
        if (lowest <= 2 * unit or self._counts[lowest] == self._counts.total() > 1) and not lowest % unit:
            afresh = sum(count for at, count in self._counts.items() if at <= unit)
            ends = self._ends if 2 * afresh <= self._counts.total() else ()
            late = (at for at in self._starts if at > min(lowest, unit) and at - unit not in ends)
            missing += [(self._starts[at], at - unit) for at in late]
        return f"{missing[0][0]} has no {named([self._column], missing[0][1:])}" if missing else None


class PositionColumns:
    """Watches one file's texts.

    A column looks like a position if, in every text, it holds whole numbers. Unless its name says what it is,
    each must also stand for one word, and they must leave few gaps.
    """

    def __init__(self, part: TextRows, group_by: Sequence[str]) -> None:
        self._source, self._group_by = part.table.source.name, group_by
        used = [str(field) for field in (part.text, *part.keys)]
        self._candidates = [column for column in part.table.columns if column not in used]
        self.named = [c for c in self._candidates if _TELLING_NAME.fullmatch(re.sub(r"[\W_]", "", fold(c)))]
        self._out_of_order: dict[str, int] = {}  # with the first line that is
        # pandas numbers a whole table's rows as `index`, so a text that was left out is no gap.
        self._gaps = {column: Gaps(column, has_start=column != "index") for column in self.named}
        self._sure = set(self.named)

    def watch(self, rows: Passage) -> None:
        text = named(self._group_by, rows[0].group)
        for column, gaps in self._gaps.items():
            gaps.watch(text, [number(row.cells.get(column)) for row in rows])
        if len(rows) < 2:
            return
        for column in list(self._candidates):
            placed = [(at, row) for row in rows if (at := number(row.cells.get(column))).is_integer()]
            words = {at: row.text for at, row in placed}
            shared = any(words[at] != row.text for at, row in placed)
            if (
                2 * len(placed) <= len(rows)
                or (column not in self.named and shared)
                or max(words) - min(words) > self._spread(column) * len(words)
            ):
                self._candidates.remove(column)
                continue
            lowest = min(words)
            if len(words) >= (_WORDS_FROM_ONE if lowest <= 1 else _WORDS_FROM_ANY):
                self._sure.add(column)
            # Where words share a number, it may be that of a region, or start again in each sentence.
            for (before, _), (at, row) in pairwise(placed):
                if (lowest < at < before) if shared else at <= before:
                    self._out_of_order.setdefault(column, row.line)

    def _spread(self, column: str) -> float:
        """Returns how far apart a column's numbers may lie, on average. An id may be a vocabulary's."""
        return 1.25 if column not in self.named else 10 if fold(column).endswith("id") else math.inf

    def check(self) -> None:
        """Stops if the texts, read in the file's order, would not follow such a column."""
        for column in (*self.named, *self._candidates):
            if column not in self._candidates or column not in self._sure:
                continue
            likeness = f"{quote(column)} looks like each word's position in {self._source}"
            if line := self._out_of_order.get(column):
                raise Failure(
                    f"{likeness}, and is out of order on line {line}. "
                    f"Give --order-by {shlex.quote(column)} to follow it, {AS_IT_STANDS}"
                )
            if column in self._gaps and (gap := self._gaps[column].first()):
                raise Failure(f"{likeness}, and {gap}. Add the missing words, {AS_IT_STANDS}")
