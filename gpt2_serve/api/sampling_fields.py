"""Makes the HTTP fields of the sampling options from their declarations."""

import re
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, PlainValidator, ValidationInfo, create_model

from gpt2_serve.api.body import Body
from gpt2_serve.sampling_params import (
    OPTIONS,
    EarlyStopping,
    LogitBias,
    Phrases,
    SamplingParams,
    StopStrings,
    TokenIds,
)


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
