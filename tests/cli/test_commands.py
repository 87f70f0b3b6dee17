"""One text at a time, `status`, and finding the server."""

import json
import signal
import subprocess
import sys
import threading

import pytest

from tests.cli.running import COMMAND, Terminal, failure, invoke, refusal
from tests.cli.stand_in import Reply, answer
from tests.loopback import free_port, wait_for

HEALTH = {
    "model": "gpt2",
    "device": "cuda:0",
    "kernels": "triton",
    "cuda_graphs": True,
    "precision": "float16",
    "system_fingerprint": "fp_1",
    "version": "0.1.0",
}


def test_a_text_comes_from_the_argument_or_a_pipe(cli):
    assert cli("generate", " ab ").stdout == " ba \n"
    assert cli("generate", stdin="é\r\nb\r\n".encode("utf-16")).stdout == "b\né\n"
    assert cli("generate", "ab", "-n", 2).stdout == "--- 1 ---\nba\n--- 2 ---\nba\n"
    assert json.loads(cli("embed", "abc").stdout) == [3, 0.5]
    assert cli("score", "a bc").stdout.splitlines()[:2] == ["num_tokens  2", "logprob     -3.000"]
    assert cli("score", "a bc", "--words").stdout.splitlines()[2].split() == ["bc", "2", "-2.000", "2.000"]
    assert "There is no text" in failure(cli("score"))


def test_only_the_options_given_are_sent(cli, server):
    bodies = []
    server.answer = lambda path, body: bodies.append(body) or answer(path, body)
    cli("generate", "a", "--seed", 0, "--stop", r"\n", "--stop", r"\\n", "--logit-bias", "198=-5")
    cli("embed", "a", "--no-normalize", "--pooling", "cls")
    options = {"max_tokens": 100, "seed": 0, "stop": ["\n", r"\n"], "logit_bias": {"198": -5}}
    assert bodies == [
        {"prompt": ["a"], "stream": True} | options,
        {"inputs": ["a"], "normalize": False, "pooling": "cls"},
    ]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("score a --file b", "not both"),
        ("score a --column b", "--column needs --file"),
        ("score a --group-by b", "--group-by needs --file"),
        ("score a --bow-correction", "Add --words"),
        ("generate -i --file b", "--interactive does not go with"),
        ("generate a --logit-bias b", "ID=BIAS"),
        ("status --url ftp://127.0.0.1", "--url should be"),
        ("status --url 127.0.0.1:port", "--url should be"),
    ],
)
def test_options_that_cannot_be_honoured_are_named(cli, arguments, words):
    result = cli(*arguments.split())
    assert result.exit_code == 2
    assert words in result.stderr


@pytest.mark.parametrize("arguments", ["generate a", "score a --format csv", "embed a", "status"])
def test_with_no_server_one_line_says_how_to_start_one(arguments):
    line = failure(invoke(f"http://me:secret@127.0.0.1:{free_port()}", *arguments.split()))
    assert "gpt2-serve start" in line
    assert "secret" not in line


def test_the_address_and_the_key_come_from_options_or_the_environment(cli, server):
    assert cli("embed", "a", GPT2_SERVE_API_KEY="one\n").exit_code == 0
    assert server.authorization == "Bearer one"
    address = server.url.removeprefix("http://") + "/v1/"
    elsewhere = f"http://127.0.0.1:{free_port()}"
    result = invoke(elsewhere, "embed", "a", "--url", address, "--api-key", "two", HTTP_PROXY=elsewhere)
    assert (result.exit_code, server.authorization) == (0, "Bearer two")
    server.answer = lambda path, body: refusal("No.", 401)
    assert "wants an API key" in failure(cli("embed", "a"))
    assert "refused the API key" in failure(cli("embed", "a", "--api-key", "secret"))
    assert "secret" not in failure(cli("embed", "a", "--api-key", "secret\né"))


@pytest.mark.parametrize(
    ("ending", "words"),
    [("", "ended its reply early"), ('data: {"error": {"message": "Lost."}}\n\n', "Lost.")],
)
def test_a_stream_that_breaks_is_an_error(cli, server, ending, words):
    server.answer = lambda path, body: Reply(('data: {"choices": [{"text": "So"}]}\n\n' + ending).encode())
    result = cli("generate", "a")
    assert words in failure(result)
    assert result.stdout == "So\n"


def test_interactive_goes_on_after_a_refusal(server):
    server.answer = lambda path, body: refusal("Too long.") if body["prompt"] == ["x"] else answer(path, body)
    terminal = Terminal()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal.theirs)
    with subprocess.Popen([COMMAND, "generate", "-i", "--url", server.url], **streams) as process:
        for number, keys in enumerate([b"abc\n", b"x\n", b"\n", b"def\n", b"\x04"], 1):
            wait_for(lambda: terminal.shown.count(b"> ") == number)  # noqa: B023
            terminal.type(keys)
    shown = terminal.close()
    assert process.returncode == 0
    assert shown.index("cba") < shown.index("error: Too long.") < shown.index("fed")


def test_ctrl_c_stops_a_completion_and_not_the_session(server):
    asked, released = threading.Event(), threading.Event()
    server.answer = lambda path, body: asked.set() or released.wait(600)
    terminal = Terminal()
    with subprocess.Popen(
        [COMMAND, "generate", "-i", "--url", server.url, "A prompt"],
        **dict.fromkeys(("stdin", "stdout", "stderr"), terminal.theirs),
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as process:
        try:
            assert asked.wait(60)
            process.send_signal(signal.SIGINT)
            wait_for(lambda: b"> " in terminal.shown)
        finally:
            released.set()
            terminal.type(b"\x04")
    terminal.close()
    assert process.returncode == 0


def test_status_shows_what_it_can(cli, server):
    replies = {
        "/health": Reply(HEALTH),
        "/v1/models": Reply({"data": [{"max_model_len": 1024}]}),
        "/queue": Reply({"queued": 1200, "running": 3}),
    }
    server.answer = lambda path, body: replies[path]

    def status():
        result = cli("status")
        return result.exit_code, dict(line.split(None, 1) for line in result.stdout.splitlines())

    code, lines = status()
    assert (code, lines["backlog"]) == (0, "1,200 queued, 3 running")
    assert (lines["model"], lines["device"]) == ("gpt2", "cuda:0")
    assert lines["kernels"] == "triton, with CUDA graphs"

    queue, replies["/queue"] = replies["/queue"], refusal("The database is down.", 503, "unavailable")
    assert status() == (0, lines | {"backlog": "unknown: The database is down."})

    replies |= {"/health": Reply({"status": "unavailable"}, 503), "/queue": queue}
    code, lines = status()
    assert (code, lines["backlog"]) == (1, "1,200 queued, 3 running")
    assert lines["status"].startswith("not ready")

    replies["/health"] = Reply(b"<html>")
    assert "does not answer as gpt2-serve does" in failure(cli("status"))


def test_help_loads_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", COMMAND, "generate", "--help"], capture_output=True, text=True
    )
    assert "--max-tokens" in done.stdout
    loaded = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"httpx", "rich", "ray", "torch", "numpy", "deployments"}
