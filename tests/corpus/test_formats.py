"""Many files, compression, Parquet and workbooks, in and out."""

import bz2
import datetime
import gzip
import io
import json
import lzma
import math
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpt2_serve.corpus.files import zstd
from gpt2_serve.corpus.writing import workbook
from tests.cli.running import csv_rows, failure, json_rows

CLEAN = "id,text\n1,One café\n2,Two\n"
ROWS = [["id", "text"], [1, "One café"], [2, "Two"]]
PACKERS = {"gz": gzip, "zst": zstd, "bz2": bz2, "xz": lzma}


def parquet(**columns):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file)
    return file.getvalue()


def xlsx(merge=None, hidden=(), **sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title in hidden else "visible"
        for row in rows:
            sheet.append(row)
    if merge:
        sheet.merge_cells(merge)
    book.save(file)
    return file.getvalue()


@pytest.fixture
def sent(cli):
    def sent(*options, **more):
        result = cli("generate", "--format", "jsonl", *options, **more)
        assert result.exit_code == 0, result.stderr
        return [row["completion"][::-1] for row in json_rows(result.stdout)]

    return sent


def test_every_file_is_read_in_order(sent, save, tmp_path):
    (tmp_path / "in/deeper").mkdir(parents=True)
    for name in ("part-10.txt", "part-2.txt", "deeper/a.txt", "README.md", ".hidden.txt", "_SUCCESS"):
        save(f"in/{name}", name)
    first, second = tmp_path / "in/part-10.txt", tmp_path / "in/part-2.txt"
    save("in/empty.txt", "")
    assert sent("-f", first, "-f", second, "-f", first) == ["part-10.txt", "part-2.txt"]
    assert sent("-f", tmp_path / "in") == ["deeper/a.txt", "part-2.txt", "part-10.txt"]
    assert sent("-f", tmp_path / "**/*.txt") == ["deeper/a.txt", "part-2.txt", "part-10.txt"]
    assert sent("-f", save("a[1].txt", "no glob"), "-f", "-", stdin="piped") == ["no glob", "piped"]


def test_what_is_left_out_or_missing_is_named(cli, save, tmp_path):
    save("README.md", "x")
    save("readme.txt", "x")
    assert "has no file whose name ends in" in failure(cli("score", "-f", tmp_path))
    assert "No file matches" in failure(cli("score", "-f", tmp_path / "*.csv"))
    first, second = save("a.csv", CLEAN), save("b.csv", "id,text\n3,\n")
    result = cli("score", "-f", tmp_path)
    assert "README.md and 1 more, not named as data" in result.stderr
    assert f"First, line 2 of {second}" in result.stderr
    assert "would overwrite the input" in failure(cli("score", "-f", tmp_path, "-o", second))
    assert "quotes round a glob" in cli("score", "-f", first, second).stderr
    assert "c.csv has no column named" in failure(
        cli("score", "-f", first, "-f", save("c.csv", "a,b\n1,2\n"))
    )


def test_files_of_any_format_make_one_table(cli, save):
    files = [
        save("a.csv", CLEAN),
        save("b.jsonl", '{"TEXT": "Three", "lang": "en"}'),
        save("c.parquet", parquet(Text=["Four"], ID=[4])),
    ]
    result = cli(
        "generate", *(f"--file={file}" for file in files), "--file-column", "from", "--format", "csv"
    )
    assert [list(row.values())[:4] for row in csv_rows(result.stdout)] == [
        ["1", "One café", str(files[0]), ""],
        ["2", "Two", str(files[0]), ""],
        ["", "Three", str(files[1]), "en"],
        ["4", "Four", str(files[2]), ""],
    ]


def test_a_partitioned_dataset_keeps_the_columns_in_its_paths(cli, tmp_path):
    pq.write_to_dataset(pa.table({"text": ["a", "b"], "lang": ["e n", None]}), tmp_path, ["lang"])
    for pattern in ("", "*", "*/*.parquet", "**"):
        rows = json_rows(cli("score", "-f", tmp_path / pattern).stdout)
        assert {row["text"]: row["lang"] for row in rows} == {"a": "e n", "b": None}


def test_every_empty_file_is_noted(cli, save, tmp_path):
    for name, content in {"a.csv": CLEAN, "b.gz": "", "c.gz": ""}.items():
        save(name, content)
    assert "b.gz has no rows, and nor have 1 more" in cli("score", "-f", tmp_path).stderr


def test_an_output_among_the_input_is_never_read(cli, save, tmp_path):
    save("a.csv", CLEAN)
    command = "score", "-f", tmp_path / "*.csv", "-o", tmp_path / "out.csv"
    for options in ((), ("--resume",), ()):
        assert cli(*command, *options).exit_code == 0
        assert len(csv_rows((tmp_path / "out.csv").read_text())) == 2
    save("out.csv", CLEAN)  # now it is the user's own
    assert "would overwrite the input" in failure(cli(*command))
    (tmp_path / "out.csv.partial").mkdir()
    assert "out.csv is the half-finished output" in failure(cli(*command[:3]))
    assert cli(*command).exit_code == 0


def categories(start):
    return pa.array(pd.Categorical([f"c{number}" for number in range(start, start + 70)]))


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (categories(0), categories(70), [f"c{number}" for number in range(140)]),
        ([1], [0.5], [1.0, 0.5]),
        ([2**60 + 1], [0.5], [str(2**60 + 1), "0.5"]),
        (pa.array([2**63], pa.uint64()), [-1], [str(2**63), "-1"]),
        (
            pa.array([datetime.datetime(9999, 1, 1)]),
            pa.array([1], pa.timestamp("ns")),
            ["9999-01-01 00:00:00.000000", "1970-01-01 00:00:00.000000001"],
        ),
    ],
)
def test_shards_whose_types_differ_lose_nothing(cli, save, tmp_path, first, second, expected):
    for name, values in (("a.parquet", first), ("b.parquet", second)):
        save(name, parquet(x=values, text=["a"] * len(values)))
    assert cli("score", "-f", tmp_path, "-o", tmp_path / "out.parquet").exit_code == 0
    assert pq.read_table(tmp_path / "out.parquet")["x"].to_pylist() == expected


def test_a_column_that_another_file_lacks_is_null_there(cli, save, tmp_path):
    save("a.parquet", parquet(x=pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((1, 2))), text=["a"]))
    save("b.csv", CLEAN)
    assert cli("score", "-f", tmp_path, "-o", tmp_path / "out.parquet").exit_code == 0
    assert pq.read_table(tmp_path / "out.parquet")["x"].to_pylist() == [[1, 1], None, None]


def test_a_footer_that_lists_only_the_inputs_columns_is_dropped(cli, tmp_path):
    metadata = {b"org.apache.spark.sql.parquet.row.metadata": b"{}", b"huggingface": b"{}"}
    pq.write_table(pa.table({"text": ["a"]}, metadata=metadata), tmp_path / "a.parquet")
    cli("score", "-f", tmp_path, "-o", tmp_path / "out.parquet")
    assert list(pq.read_schema(tmp_path / "out.parquet").metadata) == [b"huggingface"]


def test_numbers_that_json_lacks_leave_it_valid(cli, save):
    path = save("a.parquet", parquet(text=["a"], x=[[math.nan, -math.inf]]))
    assert json_rows(cli("score", "-f", path).stdout)[0]["x"] == [None, "-Infinity"]


FILES = {
    **{f"a.csv.{ending}": module.compress(CLEAN.encode()) for ending, module in PACKERS.items()},
    "frames.CSV.ZST": zstd.compress(CLEAN[:12].encode()) + zstd.compress(CLEAN[12:].encode()),
    "saved.csv.gz": gzip.compress("Title\r\n\r\nid;Text\r\n1;One café\r\n;\r\n2;Two\r\n".encode("utf-16")),
    "unnamed": gzip.compress(CLEAN.encode()),
    "a.parquet": parquet(id=[1, 2], text=["One café", "Two"]),
    "bytes.parquet": parquet(id=[1, 2], TEXT=["One café".encode(), b"Two"]),
    "a.parquet.gz": gzip.compress(parquet(id=[1, 2], text=pa.array(["One café", "Two"]).dictionary_encode())),
    "a.xlsx": xlsx(rows=ROWS),
    "titled.xlsx": xlsx(rows=[["Text"], ["Saved", datetime.date(2020, 1, 2)], [], *ROWS]),
    "spaced.xlsx": xlsx(rows=[[], [None, " id", "TEXT "], [None, 1.0, " One\xa0café"], [], [None, 2, "Two"]]),
    "joined.xlsx": xlsx(rows=[*ROWS[:2], ["Text", "ID"], ["Two", 2]]),
    "sheets.xlsx": xlsx(notes=[["Read me"]], old=ROWS[:2], blank=[], rows=ROWS, hidden=["old"]),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_clean_files_result(cli, save, name):
    ours, clean = (
        [
            (row["id"], row["completion"])
            for row in csv_rows(cli("generate", "--format", "csv", *more, stdin=data).stdout)
        ]
        for more, data in ((("-f", save(name, FILES[name])), None), (("-f", "-"), CLEAN))
    )
    assert ours == clean == [("1", "éfac enO"), ("2", "owT")]


FAULTS = {
    **{
        f"a.txt.{end}": (each.compress(b"Many lines.\n" * 999)[:-9], "cut short")
        for end, each in PACKERS.items()
    },
    "cut.parquet": (FILES["a.parquet"][:-9], "cannot be read as Parquet"),
    "lines.parquet": ("One line.\n", "is not a Parquet file"),
    "pointer.txt": ("version https://git-lfs.example/spec/v1\noid sha256:00\n", "is a Git LFS pointer"),
    "cut.xlsx": (FILES["a.xlsx"][:-99], "cannot be read as a workbook"),
    "two.xlsx": (xlsx(a=ROWS, b=ROWS), "Give --sheet one of them: 'a', 'b'"),
    "bare.xlsx": (xlsx(a=[["One"], ["Two"]]), "has one column, which starts with 'One'"),
    "other.xlsx": (xlsx(a=[["id", "token"], ["x", "the"], ["y", "text"]]), "columns: 'id', 'token'"),
    "empty.xlsx": (xlsx(a=[]), "has no rows"),
    "a.tar.gz": (gzip.compress(b"a.txt".ljust(257, b"\0") + b"ustar\0"), "is a tar archive"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_what_cannot_be_read_is_named(cli, save, name):
    content, words = FAULTS[name]
    assert words in failure(cli("score", "-f", save(name, content)))


def test_options_settle_a_workbook(cli, sent, save):
    path = save("a.xlsx", xlsx(a=ROWS, Second=[["One"], [1984]]))
    assert sent("-f", path, "--sheet", "second", "--input-format", "text") == ["One", "1984"]
    assert "no sheet named 'c', only 'a', 'Second'" in failure(cli("score", "-f", path, "--sheet", "c"))
    assert "--sheet is for a workbook" in cli("score", "-f", save("a.csv", CLEAN), "--sheet", "a").stderr


def test_merged_cells_repeat_and_a_word_that_a_spreadsheet_changed_fails(cli, save):
    path = save("a.xlsx", xlsx(a=[["item", "word"], [1, "It"], [None, "is"], [None, True]], merge="A2:A4"))
    rows = csv_rows(cli("score", "-f", path, "--group-by", "item").stdout)
    assert [(row["item"], row["logprob"]) for row in rows] == [("1", "-1.0"), ("1", "-2.0"), ("1", "")]
    assert "A spreadsheet changes words" in rows[2]["error"]


def test_a_header_of_two_rows_is_no_text(sent, save):
    rows = [["id", "text", "rt"], [None, None, "first"], [1, "One", 310]]
    assert sent("-f", save("a.xlsx", xlsx(merge="B1:B2", data=rows))) == ["One"]


def test_a_nested_field_is_read(cli, sent, save):
    docs = [{"text": "One", "turns": ["a", "b"]}, {"text": "Two", "turns": ["c", "d"]}]
    lines = "\n".join(json.dumps({"doc": doc}) for doc in docs)
    for path in (save("a.jsonl", lines), save("a.parquet", parquet(doc=docs))):
        assert (
            sent("-f", path, "--column", "doc.text")
            == sent("-f", path, "--column", "Doc.Text")
            == ["One", "Two"]
        )
        assert sent("-f", path, "--column", "doc.turns.1") == ["b", "d"]
        assert "'doc' has 'text', 'turns'" in failure(cli("score", "-f", path, "--column", "doc.body"))
    assert sent("-f", save("b.jsonl", '{"doc.text": "flat", "doc": {}}'), "--column", "doc.text") == ["flat"]


READERS = {
    **{f"out.jsonl.{end}": lambda path: pd.read_json(path, lines=True) for end in PACKERS},
    "out.CSV.gz": pd.read_csv,
    "out.tsv.zst": lambda path: pd.read_csv(path, sep="\t"),
    "out.parquet": pd.read_parquet,
    "out.xlsx": lambda path: pd.read_excel(path, engine="openpyxl"),
}


@pytest.mark.parametrize("name", READERS)
def test_the_output_is_what_its_name_says(cli, save, tmp_path, name):
    texts = [f"row {number}" for number in range(50)]
    assert cli("generate", "-f", save("a.txt", "\n".join(texts)), "-o", tmp_path / name).exit_code == 0
    assert READERS[name](tmp_path / name)["completion"].tolist() == [text[::-1] for text in texts]
    assert {path.name for path in tmp_path.iterdir()} == {"a.txt", name}


def test_any_format_can_be_piped(cli):
    assert (
        pd.read_parquet(io.BytesIO(cli("embed", "ab", "--format", "parquet").stdout_bytes)).embedding[0][0]
        == 2
    )
    assert gzip.decompress(cli("embed", "ab", "--format", "csv.gz").stdout_bytes).startswith(b"text,")


@pytest.mark.parametrize(
    "options", ["-o a.npy", "-o a.xls", "-o a.parquet.gz", "-o a.parquet --format csv", "--format yaml"]
)
def test_a_format_that_cannot_be_written_is_refused(cli, tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    assert cli("score", "a", *options.split()).exit_code == 2
    assert not list(tmp_path.iterdir())


TYPED = {
    "small": pa.array([1, None], pa.int8()),
    "large": pa.array([2**64 - 1, 0], pa.uint64()),
    "half": pa.array([0.5, None], pa.float16()),
    "moment": pa.array([1_700_000_000_123_456_789, None], pa.timestamp("ns", "Europe/Oslo")),
    "day": pa.array([datetime.date(2020, 1, 2), None]),
    "price": pa.array([Decimal("-1.10"), None]),
    "blob": pa.array([b"\xff", None]),
    "level": pa.DictionaryArray.from_arrays(pa.array([1, 1], pa.int32()), ["low", "high"], ordered=True),
    "tags": pa.array([[("k", 1)], None], pa.map_(pa.string(), pa.int16())),
    "nested": pa.array([{"a": [1.5]}, None], pa.struct({"a": pa.list_(pa.float32())})),
    "view": pa.array(["x", None], pa.string_view()),
    "nothing": pa.nulls(2),
    "text": pa.array(["a b", None], pa.large_string()),
}


def test_parquet_columns_keep_their_types_and_values(cli, save, tmp_path):
    path = save("a.parquet", parquet(**TYPED))
    assert cli("score", "-f", path, "--words", "-o", tmp_path / "out.parquet").exit_code == 3
    written, read = pq.read_table(tmp_path / "out.parquet"), pq.read_table(path)
    assert written.select(list(TYPED)).equals(pa.concat_tables([read[:1], read]))
    assert written["word_index"].to_pylist() == [0, 1, None]
    row = json_rows(cli("score", "-f", path).stdout)[0]
    assert (row["moment"], row["price"], row["blob"]) == (
        "2023-11-14T23:13:20.123456789+01:00",
        "-1.10",
        "/w==",
    )
    assert csv_rows(cli("score", "-f", path, "--format", "csv").stdout)[0]["price"] == "-1.10"


def test_json_gets_the_types_that_hold_every_row(cli, save, tmp_path):
    early = {"text": "a", "n": 1, "x": 1, "id": 2**60, "mixed": 1, "meta": {"a": []}, "empty": {}}
    late = {"text": "b\ud800", "x": 0.5, "id": 0.5, "mixed": "one", "meta": {"a": [1], "b": True}, "new": "z"}
    path = save("a.jsonl", "\n".join(map(json.dumps, [early] * 100 + [late])))
    other = save("b.parquet", parquet(text=["c"], n=pa.array([7], pa.int8()), mixed=[True]))
    result = cli("score", "-f", path, "-f", other, "-o", tmp_path / "out.parquet")
    assert "No one type holds all of 'id' or 'mixed'" in result.stderr
    table = pq.read_table(tmp_path / "out.parquet")
    assert [list(row.values())[:8] for row in table.to_pylist()[99:]] == [
        ["a", 1, 1.0, str(2**60), "1", {"a": [], "b": None}, "{}", None],
        ["b\\ud800", None, 0.5, "0.5", "one", {"a": [1], "b": True}, None, "z"],
        ["c", 7, None, None, "true", None, None, None],
    ]
    assert (table["n"].type, table["error"].type) == (pa.int64(), pa.string())


def test_cells_stay_text_in_a_workbook(cli, save, tmp_path):
    texts = ["=1+1", "{=A1}", "007", "http://example.com", "TRUE", "<r><t>x</t></r>", " a & b "]
    lines = (json.dumps({"text": text, "=A1": 2**60, "n": 3}) for text in texts)
    cli("score", "-f", save("a.jsonl", "\n".join(lines)), "-o", tmp_path / "out.xlsx")
    header, *rows = openpyxl.load_workbook(tmp_path / "out.xlsx").active.iter_rows()
    assert [(row[0].value, row[0].data_type, row[0].hyperlink) for row in rows] == [
        (t, "s", None) for t in texts
    ]
    assert (header[1].data_type, rows[0][1].value, rows[0][2].value, rows[0][4].value) == (
        "s",
        str(2**60),
        3,
        -4,
    )


def test_a_workbooks_types_are_kept(cli, save, tmp_path):
    cells = ["a", 3, 2.5, True, datetime.datetime(2020, 1, 2, 3, 4), datetime.time(5, 6), "007"]
    path = save("a.xlsx", xlsx(a=[["text", *"bcdefg"], cells]))
    for name in ("out.xlsx", "out.parquet"):
        cli("score", "-f", path, "-o", tmp_path / name)
    assert [cell.value for cell in openpyxl.load_workbook(tmp_path / "out.xlsx").active[2]][:7] == cells
    found = list(pq.read_table(tmp_path / "out.parquet").to_pylist()[0].values())[:7]
    assert (found, list(map(type, found))) == (cells, list(map(type, cells)))


def test_a_workbook_loses_nothing_past_its_limits(cli, server, save, tmp_path, monkeypatch):
    monkeypatch.setattr(workbook, "MAX_ROWS", 2)
    cli("score", "-f", save("a.txt", "a\nb\nc"), "-o", tmp_path / "out.xlsx")
    sheets = pd.read_excel(tmp_path / "out.xlsx", sheet_name=None, engine="openpyxl").values()
    assert [sheet["text"].tolist() for sheet in sheets] == [["a", "b"], ["c"]]
    server.answer = None  # nothing is sent
    result = cli("score", "-f", save("a.txt", "a\n" + "b" * 40_000), "-o", tmp_path / "out.xlsx")
    assert "'text' has 40,000 on line 2" in failure(result)
