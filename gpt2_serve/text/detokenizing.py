"""Turns generated tokens into text as they arrive: their spaces, whole characters, and the stop strings."""

import codecs

from gpt2_serve.text.token_bytes import TokenBytes


class Spacing:
    """Gives each token's bytes at its place in a text. In WordPiece, a space depends on what came before."""

    def __init__(self, tokens: TokenBytes, before: tuple[int, ...]) -> None:
        """`before` is the prompt, unless it is written too."""
        self._tokens = tokens
        # An empty prompt stands for a special token, and what follows it begins the text.
        is_empty = not before or (len(before) == 1 and tokens.is_special(before[0]))
        self._previous = None if is_empty else before[-1]
        self._unsent = [] if before else tokens.opening

    def write(self, token: int) -> bytes:
        if self._unsent[:1] == [token]:  # the tokenizer put it before the prompt
            self._unsent = self._unsent[1:]
            return b""
        previous, self._previous, self._unsent = self._previous, token, []
        data = self._tokens[token]
        return data.removeprefix(b" ") if self._tokens.takes_no_space_after(previous) else data


class IncrementalDecoder:
    """Turns a stream of bytes into text, never splitting a character."""

    def __init__(self) -> None:
        self._open = b""  # the bytes of a character that has begun
        self._length = 0

    def decode(self, data: bytes, final: bool = False) -> str:
        """Returns the text that these bytes complete. If `final`, an unfinished character becomes U+FFFD."""
        data = self._open + data
        text, used = codecs.utf_8_decode(data, "replace", final)
        self._open = data[used:]
        self._length += len(text)
        return text

    def push(self, data: bytes) -> tuple[int, str]:
        """As `decode`, and first returns the offset of the character that these bytes begin in."""
        first = self.decode(data[:1])
        # The first byte lies in the character that is still open, or else in the last one that it closed.
        offset = self._length - (0 if self._open or not first else 1)
        return offset, first + self.decode(data[1:])

    def flush(self) -> str:
        return self.decode(b"", final=True)


class StopMatcher:
    """Finds stop strings in text that arrives in pieces, and lets no part of one through."""

    def __init__(self, stops: tuple[str, ...], keep: bool = False) -> None:
        """With `keep`, the text ends just after the first stop to be completed, and nothing is held back."""
        self._stops = stops
        self._first_characters = {stop[0] for stop in stops}
        self._keep = keep
        self._held = ""
        self._partials = [0] * len(stops)  # how much of each stop the text ends with
        self.stopped = False

    def push(self, text: str, may_stop: bool = True) -> str:
        """Returns the text that is now known to come before any stop."""
        if not self._held and self._first_characters.isdisjoint(text):
            return text
        already_searched = len(self._held)
        text = self._held + text
        if may_stop:
            # Only matches that end in the new text count: earlier ones came when stopping was not allowed.
            found = (
                (text.find(stop, max(0, already_searched - len(stop) + 1)), stop) for stop in self._stops
            )
            ends = [start + len(stop) if self._keep else start for start, stop in found if start >= 0]
            if ends:
                self.stopped = True
                self._held = ""
                return text[already_searched : min(ends)] if self._keep else text[: min(ends)]
        self._partials = [
            _partial(text, stop, already_searched - before)
            for stop, before in zip(self._stops, self._partials, strict=True)
        ]
        safe = len(text) - max(self._partials, default=0)
        self._held = text[safe:]
        return text[already_searched:] if self._keep else text[:safe]

    def flush(self) -> str:
        """Releases the tail that looked like the start of a stop."""
        held, self._held = self._held, ""
        return "" if self._keep else held


def _partial(text: str, stop: str, earliest: int) -> int:
    """Returns the length of the longest suffix of `text[earliest:]` that is a proper prefix of `stop`."""
    start = text.find(stop[0], max(earliest, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) - start if start >= 0 else 0
