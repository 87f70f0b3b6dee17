"""Text to ids, a piece at a time. In one call a book would take a hundred times its size in memory."""

import asyncio
import os
import pickle
import re
import subprocess
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer, models, normalizers, pre_tokenizers, processors

from gpt2_serve.errors import InvalidRequest, Unavailable, quote
from gpt2_serve.messages import NO_SPANS, Tokens
from gpt2_serve.text.token_bytes import ByteRuns

# SentencePiece puts a space before a text. This private-use character takes that space, and is then removed.
STAND_IN = "\U000f0000"
QUOTED_CHARACTERS = 40
WINDOW = 8192  # characters, in which a place to cut is sought or tokens are counted
BYTES_WINDOW = 1 << 18  # for ByteRuns, which is far quicker
MOST_SAMPLED = 1 << 18  # characters that are encoded, to find a text's fewest tokens
MOST_BREAKS_TRIED = 64  # in a window
MOST_ENDS_A_CHANGE = 8
HALF_WIDTH_VOICING = "\uff9e\uff9f"  # marks in all but their category

_SPACES = re.compile(r"\s+")
_CHARACTER = re.compile(r"(?s).")
# GPT-2's pattern splits a text's halves as it does the whole, if they part away from spaces and contractions.
_WITHIN_A_RUN = re.compile(r"(?<=[^\s']{2})[^\s']")


class Piece(NamedTuple):
    text: str
    start: int  # in its whole text. It is -1 where the text begins with STAND_IN
    with_spans: bool


class TextEncoder:
    """Encodes texts in pieces. It never changes, so any number of threads can share it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        """Replaces the tokenizer's post-processor, which may trim offsets, with one that only opens a text.

        What closes a text, such as [SEP] or </s>, is in no prompt: a model would stop there, or start anew.
        """
        self._tokenizer = tokenizer
        self.opening, self.closing = _ids_round_a_text(tokenizer)
        opening = {"id": "opening", "ids": self.opening, "tokens": [""] * len(self.opening)}
        tokenizer.post_processor = (
            processors.TemplateProcessing("opening $A", special_tokens=[opening]) if self.opening else None
        )
        self._boundary = _boundary(tokenizer)
        added = tokenizer.get_added_tokens_decoder().values()
        self._swallows_spaces = any(token.lstrip or token.rstrip for token in added)
        self._is_byte_bpe = _is_byte_bpe(tokenizer)
        self._cuts_runs = (
            self._is_byte_bpe
            and not (
                tokenizer.normalizer
                or tokenizer.pre_tokenizer.add_prefix_space
                or tokenizer.model.ignore_merges
            )
            and not any(token.single_word for token in added)
        )
        self._has_words = isinstance(tokenizer.model, models.WordPiece | models.WordLevel)
        self._space_id = tokenizer.token_to_id("▁")
        self._moves_offsets = tokenizer.normalizer is not None or self._space_id is not None
        stand_in = self._try(STAND_IN) if self._space_id is not None else None
        self._adds_space = stand_in is not None and stand_in.ids[:1] == [self._space_id]

    def cut(self, text: str, size: int, with_spans: bool = False, continues: bool = False) -> Iterator[Piece]:
        """Splits a text into pieces of about `size` characters, only where that changes no token.

        A text that `continues` another does not get the space that SentencePiece puts before a text.
        """
        if continues and self._adds_space:
            yield Piece(STAND_IN + text, -1, with_spans)
            return
        start = 0
        while start + size < len(text) and (end := self._next_cut(text, start + size)) is not None:
            yield Piece(text[start:end], start, with_spans)
            start = end
        yield Piece(text[start:], start, with_spans)

    def fewest_tokens(self, text: str, limit: int) -> int:
        """Quickly finds no more than the count of any text that starts so. It stops once above the limit."""
        if self._boundary == _CHARACTER and not self._tokenizer.get_added_tokens_decoder():
            return len(text)
        if self._is_byte_bpe:
            size, length, fewest_in = BYTES_WINDOW, len(text), self._fewest_by_bytes
        else:
            size, length, fewest_in = WINDOW, min(len(text), MOST_SAMPLED), self._fewest_by_sample
        found = 0.0
        for start in range(0, length, size):
            found += max(fewest_in(text[start : start + size]), 0)
            if found >= limit + 1:
                break
        return int(found)

    def _fewest_by_bytes(self, part: str) -> float:
        changes = 0  # places at which the whole text may have other bytes
        if self._tokenizer.normalizer:
            part, changes = self._tokenizer.normalizer.normalize_str(part), 2
        if self._swallows_spaces:
            part, runs = _SPACES.subn(" ", part)
            changes += runs
        return self._runs.fewest_ends(part) - MOST_ENDS_A_CHANGE * changes

    def _fewest_by_sample(self, part: str) -> float:
        """A whole text has the same words as a part, but for those at its edges.

        Without words, its tokens may be others. But each of the part's has a character that they must cover.
        """
        if self._swallows_spaces and not self._has_words:
            part = _SPACES.sub(" ", part)
        count, model = len(self._try(part) or ()), self._tokenizer.model
        edges = 2 * max(self._longest, getattr(model, "max_input_chars_per_word", 0))
        return count - edges if self._has_words else (count - edges) / self._longest

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self._tokenizer.get_vocab()))

    @cached_property
    def _runs(self) -> ByteRuns:
        return ByteRuns(self._tokenizer)

    def _next_cut(self, text: str, earliest: int) -> int | None:
        for start in range(earliest, len(text), WINDOW) if self._boundary else ():
            if self._boundary and (found := self._boundary.search(text, start, start + WINDOW)):
                return found.start()
            if self._cuts_runs and len(text) - start > WINDOW:
                for index in self._runs.breaks(text[start : start + WINDOW])[:MOST_BREAKS_TRIED].tolist():
                    if _WITHIN_A_RUN.match(text, start + index):
                        return int(start + index)
        return None

    def encode(self, pieces: list[Piece]) -> list[Tokens]:
        """Encodes the pieces of any requests. It does not fail for one of them: `join` does."""
        spanned = any(piece.with_spans or piece.start < 0 for piece in pieces)
        encode = self._tokenizer.encode_batch if spanned else self._tokenizer.encode_batch_fast
        encodings: Sequence[Encoding | None]
        try:
            encodings = encode([piece.text for piece in pieces], add_special_tokens=False)
        except Exception:  # the library raises nothing more specific where it has no unknown token
            encodings = [self._try(piece.text) for piece in pieces]
        return [
            self._refusal(piece.text) if encoding is None else self._tokens(piece, encoding)
            for piece, encoding in zip(pieces, encodings, strict=True)
        ]

    def join(self, pieces: Iterable[Tokens], special: bool, with_spans: bool = False) -> Tokens:
        """Joins a text's pieces. `special` adds the tokens that open a prompt, with empty spans.

        Raises InvalidRequest if the vocabulary cannot spell the text.
        """
        parts = list(pieces)
        for part in parts:
            if len(part.ids) and part.ids[0] < 0:
                lacked = "".join(map(chr, ~part.ids))
                code = f" (U+{ord(lacked):04X})" if len(lacked) == 1 else ""
                raise InvalidRequest(
                    f"This model's vocabulary has no token for {quote(lacked)}{code}. Remove or replace it."
                )
        if special and self.opening:
            # The cards of models with BERT's tokenizer write [CLS] in their prompts.
            is_written = self._has_words and parts[0].ids[: len(self.opening)].tolist() == self.opening
            if not is_written:
                parts.insert(0, _added_tokens(self.opening, with_spans))
        return parts[0] if len(parts) == 1 else Tokens(*map(np.concatenate, zip(*parts, strict=True)))

    def enclose(self, tokens: Tokens, with_spans: bool) -> Tokens:
        """Adds all that the tokenizer puts round a text, with empty spans. That is not for a prompt."""
        before, after = _added_tokens(self.opening, with_spans), _added_tokens(self.closing, with_spans)
        return Tokens(*map(np.concatenate, zip(before, tokens, after, strict=True)))

    def _tokens(self, piece: Piece, encoding: Encoding) -> Tokens:
        ids = np.array(encoding.ids, np.int32)
        if not piece.with_spans and piece.start >= 0:
            return Tokens(ids, NO_SPANS)
        spans = np.array(encoding.offsets, np.int32).reshape(-1, 2)
        if self._moves_offsets:
            _correct_spans(piece.text, ids, spans, self._space_id)
        spans += piece.start
        if piece.start < 0:
            own = spans[:, 1] > 0
            ids, spans = ids[own], spans[own].clip(0)
        return Tokens(ids, spans if piece.with_spans else spans[:0])

    def _try(self, text: str) -> Encoding | None:
        try:
            return self._tokenizer.encode(text, add_special_tokens=False)
        except Exception:
            return None

    def _refusal(self, text: str) -> Tokens:
        """Returns the first part of a text that cannot be encoded, as the complements of its code points."""
        parts = dict.fromkeys(text.split() if self._has_words else text)
        lacked = next((part for part in parts if self._try(part) is None), text)[:QUOTED_CHARACTERS]
        return Tokens(~np.array(list(map(ord, lacked)), np.int32), NO_SPANS)


async def encode_in_subprocess(encoder: TextEncoder, pieces: list[Piece]) -> list[Tokens]:
    """As `encoder.encode`, for a long text that cannot be cut. Unlike a thread, it ends when cancelled."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    command = [sys.executable, "-P", "-c", f"from {__name__} import _encode_stdin; _encode_stdin()"]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)  # noqa: ASYNC220
    try:
        # Shielded, since it is this thread that waits for the process and closes its pipes.
        output, _ = await asyncio.shield(
            asyncio.to_thread(lambda: child.communicate(pickle.dumps((encoder, pieces))))
        )
    finally:
        child.kill()
    if child.returncode:
        raise Unavailable(
            "The tokenizer failed on a long text with no breaks. It may have run out of memory."
        )
    found: list[Tokens] = pickle.loads(output)
    return found


def _encode_stdin() -> None:
    encoder, pieces = pickle.load(sys.stdin.buffer)
    pickle.dump(encoder.encode(pieces), sys.stdout.buffer)


def _correct_spans(text: str, ids: NDArray[np.int32], spans: NDArray[np.int32], space_id: int | None) -> None:
    """Corrects, in place, the spans of tokens that a normalizer has changed. `space_id` is the lone ▁."""
    starts, ends = spans.T
    # A ▁ that stands for no space is given the next token's first character.
    for i in np.flatnonzero(ids[:-1] == space_id).tolist():
        if ends[i] > starts[i + 1]:
            ends[i] = max(starts[i], starts[i + 1])
    # A combining mark that was composed with its letter, or stripped, is given to no token.
    begun, extended = set(starts.tolist()), ends.tolist()
    for i, end in enumerate(extended):
        while end not in begun and end < len(text) and _is_mark(text[end]):
            extended[i] = end = end + 1
    ends[:] = extended


def _is_mark(character: str) -> bool:
    return unicodedata.category(character).startswith("M") or character in HALF_WIDTH_VOICING


def _added_tokens(ids: list[int], with_spans: bool) -> Tokens:
    """Returns tokens that stand for no part of the text, so their spans are empty."""
    return Tokens(np.array(ids, np.int32), np.zeros((len(ids) if with_spans else 0, 2), np.int32))


def _ids_round_a_text(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Returns the ids that the post-processor puts before a text, and those that it puts after."""
    text = tokenizer.encode("", add_special_tokens=False)
    text.pad(1, pad_id=(mark := 2**31 - 1))  # a token that needs no place in the vocabulary
    ids = tokenizer.post_process(text).ids
    return ids[: ids.index(mark)], ids[ids.index(mark) + 1 :]


def _is_byte_bpe(tokenizer: Tokenizer) -> bool:
    """Says whether a text's tokens are its bytes, merged, once it is in any normal form of Unicode."""
    model, normalizer = tokenizer.model, tokenizer.normalizer
    return (
        isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel)
        and (normalizer is None or isinstance(normalizer, normalizers.NFC))
        and isinstance(model, models.BPE)
        and not (model.continuing_subword_prefix or model.end_of_word_suffix or model.dropout)
    )


def _boundary(tokenizer: Tokenizer) -> re.Pattern[str] | None:
    """Returns a pattern for safe splits, if the tokenizer is of a kind whose splits are known."""
    splitter, normalizer = tokenizer.pre_tokenizer, tokenizer.normalizer
    added = tokenizer.get_added_tokens_decoder().values()
    for token in added:
        if token.rstrip or re.search(r"\s" if token.single_word else r"\S\s|。", token.content):
            return None
    if isinstance(splitter, pre_tokenizers.ByteLevel):  # it splits where whitespace follows the rest
        if not splitter.use_regex or (normalizer and not isinstance(normalizer, normalizers.NFC)):
            return None
        return re.compile(r"(?<=\S) " if splitter.add_prefix_space else r"(?<=\S)[ \r\n]")
    if isinstance(splitter, pre_tokenizers.BertPreTokenizer):
        # A token with a space could match across a split once the text is normalized.
        is_plain = not any(re.search(r"\s", token.content) or token.single_word for token in added)
        is_known = is_plain and isinstance(normalizer, normalizers.BertNormalizer)
        if not is_known:
            return None
        is_ascii = all(token.content.isascii() for token in added)
        ideographs = "\u4e00-\u9fa5" if normalizer.handle_chinese_chars and is_ascii else ""  # each is a word
        return re.compile(rf"(?<=\S)[ \r\n。{ideographs}]")
    if splitter is None and normalizer is None and isinstance(tokenizer.model, models.BPE):
        is_characters = not tokenizer.model.fuse_unk and all(len(each) == 1 for each in tokenizer.get_vocab())
        return _CHARACTER if is_characters else None
    return None
