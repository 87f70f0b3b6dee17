"""Reads each dialect's way of constraining the output as one Constraint."""

import json
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator

from gpt2_serve.sampling_params import Constraint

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


def structured_outputs(given: dict[str, Any], param: str = "structured_outputs") -> Constraint:
    """Reads vLLM's field."""
    present = {kind: value for kind, value in given.items() if value is not None and value is not False}
    if present == {"json_object": True}:
        return constraint_of("json", ANY_OBJECT, param)
    if len(present) != 1 or next(iter(present)) not in KINDS:
        raise ValueError(f"should have just one of {', '.join(KINDS)} and json_object")
    return constraint_of(*present.popitem(), param)


def tgi_grammar(given: dict[str, Any], param: str = "grammar") -> Constraint:
    kind, value = given.get("type"), given.get("value")
    if kind not in ("json", "json_schema", "regex") or set(given) != {"type", "value"}:
        raise ValueError("should have a type, which is json, json_schema or regex, and a value")
    if kind == "json_schema" and isinstance(value, dict):
        value = value.get("schema", value)
    return constraint_of("regex" if kind == "regex" else "json", value, param)


def response_format(given: dict[str, Any], param: str = "response_format") -> Constraint | None:
    """Reads OpenAI's field. TGI's clients send their `grammar` in it."""
    present = {name: value for name, value in given.items() if value is not None}
    if "value" in present:  # InferenceClient rewrites a json_schema as a json_object with a value
        return tgi_grammar(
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


StructuredOutputs = Annotated[dict[str, Any], _read_by(structured_outputs)]
TgiGrammar = Annotated[dict[str, Any], _read_by(tgi_grammar)]
ResponseFormat = Annotated[dict[str, Any], _read_by(response_format)]
Choices = Annotated[list[Any], _read_by(lambda given: constraint_of("choice", given, ""))]
Schema = Annotated[Any, _read_by(lambda given: constraint_of("json", given, ""))]
