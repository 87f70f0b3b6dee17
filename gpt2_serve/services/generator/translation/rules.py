"""The pieces of a Lark grammar that every translation writes: rules, terminals and regexes."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

NOTHING = '""'
NO_MATCH = "no text can match it"

NARROW = {"d": "0-9", "w": "0-9a-zA-Z_", "s": r"\x20\t\n\r\f\v"}
WIDE = {"d": r"\d", "w": r"\w\p{L}\p{N}", "s": r"\s\x1c-\x1f\u{feff}"}
PIECE = re.compile(r"\\.|\[\^?\]?|.", re.S)


class Rules:
    """Names its rules r0, r1... and its terminals T0, T1... An alternative is Lark that uses those names."""

    def __init__(self) -> None:
        self._rules: dict[str, list[str]] = {}
        self._leaves: dict[str, str] = {}

    def rule(self, alternatives: Iterable[str] = ()) -> str:
        self._rules[name := f"r{len(self._rules)}"] = []
        self.extend(name, alternatives)
        return name

    def extend(self, name: str, alternatives: Iterable[str]) -> None:
        self._rules[name].extend(list(alternatives))

    def terminal(self, definition: str) -> str:
        return self._leaves.setdefault(definition, f"T{len(self._leaves)}")

    def literal(self, *texts: str) -> str:
        return self.terminal(" | ".join(map(json.dumps, texts)))

    def scalar(self, schema: dict[str, Any]) -> list[str]:
        """Has llguidance read the schema of a string or a number. Returns no alternative if none is valid."""
        if not can_match(source := json.dumps(schema | {"x-guidance": {"whitespace_flexible": False}})):
            return []
        return [self._leaves.setdefault(f"%json {source}", f"j{len(self._leaves)}")]

    def lark(self, start: str) -> str:
        """Leaves out the alternatives that can never end, since llguidance would let a text begin them."""
        ending: dict[str, list[str]] = defaultdict(list)
        waiting: dict[str, list[tuple[str, str]]] = defaultdict(list)
        unread = [(name, each) for name, rule in self._rules.items() for each in rule] + [("start", start)]
        while unread:
            name, alternative = unread.pop()
            if needed := next(
                (each for each in re.findall(r"r\d+", alternative) if each not in ending), None
            ):
                waiting[needed].append((name, alternative))
            else:
                ending[name].append(alternative)
                unread += waiting.pop(name, [])
        if "start" not in ending:
            raise ValueError(NO_MATCH)
        lines = [f"{name}: {' | '.join(alternatives)}" for name, alternatives in ending.items()]
        return "\n".join(lines + [f"{name}: {definition}" for definition, name in self._leaves.items()])


def repeated(symbol: str, least: int, most: int | None) -> list[str]:
    """The alternatives of a repetition. The empty one stands apart, as it holds if `symbol` never ends."""
    some = [] if most == 0 else [f"({symbol}){{{max(least, 1)},{most or ''}}}"]
    return some if least else [NOTHING, *some]


@lru_cache(64)
def can_match(schema: str) -> bool:
    """Whether llguidance finds that some value is valid. Raises ValueError if it cannot read the schema."""
    error = LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema))
    if "look-around" in error or "lookarounds" in error:
        raise ValueError(r"a pattern cannot have a look-around, a \b, or an anchor in its middle")
    if error and not error.startswith("Unsatisfiable"):
        raise ValueError(error)
    return not error


def portable(regex: str, wide: bool = False) -> str:
    r"""Rewrites a regex so that what it matches, it matches in Python, JavaScript and Rust alike.

    The three disagree on `\d`, `\w`, `\s` and `.` outside ASCII. So a class that allows characters takes the
    narrow reading, and one that bans them takes the wide one: neither `\w` nor `\W` matches "é". With `wide`,
    the result matches what any of the three matches. It can stand between Lark's slashes.
    """
    dot_matches_all = re.search(r"\(\?[a-zA-Z]*s", regex)
    pieces: list[str] = []
    widths = [wide]  # of each open bracket
    for piece in PIECE.findall(regex):
        if piece[0] == "[":
            widths.append(widths[-1] != ("^" in piece))
        elif piece == "]" and len(widths) > 1:
            widths.pop()
        elif piece[0] == "\\" and (name := piece[1:].lower()) in NARROW:
            members = (WIDE if widths[-1] != piece.isupper() else NARROW)[name]
            piece = f"[^{members}]" if piece.isupper() else f"[{members}]"
            if len(widths) > 1 and pieces[-1] == "-" != pieces[-2]:  # `[+-\d]` holds no range
                pieces[-1] = r"\-"
        elif piece == "." and widths == [False] and not dot_matches_all:
            piece = r"[^\n\r\u{2028}\u{2029}]"
        pieces.append({"/": r"\/", "\\\n": r"\n"}.get(piece, piece))
    return "".join(pieces) or "(?:)"


def escaped(text: str) -> str:
    return "".join(rf"\u{{{ord(character):x}}}" for character in text)


def other_than(words: Collection[str]) -> str:
    """Matches each text that is none of the words."""
    next_letters: dict[str, str] = {"": ""}
    for word in words:
        for end in range(len(word) + 1):
            next_letters[word[:end]] = next_letters.get(word[:end], "") + word[end : end + 1]
    options = [escaped(start) for start in next_letters if start not in words]
    for start, taken in next_letters.items():
        other = f"[^{escaped(taken)}]" if taken else "."
        options.append(f"{escaped(start)}{other}.*")
    return f"^(?s:{'|'.join(options)})$"
