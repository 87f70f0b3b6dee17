"""The size of the cache and the graphs, on cards that are made up."""

import dataclasses
import types
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gpt2_serve.engine import sizing
from gpt2_serve.engine.kernels.cuda.cards import card_for
from gpt2_serve.engine.kernels.cuda.graphs import StepGraphs
from gpt2_serve.engine.sizing import EngineOptions, SharedDevice
from gpt2_serve.errors import StartupError
from gpt2_serve.models.config import ModelConfig
from gpt2_serve.services.generator.bases import budgeted_bytes
from tests.cuda import DEVICE
from tests.cuda.stand_ins import DryKernels, ImmediateStream
from tests.models import engine_of, tiny_model

pytestmark = pytest.mark.triton

GIB = 1 << 30
SIZES = {
    name: ModelConfig(n_embd=64 * heads, n_head=heads, n_layer=layers)
    for name, heads, layers in (("small", 12, 12), ("medium", 16, 24), ("large", 20, 36), ("XL", 25, 48))
}


@dataclasses.dataclass
class MadeUpCard:
    total: int
    used: int = 0

    def load(self, config, options):
        """Takes the memory that a model of this shape would, and returns its engine."""
        kernels = DryKernels(card_for((9, 0)))
        kernels.device = "cuda:0"  # for the sizing alone: the cache is made on the meta device
        model = types.SimpleNamespace(config=config, kernels=kernels, layers=range(config.n_layer))
        model.forward = model.head = print
        self.used += sizing.weight_bytes(config, "float16", "triton")
        engine = sizing.build_engine(model, options)
        self.used += engine.scheduler.num_blocks * engine.block_bytes
        self.used += sizing.graph_bytes(config, options, "cuda:0")
        return engine


@pytest.fixture
def card(monkeypatch):
    card = MadeUpCard(22 * GIB)  # an L4

    def memory(device):
        return card.total - sizing.CUDA_CONTEXT_BYTES - card.used, card.total

    monkeypatch.setattr(torch.cuda, "mem_get_info", memory)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: card.used)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    return card


@pytest.mark.parametrize("gib", [15, 22, 80])
@pytest.mark.parametrize("size", SIZES)
def test_a_library_leaves_over_half_of_the_card(card, size, gib):
    card.total = gib * GIB
    card.load(SIZES[size], EngineOptions())
    assert sizing.CUDA_CONTEXT_BYTES + card.used < card.total / 2


def test_a_library_takes_a_whole_context_from_a_card_that_is_nearly_full(card):
    card.used = card.total - 5 * GIB - 200 * (1 << 20) - GIB // 2
    assert card.load(SIZES["XL"], EngineOptions()).scheduler.num_blocks == 1024 // 16


def test_a_library_takes_no_more_than_its_batch_can_fill(card):
    scheduler = card.load(SIZES["small"], EngineOptions(max_running_rows=2)).scheduler
    assert (scheduler.num_common_blocks, scheduler.num_blocks) == (2 * 64, (2 + 3) * 64)


def test_a_server_gives_the_rest_of_its_share_to_prefixes(card):
    card.load(SIZES["small"], EngineOptions(max_running_rows=2, fill_device=True))
    assert 0.8 < card.used / card.total < 0.9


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


@pytest.mark.parametrize("gib", [15, 22, 80])
@pytest.mark.parametrize("num_models", [2, 8, 200])
def test_all_the_models_that_fit_the_budget_fit_the_card_with_their_graphs(card, num_models, gib):
    card.total, config = gib * GIB, SIZES["small"]
    shared = SharedDevice(num_models, sizing.default_model_memory("cuda:0", 1))
    options = EngineOptions(fill_device=True, shared=shared)
    each = sizing.model_bytes(config, options, "cuda:0", "triton")
    for _ in range(min(num_models, shared.memory_bytes // each)):
        card.load(config, options)
    assert card.total / 4 < card.used < card.total - sizing.CUDA_CONTEXT_BYTES - sizing.WORKING_BYTES


@pytest.mark.parametrize(
    "option", [{"cuda_graphs": False}, {"kernels": "reference"}, {"precision": "float32"}]
)
def test_a_model_with_no_graphs_is_charged_for_none(card, option):
    assert sizing.graph_bytes(SIZES["small"], EngineOptions(**option), "cuda:0") == 0


def test_a_model_whose_weights_fit_the_budget_is_refused_if_its_graphs_do_not(card):
    default = types.SimpleNamespace(device="cuda:0", kernels="triton", cuda_graphs=True)
    with pytest.raises(StartupError, match="the weights and CUDA graphs of m take"):
        budgeted_bytes("m", SIZES["small"], EngineOptions(), default, 500 << 20)


class Allocations(TorchDispatchMode):
    """Counts the bytes on the meta device that are made under it, and are still held."""

    def __init__(self):
        super().__init__()
        self.held, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if not operation.is_view:
            self.held.update(x.untyped_storage() for x in tree_leaves(result) if x.is_meta)
        self.peak = max(self.peak, self.bytes())
        return result

    def bytes(self):
        return sum(storage.nbytes() for storage in self.held)


@pytest.mark.parametrize("capability", [(7, 5), (9, 0)], ids=str)
def test_graphs_keep_one_buffer_of_logits_and_stay_within_their_estimate(card, monkeypatch, capability):
    oracle = tiny_model(n_layer=1, n_embd=16, n_head=1, vocab_size=50257)
    limits = {"max_running_rows": 64, "max_step_tokens": 256}
    engine = engine_of(oracle, DryKernels(card_for(capability)), **limits)
    engine.kernels.launch = lambda *arguments, **constants: None  # so that it keeps no tensor
    with Allocations() as allocations:
        engine.graphs = StepGraphs(engine, engine.kernels, ImmediateStream(lambda work: (print, work())))
    assert 1 < allocations.bytes() / ((64 + 2 * 8) * 50257 * 4) < 1.1
    monkeypatch.setattr(sizing, "LAUNCHES_BYTES", 0)
    estimate = sizing.graph_bytes(engine.model.config, EngineOptions(**limits), "cuda:0")
    assert estimate / 2 < allocations.peak <= estimate
