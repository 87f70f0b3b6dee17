"""Finds the flows of the model that a request names. The ingress and the job runner each have a registry."""

from collections.abc import Callable

from gpt2_serve.core.flows.embed import EmbedFlow
from gpt2_serve.core.flows.flows import Flows
from gpt2_serve.errors import served_name
from gpt2_serve.services.interface import CacheService, EmbedderService, GeneratorService, TokenizerService
from gpt2_serve.settings import Settings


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
