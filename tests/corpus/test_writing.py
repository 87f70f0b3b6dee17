"""What the output holds, and where it may go."""

import subprocess

import pytest

from tests.cli.running import COMMAND, Terminal, csv_rows, failure, json_rows, refusal
from tests.cli.stand_in import answer


def test_a_result_never_replaces_a_column(cli, save):
    result = cli("generate", "-f", save("a.csv", "text,Completion,completion_2,error\nab,x,y,z\n"))
    assert result.stdout.splitlines() == [
        "text,Completion,completion_2,error,completion_3,finish_reason,error_2",
        "ab,x,y,z,ba,length,",
    ]
    assert "completion is completion_3, error is error_2" in result.stderr


def test_choices_and_words_get_a_row_each(cli, save):
    path = save("a.csv", "id,text\n1,ab c\n2,d\n")
    rows = csv_rows(cli("generate", "-f", path, "-n", 2).stdout)
    assert [(row["id"], row["choice"]) for row in rows] == [("1", "0"), ("1", "1"), ("2", "0"), ("2", "1")]
    rows = csv_rows(cli("score", "-f", path, "--words").stdout)
    assert [(row["id"], row["word_index"], row["word"]) for row in rows] == [
        ("1", "0", "ab"),
        ("1", "1", "c"),
        ("2", "0", "d"),
    ]


@pytest.mark.parametrize("cell", ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\tx", "-1+cmd|' /C calc'!A0"])
def test_a_formula_stays_text(cli, cell):
    assert (
        csv_rows(cli("generate", "--format", "csv", "--", cell[::-1]).stdout)[0]["completion"] == "'" + cell
    )
    assert json_rows(cli("generate", "--format", "jsonl", "--", cell[::-1]).stdout)[0]["completion"] == cell


def test_names_and_other_columns_are_guarded_but_numbers_are_not(cli, save):
    result = cli("score", "-f", save("a.csv", "text;=A1;b;c\n--;=B1;-3,5;-1e-3\n"))
    assert result.stdout.splitlines() == [
        "text,'=A1,b,c,num_tokens,logprob,mean_nll,perplexity,error",
        '--,\'=B1,"-3,5",-1e-3,1,-2.0,1.0,2.5,',
    ]


@pytest.mark.parametrize(
    ("name", "start"), [("out.csv", "text,"), ("out.TSV", "text\t"), ("out.jsonl", '{"text"'), ("out", "{")]
)
def test_the_format_follows_the_outputs_name(cli, tmp_path, name, start):
    assert cli("embed", "é", "-o", tmp_path / name).stdout == ""
    assert (tmp_path / name).read_text("utf-8").startswith(start)


def test_the_input_is_never_overwritten(cli, server, save, tmp_path):
    path = save("a.txt", "One.\n")
    (tmp_path / "link").hardlink_to(path)
    for output in (path, tmp_path / "link"):
        assert "would overwrite the input" in failure(cli("score", "-f", path, "-o", output))
    command = [COMMAND, "score", "--url", server.url, "-f", "-"]
    with path.open() as stdin, path.open("a") as stdout:
        done = subprocess.run(command, stdin=stdin, stdout=stdout, stderr=subprocess.PIPE, text=True)
    assert "would overwrite the input" in done.stderr
    assert path.read_text() == "One.\n"


def test_a_run_that_never_starts_leaves_the_last_result(cli, server, save):
    server.answer = lambda path, body: refusal("No.", 401)
    output = save("out.jsonl", "earlier")
    failure(cli("score", "a", "-o", output))
    assert output.read_text() == "earlier"


def test_an_output_that_cannot_be_written_is_named(cli, tmp_path):
    assert "out.csv: No such file" in failure(cli("score", "a", "-o", tmp_path / "missing/out.csv"))


ACTIVE = "\x1b]0;title\x07\x9b2J\r\u202e[/bold][red]"
SHOWN = r"\u001b]0;title\u0007\u009b2J\u000d\u202e[/bold][red]"


@pytest.mark.parametrize("options", [[], ["--format", "csv"]])
def test_a_terminal_shows_control_characters_and_a_pipe_gets_them(server, options):
    command = [COMMAND, "generate", "--url", server.url, ACTIVE[::-1], *options]
    terminal = Terminal()
    subprocess.run(command, stdout=terminal.theirs, check=True)
    shown = terminal.close().replace("\x1b[2m", "").replace("\x1b[0m", "")  # the prompt is dim
    assert SHOWN in shown
    assert not set(shown) & set("\x1b\x07\x9b\u202e")
    assert ACTIVE.encode() in subprocess.check_output(command)


def test_a_terminal_gets_a_progress_bar_and_harmless_messages(server, save, tmp_path):
    server.answer = lambda path, body: refusal(ACTIVE) if "bad" in body["input"] else answer(path, body)
    command = [
        COMMAND,
        "score",
        "--url",
        server.url,
        "-f",
        save("a.txt", "a\nbad\nc"),
        "-o",
        tmp_path / "out",
    ]
    terminal = Terminal()
    subprocess.run(command, stderr=terminal.theirs)
    shown = terminal.close()
    assert "3/3" in shown
    assert SHOWN in shown
