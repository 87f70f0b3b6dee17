"""POST /add_prompt, and the routes that collect its results."""

import hashlib
import json
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import pydantic_core
from fastapi import APIRouter, Header, Request, Response
from pydantic import ConfigDict, Field, ValidationInfo, field_validator
from typing_extensions import TypedDict

from gpt2_serve.api.access import caller_of
from gpt2_serve.api.body import documented, read_body
from gpt2_serve.api.queue.executors import StoredCompletion
from gpt2_serve.api.queue.model_keys import key_of
from gpt2_serve.api.queue.parameters import PageQuery, TextFields, documented_query, plausible_id, read_query
from gpt2_serve.api.replies import json_reply
from gpt2_serve.core.fields import sampling_field, validate_fields
from gpt2_serve.core.registry import Flows, Registry
from gpt2_serve.core.requests import CompletionBody
from gpt2_serve.core.validation import applicable_defaults, validate
from gpt2_serve.errors import LimitExceeded
from gpt2_serve.jobs.records import NewPrompt, PromptStatus, StoredPrompt, new_id
from gpt2_serve.messages import ModelInfo
from gpt2_serve.sampling_params import ALIASES, FILTERS

if TYPE_CHECKING:
    from gpt2_serve.jobs.queue import Queue

LEFT_OUT = (
    *("prompt", "stream", "stream_options", "echo", "logprobs", "prompt_logprobs", "return_token_ids"),
    *("n", "num_return_sequences"),
)
EXAMPLES: dict[str, dict[str, Any]] = {
    "Twenty greedy tokens": {"text": "Once upon a time,"},
    "Sampled": {"text": "The recipe calls for", "temperature": 0.8, "max_tokens": 64, "stop": "\n"},
}


def _leave_out(schema: dict[str, Any]) -> None:
    for name in LEFT_OUT:
        del schema["properties"][name]
    schema.pop("$defs", None)


class PromptBody(CompletionBody):
    model_config = ConfigDict(json_schema_extra=_leave_out)
    field_advice: ClassVar[dict[str, str]] = CompletionBody.field_advice | {
        **dict.fromkeys(("inputs", "input"), "Use text."),
        **{
            name: f"Send the prompt to /v1/completions, or in a batch. {CompletionBody.field_advice[name]}"
            for name in ("output_scores", "output_logits", "top_logprobs")
        },
        "input_ids": "Use text. Ids can be the prompt of /v1/completions, or of a line of a batch.",
        "messages": "Use text, or /v1/chat/completions.",
        "return_full_text": "Leave it out: generated_text starts with the prompt, and completion does not.",
        "streamer": "Use /v1/completions, which has stream.",
    }

    text: str = Field(description="The prompt. One that is too long keeps its end.")
    max_tokens: int = sampling_field("max_tokens", default=20)
    temperature: float = sampling_field(
        "temperature",
        default=0.0,
        description=f"0 is greedy. 1 if do_sample, {', '.join(FILTERS)} or best_of is set.",
    )
    skip_special_tokens: bool = sampling_field("skip_special_tokens", default=True)

    @field_validator(*LEFT_OUT)
    @classmethod
    def _only_neutral(cls, value: Any, info: ValidationInfo) -> Any:
        if info.field_name == "prompt":
            raise ValueError("should be called text on this route")
        if value != cls.model_fields[ALIASES.get(name := str(info.field_name), name)].default:
            other = "/v1/completions" if name.startswith("stream") else "a line of a batch"
            raise ValueError(f"should be left out of a queued prompt ({other} may have it)")
        return value

    def as_completion(self, info: ModelInfo) -> dict[str, Any]:
        """The request that is stored. It names no model: the key that it is stored under does."""
        given = self.model_fields_set - {*LEFT_OUT, "text", "model", "user"}
        request = self.decode()
        params = request.params
        samples = params.do_sample or params.filtered or params.num_candidates > 1
        # The route's default temperature of 0 is no wish to be greedy, if anything else asks to sample.
        wanted = params if "temperature" in given else params.changed(temperature=1.0)
        defaults = applicable_defaults(replace(request, params=wanted), info)
        fields = {
            "max_tokens": self.max_tokens,
            "temperature": float(samples or defaults.get("do_sample", False)),
            "truncate_prompt_tokens": -1,
        } | defaults
        if "max_length" in given or "max_length" in defaults:
            del fields["max_tokens"]
        stored: dict[str, Any] = (
            fields | {name: getattr(self, name) for name in given} | {"prompt": self.text}
        )
        if "logit_bias" in given:
            stored["logit_bias"] = dict(params.logit_bias)
        return dict(sorted(stored.items()))


class WaitQuery(TextFields):
    wait: float = Field(0, ge=0, description="Seconds to wait for the prompt to finish: 60 at most.")


class AddedReply(TypedDict):
    status: Literal["added"]


class PromptReply(TypedDict):
    id: str
    status: PromptStatus
    text: str
    completion: str | None
    generated_text: str | None
    truncated: bool
    error: str | None


class PromptsReply(TypedDict):
    data: list[PromptReply]
    has_more: bool


class DeletedReply(TypedDict):
    id: str
    deleted: Literal[True]


def prompt_routes(models: Registry, queue: "Queue") -> APIRouter:
    router = APIRouter(tags=["Prompt queue"])
    settings = models.settings

    @router.post(
        "/add_prompt", openapi_extra=documented(PromptBody, EXAMPLES), responses={200: {"model": AddedReply}}
    )
    async def add_prompt(
        request: Request,
        idempotency_key: Annotated[str, Header(description="A repeat with this key adds nothing.")] = "",
    ) -> Response:
        """Answers once the prompt is stored. The `Location` header says where its result will be."""
        body = await read_body(request, PromptBody, settings)
        await models.catalog.settle(body.model)
        prompt = await models.run(body.model, partial(_accept, body, models))
        if idempotency_key:
            prompt = replace(prompt, idempotency_key=hashlib.sha256(idempotency_key.encode()).hexdigest())
        prompt_id = await queue.add_prompt(caller_of(request), prompt)
        reply = json_reply({"status": "added"})
        reply.headers["Location"] = f"{request.scope.get('root_path', '')}/prompts/{prompt_id}"
        return reply

    @router.get("/prompts", openapi_extra=documented_query(PageQuery))
    async def list_prompts(request: Request) -> PromptsReply:
        """Lists your prompts, oldest first."""
        query = read_query(request, PageQuery)
        page = await queue.prompts(caller_of(request).owner, query.after, query.size(settings))
        return {"data": [_encode(prompt) for prompt in page.records], "has_more": page.has_more}

    @router.get("/prompts/{prompt_id}", openapi_extra=documented_query(WaitQuery))
    async def retrieve_prompt(request: Request, prompt_id: str) -> PromptReply:
        """Gives a prompt's status, and its result when it has one."""
        wait = read_query(request, WaitQuery).wait
        if wait > settings.max_wait_s:
            raise LimitExceeded(
                f"wait is {wait:g}, and the limit is {settings.max_wait_s:g} (the setting max_wait_s).",
                "wait",
            )
        return _encode(await queue.prompt(caller_of(request).owner, plausible_id("prompt", prompt_id), wait))

    @router.delete("/prompts/{prompt_id}")
    async def delete_prompt(request: Request, prompt_id: str) -> DeletedReply:
        """Removes a prompt and its result. One that has not finished is cancelled."""
        await queue.remove_prompt(caller_of(request).owner, plausible_id("prompt", prompt_id))
        return {"id": prompt_id, "deleted": True}

    return router


async def _accept(body: PromptBody, models: Registry, flows: Flows) -> NewPrompt:
    """Makes every check that running it would, so that a bad prompt is refused while its sender is here."""
    info = await flows.generator.describe()
    fields = body.as_completion(info)
    # What is stored is checked, as it will be read. The text is left out, since it may be megabytes.
    options = pydantic_core.from_json(pydantic_core.to_json(fields | {"prompt": ""}))
    request = validate_fields(options, StoredCompletion).decode()
    request = replace(request, prompts=(body.text,))
    generation, counts = await validate(request, info, flows.settings, flows.tokenizer, None)
    if constraint := request.params.constraint:  # only a generator can compile it
        await flows.generator.describe(constraint, generation.cache_salt)
    stored = pydantic_core.to_json(fields)
    truncated = sum(counts) > len(generation.prompts[0].ids)
    return NewPrompt(new_id("prompt-"), await key_of(models, {body.model: flows}), stored, truncated)


def _encode(prompt: StoredPrompt) -> PromptReply:
    text = json.loads(prompt.body)["prompt"]
    result: Any = json.loads(prompt.result) if prompt.result else None
    completion = result["choices"][0]["text"] if prompt.status == "done" else None
    return {
        "id": prompt.id,
        "status": prompt.status,
        "text": text,
        "completion": completion,
        "generated_text": None if completion is None else text + completion,
        "truncated": prompt.truncated,
        "error": result["error"]["message"] if prompt.status == "failed" else prompt.why_waiting,
    }
