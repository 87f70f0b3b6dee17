"""Short completions a second through the whole graph, on a model so small that the messages are the cost.

Each tree is a checkout of this project, and runs its own server. The servers take turns.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks.servers import running
from gpt2_serve.text.vocabulary import load_vocabulary

CLIENTS = 64
NEW_TOKENS = 8
REQUESTS = 1500  # in one turn of one server
WORKLOADS: dict[str, dict[str, Any]] = {
    "short completions": {},
    "short completions, seeded": {"seed": 1},  # each misses the cache, and is stored
    "short completions, streamed": {"stream": True, "stream_options": {"include_usage": True}},
}
# One generator with one core, as beside a GPU. The caches have their defaults.
SETTINGS = {"threads": 1, "max_replicas": 1, "cache_bytes": None, "prefix_cache_bytes": None}
START = [sys.executable, "-c", "from gpt2_serve.cli.main import app; app()", "start", "--device", "cpu"]


def save_tiny_model(folder: Path) -> None:
    """Saves a random model of one narrow layer, with GPT-2's tokenizer."""
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=1, n_positions=64)).save_pretrained(folder)
    for path in load_vocabulary("openai-community/gpt2").files:
        shutil.copyfile(path, folder / path.name)


@contextlib.contextmanager
def serving(tree: Path, model: Path) -> Iterator[tuple[str, int]]:
    """Yields the URL and the process id of a server whose every process imports the tree's own code."""
    variables = {"PYTHONPATH": str(tree.resolve()), "HF_HUB_OFFLINE": "1"}
    with running(str(model), START, tree, variables, **SETTINGS) as server:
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
    if parts[-1].get("usage", {}).get("completion_tokens") != NEW_TOKENS or response.headers["X-Cache"] != cache:
        raise SystemExit(f"{url} gave a wrong reply, with X-Cache {response.headers['X-Cache']}: {content!r}")
    return "".join(choice["text"] for part in parts for choice in part["choices"])


async def drive(
    url: str, options: dict[str, Any], numbers: range, clients: int = CLIENTS
) -> tuple[float, dict[int, str]]:
    """Sends a prompt for each number, in a closed loop. Returns the completions a second, and the texts."""
    unsent, texts = iter(numbers), {}

    async def client(session: aiohttp.ClientSession) -> None:
        for number in unsent:
            body = {"prompt": f"{number} is the number of the house where", "max_tokens": NEW_TOKENS}
            texts[number] = await complete(session, url, body | {"ignore_eos": True} | options)

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=120)) as session:
        began = time.perf_counter()
        await asyncio.gather(*(client(session) for _ in range(clients)))
        return len(numbers) / (time.perf_counter() - began), texts


def measure(trees: dict[str, Path], rounds: int) -> dict[str, dict[str, float]]:
    """Returns each tree's median completions a second, by workload. The first workload is the headline."""
    speeds: dict[str, dict[str, list[float]]] = {load: {name: [] for name in trees} for load in WORKLOADS}
    starts = itertools.count(0, REQUESTS)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as servers:
        save_tiny_model(Path(folder))
        urls = [(name, servers.enter_context(serving(tree, Path(folder)))[0]) for name, tree in trees.items()]
        for options, start in zip(WORKLOADS.values(), starts, strict=False):
            for _, url in urls:
                asyncio.run(drive(url, options, range(start, start + 4 * CLIENTS)))  # a warm-up
        for _ in range(rounds):
            urls.reverse()
            for (load, options), start in zip(WORKLOADS.items(), starts, strict=False):
                answers = []
                for name, url in urls:
                    speed, texts = asyncio.run(drive(url, options, range(start, start + REQUESTS)))
                    speeds[load][name].append(speed)
                    answers.append(texts)
                if "seed" in options and any(texts != answers[0] for texts in answers):
                    raise SystemExit("The trees gave different texts for the same seed")
    return {
        load: {name: statistics.median(found) for name, found in row.items()} for load, row in speeds.items()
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
