"""`--ray` on the cluster of two nodes."""

import contextlib
import math

import pandas as pd
import psutil
import ray
from ray.util import placement_group, remove_placement_group

from gpt2_serve.cluster import shards
from gpt2_serve.corpus.writing.folder import OutputFolder
from gpt2_serve.data import shards as on_ray
from tests.cli.running import invoke
from tests.loopback import wait_for


def test_a_killed_worker_changes_no_row(two_nodes, tiny_folder, tmp_path, monkeypatch):
    prompts = [f"Row {number}" if number != 70 else " a" * 300 for number in range(700)]
    pd.DataFrame({"id": range(700), "prompt": prompts}).to_parquet(tmp_path / "in.parquet")
    command = (
        "generate",
        "-f",
        tmp_path / "in.parquet",
        "--model",
        tiny_folder,
        "--seed",
        5,
        "--max-tokens",
        2,
    )
    add, killed, starts = OutputFolder.add, [], []

    def add_and_kill(folder, shard):
        if not killed:
            ours = psutil.Process().children(recursive=True)
            # Unlike `cmdline`, `as_dict` does not raise for a child that has ended and not been waited for.
            killed.append(next(each for each in ours if "ShardActor" in str(each.as_dict(["cmdline"]))))
            killed[0].kill()
        starts.append(shard.start)
        add(folder, shard)

    monkeypatch.setattr(OutputFolder, "add", add_and_kill)
    monkeypatch.setattr(shards, "NOTE_AFTER_S", math.inf)  # a busy machine may be that slow
    monkeypatch.setattr(on_ray, "connected", contextlib.nullcontext)  # this process has joined already
    result = invoke("", *command, "-o", tmp_path / "out", "--ray", two_nodes.address)
    local = invoke("", *command, "-o", tmp_path / "out.parquet", "--local", GPT2_SERVE_THREADS="1")

    assert (result.exit_code, result.stderr) == (3, local.stderr)
    assert "1 of 700 rows failed" in result.stderr
    assert pd.read_parquet(tmp_path / "out").equals(pd.read_parquet(tmp_path / "out.parquet"))
    assert sorted(starts) == list(range(0, 700, 64))


def test_with_no_room_for_an_actor_it_says_so_and_gives_up(two_nodes, tiny_folder, tmp_path, monkeypatch):
    (tmp_path / "in.txt").write_text("A text\n")
    monkeypatch.setattr(on_ray, "connected", contextlib.nullcontext)
    other_job = placement_group([{"CPU": 1}] * 2)
    try:
        assert other_job.wait(120)
        wait_for(lambda: not ray.available_resources().get("CPU"))
        command = "score", "-f", tmp_path / "in.txt", "-o", tmp_path / "out", "--model", tiny_folder
        result = invoke("", *command, "--ray", two_nodes.address, GPT2_SERVE_ACTOR_WAIT_S="1")
    finally:
        remove_placement_group(other_job)
    note, error = result.stderr.splitlines()
    assert note.startswith("note: Waiting up to 1 s for Ray to start an actor. Each needs 1 CPU")
    assert (result.exit_code, error.partition(". ")[0]) == (1, "error: Ray has run no actor for 1 s")
    assert "0 of 2 CPU free" in error
