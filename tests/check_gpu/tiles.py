"""Times each of GPT-2 small's matmuls with each candidate tile, and compares their bits."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpt2_serve.engine.batch import Floats
from gpt2_serve.engine.kernels.cuda.cards import Tile, best_tile, card_for, card_of
from gpt2_serve.engine.kernels.cuda.kernels import TritonKernels, TritonStep
from gpt2_serve.engine.kernels.cuda.residual import Residual, values_of
from gpt2_serve.engine.kernels.cuda.stream import CudaStream
from gpt2_serve.engine.kernels.folded_head import FoldedHead
from gpt2_serve.engine.kernels.interface import LayerNorm

CANDIDATES = (
    Tile(16, 32, 128, warps=4, stages=5),
    Tile(16, 16, 256, warps=2, stages=4),
    Tile(16, 64, 128, warps=4, stages=4),
    Tile(64, 32, 128, warps=4, stages=4),
    Tile(64, 64, 64, warps=4, stages=4),
    Tile(64, 128, 64, warps=4, stages=4),
    Tile(128, 64, 64, warps=4, stages=4),
    Tile(128, 256, 64, warps=8, stages=3),
)
ROWS = (1, 32, 256, 1024, 4096)
WEIGHT_BYTES = 100 << 20  # read by each timed graph, so that the weights come from memory, as in a step


class Matmul(NamedTuple):
    name: str
    depth: int
    width: int
    epilogue: str  # an activation after a norm, "residual", or "head", which is timed with its norm
    most_rows: int = ROWS[-1]


MATMULS = (
    Matmul("qkv", 768, 2304, "linear"),
    Matmul("attention out", 768, 768, "residual"),
    Matmul("mlp in", 768, 3072, "gelu_new"),
    Matmul("mlp out", 3072, 768, "residual"),
    Matmul("head", 768, 50257, "head", most_rows=1024),
)
REHEARSED = (
    Matmul("mlp in", 16, 16, "gelu_new", most_rows=32),
    Matmul("mlp out", 16, 16, "residual", most_rows=1),
    Matmul("head", 16, 15, "head", most_rows=1),
)


def residual_of(kernels: TritonKernels, x: Floats) -> Residual:
    """Returns an array's rows as the residual stream, by embedding them."""
    rows = torch.arange(len(x), dtype=torch.int32, device=kernels.device)
    stream: Residual = kernels.embedding(x, None)(TritonStep(*[rows] * 6))
    return stream


class Case:
    """One matmul on so many rows, with what each tile has shown there."""

    def __init__(self, matmul: Matmul, layers: list[Any], rows: int, kernels: TritonKernels) -> None:
        self.matmul, self.rows, self._layers = matmul, rows, layers
        self.microseconds: dict[Tile, float] = {}
        adds = matmul.epilogue == "residual"
        self._stream = residual_of(kernels, torch.randn(rows, matmul.width if adds else matmul.depth).numpy())
        self._start = [part.clone() for part in self._stream]
        self._inputs = [torch.randn(rows, matmul.depth, device=kernels.device).half()] if adds else []
        self._expected: Tensor | None = None

    def measure(self, tile: Tile, stream: Any, rounds: int) -> bool:
        """Times the tile that the kernels now have. Returns whether it gave the first tile's bits."""
        replay, result = stream.capture(self._run)
        self.microseconds[tile] = 1e6 * _seconds(replay, stream, rounds) / len(self._layers)
        for part, start in zip(self._stream, self._start, strict=True):  # which replays have added to
            part.copy_(start)
        replay()
        if self._expected is None:
            self._expected = result.clone()
        return torch.equal(result, self._expected)

    def _run(self) -> Tensor:
        for layer in self._layers:
            result = layer(*self._inputs, self._stream)
        return values_of(result)


def sweep(device: str, rounds: int) -> bool:
    """Prints a line for each tile, the card's own first, and then the fastest. Returns whether those ran."""
    make_kernels: Any = TritonKernels
    make_stream: Any = CudaStream
    if device == "cpu":
        stand_ins = import_module("tests.cuda.stand_ins")
        make_kernels, make_stream = stand_ins.InterpretedKernels, stand_ins.ImmediateStream
        card, matmuls, weight_bytes = card_for((9, 0)), [*REHEARSED], 0
    else:
        card, matmuls, weight_bytes = card_of(device), [*MATMULS], WEIGHT_BYTES
    if card.cublas:
        print("This card's matmuls go to cuBLAS, so there are no tiles to try.")
        return True
    kernels = make_kernels(device, replace(card, tiles=card.tiles + CANDIDATES))
    cases = [case for matmul in matmuls for case in _cases(kernels, matmul, weight_bytes)]

    print(
        f"Microseconds a launch, on {' / '.join(map(str, ROWS))} rows. * marks other bits than the first's.\n"
    )
    print(f"| Tile, warps, stages | {' | '.join(m.name for m in matmuls)} |\n{'|---' * (len(matmuls) + 1)}|")
    failed = set()
    for tile in card.tiles + CANDIDATES:
        kernels.tiles = (tile,)
        cells: dict[Matmul, list[str]] = {matmul: [] for matmul in matmuls}
        try:
            for case in cases:
                same = case.measure(tile, make_stream(), rounds)  # a pool of memory ends with its last graph
                cells[case.matmul].append(f"{case.microseconds[tile]:.1f}{'' if same else '*'}")
            print(f"| {_name(tile)} | {' | '.join(' / '.join(cell) for cell in cells.values())} |")
        except Exception as error:  # such as a lack of shared memory
            print(f"| {_name(tile)} | {type(error).__name__}: {' '.join(str(error).split())[:200]} |")
            failed.add(tile)

    print("\n| Matmul | Rows | Chosen | µs | Fastest | µs |\n|---|---|---|---|---|---|")
    for case in cases:
        times, chosen = (
            case.microseconds,
            best_tile(card.tiles, card.multiprocessors, case.rows, case.matmul.width),
        )
        if chosen in times:
            both = (
                f"{_name(tile)} | {times[tile]:.1f}" for tile in (chosen, min(times, key=times.__getitem__))
            )
            print(f"| {case.matmul.name} | {case.rows} | {' | '.join(both)} |")
    return failed.isdisjoint(card.tiles)


def _cases(kernels: TritonKernels, matmul: Matmul, weight_bytes: int) -> list[Case]:
    weight = (torch.randn(matmul.depth, matmul.width) / 50).numpy()
    copies = weight_bytes // (2 * weight.size) + 1
    layers: list[Any]
    if matmul.epilogue == "head":
        layers = [
            kernels.head(FoldedHead(weight, weight[0], weight[:, 0].copy()), 1e-5) for _ in range(copies)
        ]
    elif matmul.epilogue == "residual":
        layers = [kernels.linear(weight, weight[0], "linear") for _ in range(copies)]
    else:
        norm = LayerNorm(1 + weight[:, 0], weight[:, 1], 1e-5)
        layers = [kernels.normed_linear(norm, weight, weight[0], matmul.epilogue) for _ in range(copies)]
    return [Case(matmul, layers, rows, kernels) for rows in ROWS if rows <= matmul.most_rows]


def _seconds(replay: Callable[[], None], stream: Any, rounds: int) -> float:
    """Returns the median time of a replay. Several are queued at once, so that the wait counts for little."""
    times, queued = [], 5 if isinstance(stream, CudaStream) else 1
    for _ in range(1 + rounds):
        began = time.perf_counter()
        for _ in range(queued):
            replay()
        stream.mark()()
        times.append((time.perf_counter() - began) / queued)
    return statistics.median(times[1:])


def _name(tile: Tile) -> str:
    return f"{tile}, {tile.warps}, {tile.stages}"
