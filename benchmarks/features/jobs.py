"""The jobs that are timed, what runs one, and when two answers to one agree."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

PROMPT_WORDS, PARAGRAPH_WORDS = 24, 100
NEW_TOKENS = 32
STREAMS = 16  # the most that are open at once
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# The default transcript ends a reply early, at the next turn. With this one, all contenders do equal work.
CHAT_TEMPLATE = "{% for message in messages %}User: {{ message.content }}\n{% endfor %}Assistant:"

FIXED_LENGTH = {"max_tokens": NEW_TOKENS, "ignore_eos": True}
GREEDY = FIXED_LENGTH | {"temperature": 0}


class Feature(NamedTuple):
    method: str  # of `LLM`
    options: dict[str, Any]  # by the API's names
    large: int  # the inputs of the large job. The small one has one
    quick: int  # and of the large job under --quick


FEATURES = {
    "stream": Feature("stream", GREEDY, large=STREAMS, quick=8),
    "generate": Feature("generate", GREEDY, large=128, quick=16),
    "constrained": Feature(
        "generate",
        {"guided_regex": r"( [a-z]{1,12}){12}\.", "max_tokens": 160, "temperature": 0},
        large=64,
        quick=8,
    ),
    "beams": Feature("generate", FIXED_LENGTH | {"num_beams": 5}, large=16, quick=2),
    "chat": Feature("chat", GREEDY | {"skip_special_tokens": False}, large=64, quick=8),
    "score": Feature("score", {}, large=128, quick=16),
    "embed": Feature("embed", {"truncate": True}, large=512, quick=32),
}


@dataclass(frozen=True)
class Job:
    feature: str
    method: str
    options: dict[str, Any]
    texts: list[str]

    @property
    def name(self) -> str:
        return f"{self.feature}, {len(self.texts)}"

    def warm_up(self) -> "Job":
        """Returns a job that takes the same path, and little time."""
        shorter = {"max_tokens": 2} if "max_tokens" in self.options else {}
        return replace(self, texts=self.texts[:1], options=self.options | shorter)


def make_job(feature: str, paragraphs: list[str]) -> Job:
    method, options, *_ = FEATURES[feature]
    words = PARAGRAPH_WORDS if method in ("score", "embed") else PROMPT_WORDS
    return Job(feature, method, options, [" ".join(each.split()[:words]) for each in paragraphs])


def conversation(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


# For each of a job's texts: its completion, its log-probability or its vector.
Answers = list[Any]


@dataclass(frozen=True)
class Contender:
    name: str
    run: Callable[[Job], Answers]
    takes: Callable[[Job], bool] = lambda job: True
    loads_each_time: bool = False  # so its time includes starting and loading the model


def same_bits(job: Job, first: Answers, second: Answers) -> bool:
    if job.method == "embed":  # a float32 has more than one spelling in JSON
        return np.array_equal(np.array(first, np.float32), np.array(second, np.float32))
    return first == second


def close(job: Job, first: Answers, second: Answers) -> bool:
    """Allows for another library's arithmetic. After a near tie, a greedy text goes its own way."""
    if len(first) != len(second):
        return False
    if job.method == "score":
        return np.allclose(first, second, rtol=1e-3, atol=0)
    if job.method == "embed":
        return np.allclose(first, second, rtol=0, atol=1e-4)
    return sum(a == b for a, b in zip(first, second, strict=True)) >= len(first) / 2
