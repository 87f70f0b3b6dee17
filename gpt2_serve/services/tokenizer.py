"""The tokenizer service: text to ids, and back."""

import asyncio
from collections.abc import Awaitable, Callable, Container, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import compress
from typing import NamedTuple, TypeVar

from cachetools import LRUCache
from more_itertools import constrained_batches, flatten

from gpt2_serve.errors import ModelChanged, ModelUnavailable, StartupError, Unavailable, check_ids
from gpt2_serve.machine import heap
from gpt2_serve.messages import Encoded, Tokens, Truncation
from gpt2_serve.models.bases import KnownBases
from gpt2_serve.models.spec import tokenizer_source
from gpt2_serve.services.hosted.task_names import pipeline_source
from gpt2_serve.services.interface import ChooseTokenizer, WhichTokenizer
from gpt2_serve.services.single_flight import SingleFlight
from gpt2_serve.services.token_counts import LONG_TEXT, AtLeast
from gpt2_serve.settings import MAX_MODELS, Settings, name_of
from gpt2_serve.text.encoding import Piece, TextEncoder, encode_in_subprocess
from gpt2_serve.text.token_bytes import TokenBytes
from gpt2_serve.text.vocabulary import SharedTokenizer, Vocabulary, built_tokenizer, load_vocabulary

CHUNK_CHARACTERS = 20_000  # of one request in a batch: some twenty milliseconds of work
BATCH_CHARACTERS, BATCH_CHUNKS = 2 * CHUNK_CHARACTERS, 64  # a batch runs on the event loop
SUBPROCESS_CHARACTERS = 250_000  # a longer piece takes seconds, which must end if its client leaves
LOADS_AT_ONCE = 4
KEPT_TOKENIZERS = 32  # distinct ones, beside the default model's
AMPLE_CHARACTERS_PER_TOKEN = 6  # more than most text has, so one piece usually holds the tokens that are kept

Result = TypeVar("Result")


class PiecesToEncode(NamedTuple):
    """Some pieces of one request's texts."""

    encoder: TextEncoder
    pieces: list[Piece]


Batcher = Callable[[PiecesToEncode], Awaitable[list[Tokens]]]


class Tokenizers:
    """Has the models' tokenizers, and the threads that they share.

    It keeps no list of models. A call names a tokenizer by its digest, and says where its files are.
    """

    def __init__(self, settings: Settings, default: Vocabulary, batcher: Batcher | None = None) -> None:
        self._settings = settings
        self.batcher = batcher
        self.long_work = ThreadPoolExecutor(1, "long-texts")
        self.one_subprocess = asyncio.Lock()
        self._loader = ThreadPoolExecutor(LOADS_AT_ONCE, "tokenizers")
        self._loads: SingleFlight[SharedTokenizer] = SingleFlight()
        self._default, self._bases = default.shared, KnownBases()
        self._kept: LRUCache[str, SharedTokenizer] = LRUCache(KEPT_TOKENIZERS)
        self._digests: LRUCache[WhichTokenizer, str] = LRUCache(MAX_MODELS)  # for calls that give none

    def of(self, which: ChooseTokenizer) -> "Tokenizer":
        """Returns the tokenizer of a GPT-2, or of the pipeline's model. It loads at its first call."""
        return Tokenizer(self, which)

    async def find(self, which: WhichTokenizer) -> SharedTokenizer:
        """Reads the files only for a tokenizer that this process lacks."""
        digest = which.digest or (self._digests.get(which, "") if which.model else self._default.digest)
        if digest == self._default.digest:
            return self._default
        found = self._kept.get(digest) or built_tokenizer(digest)
        found = found or await self._loads.run(which, lambda: self._in_thread(which))
        self._kept[found.digest] = found
        if not which.digest:
            self._digests[which] = found.digest
        return found

    def close(self) -> None:
        self.long_work.shutdown(cancel_futures=True)
        self._loader.shutdown(wait=False, cancel_futures=True)

    async def _in_thread(self, which: WhichTokenizer) -> SharedTokenizer:
        return await asyncio.wrap_future(self._loader.submit(self._load, which))

    def _load(self, which: WhichTokenizer) -> SharedTokenizer:
        name = which.model or self._settings.names[0]
        try:
            vocabulary = load_vocabulary(*self._source(which))
        except StartupError as error:
            raise ModelUnavailable(f"The model {name} could not be loaded: {error}", "model") from None
        if which.digest not in ("", vocabulary.digest):
            raise ModelChanged(
                f"The tokenizer's files are not those that the model {name} was loaded with. "
                "If this lasts, restart the server."
            )
        return vocabulary.shared

    def _source(self, which: WhichTokenizer) -> tuple[str, str | None]:
        if not which.model:
            return tokenizer_source(self._settings)
        if which.entry:
            return tokenizer_source(self._settings.for_entry(which.model, which.entry), self._bases)
        if (source := pipeline_source(self._settings)) and which.model == name_of(source[0]):
            return source
        # As while a new configuration rolls out.
        raise Unavailable(f"This tokenizer does not have the model {which.model}. Try again shortly.")


def batch_size(chunks: list[PiecesToEncode]) -> int:
    """Measures a batch against BATCH_CHARACTERS."""
    return sum(max(sum(map(_characters, chunk.pieces)), BATCH_CHARACTERS // BATCH_CHUNKS) for chunk in chunks)


def run_batch(chunks: list[PiecesToEncode]) -> list[list[Tokens]]:
    """Encodes several requests' pieces, in one call for each tokenizer."""
    pieces: dict[TextEncoder, list[Piece]] = {}
    for chunk in chunks:
        pieces.setdefault(chunk.encoder, []).extend(chunk.pieces)
    encoded = {encoder: iter(encoder.encode(its_pieces)) for encoder, its_pieces in pieces.items()}
    return [[next(encoded[chunk.encoder]) for _ in chunk.pieces] for chunk in chunks]


class Tokenizer:
    def __init__(self, tokenizers: Tokenizers, which: ChooseTokenizer) -> None:
        self._find, self._which = tokenizers.find, which
        self._batcher = tokenizers.batcher
        self._long_work = tokenizers.long_work
        self._one_subprocess = tokenizers.one_subprocess

    async def tokenize(
        self,
        texts: list[str],
        special: bool,
        with_spans: bool,
        continuing: Container[int] = (),
        truncation: Truncation | None = None,
    ) -> list[Tokens]:
        encoder = (await self._vocabulary()).encoder
        if truncation and not truncation.keep_end:
            pieces = await self._first_pieces(encoder, texts, with_spans, continuing, truncation.num_tokens)
        else:
            enough = truncation.num_tokens if truncation else None
            pieces, _ = await self._pieces(encoder, texts, with_spans, continuing, enough)
        found = [encoder.join(each, False) for each in pieces]
        if truncation:
            added = len(encoder.opening + encoder.closing) if special else 0
            room = max(truncation.num_tokens - added, 1)
            kept = slice(-room, None) if truncation.keep_end else slice(room)
            found = [Tokens(tokens.ids[kept], tokens.spans[kept]) for tokens in found]
        return [encoder.enclose(tokens, with_spans) for tokens in found] if special else found

    async def encode(self, texts: list[str], keep: int, special: bool = True) -> list[Encoded]:
        encoder = (await self._vocabulary()).encoder
        pieces, unfinished = await self._pieces(encoder, texts, enough=keep)
        found = [Encoded.end_of(encoder.join(each, special), keep) for each in pieces]
        return [
            Encoded(AtLeast(each.count), each.ids) if i in unfinished else each
            for i, each in enumerate(found)
        ]

    async def fewest_tokens(self, text: str, limit: int) -> int:
        return await asyncio.to_thread((await self._vocabulary()).encoder.fewest_tokens, text, limit)

    async def ids_to_tokens(self, ids: list[int]) -> list[str]:
        tokenizer = (await self._vocabulary()).tokenizer
        return await self._in_thread_if_many(ids, lambda: [tokenizer.id_to_token(i) or "" for i in ids])

    async def token_names(self, ids: list[int]) -> list[str]:
        tokens = TokenBytes((await self._vocabulary()).tokenizer)
        return await self._in_thread_if_many(ids, lambda: [tokens.name(i) for i in ids])

    async def decode(self, ids: list[int], skip_special: bool, param: str) -> str:
        vocabulary = await self._vocabulary()
        check_ids(ids, vocabulary.size, param)
        return await self._in_thread_if_many(
            ids, lambda: vocabulary.tokenizer.decode_batch([ids], skip_special)[0]
        )

    async def special_tokens(self) -> dict[str, str | None]:
        return dict((await self._vocabulary()).named_tokens)

    async def _vocabulary(self) -> SharedTokenizer:
        return await self._find(await self._which())

    async def _pieces(
        self,
        encoder: TextEncoder,
        texts: list[str],
        with_spans: bool = False,
        continuing: Container[int] = (),
        enough: int | None = None,
    ) -> tuple[list[list[Tokens]], set[int]]:
        """Returns the tokens of each piece of each text, and the indices of texts whose start is left out.

        A long text is read from its end, until it has more than `enough` tokens.
        """
        size = CHUNK_CHARACTERS // 2
        unread = await _cutting(
            texts,
            lambda: [
                list(encoder.cut(text, size, with_spans, i in continuing)) for i, text in enumerate(texts)
            ],
        )
        found: list[list[Tokens]] = []
        whole = [enough is None or len(text) <= LONG_TEXT for text in texts]
        ready = iter(await self._encode(encoder, flatten(compress(unread, whole))))
        unfinished = set()
        for i, parts in enumerate(unread):
            if enough is None or whole[i]:
                found.append([next(ready) for _ in parts])
                continue
            last, count = [], 0
            while parts and count <= enough:
                last += await self._encode(encoder, [parts.pop()])
                count += len(last[-1].ids)
                await asyncio.sleep(0)
            found.append(last[::-1])
            if parts:
                unfinished.add(i)
        return found, unfinished

    async def _first_pieces(
        self,
        encoder: TextEncoder,
        texts: list[str],
        with_spans: bool,
        continuing: Container[int],
        enough: int,
    ) -> list[list[Tokens]]:
        """As `_pieces`, but reads no further in a text once it has `enough` tokens."""
        size = min(AMPLE_CHARACTERS_PER_TOKEN * enough, CHUNK_CHARACTERS // 2)
        unread = {i: encoder.cut(text, size, with_spans, i in continuing) for i, text in enumerate(texts)}
        found: list[list[Tokens]] = [[] for _ in texts]
        counts = [0] * len(texts)

        def next_pieces() -> dict[int, Piece]:
            return {i: piece for i, rest in unread.items() if (piece := next(rest, None))}

        while pieces := await _cutting(texts, next_pieces):
            for i, tokens in zip(pieces, await self._encode(encoder, pieces.values()), strict=True):
                found[i].append(tokens)
                counts[i] += len(tokens.ids)
            unread = {i: unread[i] for i in pieces if counts[i] < enough}
        return found

    async def _encode(self, encoder: TextEncoder, pieces: Iterable[Piece]) -> list[Tokens]:
        done: list[Tokens] = []
        for some in constrained_batches(pieces, CHUNK_CHARACTERS, get_len=_characters, strict=False):
            chunk = PiecesToEncode(encoder, list(some))
            size = sum(map(_characters, some))
            if size > SUBPROCESS_CHARACTERS:
                async with self._one_subprocess:  # it takes a hundred times its size in memory
                    done += await encode_in_subprocess(encoder, chunk.pieces)
            elif size > CHUNK_CHARACTERS:
                done += await self._in_thread(partial(encoder.encode, chunk.pieces))
            elif self._batcher:
                done += await self._batcher(chunk)
            else:
                if done:
                    await asyncio.sleep(0)
                done += encoder.encode(chunk.pieces)
        return done

    async def _in_thread_if_many(self, ids: list[int], work: Callable[[], Result]) -> Result:
        return work() if len(ids) <= CHUNK_CHARACTERS else await self._in_thread(work)

    async def _in_thread(self, work: Callable[[], Result]) -> Result:
        """Runs work that cannot be cut up. It takes seconds and much memory, so it goes one at a time."""
        try:
            return await asyncio.wrap_future(self._long_work.submit(work))
        finally:
            self._long_work.submit(heap.trim)


async def _cutting(texts: list[str], cut: Callable[[], Result]) -> Result:
    """The search for a place to cut may go through all of a long text."""
    return await asyncio.to_thread(cut) if sum(map(len, texts)) > LONG_TEXT else cut()


def _characters(piece: Piece) -> int:
    return len(piece.text)
