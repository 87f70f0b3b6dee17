"""Generation in process, by the engine and by transformers, behind one signature."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from benchmarks.workloads import Workload
from gpt2_serve.engine.engine import Engine
from gpt2_serve.engine.load import load_engine
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.engine.sizing import EngineOptions
from gpt2_serve.models.checkpoint import open_checkpoint
from gpt2_serve.sampling_params import SamplingParams

Contender = Callable[[Workload], list[list[int]]]


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def on_cpu(model: str, precision: str, speculation: bool = False) -> Engine:
    threads = torch.get_num_threads()
    options = EngineOptions("cpu", precision, threads=threads, prefix_cache_bytes=0, speculation=speculation)
    return load_engine(open_checkpoint(model), options)


def steps(engine: Engine, workload: Workload) -> Iterator[list[Sequence]]:
    """Runs a workload as its clients would send it, and yields all its sequences after each step."""
    sampling = SamplingParams(workload.temperature, top_p=workload.top_p)
    sequences = [Sequence(list(r.prompt), r.new_tokens, sampling, i) for i, r in enumerate(workload.requests)]
    waiting, free_clients = sequences[::-1], workload.clients
    while waiting or not engine.idle:
        for _ in range(min(free_clients, len(waiting))):
            engine.add([waiting.pop()])
        free_clients = sum(sequence.done for sequence in engine.step())
        yield sequences


def ours(engine: Engine) -> Contender:
    def generate(workload: Workload) -> list[list[int]]:
        *_, sequences = steps(engine, workload)
        return [sequence.generated for sequence in sequences]

    return generate


def in_batches(generate: Contender) -> Contender:
    """Lets a contender that takes one batch run a workload with more requests than clients."""

    def run(workload: Workload) -> list[list[int]]:
        size, requests = workload.clients, workload.requests
        batches = (replace(workload, requests=requests[i : i + size]) for i in range(0, len(requests), size))
        return [output for batch in batches for output in generate(batch)]

    return run


def transformers(model: Any, **options: Any) -> Contender:
    def generate(workload: Workload) -> list[list[int]]:
        ids = torch.tensor([request.prompt for request in workload.requests], device=model.device)
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=workload.requests[0].new_tokens,
            do_sample=False,
            eos_token_id=None,
            **options,
        )
        tokens: list[list[int]] = output[:, ids.shape[1] :].tolist()
        return tokens

    return generate
