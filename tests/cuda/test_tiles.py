"""The choice of a matmul's tile, each tile's sums, and the check at start that admits a tile."""

import dataclasses
import math
from functools import partial

import numpy as np
import pytest
import torch

from gpt2_serve.engine.kernels.cuda import load
from gpt2_serve.engine.kernels.cuda.cards import TENSOR_CORE_TILES, Tile, best_tile, card_for, grid_for
from gpt2_serve.engine.kernels.cuda.residual import values_of
from gpt2_serve.engine.kernels.folded_head import FoldedHead
from gpt2_serve.engine.kernels.interface import LayerNorm
from gpt2_serve.engine.kernels.reference import ACTIVATIONS, ReferenceKernels
from gpt2_serve.engine.sizing import EngineOptions
from gpt2_serve.errors import StartupError
from tests.check_gpu.tiles import residual_of
from tests.cuda import DEVICE
from tests.cuda.stand_ins import DryKernels, ImmediateStream, kernels_here
from tests.cuda.test_graphs import capture_dry, with_graphs
from tests.models import checkpoint_of, engine_of, tiny_model

pytestmark = pytest.mark.triton

H100 = card_for((9, 0))


@pytest.mark.parametrize("rows", [32, 256, 1024, 4096])
@pytest.mark.parametrize("columns", [768, 2304, 3072, 50272])
def test_a_matmul_of_gpt2_has_a_program_for_most_of_an_h100s_multiprocessors(rows, columns):
    tile = best_tile(H100.tiles, H100.multiprocessors, rows, columns)
    assert math.prod(grid_for(tile, rows, columns)) > H100.multiprocessors / 2
    assert rows < 4096 or tile == H100.tiles[-1]


@pytest.mark.parametrize("tile", TENSOR_CORE_TILES, ids=str)
def test_each_tile_multiplies_with_every_epilogue(tile):
    rows, depth, width = tile.rows + 3, 150, tile.columns + 5
    random = np.random.default_rng(0)
    weight, bias, shift, gain, x, residual = (
        random.normal(size=shape).astype(np.float32) / 4
        for shape in ((depth, width), width, depth, depth, (rows, depth), (rows, width))
    )

    def results(kernels, given, stream_of):
        plain, *gelus = (kernels.linear(weight, bias, name) for name in ("linear", "gelu_new", "gelu"))
        normed = kernels.normed_linear(LayerNorm(gain, shift, 1e-5), weight, bias, "linear")(stream_of(x))
        logits = kernels.head(FoldedHead(weight, bias, shift), 1e-5)(stream_of(x))[:, :width]
        added = values_of(plain(given, stream_of(residual)))
        return torch.stack([plain(given), *(gelu(given) for gelu in gelus), normed, added, logits])

    kernels, reference = kernels_here(), ReferenceKernels(DEVICE, "float32")
    kernels.tiles = (tile,)
    expected = results(reference, reference.upload(x), reference.upload)
    found = results(kernels, reference.upload(x).half(), partial(residual_of, kernels))
    torch.testing.assert_close(found, expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("activation", ["gelu_new", "gelu"])
def test_each_gelu_is_its_own_formula(activation):
    """Below zero, float16 is fine enough to tell one from the other."""
    x = torch.linspace(-4, 4, 256, device=DEVICE).half().view(16, 16)
    found = kernels_here().linear(np.eye(16, dtype=np.float32), np.zeros(16, np.float32), activation)(x)
    torch.testing.assert_close(found.float(), ACTIVATIONS[activation](x.float()), atol=2e-6, rtol=1e-3)


@pytest.mark.parametrize("activation", ["gelu_new", "gelu"])
def test_no_graph_needs_a_binary_that_the_check_has_not_compiled(activation):
    def binaries():
        launches, kernels.launches = kernels.launches, []
        return {  # with each size and type that the compiler is told of
            (kernel, repr(constants), *arguments[5:8])
            for kernel, arguments, constants in launches
            if kernel.fn.__name__.startswith("matmul")
        }

    kernels = DryKernels(card_for((9, 0), multiprocessors=4))  # so few that a small model takes every tile
    kernels.read = lambda logits: np.zeros(logits.shape)
    oracle = tiny_model(n_layer=1, n_embd=136, n_head=2, n_inner=250, activation_function=activation)
    engine = engine_of(oracle, kernels, max_running_rows=16, max_step_tokens=512)
    kernels.tiles = H100.tiles[:1]
    assert load.add_matching_tiles(engine.model, kernels, H100.tiles[1:]) == {}
    checked = binaries()
    with_graphs(engine, ImmediateStream(capture_dry))
    taken = {constants["ROWS"] for _, _, constants in kernels.launches if "ROWS" in constants}
    assert taken == {tile.rows for tile in H100.tiles}
    assert binaries() <= checked


def one_bit_off(out):
    if out.dtype == torch.float32:
        out[-1].copy_(out[-1].nextafter(out[-1] + 1))


def raising(message):
    def fault(out):
        raise RuntimeError(message)

    return fault


@pytest.fixture
def start(monkeypatch):
    """Loads with two tiles, of which the second has a fault. Returns how many it kept, and the warnings."""
    checkpoint = checkpoint_of(
        tiny_model(n_layer=1, n_embd=16, n_head=1, n_inner=16, vocab_size=16, n_positions=8)
    )
    # They differ in nothing that the interpreter sees, since its sums are NumPy's and depend on the shape.
    tiles = Tile(16, 16, 16, warps=2, stages=2), Tile(16, 16, 16, warps=2, stages=3)

    def load_with(fault):
        kernels = type(kernels_here())(DEVICE, dataclasses.replace(H100, tiles=tiles, key_tile=16))
        launch = kernels.launch

        def launch_badly(kernel, grid, *arguments, **constants):
            launch(kernel, grid, *arguments, **constants)
            if constants.get("num_stages") == 3:
                fault(arguments[3])

        kernels.launch = launch_badly
        monkeypatch.setattr(load, "triton_kernels", lambda device: kernels)
        options = EngineOptions(max_running_rows=1, max_step_tokens=2, cuda_graphs=False)
        engine = load.load_gpu_engine(checkpoint, str(DEVICE), options, None)
        assert engine.kernels is kernels
        return len(kernels.tiles), " ".join(warning for warning in engine.warnings if "tile" in warning)

    return load_with


def test_a_tile_with_the_same_bits_is_used(start):
    assert start(lambda out: None) == (2, "")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(one_bit_off, "it gives other bits"), (raising("out of resource: shared memory"), "shared memory")],
    ids=["one bit off", "does not fit"],
)
def test_a_bad_tile_is_left_out_with_a_warning(start, fault, cause):
    count, warning = start(fault)
    assert count == 1
    assert "without their 16x16x16 tile" in warning
    assert cause in warning


def test_a_lack_of_memory_drops_no_tile(start):
    with pytest.raises(StartupError, match="too little memory is free"):
        start(raising("CUDA out of memory. Tried to allocate 20.00 MiB."))


def test_a_cuda_error_in_a_tile_stops_the_start(start):
    with pytest.raises(StartupError, match=r"illegal instruction.*kernels: reference"):
        start(raising("CUDA error: an illegal instruction was encountered"))
