"""Finds the bytes that each token stands for, and its name in log-probabilities."""

import re

from tokenizers import Tokenizer, decoders


def _byte_alphabet() -> dict[str, int]:
    """Maps GPT-2's letters to bytes: printable Latin-1 is itself, and the rest are U+0100 onward."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


_ALPHABET = _byte_alphabet()
_LETTERS = frozenset(_ALPHABET)


class TokenBytes:
    """Works out each token's bytes when they are first asked for."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._byte_level = tokenizer.decoder is None or isinstance(tokenizer.decoder, decoders.ByteLevel)
        self._added = frozenset(tokenizer.get_added_tokens_decoder())
        self._bytes: dict[int, bytes] = {}

    def __getitem__(self, token: int) -> bytes:
        """Returns a token's bytes, or none for an id that the tokenizer lacks."""
        if token not in self._bytes:
            piece = self._tokenizer.id_to_token(token) if 0 <= token < 2**32 else None
            if piece is None:
                return b""
            self._bytes[token] = self._decode(token, piece)
        return self._bytes[token]

    def join(self, tokens: list[int]) -> bytes:
        """Returns the bytes of several tokens."""
        try:
            return b"".join(map(self._bytes.__getitem__, tokens))
        except KeyError:
            return b"".join(map(self.__getitem__, tokens))

    def begins_word(self, token: int) -> bool:
        """Returns whether a token's bytes start with a space."""
        if not self._byte_level:
            return self[token].startswith(b" ")
        piece = self._tokenizer.id_to_token(token) or ""
        return piece.startswith(" " if self._is_plain(token, piece) else "Ġ")

    def name(self, token: int) -> str:
        """Returns a token's text. Part of a character is spelt `bytes:\\xf0\\x9f`, to keep names distinct."""
        data = self[token]
        try:
            return data.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _is_plain(self, token: int, piece: str) -> bool:
        """Returns whether a byte-level vocabulary holds this piece as text, and not in its alphabet."""
        return token in self._added or not _LETTERS.issuperset(piece)

    def _decode(self, token: int, piece: str) -> bytes:
        if not self._byte_level:
            return _bytes_within_text(self._tokenizer, piece)
        return piece.encode() if self._is_plain(token, piece) else bytes(map(_ALPHABET.__getitem__, piece))


def _bytes_within_text(tokenizer: Tokenizer, piece: str) -> bytes:
    """Decodes a SentencePiece or WordPiece token after another: a text's first is treated apart."""
    if fallback := re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", piece):
        return bytes.fromhex(fallback[1])
    text: str = tokenizer.decoder.decode(["a", piece])
    return text.removeprefix("a").encode()
