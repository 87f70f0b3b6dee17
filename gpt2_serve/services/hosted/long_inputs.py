"""Spares a hosted model's tokenizer the megabytes of a text that its model will never read."""

from functools import cached_property

from tokenizers import Tokenizer

from gpt2_serve.services.token_counts import LONG_TEXT, AtLeast
from gpt2_serve.text.encoding import WINDOW, TextEncoder


class LongInputs:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def _encoder(self) -> TextEncoder:
        return TextEncoder(Tokenizer.from_str(self._tokenizer.to_str()))  # a copy, since this changes it

    def fewest_tokens(self, text: str, limit: int) -> AtLeast:
        return AtLeast(self._encoder.fewest_tokens(text, limit) if len(text) > LONG_TEXT else 0)

    def enough_of(self, text: str, limit: int, keep_end: bool) -> str:
        """Returns a start or an end of the text that has more of its tokens than the limit, or else all."""
        if len(text) <= LONG_TEXT:
            return text
        pieces, count = list(self._encoder.cut(text, WINDOW)), 0
        for piece in pieces[:0:-1] if keep_end else pieces[:-1]:
            count += len(self._encoder.encode([piece])[0].ids)
            if count > limit:
                return text[piece.start :] if keep_end else text[: piece.start + len(piece.text)]
        return text
