"""The pipeline service: the transformers task that /forward runs, when that is not text generation."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpt2_serve.flows.checks import check_limit
from gpt2_serve.flows.forward import Input, task_of
from gpt2_serve.services.hosted.runner import Batcher, ModelRunner
from gpt2_serve.settings import Settings

if TYPE_CHECKING:
    from gpt2_serve.services.hosted.task import TaskPipeline


def pipeline_name(settings: Settings) -> str:
    source = settings.pipeline_model
    if source is None:
        return f"The default {settings.task} model"
    return f"The {settings.task} model {Path(source).name if source.startswith('/') else source}"


def _load(settings: Settings, on_gpu: bool | str) -> "TaskPipeline":
    from gpt2_serve.services.hosted.task import TaskPipeline  # only a process that runs it imports torch

    return TaskPipeline(task_of(settings), settings.pipeline_model, on_gpu)


class Pipeline:
    def __init__(
        self, settings: Settings, on_gpu: bool | str = False, batcher: Batcher | None = None
    ) -> None:
        """Loads nothing yet. `on_gpu` may also name a device, such as "cuda:1"."""
        self.runner = ModelRunner(pipeline_name(settings), partial(_load, settings, on_gpu), settings)
        self._batcher = batcher
        self._max_entries = settings.max_logprob_entries

    async def config(self) -> dict[str, Any]:
        return (await self.runner.model()).config

    async def run(self, inputs: list[Input]) -> list[Any]:
        sizes = {
            index: len(given) if isinstance(given, str) else sum(map(len, given.values()))
            for index, given in enumerate(inputs)
        }
        with self.runner.holding(sizes):
            task = await self.runner.model()
            items = await self.runner.tokenize(
                sizes, lambda index: task.tokenize(inputs[index], index), "inputs"
            )
            entries = sum(item.content.entries for item in items)
            check_limit("The number of values in the reply", entries, self._max_entries, "inputs")
            return await self.runner.run_in_chunks(items, self._batcher)

    def close(self) -> None:
        self.runner.close()
