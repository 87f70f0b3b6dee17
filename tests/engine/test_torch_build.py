"""What is said when PyTorch finds no GPU."""

from contextlib import closing

import pytest
import torch

from gpt2_serve.engine import load
from gpt2_serve.engine.sizing import EngineOptions
from gpt2_serve.errors import StartupError
from gpt2_serve.services.hosted.pretrained import ModelDevice
from tests.models import checkpoint_of, tiny_model


@pytest.fixture(autouse=True)
def unusable_card(monkeypatch, tmp_path):
    monkeypatch.setattr(load, "GPU_DRIVER_FILES", [tmp_path])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


@pytest.mark.parametrize(
    ("cuda", "says"),
    [
        ("13.0", "CUDA 13.0, which needs NVIDIA's driver 580 or later"),
        ("12.8", "CUDA 12.8, which needs NVIDIA's driver 525 or later"),
        ("99.1", "CUDA 99.1, which needs an NVIDIA driver that supports it"),
        (None, "built without CUDA"),
    ],
)
def test_the_error_names_the_build_and_its_driver(monkeypatch, cuda, says):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(StartupError, match=says):
        load.pick_device("cuda")
    with pytest.raises(StartupError, match=says):
        ModelDevice(None, None, on_gpu=True)


@pytest.mark.parametrize(
    ("device", "visible", "warns"), [("auto", "0", 1), ("auto", "-1", 0), ("cpu", "0", 0)]
)
def test_falling_back_to_the_cpu_warns_unless_it_was_asked_for(monkeypatch, device, visible, warns):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    options = EngineOptions(device=device, kernels="reference", speculation=False, kv_cache_bytes=1 << 20)
    with closing(load.load_engine(checkpoint_of(tiny_model()), options)) as engine:
        assert ["driver 580" in warning for warning in engine.warnings] == [True] * warns
