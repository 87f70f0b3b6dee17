"""The checks at start, each fallback, and the size of the cache."""

import sys

import pytest
import torch

from gpt2_serve.engine import sizing
from gpt2_serve.engine.kernels.cuda import load
from gpt2_serve.engine.kernels.cuda.cards import card_for
from gpt2_serve.engine.kernels.cuda.graphs import StepGraphs
from gpt2_serve.engine.kernels.cuda.kernels import TritonKernels
from gpt2_serve.engine.kernels.reference import ReferenceKernels
from gpt2_serve.engine.model import Model
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.engine.sharing import SharedDevice
from gpt2_serve.engine.sizing import EngineOptions
from gpt2_serve.errors import StartupError
from gpt2_serve.sampling_params import SamplingParams
from tests.cuda import DEVICE
from tests.cuda.stand_ins import DryKernels, ImmediateStream, kernels_here, stream_here
from tests.models import checkpoint_of, oracle_greedy, tiny_model

pytestmark = pytest.mark.triton

GIB = 1 << 30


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
        ("layer_norm", lambda *arguments: arguments[3][-1].fill_(torch.nan), "logits differ"),
        ("sample", lambda *arguments: arguments[2].zero_(), "the sampler picked"),
        ("log_sum_exp", lambda *arguments: arguments[1].add_(1), "log-probabilities differ"),
    ],
    ids=["no compile", "wrong sums", "NaN", "wrong tokens", "wrong scores"],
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


@pytest.mark.parametrize(("fill_device", "contexts"), [(False, 2), (True, 50)])
def test_a_server_gives_the_rest_of_its_share_to_prefixes(monkeypatch, fill_device, contexts):
    kernels = DryKernels(card_for((9, 0)))
    model = Model(checkpoint_of(tiny_model(n_layer=1, n_positions=16)), kernels)
    monkeypatch.setattr(sizing, "gpu_cache_bytes", lambda *_: 50 * kernels.block_bytes(model.config))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    kernels.device = "cuda:0"  # for the sizing alone: the cache is made on the meta device
    engine = sizing.build_engine(model, EngineOptions(max_running_rows=2, fill_device=fill_device))
    assert engine.scheduler.num_blocks == contexts


@pytest.mark.parametrize("replicas", [1, 2, 4, 8])
def test_replicas_that_share_a_card_all_fit(monkeypatch, replicas):
    total, weights = 24 * GIB, GIB // 2
    free, budgets = total, []
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: weights)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, total))
    for _ in range(replicas):
        free -= weights + sizing.CUDA_CONTEXT_BYTES
        budgets.append(sizing.gpu_cache_bytes(DEVICE, 1 / replicas))
        free -= budgets[-1] + sizing.WORKING_BYTES
    assert 0 <= free < total / 10
    assert len(set(budgets)) == 1
    free = 2 * GIB  # something else has filled the card
    assert sizing.gpu_cache_bytes(DEVICE, 1) < GIB


@pytest.mark.parametrize(("capability", "limits"), [((7, 5), (128, 1024)), ((9, 0), (256, 4096))], ids=str)
def test_batch_limits_suit_the_card(monkeypatch, capability, limits):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert sizing.batch_limits("cuda", "triton") == limits
    assert sizing.batch_limits("cuda", "reference") == (64, 1024)


@pytest.mark.parametrize("num_models", [2, 8, 200])
def test_the_caches_of_all_the_models_that_fit_the_budget_fit_the_card(monkeypatch, num_models):
    kernels, total = DryKernels(card_for((9, 0))), 2 * GIB
    model = Model(checkpoint_of(tiny_model(n_layer=1, n_positions=16)), kernels)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (total, total))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(sizing, "weight_bytes", lambda *_: GIB // 100)
    kernels.device = "cuda:0"
    shared = SharedDevice(num_models, GIB // 4)
    engine = sizing.build_engine(model, EngineOptions(fill_device=True, shared=shared))
    caches = min(num_models, 25) * engine.scheduler.num_blocks * engine.block_bytes
    left = total - shared.memory_bytes - sizing.CUDA_CONTEXT_BYTES - sizing.WORKING_BYTES
    assert left / 3 < caches <= left
