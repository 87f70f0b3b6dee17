"""What the patches to Ray gain: a server with them and one without take turns, on a tiny model."""

import argparse
import asyncio
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from benchmarks.short_completions import CLIENTS, SETTINGS, SHAPE, WARM_UP_S, drive
from gpt2_serve.cluster.ray_compat import SWITCH
from tests.oracle import save_random_model
from tests.servers import OURS, memory_gb, running

TURN_S = 5


def measure(model: str, switch: str) -> dict[str, float]:
    began = time.perf_counter()
    with running(model, OURS, None, {SWITCH: switch, "HF_HUB_OFFLINE": "1"}, **SETTINGS) as (url, pid):
        figures = {"Seconds until ready": time.perf_counter() - began}
        asyncio.run(drive(url, {}, 0, WARM_UP_S))
        figures["Memory (PSS), GB"] = memory_gb(pid)[0]
        figures[f"Completions/s, {CLIENTS} clients"] = asyncio.run(drive(url, {}, 1, TURN_S))[0]
        figures["Completions/s, 1 client"] = asyncio.run(drive(url, {}, 2, TURN_S, clients=1))[0]
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="after one start that warms the disk caches")
    args = parser.parse_args()
    runs: defaultdict[str, list[dict[str, float]]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as model:
        save_random_model(Path(model), "openai-community/gpt2", **SHAPE)
        names = list(measure(model, "1"))
        for switch in ("1", "0") * args.rounds:
            runs[switch].append(measure(model, switch))
    print("| | With the patches | Without |\n|---|---|---|")
    for name in names:
        on, off = (statistics.median(run[name] for run in runs[switch]) for switch in ("1", "0"))
        print(f"| {name} | {on:.3g} | {off:.3g} |")


if __name__ == "__main__":
    main()
