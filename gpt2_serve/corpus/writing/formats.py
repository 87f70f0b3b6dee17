"""Chooses the output's format, from its name and `--format`."""

from pathlib import Path
from typing import NamedTuple

from gpt2_serve.corpus.files import InputFormat, endings
from gpt2_serve.corpus.notices import Misuse, tell
from gpt2_serve.corpus.reading.corpus import Corpus
from gpt2_serve.corpus.tasks import Task
from gpt2_serve.corpus.writing.text import SEPARATOR_BY_ENDING, TextWriter
from gpt2_serve.corpus.writing.writer import Writer, output_columns
from gpt2_serve.errors import quote

_BINARY = (".parquet", ".xlsx")
_SPELLINGS = {".ndjson": ".jsonl", ".tab": ".tsv", ".pq": ".parquet"}
# A file of such a name would not hold what it says.
_NOT_WRITTEN = (
    ".7z .arrow .arrows .avro .br .db .docx .dta .duckdb .feather .h5 .hdf5 .html .lz4 .mat .npy .npz "
    ".ods .orc .pdf .pickle .pkl .pt .rar .rdata .rds .safetensors .sav .snappy .sqlite .sqlite3 .tar "
    ".tgz .xls .xlsb .xlsm .xml .yaml .yml .zip"
)
_CHOICES = "jsonl, json, csv, tsv, parquet or xlsx. The first four may end in .gz, .zst, .bz2 or .xz"


class Format(NamedTuple):
    ending: str  # empty if the input is to decide
    compression: str

    @property
    def is_typed(self) -> bool:
        return self.ending == ".parquet"

    def __str__(self) -> str:
        return self.ending + self.compression


def choose_format(path: Path | None, given: str | None) -> Format:
    named = _format_of(path.name) if path else Format("", "")
    if named.ending in _NOT_WRITTEN.split():
        raise Misuse(f"--output cannot be written as {named.ending}. Its name may end in {_CHOICES}.")
    if named.ending not in (*SEPARATOR_BY_ENDING, *_BINARY):
        named = Format("", named.compression)
    chosen = named
    if given is not None:
        chosen = _format_of(f"rows.{given.lstrip('.')}")
        if chosen.ending not in (*SEPARATOR_BY_ENDING, *_BINARY):
            raise Misuse(f"--format {quote(given)} is not known. Give {_CHOICES}.")
        if (chosen.ending, named.ending) == (".csv", ".tsv"):  # csv covers TSV too
            chosen = chosen._replace(ending=".tsv")
        differs = named.ending not in ("", chosen.ending)
        if (differs and {named.ending, chosen.ending} & set(_BINARY)) or (
            str(named) and chosen.compression not in ("", named.compression)
        ):
            raise Misuse(f"--format {given} does not go with an --output whose name ends in {named}.")
        if differs:
            tell(f"note: The output is written as --format {given} says, and not as its name does.")
        chosen = Format(chosen.ending, chosen.compression or named.compression)
    if chosen.ending in _BINARY and chosen.compression:
        raise Misuse(f"{chosen.ending} is compressed inside. Leave out the {chosen.compression}.")
    return chosen


def _format_of(name: str) -> Format:
    ending, compression = endings(name)
    return Format(_SPELLINGS.get(ending, ending), compression)


def writer_for(form: Format, corpus: Corpus, task: Task) -> Writer:
    columns = output_columns(corpus.columns, list(task.fields))
    if form.ending == ".parquet":
        from gpt2_serve.corpus.writing.parquet import ParquetWriter

        return ParquetWriter(columns, corpus, task)
    if form.ending == ".xlsx":
        from gpt2_serve.corpus.writing.workbook import WorkbookWriter

        return WorkbookWriter(columns, corpus)
    is_table = corpus.tables and all(
        table.format in (InputFormat.csv, InputFormat.xlsx) for table in corpus.tables
    )
    return TextWriter(columns, form.ending or (".csv" if is_table else ".jsonl"), form.compression)
