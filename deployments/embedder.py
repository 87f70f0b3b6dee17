"""The Embedder deployment: the embedder service, with `@serve.batch` joining many requests' texts."""

import os
from typing import Any

from ray import serve

from gpt2_serve.cluster.calls import returning_errors
from gpt2_serve.cluster.on_demand import MAX_BATCH_SIZE, has_gpu
from gpt2_serve.messages import EmbedBatch, EmbedderInfo, Embedding
from gpt2_serve.services import embedder
from gpt2_serve.settings import Settings


class Embedder:
    def __init__(self, settings: Settings) -> None:
        """Loads nothing: if a constructor fails, the call that woke it is never answered."""
        self._service = embedder.Embedder(settings, has_gpu(), self._run_batch)

    @serve.batch(max_batch_size=MAX_BATCH_SIZE, batch_wait_timeout_s=0)
    async def _run_batch(self, chunks: list[list[Any]]) -> list[list[Any]]:
        return await self._service.runner.run_batch(chunks)

    async def ping(self) -> None:
        pass

    async def check_health(self) -> None:
        self._service.runner.check()

    @returning_errors
    async def info(self) -> EmbedderInfo:
        return await self._service.info()

    @returning_errors
    async def embed(self, batch: EmbedBatch, fingerprint: str) -> list[Embedding]:
        return await self._service.embed(batch, fingerprint)

    async def stats(self) -> dict[str, int]:
        runner = self._service.runner
        return {"pid": os.getpid(), "texts": runner.num_rows, "passes": runner.num_passes}
