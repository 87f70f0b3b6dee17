"""Runs a workload on the engine alone, with no tokenizer, generator or server round it."""

from collections.abc import Iterator

import torch

from gpt2_serve.engine.engine import Engine
from gpt2_serve.engine.load import load_engine
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.engine.sizing import EngineOptions
from gpt2_serve.models.checkpoint import read_checkpoint
from gpt2_serve.models.saved_model import find_model
from gpt2_serve.sampling_params import SamplingParams
from tests.workloads import Contender, Workload


def on_cpu(model: str, precision: str, speculation: bool = False) -> Engine:
    threads = torch.get_num_threads()
    options = EngineOptions("cpu", precision, threads=threads, prefix_cache_bytes=0, speculation=speculation)
    engine = load_engine(read_checkpoint(find_model(model)), options)
    engine.make_draft()  # as a server does after its first request
    return engine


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
