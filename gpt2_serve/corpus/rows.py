"""Defines a row of input and its results, decides which cells hold a text, and matches column names.

The command line and `gpt2_serve.data` share these rules.
"""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpt2_serve.errors import InvalidRequest, quote

FENCE = re.compile(r"\s*```\w*\s*")  # round a table that was copied from Markdown


@dataclass(slots=True)
class InputRow:
    line: int
    cells: Mapping[str, Any]
    error: str | None = None  # why it is not sent
    faults: Mapping[str, str] = field(default_factory=dict)  # why a workbook's cell cannot be taken as text
    text: str = ""
    context: str = ""
    file: str = ""  # its file's name, where a run has several
    group: tuple[str, ...] = ()  # with --group-by, which text it is a word of, if that is known
    position: tuple[float, ...] = ()  # with --order-by
    word_index: int = 0
    lost: bool = False  # it may hold a word, and its group is not known
    omitted: frozenset[str] = frozenset()  # the columns that the output leaves empty

    @property
    def place(self) -> str:
        return f"line {self.line}" + (f" of {self.file}" if self.file else "")


Passage = list[InputRow]  # the rows that make one text: a single one, or with --group-by one a word
Fields = dict[str, Any]  # one row of results
Results = list[tuple[InputRow, Fields]]  # a row of input may come several times


def words_of(passage: Passage) -> list[str]:
    words = {row.word_index: row.text for row in passage if not row.error}
    return [words[index] for index in range(len(words))]


@dataclass
class Tally:
    rows: int = 0  # of input
    failed: int = 0
    first_error: str = ""
    guarded: int = 0  # cells of CSV that were kept from running as formulas

    @classmethod
    def of(cls, results: Results) -> "Tally":
        errors = [f"{row.place}: {fields['error']}" for row, fields in results if "error" in fields]
        return cls(len({id(row) for row, _ in results}), len(errors), errors[0] if errors else "")

    def add(self, other: "Tally") -> None:
        self.rows += other.rows
        self.failed += other.failed
        self.first_error = self.first_error or other.first_error
        self.guarded += other.guarded


class Failed(NamedTuple):
    """Stands in for a row, or for its result."""

    reason: str


def checked_text(value: Any, what: str = "The text", required: bool = True) -> str | Failed:
    """Returns the text exactly. A number is refused, since 007 or 1.50 would not be as it was typed."""
    if isinstance(value, bytes):  # as some programs store text in Parquet
        value = value.decode(errors="surrogateescape")
    if value is None or (isinstance(value, float) and value != value):  # NaN is how pandas writes a gap
        return Failed(f"{what} is null.") if required else ""
    if not isinstance(value, str):
        return Failed(f"{what} should be a string, but is {quote(value)}.")
    if required and not value:
        return Failed(f"{what} is empty.")
    try:
        value.encode()
    except UnicodeError:
        return Failed(f"{what} is not valid Unicode: it has a stray byte, or half of a surrogate pair.")
    return value


@dataclass(frozen=True)
class Field:
    """A column, or a field nested in one, as `doc.text` names it."""

    column: str
    keys: tuple[str, ...] = ()

    def __str__(self) -> str:
        return ".".join((self.column, *self.keys))

    def of(self, row: InputRow) -> Any:
        value = row.cells.get(self.column)
        for key in self.keys:
            if isinstance(value, dict):
                value = value.get(
                    key if key in value else next((k for k in value if fold(k) == fold(key)), key)
                )
            elif isinstance(value, list) and key.isdecimal() and int(key) < len(value):
                value = value[int(key)]
            else:
                return None
        return value


def tidy(text: str) -> str:
    """Undoes what editors and exports do to a text unseen, each of which would change its tokens."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").strip().strip("\0\x1a").strip()


def fold(name: str) -> str:
    return tidy(name).casefold()


def find_column(columns: Sequence[Any], names: Sequence[str], option: str, source: str) -> Any:
    """Returns the one column that has one of these names, in any letter case."""
    if len(names) == 1 and names[0] in columns:
        return names[0]
    found = [column for column in columns if fold(str(column)) in map(fold, names)]
    if len(found) == 1:
        return found[0]
    problem = (
        f"has both {' and '.join(map(quote, found))}"
        if found
        else f"has no column named {' or '.join(map(quote, names))}"
    )
    raise InvalidRequest(f"{source} {problem}. Give {option} one of its columns: {listing(columns)}.", option)


def find_field(columns: Sequence[str], names: Sequence[str], option: str, source: str) -> Field:
    """Returns the column of that name, or else the nested field that the name's dots lead to."""
    first, *keys = names[0].split(".")
    folded = set(map(fold, columns))
    if keys and fold(names[0]) not in folded and fold(first) in folded:
        return Field(find_column(columns, [first], option, source), tuple(keys))
    return Field(find_column(columns, names, option, source))


def listing(columns: Sequence[str], most: int = 40) -> str:
    more = f" and {len(columns) - most} more" if len(columns) > most else ""
    return ", ".join(map(quote, columns[:most])) + more


def unused_name(name: str, taken: Iterable[str]) -> str:
    """Returns `name`, numbered if it is taken. Letter case is ignored, as in SQL or a spreadsheet."""
    folded = set(map(fold, taken))
    choices = (f"{name}_{number}" if number > 1 else name for number in range(1, len(folded) + 2))
    return next(choice for choice in choices if fold(choice) not in folded)
