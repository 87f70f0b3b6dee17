"""The embedding flow: settle the options, look each text up, compute what is missing, store."""

from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, Protocol, TypeVar

from gpt2_serve.errors import ContextLengthExceeded, InvalidRequest, quote
from gpt2_serve.flows.caller import Caller
from gpt2_serve.flows.checks import check_limit
from gpt2_serve.flows.each_cached import CacheStatus, each_cached
from gpt2_serve.flows.services import CacheService
from gpt2_serve.settings import Settings

Pooling = Literal["pooler", "cls", "mean"]
Vectors = TypeVar("Vectors")


@dataclass(frozen=True)
class EmbedRequest:
    """A request for vectors, in any dialect. None stands for the checkpoint's own choice."""

    texts: tuple[str, ...]
    param: str  # the field that the texts came in
    pooling: Pooling | None = None
    normalize: bool | None = None
    truncate: bool = False
    dimensions: int | None = None
    first_index: int = 0  # that errors give the first text, when the request is part of a longer list
    keep_end: bool | None = None  # of a text that is truncated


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


class Embedded(NamedTuple, Generic[Vectors]):
    cache: CacheStatus
    texts: list[Vectors]
    fingerprint: str  # of the model that made them


class EmbedderService(Protocol):
    async def load(self) -> EmbedderInfo:
        """Starts an embedder and loads the model, if need be, and describes it."""

    async def info(self) -> EmbedderInfo:
        """Describes the model as it was last loaded. The first call loads it."""

    async def embed(self, batch: EmbedBatch, fingerprint: str) -> list[Embedding]:
        """Returns the texts' vectors, or fails if the model no longer has that fingerprint."""


def too_long(param: str, index: int, text: str, count: int, limit: int) -> ContextLengthExceeded:
    return ContextLengthExceeded(
        f"The embedding model reads {limit} tokens, but {param}[{index}] has {count}: {quote(text)}. "
        "Shorten it, or set truncate to true.",
        param,
    )


class EmbedFlow:
    def __init__(self, settings: Settings, embedder: EmbedderService, cache: CacheService | None) -> None:
        self.settings = settings
        self._embedder = embedder
        self._cache = cache

    async def load(self) -> EmbedderInfo:
        return await self._embedder.load()

    async def info(self) -> EmbedderInfo:
        return await self._embedder.info()

    async def width(self) -> int:
        """Returns the number of values in a vector, with the checkpoint's own pooling."""
        return (await self._embedder.info()).dimensions

    async def run(self, request: EmbedRequest, caller: Caller) -> Embedded[Embedding]:
        check_limit("The number of texts", len(request.texts), self.settings.max_texts, request.param)
        info = await self._embedder.info()
        pooling = self._pooling_config(request, info)
        numbered = list(enumerate(request.texts, request.first_index))
        indices = {text: index for index, text in reversed(numbered)}

        async def compute(texts: list[str]) -> list[Embedding]:
            batch = EmbedBatch(
                {indices[t]: t for t in texts}, request.param, pooling, request.truncate, request.keep_end
            )
            return await self._embedder.embed(batch, info.fingerprint)

        status, embeddings = await each_cached(
            self._cache, caller, (info.fingerprint, pooling, request.keep_end), request.texts, compute
        )
        # `truncate` is not in the key, so that it costs no hits. A hit may thus be a text that was cut.
        for (index, text), embedding in zip(numbered, embeddings, strict=True):
            if embedding.whole_tokens > info.max_tokens and not request.truncate:
                raise too_long(request.param, index, text, embedding.whole_tokens, info.max_tokens)
        return Embedded(status, embeddings, info.fingerprint)

    def _pooling_config(self, request: EmbedRequest, info: EmbedderInfo) -> PoolingConfig:
        model = self.settings.embedding_name
        if request.dimensions not in (None, info.dimensions):
            raise InvalidRequest(
                f"dimensions is {quote(request.dimensions)}, but the vectors of {model} have "
                f"{info.dimensions}, and are not shortened.",
                "dimensions",
            )
        pooling = PoolingConfig(
            (request.pooling,) if request.pooling else info.pooling.modes,
            info.pooling.dense and not request.pooling,
            info.pooling.normalize if request.normalize is None else request.normalize,
        )
        if "pooler" in pooling.modes and not info.has_pooler:
            raise InvalidRequest(
                f'{model} has no pooler weights. Call /embed with pooling "mean" or "cls".', "pooling"
            )
        return pooling
