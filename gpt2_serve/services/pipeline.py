"""The pipeline service: the transformers task that /forward runs, when that is not text generation."""

from functools import partial
from typing import TYPE_CHECKING, Any

from more_itertools import split_into

from gpt2_serve.errors import StartupError, check_limit, check_setting
from gpt2_serve.messages import PipelineRequest
from gpt2_serve.services.hosted.runner import Batcher, ModelRunner, TokenizedInput
from gpt2_serve.services.hosted.task_names import pipeline_source, task_of
from gpt2_serve.settings import Settings, name_of

if TYPE_CHECKING:
    from gpt2_serve.services.hosted.task import TaskPipeline

MAX_ROWS = 65_536  # of one request. A text is a row for each of its candidate labels, or of its windows


def pipeline_name(settings: Settings) -> str:
    source = pipeline_source(settings)
    return f"The {settings.task} model {name_of(source[0])}" if source else "The pipeline"


def _load(settings: Settings, on_gpu: bool | str) -> "TaskPipeline":
    from gpt2_serve.services.hosted.tasks import PIPELINES  # only a process that runs it imports torch

    source = pipeline_source(settings)
    if source is None:
        raise StartupError(f"{settings.task} runs on the generator")
    task = task_of(settings)
    return PIPELINES[task](task, *source, on_gpu)


class Pipeline:
    def __init__(
        self, settings: Settings, on_gpu: bool | str = False, batcher: Batcher | None = None
    ) -> None:
        """Loads nothing yet. `on_gpu` may also name a device, such as "cuda:1"."""
        self.runner = ModelRunner(pipeline_name(settings), partial(_load, settings, on_gpu), settings)
        self._batcher = batcher
        self._settings = settings

    async def config(self) -> dict[str, Any]:
        return (await self.runner.model()).config

    async def run(self, request: PipelineRequest) -> list[Any]:
        """Returns each input's result. The request is measured whole before any of its rows is made."""
        runner, inputs = self.runner, request.inputs
        gap = len(request.parameters.get("delimiter", ""))
        sizes = {index: _characters(given, gap) for index, given in enumerate(inputs)}
        with runner.holding(sizes):
            task = await runner.model()
            (call,) = await runner.each(
                {0: _characters(request.parameters)}, lambda _: task.prepare(request.parameters)
            )
            await runner.each(sizes, lambda i: task.check_length(inputs[i], i, call))
            measured = await runner.tokenize(sizes, lambda i: task.measure(inputs[i], i, call), "inputs")
            costs = [item.content for item in measured]
            entries, num_rows = sum(cost.entries for cost in costs), sum(cost.rows for cost in costs)
            check_setting(
                "The number of values in the reply", entries, self._settings, "max_logprob_entries", "inputs"
            )
            check_limit("The number of texts times their labels or windows", num_rows, MAX_ROWS, "inputs")

            work = {i: max(size, measured[i].num_tokens) for i, size in sizes.items()}
            rows = await runner.each(work, lambda i: task.rows(inputs[i], i, call))
            every_row = enumerate(row for own in rows for row in own)
            items = [TokenizedInput(number, row.num_tokens, row) for number, row in every_row]
            outputs = list(split_into(await runner.run_in_chunks(items, self._batcher), map(len, rows)))
            return await runner.each(work, lambda i: task.result(outputs[i], i, call))

    def close(self) -> None:
        self.runner.close()


def _characters(value: Any, gap: int = 0) -> int:
    """Counts the characters of the texts in a JSON value, and `gap` more for each item of a list."""
    if isinstance(value, dict):
        return sum(map(_characters, value.values()))
    if isinstance(value, list):
        return sum(map(_characters, value)) + gap * len(value)
    return len(value) if isinstance(value, str) else 0
