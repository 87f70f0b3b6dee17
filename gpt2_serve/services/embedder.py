"""The embedder service: texts to vectors, with an encoder that is loaded at the first call."""

from functools import partial
from typing import TYPE_CHECKING

from gpt2_serve.errors import ModelChanged
from gpt2_serve.flows.embed import EmbedBatch, EmbedderInfo, Embedding
from gpt2_serve.services.hosted.runner import Batcher, ModelRunner
from gpt2_serve.settings import Settings

if TYPE_CHECKING:
    from gpt2_serve.services.hosted.encoder import Encoder


def embedder_name(settings: Settings) -> str:
    return f"The embedding model {settings.embedding_name}"


def _load(source: str, on_gpu: bool) -> "Encoder":
    from gpt2_serve.services.hosted.encoder import Encoder  # only a process that embeds imports torch

    return Encoder(source, on_gpu)


class Embedder:
    def __init__(self, settings: Settings, on_gpu: bool = False, batcher: Batcher | None = None) -> None:
        self._name = embedder_name(settings)
        self.runner = ModelRunner(self._name, partial(_load, settings.embedding_model, on_gpu), settings)
        self._batcher = batcher

    async def info(self) -> EmbedderInfo:
        return (await self.runner.model()).info

    async def embed(self, batch: EmbedBatch, fingerprint: str) -> list[Embedding]:
        sizes = {index: len(text) for index, text in batch.texts.items()}
        with self.runner.holding(sizes):
            encoder = await self.runner.model()
            if encoder.info.fingerprint != fingerprint:  # its vectors must not mix with the old model's
                raise ModelChanged(f"{self._name} has changed since it was last loaded. Try again.")
            rows = await self.runner.prepare(sizes, partial(encoder.row, batch), batch.param)
            return await self.runner.in_turns(rows, self._batcher)

    def close(self) -> None:
        self.runner.close()
