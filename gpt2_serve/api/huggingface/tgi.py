"""The routes of Text Generation Inference: its bodies and defaults, and the shapes of its replies."""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Request, Response
from pydantic import Field

from gpt2_serve import __version__
from gpt2_serve.api.access import caller_of
from gpt2_serve.api.body import documented, read_body
from gpt2_serve.api.errors import TgiError, encode_tgi_error
from gpt2_serve.api.replies import long_json_reply
from gpt2_serve.api.sse import EventStream, event
from gpt2_serve.core.complete import Completion
from gpt2_serve.core.fields import Body, TgiGrammar, read_tgi_grammar, sampling_field, sampling_params
from gpt2_serve.core.registry import Flows, Registry
from gpt2_serve.core.validation import CompletionRequest
from gpt2_serve.errors import InvalidRequest, refuse
from gpt2_serve.messages import Chunk, ModelInfo, TokenLogprob, Update
from gpt2_serve.sampling_params import ALIASES, INT_MAX, OPTIONS

# The flow's names for what it refuses, and this dialect's.
NAMES = {"max_tokens": "max_new_tokens", "logprobs": "top_n_tokens", "truncate_prompt_tokens": "truncate"}
_FLOW_NAMES = re.compile(rf"\b({'|'.join(NAMES)})\b")


class TgiParameters(Body):
    field_advice: ClassVar[dict[str, str]] = {
        **dict.fromkeys(
            (*OPTIONS, *ALIASES), "It is a field of /v1/completions, which samples unless do_sample is false."
        ),
        "max_tokens": "Use max_new_tokens.",
        "max_length": "Use max_new_tokens, which does not count the prompt.",
        "stop_sequences": "Use stop.",
        "truncate_prompt_tokens": "Use truncate.",
    }

    max_new_tokens: int = Field(100, ge=1, le=INT_MAX, description="The default shrinks to what fits.")
    do_sample: bool = Field(False, description="A temperature or any filter turns sampling on too.")
    temperature: float = sampling_field("temperature", ge=None, gt=0, description=None)
    top_k: int = sampling_field("top_k")
    top_p: float = sampling_field("top_p", ge=None, gt=0)
    repetition_penalty: float = sampling_field("repetition_penalty")
    frequency_penalty: float = sampling_field("frequency_penalty", description=None)
    seed: int | None = sampling_field("seed", ge=0)
    best_of: int = sampling_field("best_of", default=1, description=None)
    stop: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list, fail_fast=True)
    truncate: int | None = Field(None, ge=1, le=INT_MAX, description="Keep this many tokens from the end.")
    return_full_text: bool | None = Field(None, description="True by default at /, and false elsewhere.")
    details: bool = False
    decoder_input_details: bool = Field(False, description="Also score the prompt's tokens.")
    top_n_tokens: int = Field(0, ge=0, le=INT_MAX)
    typical_p: float = sampling_field("typical_p", ge=None, gt=0)
    grammar: TgiGrammar | None = Field(None, description="Constrains the text: {type: json or regex, value}.")
    adapter_id: str | None = Field(None, description="Chooses a model, as `model` does.")
    watermark: bool = Field(False, description="Only false.")

    @property
    def samples(self) -> bool:
        return self.do_sample or self.temperature != 1 or sampling_params(self).filtered

    @property
    def detailed(self) -> bool:
        return self.details or self.decoder_input_details


class GenerateBody(Body):
    model: str | None = Field(None, description="A served name, or its last part.")
    inputs: str = Field(min_length=1)
    parameters: TgiParameters = Field(default_factory=lambda: TgiParameters.model_validate({}))
    stream: bool | None = Field(None, description="Chooses at /. Elsewhere the route does.")

    @property
    def asked_model(self) -> str | None:
        adapter = self.parameters.adapter_id
        if None not in (self.model, adapter) and self.model != adapter:
            raise InvalidRequest("model and adapter_id disagree. Send one of them.", "adapter_id")
        return adapter if self.model is None else self.model

    def decode(self, stream: bool) -> CompletionRequest:
        given = self.parameters
        rules = (
            ("stream", self.stream not in (None, stream), "does not suit this route"),
            ("watermark", given.watermark, "is not supported"),
            ("best_of", given.best_of > 1 and stream, "above 1 cannot be streamed"),
            ("best_of", given.best_of > 1 and not given.samples, "above 1 needs sampling"),
            ("top_n_tokens", given.top_n_tokens and not (stream or given.detailed), "needs details"),
            ("decoder_input_details", given.decoder_input_details and stream, "cannot be streamed"),
        )
        refuse([InvalidRequest(f"{name} {reason}.", name) for name, broken, reason in rules if broken])
        params = sampling_params(
            given,
            do_sample=given.samples,
            max_tokens=given.max_new_tokens,
            stop=tuple(given.stop),
            include_stop_str_in_output=True,
            skip_special_tokens=True,
            constraint=given.grammar and read_tgi_grammar(given.grammar),
            logprobs=given.top_n_tokens if stream or given.detailed else None,
            n=given.best_of,
            best_first=given.best_of > 1,
            truncate_prompt_tokens=given.truncate,
        )
        # This dialect has no beams, so a checkpoint's are not for it either.
        sent = frozenset(ALIASES.get(name, name) for name in given.model_fields_set) | {"num_beams"}
        return CompletionRequest(
            (self.inputs,), params, given.decoder_input_details, stream, sent, "max_tokens" not in sent
        )


EXAMPLES: dict[str, dict[str, Any]] = {
    "Greedy": {"inputs": "Once upon a time,", "parameters": {"max_new_tokens": 20}},
    "Sampled, with details": {
        "inputs": "Once upon a time,",
        "parameters": {"max_new_tokens": 8, "temperature": 0.8, "seed": 7, "details": True},
    },
}


class TgiEncoder:
    """Encodes one completion, whose first update has arrived. `prefix` is the prompt, if it is returned."""

    def __init__(
        self, completion: Completion, first: Update, info: ModelInfo, given: TgiParameters, prefix: str
    ) -> None:
        self._completion = completion
        self._first = first
        self._info = info
        self._given = given
        self._prefix = prefix
        self._seed = completion.prompts[0].seed if completion.request.params.do_sample else None

    def lazy(self) -> dict[str, Any]:
        """Returns the whole reply, with an iterator that makes the other candidates."""
        if not self._given.detailed:
            return {"generated_text": self._prefix + self._first.chunks[0].text}
        best, others = self._sequence(self._first.chunks[0]), self._first.chunks[1:]
        text = best.pop("generated_text")
        return {
            "generated_text": text,
            "details": best | ({"best_of_sequences": map(self._sequence, others)} if others else {}),
        }

    async def events(self) -> AsyncGenerator[bytes, None]:
        """One event for each token."""
        text, count = self._prefix, 0
        async with aclosing(self._completion.updates) as updates:
            update: Update | None = self._first
            while update:
                (chunk,) = update.chunks
                events = [self._event(count + i, entry) for i, entry in enumerate(chunk.logprobs, 1)]
                text, count = text + chunk.text, count + chunk.num_tokens
                if chunk.finish_reason:
                    details = self._ending(chunk, count) | {"input_length": self._completion.prompt_tokens}
                    events[-1] |= {
                        "generated_text": text,
                        "details": details if self._given.details else None,
                    }
                yield b"".join(map(event, events))
                update = await anext(updates, None)

    def _event(self, index: int, entry: TokenLogprob) -> dict[str, Any]:
        top = {"top_tokens": self._top(entry)} if self._given.top_n_tokens else {}
        return {
            "index": index,
            "token": self._generated(entry),
            **top,
            "generated_text": None,
            "details": None,
        }

    def _sequence(self, chunk: Chunk) -> dict[str, Any]:
        prompt, generated = chunk.logprobs[: -chunk.num_tokens], chunk.logprobs[-chunk.num_tokens :]
        return {
            "generated_text": self._prefix + "".join(entry.text for entry in generated),
            **self._ending(chunk, chunk.num_tokens),
            "prefill": [{"id": entry.id, "text": entry.text, "logprob": entry.logprob} for entry in prompt],
            "tokens": list(map(self._generated, generated)),
            **({"top_tokens": list(map(self._top, generated))} if self._given.top_n_tokens else {}),
        }

    def _ending(self, chunk: Chunk, count: int) -> dict[str, Any]:
        stopped_by = "eos_token" if chunk.ids[-1] in self._info.stop_ids else "stop_sequence"
        reason = stopped_by if chunk.finish_reason == "stop" else "length"
        return {"finish_reason": reason, "generated_tokens": count, "seed": self._seed}

    def _generated(self, entry: TokenLogprob) -> dict[str, Any]:
        return self._token(
            entry.id, entry.token if entry.id in self._info.special_ids else entry.text, entry.logprob
        )

    def _top(self, entry: TokenLogprob) -> list[dict[str, Any]]:
        return [self._token(*other) for other in entry.top]

    def _token(self, token: int, text: str, logprob: float | None) -> dict[str, Any]:
        return {"id": token, "text": text, "logprob": logprob, "special": token in self._info.special_ids}


def tgi_routes(models: Registry) -> APIRouter:
    failed = {"model": TgiError, "description": "The request is refused, or failed."}
    router = APIRouter(tags=["Text Generation Inference"], responses={"4XX": failed, "5XX": failed})
    settings, body_docs = models.settings, documented(GenerateBody, EXAMPLES)
    streams: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}

    async def answer(request: Request, stream: bool | None) -> Response:
        """`stream` is None at /, where the body chooses, and a whole reply comes in a list."""
        body = await read_body(request, GenerateBody, settings)
        return await models.run(body.asked_model, partial(start, request, body, stream))

    async def start(request: Request, body: GenerateBody, stream: bool | None, flows: Flows) -> Response:
        decoded = body.decode(bool(body.stream if stream is None else stream))
        try:
            completion = await flows.complete.start(decoded, caller_of(request))
        except InvalidRequest as error:
            raise type(error)(_FLOW_NAMES.sub(lambda name: NAMES[name[0]], error.message)) from None
        info, full_text = await flows.generator.info(), body.parameters.return_full_text
        prefix = body.inputs if (stream is None if full_text is None else full_text) else ""
        encoder = TgiEncoder(completion, await anext(completion.updates), info, body.parameters, prefix)
        if decoded.stream:
            return EventStream(encoder.events(), {"X-Cache": completion.cache}, encode_tgi_error)
        await completion.updates.aclose()
        return await long_json_reply(
            iter([encoder.lazy()]) if stream is None else encoder.lazy(), completion.cache
        )

    @router.post("/", openapi_extra=body_docs, responses=streams)
    async def generate_as_the_hub_does(request: Request) -> Response:
        """What `huggingface_hub.InferenceClient` calls."""
        return await answer(request, None)

    @router.post("/generate", openapi_extra=body_docs)
    async def generate(request: Request) -> Response:
        """Continues a text. It is greedy unless a sampling option is set."""
        return await answer(request, False)

    @router.post("/generate_stream", openapi_extra=body_docs, responses=streams)
    async def generate_stream(request: Request) -> Response:
        """The same, with an event for each token."""
        return await answer(request, True)

    @router.get("/info")
    async def info(model: str | None = None) -> dict[str, Any]:
        """A model, and the limits on a request."""
        return await models.run(model, describe)

    async def describe(flows: Flows) -> dict[str, Any]:
        about = await flows.generator.info()
        return {
            "model_id": flows.name,
            "model_sha": flows.settings.revision,
            "model_dtype": about.precision,
            "model_device_type": about.device.partition(":")[0],
            "model_pipeline_tag": "text-generation",
            "max_concurrent_requests": settings.max_in_flight,
            "max_best_of": settings.max_choices,
            "max_stop_sequences": settings.max_stop_strings,
            "max_input_tokens": about.context - 1,
            "max_total_tokens": about.context,
            "max_client_batch_size": settings.max_choices,
            "validation_workers": 1,
            "router": "gpt2-serve",
            "version": __version__,
        }

    return router
