"""What `--ray` writes and resumes. Here its shards run in this process; tests/data has a real cluster."""

import contextlib
import itertools
import os
from pathlib import Path

import pandas as pd
import pytest
from ray import cloudpickle

from gpt2_serve.data import shards as on_ray
from gpt2_serve.errors import Unavailable
from tests.cli.running import failure, invoke


class Cluster:
    """Pickles as Ray does, and finishes the last shard first."""

    def __init__(self):
        self.address, self.most, self.starts = "none yet", None, []

    def connected(self, address):
        self.address = address
        return contextlib.nullcontext()

    def map_shards(self, readers, make_worker, device, threads, *_):
        def moved(value):
            return cloudpickle.loads(cloudpickle.dumps(value))

        worker, self.starts = moved(make_worker)({"threads": 1, "device": "cpu"}), []
        shards = [moved(shard) for reader in moved(readers) for shard in reader()]
        try:
            for shard in itertools.islice(reversed(shards), self.most):
                self.starts += [shard.start] * bool(shard.passages)
                yield moved(worker(shard))
        finally:
            worker.backend.__exit__(None)
        if self.most:
            raise Unavailable("The cluster is gone.")


@pytest.fixture
def cluster(monkeypatch):
    cluster = Cluster()
    monkeypatch.setattr(on_ray, "connected", cluster.connected)
    monkeypatch.setattr("gpt2_serve.cluster.shards.map_shards", cluster.map_shards)
    return cluster


@pytest.fixture
def score(cluster, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    for name, (start, end) in {"a": (0, 200), "b": (200, 202), "c": (202, 210)}.items():
        rows = "".join(f"{number},{'a' * (number != 205)}\n" for number in range(start, end))
        (tmp_path / f"in/{name}.csv").write_text("id,text\n" + rows)

    def score(*options, most=None):
        cluster.most = most
        return invoke("", "score", "-f", "in", "--model", tiny_folder, *options)

    return score


def test_a_finished_shard_is_not_done_again(score, cluster, tmp_path):
    assert "82 of 210 rows were written. --resume" in failure(score("--ray", "-o", "out", most=2))
    assert (cluster.address, cluster.starts) == (None, [200, 128])
    assert "the model differs" in failure(score("--ray", "-o", "out", "--resume", "--precision", "int8"))
    assert "the options differ" in failure(score("--ray", "-o", "out", "--resume", "--no-bos"))
    assert not (tmp_path / "out/_SUCCESS").exists()
    for starts in ([0], []):
        result = score("-o", "out", "--resume", "--ray", "auto")
        assert (result.exit_code, cluster.address, cluster.starts) == (3, "auto", starts)
        assert "1 of 210 rows failed" in result.stderr
    assert pd.read_parquet("out")["id"].tolist() == list(map(str, range(210)))
    assert (tmp_path / "out/_SUCCESS").exists()


def test_a_half_finished_output_is_not_taken_for_input(score, tmp_path):
    score("--ray", "-o", "in/out", most=2)
    assert "in/out is the half-finished output" in failure(score("--local"))
    assert score("--ray", "-o", "in/out", "--resume").exit_code == 3
    assert len(pd.read_parquet("in/out")) == 210


def test_a_half_finished_run_is_discarded_only_when_asked(score, tmp_path):
    score("-o", "out", "--ray", most=1)
    assert "out is half finished" in failure(score("-o", "out", "--format", "csv.gz", "--ray"))
    score("-o", "out", "--format", "csv.gz", "--ray", "--overwrite")
    parts = sorted((tmp_path / "out").glob("part-*"))
    assert pd.concat(map(pd.read_csv, parts))["id"].tolist() == list(range(210))


@pytest.mark.parametrize("moves", [None, 0, 1, 2])
def test_a_finished_run_stays_until_the_next_is_whole(score, cluster, tmp_path, monkeypatch, moves):
    """The new run is stopped part-way, and then again after some of the moves that put it in place."""
    score("-o", "out", "--ray")
    earlier, again = pd.read_parquet("out"), ("-o", "out", "--ray", "--words")
    failure(score(*again, most=2))
    assert "out is half finished" in failure(score(*again))
    assert (pd.read_parquet("out").equals(earlier), (tmp_path / "out/_SUCCESS").exists()) == (True, True)
    replace, moved = os.replace, itertools.count()

    def replace_until_stopped(source, target):
        if Path(target).parent.name == "out" and next(moved) == moves:
            raise KeyboardInterrupt
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_until_stopped)
    assert (score(*again, "--resume").exit_code, cluster.starts) == (3 if moves is None else 130, [0])
    assert (score(*again, "--resume").exit_code, cluster.starts) == (3, [])
    rows = pd.read_parquet("out")
    assert (rows["id"].tolist(), "word" in rows) == (earlier["id"].tolist(), True)
    assert sorted(path.name for path in (tmp_path / "out").glob("_*")) == ["_SUCCESS", "_journal"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--ray", "needs --file, and a folder"),
        ("--ray -o .", "holds some of the input"),
        ("--ray -o mine", "holds files that no run"),
        ("--ray -o mine/a.csv", "is a file"),
        ("--ray -o out --local", "Choose one"),
        ("--ray -o out --url http://127.0.0.1:1", "does not go with --ray"),
        ("--ray -o out --precision int4", "invalid setting precision"),
    ],
)
def test_what_cannot_run_is_refused_before_ray_starts(score, cluster, tmp_path, options, words):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/a.csv").touch()
    assert words in score(*options.split()).stderr
    assert cluster.address == "none yet"
