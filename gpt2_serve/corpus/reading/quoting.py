"""Parses records with the csv module, and chooses a file's quoting so that no stray quote swallows rows."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import chain
from typing import Any

from more_itertools import peekable, side_effect

from gpt2_serve.cli.errors import Failure
from gpt2_serve.corpus.reading.rows import FENCE
from gpt2_serve.corpus.reading.source import Source

_OWN_BACKSLASH = re.compile(r'\\(?!")')  # R escapes quotes, and leaves a text's backslashes as they are
_NEEDLESSLY_QUOTED = re.compile(r'"[^",;]+"')  # a spreadsheet quotes commas and semicolons in TSV too
_TAB_AFTER_TEXT = re.compile(r"\S\t")  # as between cells, and unlike indentation


class Quoting(Enum):
    DOUBLED = auto()  # "a ""b"""
    BACKSLASH = auto()  # "a \"b\""
    NONE = auto()


@dataclass(slots=True)
class Record:
    line: int
    cells: list[str]
    written: list[str]  # its lines in the file
    stray_quote: bool
    values: list[Any] | None = None  # the cells with their types, in a workbook
    faults: dict[int, str] = field(default_factory=dict)  # by cell, as in `Row`

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def records(lines: Iterable[str], separator: str, quoting: Quoting = Quoting.DOUBLED) -> Iterator[Record]:
    """Yields each record. One whose quotes do not parse is cut to its first line, with them as text."""
    unread, number = peekable(lines), 1
    for first in unread:
        record = Record(number, _split(first, separator), [first], stray_quote=False)
        if quoting is not Quoting.NONE and '"' in first:
            rest = side_effect(record.written.append, unread)
            try:
                record.cells = _parse(chain([first], rest), separator, quoting)
            except csv.Error:
                unread.prepend(*record.written[1:])
                record.written, record.stray_quote = [first], True
        if not FENCE.fullmatch(first):
            yield record
        number += len(record.written)


def _parse(lines: Iterable[str], separator: str, quoting: Quoting) -> list[str]:
    """Returns the first record's cells, and takes only that record's lines."""
    escape = "\\" if quoting is Quoting.BACKSLASH else None
    if escape:
        lines = (_OWN_BACKSLASH.sub(r"\\\\", line) for line in lines)
    return next(csv.reader(lines, delimiter=separator, escapechar=escape, skipinitialspace=True, strict=True))


def records_below(source: Source, header: Record, separator: str, quoting: Quoting) -> Iterator[Record]:
    found = records(source.lines(), separator, quoting)
    return (record for record in found if record.line > header.line and record.filled)


def find_quoting(source: Source, header: Record, separator: str) -> Quoting:
    """Chooses one quoting for the whole file, since a single row can often be read in several ways."""

    def faults(quoting: Quoting) -> int:
        below = records_below(source, header, separator, quoting)
        return sum(record.stray_quote or len(record.cells) != len(header.cells) for record in below)

    header_is_quoted = _split(header.written[0], separator) != header.cells
    # Quotes may be text in TSV with a bare header, so there an escape must explain every row.
    may_be_text = separator == "\t" and not header_is_quoted
    if any('\\"' in line for line in source.lines()):
        left = faults(Quoting.BACKSLASH)
        if left < faults(Quoting.DOUBLED) and not (may_be_text and left):
            return Quoting.BACKSLASH
    if may_be_text and _quotes_are_text(source, header):
        source.notes.once("quote", "The file's quotes do not enclose cells, and are kept as text.")
        return Quoting.NONE
    return Quoting.DOUBLED


def _quotes_are_text(source: Source, header: Record) -> bool:
    """Returns whether a TSV file's quotes belong to its texts, or refuses a file that could be either.

    Much TSV is never quoted. There, a word that opens a quotation would join its row to later ones.
    """
    width = len(header.cells)
    first: dict[str, int] = {}  # the first line with each kind of evidence
    balance: Counter[int] = Counter()  # by column: bare cells, less cells in quotes
    needless: set[int] = set()
    for record in records_below(source, header, "\t", Quoting.DOUBLED):
        if kind := _evidence(record, width):
            first.setdefault(kind, record.line)
        for column, cell in enumerate(_split(record.written[0], "\t")):
            balance[column] += -1 if cell.startswith('"') else bool(cell)
            if _NEEDLESSLY_QUOTED.fullmatch(cell):
                needless.add(column)
    quoted = "escaped" in first or "paragraphs" in first
    if "escaped" in first and "stray" not in first and "rows" not in first:
        return False
    if not quoted and ("stray" in first or "rows" in first):
        return True
    if line := first.get("rows") or first.get("perhaps rows"):
        raise Failure(
            f"Line {line} of {source.name} opens a quote that closes on a later line, and what is between "
            "may be one cell or several rows. If quotes enclose cells, put quotes round the header's names. "
            "If they are text, give every row all its tabs, or save the file as CSV."
        )
    if not quoted and any(balance[column] >= 0 for column in needless):
        return True
    if not quoted and "enclosed" in first:
        source.notes.once("enclosed", f"Quotes round a cell, as on line {first['enclosed']}, are removed.")
    return False


def _evidence(record: Record, width: int) -> str | None:
    """Classifies a record of TSV by comparing its quoted reading with its lines split at every tab.

    "escaped" and "paragraphs" (one cell over several lines) need quoting. "stray" and "rows" (whole rows
    joined into one) rule it out. "enclosed" and "perhaps rows" fit both. None means that the readings agree.
    """
    if record.stray_quote:
        return "stray"
    lines = [_split(line, "\t") for line in record.written if line.strip()]
    if lines == [record.cells]:
        return None
    too_wide = any(cell for cells in lines for cell in cells[width:])
    doubled = any('"' in cell and cell.replace('"', '""') in "".join(record.written) for cell in record.cells)
    if len(record.cells) == width and (too_wide or doubled):
        return "escaped"
    if len(record.written) == 1:
        return "stray" if len(record.cells) < len(lines[0]) == width else "enclosed"
    if sum(len(cells) == width and bool(cells[0]) for cells in lines) > 1 or all(
        len(cells) == width for cells in lines
    ):
        return "rows"
    if len(record.cells) > width or any("\n" in c and _TAB_AFTER_TEXT.search(c) for c in record.cells):
        return "perhaps rows"
    return "paragraphs"


def _split(line: str, separator: str) -> list[str]:
    return [cell.lstrip(" ") for cell in line.rstrip("\n").split(separator)]
