"""The checks at start, each fallback, and a lack of memory."""

import sys
import weakref

import pytest
import torch

from gpt2_serve.engine.kernels.cuda import load
from gpt2_serve.engine.kernels.cuda.cards import card_for
from gpt2_serve.engine.kernels.cuda.graphs import StepGraphs
from gpt2_serve.engine.kernels.cuda.kernels import TritonKernels
from gpt2_serve.engine.kernels.reference import ReferenceKernels
from gpt2_serve.engine.model import Model
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.engine.sizing import EngineOptions
from gpt2_serve.errors import StartupError
from gpt2_serve.sampling_params import SamplingParams
from tests.cuda import DEVICE
from tests.cuda.stand_ins import ImmediateStream, kernels_here, stream_here
from tests.models import checkpoint_of, oracle_greedy, tiny_model

pytestmark = pytest.mark.triton


@pytest.fixture
def start(monkeypatch):
    """Loads as a replica on a GPU does, and checks that whatever path it took gives the right text."""
    oracle = tiny_model(n_layer=1, n_embd=16, n_head=1, n_inner=16, vocab_size=16, n_positions=20)

    def load_with(kernels=None, stream=stream_here, **options):
        if kernels:
            monkeypatch.setattr(load, "triton_kernels", lambda device: kernels)
        monkeypatch.setattr(load, "device_stream", stream)
        options = EngineOptions(max_running_rows=2, max_step_tokens=2, overlap=False, **options)
        engine = load.load_gpu_engine(checkpoint_of(oracle), str(DEVICE), options, None)
        sequence = Sequence([3, 1, 4], 2, SamplingParams(temperature=0))
        engine.run([sequence])
        assert sequence.generated == oracle_greedy(oracle, [3, 1, 4], 2)
        warnings = [warning for warning in engine.warnings if "FALLING BACK" in warning]
        return engine.kernels.name.removesuffix("+cublas"), engine.graphs is not None, " ".join(warnings)

    return load_with


@pytest.fixture
def trusted(monkeypatch):
    """Skips the check of the kernels, for tests of what follows it."""
    monkeypatch.setattr(load, "check_kernels", lambda *models: True)


def faulty(name, fault):
    """Kernels in which `fault` runs after each launch of one of them, with its arguments."""
    kernels = kernels_here()
    launch = kernels.launch

    def launch_badly(kernel, grid, *arguments, **constants):
        launch(kernel, grid, *arguments, **constants)
        if kernel.fn.__name__ == name:
            fault(*arguments)

    kernels.launch = launch_badly
    return kernels


def fail(*_):
    raise RuntimeError("a planted failure")


@pytest.mark.parametrize("capability", [(8, 0), (7, 5)], ids=str)
def test_sound_kernels_and_graphs_are_used(start, capability):
    assert start(kernels_here(capability)) == ("triton", True, "")


def test_the_cards_model_is_part_of_what_a_fingerprint_covers_and_its_index_is_not(monkeypatch):
    cards = {"cuda:0": "NVIDIA A100", "cuda:1": "NVIDIA A100", "cuda:2": "NVIDIA L4"}
    monkeypatch.setattr(torch.cuda, "get_device_name", cards.get)
    for kind, argument in ((TritonKernels, card_for((8, 0))), (ReferenceKernels, "float16")):
        first, twin, other = (kind(device, argument).platform() for device in cards)
        assert first == twin != other


def test_slower_paths_can_be_asked_for(start, trusted):
    assert start(kernels_here(), cuda_graphs=False) == ("triton", False, "")
    assert start(kernels_here(), precision="float32") == ("reference", False, "")


@pytest.mark.parametrize(
    ("name", "fault", "cause"),
    [
        ("attend", fail, "a planted failure"),
        ("attend", lambda *arguments: arguments[5].mul_(0.5), "logits differ"),
        ("low_rank", lambda *arguments: arguments[3].neg_(), "logits differ"),
        ("head_norm", lambda *arguments: arguments[3][-1].fill_(torch.nan), "logits differ"),
        ("sample", lambda *arguments: arguments[2].zero_(), "the sampler picked"),
        ("log_sum_exp", lambda *arguments: arguments[1].add_(1), "log-probabilities differ"),
    ],
    ids=["no compile", "wrong sums", "wrong deltas", "NaN", "wrong tokens", "wrong scores"],
)
def test_bad_kernels_fall_back_to_the_reference(start, name, fault, cause):
    kernels, graphs, warning = start(faulty(name, fault))
    assert (kernels, graphs) == ("reference", False)
    assert cause in warning


def test_a_cuda_error_in_a_check_stops_the_start_with_the_remedy(start):
    def crash(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    with pytest.raises(StartupError, match=r"illegal memory access.*kernels: reference"):
        start(faulty("attend", crash))


def test_with_no_triton_it_falls_back_too(start, monkeypatch):
    monkeypatch.setitem(sys.modules, "gpt2_serve.engine.kernels.cuda.kernels", None)
    kernels, _, warning = start()
    assert kernels == "reference"
    assert "ModuleNotFoundError" in warning


def test_a_capture_that_fails_falls_back_to_eager_steps(start, trusted):
    kernels, graphs, warning = start(kernels_here(), stream=lambda: ImmediateStream(fail))
    assert (kernels, graphs) == ("triton", False)
    assert "a planted failure" in warning


def test_a_graph_with_its_inputs_baked_in_falls_back_to_eager_steps(start, trusted, monkeypatch):
    build = StepGraphs.__init__

    def build_then_rebind(self, *arguments):
        build(self, *arguments)
        for side in self._inputs.host:
            side["positions"] = side["positions"].copy()

    monkeypatch.setattr(StepGraphs, "__init__", build_then_rebind)
    kernels, graphs, warning = start(kernels_here())
    assert (kernels, graphs) == ("triton", False)
    assert "a graph of 1 tokens and 1 sequences gave" in warning


def test_an_allocator_that_a_failed_capture_left_confused_does_not_stop_the_start(start, monkeypatch):
    monkeypatch.setattr(torch.cuda, "empty_cache", fail)
    assert start(precision="float32") == ("reference", False, "")


def out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB.")


def capture_out_of_memory(work):
    try:
        out_of_memory()
    finally:  # as when PyTorch ends the capture
        raise RuntimeError("CUDA error: operation failed due to a previous error during capture")


@pytest.fixture
def models(monkeypatch):
    """Notes each model that is built, and how many others were alive then."""
    built, build = [], Model.__init__

    def noting(self, *arguments):
        built.append((weakref.ref(self), sum(model() is not None for model, _ in built)))
        build(self, *arguments)

    monkeypatch.setattr(Model, "__init__", noting)
    return built


@pytest.mark.parametrize("fault", [lambda *_: None, fail], ids=["sound", "falling back"])
def test_the_card_never_holds_two_copies_of_the_weights(start, models, fault):
    start(faulty("attend", fault), cuda_graphs=False)
    assert {others for _, others in models} == {0}


@pytest.mark.parametrize("place", ["weights", "kernels", "cache", "capture", "replay"])
def test_a_lack_of_memory_fails_the_load_by_name_and_frees_it(start, models, monkeypatch, place):
    kernels, stream = faulty("attend", out_of_memory) if place == "kernels" else kernels_here(), stream_here
    if place != "kernels":
        monkeypatch.setattr(load, "check_kernels", lambda *_: True)
    if place in ("weights", "cache"):
        setattr(kernels, "linear" if place == "weights" else "cache", out_of_memory)
    elif place == "capture":
        stream = lambda: ImmediateStream(capture_out_of_memory)  # noqa: E731
    elif place == "replay":  # which the engine turns into a sequence's error
        monkeypatch.setattr(StepGraphs, "launch", out_of_memory)
    with pytest.raises(StartupError, match=r"too little memory is free to load .* on .*CUDA out of memory"):
        start(kernels, stream)
    assert not any(hasattr(model(), "embed") for model, _ in models)
