"""The queue over HTTP: a large file's time and memory, and a live request's wait beside a backlog."""

import asyncio
import contextlib
import hashlib
import itertools
import json
import statistics
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from typing import IO, Any

import aiohttp
import httpx
import psutil

from benchmarks.serving import send
from benchmarks.text import parser_with_text, read_tokens
from gpt2_serve.text.vocabulary import load_vocabulary
from tests.hardware import describe
from tests.servers import running

Body = dict[str, Any]

PROMPT_TOKENS = NEW_TOKENS = 16
PROMPTS = 512  # which the backlog repeats


@contextlib.contextmanager
def batch_file(bodies: Iterable[Body]) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as file:
        for i, body in enumerate(bodies):
            line = {"custom_id": str(i), "method": "POST", "url": "/v1/completions", "body": body}
            file.write(json.dumps(line).encode() + b"\n")
        file.seek(0)
        yield file


def upload(http: httpx.Client, file: IO[bytes]) -> str:
    reply = http.post("/v1/files", data={"purpose": "batch"}, files={"file": ("benchmark.jsonl", file)})
    return str(reply.raise_for_status().json()["id"])


def create(http: httpx.Client, file_id: str) -> str:
    reply = http.post("/v1/batches", json={"input_file_id": file_id, "endpoint": "/v1/completions"})
    return f"/v1/batches/{reply.raise_for_status().json()['id']}"


def ended(http: httpx.Client, path: str) -> Any:
    while (batch := http.get(path).raise_for_status().json())["status"] not in ("completed", "cancelled"):
        time.sleep(0.25)
    return batch


def download(http: httpx.Client, file_id: str) -> Iterator[bytes]:
    with http.stream("GET", f"/v1/files/{file_id}/content") as reply:
        yield from reply.raise_for_status().iter_bytes()


def digest(parts: Iterable[bytes]) -> bytes:
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(part)
    return hashed.digest()


@contextlib.contextmanager
def memory_growth(pid: int) -> Iterator[list[int]]:
    """Samples of how far the server's memory has risen. Several processes map Ray's store: it counts once."""
    processes = psutil.Process(pid).children(recursive=True)
    before = {process: process.memory_info() for process in processes}
    samples, done = [0], threading.Event()

    def sample() -> None:
        while not done.wait(0.05):
            private = shared = 0
            for process, old in before.items():
                with contextlib.suppress(psutil.NoSuchProcess):
                    new = process.memory_info()
                    private += max((new.rss - new.shared) - (old.rss - old.shared), 0)
                    shared = max(shared, new.shared - old.shared)
            samples.append(private + shared)

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield samples
    finally:
        done.set()


def large_file(http: httpx.Client, growth: list[int], lines: int, line_bytes: int) -> str:
    """Each line names a model that is not served, so it goes through the queue and costs no model time."""
    body = {"model": "another", "prompt": "word " * (line_bytes // 5 - 25)}
    with batch_file([body] * lines) as file:
        sent, size = digest(file), file.tell()
        file.seek(0)
        times = [time.perf_counter()]
        file_id = upload(http, file)
        times.append(time.perf_counter())
        batch = ended(http, create(http, file_id))
        times.append(time.perf_counter())
        received = digest(download(http, file_id))
        results = sum(part.count(b"\n") for part in download(http, batch["error_file_id"]))
        times.append(time.perf_counter())
    if received != sent or results != lines:
        raise SystemExit(f"The file came back changed, or with {results} results for {lines} lines.")
    stages = " | ".join(f"{end - start:.1f} s" for start, end in itertools.pairwise(times))
    each_us = (times[-1] - times[0]) / lines * 1e6
    return f"| {lines:,} | {size / 1e6:.0f} MB | {stages} | {each_us:.0f} µs | {max(growth) / 1e6:.0f} MB |"


async def first_token_s(url: str, bodies: list[Body]) -> list[float]:
    waits = []
    async with aiohttp.ClientSession() as session:
        for body in bodies:
            await asyncio.sleep(0.4)  # so that queued work has the generator again when each arrives
            waits.append((await send(session, url, body | {"stream": True, "max_tokens": 2}))[1])
    return waits


def main() -> None:
    parser = parser_with_text(__doc__)
    parser.add_argument("--lines", type=int, default=50_000, help="of the large file")
    parser.add_argument("--line-bytes", type=int, default=3900, help="the default nearly fills 200 MB")
    parser.add_argument("--probes", type=int, default=21, help="live requests whose first token is timed")
    args = parser.parse_args()
    tokens = read_tokens(args.text, args.model, PROMPT_TOKENS * PROMPTS)
    decode = load_vocabulary(args.model).tokenizer.decode
    options = {"max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
    bodies = [
        options | {"prompt": decode(tokens[start : start + PROMPT_TOKENS])}
        for start in range(0, len(tokens), PROMPT_TOKENS)
    ]

    print(f"{args.model} on {describe()}\n")
    with (
        running(args.model, database_url="") as (url, pid),  # never the queue that the environment names
        httpx.Client(base_url=url, timeout=300, trust_env=False) as http,
    ):
        with batch_file(bodies[:8]) as file:  # to warm up
            ended(http, create(http, upload(http, file)))
        print(
            "| Lines | File | Upload | Batch | Download | For each line | Extra memory |\n" + "|---" * 7 + "|"
        )
        with memory_growth(pid) as growth:  # from before both, or what the first kept would go uncounted
            for lines in (args.lines // 4, args.lines):
                print(large_file(http, growth, lines, args.line_bytes), flush=True)

        probes = bodies[: args.probes]
        idle = asyncio.run(first_token_s(url, probes))
        with batch_file(bodies * (10_000 // len(bodies) + 1)) as file:
            path = create(http, upload(http, file))
        while not http.get(path).json()["request_counts"]["completed"]:
            time.sleep(0.25)
        busy = asyncio.run(first_token_s(url, probes))
        http.post(f"{path}/cancel").raise_for_status()  # a 409 if the backlog had run out
        print(
            f"\nFirst token: median {statistics.median(idle) * 1000:.0f} ms idle and "
            f"{statistics.median(busy) * 1000:.0f} ms under a backlog, a ratio of "
            f"{statistics.median(busy) / statistics.median(idle):.2f}; worst {max(busy) * 1000:.0f} ms"
        )


if __name__ == "__main__":
    main()
