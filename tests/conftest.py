import atexit
import os
import shutil
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, settings

from gpt2_serve.cluster.private_home import isolate
from tests.cuda import DEVICE  # which chooses Triton's mode, before transformers imports Triton

# Before anything imports Ray or Numba.
os.environ["XDG_DATA_HOME"] = tempfile.mkdtemp(prefix="gpt2-serve-tests-")  # not the real queue
atexit.register(shutil.rmtree, os.environ["XDG_DATA_HOME"], ignore_errors=True)
isolate()
for name in [name for name in os.environ if name.startswith("GPT2_SERVE_")]:
    del os.environ[name]
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ |= {"HF_DATASETS_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}  # lm-eval's data is local

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

GPT2 = "openai-community/gpt2"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and DEVICE.type != "cuda":
        pytest.skip("there is no CUDA device")


@pytest.fixture(scope="module", autouse=True)
def threads_restored():
    """Loading a model can set the number of PyTorch's threads, which would slow the tests that follow."""
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def gpt2_oracle():
    from transformers import GPT2LMHeadModel

    return GPT2LMHeadModel.from_pretrained(GPT2).eval()


@pytest.fixture(scope="session")
def gpt2_vocabulary():
    from gpt2_serve.text.vocabulary import load_vocabulary

    return load_vocabulary(GPT2)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A random model with GPT-2's own tokenizer, small enough to load at once."""
    from transformers import AutoTokenizer

    from tests.models import tiny_model

    folder = tmp_path_factory.mktemp("models") / "tiny"
    tiny_model(vocab_size=50257, n_embd=12, n_positions=256, eos_token_id=50256).save_pretrained(folder)
    AutoTokenizer.from_pretrained(GPT2).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_thread(tiny_folder):
    """The tiny model's engine, on its thread in this process."""
    from gpt2_serve.services.generator.engine_thread import EngineThread
    from gpt2_serve.settings import load_settings

    args = {"model": str(tiny_folder), "device": "cpu", "precision": "float32", "threads": 1}
    thread = EngineThread(load_settings(args))
    yield thread
    thread.stop()
