"""Makes the HTTP fields of the sampling options from their declarations."""

import re
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, PlainValidator, create_model

from gpt2_serve.api.body import Body
from gpt2_serve.sampling_params import OPTIONS, LogitBias, StopStrings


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


# The types whose JSON form is not their own.
_FROM_JSON = {
    StopStrings: Annotated[StopStrings, PlainValidator(_stops, json_schema_input_type=str | list[str])],
    LogitBias: Annotated[LogitBias, PlainValidator(_biases, json_schema_input_type=dict[str, float])],
}


def sampling_field(name: str, **changes: Any) -> Any:
    """Returns an option's pydantic field. A dialect may change its default, its bounds or its description."""
    option = OPTIONS[name]
    default = {"default_factory": tuple} if option.default == () else {"default": option.default}
    arguments: dict[str, Any] = {"description": option.help, **default, **option.bounds, **changes}
    return Field(**arguments)


def sampling_values(body: Body) -> dict[str, Any]:
    """Returns the body's fields that have the name of a sampling option."""
    return {name: value for name, value in body if name in OPTIONS}


if TYPE_CHECKING:
    SamplingFields = Body
else:
    SamplingFields = create_model(
        "SamplingFields",
        __base__=Body,
        **{name: (_FROM_JSON.get(o.type, o.type), sampling_field(name)) for name, o in OPTIONS.items()},
    )
