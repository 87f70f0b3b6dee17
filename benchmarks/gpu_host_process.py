"""One generator of whichever commit is on the path, for benchmarks.gpu_host. It times what it is asked to.

It reads a line of JSON, [measurement, seed], and answers with one.
"""

import asyncio
import gc
import json
import statistics
import sys
import time
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import uvloop

import gpt2_serve
from benchmarks import traffic, workloads
from gpt2_serve.settings import load_settings
from gpt2_serve.text.vocabulary import load_vocabulary

TURN_S = 2  # at least, since a shared machine's speed changes from one moment to the next
H100_LIMITS = {"max_running_rows": 256, "max_step_tokens": 4096}
# The first release has other names for the modules that are imported by name below.
FIRST_RELEASE = (Path(gpt2_serve.__file__).parent / "worker/worker.py").exists()


def params(max_tokens: int, ignore_eos: bool, **sampling: Any) -> Any:
    if FIRST_RELEASE:
        messages = import_module("gpt2_serve.messages")
        return messages.Options(messages.Sampling(**sampling), max_tokens, ignore_eos=ignore_eos)
    sampling_params = import_module("gpt2_serve.sampling_params")
    return sampling_params.SamplingParams(max_tokens=max_tokens, ignore_eos=ignore_eos, **sampling)


def use_instant_device(text: list[int]) -> None:
    """Makes the generator take its path for a GPU. The checks at start are left out: nothing is computed."""
    import torch

    from benchmarks.instant_device import InstantDevice

    torch.set_num_threads(1)
    gpu: Any = import_module(f"gpt2_serve.engine.{'gpu' if FIRST_RELEASE else 'kernels.cuda'}.load")
    device = torch.device("cpu") if FIRST_RELEASE else "cpu:0"  # "cpu" would take the path for a CPU
    instant = InstantDevice(device, text)
    gpu.triton_kernels = lambda device: instant
    gpu.device_stream, gpu.graph_capture = lambda: instant, lambda: instant.capture
    gpu.check_kernels = gpu.check_graphs = lambda *_: True
    gpu.check_overlap = lambda engine: setattr(engine, "overlap", True)

    def load_engine(checkpoint: Any, options: Any, vocab_size: int) -> Any:
        engine = gpu.load_gpu_engine(checkpoint, device, options, vocab_size)
        engine.warm_up()
        engine.rest = lambda: None  # as on a GPU, which keeps its memory
        return engine

    loader: Any = import_module("gpt2_serve.worker.load" if FIRST_RELEASE else "gpt2_serve.engine.load")
    if FIRST_RELEASE:
        loader.load_engine = load_engine
    else:
        loader.pick_device = lambda name: device


def start(model: str, instant: bool, text: list[int]) -> Any:
    if instant:
        use_instant_device(text)
    settings = load_settings({"model": model, "device": "cpu"} | (H100_LIMITS if instant else {}))
    if not instant:  # what drafts gain depends on the prompt, and would hide a slower step
        settings = settings.model_copy(update={"speculation": False})
    if FIRST_RELEASE:
        thread = import_module("gpt2_serve.worker.worker").Worker(settings)
    else:
        if "models" in type(settings).model_fields:
            pool = import_module("gpt2_serve.services.generator.model_pool").ModelPool(settings)
            thread = traffic.default_of(pool)
        else:
            thread = import_module("gpt2_serve.services.generator.engine_thread").EngineThread(settings)
        import_module("gpt2_serve.machine.heap").freeze()  # as its deployment does
    if instant and (thread.engine.warnings or not thread.engine.graphs):
        raise SystemExit(f"The stand-in device did not get the fastest path: {thread.engine.warnings}")
    return thread


def speed(thread: Any, name: str, tokens: list[int]) -> float:
    """Returns the tokens a second of the named measurement."""
    if name == "crowd of 256":
        return traffic.crowd(thread, workloads.crowd(tokens, clients=256, requests=1536), params)
    if name == "penalty":
        return traffic.crowd(thread, workloads.batch(tokens, 256), params, repetition_penalty=1.2)
    if name == "long scoring":
        return traffic.scoring(thread, tokens[: 64 * 1024])
    if name == "scoring":
        return traffic.scoring(thread, tokens[:1024])
    if name == "crowd":
        return traffic.crowd(thread, workloads.crowd(tokens, requests=24), params)
    return traffic.crowd(thread, workloads.batch(tokens, int(name.removeprefix("batch "))), params)


def measure(thread: Any, name: str, text: list[int], seed: int) -> dict[str, float]:
    """Repeats a measurement until it has run for a turn, on prompts that have never been seen."""
    engine, times = thread.engine, [0.0, 0.0]  # and then each garbage collection's start and end

    def note(phase: str, info: dict[str, int]) -> None:
        times.append(time.thread_time())

    steps, engine.kernels.eager_steps = engine.counters.steps, 0
    draw, speeds, ends = np.random.default_rng(seed), [], time.perf_counter() + TURN_S
    while time.perf_counter() < ends:
        tokens = draw.choice(text, 200_000).tolist()
        gc.collect(1)  # ages that list, which is no work of the generator's
        gc.callbacks.append(note)
        speeds.append(speed(thread, name, tokens))
        gc.callbacks.remove(note)
    return {
        "speed": statistics.harmonic_mean(speeds),
        "graphs": 1 - engine.kernels.eager_steps / (engine.counters.steps - steps),
        "pause": max(end - began for began, end in zip(times[::2], times[1::2], strict=False)),
    }


def main(tree: str, model: str, device: str) -> None:
    if Path(gpt2_serve.__file__).resolve().parent.parent != Path(tree).resolve():
        raise SystemExit(f"{gpt2_serve.__file__} was imported, and not the package in {tree}")
    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())  # as Ray does in each replica
    docs = sorted((Path(__file__).resolve().parent.parent / "docs").glob("*.md"))
    english = "".join(path.read_text(encoding="utf-8") for path in docs)
    text = load_vocabulary(model).tokenizer.encode(english).ids
    thread = start(model, device == "instant", text)
    print("{}", flush=True)
    for line in sys.stdin:
        name, seed = json.loads(line)
        print(json.dumps(measure(thread, name, text, seed)), flush=True)
    thread.stop()
    gc.unfreeze()  # or Triton's bindings report, at exit, all that was frozen as leaked


if __name__ == "__main__":
    main(*sys.argv[1:])
