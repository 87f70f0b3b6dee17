"""The time to a first score against transformers', and to a ready server against an empty application's."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from typing import NamedTuple

from tests.servers import OURS, running

AGREEMENT = 0.02  # nats, over the whole sentence
EMPTY = [sys.executable, "-m", "benchmarks.empty_graph"]


class FirstScore(NamedTuple):
    seconds: float
    peak_mb: float
    logprob: float


def first_score(library: str, model: str) -> FirstScore:
    """Times a new process from its start until it prints its score."""
    command, start = [sys.executable, "-m", "benchmarks.first_score", library, model], time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        logprob, peak_kib = map(float, process.stdout.readline().split())
        return FirstScore(time.perf_counter() - start, peak_kib * 1024 / 1e6, logprob)


def seconds_to_ready(command: list[str], model: str) -> float:
    start = time.perf_counter()
    with running(model, command, cache_bytes=None, prefix_cache_bytes=None):
        return time.perf_counter() - start


def compare_first_scores(model: str, rounds: int) -> None:
    libraries = "LLM", "transformers"
    _, *runs = [[first_score(library, model) for library in libraries] for _ in range(rounds + 1)]
    ours, theirs = (
        FirstScore(*map(statistics.median, zip(*own, strict=True))) for own in zip(*runs, strict=True)
    )
    if abs(ours.logprob - theirs.logprob) > AGREEMENT:
        raise SystemExit(f"LLM gives {ours.logprob}, and transformers {theirs.logprob}")
    for library, found in zip(libraries, (ours, theirs), strict=True):
        print(f"first score, {library}: {found.seconds:.2f} s, peak {found.peak_mb:.0f} MB")
    time_ratio, memory_ratio = ours.seconds / theirs.seconds, ours.peak_mb / theirs.peak_mb
    print(f"ratio: {time_ratio:.2f} of the time, {memory_ratio:.2f} of the memory")


def compare_starts(model: str, rounds: int) -> None:
    _, *runs = [[seconds_to_ready(command, model) for command in (OURS, EMPTY)] for _ in range(rounds + 1)]
    ours, empty = map(statistics.median, zip(*runs, strict=True))
    print(f"ready, gpt2-serve start: {ours:.1f} s\nready, an empty Serve application: {empty:.1f} s")
    print(f"ratio: {ours / empty:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--rounds", type=int, default=5, help="after one that warms the disk caches")
    parser.add_argument("--only", choices=["score", "server"])
    args = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if args.only != "server":
        compare_first_scores(args.model, args.rounds)
    if args.only != "score":
        compare_starts(args.model, args.rounds)


if __name__ == "__main__":
    main()
