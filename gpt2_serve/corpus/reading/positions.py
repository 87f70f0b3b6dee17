"""Notices positions that skip a word, and a column that looks like the positions and is out of order."""

import math
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from gpt2_serve.cli.errors import Failure
from gpt2_serve.corpus.reading.rows import Passage, fold
from gpt2_serve.corpus.reading.texts import Texts, number
from gpt2_serve.errors import quote

AS_IT_STANDS = "or give --allow-gaps to score each text as it stands."

_TELLING_NAME = re.compile(
    r"((w|word|token|ia|region)?(zone|pos|position|index|idx|order)|(w|word|token|ia)(n|no|nr|num|number|id))"
    r"((with)?in(sent|sentence|text|item|trial))?"
)
# With no telling name, a few neighbouring numbers could be anything, such as the words' lengths.
_WORDS_FROM_ONE, _WORDS_FROM_ANY = 3, 8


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

    def __init__(self, part: Texts, group_by: Sequence[str]) -> None:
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
