"""Text to ids, a piece at a time. In one call a book would take a hundred times its size in memory."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer, pre_tokenizers

from gpt2_serve.messages import Tokens


class Piece(NamedTuple):
    text: str
    start: int  # in its whole text
    with_spans: bool


class TextEncoder:
    """Encodes texts in pieces. It never changes, so any number of threads can share it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        """Takes over the tokenizer's post-processor, which adds special tokens and may trim offsets."""
        self._tokenizer = tokenizer
        probe = tokenizer.encode("a")
        own = [i for i, sequence in enumerate(probe.sequence_ids) if sequence is not None] or [0, -1]
        self._before = np.array(probe.ids[: own[0]], np.int32)
        self._after = np.array(probe.ids[own[-1] + 1 :], np.int32)
        tokenizer.post_processor = None
        self._boundary = _boundary(tokenizer)

    def cut(self, text: str, size: int, with_spans: bool = False) -> Iterator[Piece]:
        """Splits a text into pieces of about `size` characters, only where that changes no token."""
        start = 0
        while self._boundary and (found := self._boundary.search(text, start + size)):
            yield Piece(text[start : found.start()], start, with_spans)
            start = found.start()
        yield Piece(text[start:], start, with_spans)

    def encode(self, pieces: list[Piece]) -> list[Tokens]:
        spanned = any(piece.with_spans for piece in pieces)
        encode = self._tokenizer.encode_batch if spanned else self._tokenizer.encode_batch_fast
        return [
            Tokens(
                np.array(encoding.ids, np.int32),
                np.array(encoding.offsets if piece.with_spans else [], np.int32).reshape(-1, 2) + piece.start,
            )
            for piece, encoding in zip(pieces, encode([piece.text for piece in pieces]), strict=True)
        ]

    def join(self, pieces: Iterable[Tokens], special: bool, with_spans: bool = False) -> Tokens:
        """Joins a text's pieces. `special` adds the tokens that go round every text, with empty spans."""
        parts = list(pieces)
        if special:
            before, after = (
                Tokens(ids, np.zeros((len(ids) * with_spans, 2), np.int32))
                for ids in (self._before, self._after)
            )
            parts = [before, *parts, after]
        return Tokens(*map(np.concatenate, zip(*parts, strict=True)))


def _boundary(tokenizer: Tokenizer) -> re.Pattern[str] | None:
    """Returns a pattern for safe splits. GPT-2's pre-tokenizer splits where whitespace follows the rest."""
    splitter, added = tokenizer.pre_tokenizer, tokenizer.get_added_tokens_decoder().values()
    if not isinstance(splitter, pre_tokenizers.ByteLevel) or not splitter.use_regex or tokenizer.normalizer:
        return None
    if any(token.rstrip or re.search(r"\s", token.content) for token in added):
        return None
    return re.compile(r"(?<=\S) " if splitter.add_prefix_space else r"(?<=\S)[ \r\n]")
