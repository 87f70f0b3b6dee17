"""The Pipeline deployment: the pipeline service, with `@serve.batch` joining many requests' inputs."""

from typing import Any

from ray import serve

from gpt2_serve.cluster.calls import returning_errors
from gpt2_serve.cluster.on_demand import MAX_BATCH_SIZE, has_gpu
from gpt2_serve.messages import PipelineRequest
from gpt2_serve.services import pipeline
from gpt2_serve.settings import Settings


class Pipeline:
    def __init__(self, settings: Settings) -> None:
        """Loads nothing: if a constructor fails, the call that woke it is never answered."""
        self._service = pipeline.Pipeline(settings, has_gpu(), self._run_batch)

    @serve.batch(max_batch_size=MAX_BATCH_SIZE, batch_wait_timeout_s=0)
    async def _run_batch(self, chunks: list[list[Any]]) -> list[list[Any]]:
        return await self._service.runner.run_batch(chunks)

    async def ping(self) -> None:
        pass

    async def check_health(self) -> None:
        self._service.runner.check()

    @returning_errors
    async def config(self) -> dict[str, Any]:
        return await self._service.config()

    @returning_errors
    async def run(self, request: PipelineRequest) -> list[Any]:
        return await self._service.run(request)
