"""Times each feature through each interface, on one input and on many, beside other libraries, on the CPU.

The interfaces are LLM; local, client and ray, which are the command with --local, against a server and with
--ray; http; queue; and data, which is gpt2_serve.data. Every answer is checked: ours must all have the same
bits, and be close to the first library's. Exits with 1 if one of ours is wrong.
"""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from benchmarks.features import libraries
from benchmarks.features.interfaces import INTERFACES, STAGES
from benchmarks.features.jobs import (
    CHAT_TEMPLATE,
    EMBEDDING_MODEL,
    FEATURES,
    PARAGRAPH_WORDS,
    Answers,
    Contender,
    Job,
    close,
    make_job,
    same_bits,
)
from benchmarks.text import parser_with_text, read_paragraphs
from tests.hardware import describe
from tests.loopback import ROOT

SIZES = ("small", "large")
QUICK_LOADS = ("generate", "score", "embed")  # all that --quick gives to an interface that loads each time
SETTLE_S = 0.2  # the last contender's threads spin for a while
ENVIRONMENT = {
    "GPT2_SERVE_DEVICE": "cpu",
    "GPT2_SERVE_EMBEDDING_MODEL": EMBEDDING_MODEL,
    "GPT2_SERVE_CACHE_BYTES": "0",  # since every round has the same inputs
    "GPT2_SERVE_PREFIX_CACHE_BYTES": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


class Entrant(NamedTuple):
    name: str
    checkout: Path | None  # None for another library


class Contest:
    """Times contenders, checks their answers, and makes the tables."""

    def __init__(self, jobs: list[Job], rounds: int, quick: bool) -> None:
        self.jobs, self.rounds, self.quick = jobs, rounds, quick
        self.seconds: defaultdict[str, dict[Entrant, list[float]]] = defaultdict(dict)  # by the job's name
        self.start_s: dict[str, float] = {}  # of each library
        self.wrong: set[tuple[str, Entrant]] = set()
        self._loading: set[str] = set()  # the interfaces whose times include a start
        self._first_answers: dict[str, Answers] = {}
        self._our_first_answers: dict[str, Answers] = {}

    def take_turns(self, contenders: dict[Entrant, Contender]) -> None:
        for job in self.jobs:
            turns = [(entrant, each) for entrant, each in contenders.items() if self._enters(each, job)]
            for _, contender in turns:
                if contender.loads_each_time:
                    self._loading.add(contender.name)
                else:
                    contender.run(job.warm_up())
            for _ in range(self.rounds):
                for entrant, contender in turns:
                    self._time(job, entrant, contender)
                turns.reverse()

    def _enters(self, contender: Contender, job: Job) -> bool:
        if self.quick and contender.loads_each_time:
            return job.feature in QUICK_LOADS and len(job.texts) > 1
        return contender.takes(job)

    def _time(self, job: Job, entrant: Entrant, contender: Contender) -> None:
        time.sleep(SETTLE_S)
        began = time.perf_counter()
        answers = contender.run(job)
        seconds = time.perf_counter() - began
        self.seconds[job.name].setdefault(entrant, []).append(seconds)
        right = close(job, self._first_answers.setdefault(job.name, answers), answers)
        if entrant.checkout:
            right &= same_bits(job, self._our_first_answers.setdefault(job.name, answers), answers)
        if not right:
            self.wrong.add((job.name, entrant))
        where, verdict = f" in {entrant.checkout}" if entrant.checkout else "", "" if right else ", WRONG"
        print(f"{job.name}: {entrant.name}{where}: {seconds:.3f} s{verdict}", file=sys.stderr, flush=True)

    def against_libraries(self, interfaces: list[str]) -> list[list[str]]:
        rows = [["Seconds (speed against the fastest library)", "Libraries", *interfaces]]
        for job in self.jobs:
            medians = {
                entrant: statistics.median(times)
                for entrant, times in self.seconds[job.name].items()
                if (job.name, entrant) not in self.wrong
            }
            rivals = {entrant.name: seconds for entrant, seconds in medians.items() if not entrant.checkout}
            row = [job.name, ", ".join(f"{name} {seconds:.3g}" for name, seconds in rivals.items())]
            for name in interfaces:
                if (own := medians.get(Entrant(name, ROOT))) is None:
                    row.append("WRONG" if (job.name, Entrant(name, ROOT)) in self.wrong else "")
                elif not rivals:
                    row.append(f"{own:.3g}")
                elif name in self._loading:
                    script = min(seconds + self.start_s[rival] for rival, seconds in rivals.items())
                    row.append(f"{own:.3g} ({script / own:.2f}x)")
                else:
                    row.append(f"{own:.3g} ({min(rivals.values()) / own:.2f}x)")
            rows.append(row)
        return rows

    def against_checkout(self, other: Path, interfaces: list[str]) -> list[list[str]]:
        """Each ratio is the median of the rounds' own, and has their range."""
        rows = [[f"Speed against {other}", *interfaces]]
        for job in self.jobs:
            row = [job.name]
            for name in interfaces:
                pair = Entrant(name, other), Entrant(name, ROOT)
                theirs, ours = (self.seconds[job.name].get(entrant, []) for entrant in pair)
                ratios = sorted(a / b for a, b in zip(theirs, ours, strict=True))
                if any((job.name, entrant) in self.wrong for entrant in pair):
                    row.append("WRONG")
                elif len(ratios) > 1:
                    row.append(f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})")
                else:
                    row.append(f"{ratios[0]:.2f}x" if ratios else "")
            rows.append(row)
        return rows


def print_table(rows: list[list[str]]) -> None:
    head, *body = (f"| {' | '.join(row)} |" for row in rows)
    print("", head, "|---" * len(rows[0]) + "|", *body, sep="\n")


def parse_arguments() -> argparse.Namespace:
    parser = parser_with_text(__doc__)
    parser.prog = "python -m benchmarks.features"
    parser.add_argument("--features", nargs="+", choices=FEATURES, default=[*FEATURES])
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument(
        "--libraries",
        nargs="*",
        choices=libraries.LIBRARIES,
        default=[*libraries.LIBRARIES],
        help="give none to time ours alone",
    )
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--rounds", type=int, help="the median counts; 3 by default, or 1 with --quick")
    parser.add_argument(
        "--quick", action="store_true", help="has smaller large jobs, and only three for local, data and ray"
    )
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="takes turns with this one")
    args = parser.parse_args()
    if args.rounds is None:
        args.rounds = 1 if args.quick else 3
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.against:
        args.against = args.against.resolve()
        if args.against == ROOT or not (args.against / "gpt2_serve").is_dir():
            parser.error(f"{args.against} is not another checkout of this project")
    if Path(args.model).exists():  # each checkout's processes start in its own folder
        args.model = str(Path(args.model).resolve())
    return args


def jobs_for(args: argparse.Namespace) -> list[Job]:
    counts = []
    for name in dict.fromkeys(args.features):
        inputs = {"small": 1, "large": FEATURES[name].quick if args.quick else FEATURES[name].large}
        counts += [(name, inputs[size]) for size in SIZES if size in args.sizes]
    paragraphs = read_paragraphs(args.text, max(count for _, count in counts), PARAGRAPH_WORDS)
    return [make_job(name, paragraphs[:count]) for name, count in counts]


def start_libraries(
    args: argparse.Namespace, contest: Contest, stack: contextlib.ExitStack
) -> dict[Entrant, Contender]:
    contenders = {}
    for name, library in libraries.LIBRARIES.items():
        if name not in args.libraries or set(library.features).isdisjoint(args.features):
            continue
        if not libraries.installed(name):
            print(f"{name} is not installed, so it is skipped. `scripts/install bench` installs it.")
            continue
        contender, contest.start_s[name] = stack.enter_context(
            libraries.running(name, args.model, args.rounds)
        )
        contenders[Entrant(name, None)] = contender
    return contenders


def run_stages(args: argparse.Namespace, contest: Contest) -> None:
    """The libraries take their turns in the first stage, where no Ray runs."""
    checkouts = [ROOT, args.against] if args.against else [ROOT]
    for names, stage in STAGES.items():
        with contextlib.ExitStack() as stack:
            contenders = start_libraries(args, contest, stack) if "LLM" in names else {}
            if not set(names).isdisjoint(args.interfaces):
                for checkout in checkouts:
                    started = stack.enter_context(stage(checkout, args.model))
                    contenders |= {Entrant(c.name, checkout): c for c in started if c.name in args.interfaces}
            contest.take_turns(contenders)


def main() -> None:
    args = parse_arguments()
    contest = Contest(jobs_for(args), args.rounds, args.quick)
    print(f"{args.model} on {describe()}", flush=True)
    if threads := os.environ.get("OMP_NUM_THREADS"):
        print(f"OMP_NUM_THREADS={threads} limits the other libraries. Unset it for a fair comparison.")
    with tempfile.TemporaryDirectory() as folder:
        (template := Path(folder, "chat.jinja")).write_text(CHAT_TEMPLATE)
        os.environ.update(ENVIRONMENT, GPT2_SERVE_CHAT_TEMPLATE=str(template))
        os.environ["GPT2_SERVE_DATABASE_URL"] = ""  # never the queue that the environment names
        run_stages(args, contest)
    interfaces = [name for name in INTERFACES if name in args.interfaces]
    print_table(contest.against_libraries(interfaces))
    if contest.start_s:
        starts = ", ".join(f"{name} {seconds:.1f} s" for name, seconds in contest.start_s.items())
        print(f"\nThe ratios of local, data and ray count the library's start too: {starts}.")
    if args.against:
        print_table(contest.against_checkout(args.against, interfaces))
    for job, entrant in sorted(contest.wrong, key=str):
        print(f"{entrant.name} gave other answers to '{job}', and has no figure there.")
    sys.exit(any(entrant.checkout for _, entrant in contest.wrong))


if __name__ == "__main__":
    main()
