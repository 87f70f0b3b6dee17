"""Tokens/s over HTTP on loopback: the graph against llama-server and its own engine, and with options."""

import asyncio
import itertools
import json
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks import llama
from benchmarks.bare_engine import on_cpu, ours
from gpt2_serve.text.vocabulary import load_vocabulary
from tests import workloads
from tests.oracle import NEAR_TIE, NEAR_TIE_OF_PEERS, check, near_tie_in
from tests.servers import memory_gb, running
from tests.workloads import Request, Workload, timed

PAIRS = {"int16": "F16", "int8": "Q8_0"}  # each precision, and llama.cpp's of the same width
BARE, LOOKUP = "gpt2-serve int16, bare engine", ", prompt lookup"
# No reply can complete it, so every request has its full length. Bounded strings have the costliest masks.
PEOPLE = {
    "type": "array",
    "minItems": 100,
    "items": {
        "type": "object",
        "properties": {
            "name": {"type": "string", "maxLength": 30},
            "age": {"type": "integer", "minimum": 0, "maximum": 120},
            "job": {"enum": ["teacher", "farmer", "writer"]},
        },
        "required": ["name", "age", "job"],
        "additionalProperties": False,
    },
}
CROWDS: dict[str, dict[str, Any]] = {
    "plain": {},
    "a JSON schema": {"guided_json": PEOPLE, "ignore_eos": False},
    "no_repeat_ngram_size 3": {"no_repeat_ngram_size": 3},
    "typical_p 0.95": {"typical_p": 0.95},
}

Flags = tuple[str, ...]


@dataclass(frozen=True)
class Result:
    tokens_per_s: float
    first_token_s: float  # the median
    texts: list[str]


async def send(session: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> tuple[str, float]:
    """Returns the text, and how long its start took to arrive."""
    start = time.perf_counter()
    text, first = "", None
    async with session.post(f"{url}/v1/completions", json=body, raise_for_status=True) as response:
        async for line in response.content:
            if (data := line.removeprefix(b"data: ")).startswith(b"{"):
                text += json.loads(data)["choices"][0]["text"]
                first = first or time.perf_counter() - start
    return text, first or 0.0


async def drive(url: str, workload: Workload, tokenizer: Any, **fields: Any) -> Result:
    options = {
        "temperature": workload.temperature,
        "top_p": workload.top_p,
        "stream": True,
        "ignore_eos": True,
    } | fields
    unsent = [
        (i, options | {"prompt": tokenizer.decode(request.prompt), "max_tokens": request.new_tokens})
        for i, request in reversed(list(enumerate(workload.requests)))
    ]
    replies: dict[int, tuple[str, float]] = {}

    async def client(session: aiohttp.ClientSession) -> None:
        while unsent:
            i, body = unsent.pop()
            replies[i] = await send(session, url, body)

    connector = aiohttp.TCPConnector(force_close=True)  # llama-server drops a connection after a stream
    async with aiohttp.ClientSession(
        connector=connector, timeout=aiohttp.ClientTimeout(total=600)
    ) as session:
        start = time.perf_counter()
        await asyncio.gather(*(client(session) for _ in range(workload.clients)))
        seconds = time.perf_counter() - start
    texts, waits = zip(*(replies[i] for i in sorted(replies)), strict=True)
    return Result(workload.new_tokens / seconds, statistics.median(waits), list(texts))


def compare(
    model: str, oracle: Any, tokens: list[int], weights: dict[str, Path], rounds: int
) -> dict[str, dict[str, float]]:
    """Prints and returns each server's tokens/s on each workload. In each round they run one at a time."""
    tokenizer = load_vocabulary(model).tokenizer
    solo, crowd = workloads.solo(tokens), workloads.crowd(tokens)
    loads = solo, workloads.sampled(solo), crowd
    results: defaultdict[str, defaultdict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))

    def run(url: str, workload: Workload) -> Result:
        asyncio.run(drive(url, Workload("warm-up", 2, [Request(tokens[:8], 4)] * 4), tokenizer))
        time.sleep(0.5)
        return asyncio.run(drive(url, workload, tokenizer))

    def measure(name: str, url: str, workload: Workload, near_tie: float = NEAR_TIE) -> None:
        result, found = run(url, workload), results[name][workload.name]
        if not found:
            check(oracle, name, workload, [tokenizer.encode(text).ids for text in result.texts], near_tie)
        found.append(result)
        print(f"{name}, {workload.name}: {result.tokens_per_s:.1f}", flush=True)

    def best(kind: str, workload: Workload, candidates: Iterable[Flags]) -> Flags:
        def speed(flags: Flags) -> float:
            with llama.server(weights[kind], flags, workload) as url:
                return run(url, replace(workload, requests=workload.requests[:16])).tokens_per_s

        return max(candidates, key=speed)

    rivals: list[tuple[str, str, Workload, Flags]] = []
    for kind in llama.KINDS:
        name, flags = f"llama-server {kind}", best(kind, solo, llama.CANDIDATES[:2])
        rivals.append((name, kind, crowd, best(kind, crowd, llama.CANDIDATES)))
        for alone in loads[:2]:
            lookups = (flags + more for more in llama.LOOKUPS)
            rivals += (name, kind, alone, flags), (name + LOOKUP, kind, alone, best(kind, alone, lookups))

    bare = ours(on_cpu(model, "int16", speculation=True))
    for _ in range(rounds):
        for workload in loads:
            speed = workload.new_tokens / timed(partial(bare, workload))
            results[BARE][workload.name].append(Result(speed, math.nan, []))
        for precision, own_kind in PAIRS.items():
            with running(model, precision=precision) as (url, pid):
                time.sleep(5)
                print("Idle: {:.2f} GB PSS, {:.2f} GB summed RSS".format(*memory_gb(pid)), flush=True)
                for workload in loads:
                    measure(f"gpt2-serve {precision}", url, workload, near_tie_in(precision))
            for name, kind, workload, flags in (rival for rival in rivals if rival[1] == own_kind):
                with llama.server(weights[kind], flags, workload) as url:
                    measure(name, url, workload, NEAR_TIE if kind == "F16" else NEAR_TIE_OF_PEERS)
    return _report(results, [workload.name for workload in loads])


def _report(
    results: Mapping[str, Mapping[str, list[Result]]], loads: list[str]
) -> dict[str, dict[str, float]]:
    speeds: dict[str, dict[str, float]] = {load: {} for load in loads}
    print(f"\n| Tokens/s (median first token) | {' | '.join(loads)} |\n{'|---' * (len(loads) + 1)}|")
    for name, row in results.items():
        cells = dict.fromkeys(loads, "")
        for load, found in row.items():
            speeds[load][name] = statistics.median(result.tokens_per_s for result in found)
            wait = statistics.median(result.first_token_s for result in found)
            cells[load] = f"{speeds[load][name]:.0f}" + ("" if name == BARE else f" ({wait:.2f} s)")
        print(f"| {name} | {' | '.join(cells.values())} |")
    print("\n| Workload | Ours | Against | Ratio |\n|---|---|---|---|")
    for precision, own_kind in PAIRS.items():
        wide = [f"llama-server {kind}" for kind, bits in llama.KINDS.items() if bits >= llama.KINDS[own_kind]]
        fields = [wide, [name + LOOKUP for name in wide]]
        if precision == "int16":
            fields.append([BARE])
        for (load, speed), names in itertools.product(speeds.items(), fields):
            if rival := max(speed.keys() & names, key=speed.__getitem__, default=None):
                ratio = speed[f"gpt2-serve {precision}"] / speed[rival]
                print(f"| {load} | gpt2-serve {precision} | {rival} | {ratio:.2f}x |", flush=True)
    return {f"{load}, over HTTP": speed for load, speed in speeds.items()}


def prefix(model: str, tokens: list[int]) -> None:
    """Prints the first token's time for a prompt of 544 tokens: new, and with its first 512 seen before."""
    tokenizer = load_vocabulary(model).tokenizer
    times: list[list[float]] = [[], []]
    with running(model, prefix_cache_bytes=None) as (url, _):
        for start in range(0, 5000, 1000):
            for waits, own in zip(times, (600, 700), strict=True):
                request = Request(tokens[start:][:512] + tokens[start + own :][:32], 1)
                waits.append(
                    asyncio.run(drive(url, Workload("prefix", 1, [request]), tokenizer)).first_token_s
                )
    new, shared = map(statistics.median, times)
    print(f"First token: {new:.3f} s, and {shared:.3f} s with 512 tokens shared: {new / shared:.1f}x sooner")


def constraints(model: str, tokens: list[int], rounds: int) -> None:
    """Prints what a JSON schema, a ban or a filter costs the crowd."""
    tokenizer, speeds = load_vocabulary(model).tokenizer, {name: list[float]() for name in CROWDS}
    with running(model) as (url, _):
        asyncio.run(drive(url, workloads.crowd(tokens, requests=16), tokenizer, **CROWDS["a JSON schema"]))
        for _ in range(rounds):
            for name, fields in CROWDS.items():
                speeds[name].append(
                    asyncio.run(drive(url, workloads.crowd(tokens), tokenizer, **fields)).tokens_per_s
                )
    print("\n| The crowd, over HTTP | Tokens/s | Share of the plain crowd's |\n|---|---|---|")
    for name, found in speeds.items():
        shares = sorted(own / plain for own, plain in zip(found, speeds["plain"], strict=True))
        share = f"{statistics.median(shares):.0%} ({shares[0]:.0%} to {shares[-1]:.0%})"
        print(f"| {name} | {statistics.median(found):.0f} | {share} |")
