"""The results of every way in. `LLM` returns them, HTTP replies encode them, and a file's rows hold them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

from typing_extensions import TypedDict  # pydantic cannot read the standard one before Python 3.12

Result = TypeVar("Result")

FinishReason = Literal["stop", "length"]


class Row(Mapping[str, Any]):
    """Lets a result stand as a row of a table: by its fields' names it gives plain lists and dicts."""

    __slots__ = ()
    __dataclass_fields__: ClassVar[dict[str, Any]]
    ndim = 0  # so pandas takes it for one value, as `__array__` has NumPy do, and not for a list of names

    def __array__(self, dtype: object = None, copy: object = None) -> Any:
        import numpy as np

        return np.fromiter([self], object, 1).reshape(())

    def __getitem__(self, name: str) -> Any:
        if name not in self.__dataclass_fields__:
            raise KeyError(name)
        return _plain(getattr(self, name))

    def __iter__(self) -> Iterator[str]:
        return iter(self.__dataclass_fields__)

    def __len__(self) -> int:
        return len(self.__dataclass_fields__)


def _plain(value: Any) -> Any:
    """A dict by token becomes a list, since a table would give each token a column."""
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return [
            {"id": int(key), **each} if isinstance(each, dict) else {"token": key, "logprob": each}
            for key, each in value.items()
        ]
    return dict(value) if isinstance(value, Row) else value


@dataclass(frozen=True, slots=True)
class Logprobs(Row):
    """Four aligned lists, with an entry for each token. An echoed prompt's first token has None."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class RankedToken(TypedDict):
    logprob: float
    rank: int
    decoded_token: str


PromptLogprobs = list[dict[str, RankedToken] | None]  # at each position, by token id


@dataclass(frozen=True, slots=True)
class Choice(Row):
    """One completion. `index` is the prompt's index times `n`, plus the choice's.

    The fields after `finish_reason` are None unless an option asked for them.
    """

    index: int
    text: str
    finish_reason: FinishReason
    logprobs: Logprobs | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: PromptLogprobs | None = None


@dataclass(frozen=True, slots=True)
class ChatChoice(Choice):
    """One reply. `dropped_messages` counts the oldest messages, which were left out so that it would fit."""

    dropped_messages: int = 0


@dataclass(frozen=True, slots=True)
class Alternative(Row):
    """One of the likeliest tokens at a position. Part of a character is spelt as its bytes."""

    id: int
    text: str
    logprob: float


@dataclass(frozen=True, slots=True)
class TokenScore(Row):
    """One token of a scored text. `start` and `end` index the text.

    `entropy` and `variance`, which is the log-probability's, describe the distribution that the token was
    predicted from. `top` is None unless it was asked for.
    """

    id: int
    text: str
    start: int
    end: int
    logprob: float | None
    rank: int | None
    entropy: float | None
    variance: float | None = None
    top: list[Alternative] | None = None


@dataclass(frozen=True, slots=True)
class WordScore(Row):
    """One word of a scored text. `start` and `end` index the text.

    `shares_token` says that one token holds characters of this word and of another. The first has its score.
    """

    text: str
    start: int
    end: int
    num_tokens: int
    logprob: float | None
    surprisal_bits: float | None
    shares_token: bool = False


@dataclass(frozen=True, slots=True)
class TextScore(Row):
    """How likely a text is, in nats. `tokens` and `words` are empty unless `detail` asked for them."""

    num_tokens: int
    logprob: float
    mean_nll: float | None
    perplexity: float | None
    tokens: list[TokenScore] = field(default_factory=list)
    words: list[WordScore] = field(default_factory=list)


class Answer(NamedTuple, Generic[Result]):
    """The results of one request, in the order of its inputs."""

    results: list[Result]
    fingerprint: str  # of the model that made them
