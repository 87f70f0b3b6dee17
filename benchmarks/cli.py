"""The command line's peak memory as files grow, and how long --help takes. No model is involved."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.cli.stand_in import serving

COMMAND = [str(Path(sys.executable).with_name("gpt2-serve"))]
SENTENCE = "The keys to the cabinet in the hall, which nobody had opened for years, are on the table."
RUNS = {
    "generate": ["generate"],
    "score --words": ["score", "--words"],
    "score --group-by": ["score", "--group-by", "id"],  # the worst case: every row is a group
    "embed": ["embed"],
}
# A child's peak starts at its parent's, so the command is the child of a bare Python.
PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def write_table(path: Path, rows: int) -> Path:
    with path.open("w") as file:
        file.write("id,text\n")
        file.writelines(f'{row},"{row}. {SENTENCE}"\n' for row in range(rows))
    return path


def peak_mb(arguments: list[str]) -> float:
    peak = subprocess.check_output([sys.executable, "-c", PEAK, *COMMAND, *arguments])
    return int(peak) * (1 if sys.platform == "darwin" else 1024) / 1e6


def median_s(command: list[str], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[1_000, 10_000, 100_000])
    parser.add_argument("--repeats", type=int, default=11)
    options = parser.parse_args()

    for name, command in {
        "python -c pass": [sys.executable, "-c", "pass"],
        "gpt2-serve --help": [*COMMAND, "--help"],
        "gpt2-serve generate --help": [*COMMAND, "generate", "--help"],
    }.items():
        print(f"{name}: {median_s(command, options.repeats):.2f} s")

    print("\n| Peak memory, MB |", " | ".join(f"{rows:,} rows" for rows in options.rows), "|")
    print("|---" * (len(options.rows) + 1) + "|")
    with serving() as server, tempfile.TemporaryDirectory() as folder:
        tables = [write_table(Path(folder, f"{rows}.csv"), rows) for rows in options.rows]
        common = ["--url", server.url, "--output", str(Path(folder, "out.csv"))]
        for name, arguments in RUNS.items():
            peaks = [peak_mb([*arguments, *common, "--file", str(table)]) for table in tables]
            print(f"| `{name}` |", " | ".join(f"{peak:.0f}" for peak in peaks), "|", flush=True)


if __name__ == "__main__":
    main()
