"""Runs one timed part of the check: python -m tests.check_gpu.speeds PART DEVICE ROUNDS.

A speed is printed only once transformers, in float32 on the CPU, has agreed with some of what was timed.
"""

import copy
import itertools
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpt2_serve.engine.sizing import EngineOptions
from tests import workloads
from tests.check_gpu.model import random_model, save_with_tokenizer
from tests.oracle import NEAR_TIE, check, greedy_contender
from tests.workloads import Workload, timed

BATCHES = (1, 32, 256)
CROWD = {"cuda": (256, 1536), "cpu": (8, 16)}  # clients and requests
SCORED_CONTEXTS = {"cuda": 64, "cpu": 2}
CHECKED_REQUESTS = 4


class Watched:
    """A generator's thread, which keeps, for the oracle, the outputs of the last round's first requests."""

    def __init__(self, thread: Any) -> None:
        self.info, self.admit, self.close, self._thread = thread.info, thread.admit, thread.close, thread
        self.outputs: list[Any] = []

    def anew(self) -> "Watched":
        self.outputs = []
        return self

    def open(self, *arguments: Any, **options: Any) -> Any:
        stream = self._thread.open(*arguments, **options)
        self.outputs += stream.outputs[: CHECKED_REQUESTS - len(self.outputs)]
        return stream

    def open_scoring(self, request: Any) -> Any:
        stream, self.outputs = self._thread.open_scoring(request)
        return stream, self.outputs


def ours(oracle: Any, device: str, rounds: int, speeds: dict[str, float]) -> bool:
    """Times the generator as it serves: requests arrive one by one, and their text is streamed."""
    from tests.check_gpu import generator  # here, so that a failed import stops no other part

    # Random weights repeat themselves, so speculation would flatter it.
    options = EngineOptions(device, speculation=False)
    with tempfile.TemporaryDirectory() as folder:
        save_with_tokenizer(oracle, Path(folder))
        began = time.perf_counter()
        thread = generator.start(
            Path(folder), replace(options, kernels="reference") if device == "cpu" else options
        )
    info, tiles = thread.info, ", ".join(map(str, getattr(thread.engine.kernels, "tiles", ()))) or "none"
    print(
        f"Started in {time.perf_counter() - began:.0f} s. Kernels: {info.kernels}. Tiles: {tiles}. "
        f"Batch-invariant: {info.batch_invariant}. Graphs: {info.cuda_graphs}. Overlap: {info.overlap}.",
        *info.warnings,
        "\n| gpt2-serve, with text | tokens/s | ms a token, for a client |\n|---|---|---|",
        sep="\n",
    )
    watched, tokens, (clients, requests) = Watched(thread), _tokens(oracle), CROWD[device]
    seeds = itertools.count(1)

    def generate(make: Callable[[list[int]], Workload]) -> str:
        # Each round has new prompts, so the prefix cache does its work and saves none.
        loads = [make(_tokens(oracle, next(seeds))) for _ in range(rounds + 1)]
        workload, unsent = loads[-1], iter(loads)
        speed = _median(lambda: generator.crowd(watched.anew(), next(unsent)), rounds)
        _check(oracle, "gpt2-serve", workload, [output.sequence.generated for output in watched.outputs])
        speeds[workload.name] = speed
        return f"{speed:,.0f} | {1000 * workload.clients / speed:.3f}"

    def score() -> str:
        text = tokens[: SCORED_CONTEXTS[device] * info.context]
        speed = _median(lambda: generator.scoring(watched, text), rounds)
        check_scores(oracle, text[-info.context :], watched.outputs[-1].scores.logprobs)
        return f"{speed:,.0f} | "

    makers = {f"batch {size}": partial(workloads.batch, size=size) for size in BATCHES}
    makers[f"crowd of {clients}"] = partial(workloads.crowd, clients=clients, requests=requests)
    makers["end of context"] = partial(_end_of_context, context=info.context)
    rows: dict[str, Callable[[], str]] = {name: partial(generate, make) for name, make in makers.items()}
    succeeded = print_rows(rows | {"scoring": score})
    thread.stop()
    return succeeded


def peer(oracle: Any, device: str, rounds: int, speeds: dict[str, float], compiled: bool) -> bool:
    """Times transformers' `generate`. On a GPU it compiles its step when its cache is static."""
    # cuDNN builds a plan for each new shape, and keys grow every step.
    torch.backends.cuda.enable_cudnn_sdp(False)
    model = copy.deepcopy(oracle).to(device, torch.float32 if device == "cpu" else torch.float16)
    generate = greedy_contender(model, **{"cache_implementation": "static"} if compiled else {})
    name = f"transformers, {'compiled' if compiled else 'eager'}"
    print(f"| {name}, with no text | tokens/s | gpt2-serve against it |\n|---|---|---|")

    def row(workload: Workload) -> str:
        torch.compiler.reset()  # or a new batch size would get slower code, made for any size
        _check(oracle, name, workload, generate(workload))
        # Each call ends with a copy to the host, which waits for the device.
        speed = _median(lambda: workload.new_tokens / timed(lambda: generate(workload)), rounds)
        return f"{speed:,.0f} | " + (
            f"{speeds[workload.name] / speed:.1f}x" if workload.name in speeds else ""
        )

    tokens = _tokens(oracle)
    return print_rows({f"batch {size}": partial(row, workloads.batch(tokens, size)) for size in BATCHES})


def print_rows(rows: dict[str, Callable[[], str]]) -> bool:
    """Prints each row as it is measured. One that fails stops no other."""
    succeeded = True
    for name, measure in rows.items():
        try:
            print(f"| {name} | {measure()} |")
        except (Exception, SystemExit) as error:  # the oracle raises the second
            print(f"| {name} | FAILED | {type(error).__name__}: {' '.join(str(error).split())[:300]} |")
            succeeded = False
    return succeeded


def check_scores(oracle: Any, ids: list[int], found: np.ndarray) -> None:
    table = oracle(torch.tensor([ids])).logits[0, :-1].log_softmax(dim=1)
    error = abs(table[range(len(table)), ids[1:]].numpy() - found).mean()
    if not error <= NEAR_TIE:
        raise SystemExit(f"gpt2-serve's scores differ from the oracle's by {error:.3f} nats on average")


def _end_of_context(tokens: list[int], context: int) -> Workload:
    """One stream, which generates the last eighth of the context. Its time includes the prompt's."""
    new = context // 8
    return Workload("end of context", 1, [workloads.Request(tokens[: context - new], new)])


def _check(oracle: Any, name: str, workload: Workload, outputs: list[list[int]]) -> None:
    first = replace(workload, requests=workload.requests[:CHECKED_REQUESTS])
    check(oracle, name, first, outputs[: len(first.requests)])


def _median(measure: Callable[[], float], rounds: int) -> float:
    measure()  # to warm up
    return statistics.median(measure() for _ in range(rounds))


def _tokens(oracle: Any, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(oracle.config.vocab_size), k=200_000)


def main(part: str, device: str, rounds: str) -> bool:
    if part == "tiles":
        from tests.check_gpu.tiles import sweep

        return sweep(device, int(rounds))
    kept = Path(tempfile.gettempdir(), "speeds.json")  # the parts share one folder
    speeds = json.loads(kept.read_text()) if kept.exists() else {}
    if part != "ours":
        return peer(random_model(device), device, int(rounds), speeds, compiled=part == "compiled")
    try:
        return ours(random_model(device), device, int(rounds), speeds)
    finally:
        kept.write_text(json.dumps(speeds))


if __name__ == "__main__":
    sys.exit(0 if main(*sys.argv[1:]) else 1)
