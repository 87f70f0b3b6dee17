"""Token ids in and out, and the options that give a model's raw outputs, against `LLM`."""

import json

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpt2_serve import LLM
from gpt2_serve.corpus.rows import written_ids
from tests.cli.running import csv_rows, failure, json_rows

IDS = [464, 3807]


@pytest.fixture(scope="module")
def llm(tiny_folder):
    with LLM(tiny_folder, precision="float32", device="cpu") as llm:
        yield llm


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize("cell", ["464 3807", "464,3807", "[464, 3807]", "[ 464\n 3807]", " 464\xa03807 "])
def test_ids_are_read_as_people_and_programs_write_them(cell):
    assert written_ids(cell) == IDS


@pytest.mark.parametrize("cell", ["[464, 38", "1,007", "1,464 3807", "[1 ... 5]", "1.5", "-1", "1,,2", True])
def test_a_cell_that_may_have_been_damaged_is_not_read_as_ids(cell):
    assert written_ids(cell) is cell


def test_a_list_is_ids_and_digits_are_a_text_and_a_bad_row_fails_alone(tiny, llm, save):
    good, bad = [IDS, "464 3807", [13]], [[], [1.5], [True], [[1]], [-1], [10**30], 7]
    result = tiny("score", "-f", save("a.jsonl", jsonl(*({"text": cell} for cell in good + bad))))
    rows = json_rows(result.stdout)
    assert [row["logprob"] for row in rows[:3]] == [score.logprob for score in llm.score(good)]
    assert [bool(row["error"]) for row in rows] == [False] * len(good) + [True] * len(bad)
    assert result.exit_code == 3


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'id,text\n1,"[464, 3807]"\n2,13\n3,The cat\n'),
        ("a.txt", "464,3807\n13\nThe,cat\n"),
        ("a.jsonl", '[464, 3807]\n[13]\n["The"]\n'),
    ],
)
def test_the_flag_reads_cells_and_lines_as_ids(tiny, llm, save, name, content):
    *rows, bad = json_rows(tiny("score", "--ids", "-f", save(name, content), "--format", "jsonl").stdout)
    assert [row["logprob"] for row in rows] == [score.logprob for score in llm.score([IDS, [13]])]
    assert "should be token ids" in bad["error"]


def test_what_may_be_one_id_with_a_thousands_separator_gets_a_note(tiny, save):
    result = tiny("score", "--ids", "-f", save("a.txt", "464,3807\n3,807\n"))
    assert "Line 2 has '3,807', which is read as two ids" in result.stderr


def test_an_argument_is_ids_only_with_the_flag(tiny, llm):
    for flags, given in ((["--ids"], IDS), ([], "464 3807")):
        assert json.loads(tiny("embed", "464 3807", *flags).stdout) == llm.embed(given, layer=-1)[0].tolist()
    (choice,) = llm.generate(IDS, seed=1, max_tokens=3)
    assert tiny("generate", "464,3807", "--ids", "--seed", 1, "--max-tokens", 3).stdout == choice.text + "\n"
    assert "should be token ids" in failure(tiny("score", "The cat", "--ids"))


def test_a_tokenizers_padding_is_left_out(tiny, llm, tmp_path):
    masks = [[0, 1, 1], [1, 1, 0], [1, 1]]
    table = pa.table({"input_ids": [[0, *IDS], [*IDS, 0], [*IDS, 0]], "attention_mask": masks})
    pq.write_table(table, path := tmp_path / "a.parquet")
    *rows, bad = json_rows(tiny("score", "-f", path, "--column", "input_ids").stdout)
    assert [row["logprob"] for row in rows] == [llm.score(IDS)[0].logprob] * 2
    assert "attention mask" in bad["error"]


def test_scoring_a_rollouts_ids_gives_its_log_probabilities(tiny, save, tmp_path):
    path, policy = tmp_path / "rollouts.parquet", ("--temperature", 0.5)
    options = "-n", 2, "--max-tokens", 4, "--logprobs-mode", "processed_logprobs", "-o", path
    tiny("generate", "-f", save("a.txt", "The cat\n"), *policy, *options)
    columns = "--column", "token_ids", "--context-column", "prompt_token_ids"
    rows = json_rows(tiny("score", "-f", path, *columns, *policy, "--no-bos", "--tokens").stdout)
    sampled = np.concatenate(pq.read_table(path)["token_logprobs"].to_pylist())
    assert [row["logprob"] for row in rows] == pytest.approx(sampled, abs=1e-5)


def test_one_prompts_log_probabilities_come_as_a_row(tiny, llm):
    (row,) = json_rows(tiny("generate", "a", "--logprobs", "--seed", 1, "--max-tokens", 3).stdout)
    (choice,) = llm.generate("a", logprobs=0, return_token_ids=True, seed=1, max_tokens=3)
    assert (row["token_ids"], row["token_logprobs"]) == (choice.token_ids, choice.logprobs.token_logprobs)


def test_a_text_is_not_joined_to_a_context_of_ids(tiny, llm, save):
    pairs = [(IDS, "sat"), (None, [13]), ("The cat ", [13])]
    file = save("a.jsonl", jsonl(*({"before": before, "text": text} for before, text in pairs)))
    bad, *rows = json_rows(tiny("score", "-f", file, "--context-column", "before").stdout)
    expected = llm.score([[13], [13]], context=["", "The cat "])
    assert [row["logprob"] for row in rows] == [score.logprob for score in expected]
    assert "the target should be too" in bad["error"]


def test_scores_take_a_temperature_and_a_layer(tiny, llm):
    (row,) = json_rows(tiny("score", "The cat", "--temperature", 2, "--layer", 1, "--format", "jsonl").stdout)
    assert row["logprob"] == llm.score("The cat", temperature=2, layer=1)[0].logprob


@pytest.mark.parametrize(
    ("flags", "layer"),
    [(["all"], "all"), (["0,-1"], [0, -1]), (["1", "--layer", "0"], [1, 0]), (["[1]"], [1]), (["-1"], -1)],
)
def test_several_layers_add_an_axis(tiny, llm, flags, layer):
    assert (
        json.loads(tiny("embed", "a b", "--layer", *flags).stdout)
        == llm.embed("a b", layer=layer)[0].tolist()
    )


READERS = {
    "parquet": lambda path: pq.read_table(path)["embedding"][0].as_py(),
    "csv": lambda path: json.loads(csv_rows(path.read_text())[0]["embedding"]),
    "xlsx": lambda path: json.loads(openpyxl.load_workbook(path).active["B2"].value),
}


@pytest.mark.parametrize("ending", READERS)
def test_every_layer_of_every_token_is_written(tiny, llm, tmp_path, ending):
    path = tmp_path / f"out.{ending}"
    tiny("embed", "464 3807", "--ids", "--layer", "all", "--pooling", "none", "-o", path)
    assert READERS[ending](path) == llm.embed(IDS, layer="all", pooling="none")[0].tolist()


@pytest.mark.parametrize(
    ("first", "second", "named"),
    [
        (("score",), ("--ids",), "ids"),
        (("score",), ("--temperature", 2), "temperature"),
        (("score",), ("--layer", 0), "layer"),
        (("embed", "--layer", 0), ("--layer", 1), "layer"),
        (("generate", "--max-tokens", 1), ("--logprobs",), "logprobs"),
        (("generate", "--max-tokens", 1, "--logprobs"), ("--logprobs-mode", "processed_logprobs"), "mode"),
    ],
)
def test_resuming_tells_the_options_apart(tiny, save, tmp_path, first, second, named):
    command = *first, "-f", save("a.txt", "13\n"), "-o", tmp_path / "out.jsonl", "--resume"
    assert tiny(*command).exit_code == 0
    assert f"{named} was" in failure(tiny(*command, *second))


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (("embed", "a", "--layer", "all", "--layer", 1), "--layer should be"),
        (("generate", "--chat", "--logprobs"), "--chat does not go with --logprobs"),
        (("generate", "-i", "--ids"), "--interactive does not go with --ids"),
        (("score", "-f", "a", "--ids", "--group-by", "b"), "does not go with --ids"),
        (
            ("score", "-f", "a", "--ids", "--context-column", "b", "--separator", ""),
            "--separator is for texts",
        ),
    ],
)
def test_flags_that_could_not_be_honoured_are_refused(tiny, arguments, says):
    result = tiny(*arguments)
    assert (result.exit_code, says in result.stderr) == (2, True)


def test_a_list_of_ids_that_is_read_as_text_gets_a_note(tiny, save):
    result = tiny("score", "-f", save("a.csv", 'id,text\n1,"[464, 3807]"\n'))
    assert "is read as a text. For token ids, give --ids" in result.stderr
