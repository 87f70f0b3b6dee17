"""POST /forward and GET /, of `transformers-cli serve`."""

from typing import Annotated, Any, Protocol

from fastapi import APIRouter, Request, Response
from pydantic import Field, PlainValidator
from typing_extensions import TypedDict  # pydantic cannot read the standard one before Python 3.12

from gpt2_serve.api.body import Body, documented, read_body
from gpt2_serve.api.http import caller_of, json_reply
from gpt2_serve.api.long_json import long_json_reply
from gpt2_serve.api.openai.reply import ERRORS
from gpt2_serve.errors import InvalidRequest
from gpt2_serve.flows.checks import check_limit
from gpt2_serve.flows.flows import Flows
from gpt2_serve.flows.forward import GENERATION, Input, continue_texts, task_of
from gpt2_serve.sampling_params import SamplingParams

# The text-generation pipeline's defaults, and `generate`'s own top_k.
PIPELINE_PARAMS = SamplingParams(temperature=0.7, top_k=50, max_tokens=256, skip_special_tokens=True)


class PipelineService(Protocol):
    """Either call starts a replica if none is running, and loads the model."""

    async def config(self) -> dict[str, Any]: ...

    async def run(self, inputs: list[Input]) -> list[Any]:
        """What the pipeline makes of each input."""


class TextPair(TypedDict, total=False):
    text: str
    text_pair: str


def _is_input(value: Any) -> bool:
    if isinstance(value, dict):
        return set(value) in ({"text"}, {"text", "text_pair"}) and set(map(type, value.values())) == {str}
    return isinstance(value, str)


def _inputs(value: Any) -> Any:
    if value == {} or _is_input(value) or (isinstance(value, list) and all(map(_is_input, value))):
        return value
    raise ValueError('should be a text, a {"text", "text_pair"} object, or a list of those')


class ForwardBody(Body):
    inputs: Annotated[
        Input | list[Input],
        PlainValidator(_inputs, json_schema_input_type=str | TextPair | list[str | TextPair]),
    ] = Field(description="A text, or texts. Text classification also takes pairs.")


class ForwardReply(TypedDict):
    output: Any


class InfosReply(TypedDict):
    infos: dict[str, Any]


EXAMPLES: dict[str, dict[str, Any]] = {
    "One text": {"inputs": "Once upon a time,"},
    "Several": {"inputs": ["The film was a delight.", "The soup was cold."]},
}


def forward_routes(flows: Flows, pipeline: PipelineService) -> APIRouter:
    router = APIRouter(tags=["transformers-cli serve"], responses=ERRORS)
    settings, task = flows.settings, task_of(flows.settings)

    @router.get("/", responses={200: {"model": InfosReply}})
    async def model_config() -> Response:
        """The configuration of the model that /forward runs."""
        config = (await flows.generator.info()).config if task == GENERATION else await pipeline.config()
        return json_reply({"infos": config})

    @router.post(
        "/forward", openapi_extra=documented(ForwardBody, EXAMPLES), responses={200: {"model": ForwardReply}}
    )
    async def forward(request: Request) -> Response:
        """Gives what transformers' pipeline returns for the server's `task`: by default, sampled text."""
        given = (await read_body(request, ForwardBody, settings)).inputs
        if not given:
            return json_reply({"output": []})
        inputs = given if isinstance(given, list) else [given]
        check_limit("The number of texts", len(inputs), settings.max_texts, "inputs")
        texts = [text for text in inputs if isinstance(text, str)]
        if len(texts) < len(inputs) and task != "text-classification":
            raise InvalidRequest(f"inputs should be a text or a list of texts for the task {task}.", "inputs")

        outputs: list[Any]
        if task == GENERATION:
            endings = await continue_texts(texts, PIPELINE_PARAMS, flows, caller_of(request))
            outputs = [[{"generated_text": a + b}] for a, b in zip(texts, endings, strict=True)]
        else:
            outputs = await pipeline.run(inputs)
        output = shaped(task, given, outputs)
        if isinstance(output, list):
            return await long_json_reply(output, within=({}, "output"))
        return json_reply({"output": output})

    return router


def shaped(task: str, given: Input | list[Input], results: list[Any]) -> Any:
    """A pipeline gives a list of results for a list, and else one result. Two have a rule of their own."""
    if isinstance(given, list):
        return results[0] if task == "fill-mask" and len(given) == 1 else results
    return results if task == "text-classification" and isinstance(given, str) else results[0]
