"""The requests that the benchmarks send: distinct passages of a text, and how much to add to each."""

import argparse
import random
from dataclasses import dataclass
from pathlib import Path

from gpt2_serve.text.vocabulary import load_vocabulary


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    new_tokens: int


@dataclass(frozen=True)
class Workload:
    name: str
    clients: int
    requests: list[Request]
    temperature: float = 0.0
    top_p: float = 1.0
    counts_prompts: bool = False

    @property
    def new_tokens(self) -> int:
        return sum(request.new_tokens for request in self.requests)

    @property
    def counted_tokens(self) -> int:
        """The tokens that its speed is given in."""
        return sum(len(r.prompt) for r in self.requests) if self.counts_prompts else self.new_tokens


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("text", type=Path, help="a long English text, such as WikiText-2's test split")
    arguments.add_argument("--model", default="openai-community/gpt2")
    return arguments


def read_tokens(path: Path, model: str, count: int) -> list[int]:
    text = path.read_text(encoding="utf-8-sig")[: 10 * count]
    ids: list[int] = load_vocabulary(model).tokenizer.encode(text).ids
    if len(ids) < count:
        raise SystemExit(f"{path} has {len(ids)} tokens, and this benchmark needs {count}")
    return ids[:count]


def batch(tokens: list[int], size: int) -> Workload:
    return Workload(f"batch {size}", size, _passages(tokens, [(32, 64)] * size))


def prefill(tokens: list[int]) -> Workload:
    return Workload("prefill", 2, _passages(tokens, [(512, 1)] * 2), counts_prompts=True)


def solo(tokens: list[int]) -> Workload:
    return Workload("solo", 1, _passages(tokens, [(32, 64)] * 6))


def crowd(tokens: list[int], clients: int = 16, requests: int = 48) -> Workload:
    draw = random.Random(0).randint
    lengths = [(draw(16, 128), draw(16, 128)) for _ in range(requests)]
    return Workload("crowd", clients, _passages(tokens, lengths), temperature=0.8, top_p=0.95)


def _passages(tokens: list[int], lengths: list[tuple[int, int]]) -> list[Request]:
    stride = len(tokens) // len(lengths)
    return [Request(tokens[i * stride :][:prompt], new) for i, (prompt, new) in enumerate(lengths)]
