"""Short completions a second through the whole graph, on a model so small that the messages are the cost.

Each tree is a checkout of this project, and runs its own server. The servers take turns.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp

from tests.oracle import save_random_model
from tests.servers import OURS, running


class Workload(NamedTuple):
    options: dict[str, Any]
    seconds: float  # of one server's turn


SHAPE = {"n_layer": 1, "n_embd": 8, "n_head": 1, "n_positions": 64}
CLIENTS = 64
NEW_TOKENS = 8
WARM_UP_S = 1.5
WORKLOADS = {
    "short completions": Workload({}, 3),
    "short completions, seeded": Workload({"seed": 1}, 1.5),  # each misses the cache, and is stored
    "short completions, streamed": Workload({"stream": True, "stream_options": {"include_usage": True}}, 1.5),
}
# One generator with one core, as beside a GPU. The caches have their defaults.
SETTINGS = {"threads": 1, "max_replicas": 1, "cache_bytes": None, "prefix_cache_bytes": None}


@contextlib.contextmanager
def serving(tree: Path, model: Path) -> Iterator[tuple[str, int]]:
    """Yields the URL and the process id of a server whose every process imports the tree's own code."""
    variables = {"PYTHONPATH": str(tree.resolve()), "HF_HUB_OFFLINE": "1"}
    with running(str(model), OURS, tree, variables, **SETTINGS) as server:
        yield server


async def complete(session: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> str:
    """Returns a reply's text, and raises unless all its tokens were generated for this request."""
    async with session.post(f"{url}/v1/completions", json=body, raise_for_status=True) as response:
        content = await response.read()
    if body.get("stream"):
        parts = [json.loads(line[6:]) for line in content.split(b"\n\n") if line.startswith(b"data: {")]
    else:
        parts = [json.loads(content)]
    cache = "MISS" if "seed" in body else "BYPASS"
    if (
        parts[-1].get("usage", {}).get("completion_tokens") != NEW_TOKENS
        or response.headers["X-Cache"] != cache
    ):
        raise SystemExit(f"{url} gave a wrong reply, with X-Cache {response.headers['X-Cache']}: {content!r}")
    return "".join(choice["text"] for part in parts for choice in part["choices"])


async def drive(
    url: str, options: dict[str, Any], turn: int, seconds: float, clients: int = CLIENTS
) -> tuple[float, dict[int, str]]:
    """Sends the turn's own prompts in a closed loop. Returns the completions a second, and the texts.

    The clients start no request after `seconds`, and the clock runs until the last has its reply.
    """
    numbers = itertools.count()
    texts: dict[int, str] = {}

    async def client(session: aiohttp.ClientSession) -> None:
        while time.perf_counter() < began + seconds:
            number = next(numbers)
            body = {"prompt": f"{number} is a house in street {turn}, where", "max_tokens": NEW_TOKENS}
            texts[number] = await complete(session, url, body | {"ignore_eos": True} | options)

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=120)) as session:
        began = time.perf_counter()
        await asyncio.gather(*(client(session) for _ in range(clients)))
        return len(texts) / (time.perf_counter() - began), texts


def take_turns(urls: dict[str, str], workload: Workload, turn: int) -> dict[str, float]:
    """Gives each server the same prompts, one server after another. Returns their completions a second."""
    results = {
        name: asyncio.run(drive(url, workload.options, turn, workload.seconds)) for name, url in urls.items()
    }
    answers = [texts for _, texts in results.values()]
    for number in range(min(map(len, answers))):
        if "seed" in workload.options and len(texts := {each[number] for each in answers}) > 1:
            raise SystemExit(f"The trees gave different texts for the same prompt and seed: {texts}")
    return {name: speed for name, (speed, _) in results.items()}


def measure(trees: dict[str, Path], rounds: int) -> dict[str, dict[str, float]]:
    """Returns each tree's median completions a second, by workload. The first workload is the headline."""
    speeds: dict[str, list[dict[str, float]]] = {load: [] for load in WORKLOADS}
    turns = itertools.count()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as servers:
        save_random_model(Path(folder), "openai-community/gpt2", **SHAPE)
        urls = {name: servers.enter_context(serving(tree, Path(folder)))[0] for name, tree in trees.items()}
        for workload in WORKLOADS.values():
            take_turns(urls, workload._replace(seconds=WARM_UP_S), next(turns))
        for _ in range(rounds):
            urls = dict(reversed(urls.items()))
            for load, workload in WORKLOADS.items():
                speeds[load].append(take_turns(urls, workload, next(turns)))
    return {
        load: {name: statistics.median(each[name] for each in found) for name in trees}
        for load, found in speeds.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("others", nargs="*", type=Path, help="folders of checkouts to compare this one with")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    trees = {str(path): path for path in args.others} | {"this checkout": Path(__file__).parent.parent}
    print(f"| Completions/s | {' | '.join(trees)} |\n|---|{'---|' * len(trees)}")
    for load, speeds in measure(trees, args.rounds).items():
        print(f"| {load} | {' | '.join(f'{speed:.0f}' for speed in speeds.values())} |")


if __name__ == "__main__":
    main()
