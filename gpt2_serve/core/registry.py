"""The flows of each served model, found by the name that a request gives.

A model may change at any time. So each request has flows of its own, which keep to the first version that
they see, and a request that loses its version before it has sent anything starts over.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, TypeVar, cast

import numpy as np

from gpt2_serve.core.chat import ChatFlow
from gpt2_serve.core.complete import Completion, CompletionFlow
from gpt2_serve.core.embed import Embedded, EmbedFlow, Floats, HiddenStatesFlow
from gpt2_serve.core.requests import ChatBody, CompletionBody, EmbedBody
from gpt2_serve.core.score import ScoreFlow
from gpt2_serve.errors import ModelChanged, ModelUnavailable
from gpt2_serve.messages import Caller, ModelInfo, StatesQuery, Update
from gpt2_serve.models.catalog import Catalog, Listed
from gpt2_serve.sampling_params import Constraint
from gpt2_serve.services.interface import (
    CacheService,
    ChooseTokenizer,
    EmbedderService,
    GeneratorService,
    TokenizerService,
    WhichTokenizer,
)
from gpt2_serve.services.single_flight import SingleFlight

# Before each new start of a request. Together they outlast the time in which replicas may disagree.
PAUSES_S = (0, 0.02, 0.05, 0.1, 0.2, 0.4, 0.8, 1.2)
OTHER_REPLICA_TRIES = 16

Result = TypeVar("Result")


class OneVersion:
    """A model's generator, as one request sees it: every description is of the same version."""

    def __init__(self, generator: GeneratorService, name: str) -> None:
        self._generator, self._name = generator, name
        self._first: ModelInfo | None = None
        self._running: ModelInfo | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._generator, name)

    @property
    def tokenizer_digest(self) -> str:
        return (self._first or self._generator).tokenizer_digest

    async def info(self, background: bool = False) -> ModelInfo:
        self._running = self._running or self._same(await self._generator.info(background))
        return self._running

    async def describe(self, constraint: Constraint | None = None, owner: str = "") -> ModelInfo:
        if self._first and not constraint:
            return self._first
        return self._same(await self._generator.describe(constraint, owner))

    def _same(self, info: ModelInfo) -> ModelInfo:
        self._first = self._first or info
        if info.version != self._first.version:
            raise ModelChanged(f"The model {self._name} changed during the request. Send it again.")
        return info


class Flows:
    """The flows of one GPT-2, for one request."""

    def __init__(self, models: "Registry", name: str, listed: Listed | None) -> None:
        """The default model is not `listed`."""
        self.name, self.listed = name, listed
        self.settings = settings = (
            models.settings.for_entry(name, listed.entry) if listed else models.settings
        )
        self.generator = generator = cast(GeneratorService, OneVersion(models.generator(name), name))

        async def which() -> WhichTokenizer:
            if not listed:
                return WhichTokenizer(None, generator.tokenizer_digest)
            # Of a model that can be replaced, only a generator knows which version is in use.
            known = await generator.describe() if listed.stamp else generator
            return WhichTokenizer(name, known.tokenizer_digest, listed.entry)

        self.tokenizer = tokenizer = models.tokenizer(which)
        self.complete = CompletionFlow(settings, tokenizer, generator, models.cache, models.flights)
        self.chat = ChatFlow(settings, tokenizer, generator, self.complete)
        self.score = ScoreFlow(settings, tokenizer, generator, models.cache)
        self.hidden_states = HiddenStatesFlow(settings, tokenizer, generator, models.cache)

    async def start(self, body: CompletionBody | ChatBody, caller: Caller) -> Completion:
        """As `CompletionFlow.start`."""
        if isinstance(body, ChatBody):
            return await self.chat.start(body.decode(), caller)
        return await self.complete.start(body.decode(), caller)

    async def load(self) -> ModelInfo:
        """Loads the model if need be, and describes it.

        The cached description may be older than a reload with other files, so one token is run to refresh it.
        """
        await self.generator.hidden_states(StatesQuery((np.zeros(1, np.int32),), (0,), "last"))
        await self.tokenizer.special_tokens()  # which loads it
        return await self.generator.info()


class Registry:
    def __init__(
        self,
        catalog: Catalog,
        tokenizer: Callable[[ChooseTokenizer], TokenizerService],
        generator: Callable[[str], GeneratorService],
        cache: CacheService,
        embedder: EmbedderService,
    ) -> None:
        """`tokenizer` and `generator` are called for each request, and load nothing."""
        self.catalog, self.settings = catalog, catalog.settings
        self.tokenizer, self.generator, self.embedder = tokenizer, generator, embedder
        self.cache = cache if self.settings.cache_bytes else None
        self.embed = EmbedFlow(self.settings, embedder, self.cache)
        self.flights: SingleFlight[list[Update]] = SingleFlight()
        self.default_name = self.settings.names[0]

    def resolve(self, asked: str | None) -> Flows:
        """Returns flows for one request, by a served name or its last part. No name is the default model."""
        while asked is not None and (name := self.catalog.served_name(asked)) not in self.settings.names:
            if listed := self.catalog.get(name):  # unless another thread has just removed it
                return Flows(self, name, listed)
        return Flows(self, self.default_name, None)

    async def run(self, asked: str | None, work: Callable[[Flows], Awaitable[Result]]) -> Result:
        """Gives `work` a model's flows, and new ones if the model changes. It must send nothing itself."""
        pauses, tries = list(PAUSES_S), OTHER_REPLICA_TRIES
        while True:
            await self.catalog.look(asked)
            flows = self.resolve(asked)
            try:
                return await work(flows)
            except ModelChanged:
                if not pauses:
                    raise
                await asyncio.sleep(pauses.pop(0))
            except ModelUnavailable:
                # While a folder is damaged, only the replicas that have read it before can answer.
                tries -= 1
                if not (tries and flows.listed and flows.listed.stamp):
                    raise
                if await flows.generator.num_replicas() < 2:
                    raise


async def embed_texts(
    body: EmbedBody, flow: EmbedFlow | HiddenStatesFlow, caller: Caller, first_index: int = 0
) -> Embedded[Floats]:
    """Returns an array for each text: a vector, or with pooling "none", a row for each token.

    `flow` is that of the model which `body.gpt2_name` chooses. Errors count the texts from `first_index`.
    """
    if isinstance(flow, HiddenStatesFlow):
        return await flow.run(replace(body.decode_for_gpt2(), first_index=first_index), caller)
    request = replace(body.decode(flow.settings), first_index=first_index)
    cache, embeddings, fingerprint = await flow.run(request, caller)
    return Embedded(cache, [np.frombuffer(embedding.vector, "<f4") for embedding in embeddings], fingerprint)
