"""The requests that benchmarks and the check of a card send: passages of a text, and how much to add."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass, replace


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


Contender = Callable[[Workload], list[list[int]]]  # returns each request's new tokens


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def batch(tokens: list[int], size: int) -> Workload:
    return Workload(f"batch {size}", size, _passages(tokens, [(32, 64)] * size))


def prefill(tokens: list[int]) -> Workload:
    return Workload("prefill", 2, _passages(tokens, [(512, 1)] * 2), counts_prompts=True)


def solo(tokens: list[int]) -> Workload:
    return Workload("solo", 1, _passages(tokens, [(32, 64)] * 6))


def late(tokens: list[int]) -> Workload:
    return Workload("solo, late in a text", 1, _passages(tokens, [(896, 128)] * 2))


def sampled(workload: Workload) -> Workload:
    return replace(workload, name=f"{workload.name}, sampled", temperature=0.8, top_p=0.95)


def crowd(tokens: list[int], clients: int = 16, requests: int = 48) -> Workload:
    draw = random.Random(0).randint
    lengths = [(draw(16, 128), draw(16, 128)) for _ in range(requests)]
    return Workload("crowd", clients, _passages(tokens, lengths), temperature=0.8, top_p=0.95)


def _passages(tokens: list[int], lengths: list[tuple[int, int]]) -> list[Request]:
    stride = len(tokens) // len(lengths)
    return [Request(tokens[i * stride :][:prompt], new) for i, (prompt, new) in enumerate(lengths)]
