"""The base of every request, its sampling fields and constraints, and the errors of a bad field."""

import difflib
import json
import re
from collections.abc import Callable
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple, Self, TypeVar

import pydantic_core
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    create_model,
    model_validator,
)

from gpt2_serve.errors import (
    MOST_FAULTS,
    InvalidRequest,
    joined,
    quote,
)
from gpt2_serve.messages import TextOrIds
from gpt2_serve.sampling_params import (
    OPTIONS,
    Constraint,
    EarlyStopping,
    LogitBias,
    Phrases,
    SamplingParams,
    StopStrings,
    TokenIds,
)
from gpt2_serve.settings import Settings

MANY_KEYS = 10_000  # an object with more takes long to validate or to quote


class _Unknown(NamedTuple):
    """Stands in for an unknown field's value, and so reaches its error."""

    advice: str


class Body(BaseModel):
    """Nothing is coerced, a null field is absent, and an unknown one is refused."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
    field_advice: ClassVar[dict[str, str]] = {}  # what to say of a field that other servers have

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        known = cls.__pydantic_fields__
        if fields.keys() <= known.keys():
            return {name: value for name, value in fields.items() if value is not None}
        unknown = (name for name, value in fields.items() if value is not None and name not in known)
        # A million would each become an error.
        return {name: _Unknown(cls._advice(name)) for name in islice(unknown, MOST_FAULTS + 1)} | {
            name: fields[name] for name in known if fields.get(name) is not None
        }

    @classmethod
    def of(cls, /, **keywords: Any) -> Self:
        """Validates Python keywords. Tuples, integer keys and NumPy's values do for their JSON forms."""
        fields = {}
        for name, value in keywords.items():
            try:
                fields[name] = pydantic_core.from_json(
                    pydantic_core.to_json(
                        value, fallback=lambda v: [*v] if isinstance(v, range) else v.tolist()
                    )
                )
            except ValueError:
                if name in cls.model_fields:
                    raise InvalidRequest(f"{name} cannot be {quote(value)}.", name) from None
                fields[name] = value  # it is refused by its name, with any advice
        return validate_fields(fields, cls)

    @classmethod
    def check_counts(cls, fields: dict[str, Any], settings: Settings) -> None:
        """Refuses a field that has too many entries, where it would take long to validate each first."""

    @classmethod
    def _advice(cls, name: str) -> str:
        close = difflib.get_close_matches(name[:64].lower(), cls.__pydantic_fields__, n=1, cutoff=0.8)
        return cls.field_advice.get(name) or (f"Did you mean {close[0]}?" if close else "")


def as_texts(value: Any) -> tuple[str, ...]:
    texts = [value] if isinstance(value, str) else value
    if not isinstance(texts, list) or set(map(type, texts)) != {str}:
        raise ValueError("should be a text, or a non-empty list of texts")
    return tuple(texts)


Texts = Annotated[tuple[str, ...], PlainValidator(as_texts, json_schema_input_type=str | list[str])]


def _texts_or_ids(value: Any) -> tuple[TextOrIds, ...]:
    if isinstance(value, str):
        return (value,)
    kinds = set(map(type, value)) if isinstance(value, list) else set()
    if kinds == {str}:
        return tuple(value)
    if kinds == {int}:
        return (tuple(value),)
    if kinds == {list} and all(set(map(type, ids)) <= {int} for ids in value):
        return tuple(map(tuple, value))
    raise ValueError("should be a text, or a non-empty list of texts, of token ids or of lists of ids")


TextsOrIds = Annotated[
    tuple[TextOrIds, ...],
    PlainValidator(_texts_or_ids, json_schema_input_type=str | list[str] | list[int] | list[list[int]]),
]

B = TypeVar("B", bound=Body)


def validate_fields(fields: dict[str, Any], shape: type[B]) -> B:
    try:
        return shape.model_validate(fields)
    except ValidationError as error:
        found = sorted(error.errors(), key=lambda e: e["type"] != "extra_forbidden")
        raise joined([_fault(each) for each in found[: MOST_FAULTS + 1]]) from None


def _fault(error: pydantic_core.ErrorDetails) -> InvalidRequest:
    name = ".".join(str(part) for part in error["loc"])[:64]
    if error["type"] == "extra_forbidden":
        return InvalidRequest(
            f"The field {quote(name)} is not supported. {error['input'].advice}".strip(), name
        )
    if error["type"] == "missing":
        return InvalidRequest(f"The field {quote(name)} is required.", name)
    problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return InvalidRequest(f"{name} {problem}, but is {_quoted(error['input'])}.", name)


def _quoted(value: Any) -> str:
    """`quote` sorts an object's keys, of which there may be very many."""
    return quote(dict(islice(value.items(), MANY_KEYS)) if type(value) is dict else value)


def _stops(value: Any) -> StopStrings:
    stops = [value] if isinstance(value, str) else value
    if not isinstance(stops, list) or not all(isinstance(stop, str) and stop for stop in stops):
        raise ValueError("should be a non-empty string, or a list of them")
    return tuple(stops)


def _biases(value: Any) -> LogitBias:
    if not isinstance(value, dict) or not all(
        re.fullmatch(r"0|-?[1-9][0-9]{0,17}", token) and type(bias) in (int, float) and -100 <= bias <= 100
        for token, bias in value.items()
    ):
        raise ValueError("should map token ids to numbers from -100 to 100")
    return tuple(sorted((int(token), float(bias)) for token, bias in value.items()))


def _ids(value: Any, info: ValidationInfo) -> TokenIds:
    ids = [value] if type(value) is int else value
    if not isinstance(ids, list) or not set(map(type, ids)) <= {int}:
        raise ValueError("should be a token id, or a list of them")
    if not ids and info.field_name in ("allowed_token_ids", "eos_token_id"):
        raise ValueError("should have at least one token id, or be left out")
    return tuple(sorted(set(ids)))


def _phrases(value: Any) -> Phrases:
    if not isinstance(value, list) or not all(
        isinstance(ids, list) and set(map(type, ids)) == {int} for ids in value
    ):
        raise ValueError("should be a list of non-empty lists of token ids")
    return tuple(map(tuple, value))


def _early_stopping(value: Any) -> Any:
    if not isinstance(value, bool) and value != "never":
        raise ValueError("should be true, false or 'never'")
    return value


# The types whose JSON form is not their own.
_FROM_JSON = {
    StopStrings: Annotated[StopStrings, PlainValidator(_stops, json_schema_input_type=str | list[str])],
    LogitBias: Annotated[LogitBias, PlainValidator(_biases, json_schema_input_type=dict[str, float])],
    TokenIds: Annotated[TokenIds, PlainValidator(_ids, json_schema_input_type=int | list[int])],
    Phrases: Annotated[Phrases, PlainValidator(_phrases, json_schema_input_type=list[list[int]])],
    EarlyStopping: Annotated[Any, PlainValidator(_early_stopping, json_schema_input_type=EarlyStopping)],
}
_DEFAULTS = SamplingParams()


def sampling_field(name: str, **changes: Any) -> Any:
    """Returns an option's pydantic field. A dialect may change its default, its bounds or its description."""
    option = OPTIONS[name]
    default = {"default_factory": tuple} if option.default == () else {"default": option.default}
    arguments: dict[str, Any] = {"description": option.help, **default, **option.bounds, **changes}
    return Field(**arguments)


def sampling_params(body: Body, **changes: Any) -> SamplingParams:
    """Returns the options that the body has fields for, with some changes."""
    return _DEFAULTS.changed(
        **{name: value for name, value in vars(body).items() if name in OPTIONS} | changes
    )


if TYPE_CHECKING:
    SamplingFields = Body
else:
    SamplingFields = create_model(
        "SamplingFields",
        __base__=Body,
        **{name: (_FROM_JSON.get(o.type, o.type), sampling_field(name)) for name, o in OPTIONS.items()},
    )


ANY_OBJECT = {"type": "object"}
KINDS = ("choice", "regex", "json", "grammar")


def constraint_of(kind: Any, value: Any, param: str) -> Constraint:
    """Raises ValueError if the value has the wrong type. The generator checks what it says."""
    if kind == "choice":
        if not isinstance(value, list) or set(map(type, value)) != {str}:
            raise ValueError("should have a non-empty list of texts to choose from")
        return Constraint(kind, json.dumps(value), param)
    if kind == "json" and isinstance(value, dict):
        return Constraint(kind, json.dumps(value, ensure_ascii=False), param)
    if not isinstance(value, str):
        raise ValueError(
            "should have a JSON schema" if kind == "json" else f"should have its {kind} as a text"
        )
    return Constraint(kind, value, param)


def read_structured_outputs(given: dict[str, Any], param: str = "structured_outputs") -> Constraint:
    """Reads vLLM's field."""
    present = {kind: value for kind, value in given.items() if value is not None and value is not False}
    if present == {"json_object": True}:
        return constraint_of("json", ANY_OBJECT, param)
    if len(present) != 1 or next(iter(present)) not in KINDS:
        raise ValueError(f"should have just one of {', '.join(KINDS)} and json_object")
    return constraint_of(*present.popitem(), param)


def read_tgi_grammar(given: dict[str, Any], param: str = "grammar") -> Constraint:
    kind, value = given.get("type"), given.get("value")
    if kind not in ("json", "json_schema", "regex") or set(given) != {"type", "value"}:
        raise ValueError("should have a type, which is json, json_schema or regex, and a value")
    if kind == "json_schema" and isinstance(value, dict):
        value = value.get("schema", value)
    return constraint_of("regex" if kind == "regex" else "json", value, param)


def read_response_format(given: dict[str, Any], param: str = "response_format") -> Constraint | None:
    """Reads OpenAI's field. TGI's clients send their `grammar` in it."""
    present = {name: value for name, value in given.items() if value is not None}
    if "value" in present:  # InferenceClient rewrites a json_schema as a json_object with a value
        return read_tgi_grammar(
            present | {"type": "json"} if given.get("type") == "json_object" else present, param
        )
    if present == {"type": "text"}:
        return None
    if present == {"type": "json_object"}:
        return constraint_of("json", ANY_OBJECT, param)
    named = present.get("json_schema")
    if present.get("type") != "json_schema" or len(present) != 2 or not isinstance(named, dict):
        raise ValueError("should have the type text, json_object, or json_schema with a json_schema")
    if "schema" not in named or not set(named) <= {"name", "description", "schema", "strict"}:
        raise ValueError("should have a json_schema with a schema, and perhaps name, description and strict")
    return constraint_of("json", named["schema"], param)


def _read_by(read: Callable[[Any], object]) -> AfterValidator:
    """Checks a field, and leaves it as it came, so that the queue can store it."""

    def check(given: Any) -> Any:
        read(given)
        return given

    return AfterValidator(check)


StructuredOutputs = Annotated[dict[str, Any], _read_by(read_structured_outputs)]
TgiGrammar = Annotated[dict[str, Any], _read_by(read_tgi_grammar)]
ResponseFormat = Annotated[dict[str, Any], _read_by(read_response_format)]
Choices = Annotated[list[Any], _read_by(lambda given: constraint_of("choice", given, ""))]
Schema = Annotated[Any, _read_by(lambda given: constraint_of("json", given, ""))]
