"""Turns a stream of tokens' bytes into text, never splitting a character."""

import codecs


class IncrementalDecoder:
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
