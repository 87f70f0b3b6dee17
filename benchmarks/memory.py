"""How the command's time and memory grow with a file's rows, where the model costs next to nothing."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import pyarrow.dataset
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from tests.cli.memory import COMMAND, peak_mb, write_table
from tests.cli.stand_in import serving
from tests.hardware import describe
from tests.servers import memory_gb
from tests.workloads import timed

SAMPLE_S = 1.0
CLIENT_RUNS = ("generate", "score --words", "score --group-by id", "embed")  # each id is a group of one row


def save_tiny_model(folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer = tokenizer.train_new_from_iterator(["Row of the table."], 300)
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = GPT2Config(vocab_size=len(tokenizer), n_positions=64, n_embd=16, n_layer=1, n_head=1, **ends)
    for part in (tokenizer, GPT2LMHeadModel(config)):
        part.save_pretrained(folder)


def score(mode: str, model: Path, rows: int) -> str:
    """Returns the command's time, and the peak PSS of all its processes, as a cell of the table."""
    with tempfile.TemporaryDirectory() as folder:
        corpus, output, peak = Path(folder, "in.jsonl"), Path(folder, "out.parquet"), 0.0
        with corpus.open("w") as file:
            file.writelines(
                json.dumps({"id": i, "text": f"Row {i} of the table."}) + "\n" for i in range(rows)
            )
        command = [*COMMAND, "score", mode, f"--model={model}", "--device=cpu", f"-f{corpus}", f"-o{output}"]
        started = time.perf_counter()
        with subprocess.Popen(command, env=os.environ | {"GPT2_SERVE_PREFIX_CACHE_BYTES": "0"}) as process:
            while process.poll() is None:
                with contextlib.suppress(psutil.Error):
                    peak = max(peak, memory_gb(process.pid)[0])
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(SAMPLE_S)
        seconds = time.perf_counter() - started
        if process.returncode or pyarrow.dataset.dataset(output).count_rows() != rows:
            raise SystemExit(f"{mode} did not score every row")
    return f"{seconds:.1f} s, {peak * 1000:,.0f} MB"


def print_head(title: str, sizes: list[int]) -> None:
    print(f"\n| {title} |", " | ".join(f"{rows:,} rows" for rows in sizes), "|")
    print("|---" * (len(sizes) + 1) + "|")


def as_a_client(sizes: list[int], folder: Path) -> None:
    """The server is a stand-in, with no model."""
    print_head("As a client", sizes)
    tables = [write_table(folder / f"{rows}.csv", rows) for rows in sizes]
    with serving() as server:
        common = "--url", server.url, "--output", str(folder / "out.csv"), "--file"
        for run in CLIENT_RUNS:
            peaks = [peak_mb([*run.split(), *common, str(table)]) for table in tables]
            print(f"| `{run}` |", " | ".join(f"{peak:.0f} MB" for peak in peaks), "|", flush=True)
    times = [timed(lambda: subprocess.check_output([*COMMAND, "--help"])) for _ in range(11)]
    print(f"\n--help takes {statistics.median(times):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[10_000, 100_000, 1_000_000])
    parser.add_argument("--client-rows", type=int, nargs="*", default=[1_000, 10_000, 100_000])
    args = parser.parse_args()
    print(describe())
    with tempfile.TemporaryDirectory() as folder:
        if args.client_rows:
            as_a_client(args.client_rows, Path(folder))
        if args.rows:
            save_tiny_model(model := Path(folder, "tiny"))
            print_head("A tiny model", args.rows)
            for mode in ("--local", "--ray"):
                cells = [score(mode, model, rows) for rows in args.rows]
                print(f"| `score {mode}` |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
