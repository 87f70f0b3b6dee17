"""`--ray` on the cluster of two nodes."""

import contextlib

import pandas as pd
import psutil

from gpt2_serve.cli import on_ray
from gpt2_serve.cli.writing.folder import OutputFolder
from tests.cli.running import invoke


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
            killed.append(next(each for each in ours if "ShardWorker" in " ".join(each.cmdline())))
            killed[0].kill()
        starts.append(shard.start)
        add(folder, shard)

    monkeypatch.setattr(OutputFolder, "add", add_and_kill)
    monkeypatch.setattr(on_ray, "connected", contextlib.nullcontext)  # this process has joined already
    result = invoke("", *command, "-o", tmp_path / "out", "--ray", two_nodes.address)
    local = invoke("", *command, "-o", tmp_path / "out.parquet", "--local", GPT2_SERVE_THREADS="1")

    assert (result.exit_code, result.stderr) == (3, local.stderr)
    assert "1 of 700 rows failed" in result.stderr
    assert pd.read_parquet(tmp_path / "out").equals(pd.read_parquet(tmp_path / "out.parquet"))
    assert sorted(starts) == list(range(0, 700, 64))
