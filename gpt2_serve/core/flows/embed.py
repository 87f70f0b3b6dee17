"""The embedding flow: settle the options, look each text up, compute what is missing, store."""

from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

from gpt2_serve.core.caller import Caller
from gpt2_serve.core.flows.each_cached import CacheStatus, each_cached
from gpt2_serve.errors import InvalidRequest, check_limit, quote, too_long
from gpt2_serve.messages import EmbedBatch, EmbedderInfo, Embedding, PoolingConfig
from gpt2_serve.services.interface import CacheService, EmbedderService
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


class Embedded(NamedTuple, Generic[Vectors]):
    cache: CacheStatus
    texts: list[Vectors]
    fingerprint: str  # of the model that made them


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
