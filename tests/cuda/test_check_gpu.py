"""scripts/check-gpu, rehearsed on the CPU."""

import fcntl
import os
import re
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from gpt2_serve.engine.kernels.cuda.cards import Tile
from tests.check_gpu import run, speeds, tiles
from tests.check_gpu.model import random_model
from tests.cuda import DEVICE
from tests.cuda.stand_ins import InterpretedKernels

pytestmark = pytest.mark.triton

HANGS = """
import fcntl, os, signal, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
if not os.fork():
    fcntl.flock(file := open(os.environ["LOCK"], "w"), fcntl.LOCK_EX)
    print("locked", flush=True)
time.sleep(60)
"""


def first_cells(text):
    """Returns the names of the rows that begin with a figure."""
    return re.findall(r"^\| ([^|]+) \| [\d,.]+ [|/]", text, re.MULTILINE)


def bare(tmp_path, *also_missing):
    """Returns the environment of a CUDA image that is offline, and has none of the server's libraries."""
    missing = "pydantic", "pydantic_settings", "ray", "fastapi", "more_itertools", "tenacity", "cachetools"
    missing += "llguidance", *also_missing
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({missing}))")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    return os.environ | offline | {"PYTHON": sys.executable, "PYTHONPATH": str(tmp_path)}


def test_our_figures_reach_the_file_on_a_machine_without_the_servers_libraries(tmp_path):
    options = "--device", "cpu", "--only", "ours", "--rounds", "1", "--output", tmp_path / "results.md"
    subprocess.run([run.ROOT / "scripts/check-gpu", *options], env=bare(tmp_path, "numba"), check=True)
    rows = first_cells((tmp_path / "results.md").read_text())
    assert rows == ["batch 1", "batch 32", "batch 256", "crowd of 8", "end of context", "scoring"]


def test_the_tests_load_there_too_and_have_no_deadline(tmp_path):
    """It collects those of both parts at once, and runs two."""
    plugins = {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_PLUGINS": "_hypothesis_pytestplugin,xdist.plugin",
    }
    reference = run.reference_command("cuda")[len(run.PYTEST) :]
    command = run.pytest_command([*reference, "-m", "", "-k", "test_hosted", "-n", "0", "-v"])
    found = subprocess.check_output(command, cwd=run.ROOT, env=bare(tmp_path) | plugins, text=True)
    assert " 2 passed" in found
    assert re.search("hypothesis profile 'seeded' .*deadline=None", found)


def test_a_part_that_fails_or_hangs_stops_no_other_and_leaves_no_process(monkeypatch, tmp_path):
    monkeypatch.setattr(run, "GRACE_S", 0.2)
    monkeypatch.setenv("LOCK", str(lock := tmp_path / "lock"))
    scripts = {
        "hangs": (HANGS, 2),
        "crashes": ("raise SystemExit(3)", 60),
        "works": ("print('a figure')", 60),
    }
    parts = [run.Part(name, [sys.executable, "-S", "-c", code], s) for name, (code, s) in scripts.items()]
    lines = []
    assert not run.run_parts(parts, os.environ, lines.append)
    assert [line.split(" | ")[1] for line in lines[-3:]] == ["OUT OF TIME", "FAILED with status 3", "done"]
    assert "a figure" in lines
    assert lines[1] == "locked"
    with lock.open() as file:  # which the child held, and would for a minute
        waiter = threading.Thread(target=fcntl.flock, args=(file, fcntl.LOCK_EX), daemon=True)
        waiter.start()
        waiter.join(20)
        assert not waiter.is_alive()


def test_a_peer_that_is_wrong_gets_no_figure_and_costs_no_other_row(monkeypatch, capsys):
    sound = speeds.greedy_contender

    def wrong_alone(model):
        return lambda workload: sound(model)(workload) if workload.clients > 1 else [[7] * 64]

    monkeypatch.setattr(speeds, "greedy_contender", wrong_alone)
    monkeypatch.setattr(speeds, "BATCHES", (1, 2))
    with sdpa_kernel([SDPBackend.MATH, SDPBackend.CUDNN_ATTENTION]):  # which puts the flags back
        assert not speeds.peer(random_model("cpu"), "cpu", 1, {"batch 2": 1.0}, compiled=False)
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    *_, wrong, right = capsys.readouterr().out.splitlines()
    assert wrong.startswith("| batch 1 | FAILED | SystemExit: transformers, eager is wrong")
    assert re.fullmatch(r"\| batch 2 \| [\d,]+ \| [\d.]+x \|", right)


def test_wrong_scores_get_no_figure():
    with pytest.raises(SystemExit, match="scores differ"):
        speeds.check_scores(random_model("cpu"), [1, 2, 3], np.zeros(2))


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a rehearsal needs the interpreter")
def test_the_sweep_marks_other_bits_and_goes_past_a_tile_that_fails(monkeypatch, capsys):
    launch = InterpretedKernels.launch

    def launch_badly(self, kernel, grid, *arguments, **constants):
        if constants.get("num_stages") == 8:
            raise RuntimeError("out of shared memory")
        launch(self, kernel, grid, *arguments, **constants)
        if constants.get("num_stages") == 7:
            arguments[3].add_(1)

    monkeypatch.setattr(InterpretedKernels, "launch", launch_badly)
    monkeypatch.setattr(tiles, "CANDIDATES", tuple(Tile(16, 16, 128, 2, stages) for stages in (8, 7, 6)))
    monkeypatch.setattr(tiles, "REHEARSED", tiles.REHEARSED[1:2])
    assert tiles.sweep("cpu", rounds=1)
    printed = capsys.readouterr().out
    assert "| 16x16x128, 2, 8 | RuntimeError: out of shared memory |" in printed
    assert re.findall(r"^\| 16x16x128, 2, (\d) \| [\d.]+(\*?) ", printed, re.M) == [
        ("5", ""),
        ("7", "*"),
        ("6", ""),
    ]
    assert "| mlp out | 1 | 16x16x128, 2, 5 |" in printed
