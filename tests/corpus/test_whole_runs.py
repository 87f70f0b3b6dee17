"""With a real model, a run gives right rows of one input and one model, or stops and loses nothing."""

import itertools
import json
import os
import pickle

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpt2_serve.corpus import run
from gpt2_serve.corpus.local import LocalBackend
from gpt2_serve.corpus.notices import Failure
from gpt2_serve.data import Embed, Score
from tests.cli.running import csv_rows, failure, invoke, json_rows
from tests.models import tiny_model

LINES = "".join(f"row {number}\n" for number in range(200))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def at_request(monkeypatch):
    """Calls a function before the request of that number. Each is sent only when the last is written."""
    monkeypatch.setattr(run, "BATCHES_PER_REQUEST", 1)
    monkeypatch.setattr(run, "LEAST_CONCURRENCY", 1)
    monkeypatch.setattr(LocalBackend, "batch_rows", lambda self: 1)
    submit = run.TaskRunner._submit

    def at_request(number, action):
        numbers = itertools.count(1)

        def counted(*arguments):
            if next(numbers) == number:
                action()
            return submit(*arguments)

        monkeypatch.setattr(run.TaskRunner, "_submit", counted)

    return at_request


def stop():
    raise Failure("Stopped.")


CHANGES = {
    "the next file is replaced": lambda: os.replace("other.txt", "b.txt"),
    "this file is cut": lambda: os.truncate("a.txt", 70_000),
    "this file is written over": lambda: os.write(os.open("a.txt", os.O_WRONLY), b"X"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_an_input_that_changes_stops_the_run(tiny, save, at_request, change):
    files = {"a.txt": LINES.replace("\n", " " * 900 + "\n"), "b.txt": "one\ntwo\n", "other.txt": "six\nten\n"}
    for name, content in files.items():
        save(name, content)
    at_request(2, CHANGES[change])
    command = "score", "-f", "a.txt", "-f", "b.txt", "-o", "out.parquet", "--resume"
    assert ".txt has changed since the run began" in failure(tiny(*command))
    assert not os.path.exists("out.parquet")
    for name, content in files.items():
        save(name, content)
    assert tiny(*command).exit_code == 0
    assert pd.read_parquet("out.parquet")["text"].tolist() == (LINES + "one\ntwo").split("\n")


def test_an_input_that_is_replaced_by_its_copy_has_not_changed(tiny, save, at_request):
    save("a.txt", LINES), save("b.txt", "one")
    at_request(2, lambda: os.replace(save("copy.txt", "one"), "b.txt"))
    assert len(json_rows(tiny("score", "-f", "a.txt", "-f", "b.txt").stdout)) == 201


@pytest.mark.parametrize("name", ["out.csv", "out.json", "out.parquet"])
def test_a_finished_output_stays_until_the_next_is_whole(tiny, save, at_request, tmp_path, name):
    command, output = ("score", "-f", save("a.txt", LINES), "-o", name), tmp_path / name
    tiny(*command, "--no-bos")
    expected = output.read_bytes()
    tiny(*command)
    earlier = output.read_bytes()
    at_request(3, stop)
    assert "64 of 200 rows are kept in" in failure(tiny(*command, "--no-bos"))
    for again in (command, ("score", "One text", "-o", name)):
        assert "--resume to go on with it, or --overwrite to discard it" in failure(tiny(*again))
    assert output.read_bytes() == earlier != expected
    assert "after the first 64 rows" in tiny(*command, "--no-bos", "--resume").stderr
    assert output.read_bytes() == expected

    at_request(3, stop)
    tiny(*command, "--no-bos")
    assert tiny(*command, "--overwrite").exit_code == 0
    assert (output.read_bytes(), sorted(os.listdir())) == (earlier, ["a.txt", name])


def test_a_run_does_not_go_on_with_other_generation_defaults(tiny_folder, save, at_request, tmp_path):
    (model := tmp_path / "model").mkdir()
    for file in tiny_folder.iterdir():
        if file.name != "generation_config.json":
            (model / file.name).symlink_to(file)
    save("model/generation_config.json", '{"do_sample": true, "temperature": 0.2}')
    command = "generate", "--local", "--model", model, "-f", save("a.txt", LINES), "-o", "out.csv"
    command += "--max-tokens", 1, "--resume"
    at_request(2, stop)
    failure(invoke("", *command, GPT2_SERVE_GENERATION_CONFIG="model"))
    assert "the model differs" in failure(invoke("", *command))


@pytest.mark.parametrize("command", ["score", "embed", "generate"])
def test_a_model_of_a_few_characters_can_resume(save, at_request, tmp_path, command):
    letters = "\n 0123456789orw"
    tiny_model(vocab_size=len(letters), bos_token_id=0, eos_token_id=0).save_pretrained("model")
    save("model/meta.pkl", pickle.dumps({"stoi": {letter: i for i, letter in enumerate(letters)}}))
    options = "--local", "--model", "./model", "-f", save("a.txt", LINES), "-o", "out.jsonl", "--resume"
    options += ("--max-tokens", 1) * (command == "generate")
    at_request(2, stop)
    assert "Stopped." in failure(invoke("", command, *options))
    assert invoke("", command, *options).exit_code == 0
    assert [row["error"] for row in json_rows((tmp_path / "out.jsonl").read_text())] == [None] * 200
    if command == "embed":
        assert Embed("./model", device="cpu")(pa.table({"text": ["row"]}))["error"].to_pylist() == [None]


TABLES = {
    "in the file's order": ("1,1,The 1,2, 1,3,man 2,1,We 2,2,go", ()),
    "by position": ("1,3,man 1,2, 1,1,The 2,1,We 2,2,go", ("--order-by", "zone")),
    "scattered": ("1,3,man 2,1,We 1,2, 2,2,go 1,1,The", ("--order-by", "zone")),
}


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("more", [(), ("--allow-gaps",)])
def test_no_word_is_scored_after_one_that_failed(tiny, tiny_score, save, name, more):
    table, options = TABLES[name]
    path = save("a.csv", f"item,zone,word {table}".replace(" ", "\n"))
    result = tiny("score", "-f", path, "--group-by", "item", *options, *more)
    rows = {row["word"]: row for row in csv_rows(result.stdout)}
    line = 4 if name == "scattered" else 3
    assert (rows["man"]["logprob"], rows["man"]["error"], result.exit_code) == (
        "",
        f"The text lacks the word on line {line}, which failed.",
        3,
    )
    for word, text in {"The": ("", "The"), "We": ("", "We"), "go": ("We", " go")}.items():
        assert float(rows[word]["logprob"]) == pytest.approx(tiny_score(*text), abs=1e-4)


@pytest.mark.parametrize("ending", ["csv", "tsv.gz"])
def test_a_guarded_cell_is_read_back_as_it_was(tiny, save, ending):
    texts = ["=1+1", "- a list", "@you", "'=quoted", "''+twice", "'tis", "-3", "'-"]
    save("a.jsonl", "\n".join(json.dumps({"text": text, "+animate": "+animate"}) for text in texts))
    result = tiny("score", "-f", "a.jsonl", "-o", f"out.{ending}")
    assert result.stderr.count("apostrophe keeps 14 cells from running") == 1
    rows = json_rows(tiny("score", "-f", f"out.{ending}", "--format", "jsonl").stdout)
    assert [(row["text"], row["+animate"]) for row in rows] == [(text, "+animate") for text in texts]
    assert [float(row["logprob"]) for row in rows] == [row["logprob_2"] for row in rows]
    theirs = tiny("score", "-f", save("b.csv", "id,text\n1,'- said he'"), "--format", "jsonl")
    assert json_rows(theirs.stdout)[0]["text"] == "'- said he'"


def test_json_is_an_array_that_can_be_read_again(tiny, save, tmp_path):
    tiny("score", "-f", save("a.txt", LINES), "-o", "out.json")
    rows = json.loads((tmp_path / "out.json").read_text())
    assert rows == json_rows(tiny("score", "-f", "a.txt").stdout)
    assert len(json.loads(tiny("score", "-f", "out.json", "--format", "json").stdout)) == 200


@pytest.mark.parametrize("cell", [" ", "", None, 12, 1.5, True, b"bytes", b"\xff", ["a"]])
def test_the_command_line_and_ray_data_judge_a_cell_alike(tiny, score_stage, cell):
    pq.write_table(table := pa.table({"text": [cell]}), "a.parquet")
    ((ours,), (theirs,)) = json_rows(tiny("score", "-f", "a.parquet").stdout), score_stage(table).to_pylist()
    assert ours["logprob"] == theirs["logprob"]
    assert (ours["error"] or "").replace("'text'", "The text") == (theirs["error"] or "")
    assert (ours["error"] is None) == (cell in (" ", b"bytes"))


@pytest.fixture(scope="module")
def score_stage(tiny_folder):
    return Score(tiny_folder, precision="float32", device="cpu")


@pytest.mark.parametrize("source", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.parquet"])
def test_a_long_text_is_not_repeated_for_each_word(tiny, tmp_path, source, name):
    long = " ".join(["international"] * 1500)
    table = pd.DataFrame({"id": [1, 2], "text": [long, "a b"]})
    table.to_parquet("a.parquet"), table.to_json("a.jsonl", orient="records", lines=True)
    result = tiny("score", "--words", "-f", source, "-o", name)
    assert "is written only once" in result.stderr
    read = {"out.csv": pd.read_csv, "out.parquet": pd.read_parquet}.get(name)
    rows = read(name) if read else pd.read_json(name, lines=True)
    assert rows["text"].fillna("").tolist() == [long, *[""] * 1499, "a b", "a b"]
    assert rows["id"].tolist() == [1] * 1500 + [2] * 2
    assert (tmp_path / name).stat().st_size < 20 * len(long)
