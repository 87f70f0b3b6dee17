"""The flags that constrain generated text, and the request's field for them."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from gpt2_serve.cli.errors import Failure, Misuse

Choices = Annotated[list[str] | None, typer.Option("--choice", help="The text is one of these. Repeatable.")]
Regex = Annotated[str | None, typer.Option(help="The text matches this regular expression.")]
JsonSchema = Annotated[
    str | None, typer.Option(help="The text is JSON that fits this schema: a file, or the schema itself.")
]
Grammar = Annotated[
    Path | None, typer.Option(readable=False, help="The text follows this file's Lark or GBNF grammar.")
]


def constraint_body(
    choices: list[str] | None, regex: str | None, schema: str | None, grammar: Path | None
) -> dict[str, Any]:
    given = {"choice": choices or None, "regex": regex, "json": schema, "grammar": grammar}
    constraint: dict[str, Any] = {kind: value for kind, value in given.items() if value is not None}
    if len(constraint) > 1:
        raise Misuse("Give just one of --choice, --regex, --json-schema and --grammar.")
    try:
        if schema is not None:
            is_inline = schema.lstrip().startswith("{")
            constraint["json"] = json.loads(schema if is_inline else Path(schema).read_bytes())
        if grammar:
            constraint["grammar"] = grammar.read_text("utf-8-sig")
    except ValueError as error:
        problem = "--grammar is not UTF-8" if grammar else "--json-schema is not valid JSON"
        raise Failure(f"{problem}: {error}.") from None
    return {"structured_outputs": constraint} if constraint else {}
