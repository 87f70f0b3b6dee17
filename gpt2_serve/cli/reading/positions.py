"""Notices a column that looks like each word's position in its text, and is out of order."""

import re
import shlex
from itertools import pairwise

from gpt2_serve.cli.reading.rows import Passage, fold
from gpt2_serve.cli.reading.texts import Texts, number
from gpt2_serve.errors import quote

_TELLING_NAME = re.compile(
    r"(w|word|token|ia|region)?(zone|pos|position|index|idx|order)|(w|word|token|ia)(n|no|nr|num|number|id)"
)
_WORDS_FOR_A_GUESS = 3  # with no telling name, two neighbouring numbers could be anything


class PositionColumns:
    """Watches one file's texts.

    A column looks like a position if, in every text, it holds whole numbers. Unless its name says what it is,
    each must also stand for one word, and they must leave few gaps.
    """

    def __init__(self, part: Texts) -> None:
        self._source = part.table.source.name
        used = [str(field) for field in (part.text, *part.keys)]
        self._candidates = [column for column in part.table.columns if column not in used]
        self.named = [c for c in self._candidates if _TELLING_NAME.fullmatch(re.sub(r"[\W_]", "", fold(c)))]
        self._out_of_order: dict[str, int] = {}  # with the first line that is
        self._longest = 0

    def watch(self, passage: Passage) -> None:
        rows = [row for row in passage if not row.error]
        if len(rows) < 2:
            return
        for column in list(self._candidates):
            placed = [(at, row) for row in rows if (at := number(row.cells.get(column))).is_integer()]
            words = {at: row.text for at, row in placed}
            shared = any(words[at] != row.text for at, row in placed)
            if (
                2 * len(placed) <= len(rows)
                or (column not in self.named and shared)
                or (column not in self.named and max(words) - min(words) > 1.25 * len(words))
            ):
                self._candidates.remove(column)
                continue
            self._longest = max(self._longest, len(words))
            # Where words share a number, it may be that of a region, or start again in each sentence.
            lowest = min(words)
            for (before, _), (at, row) in pairwise(placed):
                if (lowest < at < before) if shared else at <= before:
                    self._out_of_order.setdefault(column, row.line)

    def warning(self) -> str | None:
        sure = self._longest >= _WORDS_FOR_A_GUESS
        for column in (*self.named, *(self._candidates if sure else ())):
            if column in self._candidates and column in self._out_of_order:
                return (
                    f"{quote(column)} looks like each word's position, and is out of order on line "
                    f"{self._out_of_order[column]} of {self._source}. The words are scored in the file's "
                    f"order. To follow the column, give --order-by {shlex.quote(column)}."
                )
        return None
