"""Tries grammars out in a child process, where one that overflows the stack or never ends harms nothing.

This file also runs as that child's script, so it imports nothing from the package.
"""

import contextlib
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import llguidance
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

MEMORY_BYTES = 2 << 30
STACK_BYTES = 4 << 20  # half of a thread's on Linux, so that what passes here has room to spare there
# These count work, not time, so a grammar fails or passes at any load. A state takes 1 to 2 KB.
LIMITS = LLParserLimits(max_lexer_states=50_000, verbose_errors=False)
# Given the choice, GPT-2 writes white space until it runs out of tokens.
SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
EXACT: Any = {"lenient": False, "coerce_one_of": False}  # whatever a schema's x-guidance says


def tokenizer_of(
    tokens: list[bytes], special_ids: list[int], encode: Callable[[str], list[int] | None]
) -> LLTokenizer:
    """Makes llguidance's tokenizer. It ends with an end-of-text token of its own, which no model has.

    `encode` splits the text that a grammar forces. Where it returns None, the longest tokens are taken.
    """

    class Vocabulary(SimpleNamespace):
        def __call__(self, data: bytes) -> list[int]:
            text = data.decode()
            return encode(text) or (tokenizer.greedy_tokenize(text) if tokenizer else [])

    tokenizer: LLTokenizer | None = None  # the wrapper tries the vocabulary out before there is one
    vocabulary = Vocabulary(
        tokens=[*tokens, b"<|end of grammar|>"],
        eos_token_id=len(tokens),
        bos_token_id=None,
        special_token_ids=[*special_ids, len(tokens)],
    )
    tokenizer = LLTokenizer(llguidance.TokenizerWrapper(vocabulary))
    return tokenizer


def compile_matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """Compiles a grammar in llguidance's own format. Raises ValueError if it is bad or matches nothing."""
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LIMITS)
    matcher.compute_bitmask()
    if matcher.is_error():
        raise ValueError(cause_of(matcher))
    return matcher


def cause_of(matcher: LLMatcher) -> str:
    error = matcher.get_error().removesuffix("<non-verbose/>")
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


def _translated(kind: Any, source: str) -> str:
    if kind == "json":
        return LLMatcher.grammar_from_json_schema(source, SPACING, EXACT)
    return llguidance.grammar_from(kind, source)


def _answer_questions() -> None:
    def reply(answer: object) -> None:
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.buffer.flush()

    tokens, special_ids, timeout_s = pickle.load(sys.stdin.buffer)
    tokenizer = tokenizer_of(tokens, special_ids, lambda text: None)
    reply(None)
    while True:
        kind, source = pickle.load(sys.stdin.buffer)
        signal.setitimer(signal.ITIMER_PROF, timeout_s)  # which counts processor time, and ends the process
        try:
            compile_matcher(tokenizer, grammar := _translated(kind, source))
            answer: object = grammar
        except ValueError as error:
            answer = ValueError(" ".join(str(error).split())[:300])
        signal.setitimer(signal.ITIMER_PROF, 0)
        reply(answer)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_answer_questions).start()
