"""`--resume`, after a run that was stopped or killed."""

import gc
import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading

import pandas as pd
import pytest

from gpt2_serve.corpus import run as running
from gpt2_serve.corpus.writing import writer as layout
from tests.cli.running import COMMAND, failure, refusal
from tests.cli.stand_in import Reply, answer
from tests.loopback import wait_for

TEXTS = [f"row {number}" if number != 3 else "" for number in range(160)]


class Model:
    """Answers as the stand-in does, with a fingerprint, until it has given its number of replies."""

    def __init__(self):
        self.fingerprint, self.replies, self.texts = "fp_1", None, []

    def __call__(self, path, body):
        if path.startswith("/v1/models"):
            return Reply(answer(path, body).body | {"system_fingerprint": self.fingerprint})
        if self.replies is not None:
            self.replies -= 1
            if self.replies < 0:
                return refusal("No.", 401)
        self.texts += body.get("prompt") or body.get("words") or body.get("input") or body["inputs"]
        if path == "/embed":
            return Reply(answer(path, body).body, headers={"X-System-Fingerprint": self.fingerprint})
        return Reply(answer(path, body).body | {"system_fingerprint": self.fingerprint})


@pytest.fixture
def model(server):
    server.answer = Model()
    return server.answer


@pytest.fixture
def run(cli, model, save, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(running, "BATCHES_PER_REQUEST", 1)
    save("in.csv", "id,text\n" + "".join(f"{number},{text}\n" for number, text in enumerate(TEXTS)))

    def run(name, *options, replies=None, command="generate"):
        model.replies, model.texts = replies, []
        return cli(command, "-f", tmp_path / "in.csv", "-o", tmp_path / name, "--concurrency", 1, *options)

    return run


def content(path):
    return pd.read_excel(path, engine="openpyxl").to_csv() if path.suffix == ".xlsx" else path.read_bytes()


@pytest.mark.parametrize("ending", ["csv", "json", "jsonl.gz", "tsv.zst", "parquet", "xlsx"])
def test_it_gives_the_rows_of_an_undisturbed_run_and_redoes_none(run, model, tmp_path, ending):
    whole, name = run(f"whole.{ending}", "-n", 2), f"out.{ending}"
    assert "--resume goes on from there" in failure(run(name, "-n", 2, "--resume", replies=3))
    assert "56 of 160 rows" in failure(run(name, "-n", 2, "--resume", replies=4))
    result = run(name, "-n", 2, "--resume")
    assert model.texts == TEXTS[56:]
    assert content(tmp_path / name) == content(tmp_path / f"whole.{ending}")
    assert (result.exit_code, result.stderr.splitlines()[-1]) == (3, whole.stderr.strip())
    assert not (tmp_path / f"{name}.partial").exists()

    again = run(name, "-n", 2, "--resume")
    assert (again.exit_code, model.texts) == (3, [])
    assert "already finished" in again.stderr
    assert content(tmp_path / name) == content(tmp_path / f"whole.{ending}")


@pytest.mark.parametrize(
    ("name", "rows"), [("out.csv", "out.csv"), ("out.csv.gz", "out.csv.gz.partial/rows")]
)
def test_a_write_may_be_cut_anywhere(run, tmp_path, name, rows):
    run(name)
    whole = (tmp_path / name).read_bytes()
    journal, rows = tmp_path / f"{name}.partial/journal", tmp_path / rows
    for file, share in itertools.product((journal, rows), (0, 0.3, 0.8, 0.99, 1.1)):
        (tmp_path / name).unlink()
        run(name, replies=4)
        os.truncate(file, int(file.stat().st_size * share))
        run(name, "--resume")
        assert (tmp_path / name).read_bytes() == whole, (file, share)


KILLED_AT_A_STEP = """
import httpcore, os, signal, sys
from gpt2_serve.cli import client, dispatch, display
from gpt2_serve.cli.main import app

def count(event, arguments):
    global left
    if event in ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir") and "out.csv" in str(arguments[0]):
        if (left := left - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)

for step in range(99):
    if not os.fork():
        left = step
        sys.addaudithook(count)
        app([*sys.argv[1:], "-o", sys.argv[-1].replace("in.csv", f"{step}-out.csv.gz")])
    if not os.WIFSIGNALED(os.wait()[1]):
        print(step)
        break
"""


def test_a_run_may_be_killed_between_any_two_steps(run, server, tmp_path):
    command = [
        sys.executable,
        "-c",
        KILLED_AT_A_STEP,
        "generate",
        "--url",
        server.url,
        "-f",
        tmp_path / "in.csv",
    ]
    steps = int(subprocess.check_output(command, stderr=subprocess.DEVNULL))
    assert steps > 8
    for step in range(steps):
        assert run(f"{step}-out.csv.gz", "--resume").exit_code == 3
        assert content(tmp_path / f"{step}-out.csv.gz") == content(tmp_path / f"{steps}-out.csv.gz")
    assert not list(tmp_path.glob("*.partial"))


def test_a_run_holds_its_output_until_it_is_killed(run, model, server, tmp_path):
    released, output = threading.Event(), tmp_path / "out.csv"
    server.answer = lambda path, body: model(path, body) if "row 0" in body["prompt"] else released.wait(600)
    with subprocess.Popen(
        [COMMAND, "generate", "--url", server.url, "-f", tmp_path / "in.csv", "-o", output]
    ) as first:
        try:
            wait_for(lambda: output.exists() and output.stat().st_size)
            for options in ((), ("--resume",)):
                assert "Another run is writing" in failure(run("out.csv", *options))
        finally:
            first.send_signal(signal.SIGKILL)
            released.set()
    server.answer = model
    run("out.csv", "--resume")
    run("whole.csv")
    assert content(output) == content(tmp_path / "whole.csv")


@pytest.mark.parametrize("replies", [3, None])
def test_it_refuses_another_input_option_or_model(run, model, tmp_path, replies):
    run("out.csv", "--seed", 1, replies=replies)
    before = content(tmp_path / "out.csv")
    assert "seed was 1, and is now 2" in failure(run("out.csv", "--resume", "--seed", 2))
    assert "seed was 1, and is now not given" in failure(run("out.csv", "--resume"))
    assert "column was not given" in failure(run("out.csv", "--resume", "--seed", 1, "--column", "id"))
    assert "the options differ: route" in failure(run("out.csv", "--resume", command="embed"))
    model.fingerprint = "fp_2"
    assert "was fp_1, and is now fp_2" in failure(run("out.csv", "--resume", "--seed", 1))
    (tmp_path / "in.csv").write_text((tmp_path / "in.csv").read_text().replace("row 99", "row 00"))
    assert "in.csv has changed" in failure(run("out.csv", "--resume", "--seed", 1))
    assert content(tmp_path / "out.csv") == before


def test_it_refuses_another_embedding_model(run, model):
    run("out.csv", replies=3, command="embed")
    model.fingerprint = "another"
    assert "the model differs" in failure(run("out.csv", "--resume", command="embed"))


def test_it_leaves_alone_a_file_that_it_does_not_know(run, cli, save, tmp_path):
    save("mine.csv", "precious")
    assert "there is no record of a run" in failure(run("mine.csv", "--resume"))
    run("out.csv")
    shutil.copy(tmp_path / "mine.csv", tmp_path / "out.csv")
    assert "has changed since" in failure(run("out.csv", "--resume"))
    assert content(tmp_path / "mine.csv") == content(tmp_path / "out.csv") == b"precious"
    assert "--resume needs an --output" in cli("score", "-f", tmp_path / "in.csv", "--resume").stderr


def test_a_half_finished_output_is_discarded_only_when_asked(run, model):
    run("out.csv", replies=3)
    assert ("is half finished" in failure(run("out.csv")), model.texts) == (True, [])
    run("out.csv", "--overwrite")
    assert len(model.texts) == 159
    assert "half finished" not in run("out.csv").stderr


def test_a_workbooks_temporary_files_go_with_its_run(run, tmp_path, monkeypatch):
    def cut_short(self):
        assert list((tmp_path / "out.xlsx.partial/scratch").glob("*/*"))
        (tmp_path / "out.xlsx.partial/scratch/left by a kill").touch()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("xlsxwriter.Workbook.close", cut_short)
        assert run("out.xlsx").exit_code == 130
    assert run("out.xlsx", "--resume").exit_code == 3
    assert not (tmp_path / "out.xlsx.partial").exists()


@pytest.mark.parametrize("scattered", [False, True])
def test_no_finished_text_of_words_is_scored_again(run, model, save, tmp_path, scattered, request):
    gc.disable()  # so that a cursor which the first run left open would still hold its lock
    request.addfinalizer(gc.enable)
    rows = [(item, zone, f"w{item}.{zone}") for item in range(200) for zone in (2, 1)]
    rows.sort(key=lambda row: row[scattered])
    save("in.csv", "item,zone,word\n" + "".join("{},{},{}\n".format(*row) for row in rows))
    options = "--group-by", "item", "--order-by", "zone"
    run("whole.csv", *options, command="score")
    failure(run("out.csv", *options, command="score", replies=2))
    run("out.csv", *options, "--resume", command="score")
    assert len(model.texts) == 200 - 64
    assert content(tmp_path / "out.csv") == content(tmp_path / "whole.csv")


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_a_text_whose_rows_take_several_writes_is_resumed_whole(run, save, tmp_path, monkeypatch, name):
    monkeypatch.setattr(layout, "CHUNK_CHARACTERS", 100)
    save("in.csv", "text\n" + "one two three\n" * 70)
    failure(run(name, "--words", command="score", replies=1))
    run(name, "--words", "--resume", command="score")
    read = pd.read_csv if name == "out.csv" else pd.read_parquet
    assert read(tmp_path / name)["word"].tolist() == ["one", "two", "three"] * 70
