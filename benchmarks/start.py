"""The time to a first score against transformers', and to a ready server against an empty application's.

The processes that it times run this file too, with --child. So its heavy imports are inside functions.
"""

import argparse
import contextlib
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from tests.servers import OURS, running

AGREEMENT = 0.02  # nats, over the whole sentence
CHILD = [sys.executable, "-m", "benchmarks.start", "--child"]
TEXT = "The cat sat on the mat."


class FirstScore(NamedTuple):
    seconds: float
    peak_mb: float
    logprob: float


def score_with_llm(model: str) -> float:
    from gpt2_serve import LLM

    return LLM(model).score(TEXT)[0].logprob


def score_with_transformers(model: str) -> float:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = tokenizer(tokenizer.bos_token + TEXT, return_tensors="pt").input_ids
    with torch.inference_mode():
        loss = AutoModelForCausalLM.from_pretrained(model)(ids, labels=ids).loss
    return float(-loss * (ids.shape[1] - 1))


LIBRARIES = {"LLM": score_with_llm, "transformers": score_with_transformers}


def print_first_score(library: str, model: str) -> None:
    logprob = LIBRARIES[library](model)
    # Not from getrusage, whose peak starts from that of the parent process.
    (peak_kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    print(logprob, peak_kib, flush=True)


def serve_nothing(port: int) -> None:
    """Serves one deployment that does nothing, with workers started as Ray starts them."""
    from gpt2_serve.cluster.private_home import isolate

    isolate()
    from ray import serve

    from gpt2_serve.cluster.local import local_cluster

    @serve.deployment
    class Empty:
        async def __call__(self) -> str:
            return ""

    with contextlib.suppress(KeyboardInterrupt), local_cluster(fork_workers=False):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        serve.run(Empty.bind())  # type: ignore[attr-defined]
        print("Ready at", port, flush=True)
        signal.pause()


def first_score(library: str, model: str) -> FirstScore:
    """Times a new process from its start until it prints its score."""
    command, start = [*CHILD, library, "--model", model], time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        logprob, peak_kib = map(float, process.stdout.readline().split())
        return FirstScore(time.perf_counter() - start, peak_kib * 1024 / 1e6, logprob)


def seconds_to_ready(command: list[str], model: str) -> float:
    start = time.perf_counter()
    with running(model, command, cache_bytes=None, prefix_cache_bytes=None):
        return time.perf_counter() - start


def compare_first_scores(model: str, rounds: int) -> None:
    _, *runs = [[first_score(library, model) for library in LIBRARIES] for _ in range(rounds + 1)]
    ours, theirs = (
        FirstScore(*map(statistics.median, zip(*own, strict=True))) for own in zip(*runs, strict=True)
    )
    if abs(ours.logprob - theirs.logprob) > AGREEMENT:
        raise SystemExit(f"LLM gives {ours.logprob}, and transformers {theirs.logprob}")
    for library, found in zip(LIBRARIES, (ours, theirs), strict=True):
        print(f"first score, {library}: {found.seconds:.2f} s, peak {found.peak_mb:.0f} MB")
    time_ratio, memory_ratio = ours.seconds / theirs.seconds, ours.peak_mb / theirs.peak_mb
    print(f"ratio: {time_ratio:.2f} of the time, {memory_ratio:.2f} of the memory")


def compare_starts(model: str, rounds: int) -> None:
    commands = OURS, [*CHILD, "empty"]
    _, *runs = [[seconds_to_ready(command, model) for command in commands] for _ in range(rounds + 1)]
    ours, empty = map(statistics.median, zip(*runs, strict=True))
    print(f"ready, gpt2-serve start: {ours:.1f} s\nready, an empty Serve application: {empty:.1f} s")
    print(f"ratio: {ours / empty:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--rounds", type=int, default=5, help="after one that warms the disk caches")
    parser.add_argument("--only", choices=["score", "server"])
    parser.add_argument("--child", choices=[*LIBRARIES, "empty"], help=argparse.SUPPRESS)
    parser.add_argument("--port", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if args.child == "empty":
        return serve_nothing(args.port)
    if args.child:
        return print_first_score(args.child, args.model)
    if args.only != "server":
        compare_first_scores(args.model, args.rounds)
    if args.only != "score":
        compare_starts(args.model, args.rounds)


if __name__ == "__main__":
    main()
