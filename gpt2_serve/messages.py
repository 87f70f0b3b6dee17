"""The frozen types that the flows and the services exchange."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gpt2_serve.machine.capacity import LEAST_ROWS
from gpt2_serve.results import FinishReason as FinishReason
from gpt2_serve.sampling_params import SamplingParams

ModelState = Literal["loaded", "loading", "not_loaded", "failed", "unknown"]
StatesPooling = Literal["none", "last", "mean"]
TextOrIds = str | tuple[int, ...]
LOGITS = -1  # stands for a layer, to ask for the head's output


@dataclass(frozen=True)
class Prompt:
    ids: tuple[int, ...]
    seed: int = 0
    echo: bool = False


class LogitsCallback(Protocol):
    """A Python caller's own code, which edits one sequence's logits before each pick. It may be slow."""

    call: object  # the callbacks of one call run in turn

    def __call__(
        self, tokens: list[int], num_prompt: int, logits: NDArray[np.float32]
    ) -> NDArray[np.float32]:
        """Returns the logits [V] to pick from. It may change those that it is given."""


@dataclass(frozen=True)
class Generation:
    """A validated request. Sequence `p * num_candidates + i` is candidate i of prompt p."""

    prompts: tuple[Prompt, ...]
    params: SamplingParams
    background: bool = False  # queued work, which yields to live requests
    cache_salt: str = ""  # prefixes are shared only between requests of one API key
    # When resumed: the ids that the client has of each sequence, or None for one that has finished.
    delivered: tuple[tuple[int, ...] | None, ...] = ()
    version: str = ""  # of the model that it was checked against. No other may run it
    callbacks: tuple[Callable[[], LogitsCallback], ...] = ()  # for each prompt, or none: makes a sequence's


class TokenLogprob(NamedTuple):
    id: int
    token: str  # its name, which for part of a character spells out the bytes
    text: str  # what the choice's text gained with it
    offset: int  # in code points, into the choice's whole text
    logprob: float | None  # None for a prompt's first token, which nothing predicts
    top: tuple[tuple[int, str, float], ...]  # the likeliest tokens: id, name, log-probability
    rank: int = 0  # only in a chunk's prompt_logprobs


@dataclass(frozen=True)
class Chunk:
    """The next piece of one choice. A whole choice is one chunk with a finish reason."""

    index: int
    text: str = ""
    ids: tuple[int, ...] = ()  # of the generated tokens
    logprobs: tuple[TokenLogprob, ...] = ()
    total_logprob: float = 0.0  # of the generated tokens, when candidates are being ranked
    finish_reason: FinishReason | None = None
    prompt_logprobs: tuple[TokenLogprob, ...] = ()  # in its last piece

    @property
    def num_tokens(self) -> int:
        return len(self.ids)

    @property
    def num_logprobs(self) -> int:
        return len(self.logprobs) + len(self.prompt_logprobs)


def join_chunks(chunks: list[Chunk]) -> list[Chunk]:
    """Merges the consecutive pieces of each choice, and orders the choices by index."""
    pieces: dict[int, list[Chunk]] = {}
    for chunk in chunks:
        pieces.setdefault(chunk.index, []).append(chunk)
    return [
        Chunk(
            index,
            "".join(part.text for part in parts),
            tuple(token for part in parts for token in part.ids),
            tuple(entry for part in parts for entry in part.logprobs),
            sum(part.total_logprob for part in parts),
            parts[-1].finish_reason,
            parts[-1].prompt_logprobs,
        )
        for index, parts in sorted(pieces.items())
    ]


@dataclass(frozen=True)
class Update:
    """One message from a generator: at most one chunk for each sequence."""

    fingerprint: str
    chunks: tuple[Chunk, ...]
    cached_tokens: int = 0  # of the prompts that have started, which an earlier request had computed


class Window(NamedTuple):
    """Tokens that fit the model's context. Those from `first_scored` on are scored."""

    ids: NDArray[np.int32]
    first_scored: int
    look_past_end: bool = False  # also find how likely a new word is after the last token
    rivals: tuple[int, ...] = ()  # other last tokens, which are scored from the same row, after its own


@dataclass(frozen=True)
class ScoreQuery:
    windows: tuple[Window, ...]
    detailed: bool = False
    background: bool = False
    cache_salt: str = ""
    accepted: bool = False  # an earlier part of the request was admitted, so this one is not refused
    version: str = ""  # as in Generation
    num_top: int = 0  # likeliest tokens to find at each position, if detailed
    temperature: float = 1.0
    layer: int | None = None  # whose states go to the head, if not the last's


class Scores(NamedTuple):
    """An entry for each token scored. All but the first are empty unless details were asked for."""

    logprobs: NDArray[np.float32]
    ranks: NDArray[np.int32] = np.empty(0, np.int32)
    entropies: NDArray[np.float32] = np.empty(0, np.float32)
    # Where a token starts a word, the log-probability that one would; else 0. One more may follow the end.
    boundaries: NDArray[np.float32] = np.empty(0, np.float32)
    variances: NDArray[np.float32] = np.empty(0, np.float32)
    top_ids: NDArray[np.int32] = np.empty((0, 0), np.int32)  # [N, K], the likeliest first
    top_logprobs: NDArray[np.float32] = np.empty((0, 0), np.float32)

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves out details that were not asked for, since even an empty array is slow to pickle."""
        return Scores, tuple(self) if any(map(len, self[1:])) else self[:1]

    def without_last(self) -> "Scores":
        """Drops the last token. Its boundary stays, as the one that follows the end."""
        count = len(self.logprobs) - 1
        kept = Scores._make(part[:count] for part in self)
        return kept._replace(boundaries=self.boundaries[: count + 1])


@dataclass(frozen=True)
class WindowScores:
    fingerprint: str
    windows: tuple[Scores, ...]


@dataclass(frozen=True)
class StatesQuery:
    """Asks for the hidden states of texts that fit the context. The last fields are as in ScoreQuery."""

    texts: tuple[NDArray[np.int32], ...]
    layers: tuple[int, ...]  # from 0 for the embeddings, to the number of layers. Or (LOGITS,)
    pooling: StatesPooling
    background: bool = False
    cache_salt: str = ""
    accepted: bool = False
    version: str = ""


@dataclass(frozen=True)
class States:
    fingerprint: str
    texts: tuple[NDArray[np.float32], ...]  # each [layers, D], or with no pooling, [layers, T, D]


class Tokens(NamedTuple):
    ids: NDArray[np.int32]
    spans: NDArray[np.int32]  # [N, 2] in code points, the end exclusive; empty unless asked for


NO_SPANS = np.empty((0, 2), np.int32)


class Truncation(NamedTuple):
    """How much of a text to keep. Any tokens that are put round it are kept, and count."""

    num_tokens: int
    keep_end: bool = False


@dataclass(frozen=True)
class Encoded:
    count: int  # of the whole text
    ids: tuple[int, ...]  # its end, no longer than was asked for

    @classmethod
    def end_of(cls, tokens: Tokens, keep: int) -> "Encoded":
        return cls(len(tokens.ids), tuple(tokens.ids[-keep:].tolist()))

    def as_prompt(self) -> tuple[int, ...]:
        """Returns the ids. If the text was cut, a dummy id is added, so that the length check still fails."""
        return self.ids[:1] + self.ids if self.count > len(self.ids) else self.ids


class ControlTokens(NamedTuple):
    """The tokens that only a template may write, where a tokenizer sets `sanitize_control_tokens`."""

    as_text: Mapping[str, tuple[int, ...]]  # the ids of each as plain text, or none if it has no other ids
    newline: tuple[int, ...]  # the ids of one, which leads a part of a prompt so that no space is put there
    encloses: bool  # whether `add_special_tokens` adds any


class ChatTemplate(NamedTuple):
    source: str | None = None  # with none, a conversation is a plain transcript
    tokens: Mapping[str, str] = {}  # the special ones, by role, such as eos_token
    failure: str | None = None  # why it could not be fetched
    control_tokens: ControlTokens | None = None


@dataclass(frozen=True)
class ModelInfo:
    fingerprint: str
    context: int
    vocab_size: int  # ids that both the model and the tokenizer know
    start_id: int | None  # what an empty prompt stands for
    device: str
    kernels: str
    precision: str
    batch_invariant: bool
    cuda_graphs: bool = False
    overlap: bool = False  # the host prepares and delivers while the device computes
    warnings: tuple[str, ...] = ()  # such as why a faster path is not in use
    model_digest: str = ""  # of the weights and the tokenizer alone, so the same on every device and release
    tokenizer_digest: str = ""
    bos_id: int | None = None  # what a scored text starts from
    stop_ids: frozenset[int] = frozenset()
    special_ids: frozenset[int] = frozenset()
    config: dict[str, Any] = field(default_factory=dict)  # the model's config.json
    defaults: dict[str, Any] = field(default_factory=dict)  # of sampling options, from the checkpoint
    chat_template: ChatTemplate = field(default_factory=ChatTemplate)
    num_layers: int = 0
    width: int = 0  # of a hidden state
    max_rows: int = LEAST_ROWS  # that one generator runs at once
    num_logits: int = 0  # the width of the head, which may be padded beyond `vocab_size`
    version: str = ""  # of all that its files and settings say, so the same on every device
    base: str | None = None  # the source of the model whose weights an adapter shares


class ModelStatus(NamedTuple):
    """A model as one generator has it. What describes it is known from its first load on."""

    state: ModelState
    context: int | None = None
    precision: str | None = None
    fingerprint: str | None = None
    error: str | None = None  # why it failed, or why its newest files are not in use
    base: str | None = None

    @classmethod
    def of(cls, state: ModelState, info: ModelInfo | None, error: str | None = None) -> "ModelStatus":
        if not info:
            return cls(state, error=error)
        return cls(state, info.context, info.precision, info.fingerprint, error, info.base)


@dataclass(frozen=True)
class PoolingConfig:
    """Says how token states become one vector. Its repr is part of the cache key."""

    modes: tuple[str, ...]  # their results are concatenated
    dense: bool  # whether the checkpoint's layers after its pooling follow
    normalize: bool


@dataclass(frozen=True)
class EmbedderInfo:
    fingerprint: str
    pooling: PoolingConfig  # the checkpoint's own
    dimensions: int  # of the vectors that it gives
    max_tokens: int
    has_pooler: bool
    model_digest: str = ""  # of its files alone, so the same on every device and release


@dataclass(frozen=True)
class EmbedBatch:
    """The texts that the cache lacks, by their indices in the request."""

    texts: dict[int, str]
    param: str
    pooling: PoolingConfig
    truncate: bool
    keep_end: bool | None = None  # None leaves the side to the checkpoint's tokenizer


class Embedding(NamedTuple):
    vector: bytes  # little-endian float32
    num_tokens: int  # that were read
    whole_tokens: int  # before truncation


# A text, its words, a `text` with its `text_pair`, or a `table` with its `query`.
Input = str | list[str] | dict[str, Any]


@dataclass(frozen=True)
class PipelineRequest:
    inputs: tuple[Input, ...]
    parameters: Mapping[str, Any] = field(default_factory=dict)  # the pipeline's keyword arguments


@dataclass(frozen=True)
class Caller:
    """Who a request is for, and how it may use the cache and the generator."""

    owner: str = ""  # a digest of the API key; empty on a server without keys
    read_cache: bool = True
    write_cache: bool = True
    background: bool = False  # queued work, which yields to live requests
    entropy: int | None = None  # stands in for fresh randomness, so that a retry draws the same seeds
