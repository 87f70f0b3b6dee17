"""Times lm-eval's log-likelihood requests on our backend and on its `hf` backend, on the CPU.

`hf` runs at the best of several batch sizes. Each round has new rows, so that none finds an earlier one's
prefixes cached. Exits with 1 if the scores differ.
"""

import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from more_itertools import divide, flatten

from benchmarks.features.__main__ import SETTLE_S, print_table
from benchmarks.text import parser_with_text, read_paragraphs
from gpt2_serve import LLM
from gpt2_serve.lm_eval import Backend
from tests.hardware import describe
from tests.oracle import load_oracle

LETTERS = "ABCD"
PASSAGE_WORDS, ENDING_WORDS = 50, 8
TOLERANCE, LEAST_AGREEMENT = 0.05, 0.97  # nats, and the share of `is_greedy` flags: rounding may swap a tie

Row = list[tuple[str, str]]  # a question's requests, each a context and a continuation


def last_words(path: Path, count: int) -> list[Row]:
    lines = path.read_text(encoding="utf-8").splitlines()[:count]
    if len(lines) < count:
        raise SystemExit(f"{path} has {len(lines)} rows, and {count} are needed")
    cuts = (json.loads(line)["text"].rpartition(" ") for line in lines)
    return [[(context, space + word)] for context, space, word in cuts]


def multiple_choice(path: Path, count: int) -> dict[str, list[Row]]:
    """Asks how a passage goes on, in MMLU's form and in HellaSwag's. Other passages give the wrong ends."""
    paragraphs = [each.split() for each in read_paragraphs(path, count, PASSAGE_WORDS + ENDING_WORDS)]
    endings = [" ".join(words[PASSAGE_WORDS:][:ENDING_WORDS]) for words in paragraphs]
    by_letter, by_ending = [], []
    for index, words in enumerate(paragraphs):
        passage = " ".join(words[:PASSAGE_WORDS])
        choices = sorted(endings[(index + step) % count] for step in range(len(LETTERS)))
        listed = "".join(f"{letter}. {choice}\n" for letter, choice in zip(LETTERS, choices, strict=True))
        question = f"{passage}\nWhich words come next?\n{listed}Answer:"
        by_letter.append([(question, f" {letter}") for letter in LETTERS])
        by_ending.append([(passage, f" {choice}") for choice in choices])
    return {"multiple choice, by letter": by_letter, "multiple choice, by ending": by_ending}


def run(backend: Any, rows: list[Row]) -> tuple[float, list[tuple[float, bool]]]:
    requests = [Instance("loglikelihood", {}, pair, 0) for pair in flatten(rows)]
    time.sleep(SETTLE_S)
    began = time.perf_counter()
    answers = backend.loglikelihood(requests, disable_tqdm=True)
    return time.perf_counter() - began, answers


def compare(name: str, ours: Backend, peers: dict[int, Any], parts: list[list[Row]]) -> list[str]:
    """The first part of the rows warms both up and chooses the batch size. Each other part is a round."""
    trial, *rounds = parts
    for backend in (ours, *peers.values()):
        run(backend, trial[:2])
    size = min(peers, key=lambda size: run(peers[size], trial)[0])
    turns = [ours, peers[size]]
    seconds: dict[Any, list[float]] = {backend: [] for backend in turns}
    answers: dict[Any, list[tuple[float, bool]]] = {backend: [] for backend in turns}
    for rows in rounds:
        for backend in turns:
            took, found = run(backend, rows)
            seconds[backend].append(took)
            answers[backend] += found
            print(f"{name}: {'ours' if backend is ours else 'hf'}: {took:.2f} s", file=sys.stderr, flush=True)
        turns.reverse()
    errors, flips = np.abs(np.subtract(*(np.array(each) for each in answers.values()))).T
    if not (errors.max() <= TOLERANCE and flips.mean() <= 1 - LEAST_AGREEMENT):
        raise SystemExit(f"{name}: the scores differ by {errors.max():.3g}, and {flips.sum():.0f} flags do")
    ratios = sorted(np.divide(seconds[ours], seconds[peers[size]]))
    return [
        f"{name}, {len(trial)} rows",
        *(f"{statistics.median(each):.3g}" for each in seconds.values()),
        str(size),
        f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})",
        f"{errors.max():.1e}",
    ]


def main() -> None:
    parser = parser_with_text(__doc__)
    parser.prog = "python -m benchmarks.lm_eval"
    parser.add_argument("lambada", type=Path, nargs="?", help="LAMBADA's test split, as JSON Lines of `text`")
    parser.add_argument("--rows", type=int, default=100, help="of LAMBADA in a round")
    parser.add_argument("--questions", type=int, default=32, help="of each multiple-choice task in a round")
    parser.add_argument("--rounds", type=int, default=3, help="the median counts")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 4, 16, 64], help="sizes, for hf")
    args = parser.parse_args()
    parts = args.rounds + 1
    tasks = {"LAMBADA": last_words(args.lambada, parts * args.rows)} if args.lambada else {}
    tasks |= multiple_choice(args.text, parts * args.questions)
    print(f"{args.model} on {describe()}", flush=True)
    oracle = load_oracle(args.model)
    peers = {size: HFLM(oracle, tokenizer=args.model, batch_size=size) for size in args.batches}
    table = [["Task", "Ours, s", "hf, s", "Its batch size", "Share of hf's time", "Largest difference, nats"]]
    for name, rows in tasks.items():
        with LLM(args.model, device="cpu") as llm:  # a new one, since two tasks have the same passages
            table.append(compare(name, Backend(llm), peers, list(map(list, divide(parts, rows)))))
    print_table(table)


if __name__ == "__main__":
    main()
