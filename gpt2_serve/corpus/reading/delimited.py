"""Reads CSV and TSV: finds the separator, and tells a table from prose.

csv.Sniffer cannot do the finding: it takes the commas of prose for separators, and knows nothing of titles.
Here the header is looked for under each separator, with the help of the column names that are wanted.
"""

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

from gpt2_serve.cli.errors import Failure
from gpt2_serve.cli.formula_guard import unguarded
from gpt2_serve.cli.run_records import runs_behind
from gpt2_serve.corpus.reading.header import NO_SEPARATOR, HeadedRows, Layout, best_layout, layouts
from gpt2_serve.corpus.reading.quoting import Record, find_quoting, records, records_below
from gpt2_serve.corpus.reading.source import Source
from gpt2_serve.errors import quote

SEPARATORS = "\t,;|"
SAMPLE_LINES = 100
LONGEST_CELL = 1 << 23  # what a request can hold. It also bounds the search for a closing quote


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
        return layout.regular and not _is_prose(layout, source)
    sample = [line for line in islice(source.lines(), SAMPLE_LINES) if line.strip()]
    widths = {len(record.cells) for record in records(sample, layout.separator)}
    return layout.regular and len(widths) == 1 and not re.search("[,;] ", sample[0])


def _is_prose(layout: Layout, source: Source) -> bool:
    """Returns whether the header is really a sentence that holds a column's name between commas.

    Unlike most headers, a sentence has a space after each comma.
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
    if 2 * max(numbers.values(), default=0) > len(below):
        return False
    if all(len(record.cells) == len(header.cells) for record in below):
        raise Failure(
            f"Line {header.line} of {source.name}, {quote(written)}, may be a header or a text. "
            "Give --input-format csv or --input-format text."
        )
    source.notes.once(
        "prose", f"Line {header.line} is read as a text. If it is a header, give --input-format csv."
    )
    return True


def delimited_rows(source: Source, layout: Layout, names: Collection[str]) -> HeadedRows:
    quoting = find_quoting(source, layout.header, layout.separator)
    below: Callable[[], Iterator[Record]] = partial(
        records_below, source, layout.header, layout.separator, quoting
    )
    if runs_behind(layout.header.cells):  # in any other file, an apostrophe is the text's own
        layout, below = replace(layout, header=_unguarded(layout.header)), partial(_each_unguarded, below)
    return HeadedRows(source, layout, names, below)


def _each_unguarded(below: Callable[[], Iterator[Record]]) -> Iterator[Record]:
    return map(_unguarded, below())


def _unguarded(record: Record) -> Record:
    return replace(record, cells=list(map(unguarded, record.cells)))
