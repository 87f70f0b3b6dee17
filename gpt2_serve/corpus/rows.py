"""Defines a row of input and its results, decides which cells hold a text or ids, and matches column names.

The command line and `gpt2_serve.data` share these rules.
"""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple, cast

from gpt2_serve.errors import InvalidRequest, quote

FENCE = re.compile(r"\s*```\w*\s*")  # round a table that was copied from Markdown
CHARACTERS_PER_TOKEN = 4  # in English

# An id has no leading zero, and a list has one kind of separator, so neither 1,007 nor 1,464 3807 is read.
_ID = r"(?:0|[1-9][0-9]{0,17})"
_IDS = re.compile(rf"(\[)?\s*(?:{_ID}(?:(?:\s*,\s*{_ID})*|(?:\s+{_ID})*)\s*)?(?(1)\])")

Text = str | list[int]  # or its token ids


@dataclass(slots=True)
class InputRow:
    line: int
    cells: Mapping[str, Any]
    error: str | None = None  # why it is not sent
    faults: Mapping[str, str] = field(default_factory=dict)  # why a workbook's cell cannot be taken as text
    text: Text = ""
    context: Text = ""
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
    words = {row.word_index: cast(str, row.text) for row in passage if not row.error}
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


def checked_input(
    value: Any, what: str = "The text", required: bool = True, mask: Any = None
) -> Text | Failed:
    """Returns a text, or if the cell is a list, the token ids that any attention mask keeps."""
    if not isinstance(value, list | tuple):
        return checked_text(value, what, required)
    # One null in a column makes floats of NumPy's integers.
    if not all(type(each) is int or (type(each) is float and each.is_integer()) for each in value):
        return Failed(f"{what} should be a string or a list of token ids, but is {quote(value)}.")
    if mask is not None:
        if not (isinstance(mask, list | tuple) and len(mask) == len(value) == mask.count(0) + mask.count(1)):
            return Failed(f"The attention mask should have a 0 or a 1 for each id, but is {quote(mask)}.")
        value = compress(value, mask)
    ids = list(map(int, value))
    return ids if ids or not required else Failed(f"{what} is empty.")


def written_ids(value: Any) -> Any:
    """Returns the ids that a cell like `464 3807`, `464,3807` or `[464, 3807]` spells, or else the cell."""
    if type(value) in (str, int) and _IDS.fullmatch(text := tidy(str(value))):
        return list(map(int, re.findall("[0-9]+", text)))
    return value


def not_ids(value: Any, what: str) -> str:
    return f"{what} should be token ids, as in 464,3807, but is {quote(value)}."


def mask_name(name: str) -> str | None:
    """Returns the name that a tokenizer gives the mask, if it gave the ids this one."""
    return name.replace("input_ids", "attention_mask") if "input_ids" in name else None


def size_of(text: Text) -> int:
    """Returns the number of characters, which for token ids is an estimate."""
    return len(text) if isinstance(text, str) else CHARACTERS_PER_TOKEN * len(text)


@dataclass(frozen=True)
class Field:
    """A column, or a field nested in one, as `doc.text` names it."""

    column: str
    keys: tuple[str, ...] = ()

    def __str__(self) -> str:
        return ".".join((self.column, *self.keys))

    def mask_in(self, row: InputRow) -> Any:
        *outer, name = self.column, *self.keys
        if not (mask := mask_name(name)):
            return None
        column, *keys = *outer, mask
        return Field(column, tuple(keys)).of(row)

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
