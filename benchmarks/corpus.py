"""The scoring speed of `--local` and `--ray` against the bare engine's, and how both scale with the rows."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import psutil
import pyarrow.dataset
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from benchmarks import machine, workloads
from benchmarks.cli import COMMAND
from benchmarks.contenders import on_cpu
from benchmarks.scoring import bare_seconds
from gpt2_serve.text.vocabulary import load_vocabulary
from tests.servers import memory_gb

MODES = ("--local", "--ray")
SAMPLE_S = 1.0


def save(path: Path, texts: Iterable[str]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps({"id": row, "text": text}) + "\n" for row, text in enumerate(texts))
    return path


def score(mode: str, model: str, corpus: Path, rows: int, watch: bool = False) -> tuple[float, float]:
    """Returns the command's seconds and, if it is watched, the peak PSS of all its processes in GB."""
    with tempfile.TemporaryDirectory() as folder:
        output, peak = Path(folder, "out.parquet"), 0.0
        command = [*COMMAND, "score", mode, f"--model={model}", "--device=cpu", f"-f{corpus}", f"-o{output}"]
        started = time.perf_counter()
        with subprocess.Popen(command, env=os.environ | {"GPT2_SERVE_PREFIX_CACHE_BYTES": "0"}) as process:
            while watch and process.poll() is None:
                with contextlib.suppress(psutil.Error):
                    peak = max(peak, memory_gb(process.pid)[0])
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(SAMPLE_S)
        seconds = time.perf_counter() - started
        if process.returncode or pyarrow.dataset.dataset(output).count_rows() != rows:
            raise SystemExit(f"{mode} did not score every row")
    return seconds, peak


def speed(args: argparse.Namespace, folder: Path) -> None:
    """Start-up is a run of one row. Each command's turn lies between two of the engine's."""
    lines = (line.strip() for line in args.text.read_text(encoding="utf-8-sig").splitlines())
    texts = [line for line in lines if line and not line.startswith("=")][: args.paragraphs]
    vocabulary, engine = load_vocabulary(args.model), on_cpu(args.model, "int16")
    marked = [[vocabulary.bos_id or 0, *vocabulary.tokenizer.encode(text).ids] for text in texts]
    tokens = sum(len(each) - 1 for each in marked)
    corpus, one = save(folder / "corpus.jsonl", texts), save(folder / "one.jsonl", ["A"])
    found: dict[str, list[tuple[float, float, float]]] = {mode: [] for mode in MODES}
    before = bare_seconds(engine, marked)
    for mode in MODES * args.rounds:
        start_up = score(mode, args.model, one, 1)[0]
        ours = score(mode, args.model, corpus, len(texts))[0] - start_up
        after = bare_seconds(engine, marked)
        found[mode].append((ours, (before + after) / 2, start_up))
        before = after
    print(
        f"| Tokens/s, {tokens:,} tokens | The command | The bare engine | | Start-up |\n|---|---|---|---|---|"
    )
    for mode, rounds in found.items():
        ours, bare, start_up = map(statistics.median, zip(*rounds, strict=True))
        shares = sorted(engine_s / ours_s for ours_s, engine_s, _ in rounds)
        share = f"{statistics.median(shares):.0%} ({shares[0]:.0%} to {shares[-1]:.0%})"
        print(
            f"| `{mode}` | {tokens / ours:,.0f} | {tokens / bare:,.0f} | {share} | {start_up:.1f} s |",
            flush=True,
        )


def scaling(args: argparse.Namespace, folder: Path) -> None:
    """The model is next to nothing, so that all the rest shows."""
    tokenizer = AutoTokenizer.from_pretrained(args.model).train_new_from_iterator(["Row of the table."], 300)
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = GPT2Config(vocab_size=len(tokenizer), n_positions=64, n_embd=16, n_layer=1, n_head=1, **ends)
    for part in (tokenizer, GPT2LMHeadModel(config)):
        part.save_pretrained(folder / "tiny")
    corpora = {
        rows: save(folder / f"{rows}.jsonl", (f"Row {row} of the table." for row in range(rows)))
        for rows in args.rows
    }
    print("\n| Tiny model |", " | ".join(f"{rows:,} rows" for rows in corpora), "|")
    print("|---" * (len(corpora) + 1) + "|")
    for mode in MODES:
        runs = [score(mode, str(folder / "tiny"), path, rows, watch=True) for rows, path in corpora.items()]
        print(
            f"| `{mode}` |", " | ".join(f"{s:.1f} s, {gb * 1000:,.0f} MB" for s, gb in runs), "|", flush=True
        )


def main() -> None:
    parser = workloads.parser(__doc__)
    parser.add_argument("--paragraphs", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", type=int, nargs="*", default=[10_000, 100_000, 1_000_000])
    args = parser.parse_args()
    print(f"{args.model} on {machine.describe()}\n")
    with tempfile.TemporaryDirectory() as folder:
        if args.rounds:
            speed(args, Path(folder))
        if args.rows:
            scaling(args, Path(folder))


if __name__ == "__main__":
    main()
