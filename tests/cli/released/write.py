"""Writes what a release leaves of half-finished runs, and of a finished one.

Run it in a checkout of the release: PYTHONPATH=. python PATH/write.py PATH/VERSION
"""

import contextlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from gpt2_serve.cli.client import ServerBackend
from gpt2_serve.corpus.journal import receipt_path
from gpt2_serve.data import shards
from tests.cli.running import failure, invoke
from tests.cli.stand_in import serving
from tests.cli.test_shards import Cluster
from tests.corpus.test_resume import Model

TEXTS = [f"é {number}" if number != 3 else "" for number in range(70)]


@contextlib.contextmanager
def running_in(folder):
    """Yields a function that runs the command in this folder, the model that answers, and Ray's stand-in."""
    with serving() as server, tempfile.TemporaryDirectory() as cache, pytest.MonkeyPatch.context() as patch:
        server.answer, cluster = Model(), Cluster()
        patch.chdir(folder)
        patch.setenv("XDG_CACHE_HOME", cache)
        patch.setattr(shards, "connected", cluster.connected)
        patch.setattr("gpt2_serve.cluster.shards.map_shards", cluster.map_shards)
        patch.setattr(shards, "LocalBackend", lambda _: ServerBackend(server.url, None))

        def run(output, *options):
            options += ("--ray",) if output == "shards" else ()
            return invoke(server.url, "generate", "-f", "in.csv", "-o", output, "--concurrency", 1, *options)

        yield run, server.answer, cluster


def write(folder):
    folder.mkdir()
    rows = "".join(f"{number},{text}\n" for number, text in enumerate(TEXTS))
    (folder / "in.csv").write_text("id,text\n" + rows)
    with running_in(folder) as (run, model, cluster):
        run("finished.csv")
        shutil.copy(receipt_path(Path("finished.csv")), "finished.csv.receipt")
        cluster.most = 1
        failure(run("shards"))
        for output in ("half.csv", "half.parquet"):
            model.replies = 2
            failure(run(output))


if __name__ == "__main__":
    write(Path(os.path.abspath(sys.argv[1])))
