"""The host's ceilings: how fast this checkout and another commit could feed a GPU. It needs no GPU.

None of these is a GPU's figure. The last line is the first row's ratio.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks import machine, short_completions
from tests.oracle import save_random_model

ROOT = Path(__file__).resolve().parent.parent
HERE = "this checkout"
PARTS = ("host", "graph", "cpu")
CPU_MEASUREMENTS = ("batch 1", "batch 32", "crowd", "scoring")

Results = dict[str, dict[str, list[dict[str, float]]]]  # by measurement and tree, one for each round


class Row(NamedTuple):
    name: str
    figures: dict[str, float]  # by tree
    format: str = ",.0f"

    @property
    def ratio(self) -> float:
        theirs, ours = self.figures.values()
        return ours / theirs if theirs else float("inf")

    def __str__(self) -> str:
        cells = [self.name, *(format(value, self.format) for value in self.figures.values())]
        return f"| {' | '.join(cells)} | {self.ratio:.2f} |"


@contextlib.contextmanager
def generator(tree: Path, model: str, device: str) -> Iterator[Callable[[str, int], dict[str, float]]]:
    """Starts a process with the tree's package and this checkout's benchmarks. Yields a way to ask it."""
    with tempfile.TemporaryDirectory() as path:
        Path(path, "gpt2_serve").symlink_to(tree / "gpt2_serve")
        Path(path, "benchmarks").symlink_to(ROOT / "benchmarks")
        command = [sys.executable, "-m", "benchmarks.gpu_host_process", str(tree), model, device]
        variables = os.environ | {
            "PYTHONPATH": path,
            "TRITON_INTERPRET": "0",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        }
        pipe = subprocess.PIPE
        with subprocess.Popen(
            command, cwd=path, env=variables, stdin=pipe, stdout=pipe, text=True
        ) as process:

            def answer() -> dict[str, float]:
                assert process.stdout
                if not (line := process.stdout.readline()):
                    raise SystemExit(f"The generator of {tree} has stopped: its error is above")
                return dict(json.loads(line))

            def ask(name: str, seed: int) -> dict[str, float]:
                print(json.dumps([name, seed]), file=process.stdin, flush=True)
                return answer()

            answer()
            yield ask


def take_turns(
    trees: dict[str, Path], model: str, device: str, names: tuple[str, ...], rounds: int
) -> Results:
    """Gives each tree the same requests, in turns. A round before the first warms them up."""
    results: Results = {name: {tree: [] for tree in trees} for name in names}
    with contextlib.ExitStack() as stack:
        turns = [(tree, stack.enter_context(generator(path, model, device))) for tree, path in trees.items()]
        for number in range(rounds + 1):
            turns.reverse()
            for i, name in enumerate(names):
                for tree, ask in turns:
                    found = ask(name, number * len(names) + i)
                    results[name][tree] += [found] if number else []
    return results


def over_rounds(
    results: dict[str, list[dict[str, float]]],
    key: str = "speed",
    summary: Callable[[list[float]], float] = statistics.median,
) -> dict[str, float]:
    return {tree: summary([found[key] for found in rounds]) for tree, rounds in results.items()}


def host_rows(trees: dict[str, Path], model: str, rounds: int) -> list[Row]:
    names = "crowd of 256", "penalty", "long scoring", "batch 1"
    with tempfile.TemporaryDirectory() as folder:
        save_random_model(Path(folder), model, n_layer=12, n_embd=16, n_head=1)
        crowd, penalty, scoring, alone = take_turns(trees, folder, "instant", names, rounds).values()

    def microseconds(speeds: list[float]) -> float:
        return 1e6 / statistics.median(speeds)

    return [
        Row("Stand-in device: the crowd at 256 clients, with text, tokens/s", over_rounds(crowd)),
        Row("its steps replayed as graphs", over_rounds(crowd, "graphs", min), ".1%"),
        Row("its longest garbage collection, ms", over_rounds(crowd, "pause", lambda s: 1e3 * max(s)), ".1f"),
        *(
            Row(f"Stand-in device: {name}, µs a token", over_rounds(results, summary=microseconds), ".2f")
            for name, results in (
                ("batch 256 with a repetition penalty", penalty),
                ("scoring", scoring),
                ("batch 1", alone),
            )
        ),
    ]


def graph_rows(trees: dict[str, Path], model: str, rounds: int) -> list[Row]:
    found = short_completions.measure(trees, rounds)
    return [Row(f"Whole graph, tiny model: {name}, a second", speeds) for name, speeds in found.items()]


def cpu_rows(trees: dict[str, Path], model: str, rounds: int) -> list[Row]:
    found = take_turns(trees, model, "cpu", CPU_MEASUREMENTS, rounds)
    return [Row(f"This CPU, {model}: {name}, tokens/s", over_rounds(found[name])) for name in found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", required=True, metavar="COMMIT")
    parser.add_argument(
        "--model", default="openai-community/gpt2", help="gives the tokenizer and the CPU's rows"
    )
    parser.add_argument("--rounds", type=int, default=3, help="the median counts")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    archive = subprocess.run(["git", "archive", args.against], cwd=ROOT, stdout=subprocess.PIPE, check=False)
    if archive.returncode:
        parser.error(f"git cannot read the commit {args.against}")
    print(f"The host's ceilings, and no GPU's figures, on {machine.describe()}\n")
    print(f"| | {args.against} | {HERE} | ratio |\n|---|---|---|---|", flush=True)
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        for part, measure in zip(PARTS, (host_rows, graph_rows, cpu_rows), strict=True):
            if part in args.only:
                rows += (found := measure({args.against: Path(folder), HERE: ROOT}, args.model, args.rounds))
                print(*found, sep="\n", flush=True)
    print(f"\n{rows[0].name}, as a ratio to {args.against}: {rows[0].ratio:.2f}")


if __name__ == "__main__":
    main()
