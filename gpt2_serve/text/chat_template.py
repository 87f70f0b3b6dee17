"""Renders a conversation as a prompt, with a Jinja template in a sandbox, as transformers does."""

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gpt2_serve.errors import InvalidRequest, quote

DIALOGPT = "{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}"
TRANSCRIPT = (
    "{% for message in messages %}"
    "{{ message.content + '\\n\\n' if message.role == 'system' "
    "else message.role | capitalize + ': ' + message.content + '\\n' }}"
    "{% endfor %}Assistant:"
)
NEXT_SPEAKER = ("\n\nUser:", "\nUser:", "\n\nAssistant:", "\nAssistant:")  # ends a transcript's reply


class _Refused(Exception):
    """The template does not take this conversation."""


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise _Refused(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would escape for HTML, and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@functools.lru_cache(maxsize=8)
def compile_template(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    functions = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    return environment.from_string(source, functions)


def literals(source: str) -> list[str]:
    """Returns the texts that are written out in a template."""
    tree = compile_template(source).environment.parse(source)
    constants = (node.value for node in tree.find_all(jinja2.nodes.Const) if isinstance(node.value, str))
    return [*constants, *(node.data for node in tree.find_all(jinja2.nodes.TemplateData))]


def render(source: str, tokens: Mapping[str, str], messages: Sequence[Mapping[str, str]]) -> str:
    """Returns the prompt for the assistant's next turn. `tokens` are the special ones, by role."""
    try:
        prompt = compile_template(source).render(
            tokens, messages=messages, tools=None, documents=None, add_generation_prompt=True
        )
        prompt.encode()  # a template can write half of a surrogate pair
        return prompt
    except _Refused as error:
        raise InvalidRequest(
            f"The chat template refuses these messages: {quote(str(error))}.", "messages"
        ) from None
    except Exception as error:  # a template can raise anything
        raise InvalidRequest(
            f"The chat template failed with {type(error).__name__}: {quote(str(error))}. "
            "The setting chat_template can replace it.",
            "messages",
        ) from None
