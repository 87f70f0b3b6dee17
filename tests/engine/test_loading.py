"""What loading and closing an engine do to the process that it runs in."""

import ctypes
import gc
import os
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
import torch

from gpt2_serve.engine import load
from gpt2_serve.engine.kernels import reference
from gpt2_serve.engine.kernels.cpu.arrays import PANEL, padded
from gpt2_serve.engine.kernels.cpu.command_buffer import CommandBuffer, Workspace
from gpt2_serve.engine.kernels.cpu.formats import WeightFormat
from gpt2_serve.engine.kernels.cpu.host import TARGET
from gpt2_serve.engine.kernels.cpu.packing import pack_floats
from gpt2_serve.engine.kernels.cpu.source import Source
from gpt2_serve.engine.kernels.folded_head import SLICE_ROWS, fold_head
from gpt2_serve.engine.load import load_engine, pick_device
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.engine.sizing import EngineOptions
from gpt2_serve.errors import StartupError
from gpt2_serve.machine.home import cache_folder
from gpt2_serve.models import file_versions
from gpt2_serve.sampling_params import SamplingParams
from tests.models import checkpoint_of, oracle_greedy

GENERATE = """
import sys
from gpt2_serve.models.checkpoint import read_checkpoint
from gpt2_serve.models.saved_model import find_model
from gpt2_serve.engine.load import load_engine
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.engine.sizing import EngineOptions
engine = load_engine(read_checkpoint(find_model(sys.argv[1])), EngineOptions())
engine.run([sequence := Sequence([1, 2], 3)])
print(sequence.num_generated, *{"torch", "numba.np.linalg"} & set(sys.modules))
"""


def greedy(engine):
    engine.run([sequence := Sequence([1, 2], 5, SamplingParams(temperature=0))])
    return sequence.generated


def test_the_cpu_path_imports_neither_torch_nor_numbas_compiler(oracle, tmp_path):
    oracle.save_pretrained(tmp_path)
    load_engine(checkpoint_of(oracle), EngineOptions("cpu")).close()  # so that the kernels are on disk
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert subprocess.check_output([sys.executable, "-c", GENERATE, tmp_path], env=environment) == b"3\n"


@pytest.mark.parametrize(
    ("library", "device_file", "visible", "expected"),
    [
        (False, False, None, "cpu"),
        (True, False, None, "cuda:0"),
        (False, True, "1", "cuda:0"),
        (True, True, "", "cpu"),
    ],
)
def test_torch_is_asked_for_a_gpu_on_any_sign_of_a_driver(
    monkeypatch, tmp_path, library, device_file, visible, expected
):
    def open_library(name):
        if not library:
            raise OSError(name)

    monkeypatch.setattr(ctypes, "CDLL", open_library)
    monkeypatch.setattr(load, "GPU_DRIVER_FILES", [tmp_path if device_file else tmp_path / "none"])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert pick_device("auto") == expected


@pytest.fixture
def no_garbage_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_garbage_collector")
@pytest.mark.parametrize("precision", ["float16", "int16"])
def test_close_ends_the_threads_and_frees_the_memory_of_that_engine_alone(oracle, precision):
    options = EngineOptions("cpu", precision, threads=3)
    other, before = load_engine(checkpoint_of(oracle), options), set(threading.enumerate())
    engine = load_engine(checkpoint_of(oracle), options)
    helpers, expected = set(threading.enumerate()) - before, greedy(engine)
    commands, head = engine.kernels.commands, engine.model.head
    buffers = [pinned.array for free in commands._free.values() for pinned in free]
    memory = [weakref.ref(array.base) for array in (*buffers, engine.caches[0][0].array)]
    memory += map(weakref.ref, commands.weights.mappings)
    del buffers

    engine.close()
    engine.close()
    assert [helper.is_alive() for helper in helpers] == [False, False]
    assert not any(array() is not None for array in memory)
    with pytest.raises(RuntimeError, match="closed"):
        greedy(engine)
    with pytest.raises(RuntimeError, match="closed"):  # and not a read of freed memory
        engine.kernels.read(head(commands.buffer(1, 64)))
    assert greedy(other) == expected
    other.close()


@pytest.mark.usefixtures("no_garbage_collector")
def test_close_frees_the_reference_kernels_tensors(oracle, monkeypatch):
    tensors, upload = [], reference.ReferenceKernels.upload

    def noted(*arguments):
        tensors.append(weakref.ref(tensor := upload(*arguments)))
        return tensor

    monkeypatch.setattr(reference.ReferenceKernels, "upload", noted)
    engine = load_engine(checkpoint_of(oracle), EngineOptions("cpu", kernels="reference"))
    tensors += map(weakref.ref, engine.caches)
    engine.close()
    assert {tensor() is None for tensor in tensors} == {True}


def test_a_load_that_fails_leaves_no_thread(oracle):
    before = set(threading.enumerate())
    with pytest.raises(StartupError, match="one full context"):
        load_engine(checkpoint_of(oracle), EngineOptions("cpu", threads=3, kv_cache_bytes=1))
    assert set(threading.enumerate()) <= before


def torch_settings():
    flags = torch.backends.cuda.matmul
    return (
        (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
        (flags.fp32_precision, flags.allow_fp16_reduced_precision_reduction),
        torch.get_rng_state().tolist(),
    )


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_the_callers_torch_settings_neither_change_nor_matter(oracle, kernels):
    checkpoint, expected = checkpoint_of(oracle), oracle_greedy(oracle, [1, 2], 5)
    torch.set_default_dtype(torch.float64)
    try:
        before = torch_settings()
        options = EngineOptions("cpu", "float32", kernels, threads=torch.get_num_threads() + 1)
        engine = load_engine(checkpoint, options)
        assert greedy(engine) == expected
        assert torch_settings() == before
        engine.close()
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_reference_kernels_step_on_the_threads_that_they_are_given(oracle):
    threads, seen = torch.get_num_threads() + 1, set()
    engine = load_engine(checkpoint_of(oracle), EngineOptions("cpu", kernels="reference", threads=threads))
    engine.kernels.finish = lambda: seen.add(torch.get_num_threads())
    engine.run([Sequence([1], 0)])
    assert seen == {threads}


def test_cublas_sums_in_float32_only_while_the_engine_multiplies(monkeypatch):
    flags = torch.backends.cuda.matmul
    monkeypatch.setattr(torch, "addmm", lambda *_: flags.allow_fp16_reduced_precision_reduction)
    assert reference._addmm_in_float32(None, None, None) is False
    assert flags.allow_fp16_reduced_precision_reduction is True


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray, lambda x: x[::-1, ::2]])
@pytest.mark.parametrize("shape", [(1, 1), (130, 67), (3, 256)], ids=str)
def test_the_packing_kernel_rounds_and_lays_out_weights_as_numpy_does(shape, layout, dtype):
    random = np.random.default_rng(0)
    # From float16's subnormals to near its largest, and often just halfway between two of its values.
    exact = random.integers(-4096, 4096, shape) * 2.0 ** random.integers(-36, 4, shape)
    weight = layout(exact.astype(np.float32))
    expected = padded(weight.astype(dtype)).reshape(len(weight), -1, PANEL).transpose(1, 0, 2)
    commands = CommandBuffer(Workspace(2))
    address = pack_floats(
        commands, WeightFormat(dtype.__name__, TARGET), Source(weight, weight.flags.f_contiguous)
    )
    assert ctypes.string_at(int(address), expected.nbytes) == expected.tobytes()


def test_folding_the_head_in_slices_changes_no_bit():
    random = np.random.default_rng(0)
    head, gain, bias = (random.standard_normal(s, np.float32) for s in ((9 * SLICE_ROWS + 1, 77), 77, 77))
    rows = head.astype(np.float64)
    centred = (rows - rows.mean(axis=0)) * gain
    centred -= centred.mean(axis=1, keepdims=True)
    expected = centred.T, np.einsum("vd,d->v", rows, bias.astype(np.float64)), rows.mean(axis=0) * gain
    folded = fold_head(head, gain, bias)
    for found, wanted in zip((folded.weight, folded.bias, folded.shift), expected, strict=True):
        assert found.tobytes() == wanted.astype(np.float32).tobytes()


def test_a_large_files_digest_is_kept_until_the_file_changes(tmp_path, monkeypatch):
    path, reads, file_digest = tmp_path / "weights", [], file_versions.hashlib.file_digest

    def digest():
        reads.clear()
        return file_versions.digest([path]), len(reads)

    monkeypatch.setattr(file_versions.hashlib, "file_digest", lambda *a: reads.append(1) or file_digest(*a))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(file_versions, "LARGE_FILE_BYTES", 1)
    monkeypatch.setattr(file_versions, "SETTLED_S", 3600)
    path.write_bytes(b"first")
    first, _ = digest()
    assert digest() == (first, 1)  # it is too new to trust its timestamps
    monkeypatch.setattr(file_versions, "SETTLED_S", -3600)
    assert [digest(), digest()] == [(first, 1), (first, 0)]

    (note,) = (cache_folder() / "digests").iterdir()
    note.write_bytes(note.read_bytes()[:-9])
    assert [digest(), digest()] == [(first, 1), (first, 0)]

    stat = path.stat()
    while path.stat().st_ctime_ns == stat.st_ctime_ns:  # keeps the size and modification time
        path.write_bytes(b"other")
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    second, _ = digest()
    assert second != first
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))  # where nothing can be written
    assert digest() == (second, 1)
