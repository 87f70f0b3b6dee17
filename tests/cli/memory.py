"""Measures the command's peak memory, on a table of any length."""

import subprocess
import sys
from pathlib import Path

COMMAND = [str(Path(sys.executable).with_name("gpt2-serve"))]
SENTENCE = "The keys to the cabinet in the hall, which nobody had opened for years, are on the table."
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
