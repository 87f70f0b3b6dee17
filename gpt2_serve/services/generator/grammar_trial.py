"""Translates and compiles a grammar in a child process, where a stack overflow or a hang harms nothing.

This module is also that child's program, so it imports nothing that is slow to load.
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
from typing import Any

import llguidance
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from gpt2_serve.services.generator.translation.gbnf import is_gbnf, lark_of_gbnf
from gpt2_serve.services.generator.translation.rules import NO_MATCH, portable
from gpt2_serve.services.generator.translation.schemas import lark_of_schema

LARK_SIGN = re.compile(r"^[ \t]*(?:%llguidance\b|[?!]?start\s*:)", re.M)
# Comments, strings and special tokens are matched so that nothing inside them is.
LARK_PIECE = re.compile(r'(?:#|//).*|"(?:\\.|[^"\\])*"|<[^<>\s]+>|/((?:\\.|[^/\\])+)/([imslux]*)|(%json\s*)')

MEMORY_BYTES = 2 << 30
STACK_BYTES = 4 << 20  # half of a thread's on Linux, so that what passes here has room to spare there
# These count work, not time, so a grammar fails or passes at any load. A state takes 1 to 2 KB.
LIMITS = LLParserLimits(max_lexer_states=50_000, verbose_errors=False)
# Without this, llguidance expands all the text that a grammar forces in one step, which may be gigabytes.
NO_FORCING = '\n%llguidance {"no_forcing": true}\n'
TOO_DEEP = "it is nested too deeply, or too large, to compile"


def lark_of(kind: str, source: str) -> str:
    """Translates any kind of constraint to Lark. Raises ValueError if it is bad or cannot be enforced."""
    if kind == "choice":
        return "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, json.loads(source)))
    if kind == "regex":
        return f"start: /{portable(source)}/"
    if kind == "json":
        return lark_of_schema(json.loads(source))
    return _lark_of_lark(source) if LARK_SIGN.search(source) and not is_gbnf(source) else lark_of_gbnf(source)


def _lark_of_lark(source: str) -> str:
    """Gives the regexes and schemas in a Lark grammar the meaning that they have by themselves."""
    lark, end = "", 0
    while piece := LARK_PIECE.search(source, end):
        lark, end = lark + source[end : piece.start()], piece.end()
        if piece[3]:
            schema, end = json.JSONDecoder().raw_decode(source, end)
            lark += f"%lark {{\n{lark_of_schema(schema)}\n}}"
        elif piece[1]:
            regex = f"(?{piece[2]}){piece[1]}" if piece[2] else piece[1]
            lark += f"/{portable(regex, wide=lark.rstrip('( ').endswith('~'))}/"  # `~` bans what it matches
        else:
            lark += piece[0]
    return lark + source[end:]


class _TokenizerAdapter:
    """What llguidance needs of a tokenizer. It ends with an end-of-text token that no model has."""

    def __init__(self, tokens: list[bytes], special_ids: list[int]) -> None:
        self.tokens = [*tokens, b"<|end of grammar|>"]
        self.eos_token_id, self.bos_token_id = len(tokens), None
        self.special_token_ids = [*special_ids, len(tokens)]

    def __call__(self, text: bytes) -> list[int]:
        raise NotImplementedError("only forced text is tokenized, and none is forced")


def tokenizer_of(tokens: list[bytes], special_ids: list[int]) -> LLTokenizer:
    return LLTokenizer(llguidance.TokenizerWrapper(_TokenizerAdapter(tokens, special_ids)))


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
    return NO_MATCH if error.startswith("NoExtension") else " ".join(error.split())[:300]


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
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is not for it. It ends when its input does
            )
            self._ask(self._setup)  # if this fails, no grammar is at fault
        try:
            reply = self._ask((kind, source))
        except (EOFError, OSError):
            if self.close() == -signal.SIGPROF:
                raise ValueError(f"compiling it takes over the limit of {self._setup[2]:g} seconds") from None
            raise ValueError(TOO_DEEP) from None
        if isinstance(reply, ValueError):
            raise reply
        return str(reply)

    def close(self) -> int | None:
        """Ends the child, and returns its status."""
        child, self._child = self._child, None
        if child:
            # A fork of this process holds the pipe open too, so the child may never see its input end.
            with contextlib.suppress(BrokenPipeError), child:
                child.kill()
        return child.returncode if child else None

    def _ask(self, question: object) -> object:
        assert self._child
        pipes: Any = self._child
        pickle.dump(question, pipes.stdin)
        pipes.stdin.flush()
        return pickle.load(pipes.stdout)


def grammar_of(kind: str, source: str) -> str:
    """Returns a constraint in llguidance's own format. Raises ValueError if it cannot be enforced."""
    try:
        return LLMatcher.grammar_from_lark(lark_of(kind, source) + NO_FORCING)
    except (RecursionError, MemoryError):
        raise ValueError(TOO_DEEP) from None
    except ValueError:
        raise
    except Exception as error:  # jsonschema raises anything at all over a malformed schema
        raise ValueError(f"it is malformed ({error})") from None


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
            compile_matcher(tokenizer, grammar := grammar_of(kind, source))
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
    sys.setrecursionlimit(10_000)
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_answer_questions).start()
