"""The Tokenizer deployment: the tokenizer service, with `@serve.batch` joining many requests' texts."""

from ray import serve

from gpt2_serve.cluster.calls import forwarding
from gpt2_serve.machine import heap
from gpt2_serve.messages import Tokens
from gpt2_serve.models.model_files import waiting_for_hub
from gpt2_serve.models.spec import tokenizer_source
from gpt2_serve.services import tokenizer
from gpt2_serve.services.interface import TokenizerService, WhichTokenizer, fixed
from gpt2_serve.settings import Settings
from gpt2_serve.text.vocabulary import load_vocabulary


@forwarding(TokenizerService)
class Tokenizer:
    def __init__(self, settings: Settings) -> None:
        default = waiting_for_hub(lambda: load_vocabulary(*tokenizer_source(settings)))
        self._tokenizers = tokenizer.Tokenizers(settings, default, self._run_batch)
        heap.freeze()

    @serve.batch(
        max_batch_size=tokenizer.BATCH_CHARACTERS, batch_wait_timeout_s=0, batch_size_fn=tokenizer.batch_size
    )
    async def _run_batch(self, chunks: list[tokenizer.PiecesToEncode]) -> list[list[Tokens]]:
        return tokenizer.run_batch(chunks)

    async def service(self, which: WhichTokenizer) -> TokenizerService:
        return self._tokenizers.of(fixed(which))
