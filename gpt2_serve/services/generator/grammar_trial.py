"""Tries grammars out in a child process, where one that overflows the stack or never ends harms nothing.

This file also runs as that child's script, so it imports nothing from the package.
"""

import contextlib
import json
import os
import pickle
import re
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import llguidance
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

MEMORY_BYTES = 2 << 30
STACK_BYTES = 4 << 20  # half of a thread's on Linux, so that what passes here has room to spare there
# These count work, not time, so a grammar fails or passes at any load. A state takes 1 to 2 KB.
LIMITS = LLParserLimits(max_lexer_states=50_000, verbose_errors=False)
# Given the choice, GPT-2 writes white space until it runs out of tokens.
JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Or else llguidance expands all the text that a grammar forces in one step, which may be gigabytes.
NO_FORCING = '\n%llguidance {"no_forcing": true}\n'
# Keywords of JSON schemas: those that bring in other schemas, and those that say which keys a value holds.
APPLICATORS = {"$ref", "allOf", "anyOf"}
FURTHER_KEYS = {"additionalProperties", "minProperties", "const", "enum"}
CONTENTS = FURTHER_KEYS | {"properties", "required", "items", "prefixItems"}


class _Vocabulary:
    """What llguidance needs of a tokenizer. It ends with an end-of-text token that no model has."""

    def __init__(self, tokens: list[bytes], special_ids: list[int]) -> None:
        self.tokens = [*tokens, b"<|end of grammar|>"]
        self.eos_token_id, self.bos_token_id = len(tokens), None
        self.special_token_ids = [*special_ids, len(tokens)]

    def __call__(self, text: bytes) -> list[int]:
        raise NotImplementedError("only forced text is tokenized, and none is forced")


def tokenizer_of(tokens: list[bytes], special_ids: list[int]) -> LLTokenizer:
    return LLTokenizer(llguidance.TokenizerWrapper(_Vocabulary(tokens, special_ids)))


def compile_matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """Compiles a grammar in llguidance's own format. Raises ValueError if it is bad or matches nothing."""
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LIMITS)
    matcher.compute_bitmask()
    if matcher.is_error():
        raise ValueError(cause_of(matcher))
    return matcher


def cause_of(matcher: LLMatcher) -> str:
    # What follows an error quotes the Lark grammar, which for most kinds is not what the user wrote.
    error = re.split(r"\n +[0-9]+ \| |<non-verbose/>", matcher.get_error())[0]
    return "no text can match it" if error.startswith("NoExtension") else " ".join(error.split())[:300]


class Trials:
    """One child process, which is started again after a grammar has ended it. For one thread at a time."""

    def __init__(self, tokens: list[bytes], special_ids: list[int], timeout_s: float) -> None:
        self._setup = tokens, special_ids, timeout_s
        self._child: subprocess.Popen[bytes] | None = None

    def run(self, kind: str, source: str) -> str:
        """Returns the grammar in llguidance's own format, or raises ValueError if it is not safe."""
        if not self._child or self._child.poll() is not None:
            self.close()
            self._child = subprocess.Popen(
                [sys.executable, "-P", __file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": str(Path(llguidance.__file__).parents[1])},
                start_new_session=True,  # Ctrl-C is not for it. It ends when its input does
            )
            self._ask(self._setup)  # if this fails, no grammar is at fault
        try:
            reply = self._ask((kind, source))
        except (EOFError, OSError):
            if self.close() == -signal.SIGPROF:
                raise ValueError(f"compiling it takes over the limit of {self._setup[2]:g} seconds") from None
            raise ValueError("it is nested too deeply, or too large, to compile") from None
        if isinstance(reply, ValueError):
            raise reply
        return str(reply)

    def close(self) -> int | None:
        """Ends the child, and returns its status."""
        child, self._child = self._child, None
        if child:
            child.communicate()
        return child.returncode if child else None

    def _ask(self, question: object) -> object:
        assert self._child
        pipes: Any = self._child
        pickle.dump(question, pipes.stdin)
        pipes.stdin.flush()
        return pickle.load(pipes.stdout)


def _translated(kind: str, source: str) -> str:
    if kind == "choice":
        lark = "start: " + " | ".join(map(json.dumps, json.loads(source)))
    elif kind == "regex":
        lark = f"start: /{llguidance.regex_to_lark(source, '')}/"
    elif kind == "json":
        schema = json.loads(source, object_hook=_with_exact_numbers)
        if not isinstance(schema, dict) or "x-guidance" in schema:
            raise ValueError("a schema must be a JSON object, with no x-guidance")
        _close_objects(list(_subschemas(schema)))
        lark = "start: %json " + json.dumps(schema | {"x-guidance": JSON_OPTIONS})
    else:
        try:
            lark = any_to_lark(source)
        except Exception as error:  # its parser raises nothing more specific
            raise ValueError(f"it is not valid GBNF: {error}") from None
    return LLMatcher.grammar_from_lark(lark + NO_FORCING)


def _with_exact_numbers(schema: dict[str, Any]) -> dict[str, Any]:
    listed = schema["enum"] if isinstance(schema.get("enum"), list) else []
    if any(isinstance(value, int) and abs(value) > 2**53 for value in (schema.get("const"), *listed)):
        raise ValueError("an integer above 2**53 in const or enum would be rounded")
    return schema


def _close_objects(schemas: list[dict[str, Any]]) -> None:
    """Holds each object to the keys that its schema lists. GPT-2 would invent more, and might never end."""
    if any(map(_is_combined, schemas)):  # one part would ban the keys of another
        return
    for schema in schemas:
        match schema, schema.get("required", []):
            case {"properties": dict(listed)}, list(required) if listed and not schema.keys() & FURTHER_KEYS:
                schema["additionalProperties"] = not all(str(key) in listed for key in required)


def _is_combined(schema: dict[str, Any]) -> bool:
    """Whether a value is checked against several schemas at once."""
    match schema:
        case {"allOf": [_, _, *_]} | {"oneOf": _} | {"patternProperties": _}:
            return True
    return bool(schema.keys() & APPLICATORS) and len(schema.keys() & (APPLICATORS | CONTENTS)) > 1


def _subschemas(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, list):
        for item in value:
            yield from _subschemas(item)
    elif isinstance(value, dict):
        yield value
        for keyword, part in value.items():
            if keyword in ("properties", "$defs", "definitions") and isinstance(part, dict):
                yield from _subschemas(list(part.values()))
            elif keyword not in ("const", "enum", "default", "examples"):
                yield from _subschemas(part)


def _answer_questions() -> None:
    def reply(answer: object) -> None:
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.buffer.flush()

    tokens, special_ids, timeout_s = pickle.load(sys.stdin.buffer)
    tokenizer = tokenizer_of(tokens, special_ids)
    reply(None)
    while True:
        kind, source = pickle.load(sys.stdin.buffer)
        signal.setitimer(signal.ITIMER_PROF, timeout_s)  # which counts processor time, and ends the process
        try:
            compile_matcher(tokenizer, grammar := _translated(kind, source))
            answer: object = grammar
        except ValueError as error:
            cause = " ".join(str(error).split())[:300]
            answer = ValueError(cause if kind == "grammar" else re.sub(r"^at 1\([0-9]+\): ", "", cause))
        signal.setitimer(signal.ITIMER_PROF, 0)
        reply(answer)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_answer_questions).start()
