"""Reads all of a run's files as one table: once to find its columns and faults, and again as it is sent."""

import contextlib
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from gpt2_serve.corpus.files import FileOptions, InputFormat
from gpt2_serve.corpus.journal import count_result_sets
from gpt2_serve.corpus.notices import Failure, Misuse, Notes, tell
from gpt2_serve.corpus.reading.groups import check_groups, grouped
from gpt2_serve.corpus.reading.paths import InputPath, find_files, may_be_copies
from gpt2_serve.corpus.reading.source import Source, open_source
from gpt2_serve.corpus.reading.table import Table, TextRows, read_table, relabelled, text_names
from gpt2_serve.corpus.rows import InputRow, Passage, Text, fold
from gpt2_serve.errors import quote


@dataclass(frozen=True)
class Corpus:
    columns: list[str]
    num_rows: int
    parts: Sequence[TextRows] = ()  # one for each file that has rows
    text: Text | None = None  # in place of files
    scattered: bool = False  # whether the rows of some group lie apart, which needs --order-by

    @property
    def tables(self) -> list[Table]:
        return [part.table for part in self.parts]

    def rows(self, skip: int = 0) -> Iterator[InputRow]:
        if self.text is not None:
            yield InputRow(1, {"text": self.text}, text=self.text)
        for part in self.parts:
            if skip < part.table.num_rows:
                yield from islice(part, skip, None)
            skip = max(skip - part.table.num_rows, 0)

    def passages(self, skip: int = 0) -> Iterator[Passage]:
        """Yields the texts after the first `skip` rows, which should end a passage."""
        rows = self.rows(skip)
        if self.parts and self.parts[0].keys:
            return grouped(rows, ordered=bool(self.parts[0].order))
        return ([row] for row in rows)

    def digests(self) -> list[Any]:
        """Returns each file's name and a digest of its bytes."""
        if self.text is not None:
            return [["the text", hashlib.sha256(ascii(self.text).encode()).hexdigest()[:32]]]
        return [
            [table.source.name, table.source.file.digest_with(ascii(table.constants).encode())[:32]]
            for table in self.tables
        ]


def one_text(text: Text) -> Corpus:
    return Corpus(["text"], 1, text=text)


@contextlib.contextmanager
def open_corpus(files: FileOptions, output: Path | None, typed: bool = False) -> Iterator[Corpus]:
    """With `typed`, each table has the shapes of its values, which a Parquet output needs."""
    notes = Notes()
    found = find_files(files.paths, files.file_column, output, notes)
    several = len(found) > 1
    with contextlib.ExitStack() as stack:
        sources = (
            stack.enter_context(
                open_source(path, files.encoding, output, notes.about(str(path) if several else ""))
            )
            for path, *_ in found
        )
        parts = list(_parts(zip(sources, found, strict=True), files, several, typed))
        if not parts:
            raise Failure(f"None of the {len(found):,} files has any rows.")
        if files.sheet is not None and all(part.table.format != InputFormat.xlsx for part in parts):
            raise Misuse("--sheet is for a workbook, and no --file is one.")
        if files.quotes and all(part.table.format != InputFormat.csv for part in parts):
            raise Misuse("--quotes is for CSV or TSV, and no --file is read as either.")
        columns = list(dict.fromkeys(chain.from_iterable(part.table.columns for part in parts)))
        scattered = bool(files.group_by) and check_groups(parts, files)
        yield Corpus(columns, sum(part.table.num_rows for part in parts), parts, scattered=scattered)


def _parts(
    sources: Iterable[tuple[Source, InputPath]], files: FileOptions, several: bool, typed: bool
) -> Iterator[TextRows]:
    spellings: dict[str, str] = {}  # each column is spelt as in the first file that has it
    empty = []
    neighbours = _Neighbours(files)
    for source, (_, constants, pattern) in sources:
        table = read_table(source, files, typed)
        if not table.num_rows:
            if not several:
                raise Failure(f"{source.name} has no rows.")
            empty.append(source.name)
            continue
        if not table.columns:
            first = next(table.rows())
            raise Failure(
                f"{source.name} has no row that can be read. Line {first.line}: {first.error or 'empty'}"
            )
        folded = [fold(column) for column in table.columns]
        if files.file_column and fold(files.file_column) in folded:
            raise Failure(
                f"{source.name} has a column {quote(files.file_column)}. Give --file-column a new name."
            )
        distinct = len(set(folded)) == len(folded)
        names = {
            column: known
            for column, name in zip(table.columns, folded, strict=True)
            if distinct and (known := spellings.setdefault(name, column)) != column
        }
        constants = {name: value for name, value in constants.items() if fold(name) not in folded}
        if names or constants:
            table = relabelled(table, names, constants)
        part = TextRows(table, files, table.columns[: len(folded)], source.name if several else "")
        if pattern:
            neighbours.check(part, pattern)
        yield part
    if empty:
        more = f", and nor have {len(empty) - 1:,} more" if len(empty) > 1 else ""
        tell(f"note: {empty[0]} has no rows{more}.")


class _Neighbours:
    """Refuses a file that a folder or a glob took, and that does not seem to belong with the others."""

    def __init__(self, files: FileOptions) -> None:
        self._text_names = set(map(fold, text_names(files)))
        self._first: dict[str, TextRows] = {}  # by folder or glob
        self._names: dict[tuple[Any, ...], str] = {}  # by that, and content

    def check(self, part: TextRows, pattern: str) -> None:
        first, name = self._first.setdefault(pattern, part), part.table.source.name
        content = pattern, part.table.source.file.digest, part.table.constants
        if (other := self._names.setdefault(content, name)) != name:
            raise may_be_copies(other, name)
        advice = "Move it away, or give --file a glob of the files to read."
        earlier, later = sorted((first, part), key=lambda each: count_result_sets(each.table.columns))
        if count_result_sets(earlier.table.columns) != count_result_sets(later.table.columns):
            raise Failure(
                f"{later.table.source.name} looks like the output of a run, beside its input "
                f"{earlier.table.source.name}. {advice}"
            )
        # A lone column holds the texts whatever its name, which any small file of settings has too.
        for each in (part, first):
            if part.text != first.text and fold(str(each.text)) not in self._text_names:
                raise Failure(
                    f"{each.table.source.name} has only the column {quote(str(each.text))}, unlike the files "
                    f"beside it, and may not be data. {advice}"
                )
