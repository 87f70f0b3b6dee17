"""How near the engine is to the machine's ceilings: PyTorch's speed at reading memory and multiplying."""

import statistics
import timeit

import torch

from benchmarks.bare_engine import on_cpu
from gpt2_serve.engine.engine import Engine
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.sampling_params import SamplingParams
from tests.workloads import timed


def read_gb_per_s() -> float:
    values = torch.ones(1 << 28)
    return values.nbytes / min(timeit.repeat(values.sum, number=1, repeat=10)) / 1e9


def gflop_per_s() -> float:
    size = 2048
    matrix = torch.rand(size, size)
    return 2 * size**3 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=10)) / 1e9


def decode_seconds(engine: Engine, prompt: list[int]) -> float:
    """The median of the steps that follow a prompt."""
    engine.add([sequence := Sequence(prompt, 20, SamplingParams(temperature=0))])
    while not sequence.num_generated:
        engine.step()
    return statistics.median(timed(engine.step) for _ in range(19))


def report(model: str, tokens: list[int]) -> None:
    engine = on_cpu(model, "int16")
    config = engine.model.config
    body = config.n_layer * config.n_embd * (4 * config.n_embd + 2 * config.inner_dim)
    early, late = (min(decode_seconds(engine, tokens[:count]) for _ in range(3)) for count in (22, 990))
    prefill = min(timed(lambda: engine.run([Sequence(tokens[:256], 1)])) for _ in range(5))
    # Of the last layer, a prompt needs only the queries, keys and values.
    multiplied = body - body // config.n_layer + 3 * config.n_embd**2
    gb, gflop = (
        2 * (body + config.n_embd * config.vocab_size) / early / 1e9,
        2 * 256 * multiplied / prefill / 1e9,
    )
    most_gb, most_gflop = read_gb_per_s(), gflop_per_s()
    print(f"Position 32: {1000 * early:.1f} ms; 1,000: {1000 * late:.1f} ms; {late / early:.2f}x")
    print(f"Batch 1 reads {gb:.1f} GB/s, {gb / most_gb:.0%} of PyTorch's best read, {most_gb:.1f}")
    print(f"Prefill: {gflop:.0f} GOP/s, {gflop / most_gflop:.0%} of its float32 matmul, {most_gflop:.0f}")
