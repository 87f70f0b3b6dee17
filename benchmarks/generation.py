"""Beam search against transformers and CTranslate2, and what a JSON schema or a ban costs the crowd."""

import asyncio
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ctranslate2
import torch
from transformers import AutoTokenizer, GPT2LMHeadModel

from benchmarks import machine, workloads
from benchmarks.contenders import timed, transformers
from benchmarks.serving import drive
from benchmarks.workloads import Workload
from gpt2_serve import LLM
from gpt2_serve.text.vocabulary import load_vocabulary
from tests.servers import running

BEAMS = 5
# No reply can complete it, so every request has its full length. Bounded strings have the costliest masks.
PEOPLE = {
    "type": "array",
    "minItems": 100,
    "items": {
        "type": "object",
        "properties": {
            "name": {"type": "string", "maxLength": 30},
            "age": {"type": "integer", "minimum": 0, "maximum": 120},
            "job": {"enum": ["teacher", "farmer", "writer"]},
        },
        "required": ["name", "age", "job"],
        "additionalProperties": False,
    },
}
CROWDS: dict[str, dict[str, Any]] = {
    "plain": {},
    "a JSON schema": {"guided_json": PEOPLE, "ignore_eos": False},
    "no_repeat_ngram_size 3": {"no_repeat_ngram_size": 3},
    "typical_p 0.95": {"typical_p": 0.95},
}


def compare_beams(model: str, tokens: list[int], rounds: int, folder: Path) -> None:
    """Each round searches after another passage, and the contenders take turns on it."""
    oracle, tokenizer = GPT2LMHeadModel.from_pretrained(model).eval(), AutoTokenizer.from_pretrained(model)
    oracle.save_pretrained(folder / "saved")
    tokenizer.save_pretrained(folder / "saved")
    converted = ctranslate2.converters.TransformersConverter(str(folder / "saved")).convert(
        str(folder / "ct2")
    )
    peer = ctranslate2.Generator(converted, compute_type="float32", intra_threads=torch.get_num_threads())

    def ours(llm: LLM, workload: Workload) -> list[list[int]]:
        (request,) = workload.requests
        options: Any = {"num_beams": BEAMS, "ignore_eos": True, "return_token_ids": True, "progress": False}
        return [llm.generate(request.prompt, max_tokens=request.new_tokens, **options)[0].token_ids or []]

    def ctranslate(workload: Workload) -> list[list[int]]:
        (request,) = workload.requests
        options = {"beam_size": BEAMS, "end_token": [], "include_prompt_in_result": False}
        prompt = tokenizer.convert_ids_to_tokens(request.prompt)
        return list(peer.generate_batch([prompt], max_length=request.new_tokens, **options)[0].sequences_ids)

    contenders: dict[str, Callable[[Workload], list[list[int]]]] = {
        "transformers float32": transformers(oracle, num_beams=BEAMS, pad_token_id=0),
        "CTranslate2 float32": ctranslate,
    }
    for precision in ("float32", "int16"):
        llm = LLM(model, device="cpu", precision=precision, prefix_cache_bytes=0)
        contenders[f"gpt2-serve {precision}"] = partial(ours, llm)

    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    texts: dict[str, list[list[int]]] = {name: [] for name in contenders}

    def search(name: str, workload: Workload) -> None:
        texts[name] += contenders[name](workload)

    for request in workloads.batch(tokens, rounds + 1).requests:
        for name in contenders:
            seconds[name].append(timed(partial(search, name, Workload("beams", 1, [request]))))
    print(f"| {BEAMS} beams, 32 + 64 tokens | Seconds | Against transformers | The same tokens |")
    print("|---|---|---|---|")
    for name in contenders:  # the first round is a warm-up
        times = list(zip(seconds["transformers float32"], seconds[name], strict=True))[1:]
        ratio = statistics.median(theirs / own for theirs, own in times)
        same = sum(a == b for a, b in zip(texts["transformers float32"], texts[name], strict=True))
        print(
            f"| {name} | {statistics.median(seconds[name][1:]):.2f} | {ratio:.2f}x | {same} of {rounds + 1} |"
        )


def compare_crowds(model: str, tokens: list[int], rounds: int) -> None:
    tokenizer, speeds = load_vocabulary(model).tokenizer, {name: list[float]() for name in CROWDS}
    with running(model) as (url, _):
        asyncio.run(drive(url, workloads.crowd(tokens, requests=16), tokenizer, **CROWDS["a JSON schema"]))
        for _ in range(rounds):
            for name, fields in CROWDS.items():
                speeds[name].append(
                    asyncio.run(drive(url, workloads.crowd(tokens), tokenizer, **fields)).tokens_per_s
                )
    print("\n| The crowd, over HTTP | Tokens/s | Share of the plain crowd's |\n|---|---|---|")
    for name, found in speeds.items():
        shares = sorted(own / plain for own, plain in zip(found, speeds["plain"], strict=True))
        share = f"{statistics.median(shares):.0%} ({shares[0]:.0%} to {shares[-1]:.0%})"
        print(f"| {name} | {statistics.median(found):.0f} | {share} |")


def main() -> None:
    parser = workloads.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["beams", "crowd"])
    args = parser.parse_args()
    print(f"{args.model} on {machine.describe()}\n", flush=True)
    tokens = workloads.read_tokens(args.text, args.model, 50_000)
    if args.only != "crowd":
        with tempfile.TemporaryDirectory() as folder:
            compare_beams(args.model, tokens, args.rounds, Path(folder))
    if args.only != "beams":
        compare_crowds(args.model, tokens, args.rounds)


if __name__ == "__main__":
    main()
