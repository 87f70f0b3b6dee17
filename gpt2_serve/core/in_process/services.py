"""Joins the services in one process."""

from collections.abc import Callable
from functools import partial

from gpt2_serve.core.flows.embed import EmbedFlow
from gpt2_serve.core.flows.registry import Registry
from gpt2_serve.messages import WhichTokenizer
from gpt2_serve.services.cache import Cache
from gpt2_serve.services.embedder import Embedder
from gpt2_serve.services.generator.generator import Generator
from gpt2_serve.services.generator.model_pool import ModelPool
from gpt2_serve.services.tokenizer import Tokenizers
from gpt2_serve.settings import Settings


class LocalServices:
    """Holds the services beside the generator. Embedding needs no generator, so one is joined later."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._cache = Cache(settings)
        self._tokenizer: Tokenizers | None = None
        card = settings.device if settings.device.startswith("cuda:") else True
        self.embedder = Embedder(
            settings, on_gpu=settings.gpus_per_embedder > 0 and card, threads=settings.threads
        )
        self.embed = EmbedFlow(settings, self.embedder, self._cache if settings.cache_bytes else None)

    def registry(self, pool: ModelPool, generator: Callable[[str], Generator] | None = None) -> Registry:
        """Joins a pool's models, each behind a plain `Generator` unless another way is given."""
        self._tokenizer = Tokenizers(self._settings, pool.default.vocabulary)
        of = self._tokenizer.of

        def which(name: str) -> WhichTokenizer:
            info = pool.slots[name].info if name in pool.slots else None
            return WhichTokenizer(self._settings.other_name(name), info.tokenizer_digest if info else "")

        generator = generator or partial(Generator, pool)
        return Registry(
            self._settings, lambda name: of(partial(which, name)), generator, self._cache, self.embedder
        )

    def close(self) -> None:
        self.embedder.close()
        if self._tokenizer:
            self._tokenizer.close()
