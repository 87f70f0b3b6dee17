"""The embedder service: texts to vectors, with an encoder that is loaded at the first call."""

from functools import partial
from typing import TYPE_CHECKING

from gpt2_serve.errors import ModelChanged
from gpt2_serve.messages import EmbedBatch, EmbedderInfo, Embedding
from gpt2_serve.services.hosted.runner import Batcher, ModelRunner
from gpt2_serve.settings import Settings

if TYPE_CHECKING:
    from gpt2_serve.services.hosted.encoder import SentenceEncoder


def embedder_name(settings: Settings) -> str:
    return f"The embedding model {settings.embedding_name}"


def _load(settings: Settings, on_gpu: bool | str, threads: int | None) -> "SentenceEncoder":
    from gpt2_serve.services.hosted.encoder import SentenceEncoder  # only a process that embeds imports torch

    return SentenceEncoder(settings.embedding_model, on_gpu, threads, settings.embedding_revision)


class Embedder:
    def __init__(
        self,
        settings: Settings,
        on_gpu: bool | str = False,
        batcher: Batcher | None = None,
        threads: int | None = None,
    ) -> None:
        """Loads nothing yet. `on_gpu` may also name a device, such as "cuda:1"."""
        self._name = embedder_name(settings)
        self.runner = ModelRunner(self._name, partial(_load, settings, on_gpu, threads), settings)
        self._batcher = batcher

    async def info(self) -> EmbedderInfo:
        return (await self.runner.model()).info

    load = info

    async def embed(self, batch: EmbedBatch, fingerprint: str) -> list[Embedding]:
        sizes = {index: len(text) for index, text in batch.texts.items()}
        with self.runner.holding(sizes):
            encoder = await self.runner.model()
            if encoder.info.fingerprint != fingerprint:  # its vectors must not mix with the old model's
                raise ModelChanged(f"{self._name} has changed since it was last loaded. Try again.")
            inputs = await self.runner.tokenize(sizes, partial(encoder.tokenize, batch), batch.param)
            return await self.runner.run_in_chunks(inputs, self._batcher)

    def close(self) -> None:
        self.runner.close()
