"""Starts a generator as a replica does, and sends it requests as the server does, with no server."""

import asyncio
import atexit
import gc
import sys
import time
from dataclasses import asdict, fields
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from gpt2_serve.engine.sizing import EngineOptions
from gpt2_serve.machine import heap
from gpt2_serve.messages import Generation, Prompt, ScoreQuery, Window
from gpt2_serve.sampling_params import SamplingParams
from gpt2_serve.services.generator.model_pool import ModelPool
from tests.workloads import Workload

SETTINGS = {field.name for field in fields(EngineOptions)} - {"fill_device", "shared"}


def start(folder: Path, options: EngineOptions) -> Any:
    """Returns the model and its thread as one object. `Settings` itself would need pydantic."""
    settings: Any = SimpleNamespace(
        model=str(folder),
        names=("model",),
        models={},
        model_dir=None,
        has_other_models=False,
        device=options.device,
        gpus_per_replica=options.gpus_per_replica,
        model_memory_bytes=None,
        work_timeout_s=None,
        revision=None,
        tokenizer=None,
        base_model=None,
        base_revision=None,
        max_model_len=None,
        generation_config="none",
        chat_template=None,
        max_waiting_rows=sys.maxsize,
        max_waiting_tokens=sys.maxsize,
        model_dump=lambda include: {k: v for k, v in asdict(options).items() if k in SETTINGS},
    )
    pool = ModelPool(settings)
    heap.freeze()
    atexit.register(gc.unfreeze)  # or Triton reports leaks at exit
    model, thread = pool.default, pool.thread
    parts = {name: getattr(model, name) for name in ("engine", "info", "open", "open_scoring")}
    return SimpleNamespace(**parts, admit=thread.admit, close=thread.close, stop=pool.stop)


def crowd(thread: Any, workload: Workload, **sampling: Any) -> float:
    """Returns a generator's new tokens a second. A client sends its next request when its last ends."""
    sampling |= {"temperature": workload.temperature, "top_p": workload.top_p}
    generations = [
        Generation(
            (Prompt(tuple(r.prompt), i),),
            SamplingParams(max_tokens=r.new_tokens, ignore_eos=True, **sampling),
        )
        for i, r in enumerate(workload.requests)
    ]
    unsent, tokens, characters = iter(generations), 0, 0

    async def client() -> None:
        nonlocal tokens, characters
        for generation in unsent:
            thread.admit([stream := thread.open(generation, incremental=True)])
            try:
                async for chunks in stream.read():
                    for chunk in chunks:
                        tokens += chunk.num_tokens
                        characters += len(chunk.text)
            finally:
                thread.close(stream)

    async def clients() -> float:
        began = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(workload.clients)))
        return time.perf_counter() - began

    seconds = asyncio.run(clients())
    if tokens != workload.new_tokens or characters < tokens:
        raise RuntimeError(f"{workload.new_tokens} tokens came as {tokens}, in {characters} characters")
    return tokens / seconds


def scoring(thread: Any, tokens: list[int]) -> float:
    """Returns a generator's scored tokens a second, over whole contexts of the given tokens."""
    context = thread.info.context
    whole = np.array(tokens[: len(tokens) // context * context], np.int32).reshape(-1, context)
    request = ScoreQuery(tuple(Window(ids, 1) for ids in whole))

    async def score() -> float:
        began = time.perf_counter()
        stream, windows = thread.open_scoring(request)
        thread.admit([stream])
        try:
            async for _ in stream.read():
                pass
        finally:
            thread.close(stream)
        seconds = time.perf_counter() - began
        scored = sum(len(window.scores.logprobs) for window in windows)
        if scored != len(whole) * (context - 1):
            raise RuntimeError(f"{len(whole)} contexts gave {scored} scores")
        return scored / seconds

    return asyncio.run(score())
