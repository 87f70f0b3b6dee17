"""Finds the header of a CSV file or a sheet, and puts each cell below it under its column's name."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from gpt2_serve.corpus.notices import Failure
from gpt2_serve.corpus.reading.source import Source
from gpt2_serve.corpus.rows import InputRow, fold, tidy, unused_name
from gpt2_serve.errors import quote

NO_SEPARATOR = "\x1f"  # for one column, whose commas are the text's own

_NUMBER = re.compile(r"[-+]?[\d.,]+")


@dataclass(slots=True)
class Record:
    line: int
    cells: list[str]
    written: list[str]  # its lines in the file
    stray_quote: bool
    values: list[Any] | None = None  # the cells with their types, in a workbook
    faults: dict[int, str] = field(default_factory=dict)  # by cell, as in `InputRow`

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


@dataclass(frozen=True)
class Layout:
    separator: str
    header: Record
    above: list[Record]
    below: list[Record]  # the first few
    regular: bool  # whether the rows below are as wide as the header
    named: bool  # whether the header has a name that was looked for


def best_layout(found: Iterable[Layout]) -> Layout | None:
    def merit(layout: Layout) -> tuple[bool, bool, bool, int]:
        columns = layout.header.filled
        return layout.named, layout.regular or not layout.above, layout.regular and columns > 1, columns

    return max(found, key=merit, default=None)


def layouts(sample: Iterable[Record], separator: str, names: Collection[str]) -> Iterator[Layout]:
    """Yields a layout for each record that could be the header: none above it looks like a row."""
    found, wanted = [record for record in sample if record.filled], set(map(fold, names))
    for index, header in enumerate(found):
        above, below, width = found[:index], found[index + 1 :], len(header.cells)
        named = any(fold(cell) in wanted for cell in header.cells)
        if above:
            # In a file of one column, only its place tells a title from a row.
            set_apart = named and (header.line > above[-1].line + 1 or width == index == 1)
            titles = all(record.filled < header.filled or len(record.cells) != width for record in above)
            if not (titles or set_apart) or any(_NUMBER.fullmatch(cell.strip()) for cell in header.cells):
                continue
            own = set(_heading(header)) - {""}
            if any(len(own.intersection(_heading(record))) > 1 for record in above):
                continue  # the header of a second, wider file
        if width == 1:
            yield Layout(NO_SEPARATOR, header, above, below, regular=bool(below), named=named)
        else:
            regular = 2 * sum(len(record.cells) == width for record in below) > len(below)
            yield Layout(separator, header, above, below, regular, named)


class HeadedRows:
    """Each call yields the rows below a header."""

    def __init__(
        self, source: Source, layout: Layout, names: Collection[str], records: Callable[[], Iterator[Record]]
    ) -> None:
        self._source, self._layout, self._records = source, layout, records
        header = [tidy(cell) for cell in layout.header.cells]
        for name in names:
            if header.count(name) > 1:
                raise Failure(f"{source.name} has two columns named {quote(name)}. Rename one.")
        self._names: list[str] = []
        for number, name in enumerate(header, 1):
            if not name or name in self._names:
                name = unused_name(name or f"column_{number}", [*header, *self._names])
            self._names.append(name)
        # An unnamed column is kept only where it holds something.
        self._unnamed = {name for name, given in zip(self._names, header, strict=True) if not given}
        self.columns = [name for name in self._names if name not in self._unnamed]
        if layout.above:
            source.notes.once(
                "title", f"The header is on line {layout.header.line}. What is above is skipped."
            )
        self._heading = _heading(layout.header)
        lengths = Counter(len(record.cells) for record in self._records() if not self._is_header(record))
        # Some programs end every row with a separator. In a lone row, it is a cell pushed off the end.
        self._padded = {n for n, count in lengths.items() if 2 * (count - 1) > lengths.total() - 1}

    def __call__(self) -> Iterator[InputRow]:
        names, separator = self._names, self._layout.separator
        for record in self._records():
            if self._is_header(record):
                names = self._names_under(record)
                continue
            cells, error, width = record.cells, None, len(names)
            if record.stray_quote:
                self._source.notes.once(
                    "quote", f"Line {record.line} has a stray quote, which is kept as text."
                )
            if len(cells) > width and (len(cells) not in self._padded or "".join(cells[width:]).strip()):
                error = (
                    f"The row has {len(cells)} cells and the header has {width}. "
                    f"A text that holds {separator!r} needs quotes round it."
                )
                cells = [*cells[: width - 1], separator.join(cells[width - 1 :])]
            named = dict(zip_longest(names, cells[:width], fillvalue=""))
            kept = [name for name in self._names if name not in self._unnamed or named[name].strip()]
            if record.values is not None:
                named = dict(zip(names, record.values, strict=True))
            faults = {names[place]: fault for place, fault in record.faults.items()}
            yield InputRow(record.line, {name: named[name] for name in kept}, error, faults)

    @property
    def order(self) -> list[str]:
        return self._names

    def _is_header(self, record: Record) -> bool:
        """Returns whether a record repeats the header, as in joined files."""
        if len(self._names) == 1:  # the column's name may also be a text
            return False
        if record.cells == self._layout.header.cells:
            return True
        ours, theirs = set(self._heading) - {""}, set(_heading(record)) - {""}
        return len(ours & theirs) > 1 and (ours <= theirs or theirs <= ours)

    def _names_under(self, header: Record) -> list[str]:
        """Returns the file's columns, in the order of a later header."""
        ours, theirs = self._heading, _heading(header)
        if theirs == ours:
            return self._names
        if sorted(theirs) != sorted(ours) or len(set(ours)) < len(ours):
            raise Failure(
                f"Line {header.line} of {self._source.name} is a second header, whose columns cannot be "
                f"matched with those on line {self._layout.header.line}. Give both parts the same columns."
            )
        self._source.notes.once(
            "order", f"Line {header.line} is a header in another order. The rows below it are read by it."
        )
        return [self._names[ours.index(name)] for name in theirs] + self._names[len(ours) :]


def _heading(record: Record) -> list[str]:
    """Returns the cells as names to compare, up to the last that holds something."""
    names = [fold(cell) for cell in record.cells]
    while names and not names[-1]:
        names.pop()
    return names
