"""Makes the flags of the sampling options from their declarations."""

import inspect
import re
from collections.abc import Callable
from typing import Annotated, Any

import typer

from gpt2_serve.cli.errors import Misuse
from gpt2_serve.errors import quote
from gpt2_serve.sampling_params import OPTIONS, LogitBias, Option, StopStrings

DEFAULTS = {"max_tokens": 100}  # where the command's differs from the server's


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


# The types whose flags are repeatable: how one value is written, and what makes JSON of them all.
_REPEATED: dict[Any, tuple[str, Callable[[list[str]], Any]]] = {
    StopStrings: (r"\n is a newline.", _stops),
    LogitBias: ("Write ID=BIAS.", _biases),
}


def with_sampling_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command a flag for each sampling option, after its third parameter, for its **flags."""
    own = list(inspect.signature(command).parameters.values())[:-1]
    flags = [_parameter(name, option) for name, option in OPTIONS.items() if option.has_flag]
    command.__signature__ = inspect.Signature([*own[:3], *flags, *own[3:]])  # type: ignore[attr-defined]
    return command


def sampling_body(flags: dict[str, Any]) -> dict[str, Any]:
    """Returns the request's fields for the flags given. The server has defaults for the rest."""
    body = {}
    for name, value in flags.items():
        if value is not None and value is not False and value != []:
            kind = OPTIONS[name].type
            body[name] = _REPEATED[kind][1](value) if kind in _REPEATED else value
    return body


def _parameter(name: str, option: Option) -> inspect.Parameter:
    names = [f"--{name.replace('_', '-')}", *([f"-{name}"] if len(name) == 1 else [])]
    if option.type in _REPEATED:
        kind, meaning = list[str] | None, f"{option.help} {_REPEATED[option.type][0]} Repeatable."
    else:
        kind, meaning = option.type | None, option.help
    shown = name in DEFAULTS or (f"{option.default:g}" if option.default else False)
    # The server checks the bounds. But a count that the command divides by must be checked here.
    least = 1 if option.bounds.get("ge") == 1 else None
    flag = typer.Option(*names, help=meaning, show_default=shown, min=least)
    return inspect.Parameter(
        name,
        inspect.Parameter.POSITIONAL_OR_KEYWORD,
        default=DEFAULTS.get(name),
        annotation=Annotated[kind, flag],
    )
