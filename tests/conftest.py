import atexit
import gc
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
STARTUP = os.path.join(os.path.dirname(__file__), "startup")  # which has a sitecustomize.py
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), STARTUP)))

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

GPT2 = "openai-community/gpt2"
WORKERS = 2
# One worker runs each group, and the longest start first. Any other file is a group by itself. Tests of Ray
# spend much of their time waiting, so they are two groups: as one, they would outlast all the rest.
GROUPS = {
    "graph": ("tests/graph/", "tests/faults/"),
    "clusters": ("tests/clusters/", "tests/data/"),
    "dialects": ("tests/dialects/",),
}


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """Uses no workers for a single file, for a run that needs the terminal, or on a GPU, which one fills."""
    files = {argument.partition("::")[0] for argument in config.args}
    one_file = len(files) == 1 and files.pop().endswith(".py")
    interactive = config.option.capture == "no" or config.option.trace
    return 0 if one_file or interactive or DEVICE.type == "cuda" else WORKERS


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    """Hides the imported libraries from the garbage collector, which takes a second to go through them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        session.config.add_cleanup(gc.unfreeze)  # or Triton reports leaks at exit
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Keeps the tests that share a cluster, a server or a module's fixtures in one worker."""
    if not hasattr(config, "workerinput"):
        return
    groups = {name: [] for name in GROUPS}
    for item in items:
        file = item.nodeid.partition("::")[0]
        name = next((name for name, folders in GROUPS.items() if file.startswith(folders)), file)
        item.add_marker(pytest.mark.xdist_group(name))
        groups.setdefault(name, []).append(item)
    items[:] = [item for group in groups.values() for item in group]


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
def tiny_pool(tiny_folder):
    """The tiny model's pool, in this process."""
    from gpt2_serve.services.generator.model_pool import ModelPool
    from gpt2_serve.settings import load_settings

    args = {"model": str(tiny_folder), "device": "cpu", "precision": "float32", "threads": 1}
    pool = ModelPool(load_settings(args))
    yield pool
    pool.stop()


@pytest.fixture(scope="session")
def long_folder(tmp_path_factory, tiny_folder):
    """A tiny model whose context is as long as GPT-2's."""
    from tests.models import tiny_model

    folder = shutil.copytree(tiny_folder, tmp_path_factory.mktemp("models") / "long")
    tiny_model(vocab_size=50257, n_embd=12, n_positions=1024, eos_token_id=50256).save_pretrained(folder)
    return folder


@pytest.fixture
def http(origin):
    """A client of the server at `origin`, which is a fixture of each folder that has a server."""
    import httpx

    with httpx.Client(base_url=origin, timeout=120, trust_env=False, verify=False) as client:
        yield client


@pytest.fixture
def client(origin):
    import openai

    with openai.OpenAI(base_url=f"{origin}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def complete(client):
    """Greedy and uncached unless told otherwise. Options that the client does not know go in the body."""

    def create(prompt, **options):
        known = {name: options.pop(name) for name in ("stream", "stream_options") if name in options}
        return client.completions.create(
            model="gpt2",
            prompt=prompt,
            extra_body={"temperature": 0} | options,
            extra_headers={"Cache-Control": "no-store"},
            **known,
        )

    return create
