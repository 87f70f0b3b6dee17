"""The flows of each served model, found by the name that a request gives."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gpt2_serve.core.chat import ChatFlow
from gpt2_serve.core.complete import Completion, CompletionFlow
from gpt2_serve.core.embed import Embedded, EmbedFlow, Floats, HiddenStatesFlow
from gpt2_serve.core.requests import ChatBody, CompletionBody, EmbedBody
from gpt2_serve.core.score import ScoreFlow
from gpt2_serve.errors import served_name
from gpt2_serve.messages import Caller, ModelInfo, StatesQuery
from gpt2_serve.services.interface import CacheService, EmbedderService, GeneratorService, TokenizerService
from gpt2_serve.settings import Settings


class Flows:
    """The flows of one GPT-2, over its services."""

    def __init__(
        self,
        settings: Settings,
        tokenizer: TokenizerService,
        generator: GeneratorService,
        cache: CacheService,
    ) -> None:
        """`settings` are those that `Settings.for_model` gives."""
        self.settings = settings
        self.name = settings.names[0]
        self.tokenizer = tokenizer
        self.generator = generator
        used_cache = cache if settings.cache_bytes else None
        self.complete = CompletionFlow(settings, tokenizer, generator, used_cache)
        self.chat = ChatFlow(settings, tokenizer, generator, self.complete)
        self.score = ScoreFlow(settings, tokenizer, generator, used_cache)
        self.hidden_states = HiddenStatesFlow(settings, tokenizer, generator, used_cache)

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
        return await self.generator.info()


class Registry:
    def __init__(
        self,
        settings: Settings,
        tokenizer: Callable[[str], TokenizerService],
        generator: Callable[[str], GeneratorService],
        cache: CacheService,
        embedder: EmbedderService,
    ) -> None:
        """`tokenizer` and `generator` give a model's services, by its name, and load nothing."""
        self.settings = settings
        self.tokenizer = tokenizer  # it also takes the name of the pipeline's model
        self.names = (*settings.names, *settings.models)
        self.embedder = embedder
        self.embed = EmbedFlow(settings, embedder, cache if settings.cache_bytes else None)
        self._generator, self._cache = generator, cache
        self._flows: dict[str, Flows] = {}
        self.default = self._flows_of(settings.names[0])

    def resolve(self, asked: str | None) -> Flows:
        """Returns a model's flows, by a served name or its last part. No name is the default model."""
        if asked is None:
            return self.default
        name = asked if asked in self.settings.models else served_name(asked, self.names)
        return self._flows_of(name) if name in self.settings.models else self.default

    def _flows_of(self, name: str) -> Flows:
        if name not in self._flows:
            settings = self.settings.for_model(name)
            self._flows[name] = Flows(settings, self.tokenizer(name), self._generator(name), self._cache)
        return self._flows[name]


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
