"""Makes the requests of one call of `generate`, `chat` or `stream`, whose options may differ by prompt."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from more_itertools import chunked, consume

from gpt2_serve.core import inputs as read
from gpt2_serve.core.chat import ChatRequest
from gpt2_serve.core.complete import Completion
from gpt2_serve.core.registry import Flows
from gpt2_serve.core.requests import ChatBody, CompletionBody
from gpt2_serve.core.validation import CompletionRequest, with_defaults
from gpt2_serve.errors import ContextLengthExceeded, InvalidRequest
from gpt2_serve.library import processors
from gpt2_serve.library.call import Call
from gpt2_serve.library.calls import in_batches
from gpt2_serve.messages import Caller
from gpt2_serve.results import Choice
from gpt2_serve.sampling_params import OPTIONS, Phrases, StopStrings, TokenIds

# Twice what the engine runs at once is in flight, so that a sequence that ends is replaced at the next step.
COMPLETION_BATCHES = 32
CHECKED_AT_ONCE = 256

# How deep in lists one value of an option lies. With one list more, there is a value for each prompt.
_DEPTHS = {
    **{name: 1 for name, option in OPTIONS.items() if option.type in (StopStrings, TokenIds)},
    **{name: 2 for name, option in OPTIONS.items() if option.type == Phrases},
    **dict.fromkeys(("guided_choice", "logits_processor", "tools"), 1),
}


class _Plan(NamedTuple):
    """What the options of a prompt come to."""

    flows: Flows
    request: CompletionRequest
    processors: processors.Processors


class Completions:
    def __init__(
        self, call: Call, inputs: read.Inputs[Any], options: Mapping[str, Any], is_chat: bool = False
    ) -> None:
        self._call, self._runtime, self._inputs, self._is_chat = call, call.runtime, inputs, is_chat
        self._param, self._unit = ("messages", "conversation") if is_chat else ("prompt", "prompt")
        fields = (*(ChatBody if is_chat else CompletionBody).model_fields, *processors.OPTIONS)
        lists = {
            name: read.per_input(value, _DEPTHS.get(name, 0), name)
            for name, value in options.items()
            if name in fields
        }
        self._each = {name: values for name, values in lists.items() if values is not None}
        self._shared = {name: value for name, value in options.items() if name not in self._each}
        if inputs.count is not None:
            self._check_count(inputs.count)
        self._first = self._plan(0) if all(self._each.values()) else self._decode(self._shared)

    def run(self, progress: bool) -> list[Choice]:
        """Returns every prompt's choices, in order."""
        width, rows = self._first.request.params.num_rows, self._runtime.batch_limits.sequences
        alone = self._is_chat or bool(self._each)
        per_batch = 1 if alone else max(2 * rows // (COMPLETION_BATCHES * width), 1)
        in_flight = max(2 * rows // (per_batch * width), 2)

        # A prompt that cannot fit is found first, and not after hours of work on those before it.
        if (self._inputs.count or 0) > per_batch * in_flight:
            batches = chunked(self._inputs, 1 if alone else CHECKED_AT_ONCE)
            consume(
                in_batches(partial(self._submit, self._check), batches, 1, self._inputs, self._unit, False)
            )
        submit, batches = partial(self._submit, self._answer), chunked(self._inputs, per_batch)
        with closing(in_batches(submit, batches, in_flight, self._inputs, self._unit, progress)) as answers:
            found = list(answers)
        if self._each:
            self._check_count(len(found))
        return [replace(choice, index=index) for index, choice in enumerate(itertools.chain(*found))]

    def stream(self, put: Callable[[str], object]) -> Future[None]:
        """Starts on the one prompt as `Runtime.forward` does, or raises."""
        prompts, plan = tuple(itertools.islice(self._inputs, 2)), self._first
        for name, wrong in (
            ("prompt", len(prompts) != 1),
            ("n", plan.request.params.n > 1),
            ("logprobs", plan.request.params.logprobs is not None),
            ("return_token_ids", plan.request.return_token_ids),
        ):
            if wrong:
                raise InvalidRequest(
                    f"stream gives one prompt's one text. For this {name}, use generate.", name
                )
        self._check_count(1)
        plan = plan._replace(request=replace(plan.request, stream=True))
        return self._runtime.forward(self._runtime.run(self._begin, plan, 0, prompts), put)

    def _submit(self, work: Any, first: int, batch: Sequence[Any]) -> Future[Any]:
        return self._runtime.submit(work, self._plan(first) if self._each else self._first, first, batch)

    def _plan(self, index: int) -> _Plan:
        if any(index >= len(values) for values in self._each.values()):
            self._check_count(index + 1, "at least ")
        try:
            return self._decode(self._shared | {name: values[index] for name, values in self._each.items()})
        except InvalidRequest as error:
            raise self._located(error, index) if error.param in self._each else error from None

    def _decode(self, options: dict[str, Any]) -> _Plan:
        own = processors.Processors(**{name: options[name] for name in processors.OPTIONS if name in options})
        fields = {name: value for name, value in options.items() if name not in processors.OPTIONS}
        body: ChatBody | CompletionBody
        if self._is_chat:
            body = ChatBody.of(**fields | {"messages": [{"role": "user", "content": ""}]})
        else:
            body = CompletionBody.of(**fields)
        if body.stream:
            advice = "leave it out, for a whole reply" if self._is_chat else "call llm.stream(prompt)"
            raise InvalidRequest(f"stream is not an option here: {advice}.", "stream")
        request = body.decode()
        flows = self._call.flows(body.model)
        return _Plan(flows, request.completion if isinstance(request, ChatRequest) else request, own)

    def _check_count(self, count: int, bound: str = "") -> None:
        for name, values in self._each.items():
            if len(values) != count:
                raise InvalidRequest(
                    f"{name} should be one value, or a list with one for each {self._unit}, but it has "
                    f"{len(values)} for {bound}{count}.",
                    name,
                )

    async def _answer(self, plan: _Plan, first: int, batch: Sequence[Any]) -> list[Choice]:
        return (await (await self._start(plan, first, batch)).answer()).results

    async def _check(self, plan: _Plan, first: int, batch: Sequence[Any]) -> None:
        await self._start(plan._replace(processors=processors.Processors()), first, batch)

    async def _start(self, plan: _Plan, first: int, batch: Sequence[Any]) -> Completion:
        """Validates a batch. If a prompt is at fault, the error gives its index among all the caller's."""
        try:
            return await self._begin(plan, first, batch)
        except InvalidRequest as error:
            about_it = error.param in (self._param, *self._each) or isinstance(error, ContextLengthExceeded)
            if not about_it or (self._is_chat and self._inputs.count == 1):
                raise
            refusal = error
        for index, prompt in enumerate(batch if len(batch) > 1 else (), first):
            await self._start(plan, index, (prompt,))
        raise self._located(refusal, first)

    async def _begin(self, plan: _Plan, first: int, batch: Sequence[Any]) -> Completion:
        flows, request, own = plan
        if own:
            info = await flows.generator.info()
            params = with_defaults(request, info).params
            own.check(params.num_beams)
            is_alone = self._inputs.count == 1 and params.num_candidates == 1
            callbacks = tuple(
                partial(own.callback, self, index, prompt, info.device, is_alone, params.num_beams > 1)
                for index, prompt in enumerate(batch, first)
            )
            request = replace(request, callbacks=callbacks)
        if self._is_chat:
            return await flows.chat.start(ChatRequest(batch[0], request), Caller())
        return await flows.complete.start(replace(request, prompts=tuple(batch)), Caller())

    def _located(self, error: InvalidRequest, index: int) -> InvalidRequest:
        return type(error)(f"{self._param}[{index}]: {error}", error.param)
