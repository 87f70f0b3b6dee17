"""The Tokenizer deployment: the tokenizer service, with `@serve.batch` joining many requests' texts."""

from collections.abc import Container

from ray import serve

from gpt2_serve.cluster.calls import returning_errors
from gpt2_serve.machine import heap
from gpt2_serve.messages import Encoded, Tokens, Truncation, WhichTokenizer
from gpt2_serve.models.model_files import waiting_for_hub
from gpt2_serve.models.spec import tokenizer_source
from gpt2_serve.services import tokenizer
from gpt2_serve.settings import Settings
from gpt2_serve.text.vocabulary import load_vocabulary


class Tokenizer:
    def __init__(self, settings: Settings) -> None:
        default = waiting_for_hub(lambda: load_vocabulary(*tokenizer_source(settings)))
        self._of = tokenizer.Tokenizers(settings, default, self._run_batch).of
        heap.freeze()

    @serve.batch(
        max_batch_size=tokenizer.BATCH_CHARACTERS, batch_wait_timeout_s=0, batch_size_fn=tokenizer.batch_size
    )
    async def _run_batch(self, chunks: list[tokenizer.Chunk]) -> list[list[Tokens]]:
        return tokenizer.run_batch(chunks)

    @returning_errors
    async def tokenize(
        self,
        which: WhichTokenizer,
        texts: list[str],
        special: bool,
        with_spans: bool,
        continuing: Container[int],
        truncation: Truncation | None = None,
    ) -> list[Tokens]:
        return await self._of(lambda: which).tokenize(texts, special, with_spans, continuing, truncation)

    @returning_errors
    async def encode(
        self, which: WhichTokenizer, texts: list[str], keep: int, special: bool
    ) -> list[Encoded]:
        return await self._of(lambda: which).encode(texts, keep, special)

    @returning_errors
    async def fewest_tokens(self, which: WhichTokenizer, text: str, limit: int) -> int:
        return await self._of(lambda: which).fewest_tokens(text, limit)

    @returning_errors
    async def ids_to_tokens(self, which: WhichTokenizer, ids: list[int]) -> list[str]:
        return await self._of(lambda: which).ids_to_tokens(ids)

    @returning_errors
    async def token_names(self, which: WhichTokenizer, ids: list[int]) -> list[str]:
        return await self._of(lambda: which).token_names(ids)

    @returning_errors
    async def decode(self, which: WhichTokenizer, ids: list[int], skip_special: bool, param: str) -> str:
        return await self._of(lambda: which).decode(ids, skip_special, param)

    @returning_errors
    async def special_tokens(self, which: WhichTokenizer) -> dict[str, str | None]:
        return await self._of(lambda: which).special_tokens()
