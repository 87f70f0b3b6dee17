"""The flows of one GPT-2, over its services."""

import numpy as np

from gpt2_serve.core.flows.chat import ChatFlow
from gpt2_serve.core.flows.complete import CompletionFlow
from gpt2_serve.core.flows.hidden_states import HiddenStatesFlow
from gpt2_serve.core.flows.score import ScoreFlow
from gpt2_serve.messages import ModelInfo, StatesQuery
from gpt2_serve.services.interface import CacheService, GeneratorService, TokenizerService
from gpt2_serve.settings import Settings


class Flows:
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

    async def load(self) -> ModelInfo:
        """Loads the model if need be, and describes it.

        A description outlasts its model, which may come back with other files. Running one token renews it.
        """
        await self.generator.hidden_states(StatesQuery((np.zeros(1, np.int32),), 0, "last"))
        return await self.generator.info()
