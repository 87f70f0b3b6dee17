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
)
from gpt2_serve.models.catalog import Catalog
from gpt2_serve.services.embedder import embedder_name
from gpt2_serve.services.interface import ChooseTokenizer, TokenizerService
from gpt2_serve.services.pipeline import pipeline_name
from gpt2_serve.settings import Settings
from gpt2_serve.text.vocabulary import Vocabulary

logger = logging.getLogger("ray.serve")

FEW_TEXTS, FEW_CHARACTERS = 16, 2000  # in one request: about a millisecond of encoding


def connect(
    catalog: Catalog,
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

    settings = catalog.settings
    replicas = GeneratorReplicas(generator, catalog, on_resume)
    clients: dict[str, GeneratorClient] = {}  # each keeps its model's description, until that changes

    def client_of(name: str) -> GeneratorClient:
        if name not in clients:
            listed = catalog.get(name)
            clients[name] = GeneratorClient(replicas, name if listed else None, listed)
        return clients[name]

    def forget(name: str, *_: object) -> None:
        clients.pop(name, None)

    @functools.cache
    def method(name: str) -> Method:
        return Method(tokenizer, name, settings.call_timeout_s, settings.max_retries)

    def tokenizer_of(which: ChooseTokenizer) -> TokenizerService:
        return cast(TokenizerService, TokenizerClient(method, which, vocabulary))

    catalog.follow(forget, forget)
    return Registry(catalog, tokenizer_of, client_of, CacheClient(cache), EmbedderClient(embedder, settings))


class TokenizerClient:
    """With the model's vocabulary, it encodes short prompts itself, which costs less than a call."""

    def __init__(
        self, method: Callable[[str], Method], which: ChooseTokenizer, vocabulary: Vocabulary | None
    ) -> None:
        self._method, self._which, self._vocabulary = method, which, vocabulary

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        return partial(self._call, name)

    async def encode(self, texts: list[str], keep: int, special: bool = True) -> list[Encoded]:
        if (own := self._vocabulary) and len(texts) <= FEW_TEXTS and sum(map(len, texts)) <= FEW_CHARACTERS:
            which = await self._which()
            if which.digest == own.digest or not (which.digest or which.model):
                return [own.encode(text, keep, special) for text in texts]
        return cast(list[Encoded], await self._call("encode", texts, keep, special))

    async def _call(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        return await self._method(name)(await self._which(), *arguments, **keywords)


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
