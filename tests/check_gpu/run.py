"""Times and tests the GPU path, with random weights of GPT-2 small's shapes. Other arguments go to pytest.

The parts are our own speed, eager transformers', the reference kernels' tests, the other tests, and a sweep
of the matmul's tiles. Each has its own process and a share of the time, so that none can stop another. Time
that one leaves goes to the next.
"""

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
SHARES = {"ours": 14, "eager": 5, "reference": 4, "tests": 16, "tiles": 7}  # of the time limit
COMPILED_S = 600
GRACE_S = 4  # for an interrupted part to report, as pytest does
FIRST_TESTS = (
    "test_on_a_gpu.py",
    "test_defaults.py",
    "test_hosted.py",
    "test_kernels.py",
    "test_tiles.py",
    "test_cut_off.py",
)
TESTS_OF_NO_CARD = ("test_check_gpu.py", "test_compile.py", "test_memory.py")
PYTEST = (sys.executable, "-m", "pytest", "--continue-on-collection-errors")

Say = Callable[[str], None]


class Part(NamedTuple):
    name: str
    command: list[str]
    seconds: float


def run_parts(parts: list[Part], environment: Mapping[str, str], say: Say) -> bool:
    """Runs every part, and returns whether all succeeded."""
    deadline, outcomes = time.monotonic(), {}
    for part in parts:
        say(f"\n## {part.name}\n")
        began, deadline = time.monotonic(), deadline + part.seconds
        outcome = _run(part.command, environment, deadline - began, say)
        outcomes[part.name] = outcome, time.monotonic() - began
    say("\n| Part | Outcome | Seconds |\n|---|---|---|")
    for name, (outcome, seconds) in outcomes.items():
        say(f"| {name} | {outcome} | {seconds:.0f} |")
    return all(outcome == "done" for outcome, _ in outcomes.values())


def _run(command: list[str], environment: Mapping[str, str], seconds: float, say: Say) -> str:
    """Passes on a command's output as it comes. Ends it, and all that it has started, within the time."""
    process = subprocess.Popen(
        command,
        cwd=ROOT,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    )

    def relay() -> None:
        assert process.stdout
        with process.stdout as lines:
            for line in lines:
                say(line.rstrip("\n"))

    reader = threading.Thread(target=relay, daemon=True)
    reader.start()
    try:
        status = process.wait(seconds)
        return f"FAILED with status {status}" if status else "done"
    except subprocess.TimeoutExpired:
        return "OUT OF TIME"
    finally:
        for stop in (signal.SIGINT, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, stop)
                process.wait(GRACE_S)
        reader.join(1)


def pytest_command(arguments: list[str]) -> list[str]:
    """Puts first the tests that say the most about a card. Most of their time goes to compiling."""
    names = [*FIRST_TESTS, *sorted(path.name for path in (ROOT / "tests/cuda").glob("test_*.py"))]
    files = [f"tests/cuda/{name}" for name in dict.fromkeys(names) if name not in TESTS_OF_NO_CARD]
    command = [*PYTEST, "-v", *files]
    if importlib.util.find_spec("xdist") and (os.cpu_count() or 1) >= 8:
        command += "-n", "4", "--dist", "loadfile"
    return command + arguments


def reference_command(device: str) -> list[str]:
    """Runs the engine's tests of the kernels that a card falls back to. The real models need a network."""
    chosen = ("-m", "gpu") if device == "cuda" else ("-k", "reference and not GPU")
    return [*PYTEST, "-q", "tests/engine", "--ignore", "tests/engine/test_real_models.py", *chosen]


def parts_for(args: argparse.Namespace, pytest_arguments: list[str]) -> list[Part]:
    def command(name: str) -> list[str]:
        if name == "tests":
            return pytest_command(pytest_arguments)
        if name == "reference":
            return reference_command(args.device) + pytest_arguments
        return [sys.executable, "-m", "tests.check_gpu.speeds", name, args.device, str(args.rounds)]

    shares = {name: share for name, share in SHARES.items() if name in args.only}
    unit = args.time_limit / sum(shares.values())
    parts = [Part(name, command(name), share * unit) for name, share in shares.items()]
    if args.compiled:
        parts.append(Part("compiled", command("compiled"), COMPILED_S))
    return parts


def describe(device: str) -> str:
    if device == "cpu":
        return "A rehearsal on the CPU, with a tiny model. Its figures say nothing about a GPU."
    import torch

    if not torch.cuda.is_available():
        raise SystemExit(
            f"error: PyTorch {torch.__version__} finds no CUDA device. To rehearse: --device cpu"
        )
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {os.cpu_count()} logical cores"


def main() -> None:
    parser = argparse.ArgumentParser("scripts/check-gpu", description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", nargs="+", choices=SHARES, default=SHARES, help="the parts to run")
    parser.add_argument("--compiled", action="store_true", help="adds compiled transformers, and 10 minutes")
    parser.add_argument("--rounds", type=int, default=5, help="the median counts")
    parser.add_argument(
        "--time-limit", type=float, default=450, metavar="SECONDS", help="of the parts in all"
    )
    parser.add_argument("--output", type=Path, default=ROOT / "build/check-gpu.md", help="is added to")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu is for a rehearsal")
    args, pytest_arguments = parser.parse_known_args()
    if args.rounds < 1 or not args.time_limit > 0:
        parser.error("--rounds and --time-limit must be above 0")
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # so that no part outlives this process
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    title = describe(args.device)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    with args.output.open("a", buffering=1) as file, tempfile.TemporaryDirectory() as folder:

        def say(line: str) -> None:
            print(line, file=file)
            print(line, flush=True)

        environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        environment |= {"PYTHONUNBUFFERED": "1", "TMPDIR": folder, "XDG_CACHE_HOME": folder}
        environment |= {"XDG_STATE_HOME": folder}
        environment.setdefault("TRITON_CACHE_DIR", f"{folder}/triton")  # the tests have a HOME of their own
        if args.device == "cpu":
            environment |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
        say(f"# {title}")
        succeeded = run_parts(parts_for(args, pytest_arguments), environment, say)
    print(f"\nAll of this is in {args.output}")
    sys.exit(0 if succeeded else 1)


if __name__ == "__main__":
    main()
