"""Files that have a plausible wrong reading."""

import tracemalloc

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gpt2_serve.corpus.reading.source import SAMPLE_BYTES, open_source
from tests.cli.running import csv_rows, failure, json_rows


@pytest.fixture
def read(cli, save):
    """The texts that the server got, and the notes."""

    def read(name, content, *options):
        result = cli("generate", "-f", save(name, content), "--format", "jsonl", *options)
        return [row["error"] or row["completion"][::-1] for row in json_rows(result.stdout)], result.stderr

    return read


@pytest.mark.parametrize("separator", "\t,;")
@pytest.mark.parametrize(
    "texts", [["He", '"no"', "Fine"], ['no"', ",", "a"], ['"a", b', "C:\\new", 'two\n"lines"']]
)
def test_quotes_escaped_as_r_does(read, separator, texts):
    rows = [f'1{separator}"' + text.replace('"', '\\"') + '"\n' for text in texts]
    assert read("a.tsv", f'"id"{separator}"text"\n' + "".join(rows))[0] == texts


def test_a_backslash_before_a_closing_quote_is_text(read):
    assert read("a.csv", 'id,text\n1,"C:\\"\n2,"a \\""b"\n')[0] == ["C:\\", 'a \\"b']


def test_a_quoted_header_keeps_quoting_on(read):
    assert read("a.tsv", '"id"\t"text"\n1\t"He"\n2\t"a"b"\n3\t"Fine"\n')[0] == ["He", '"a"b"', "Fine"]


@pytest.mark.parametrize(
    ("rows", "texts", "note"),
    [
        ('1\t"Stop\tx\n2\tplain\n3\tno"\ty\n4\tok\tz\n', ['"Stop', "plain", 'no"', "ok"], "kept as text"),
        ('1\t"Stop\n2\tplain\tx\n3\tno"\ty\n', ['"Stop', "plain", 'no"'], "kept as text"),
        ('1\t"Go\thome"\n2\tok\tx\n', ['"Go', "ok"], "kept as text"),
        ('1\t"He"\tx\n2\t"said"\tx\n', ["He", "said"], "as on line 2, are removed"),
        ('1\tHe\tx\n2\t"Yes, sir"\tx\n', ["He", "Yes, sir"], "as on line 3, are removed"),
        ('1\tHe\tx\n2\t"""no"""\tx\n3\t"a"\tx\n4\tb\tx\n', ["He", '"no"', "a", "b"], ""),
        ('1\t"one\ntwo"\tx\n2\tok\tx\n', ["one\ntwo", "ok"], ""),
        ('1\t"if a:\n\tb\nc"\tx\n2\tok\tx\n', ["if a:\n\tb\nc", "ok"], ""),
    ],
)
def test_quotes_in_tsv_with_a_bare_header(read, rows, texts, note):
    sent, notes = read("a.tsv", "id\ttext\tnote\n" + rows)
    assert sent == texts
    assert note in notes


@pytest.mark.parametrize("words", [["He", "said", '"no"'], ['"The cat"', '"It sat"', "Fine"]])
def test_quotes_round_some_plain_cells_need_the_flag(read, words):
    content = "id\ttext\n" + "".join(f"1\t{word}\n" for word in words)
    sent, error = read("a.tsv", content)
    assert (sent, "Give --quotes enclose" in error) == ([], True)
    assert read("a.tsv", content, "--quotes", "text") == (words, "")
    assert read("a.tsv", content, "--quotes", "enclose") == ([word.strip('"') for word in words], "")


def test_the_flag_says_whether_lines_are_one_cell_or_several_rows(read):
    content = 'id\ttext\tnote\n0\ta\tb\n1\t"Stop\n2\tno"\ty\n'
    assert read("a.tsv", content, "--quotes", "text")[0] == ["a", '"Stop', 'no"']
    assert read("a.tsv", content, "--quotes", "enclose")[0] == ["a", "Stop\n2\tno"]
    assert "--quotes is for CSV or TSV" in read("a.jsonl", '{"text": "a"}', "--quotes", "text")[1]


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet"])
def test_an_empty_file_with_a_binary_name_is_said_to_be_empty(cli, save, name):
    assert f"{name} is empty" in failure(cli("score", "-f", save(name, b"")))


def test_empty_cells_past_the_header_need_company(read):
    sent, _ = read("a.csv", "id,text,note\n1,Fine,ok\n2,Hello, world,\n3,Bye,\n")
    assert sent[::2] == ["Fine", "Bye"]
    assert "4 cells and the header has 3" in sent[1]
    sent, _ = read("a.csv", "id,text,note\n1,a,ok,\n2,b,,\n3,Hello, world,,\n4,c,,\n")
    assert sent[:2] + sent[3:] == ["a", "b", "c"]
    assert "5 cells and the header has 3" in sent[2]


def test_a_guessed_encoding_is_shown(read):
    content = ("text\n" + "a " * 200 + "Dobrý den, přeji hezký večer\n").encode("cp1250")
    _, notes = read("a.csv", content)
    assert "Dobrý den, pøeji hezký veèer" in notes
    assert "--encoding" in notes
    assert read("a.csv", content, "--encoding", "cp1250")[0][0].endswith("přeji hezký večer")


@pytest.mark.parametrize(
    ("encoding", "note"),
    [
        ("cp1252", "read as windows-1252, as in 'The café'"),
        ("utf-16", "read as utf-16,"),
        ("utf-16-le", "read as utf-16-le,"),
        ("utf-32", "read as utf-32,"),
    ],
)
def test_any_encoding_but_utf8_is_named_unless_it_was_given(read, encoding, note):
    content = "The café".encode(encoding)
    assert note in read("a.txt", content)[1]
    assert read("a.txt", content, "--encoding", encoding) == (["The café"], "")


@pytest.mark.parametrize("encoding", ["cp1252", "mac-roman"])
@pytest.mark.parametrize(
    "text",
    ["She didn’t go.", "“It’s the dog’s bone,” he said — twice.", "The café", "Hyvää päivää", "Não há ação"],
)
def test_windows_and_mac_text_are_read_rightly_or_quoted_both_ways(read, cli, save, encoding, text):
    content = f'id,text\n1,The cat sat.\n2,"{text}"\n'.encode(encoding)
    result, options = cli("score", "-f", save("a.csv", content)), ()
    if result.exit_code:
        assert text[:10] in failure(result).partition(f"--encoding {encoding}")[2].partition("--encoding")[0]
        options = "--encoding", encoding
    assert read("a.csv", content, *options)[0][1] == text


def test_text_that_could_be_either_is_refused(cli, save):
    path = save("a.txt", "the dog’s bone. It wasn’t there. We’re done.".encode("cp1252"))
    assert "may be in Windows-1252 or in Mac Roman" in failure(cli("score", "-f", path))


def decoded(path, content):
    path.write_bytes(content)
    with open_source(path, None, None) as source:
        return "".join(source.lines())


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")))
@example("id,text\n1,5 €\n2,Another plain line here\n")
@example("£5\n")
@example("Hyvää päivää\n")
@example("x→y≤z∑∫ 🙂 ┌─┐ a&&b||c")
@example("# coding: cp1252\né")
@example("One text has a \0 in it, as a damaged export may.\nThe café is shut.\n")
def test_valid_utf8_is_read_as_utf8_however_odd(tmp_path_factory, text):
    assert decoded(tmp_path_factory.getbasetemp() / "odd.txt", text.encode()) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("character", "é中😊")
def test_the_sample_does_not_end_inside_a_character(tmp_path, encoding, character):
    for offset in range(4):
        text = "a" * offset + character * SAMPLE_BYTES + "\nand more\n"
        assert decoded(tmp_path / "a.txt", text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_an_accent_after_megabytes_of_ascii_is_found_in_little_memory(tmp_path, encoding):
    path = tmp_path / "a.txt"
    path.write_bytes((b"A plain line. " * 70 + b"\n") * 8000 + "The café".encode(encoding))
    tracemalloc.start()
    try:
        with open_source(path, None, None) as source:
            assert [line for line in source.lines() if not line.isascii()] == ["The café"]
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("above", [[], ["Write a poem", "Tell me a joke"]])
def test_a_prompt_is_not_a_header(read, above):
    texts = [*above, "Summarize this, text", "Once upon a time, there was", "Dear Sir, I write", "Last one"]
    sent, notes = read("a.txt", "\n".join(texts))
    assert (sent, f"Line {len(above) + 1} of" in notes, "may be a header or a text" in notes) == (
        [],
        True,
        True,
    )
    assert read("a.txt", "\n".join(texts), "--input-format", "text") == (texts, "")


def test_a_spaced_header_above_numbers_is_a_header(read):
    assert read("a.txt", "id, text\n1, a\n2, b\n")[0] == ["a", "b"]


@pytest.mark.parametrize("second", ["ID,Text\n2,b\n", "text,id\nb,2\n", '"TEXT", Id\nb,2\n'])
def test_joined_files_follow_their_own_headers(cli, save, second):
    result = cli("generate", "-f", save("a.csv", f"id,text\n1,a\n{second}id,text\n3,c\n"))
    rows = [(row["id"], row["text"], row["completion"]) for row in csv_rows(result.stdout)]
    assert rows == [("1", "a", "a"), ("2", "b", "b"), ("3", "c", "c")]


@pytest.mark.parametrize(
    ("name", "content", "line", "cause"),
    [
        ("a.tsv", 'id\ttext\tnote\n0\ta\tb\n1\t"Stop\n2\tno"\ty\n', 3, "one cell or several rows"),
        ("a.txt", "Go on\nSummarize this, text\nDear Sir, I write\n", 2, "may be a header or a text"),
        ("a.csv", "id,text\n1,a\n2,b\n3,c\nid,rt,text\n4,300,d\n", 5, "second header"),
        ("a.csv", "id,rt,text\n1,3,a\n2,3,b\n3,3,c\ntext,id\nd,4\n", 5, "second header"),
    ],
)
def test_an_ambiguous_line_is_named(cli, save, name, content, line, cause):
    result = cli("score", "-f", save(name, content))
    assert f"Line {line} of" in failure(result)
    assert cause in failure(result)
    assert result.stdout == ""


def test_only_json_lines_keeps_a_text_exactly(read):
    assert read("a.csv", 'id,text\n1," cafe\u0301 "\n')[0] == ["café"]
    assert read("a.txt", " cafe\u0301 \n")[0] == ["café"]
    assert read("a.jsonl", '{"text": " cafe\u0301 "}\n')[0] == [" cafe\u0301 "]
