"""Joins a list of words into the text that is scored, and says where each lies in it."""

import unicodedata
from collections.abc import Sequence
from itertools import compress, filterfalse
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Side = Literal["opens", "closes"]

# Beside these, Unicode's categories give the brackets and quotation marks.
CLOSING = frozenset(".,;:!?%…‼⁇⁈⁉。｡．、､，；：！？％،؛؟۔।॥")
OPENING = frozenset("¿¡`")
QUOTES = frozenset("\"'„“”")  # the marks whose side depends on others
SIDES: dict[str, Side] = {"Ps": "opens", "Pi": "opens", "Pe": "closes", "Pf": "closes"}


class Joiner(NamedTuple):
    separator: str = " "
    attach_punctuation: bool = False

    def join(self, words: Sequence[str]) -> str:
        if not self.attach_punctuation:
            return self.separator.join(words)
        parts = [""] * (2 * len(words))
        parts[::2], parts[1::2] = map(("", self.separator).__getitem__, self._gaps(words).tolist()), words
        return "".join(parts)

    def spans(self, words: Sequence[str]) -> NDArray[np.int64]:
        """Returns each word's start and end."""
        lengths = np.fromiter(map(len, words), np.int64, len(words))
        ends = (lengths + len(self.separator) * self._gaps(words)).cumsum()
        return np.stack([ends - lengths, ends], axis=1)

    def _gaps(self, words: Sequence[str]) -> NDArray[np.bool_]:
        """Says of each word whether the separator goes before it."""
        gaps = np.arange(len(words)) > 0
        if self.attach_punctuation and any(words):
            # Punctuation attaches across empty words.
            written = np.fromiter(map(bool, words), bool, len(words)).nonzero()[0]
            sides = np.array(_sides(list(filter(None, words))), object)
            attached = (sides[1:] == "closes") | (sides[:-1] == "opens")
            gaps[written[0] + 1 : written[-1] + 1] = ~attached.repeat(np.diff(written))
        return gaps


def _sides(words: list[str]) -> list[Side | None]:
    """Says of each word whether it is only opening punctuation, only closing, or neither."""
    marked = set(filterfalse(str.isalnum, words))
    quoting = {word for word in marked if not QUOTES.isdisjoint(word)}
    sides = list(map({word: _side_of_marks(word, False) for word in marked - quoting}.get, words))
    quoted = list(compress(range(len(words)), map(quoting.__contains__, words))) if quoting else []
    last_single = next((i for i in reversed(quoted) if words[i] == "'"), 0)
    in_double = in_single = in_low = False  # whether a ", a ' or a German „ is open
    for i in quoted:
        word = words[i]
        if word == '"':
            sides[i] = "closes" if in_double or i == len(words) - 1 else "opens"
        elif word == "'":  # with no partner, it is an apostrophe
            in_single = not in_single and i < last_single
            sides[i] = "opens" if in_single else "closes"
        elif word == "''":  # the Penn Treebank's, which `` opens
            sides[i] = "closes"
        else:
            sides[i] = _side_of_marks(word, in_low)
        in_double ^= word.count('"') % 2 == 1
        if "„" in word or "“" in word or "”" in word:
            in_low = word.rfind("„") > max(word.rfind("“"), word.rfind("”"))
    return sides


def _side_of_marks(word: str, in_low: bool) -> Side | None:
    """Among other marks, a straight quote goes with them."""
    marks = {_side(mark, in_low) for mark in set(word) - {'"', "'"}}
    return marks.pop() if len(marks) == 1 else None


def _side(mark: str, in_low: bool) -> Side | None:
    if mark in CLOSING or (in_low and mark == "“"):
        return "closes"
    return "opens" if mark in OPENING else SIDES.get(unicodedata.category(mark))
