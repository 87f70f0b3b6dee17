"""The cores and the memory that are counted, on a machine of 48 cores whose cgroups are made up."""

import os
from contextlib import closing

import pytest
import torch

from gpt2_serve import LLM
from gpt2_serve.engine.load import load_engine
from gpt2_serve.engine.sizing import EngineOptions
from gpt2_serve.machine import capacity
from gpt2_serve.services.hosted.matmul import use_fixed_order
from tests.models import checkpoint_of, tiny_model

V1_PERIOD = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(48)), raising=False)
    monkeypatch.setattr(capacity, "CGROUPS", tmp_path)
    monkeypatch.setattr(capacity, "OWN_CGROUPS", tmp_path / "own")

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 48),
        ({"cpu.max": ""}, 48),
        ({"cpu.max": "max 100000\n"}, 48),
        ({"cpu.max": "6400000 100000\n"}, 48),
        ({"cpu.max": "175000 50000\n", "own": "0::/\n"}, 3),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"own": "0::/job/step\n", "job/cpu.max": "400000 100000\n", "job/step/cpu.max": "max 100000\n"}, 4),
        ({"own": "0::/job\n", "other/cpu.max": "400000 100000\n"}, 48),
        ({"cpu/cpu.cfs_quota_us": "-1\n", **V1_PERIOD}, 48),
        ({"own": "4:cpu,cpuacct:/docker/unseen\n", "cpu/cpu.cfs_quota_us": "200000\n", **V1_PERIOD}, 2),
        (
            {
                "own": "5:memory:/other\n4:cpu,cpuacct:/job\n0::/other\n",
                "cpu/job/cpu.cfs_quota_us": "500000\n",
                "cpu/job/cpu.cfs_period_us": "100000\n",
            },
            5,
        ),
    ],
)
def test_the_cores_are_the_fewest_that_the_affinity_and_any_quota_allow(machine, files, cores):
    machine(files)
    assert capacity.usable_cores() == cores


@pytest.mark.parametrize("file", ["memory.max", "memory/memory.limit_in_bytes"])
def test_the_memory_is_the_containers(machine, file):
    whole = capacity.usable_memory()
    machine({file: "max\n"})
    assert capacity.usable_memory() == whole > 1 << 20
    machine({file: f"{1 << 20}\n"})
    assert capacity.usable_memory() == 1 << 20


def test_an_llm_and_a_hosted_model_keep_to_the_quota(machine, tiny_folder):
    machine({"cpu.max": "300000 100000\n"})
    with LLM(tiny_folder, device="cpu") as llm:
        assert llm._runtime._pool.default.engine.kernels.commands.pool.threads == 3
    with closing(use_fixed_order(torch.nn.Linear(4, 4))) as kernels:
        assert kernels.commands.pool.threads == 3


def test_the_reference_kernels_keep_to_the_quota(machine):
    machine({"cpu.max": "100000 100000\n"})
    torch.set_num_threads(2)
    options = EngineOptions("cpu", kernels="reference")
    with closing(load_engine(checkpoint_of(tiny_model()), options)) as engine, engine.kernels.scope():
        assert torch.get_num_threads() == 1
