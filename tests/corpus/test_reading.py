"""Files as people save them."""

import csv
import io
import json
import unicodedata

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from gpt2_serve.corpus.files import FileOptions
from gpt2_serve.corpus.reading.corpus import open_corpus
from gpt2_serve.corpus.rows import tidy
from tests.cli.running import csv_rows, failure, json_rows

TEXTS = ["The café, it seems, was shut.", "She said “no”; it cost 5 €.", 'A "naïve" plan.']
CLEAN = 'id,text\n1,"The café, it seems, was shut."\n2,She said “no”; it cost 5 €.\n3,"A ""naïve"" plan."\n'
SEMICOLONS = 'id;text\n1;The café, it seems, was shut.\n2;"She said “no”; it cost 5 €."\n3;A "naïve" plan.\n'
TABS = "id\ttext\n" + "".join(f"{number}\t{text}\n" for number, text in enumerate(TEXTS, 1))
LINES = "".join(text + "\n" for text in TEXTS)
OBJECTS = [{"text": text} for text in TEXTS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)

SAME_TABLE = {
    "semicolons": SEMICOLONS,
    "tabs": TABS,
    "bars": TABS.replace("\t", "|"),
    "Windows-1252": SEMICOLONS.encode("cp1252"),
    "a mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": TABS.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": CLEAN.encode("utf-16-be"),
    "UTF-32": CLEAN.encode("utf-32"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "empty rows": "\n" + CLEAN.replace("\n2", "\n\n , \n2") + ",\n,\n",
    "a title": "Study 1,\n,\n" + CLEAN,
    "a title that is a column's name": "Text\n" + CLEAN,
    "a title with commas": "Study 1, pilot, in May\n" + SEMICOLONS,
    "export details": "Exported by,the lab\n\n" + CLEAN,
    "Excel's separator line": "sep=;\n" + SEMICOLONS,
    "a code fence": f"```csv\n{CLEAN}```\n",
    "spaces": CLEAN.replace("id,text", "id , text ").replace("1,", "1, ").replace("€.", "€. "),
    "an empty last column": CLEAN.replace("\n", ",\n"),
    "joined files": CLEAN.replace("\n3", "\n\ufeffid,text\n3"),
    "separate accents": unicodedata.normalize("NFD", CLEAN),
    "no-break spaces": CLEAN.replace("She said", "She\xa0said"),
}


@pytest.mark.parametrize("name", ["table.CSV", "table.txt", "-"])
@pytest.mark.parametrize("content", SAME_TABLE.values(), ids=SAME_TABLE)
def test_a_table_gives_the_clean_files_result(cli, save, name, content):
    result = cli("generate", "-f", name if name == "-" else save(name, content), stdin=content)
    assert result.exit_code == 0
    assert csv_rows(result.stdout) == [
        {"id": str(number), "text": text, "completion": text[::-1], "finish_reason": "length", "error": ""}
        for number, text in enumerate(TEXTS, 1)
    ]


SAME_TEXTS = {
    "lines": ("a.txt", LINES),
    "untidy lines": ("a.txt", LINES.replace("\n", " \r\n\r\n").encode("utf-16")),
    "one column": ("a.csv", "text\n" + LINES),
    "one column under a title": ("a.csv", "Study 1\ntext\n" + LINES),
    "one column, in capitals": ("a.txt", "PROMPT\n" + LINES),
    "JSON Lines": ("a.jsonl", JSONL),
    "JSON Lines by another name": ("a.txt", "// texts\n" + JSONL.replace("}\n", ", },\n\n")),
    "a lone key": ("a.jsonl", JSONL.replace('"text"', '"sentence"')),
    "strings": ("a.jsonl", "\n".join(map(json.dumps, TEXTS))),
    "an array": ("a.json", json.dumps(OBJECTS, indent=2)),
    "indented objects": ("a", "\n".join(json.dumps(row, indent=2) for row in OBJECTS)),
}


@pytest.mark.parametrize(("name", "content"), SAME_TEXTS.values(), ids=SAME_TEXTS)
def test_texts_alone(cli, save, name, content):
    result = cli("generate", "-f", save(name, content), "--format", "jsonl")
    assert [row["completion"][::-1] for row in json_rows(result.stdout)] == TEXTS


@pytest.mark.parametrize(
    "texts",
    [
        ["Well, no.", "Yes, please.", "Oh, dear."],
        ["First this.", "Send a photo, text, or call.", "Then that.", "And more."],
        ["cat", "text", "dog"],
        ['"Hello," she said.', '"Go', "# one"],
        ["[1] A note.", "{braces} too"],
    ],
)
def test_prose_is_not_taken_for_a_table(cli, texts):
    result = cli("generate", "-f", "-", stdin="\n".join(texts))
    assert [row["text"] for row in json_rows(result.stdout)] == texts


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "id,sentence\n1,a\n", "--column one of its columns: 'id', 'sentence'."),
        ("a.txt", "id,sentence\n1,a\n", "--column one of its columns: 'id', 'sentence'."),
        ("a.csv", "item,token\nx,the\nx,text\nx,ends\n", "columns: 'item', 'token'."),
        ("a.csv", "Text,prompt\na,b\n", "has both 'Text' and 'prompt'"),
        ("a.csv", "text,text\na,b\n", "two columns named 'text'"),
        ("a.csv", "sentence\nOne.\n", "starts with 'sentence'"),
        ("a.jsonl", '{"a": "x", "b": "y"}', "columns: 'a', 'b'."),
        ("a.jsonl", "{'text': 'x'}", "Line 1: The line is not JSON"),
        ("a.json", '[\n{"text": "x"},\n{"text": }]', "Line 3 of"),
        ("a.csv", "", "has no rows"),
        ("a.csv", "id,text\n", "has no rows"),
        ("a.csv", b"PK\x03\x04....", "is a workbook"),
        ("a.txt", "One.\nПривет, мир".encode("cp1251"), "--encoding"),
        ("a.txt", "テストです".encode("shift-jis"), "--encoding"),
        ("a.txt", "Cut short".encode("utf-16")[:-1], "does not read as UTF-8, UTF-16"),
        pytest.param("a.txt", (LINES * 99).encode("utf-16")[:-1], "not valid utf-16", id="cut late"),
        ("a.csv", CLEAN[:43].encode() + CLEAN[43:].encode("cp1252"), "is UTF-8, but other lines are not"),
        ("a.txt", "The café is shut.\n".encode("cp1252") + "A naïve plan.\n".encode(), "Line 2 of"),
        pytest.param("a.txt", (LINES * 99).encode() + b"Zo\xeb.", "Zo\ufffd.'. Give its", id="mixed late"),
    ],
)
def test_what_cannot_be_read_is_named(cli, save, name, content, words):
    result = cli("score", "-f", save(name, content))
    assert words in failure(result)
    assert result.stdout == ""


def test_options_settle_what_is_ambiguous(cli, save):
    def sent(content, *options):
        result = cli("generate", "-f", save("a.csv", content), "--format", "jsonl", *options)
        return [row["completion"][::-1] for row in json_rows(result.stdout)]

    assert sent("Text,prompt\na,b\n", "--column", "text") == ["a"]
    assert sent("Title\n\nid;Sentence\n1;a\n", "--column", "sentence") == ["a"]
    assert sent("sentence\nOne, two.\n", "--column", "sentence") == ["One, two."]
    assert sent("id,text\n1,a\n", "--input-format", "text") == ["id,text", "1,a"]
    assert sent("text\nПривет".encode("cp1251"), "--encoding", "cp1251") == ["Привет"]
    assert "'base64' is not known" in failure(cli("score", "-f", "-", "--encoding", "base64"))
    assert "missing.csv: No such file" in failure(cli("score", "-f", "missing.csv"))


def test_a_bad_row_fails_in_its_place(cli, save):
    result = cli("generate", "-f", save("a.csv", 'id,text\n1,a, b\n2,\n3,"never closed\n4,"c"\n5\n6,d\n'))
    rows = csv_rows(result.stdout)
    assert [row["completion"][::-1] for row in rows] == ["", "", '"never closed', "c", "", "d"]
    assert "3 cells and the header has 2" in rows[0]["error"]
    assert rows[1]["error"] == rows[4]["error"] == "The row has nothing in 'text'."
    assert result.exit_code == 3
    assert "3 of 6 rows failed" in result.stderr
    assert "First, line 2" in result.stderr


def test_json_is_sent_and_kept_exactly(cli, save):
    lines = [
        '{"text": " a\\n", "k": [1, {"x": null}]}',
        '{"text": 12}',
        "{oops",
        '{"text": ["a"]}',
        "{}",
        "3",
    ]
    result = cli("generate", "-f", save("a.jsonl", "\n".join([*lines, '{"text": "\\u2028"}'])))
    rows = json_rows(result.stdout)
    assert [row["completion"] for row in rows] == ["\na ", None, None, None, None, None, "\u2028"]
    assert rows[0]["k"] == [1, {"x": None}]
    assert "{oops" in rows[2]["error"]
    assert all(row["error"] for row in rows[1:6])


def test_columns_without_a_name_of_their_own_are_kept(cli, save):
    result = cli("embed", "-f", save("a.csv", ",text,rt,rt\n0,ab,1,2\n"))
    assert result.stdout == 'column_1,text,rt,rt_2,embedding,error\n0,ab,1,2,"[2.0, 0.5]",\n'


def test_words_are_grouped_into_texts(cli, save):
    table = 'Text\tWord\na\t"Go\na\t"now"\na\thome"\na\t\nb\tword\n\tlost\nb\ttext\n'
    result = cli("score", "-f", save("a.tsv", table), "--group-by", "text")
    assert [(row["Word"], row["logprob"], bool(row["error"])) for row in csv_rows(result.stdout)] == [
        ('"Go', "-1.0", False),
        ('"now"', "-2.0", False),
        ('home"', "-3.0", False),
        ("", "", True),
        ("word", "-1.0", False),
        ("lost", "", True),
        ("text", "", True),
    ]


def test_a_group_that_comes_back_is_ambiguous(cli, save):
    path = save("a.csv", "reader,item,word\n1,a,The\n1,a,end\n1,b,Go\n2,a,The\n")
    assert "Line 5 of" in failure(cli("score", "-f", path, "--group-by", "item"))
    result = cli("score", "-f", path, "--group-by", "item", "--group-by", "reader")
    assert [row["logprob"] for row in csv_rows(result.stdout)] == ["-1.0", "-2.0", "-1.0", "-1.0"]
    assert "Give --group-by one of" in failure(cli("score", "-f", path, "--group-by", "story"))


@settings(max_examples=300)
@given(
    texts=st.lists(st.text('ab ,;\t|"\n“', min_size=1, max_size=12).map(tidy).filter(bool), min_size=1),
    separator=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    quoting=st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
    text_first=st.booleans(),
)
def test_whatever_the_csv_module_writes_is_read_back(
    tmp_path_factory, texts, separator, encoding, quoting, text_first
):
    # Such a file could also be TSV that is never quoted.
    assume(separator != "\t" or not any("\t" in text and "\n" in text for text in texts))
    content = io.StringIO()
    rows = [("text", "id"), *zip(texts, range(len(texts)), strict=True)]
    writer = csv.writer(content, delimiter=separator, quoting=quoting)
    writer.writerows(row if text_first else row[::-1] for row in rows)
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(content.getvalue().encode(encoding))
    with open_corpus(FileOptions([path]), None) as corpus:
        assert [row.text for row in corpus.rows()] == texts


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_a_row_too_deep_to_be_written_out_fails_alone(cli, save, tmp_path, form):
    rows = (f'{{"text": "a", "b": {"[" * depth}{"]" * depth}}}\n' for depth in (799, 800))
    result = cli("generate", "-f", save("in.jsonl", "".join(rows)), "-o", tmp_path / f"out.{form}")
    assert "1 of 2 rows failed" in result.stderr
    assert "line 2: The row is nested deeper than the limit of 800." in result.stderr
