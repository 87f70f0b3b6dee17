"""The runs that an earlier release left go on, or give up their rows. released/write.py made the files."""

import json
import os
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest

from gpt2_serve.corpus.journal import receipt_path
from tests.cli.released.write import TEXTS, running_in
from tests.cli.running import failure

VERSION_1 = Path(__file__).parent / "released/1"  # written by release 0.2.0
FINISHED_ROWS = {
    "half.csv": range(32),
    "half.parquet": range(32),
    "shards": range(64, 70),
    "finished.csv": range(70),
}


@pytest.fixture
def released(tmp_path):
    with running_in(shutil.copytree(VERSION_1, tmp_path / "runs")) as (run, model, _):
        receipt = receipt_path(Path("finished.csv"))
        receipt.parent.mkdir(parents=True)
        shutil.copy("finished.csv.receipt", receipt)
        _, changed_at = json.loads(receipt.read_text())["file"]
        os.utime("finished.csv", ns=(changed_at, changed_at))  # which git does not keep
        yield run, model


def rows_of(path):
    table = pd.read_csv(path, dtype=str) if path.endswith(".csv") else pd.read_parquet(path)
    return table[["id", "text", "completion"]].fillna("").to_numpy().tolist()


def expected(numbers):
    return [[str(number), TEXTS[number], TEXTS[number][::-1]] for number in numbers]


@pytest.mark.parametrize("output", FINISHED_ROWS)
def test_with_the_same_model_a_run_goes_on_and_redoes_no_row(released, output):
    run, model = released
    assert "1 of 70 rows failed" in run(output, "--resume").stderr
    assert rows_of(output) == expected(range(70))
    left = [text for number, text in enumerate(TEXTS) if text and number not in FINISHED_ROWS[output]]
    assert model.texts == left


@pytest.mark.parametrize("output", FINISHED_ROWS)
def test_with_another_model_the_refusal_names_a_file_of_the_finished_rows(released, output):
    run, model = released
    model.fingerprint = "fp_2"
    path = re.search(r"finished rows are in (.+), until", failure(run(output, "--resume")))[1]
    assert rows_of(path) == expected(FINISHED_ROWS[output])

    model.fingerprint = "fp_1"  # the refusal has spoilt nothing
    run(output, "--resume")
    assert rows_of(output) == expected(range(70))
    assert not os.path.exists(f"{output}.partial")


def test_a_row_that_a_kill_tore_is_not_among_them_and_the_output_is_left_alone(released):
    run, model = released
    model.fingerprint, output = "fp_2", Path("half.csv")
    output.write_bytes(torn := output.read_bytes() + b'32,text 32,"torn')
    path = re.search(r"finished rows are in (.+), until", failure(run("half.csv", "--resume")))[1]
    assert (rows_of(path), output.read_bytes()) == (expected(range(32)), torn)
