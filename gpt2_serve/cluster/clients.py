"""Clients with the services' methods, which call their deployments over Ray handles."""

import functools
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, cast

from ray.serve.metrics import Counter

from gpt2_serve.cluster.cache_client import CacheClient
from gpt2_serve.cluster.calls import Handle, Method, RemoteService
from gpt2_serve.cluster.generator_client import GeneratorClient, GeneratorReplicas
from gpt2_serve.cluster.on_demand import OnDemandClient
from gpt2_serve.core.registry import Registry
from gpt2_serve.errors import ModelChanged
from gpt2_serve.messages import (
    EmbedBatch,
    EmbedderInfo,
    Embedding,
    Encoded,
    PipelineRequest,
    WhichTokenizer,
)
from gpt2_serve.services.embedder import embedder_name
from gpt2_serve.services.interface import TokenizerService
from gpt2_serve.services.pipeline import pipeline_name
from gpt2_serve.settings import Settings
from gpt2_serve.text.vocabulary import Vocabulary

logger = logging.getLogger("ray.serve")

FEW_TEXTS, FEW_CHARACTERS = 16, 2000  # in one request: about a millisecond of encoding


def connect(
    settings: Settings,
    tokenizer: Handle,
    generator: Handle,
    cache: Handle,
    embedder: Handle,
    *,
    vocabulary: Vocabulary | None,
) -> Registry:
    resumes = Counter("gpt2_serve_resumes", "Requests taken up again after their generator died.")

    def on_resume() -> None:
        logger.warning("A request is resumed, since its generator died")
        resumes.inc()

    replicas = GeneratorReplicas(generator, settings)
    client_of = functools.cache(
        lambda name: GeneratorClient(replicas, settings.name_unless_default(name), on_resume)
    )

    def tokenizer_of(name: str) -> TokenizerService:
        model, client = settings.name_unless_default(name), client_of(name)
        own = None if model else vocabulary
        remote = TokenizerClient(
            tokenizer, settings, lambda: WhichTokenizer(model, client.tokenizer_digest), own
        )
        return cast(TokenizerService, remote)

    return Registry(
        settings,
        tokenizer_of,
        client_of,
        CacheClient(cache),
        EmbedderClient(embedder, settings),
    )


class TokenizerClient(RemoteService):
    """With a vocabulary, it encodes short prompts itself, which costs less than calling the Tokenizer."""

    def __init__(
        self,
        handle: Handle,
        settings: Settings,
        which: Callable[[], WhichTokenizer],
        vocabulary: Vocabulary | None,
    ) -> None:
        def method(name: str) -> Callable[..., Awaitable[Any]]:
            call = Method(handle, name, settings.call_timeout_s, settings.max_retries)
            return lambda *arguments, **keywords: call(which(), *arguments, **keywords)

        super().__init__(method)
        self._which, self._vocabulary, self._encode = which, vocabulary, method("encode")

    async def encode(self, texts: list[str], keep: int, special: bool = True) -> list[Encoded]:
        is_short = len(texts) <= FEW_TEXTS and sum(map(len, texts)) <= FEW_CHARACTERS
        if is_short and self._vocabulary and self._which().digest in ("", self._vocabulary.digest):
            return [self._vocabulary.encode(text, keep, special) for text in texts]
        return cast(list[Encoded], await self._encode(texts, keep, special))


class EmbedderClient:
    def __init__(self, handle: Handle, settings: Settings) -> None:
        client = OnDemandClient(handle, settings, embedder_name(settings))
        self._describe, self._embed = client.method("info"), client.method("embed")
        self._info: EmbedderInfo | None = None

    async def load(self) -> EmbedderInfo:
        self._info = cast(EmbedderInfo, await self._describe())
        return self._info

    async def info(self) -> EmbedderInfo:
        """Describes the model. The answer is kept, so that a cache hit does not wake a stopped embedder."""
        return self._info or await self.load()

    async def embed(self, batch: EmbedBatch, fingerprint: str) -> list[Embedding]:
        try:
            return cast(list[Embedding], await self._embed(batch, fingerprint))
        except ModelChanged:
            self._info = None
            raise


class PipelineClient:
    def __init__(self, handle: Handle, settings: Settings) -> None:
        client = OnDemandClient(handle, settings, pipeline_name(settings))
        self._describe, self._run = client.method("config"), client.method("run")
        self._config: dict[str, Any] | None = None

    async def config(self) -> dict[str, Any]:
        if self._config is None:
            self._config = await self._describe()
        return self._config

    async def run(self, request: PipelineRequest) -> list[Any]:
        return cast(list[Any], await self._run(request))


class JobsClient(RemoteService):
    """Has Queue's methods. Each is safe to repeat, so a call outlives the replica that it reached."""

    def __init__(self, handle: Handle, settings: Settings) -> None:
        call = Method(handle, "call", settings.call_timeout_s + settings.max_wait_s, settings.max_retries)
        super().__init__(lambda operation: partial(call, operation))
