"""A workbook's cell is scored as the sheet shows it, or its row fails."""

import io
import re
import zipfile
from pathlib import Path

import pytest
import xlsxwriter

from gpt2_serve.corpus.reading import workbook as reading
from tests.cli.running import failure, json_rows
from tests.corpus.test_formats import ROWS, xlsx
from tests.corpus.workbooks.write import workbook

SAVED = Path(__file__).parent / "workbooks"


@pytest.mark.parametrize("ending", ["ods", "xls", "xlsx"])
def test_each_format_gives_what_the_sheet_shows(tiny, tiny_score, ending):
    result = tiny(
        "score", "-f", SAVED / f"cloze.{ending}", "--context-column", "context", "--format", "jsonl"
    )
    rows = json_rows(result.stdout)
    coffee = "She takes her coffee with cream and"
    expected = [
        (coffee, " sugar"),
        (coffee, " socks"),
        "'context' shows the error #N/A",
        "'word' holds the number 0.1, which is shown .*0%",
        "'word' holds the number 1000, which is shown",
        ("It was", " 1984"),
        "(?i)'true'.* Format the cell as text",
        ("Two\nlines,   wide", " 3.5"),
        ("", "ab"),
        "'word' is merged with the cell to its left",
    ]
    for row, each in zip(rows, expected, strict=True):
        if isinstance(each, str):
            assert (row["logprob"], bool(re.search(each, row["error"]))) == (None, True), row
        else:
            assert row["logprob"] == pytest.approx(tiny_score(*each), abs=1e-4)
    times = ["2020-01-02", "2020-01-02T03:04:00", "05:06:00", "1 day, 6:00:00"]
    assert [row["other"] for row in rows] == [1, 2.5, "#DIV/0!", 0.25, *times, "x", "x"]
    assert result.exit_code == 3


def test_a_formula_with_no_saved_result_is_not_taken_for_an_empty_cell(cli, save, tmp_path):
    workbook().save(tmp_path / "a.xlsx")
    result = cli("score", "-f", tmp_path / "a.xlsx", "--context-column", "context")
    assert "line 4: 'context' holds a formula with no saved result" in result.stderr
    result = cli("score", "-f", save("b.xlsx", xlsx(a=[["text"], ["One"], ["=A2"]])))
    assert "1 of 2 rows failed" in result.stderr


def test_an_error_names_no_group_and_a_long_number_is_no_text(cli, save):
    rows = [["item", "word"], [1, "a"], [1, 123456789012345], ["#N/A", "b"]]
    result = cli("score", "-f", save("a.xlsx", xlsx(a=rows)), "--group-by", "item", "--format", "jsonl")
    first, long, lost = (row["error"] for row in json_rows(result.stdout))
    assert (first, "too long to be shown" in long, lost) == (None, True, "'item' shows the error #N/A.")


def test_escaped_characters_are_read_back(cli, save):
    file = io.BytesIO()
    with xlsxwriter.Workbook(file) as book:
        book.add_worksheet().write_column(0, 0, ["text", "a\r\nb\x0bc_x0041_"])
    result = cli("generate", "-f", save("a.xlsx", file.getvalue()), "--format", "jsonl")
    assert json_rows(result.stdout)[0]["text"] == "a\r\nb\x0bc_x0041_"


def test_a_zip_whose_two_times_differ_is_read(cli, save):
    content = bytearray(xlsx(a=ROWS))
    content[10] ^= 1  # the first entry's own time, and not the directory's
    assert cli("score", "-f", save("a.xlsx", bytes(content))).exit_code == 0


def rewritten(content, old, new):
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(file, "w") as copy:
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(old, new))
    return file.getvalue()


def test_strict_open_xml_and_a_filter_on_text_are_read(cli, save):
    rule = b'<autoFilter ref="A1:B3"><filterColumn colId="1"><customFilters><customFilter val="Two"/>'
    content = rewritten(
        xlsx(a=ROWS), b"</sheetData>", b"</sheetData>%s</customFilters></filterColumn></autoFilter>" % rule
    )
    for part in (b"spreadsheetml", b"officeDocument"):
        content = rewritten(
            content, b"schemas.openxmlformats.org/%s/2006" % part, b"purl.oclc.org/ooxml/" + part
        )
    rows = json_rows(cli("score", "-f", save("a.xlsx", content), "--format", "jsonl").stdout)
    assert [[row["id"], row["text"]] for row in rows] == ROWS[1:]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"</fills>", b"<fill/></fills>"),
        (b"<xf ", b'<xf xxid="1" '),
        (b'<family val="2"', b'<family val="34"'),
        (b"<workbookView ", b'<workbookView WindowWidth="1" '),
    ],
)
def test_a_flaw_in_a_style_or_a_view_changes_no_cell(cli, save, old, new):
    content = rewritten(xlsx(a=ROWS), old, new)
    assert rewritten(content, new, new) != rewritten(content, new, old)
    rows = json_rows(cli("score", "-f", save("a.xlsx", content), "--format", "jsonl").stdout)
    assert [[row["id"], row["text"]] for row in rows] == ROWS[1:]


def test_an_error_in_an_ods_that_excel_saved_fails_its_row(cli, save):
    content = rewritten(
        (SAVED / "cloze.ods").read_bytes(),
        b'office:value-type="string" office:string-value="" calcext:value-type="error"',
        b'office:value-type="error"',
    )
    assert b'calcext:value-type="error' not in zipfile.ZipFile(io.BytesIO(content)).read("content.xml")
    result = cli("score", "-f", save("a.ods", content), "--context-column", "context")
    assert "'context' shows the error #N/A" in result.stderr


def test_what_is_no_workbook_or_too_large_is_refused(cli, save, monkeypatch):
    ods = (SAVED / "cloze.ods").read_bytes()
    for content in (
        rewritten(ods, b"opendocument.spreadsheet", b"opendocument.text"),
        (SAVED / "cloze.xls").read_bytes()[:2000],
    ):
        assert "cannot be read as a workbook" in failure(cli("score", "-f", save("a.xlsx", content)))
    monkeypatch.setattr(reading, "MAX_CELLS", 1000)
    endless = rewritten(
        ods, b"<table:table-row ", b'<table:table-row table:number-rows-repeated="999999999" '
    )
    endless = rewritten(endless, b'"ro1" table:number-rows-repeated', b'"ro1" table:other')
    assert "spans more than 1,000 cells" in failure(cli("score", "-f", save("a.ods", endless)))
