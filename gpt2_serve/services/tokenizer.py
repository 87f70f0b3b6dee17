"""The tokenizer service: text to ids, and back."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from more_itertools import constrained_batches

from gpt2_serve import heap
from gpt2_serve.flows.checks import check_ids
from gpt2_serve.messages import Encoded, Tokens
from gpt2_serve.text.encoding import Piece
from gpt2_serve.text.vocabulary import Vocabulary

CHUNK_CHARACTERS = 20_000  # of one request in a batch: some twenty milliseconds of work

Result = TypeVar("Result")


class Tokenizer:
    def __init__(
        self, vocabulary: Vocabulary, batcher: Callable[[list[Piece]], Awaitable[list[Tokens]]] | None = None
    ) -> None:
        self._vocabulary = vocabulary
        self._encoder = vocabulary.encoder
        self._batcher = batcher
        self._long_work = ThreadPoolExecutor(1, "long-texts")

    async def tokenize(self, texts: list[str], special: bool, with_spans: bool) -> list[Tokens]:
        pieces = [list(self._encoder.cut(text, CHUNK_CHARACTERS // 2, with_spans)) for text in texts]
        flat = (piece for parts in pieces for piece in parts)
        done: list[Tokens] = []
        for chunk in constrained_batches(flat, CHUNK_CHARACTERS, get_len=_characters, strict=False):
            if sum(map(_characters, chunk)) > CHUNK_CHARACTERS:
                done += await self._in_thread(partial(self._encoder.encode, list(chunk)))
            else:
                done += (
                    await self._batcher(list(chunk)) if self._batcher else self.run_batch([list(chunk)])[0]
                )
        ready = iter(done)
        return [self._encoder.join([next(ready) for _ in parts], special, with_spans) for parts in pieces]

    async def encode(self, texts: list[str], keep: int, special: bool = True) -> list[Encoded]:
        return [Encoded.end_of(tokens, keep) for tokens in await self.tokenize(texts, special, False)]

    async def ids_to_tokens(self, ids: list[int]) -> list[str]:
        return await self._by_size(
            ids, lambda: [self._vocabulary.tokenizer.id_to_token(i) or "" for i in ids]
        )

    async def decode(self, ids: list[int], skip_special: bool, param: str) -> str:
        check_ids(ids, self._vocabulary.size, param)
        tokenizer = self._vocabulary.tokenizer
        return await self._by_size(ids, lambda: tokenizer.decode_batch([ids], skip_special)[0])

    async def special_tokens(self) -> dict[str, str | None]:
        return self._vocabulary.named_tokens

    def run_batch(self, chunks: list[list[Piece]]) -> list[list[Tokens]]:
        """Encodes several requests' pieces in one call."""
        encoded = iter(self._encoder.encode([piece for chunk in chunks for piece in chunk]))
        return [[next(encoded) for _ in chunk] for chunk in chunks]

    def close(self) -> None:
        self._long_work.shutdown(cancel_futures=True)

    async def _by_size(self, ids: list[int], work: Callable[[], Result]) -> Result:
        return work() if len(ids) <= CHUNK_CHARACTERS else await self._in_thread(work)

    async def _in_thread(self, work: Callable[[], Result]) -> Result:
        """Runs work that cannot be cut up. It takes seconds and much memory, so it goes one at a time."""
        try:
            return await asyncio.wrap_future(self._long_work.submit(work))
        finally:
            self._long_work.submit(heap.trim)


def _characters(piece: Piece) -> int:
    return len(piece.text)
