"""Makes the flags of the sampling options from their declarations in sampling_params.py."""

import dataclasses
import json
import re
from collections.abc import Callable
from typing import Annotated, Any

import typer

from gpt2_serve.corpus.notices import Misuse
from gpt2_serve.errors import quote
from gpt2_serve.sampling_params import (
    OPTIONS,
    EarlyStopping,
    LogitBias,
    Option,
    Phrases,
    StopStrings,
    TokenIds,
)

DEFAULT_MAX_TOKENS = 100  # the server's is too few to read


def _stops(given: list[str]) -> list[str]:
    escapes = {"n": "\n", "t": "\t", "\\": "\\"}
    return [re.sub(r"\\([nt\\])", lambda found: escapes[found[1]], stop) for stop in given]


def _biases(given: list[str]) -> dict[str, float]:
    biases = {}
    for pair in given:
        try:
            token, bias = pair.split("=")
            biases[str(int(token))] = float(bias)
        except ValueError:
            raise Misuse(f"--logit-bias should be ID=BIAS, such as 198=-100, not {quote(pair)}.") from None
    return biases


def _phrases(given: list[str]) -> list[list[int]]:
    """Reads ids as in `12,34`, or as a script has them: `[12, 34]`, or `[[12, 34], [56]]`."""
    phrases: list[list[int]] = []
    for text in given:
        try:
            ids = json.loads(text if text.lstrip().startswith("[") else f"[{text}]")
        except ValueError:
            ids = []
        found = ids if ids and all(isinstance(each, list) for each in ids) else [ids]
        if not all(set(map(type, each)) == {int} for each in found):
            raise Misuse(f"Token ids should be whole numbers with commas between, not {quote(text)}.")
        phrases += found
    return phrases


def _early_stopping(given: str) -> bool | str:
    return {"true": True, "false": False}.get(given.lower(), given.lower())


# The types whose flags are repeatable: how one value is written, and what makes JSON of them all.
_REPEATED: dict[Any, tuple[str, Callable[[list[str]], Any]]] = {
    StopStrings: (r"\n is a newline.", _stops),
    LogitBias: ("Write ID=BIAS.", _biases),
    TokenIds: ("Write 13,198.", lambda given: [token for ids in _phrases(given) for token in ids]),
    Phrases: ("Write one run as 13,198.", _phrases),
}


def sampling_options(flags: Any) -> dict[str, Any]:
    """Returns the request's fields for the flags given. The server has defaults for the rest."""
    body = {}
    for name, value in vars(flags).items():
        if value is not None and value != []:
            kind = OPTIONS[name].type
            if kind in _REPEATED:
                body[name] = _REPEATED[kind][1](value)
            else:
                body[name] = _early_stopping(value) if kind == EarlyStopping else value
    return body


def _flag(name: str, option: Option) -> Any:
    flag_name = name.replace("_", "-")
    names = [f"--{flag_name}", *([f"-{name}"] if len(name) == 1 else [])]
    if option.alias:
        names.append(f"--{option.alias.replace('_', '-')}")
    kind: Any = option.type | None
    meaning, shown = option.help, f"{option.default:g}" if option.default else False
    if option.type in _REPEATED:
        kind, meaning = list[str] | None, f"{option.help} {_REPEATED[option.type][0]} Repeatable."
    elif option.type == EarlyStopping:
        kind = str | None
    elif kind == bool | None:
        names, shown = [f"--{flag_name}/--no-{flag_name}"], False
    elif name == "max_tokens":
        shown = str(DEFAULT_MAX_TOKENS)
    # The server checks the bounds. But a count that the command divides by must be checked here.
    least = 1 if option.bounds.get("ge") == 1 else None
    return Annotated[kind, typer.Option(*names, help=meaning, show_default=shown, min=least)]


SamplingFlags: Any = dataclasses.make_dataclass(
    "SamplingFlags",
    [(name, _flag(name, option), None) for name, option in OPTIONS.items() if option.has_flag],
)
