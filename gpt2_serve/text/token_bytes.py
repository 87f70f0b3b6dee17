"""The bytes of a vocabulary's tokens: what each stands for, and which runs of bytes no token holds."""

import re

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

HASH_BITS = 21
Codes = NDArray[np.uint8]


def _byte_alphabet() -> dict[str, int]:
    """Maps GPT-2's letters to bytes: printable Latin-1 is itself, and the rest are U+0100 onward."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


ALPHABET = _byte_alphabet()
_LETTERS = frozenset(ALPHABET)
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def is_byte_level(tokenizer: Tokenizer) -> bool:
    """Says whether a tokenizer writes bytes in GPT-2's letters."""
    return tokenizer.decoder is None or tokenizer.decoder.decode(["a", "Ġ"]) == "a "


class TokenBytes:
    """Works out each token's bytes, and its name in log-probabilities, when they are first asked for."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._decoder = decoder = tokenizer.decoder
        self.is_byte_level = is_byte_level(tokenizer)
        # WordPiece's tokens hold no spaces, so its decoder puts one between words.
        self._joins_words = not self.is_byte_level and decoder.decode(["a", "a"]) == "a a"
        self._strips_first = not self.is_byte_level and (self._joins_words or decoder.decode(["▁a"]) == "a")
        self.opening: list[int] = tokenizer.encode("").ids  # what the tokenizer puts before every text
        self._added = {i: token.special for i, token in tokenizer.get_added_tokens_decoder().items()}
        self._bytes: dict[int, bytes] = {}
        self._word_starts: dict[int, bytes] = {}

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

    def is_special(self, token: int) -> bool:
        return self._added.get(token, False)

    def word_starts(self, count: int) -> bytes:
        """Returns `begins_word` of so many tokens."""
        if count not in self._word_starts:
            self._word_starts[count] = bytes(map(self.begins_word, range(count)))
        return self._word_starts[count]

    def begins_word(self, token: int) -> bool:
        """Returns whether a token's bytes start with a space, or in WordPiece, whether it has no ##."""
        if not self.is_byte_level and not self._joins_words:
            return self[token].startswith(b" ")
        piece = self._piece(token)
        if self._joins_words:
            return bool(piece) and self[token].endswith(piece.encode())
        return piece.startswith(" " if self._is_plain(token, piece) else "Ġ")

    def takes_no_space_after(self, token: int | None) -> bool:
        """Returns whether the next token loses its space: at a text's start (None), or after Chinese."""
        if token is None:
            return self._strips_first
        piece = self._tokenizer.id_to_token(token) if self._joins_words else None
        return bool(piece) and not self._decoder.decode([piece, "a"]).endswith(" a")

    def spellings(self, text: str) -> list[str]:
        """Returns a stop string, and what the tokenizer makes of it, such as the same in lower case.

        A space or a line break at its end may have no tokens, so then there is no other spelling.
        """
        if self.is_byte_level or text[-1].isspace():
            return [text]
        try:
            ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        except Exception:  # the vocabulary cannot spell it
            return [text]
        written = self._tokenizer.decode(ids, skip_special_tokens=False)
        if not written.strip() or any(self.is_special(i) and self._piece(i) not in text for i in ids):
            return [text]  # it has an unknown token
        if not text[0].isspace() or written[0].isspace():
            return [text, written]
        # A line break is written as a space, and in WordPiece after Chinese, as nothing.
        return [text, " " + written, *([written] if self._joins_words and text[0] == "\n" else [])]

    def name(self, token: int) -> str:
        """Returns a token's text. Part of a character is spelt `bytes:\\xf0\\x9f`, to keep names distinct."""
        data = self[token]
        if self.is_byte_level or not self._has_twin(token):
            try:
                return data.decode() or f"token_id:{token}"
            except UnicodeDecodeError:
                pass
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _piece(self, token: int) -> str:
        return self._tokenizer.id_to_token(token) or ""

    def _has_twin(self, token: int) -> bool:
        """Returns whether a plainer token has the same bytes, as A has for <0x41>, or 好 for ##好."""
        text = self[token].decode(errors="replace")
        plain = self._tokenizer.token_to_id(text if self._joins_words else text.replace(" ", "▁"))
        return plain not in (None, token) and self[plain] == self[token]

    def _is_plain(self, token: int, piece: str) -> bool:
        """Returns whether a byte-level vocabulary holds this piece as text, and not in its alphabet."""
        return token in self._added or not _LETTERS.issuperset(piece)

    def _decode(self, token: int, piece: str) -> bytes:
        if self.is_byte_level:
            is_plain = self._is_plain(token, piece)
            return piece.encode() if is_plain else bytes(map(ALPHABET.__getitem__, piece))
        if fallback := _BYTE_FALLBACK.fullmatch(piece):
            return bytes.fromhex(fallback[1])
        # A decoder treats a text's first and last tokens apart, so this one goes between two others.
        text: str = self._decoder.decode(["a", piece, "a"])[1:-1]
        return (text.removesuffix(" ") if self._joins_words else text).encode()


class ByteRuns:
    """Knows which runs of bytes lie within a token of a byte-level BPE. In any other run, a token must end.

    That gives places to cut a long text, and a lower bound on its tokens, without encoding it.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        letters = {ord(letter): byte for letter, byte in ALPHABET.items()}
        spelt = filter(frozenset(ALPHABET).issuperset, tokenizer.get_vocab(with_added_tokens=False))
        tokens = [token.translate(letters).encode("latin-1") for token in spelt if token]
        # The tokenizer drops a byte that it has no token for.
        self._lacked = bytes(set(range(256)) - {token[0] for token in tokens if len(token) == 1})
        for added in tokenizer.get_added_tokens_decoder().values():
            written = {
                added.content,
                tokenizer.normalizer.normalize_str(added.content) if tokenizer.normalizer else "",
            }
            tokens += {form for text in written for form in (text.encode(), self._kept(text)) if form}

        self._codes = np.frombuffer(b"".join(tokens), np.uint8)
        self._lengths = np.array(list(map(len, tokens)))
        self._starts = self._lengths.cumsum() - self._lengths
        following = (self._starts + self._lengths - 1).repeat(self._lengths) - np.arange(len(self._codes))
        self._pairs, self._are_last = _pairs(np.append(self._codes, np.uint8(0))), following == 0
        self._has_pair, self._has_four = np.zeros((256, 256), bool), np.zeros(1 << HASH_BITS, bool)
        self._has_pair.ravel()[self._pairs[~self._are_last]] = True
        self._has_pair[list(self._lacked)] = self._has_pair[:, list(self._lacked)] = True
        self._has_four[_fours(self._codes)[following[:-3] >= 3]] = True

    def breaks(self, text: str) -> NDArray[np.intp]:
        """Returns the indices of the characters that no token can share with the one before."""
        codes = np.frombuffer(text.encode(errors="surrogatepass"), np.uint8)
        starts = np.flatnonzero(codes & 0xC0 != 0x80)[1:]
        return np.flatnonzero(~self._has_pair[codes[starts - 1], codes[starts]]) + 1

    def fewest_ends(self, part: str) -> int:
        """Returns a number of tokens that must end within this part of a text."""
        codes = np.frombuffer(self._kept(part), np.uint8)
        pairs = np.bincount(_pairs(codes), minlength=1 << 16)
        by_pairs = pairs[~self._has_pair.ravel()].sum()
        by_fours = np.count_nonzero(~self._has_four.take(_fours(codes))) // 3  # an end lies in three of them
        # In a run such as aaaa, only the few tokens can occur whose every pair does.
        can_occur = np.logical_and.reduceat((pairs > 0).take(self._pairs) | self._are_last, self._starts)
        by_length = (len(codes) - 2 * self._lengths.max()) // self._lengths[can_occur].max(initial=1)
        return int(max(by_pairs, by_fours, by_length))

    def _kept(self, text: str) -> bytes:
        data = text.encode(errors="surrogatepass")
        return data.translate(None, self._lacked) if self._lacked else data


def _pairs(codes: Codes) -> NDArray[np.integer]:
    return codes[:-1].astype(np.uint16) << 8 | codes[1:]


def _fours(codes: Codes) -> NDArray[np.integer]:
    """Returns a hash of each run of four bytes."""
    pairs = _pairs(codes).astype(np.uint32)
    return (pairs[:-2] << 16 | pairs[2:]) * np.uint32(0x9E3779B1) >> (32 - HASH_BITS)
