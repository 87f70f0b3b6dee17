"""Translates llama.cpp's GBNF, keeping its language exactly.

GBNF is read a character at a time. llguidance has a lexer under its parser, and is fast only if long runs of
text are single lexemes. But that lexer is greedy: it ends a lexeme only at a character that continues none of
those that it is reading. With `number ::= [0-9]+ [ \n]*`, no newline could ever follow a number.

So each part of the grammar that has no recursion starts as one lexeme. Then the lexer's automaton is searched
for a state where one lexeme may end before some character, while a lexeme goes on with that character. That
one is split into its parts, and the search is repeated. Single characters never need splitting.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache, reduce
from itertools import groupby
from operator import or_
from typing import Literal

from gpt2_serve.services.generator.translation.rules import NOTHING, Rules, repeated

SPACE = r"(?:\s|#[^\r\n]*)*+"
HEAD = r"([\w-]+)[ \t]*::="
TOKEN = re.compile(
    rf'{SPACE}({HEAD}|[\w-]+|"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])+\]|\{{\s*\d+\s*(?:,\s*\d*\s*)?\}}|.|$)', re.S
)
CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
ESCAPES = {"t": "\t", "r": "\r", "n": "\n"} | {letter: letter for letter in '\\"[]-'}
REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
Ranges = list[tuple[int, int]]

# Sets of lexemes and of characters are bitmasks. Characters beyond ASCII share a bit, as their bytes overlap.
BEYOND_ASCII = 128
WORK = 1_000_000  # steps of the search, about a second's worth, after which every lexeme is one character


@dataclass(eq=False)
class Node:
    kind: Literal["character", "text", "sequence", "choice", "repeat"]
    children: list["Node"] = field(default_factory=list)  # a text's are its characters
    least: int = 1
    most: int | None = 1
    ranges: Ranges = field(default_factory=list)  # of the code points that a character may have


def is_gbnf(source: str) -> bool:
    return bool(re.match(SPACE + HEAD, source))


def parse(source: str) -> Node:
    """Parses GBNF into a graph, in which a rule's name stands for its node. Returns the node of `root`."""
    return _Parser(source).root()


class _Parser:
    def __init__(self, source: str) -> None:
        self._source, self._tokens = source, TOKEN.finditer(source)
        self._token = next(self._tokens)
        self._rules = {"root": Node("choice")}

    def root(self) -> Node:
        while self._token[1]:
            if not (name := self._token[2]):
                raise self._error("a rule, as in root ::= ...")
            self._take()
            self._rules.setdefault(name, Node("choice")).children = self._choices()
        if missing := [name for name, rule in self._rules.items() if not rule.children]:
            raise ValueError(f"it is not valid GBNF: there is no rule {missing[0]}")
        return self._rules["root"]

    def _choices(self) -> list[Node]:
        choices = [Node("sequence")]
        while self._token[1] not in ("", ")") and not self._token[2]:
            items, text = choices[-1].children, self._token[1]
            if text == "|":
                choices.append(Node("sequence"))
            elif items and (text in REPEATS or (text[0] == "{" and text[1:])):
                counts = [int(count) if count.strip() else None for count in text[1:-1].split(",")]
                least, most = REPEATS.get(text, (counts[0] or 0, counts[-1]))
                if most is not None and most < least:
                    raise self._error("the smaller count first")
                items[-1] = Node("repeat", [items[-1]], least, most)
            else:
                items.append(self._item(text))
            self._take()
        return choices

    def _item(self, text: str) -> Node:
        if text == "(":
            self._take()
            group = Node("choice", self._choices())
            if self._token[1] != ")":
                raise self._error("a closing bracket")
            return group
        if text == ".":
            return _character([], negated=True)
        if text[0] == '"' and text[1:]:
            points = map(self._point, re.findall(CHARACTER, text[1:-1], re.S))
            return Node("text", [_character([(point, point)]) for point in points])
        if text[0] == "[" and text[1:]:
            ends = re.findall(f"({CHARACTER})(?:-({CHARACTER}))?", text[1:-1].removeprefix("^"), re.S)
            return _character([(self._point(a), self._point(b or a)) for a, b in ends], text[1] == "^")
        if not re.match(r"[\w-]", text):
            raise self._error("a text, a class of characters, a group or a rule's name")
        return self._rules.setdefault(text, Node("choice"))

    def _point(self, character: str) -> int:
        if len(character) > 2:
            return int(character[2:], 16)
        if len(character) == 2 and character[1] not in ESCAPES:
            raise self._error(f"another escape than {character}")
        return ord(ESCAPES[character[1]] if character[1:] else character)

    def _take(self) -> None:
        self._token = next(self._tokens)

    def _error(self, expected: str) -> ValueError:
        line = self._source.count("\n", 0, self._token.start(1)) + 1
        found = self._token[1][:40] or "the end"
        return ValueError(f"it is not valid GBNF: line {line} needs {expected}, and has {found}")


def _character(ranges: Ranges, negated: bool = False) -> Node:
    ranges = sorted((low, high) for low, high in ranges if low <= high)
    if negated:
        gaps, start = [], 0
        for low, high in ranges:
            gaps.append((start, low - 1))
            start = max(start, high + 1)
        ranges = [*gaps, (start, 0x10FFFF)]
    in_utf8 = [(max(a, c), min(b, d)) for a, b in ranges for c, d in ((0, 0xD7FF), (0xE000, 0x10FFFF))]
    return Node("character", ranges=[(low, high) for low, high in in_utf8 if low <= high])


class _TooMuchWork(Exception):
    pass


def lark_of_gbnf(source: str) -> str:
    return _GbnfTranslator(parse(source)).lark()


def _mask_of(character: Node) -> int:
    masks = ((2 << min(high, BEYOND_ASCII)) - (1 << min(low, BEYOND_ASCII)) for low, high in character.ranges)
    return reduce(or_, masks, 0)


def _is_run(lexeme: Node) -> bool:
    return lexeme.most is None or (len(lexeme.children) == 1 and _is_run(lexeme.children[0]))


class _GbnfTranslator:
    def __init__(self, root: Node) -> None:
        self._root, self._rules, self._work = root, Rules(), 0
        self._whole: dict[Node, bool] = {}  # whether it is a lexeme, or a part of one
        self._names: dict[tuple[Node, bool], str] = {}
        self._nullable: set[Node] = set()
        self._find_lexemes(root)

    def lark(self) -> str:
        try:
            while not self._whole[self._root] and (greedy := self._too_greedy()):
                for node in greedy:
                    self._split(node)
        except _TooMuchWork:
            self._whole = {node: node.kind == "character" for node in self._whole}
        return self._rules.lark(self._symbol(self._root))

    def _find_lexemes(self, node: Node) -> bool:
        if node not in self._whole:
            self._whole[node] = False  # as a recursion finds it
            whole = [self._find_lexemes(child) for child in node.children]
            self._whole[node] = all(whole)
            if node.kind == "sequence" and not all(whole):
                runs = [(is_whole, list(run)) for is_whole, run in groupby(node.children, self._whole.get)]
                node.children = [
                    each for is_whole, run in runs for each in ([self._joined(run)] if is_whole else run)
                ]
        return self._whole[node]

    def _joined(self, lexemes: list[Node]) -> Node:
        node = lexemes[0] if len(lexemes) == 1 else Node("sequence", lexemes)
        self._whole.setdefault(node, True)
        return node

    def _split(self, node: Node) -> None:
        self._whole[node] = False
        if node.kind == "sequence" and len(node.children) > 2:  # most often, only its end is at fault
            node.children = [self._joined(node.children[:-1]), node.children[-1]]

    def _too_greedy(self) -> list[Node]:
        """The lexemes that would go on where one may end. This errs toward finding too many."""
        # A position is a character of a lexeme, with the positions that may come next.
        positions: list[tuple[Node, int, set[int]]] = []

        def place(lexeme: Node, node: Node, nexts: set[int]) -> set[int]:
            """Adds the positions of a node that `nexts` follow, and returns those that come first."""
            self._spend(1)
            if node.kind == "character":
                positions.append((lexeme, _mask_of(node), nexts))
                return {len(positions) - 1}
            if node.kind == "choice":
                return set().union(*(place(lexeme, child, nexts) for child in node.children))
            if node.kind == "repeat":  # with any count above 1 taken as endless
                begin, loop = len(positions), id(node)  # `loop` stands in for `firsts` until they are known
                firsts = place(lexeme, node.children[0], nexts | {loop}) - {loop}
                self._spend((len(positions) - begin) // 16)
                for _, _, after in positions[begin:]:
                    if loop in after:
                        after.remove(loop)
                        after |= firsts if node.most != 1 else set()
                return firsts if node.least else firsts | nexts
            for child in reversed(node.children):
                nexts = place(lexeme, child, nexts)
            return nexts

        @cache
        def start(allowed: int) -> tuple[frozenset[int], int]:
            """The state in which some lexemes begin, and the characters that it reads."""
            state = frozenset(at for i, ats in enumerate(starts) if allowed >> i & 1 for at in ats if at >= 0)
            self._spend((len(starts) + len(state)) // 4)
            return state, reduce(or_, (positions[at][1] for at in state), 0)

        rules = [node for node, whole in self._whole.items() if not whole]
        lexemes = list({child: 0 for node in rules for child in node.children if self._whole[child]})
        # The end of lexeme i is the position ~i.
        starts = [place(node, node, {~i}) for i, node in enumerate(lexemes)]
        firsts = self._firsts(rules, lexemes, {node for i, node in enumerate(lexemes) if ~i in starts[i]})
        follows = self._follows(firsts)
        masks = {mask for _, mask, _ in positions}
        letters = {tuple(mask >> bit & 1 for mask in masks): bit for bit in range(BEYOND_ASCII + 1)}.values()
        bits_of = {mask: [bit for bit in letters if mask >> bit & 1] for mask in masks}
        greedy, seen = set(), {start(firsts[self._root])[0]}
        unread = list(seen)
        while unread:
            state = unread.pop()
            next_start, after_end = start(reduce(or_, (follows[lexemes[~at]] for at in state if at < 0), 0))
            moves: dict[int, set[int]] = defaultdict(set)
            for lexeme, mask, nexts in (positions[at] for at in state if at >= 0):
                if mask & after_end:
                    greedy.add(lexeme)
                self._spend(len(bits_of[mask]) * (1 + len(nexts) // 16))
                for bit in bits_of[mask]:
                    moves[bit] |= nexts
            unread += (new := {next_start, *map(frozenset, moves.values())} - seen)
            seen |= new
        return [lexeme for lexeme in lexemes if lexeme in greedy]

    def _follows(self, firsts: dict[Node, int]) -> dict[Node, int]:
        """The lexemes that may follow each rule and each lexeme.

        In `([a-z]+ | "(" root ")")*`, two runs of letters are as good as one, so none need follow another.
        To find such runs, `again` holds what begins a loop's next round, after a node that was a whole round.
        """
        found, unread = {self._root: (0, 0)}, [self._root]
        while unread:
            if self._whole[node := unread.pop()]:
                continue
            self._spend(len(node.children))
            after, again = found[node]
            if node.most is None and node.least <= 1:
                after, again = after | again, firsts[node]
            elif node.most != 1:
                after, again = after | again | firsts[node], 0
            for index, child in reversed(list(enumerate(node.children))):
                new = (after | again, 0) if index and node.kind != "choice" else (after, again)
                old = found.get(child)
                found[child] = (old[0] | new[0], old[1] | new[1]) if old else new
                if found[child] != old:
                    unread.append(child)
                if node.kind != "choice":
                    after, again = (after, again) if child in self._nullable else (0, 0)
                    after |= firsts[child]
        return {
            node: after | again & ~(firsts[node] if self._whole[node] and _is_run(node) else 0)
            for node, (after, again) in found.items()
        }

    def _firsts(self, rules: list[Node], lexemes: list[Node], nullable: set[Node]) -> dict[Node, int]:
        """The lexemes that may begin each node. Also finds the nodes that match the empty text."""
        firsts = dict.fromkeys(rules, 0) | {node: 1 << i for i, node in enumerate(lexemes)}
        self._nullable, changed = nullable, True
        while changed:
            changed = False
            self._spend(len(firsts))
            for node in reversed(rules):
                first, is_nullable = 0, node.kind != "choice"
                for child in node.children:
                    first |= firsts[child]
                    if node.kind == "choice":
                        is_nullable |= child in nullable
                    elif child not in nullable:
                        is_nullable = node.least == 0
                        break
                changed |= (first, is_nullable) != (firsts[node], node in nullable)
                firsts[node] = first
                if is_nullable:
                    nullable.add(node)
        return firsts

    def _spend(self, steps: int) -> None:
        self._work += steps
        if self._work > WORK:
            raise _TooMuchWork

    def _symbol(self, node: Node, in_lexeme: bool = False) -> str:
        key = node, (in_lexeme := in_lexeme or self._whole[node])
        if key not in self._names:
            if in_lexeme:
                self._names[key] = self._rules.terminal(" | ".join(self._alternatives(node, True)))
            else:
                self._names[key] = self._rules.rule()
                self._rules.extend(self._names[key], self._alternatives(node, False))
        return self._names[key]

    def _alternatives(self, node: Node, in_lexeme: bool) -> list[str]:
        if node.kind == "character":
            ranges = "".join(rf"\u{{{low:x}}}-\u{{{high:x}}}" for low, high in node.ranges)
            return [f"/[{ranges or 'a&&b'}]/"]
        symbols = [self._symbol(child, in_lexeme) for child in node.children]
        if node.kind == "repeat":
            return repeated(symbols[0], node.least, node.most)
        return symbols if node.kind == "choice" else [" ".join(symbols) or NOTHING]
