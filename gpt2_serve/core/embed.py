"""The two flows that make vectors: the embedding model's, and that of a GPT-2's hidden states.

Each settles the options, looks every text up, computes what is missing, and stores it.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from gpt2_serve.core.per_text import CacheStatus, each_cached, given_ids, in_parts, layer_number
from gpt2_serve.errors import (
    ContextLengthExceeded,
    GenerationFailed,
    InvalidRequest,
    LimitExceeded,
    check_ids,
    check_limit,
    check_setting,
    quote,
    too_long,
)
from gpt2_serve.messages import (
    LOGITS,
    Caller,
    EmbedBatch,
    EmbedderInfo,
    Embedding,
    ModelInfo,
    PoolingConfig,
    StatesPooling,
    StatesQuery,
    TextOrIds,
    Truncation,
)
from gpt2_serve.services.interface import CacheService, EmbedderService, GeneratorService, TokenizerService
from gpt2_serve.services.token_counts import AtLeast, fewest_tokens, in_groups
from gpt2_serve.settings import Settings

Pooling = Literal["pooler", "cls", "mean"]
Layers = int | tuple[int, ...] | Literal["all"]  # all but one number give each result an axis for them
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

    async def width(self) -> int:
        """Returns the number of values in a vector, with the checkpoint's own pooling."""
        return (await self._embedder.info()).dimensions

    async def run(self, request: EmbedRequest, caller: Caller) -> Embedded[Embedding]:
        check_setting("The number of texts", len(request.texts), self.settings, "max_texts", request.param)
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


Ids = NDArray[np.int32]
Floats = NDArray[np.float32]

PARAM = "inputs"  # the field that holds the texts


@dataclass(frozen=True)
class StatesRequest:
    texts: tuple[TextOrIds, ...]
    layer: Layers | Literal["logits"] = -1
    pooling: StatesPooling = "mean"
    normalize: bool = False
    truncate: bool = False
    keep_end: bool = False  # of a text that is truncated
    first_index: int = 0  # that errors give the first text, when the request is part of a longer list


class HiddenStatesFlow:
    def __init__(
        self,
        settings: Settings,
        tokenizer: TokenizerService,
        generator: GeneratorService,
        cache: CacheService | None,
    ) -> None:
        self._settings = settings
        self._name = settings.names[0]
        self._tokenizer = tokenizer
        self._generator = generator
        self._cache = cache

    async def shape(self, layer: Layers | Literal["logits"]) -> tuple[int, ...]:
        """Returns the shape of one text's pooled result."""
        info = await self._generator.info()
        if layer == "logits":
            return (info.num_logits,)
        return (*(() if isinstance(layer, int) else (len(self._layers(layer, info)),)), info.width)

    async def run(self, request: StatesRequest, caller: Caller) -> Embedded[Floats]:
        """Returns an array for each text: [D], or with no pooling, [T, D]. Any axis of layers is first."""
        check_setting("The number of texts", len(request.texts), self._settings, "max_texts", PARAM)
        info = await self._generator.info()
        asked = self._layers(request.layer, info)
        layers, width = tuple(dict.fromkeys(asked)), info.num_logits if asked == (LOGITS,) else info.width
        ids = await self._checked_ids(request, info, len(asked))

        async def send(texts: tuple[Ids, ...], accepted: bool) -> tuple[str, tuple[Floats, ...]]:
            options = caller.background, caller.owner, accepted, info.version
            found = await self._generator.hidden_states(StatesQuery(texts, layers, request.pooling, *options))
            if not all(np.isfinite(states).all() for states in found.texts):
                raise GenerationFailed(
                    "The hidden states are not finite. If they overflow float16, use precision float32."
                )
            return found.fingerprint, found.texts

        async def compute(missing: list[bytes]) -> list[Floats]:
            texts = [np.frombuffer(text, np.int32) for text in missing if text]
            found = iter(await in_parts(texts, len, send, info.fingerprint))
            return [
                next(found) if text else np.empty((len(layers), 0, width), np.float32) for text in missing
            ]

        # A text is known by the ids that are read, which covers its truncation. Logits and unpooled states
        # take megabytes, and would push all else out of the cache.
        cache = None if request.pooling == "none" or request.layer == "logits" else self._cache
        identity = "hidden states", self._name, info.fingerprint, layers, request.pooling
        status, states = await each_cached(cache, caller, identity, [text.tobytes() for text in ids], compute)
        if isinstance(request.layer, int) or request.layer == "logits":
            states = [each[0] for each in states]
        elif asked != layers:
            states = [each[[layers.index(layer) for layer in asked]] for each in states]
        if request.normalize:
            states = await asyncio.to_thread(_normalized, states)
        return Embedded(status, states, info.fingerprint)

    def _layers(self, layer: Layers | Literal["logits"], info: ModelInfo) -> tuple[int, ...]:
        if isinstance(layer, str):
            return (LOGITS,) if layer == "logits" else tuple(range(info.num_layers + 1))
        given = (layer,) if isinstance(layer, int) else layer
        check_limit("The number of layers", len(given), info.num_layers + 1, "layer")
        return tuple(layer_number(each, info, self._name) for each in given)

    async def _checked_ids(self, request: StatesRequest, info: ModelInfo, num_layers: int) -> list[Ids]:
        ids: list[Ids] = []
        for group in in_groups(request.texts):
            async for own in self._read(group, request, info, len(ids)):
                self._check_text(request, info, len(ids), len(own))
                ids.append(given_ids(own, info, PARAM) if isinstance(own, tuple) else own)
            total = sum(map(len, ids))
            self._check_total(
                request, info, total if len(ids) == len(request.texts) else AtLeast(total), num_layers
            )
        check_ids([int(text.max(initial=0)) for text in ids], info.vocab_size, PARAM)
        return ids

    async def _read(
        self, group: list[TextOrIds], request: StatesRequest, info: ModelInfo, first: int
    ) -> AsyncIterator[Ids | tuple[int, ...]]:
        """Yields the ids that are read of each input. For its logits, a text is read as a prompt is."""
        texts, context = [text for text in group if isinstance(text, str)], info.context
        if (
            texts
            and not request.truncate
            and (fewest := await fewest_tokens(self._tokenizer, texts[0], context))
        ):
            self._check_text(request, info, first, fewest)
        found: deque[Ids | tuple[int, ...]] = deque()
        if texts and request.layer == "logits":
            start = () if info.start_id is None else (info.start_id,)
            for text, prompt in zip(texts, await self._tokenizer.encode(texts, context), strict=True):
                if not request.truncate and prompt.count > context:
                    self._check_text(request, info, first + group.index(text), prompt.count)
                found.append(prompt.ids if text else start)
        elif texts:
            truncation = Truncation(context, request.keep_end) if request.truncate else None
            found += (
                tokens.ids for tokens in await self._tokenizer.tokenize(texts, True, False, (), truncation)
            )
        kept = slice(-context, None) if request.keep_end else slice(context)
        for given in group:
            yield found.popleft() if isinstance(given, str) else given[kept] if request.truncate else given

    def _check_text(self, request: StatesRequest, info: ModelInfo, position: int, count: int) -> None:
        name = f"{PARAM}[{request.first_index + position}]"
        if count > info.context:
            raise ContextLengthExceeded(
                f"The model {self._name} reads {info.context} tokens, but {name} has {count}: "
                f"{quote(request.texts[position])}. Shorten it, or set truncate to true.",
                PARAM,
            )
        if request.pooling != "none" and not count:
            raise InvalidRequest(f"{name} has no tokens to embed.", PARAM)

    def _check_total(self, request: StatesRequest, info: ModelInfo, total: int, num_layers: int) -> None:
        check_setting("The number of tokens to compute", total, self._settings, "max_computed_tokens", PARAM)
        vectors, limit = (
            (total if request.pooling == "none" else len(request.texts)) * num_layers,
            self._settings.max_hidden_values,
        )
        if vectors * info.width > limit:
            raise LimitExceeded(
                f"The reply would hold {vectors} vectors of {info.width} values, or {vectors * info.width} "
                f"in all, and the limit is {limit}. Send fewer texts at once, or raise max_hidden_values.",
                PARAM,
            )


def _normalized(texts: list[Floats]) -> list[Floats]:
    """Scales each vector to length 1. One of zeros stays as it is."""
    lengths = (np.sqrt(np.square(each, dtype=np.float64).sum(axis=-1, keepdims=True)) for each in texts)
    return [
        (each / length.clip(1e-12)).astype(np.float32) for each, length in zip(texts, lengths, strict=True)
    ]
