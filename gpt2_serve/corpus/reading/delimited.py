"""Reads CSV and TSV: finds the separator and the quoting, and tells a table from prose.

csv.Sniffer cannot do the finding: it takes the commas of prose for separators, and knows nothing of titles.
Here the header is looked for under each separator, with the help of the column names that are wanted. The
quoting is chosen so that no stray quote swallows rows. A file that has two readings is refused.
"""

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from itertools import chain, islice

from more_itertools import peekable, side_effect

from gpt2_serve.corpus.files import Quotes
from gpt2_serve.corpus.journal import count_result_sets
from gpt2_serve.corpus.notices import Failure
from gpt2_serve.corpus.reading.header import NO_SEPARATOR, HeadedRows, Layout, Record, best_layout, layouts
from gpt2_serve.corpus.reading.source import Source
from gpt2_serve.corpus.rows import FENCE
from gpt2_serve.errors import quote

SEPARATORS = "\t,;|"
SAMPLE_LINES = 100
LONGEST_CELL = 1 << 23  # what a request can hold. It also bounds the search for a closing quote
_FORMULA = re.compile(r"[\t\r]|[\s\0]*[-=+@＝＋－＠]")
_HARMLESS = re.compile(r" *([-+][\d.,]+([eE][-+]?\d+)?%?|-+) *")  # a signed number, or a dash

_OWN_BACKSLASH = re.compile(r'\\(?!")')  # R escapes quotes, and leaves a text's backslashes as they are
_NEEDLESSLY_QUOTED = re.compile(r'"[^",;]+"')  # a spreadsheet quotes commas and semicolons in TSV too
_WHICH_QUOTES = "Give --quotes enclose if quotes enclose cells, or --quotes text if they belong to the texts."
_TAB_AFTER_TEXT = re.compile(r"\S\t")  # as between cells, and unlike indentation


class Quoting(Enum):
    DOUBLED = auto()  # "a ""b"""
    BACKSLASH = auto()  # "a \"b\""
    NONE = auto()


def find_layout(source: Source, names: Collection[str]) -> Layout | None:
    """Returns the likeliest separator and header, or None if the file is empty."""
    csv.field_size_limit(LONGEST_CELL)
    sample = list(islice(source.lines(), SAMPLE_LINES))
    found = [layout for each in SEPARATORS for layout in layouts(records(sample, each), each, names)]
    tables = [each for each in found if each.named and each.regular and each.separator != NO_SEPARATOR]
    return best_layout(layout for layout in found if not any(_is_in_a_row(layout, table) for table in tables))


def _is_in_a_row(layout: Layout, table: Layout) -> bool:
    """Returns whether a header is only text in a row of a table that has another separator."""
    return layout.separator != table.separator and any(
        0 <= layout.header.line - row.line < len(row.written) and len(row.cells) == len(table.header.cells)
        for row in table.below
    )


def is_table(layout: Layout, source: Source) -> bool:
    """Returns whether a file with no telling name is a table. Prose has commas too, so this is strict."""
    if layout.separator == NO_SEPARATOR:
        return layout.named and not layout.above
    if layout.named:
        if layout.regular and _may_be_prose(layout):
            raise Failure(
                f"Line {layout.header.line} of {source.name}, {quote(layout.header.written[0].strip())}, "
                "may be a header or a text. Give --input-format csv or --input-format text."
            )
        return layout.regular
    sample = [line for line in islice(source.lines(), SAMPLE_LINES) if line.strip()]
    widths = {len(record.cells) for record in records(sample, layout.separator)}
    return layout.regular and len(widths) == 1 and not re.search("[,;] ", sample[0])


def _may_be_prose(layout: Layout) -> bool:
    """Returns whether the header could be a sentence that holds a column's name between commas.

    Unlike most headers, a sentence has a space after each comma, and no column of numbers below it.
    """
    header, below, separator = layout.header, layout.below, layout.separator
    written = header.written[0].strip()
    if (
        separator not in ",;"
        or written.count(separator) != written.count(separator + " ")
        or written[0] == '"'
    ):
        return False
    numbers = Counter(
        column for record in below for column, cell in enumerate(record.cells) if cell.strip().isdecimal()
    )
    return 2 * max(numbers.values(), default=0) <= len(below)


def delimited_rows(
    source: Source, layout: Layout, names: Collection[str], quotes: Quotes | None
) -> HeadedRows:
    quoting = _find_quoting(source, layout.header, layout.separator, quotes)
    below: Callable[[], Iterator[Record]] = partial(
        records_below, source, layout.header, layout.separator, quoting
    )
    if count_result_sets(layout.header.cells):  # in any other file, an apostrophe is the text's own
        layout, below = replace(layout, header=_unguarded(layout.header)), partial(_each_unguarded, below)
    return HeadedRows(source, layout, names, below)


def _each_unguarded(below: Callable[[], Iterator[Record]]) -> Iterator[Record]:
    return map(_unguarded, below())


def _unguarded(record: Record) -> Record:
    return replace(record, cells=list(map(_without_guard, record.cells)))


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


def _find_quoting(source: Source, header: Record, separator: str, given: Quotes | None) -> Quoting:
    """Chooses one quoting for the whole file, since a single row can often be read in several ways."""

    def faults(quoting: Quoting) -> int:
        below = records_below(source, header, separator, quoting)
        return sum(record.stray_quote or len(record.cells) != len(header.cells) for record in below)

    if given == Quotes.text:
        return Quoting.NONE
    header_is_quoted = _split(header.written[0], separator) != header.cells
    # Quotes may be text in TSV with a bare header, so there an escape must explain every row.
    may_be_text = separator == "\t" and not header_is_quoted and not given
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
    bare: set[int] = set()  # the columns that have a cell with no quotes
    needless: dict[int, int] = {}  # by column, the first line where a cell has quotes that it does not need
    for record in records_below(source, header, "\t", Quoting.DOUBLED):
        if kind := _evidence(record, width):
            first.setdefault(kind, record.line)
        for column, cell in enumerate(_split(record.written[0], "\t")):
            if _NEEDLESSLY_QUOTED.fullmatch(cell):
                needless.setdefault(column, record.line)
            elif cell and not cell.startswith('"'):
                bare.add(column)
    quoted = "escaped" in first or "paragraphs" in first
    if "escaped" in first and "stray" not in first and "rows" not in first:
        return False
    if not quoted and ("stray" in first or "rows" in first):
        return True
    if line := first.get("rows") or first.get("perhaps rows"):
        raise Failure(
            f"Line {line} of {source.name} opens a quote that closes on a later line, and what is between "
            f"may be one cell or several rows. {_WHICH_QUOTES}"
        )
    if not quoted and (mixed := [line for column, line in needless.items() if column in bare]):
        raise Failure(
            f"Line {min(mixed)} of {source.name} has quotes round a cell, though others in its column have "
            f"none. {_WHICH_QUOTES}"
        )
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


def needs_guard(text: str) -> bool:
    """Returns whether a cell needs a leading apostrophe, to keep a spreadsheet from running it as a formula.

    A text that already looks guarded gets one more, so that it comes back with its own.
    """
    bare = text.lstrip("'")
    return bool(_FORMULA.match(bare)) and not _HARMLESS.fullmatch(bare)


def _without_guard(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and needs_guard(cell) else cell
