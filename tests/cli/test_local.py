"""`--local`, against the same commands sent to the real application."""

import signal
import subprocess

import numpy as np
import pyarrow.parquet as pq
import pytest
from starlette.testclient import TestClient

from gpt2_serve.settings import load_settings
from tests.cli.running import COMMAND, failure, invoke, json_rows
from tests.cli.stand_in import Reply, answer
from tests.loopback import free_port, wait_for
from tests.rig import app_of
from tests.services.hosted.encoders import save_tiny_encoder

ROWS = "id,text\n1,The cat\n1,sat.\n2,é🙂\n3," + " a" * 300 + "\n"


@pytest.fixture(scope="module")
def encoder_folder(tmp_path_factory):
    return save_tiny_encoder(tmp_path_factory.mktemp("encoder"), "bert")


@pytest.fixture
def local(tiny_folder, encoder_folder):
    def run(command, *arguments, **options):
        gpt2 = "--model", tiny_folder, "--precision", "float32"
        flags = ("--model", encoder_folder) if command == "embed" else gpt2
        flags = () if "--model" in arguments else flags
        nowhere = f"http://127.0.0.1:{free_port()}"
        return invoke(nowhere, command, "--local", "--device", "cpu", *flags, *arguments, **options)

    return run


@pytest.fixture
def served(cli, server, tiny_pool, encoder_folder):
    """Runs a command against a server that has the real application's answers."""
    settings = load_settings({"embedding_model": str(encoder_folder)})
    with TestClient(app_of(settings, tiny_pool)) as client:

        def forward(path, body):
            reply = client.post(path, json=body) if body else client.get(path)
            kept = {"X-System-Fingerprint": reply.headers.get("X-System-Fingerprint", "")}
            return Reply(reply.json(), reply.status_code, kept)

        server.answer = forward
        yield cli


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (("generate", "--seed", 1, "-n", 2, "--max-tokens", 5), 3),  # the last row is too long
        (("generate", "--seed", 1, "--max-tokens", 3, "--logprobs-mode", "processed_logprobs"), 3),
        (("score",), 0),
        (("score", "--ids", "--column", "id", "--temperature", 2, "--layer", 1), 0),
        (("score", "--group-by", "id", "--bow-correction"), 0),
        (("embed", "--truncate", "--pooling", "mean"), 0),
    ],
)
def test_a_file_gets_the_rows_that_a_server_gives(local, served, save, arguments, status):
    file = save("rows.csv", ROWS)
    ours, theirs = (run(*arguments, "--file", file) for run in (local, served))
    assert (ours.exit_code, ours.stdout, ours.stderr) == (status, theirs.stdout, theirs.stderr)
    assert len(ours.stdout.splitlines()) >= 5


@pytest.mark.parametrize("arguments", [("score",), ("embed", "--pooling", "mean"), ("embed", "--layer", 1)])
def test_a_server_describes_its_model_with_the_fingerprint_of_its_replies(served, save, tmp_path, arguments):
    command = *arguments, "-f", save("a.txt", "The cat"), "-o", tmp_path / "out.csv", "--resume"
    assert served(*command).exit_code == 0
    assert "already finished" in served(*command).stderr


def test_a_server_takes_a_column_of_both_texts_and_ids_and_gives_every_layer(served, tiny, save):
    file = save("rows.jsonl", '{"text": "The cat"}\n{"text": [464, 3807]}\n')
    ours, theirs = (run("embed", "--layer", "all", "--pooling", "none", "-f", file) for run in (tiny, served))
    assert (theirs.exit_code, theirs.stdout) == (0, ours.stdout)


def test_one_prompt_is_streamed(local, served):
    options = "Once", "--seed", 4, "--max-tokens", 9
    (row,) = json_rows(served("generate", *options, "--format", "jsonl").stdout)
    assert local("generate", *options).stdout == row["completion"] + "\n"


@pytest.mark.parametrize("options", [(), ("--layer", 1, "--pooling", "none"), ("--pooling", "last")])
def test_a_gpt2_gives_the_hidden_states_that_a_server_gives(served, tiny_folder, save, tmp_path, options):
    options += "--file", save("rows.csv", ROWS), "--truncate", "--truncation-direction", "Left"
    flags = "--model", tiny_folder, "--precision", "float32", "--device", "cpu"
    invoke("", "embed", "--local", *flags, *options, "-o", tmp_path / "out.parquet")
    theirs = json_rows(served("embed", "--model", "gpt2", *options, "--format", "jsonl").stdout)
    assert pq.read_table(tmp_path / "out.parquet").to_pylist() == theirs
    assert np.shape(theirs[3]["embedding"]) == ((256, 12) if "none" in options else (12,))


def test_a_gpt2s_flags_are_refused_for_an_embedding_model(local):
    assert "--layer is for a GPT-2" in local("embed", "a", "--layer", 0).stderr
    assert "--precision is for a GPT-2" in local("embed", "a", "--precision", "int8").stderr
    assert "nor --layer chooses one" in invoke("", "embed", "a", "--local", "--precision", "int8").stderr


def test_a_target_whose_first_token_has_no_score_has_none(local, save):
    table = save("a.csv", "before,word\n,unlikely\nIt is,unlikely\n")
    result = local("score", "-f", table, "--context-column", "before", "--no-bos", "--format", "jsonl")
    assert [row["logprob"] is None for row in json_rows(result.stdout)] == [True, False]


def test_embedding_loads_no_gpt2(local):
    assert local("embed", "a", GPT2_SERVE_MODEL="./missing").stdout.startswith("[")


def test_a_failure_is_one_line(local, save):
    assert "/missing' does not exist" in failure(local("score", "a", "--model", "./missing"))
    assert "/missing' does not exist" in failure(local("embed", "a", "--model", "./missing"))
    assert "invalid setting precision" in failure(local("score", "a", "--precision", "int4"))
    assert "temperature should be" in failure(local("generate", "a", "--temperature", "nan"))
    assert "top_p should be" in failure(local("generate", "--top-p", 2, "--file", save("rows.csv", ROWS)))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("score", "a", "--local", "--url", "http://127.0.0.1:1"), "--url is for a server"),
        (("embed", "a", "--local", "--api-key", "k"), "--api-key is for a server"),
        (("generate", "a", "--precision", "int8"), "--precision needs --local"),
        (("embed", "a", "--device", "cpu"), "--device needs --local"),
        (("score", "a", "--local", "--model", "one", "--model=two"), "--model is given twice"),
        (("serve", "gpt2"), "gpt2-serve start --model gpt2"),
        (("generate", "-f", "a.csv", "-o", "b.csv", "--output", "c.csv"), "--output is given twice"),
        (("score", "-f", "a.csv", "-o", "b.csv", "--resume", "--overwrite"), "Choose one"),
        (("score", "-f", "a.csv", "--overwrite"), "--overwrite needs an --output"),
        (("score", "-f", "a.csv", "--allow-gaps"), "needs --group-by"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused(cli, arguments, words):
    result = cli(*arguments)
    assert (result.exit_code, words in result.stderr) == (2, True)


@pytest.mark.parametrize("command", ["generate", "score", "embed"])
def test_without_it_the_model_is_one_of_the_servers(cli, server, served, command):
    assert "'other' is not served here" in failure(
        served(command, "a", "--model", "other", "--format", "csv")
    )
    bodies = []
    server.answer = lambda path, body: bodies.append(body) or answer(path, body)
    assert (cli(command, "a", "--model", "gpt2").exit_code, bodies[0]["model"]) == (0, "gpt2")


def test_ctrl_c_keeps_the_rows_that_were_written(tiny_folder, save, tmp_path):
    file, output = save("many.txt", "a b c\n" * 100_000), tmp_path / "out.jsonl"
    command = [
        COMMAND,
        "generate",
        "--local",
        "--model",
        tiny_folder,
        "--max-tokens",
        "4",
        "-f",
        file,
        "-o",
        output,
    ]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            wait_for(lambda: output.exists() and output.stat().st_size > 5000, 200)
            process.send_signal(signal.SIGINT)
            (line,) = process.communicate(timeout=60)[1].splitlines()
        finally:
            process.kill()
    assert (process.returncode, line.startswith("Interrupted. The first ")) == (130, True)
    assert all("completion" in row for row in json_rows(output.read_text()))
