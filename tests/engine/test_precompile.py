"""What a start compiles, and where it keeps it."""

import os
import subprocess
import sys

import pytest

from gpt2_serve.engine.kernels.cpu import precompile
from gpt2_serve.engine.kernels.cpu.host import Kernel

SERVE = """
import numba.core.event
from gpt2_serve.engine.kernels.cpu import host, sampling
from gpt2_serve.engine.load import load_engine
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.engine.sizing import EngineOptions
from tests.engine.golden import adapter_weights, checkpoint

print(sampling.sample.is_ready)
engine = load_engine(checkpoint(), EngineOptions("cpu", threads=16))
with numba.core.event.install_recorder("numba:compile") as compiled:
    adapter = engine.load_adapter(adapter_weights(engine.model.config, 3))
    engine.run([sequence := Sequence([1] * 150, 3, score_prompt=True, logprobs=0, adapter=adapter)])
print(sequence.error, len(compiled.buffer), any(host._CACHE.glob("*/*top_tokens*")))
"""
KEEP_NOTHING = """
from gpt2_serve.engine.kernels.cpu import host, rowwise
print(host._cached(host.compiled(rowwise.dot.function)).stats.cache_path)
"""
NO_ROOM = """
import resource
from gpt2_serve.engine.kernels.cpu import rowwise
resource.setrlimit(resource.RLIMIT_FSIZE, (2048, resource.RLIM_INFINITY))
print(bool(rowwise.dot.address))
"""


def run(code, cache):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache)}
    return subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).split()


def test_a_first_start_leaves_nothing_for_a_request_or_the_next_start_to_compile(tmp_path):
    assert run(SERVE, tmp_path) == ["False", "None", "0", "True"]
    files = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nb?")}
    assert run(SERVE, tmp_path) == ["True", "None", "0", "True"]
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nb?")} == files


def test_where_the_cache_cannot_be_made_no_other_folder_keeps_stale_kernels(tmp_path):
    (tmp_path / "file").touch()
    assert run(KEEP_NOTHING, tmp_path / "file/cache") == ["None"]


def test_a_kernel_that_does_not_fit_on_the_disk_still_runs(tmp_path):
    assert run(NO_ROOM, tmp_path) == ["True"]
    assert not any(tmp_path.rglob("*.nbc"))


@pytest.mark.parametrize("python", [None, "/no/such/python", "/bin/false"])
def test_the_kernels_are_compiled_though_no_child_can_do_it(python, monkeypatch):
    monkeypatch.setattr(sys, "executable", python)
    monkeypatch.setattr(Kernel, "is_ready", False)
    with precompile.precompiling("float32", threads=2):
        pass
    assert all("address" in vars(kernel) for kernel in precompile.KERNELS)
