"""POST /forward and GET /, of `transformers-cli serve`."""

from collections.abc import Awaitable, Callable, Mapping
from functools import cache, partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field, PlainValidator, create_model
from typing_extensions import TypedDict  # pydantic cannot read the standard one before Python 3.12

from gpt2_serve.api.access import caller_of
from gpt2_serve.api.body import documented, read_body
from gpt2_serve.api.errors import ERRORS
from gpt2_serve.api.huggingface.forward_generation import TextGeneration, generated
from gpt2_serve.api.huggingface.forward_parameters import PARAMETERS
from gpt2_serve.api.replies import json_reply, long_json_reply
from gpt2_serve.core.fields import Body
from gpt2_serve.core.registry import Flows, Registry
from gpt2_serve.errors import InvalidRequest, check_setting, served_name
from gpt2_serve.messages import PipelineRequest
from gpt2_serve.services.hosted.task_names import GENERATION, pipeline_source, task_of
from gpt2_serve.services.interface import PipelineService
from gpt2_serve.settings import name_of

MODEL_HELP = "A served name, or its last part. For a task other than text generation, the pipeline's model."


# TAPAS's tokenizer is written in Python, and looks for numbers and dates in every cell, for each query.
MAX_TABLE_CELLS = 4096
MAX_TABLE_CHARACTERS = 50_000  # with its queries
MAX_QUERIES = 32  # of one table, which share a forward pass


class TextPair(TypedDict, total=False):
    text: str
    text_pair: str


class Turn(TypedDict):
    role: Literal["system", "user", "assistant"]
    content: str


class TableQuery(TypedDict):
    table: dict[str, list[str]] | list[dict[str, str]]
    query: str | list[str]


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_list_of(is_item: Callable[[Any], bool], value: Any) -> bool:
    return isinstance(value, list) and all(map(is_item, value))


def _has_texts(value: Any, *keys: str) -> bool:
    return isinstance(value, dict) and value.keys() == set(keys) and all(map(_is_text, value.values()))


def _is_text_or_pair(value: Any) -> bool:
    return _is_text(value) or _has_texts(value, "text") or _has_texts(value, "text", "text_pair")


def _is_turn(value: Any) -> bool:
    return (
        type(value) is dict
        and len(value) == 2
        and type(value.get("content")) is str
        and value.get("role") in ("system", "user", "assistant")
    )


def _is_chat(value: Any) -> bool:
    return bool(value) and _is_list_of(_is_turn, value)


def _is_words(value: Any) -> bool:
    return bool(value) and _is_list_of(_is_text, value)


def _is_table_query(value: Any) -> bool:
    if not isinstance(value, dict) or value.keys() != {"table", "query"}:
        return False
    columns = _columns(value["table"])
    queries = [value["query"]] if _is_text(value["query"]) else value["query"]
    if not _is_words(queries) or not all(queries):
        raise ValueError("should have as query a non-empty text, or a list of them")
    cells = [cell for column in columns.values() for cell in column]
    for what, count, limit in (
        ("cells in a table", len(cells), MAX_TABLE_CELLS),
        ("queries for a table", len(queries), MAX_QUERIES),
        (
            "characters in a table and its queries",
            sum(map(len, [*columns, *cells, *queries])),
            MAX_TABLE_CHARACTERS,
        ),
    ):
        if count > limit:
            raise ValueError(f"should have at most {limit} {what}, and not {count}")
    return True


def _columns(table: Any) -> dict[str, list[str]]:
    if isinstance(table, list) and table and isinstance(table[0], dict):
        names = table[0]
        if all(_has_texts(row, *names) for row in table):
            table = {name: [row[name] for row in table] for name in names}
    has_columns = isinstance(table, dict) and all(map(_is_words, table.values()))
    if not has_columns or len(set(map(len, table.values()))) != 1:
        raise ValueError(
            "should have as table an object of equally long columns, or a list of rows with the same keys. "
            "It must have a cell, and every cell must be a text"
        )
    return dict(table)


def inputs_of(task: str) -> Any:
    """Returns the type of a task's `inputs`: one input or a list, or something empty."""
    forms, schema, words = _FORMS.get(task, ((_is_text,), str | list[str], "a text or a list of texts"))

    def check(value: Any) -> Any:
        if value in ("", {}) or any(is_one(value) or _is_list_of(is_one, value) for is_one in forms):
            return value
        raise ValueError(f"should be {words} for the task {task}")

    return Annotated[Any, PlainValidator(check, json_schema_input_type=schema)]


_FORMS: dict[str, tuple[tuple[Callable[[Any], bool], ...], Any, str]] = {
    "text-generation": (
        (_is_text, _is_chat),
        str | list[str] | list[Turn] | list[list[Turn]],
        'a text, a chat of {"role", "content"} messages by system, user and assistant, or a list of either',
    ),
    "text-classification": (
        (_is_text_or_pair,),
        str | TextPair | list[str | TextPair],
        'a text, a {"text", "text_pair"} object, or a list of those',
    ),
    "token-classification": (
        (_is_text, _is_words),
        str | list[str] | list[list[str]],
        "a text, a list of texts, or lists of words",
    ),
    "table-question-answering": (
        (_is_table_query,),
        TableQuery | list[TableQuery],
        'a {"table", "query"} object, or a list of those',
    ),
}


class ForwardBody(Body):
    """`body_of` gives `inputs` and `parameters` their types."""

    inputs: Any
    parameters: Any
    model: str | None = Field(None, description=MODEL_HELP)


@cache
def body_of(task: str) -> type[ForwardBody]:
    return create_model(
        "ForwardBody",
        __base__=ForwardBody,
        inputs=(inputs_of(task), Field(description="One input, or a list.")),
        parameters=(
            TextGeneration if task == GENERATION else PARAMETERS[task],
            Field(default_factory=dict, validate_default=True, description="The pipeline's arguments."),
        ),
    )


class ForwardReply(TypedDict):
    output: Any


class InfosReply(TypedDict):
    infos: dict[str, Any]


_TEXTS = ["The film was a delight.", "The soup was cold."]
_TABLE = {"City": ["Paris", "Lyon"], "People": ["2100000", "520000"]}
EXAMPLES: dict[str, dict[str, dict[str, Any]]] = {
    GENERATION: {
        "One text": {"inputs": "Once upon a time,"},
        "Several, greedily": {"inputs": _TEXTS, "parameters": {"max_new_tokens": 20, "do_sample": False}},
    },
    "text-classification": {
        "Every label's raw score": {
            "inputs": _TEXTS,
            "parameters": {"top_k": None, "function_to_apply": "none"},
        }
    },
    "token-classification": {
        "Whole entities": {"inputs": "Ada lives in Paris.", "parameters": {"aggregation_strategy": "simple"}}
    },
    "zero-shot-classification": {
        "Two labels": {"inputs": _TEXTS, "parameters": {"candidate_labels": ["cinema", "food"]}}
    },
    "fill-mask": {"Three guesses": {"inputs": "The soup was <mask>.", "parameters": {"top_k": 3}}},
    "feature-extraction": {"Cut if long": {"inputs": _TEXTS, "parameters": {"truncation": True}}},
    "table-question-answering": {"A table": {"inputs": {"table": _TABLE, "query": "Which city is larger?"}}},
}


def forward_routes(models: Registry, pipeline: PipelineService) -> APIRouter:
    router = APIRouter(tags=["transformers-cli serve"], responses=ERRORS)
    settings = models.settings
    task, source = task_of(settings), pipeline_source(settings)
    shape = body_of(task)

    async def answer(model: str | None, work: Callable[[Flows | None], Awaitable[Response]]) -> Response:
        """Checks a request's model. `work` gets its flows, or None where the Pipeline runs the task."""
        if source is None:
            return await models.run(model, work)
        if model is not None:
            served_name(model, [name_of(source[0])])
        return await work(None)

    @router.get("/", responses={200: {"model": InfosReply}})
    async def model_config(model: Annotated[str | None, Query(description=MODEL_HELP)] = None) -> Response:
        """The configuration of the model that /forward runs."""
        return await answer(model, config_of)

    async def config_of(chosen: Flows | None) -> Response:
        config = (await chosen.generator.info()).config if chosen else await pipeline.config()
        return json_reply({"infos": config})

    @router.post(
        "/forward", openapi_extra=documented(shape, EXAMPLES[task]), responses={200: {"model": ForwardReply}}
    )
    async def forward(request: Request) -> Response:
        """Gives what transformers' pipeline returns for the server's `task`: by default, sampled text."""
        body = await read_body(request, shape, settings)
        return await answer(body.model, partial(run, request, body))

    async def run(request: Request, body: Any, chosen: Flows | None) -> Response:
        if not body.inputs:
            return json_reply({"output": []})
        parameters = {} if chosen else body.parameters.model_dump(exclude_unset=True)
        inputs = listed(task, body.inputs, parameters)
        check_setting("The number of texts", len(inputs), settings, "max_texts", "inputs")
        if chosen:
            results = await generated(inputs, body.parameters, chosen, caller_of(request))
        else:
            results = await pipeline.run(PipelineRequest(tuple(inputs), parameters))
        output = shaped(task, body.inputs, parameters, results)
        if isinstance(output, list):
            return await long_json_reply({"output": iter(output)})
        return json_reply({"output": output})

    return router


def listed(task: str, given: Any, parameters: Mapping[str, Any]) -> list[Any]:
    """Returns the inputs one by one. A chat is one input, and so is a list of words."""
    inputs = [given] if _is_one(task, given) else given
    if parameters.get("is_split_into_words"):
        if isinstance(given, str):
            raise InvalidRequest("With is_split_into_words, inputs should be a list of words.", "inputs")
        return [given] if isinstance(given[0], str) else inputs
    if task == "token-classification" and isinstance(inputs[0], list):
        raise InvalidRequest("inputs has lists of words, so is_split_into_words should be true.", "inputs")
    return inputs


def shaped(task: str, given: Any, parameters: Mapping[str, Any], results: list[Any]) -> Any:
    """Gives a list of results for a list, and else one result, but where a pipeline has its own rule."""
    if not _is_one(task, given):
        unwraps = task in ("fill-mask", "table-question-answering") and len(given) == 1
        return results[0] if unwraps else results
    wraps = task == "text-classification" and isinstance(given, str) and "top_k" not in parameters
    return results if wraps else results[0]


def _is_one(task: str, given: Any) -> bool:
    return not isinstance(given, list) or (task == GENERATION and isinstance(given[0], dict))
