"""A queue that an earlier release wrote opens whole. released/write.py made the files."""

import json
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpt2_serve.jobs.store import database as database_module
from tests.jobs.scripted import finish_batch

VERSION_1 = Path(__file__).parent / "released/1"  # written by 26dcd26
WRITTEN = json.loads(VERSION_1.with_suffix(".json").read_text())


@pytest.fixture
def url(tmp_path, monkeypatch):
    """A copy of the database, with its clock set back to when it was written, so that nothing has expired."""
    behind = time.time() - WRITTEN["time"]
    clock = SimpleNamespace(time=lambda: time.time() - behind, monotonic=time.monotonic)
    monkeypatch.setattr(database_module, "time", clock)
    return f"sqlite:///{shutil.copy(VERSION_1.with_suffix('.db'), tmp_path)}"


def test_results_files_and_idempotency_keys_are_kept(serve):
    server = serve()
    assert {path: server.http.get(path).text for path in WRITTEN["replies"]} == WRITTEN["replies"]
    assert server.add("é🙂 done", {"Idempotency-Key": "once"}) == next(iter(WRITTEN["replies"]))


def test_unfinished_work_is_finished_with_its_options_and_seeds(serve):
    server = serve()
    server.generator.go.set()
    assert server.result(WRITTEN["waiting_prompt"])["completion"] == "SLOW PROMPT"
    _, output, errors = finish_batch(server.client, server.client.batches.retrieve(WRITTEN["begun_batch"]))
    assert [line["response"]["body"]["choices"][0]["text"] for line in output] == ["TWO", "SLOW LINE"]
    assert errors == []

    ran = {"".join(map(chr, each.prompts[0].ids)): each for each in server.generator.seen}
    assert {text: each.prompts[0].seed for text, each in ran.items()} == WRITTEN["seeds"]
    options = ran["slow prompt"].params
    assert (options.max_tokens, options.temperature) == (7, 0.5)
