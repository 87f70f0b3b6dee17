"""The embedding and /forward flows, over services that record what they are asked."""

import asyncio
from types import SimpleNamespace

import pytest

from gpt2_serve.cluster.clients import EmbedderClient
from gpt2_serve.core.embed import EmbedFlow, EmbedRequest
from gpt2_serve.core.forward import continue_texts
from gpt2_serve.errors import LimitExceeded, ModelChanged, Unavailable
from gpt2_serve.messages import Caller, Chunk, EmbedderInfo, Embedding, Encoded, PoolingConfig, Update
from gpt2_serve.sampling_params import SamplingParams
from gpt2_serve.services.cache import ENTRY_OVERHEAD, Cache
from gpt2_serve.settings import Settings


class EmbedderHandle:
    """Stands in for Ray's handle. A vector is its text, and the model's fingerprint."""

    deployment_name = "Embedder"

    def __init__(self):
        self.fingerprint, self.computed = "old", []

    def options(self, method_name, _by_reference):
        return SimpleNamespace(deployment_name=self.deployment_name, remote=getattr(self, method_name))

    async def ping(self):
        pass

    async def info(self):
        return EmbedderInfo(self.fingerprint, PoolingConfig(("mean",), False, True), 1, 10, True)

    async def embed(self, batch, fingerprint):
        if fingerprint != self.fingerprint:
            return ModelChanged("The model has changed.")
        self.computed += batch.texts.values()
        vectors = [f"{self.fingerprint} {text}".encode() for text in batch.texts.values()]
        return [Embedding(vector, 1, 1) for vector in vectors]


def embedding(handle, **settings):
    settings = Settings(**settings)
    flow = EmbedFlow(settings, EmbedderClient(handle, settings), Cache(settings))

    def embed(*texts):
        return [e.vector for e in asyncio.run(flow.run(EmbedRequest(texts, "inputs"), Caller()))[1]]

    return embed


def test_a_hit_refreshes_its_entry():
    handle = EmbedderHandle()
    embed = embedding(handle, cache_bytes=2 * (ENTRY_OVERHEAD + 150))  # room for two
    for text in "abacab":
        embed(text)
    assert handle.computed == ["a", "b", "c", "b"]


def test_vectors_of_a_changed_model_are_never_mixed_with_the_old_ones():
    handle = EmbedderHandle()
    embed = embedding(handle)
    assert embed("a") == [b"old a"]
    handle.fingerprint = "new"
    with pytest.raises(Unavailable, match="has changed"):
        embed("a", "b")
    assert embed("a", "b") == [b"new a", b"new b"]


def test_a_load_finds_that_the_model_has_changed():
    handle = EmbedderHandle()
    client = EmbedderClient(handle, Settings())
    assert asyncio.run(client.info()).fingerprint == "old"
    handle.fingerprint = "new"
    assert [asyncio.run(call()).fingerprint for call in (client.load, client.info)] == ["new", "new"]


def forward(texts, **settings):
    """A character is a token, the context is 10, and a continuation says what was asked for."""

    async def info():
        return SimpleNamespace(context=10)

    async def encode(texts, keep, special):
        return [Encoded(len(text), tuple(text.encode())) for text in texts]

    async def start(request, caller):
        async def updates():
            texts = [f"{bytes(ids).decode()}+{request.params.max_tokens}" for ids in request.prompts]
            yield Update("", tuple(Chunk(i, text) for i, text in enumerate(texts)))

        assert len(request.prompts) <= flows.settings.max_choices
        return SimpleNamespace(updates=updates())

    flows = SimpleNamespace(
        settings=Settings(**settings),
        generator=SimpleNamespace(info=info),
        tokenizer=SimpleNamespace(encode=encode),
        complete=SimpleNamespace(start=start),
    )
    return asyncio.run(continue_texts(texts, SamplingParams(max_tokens=4), flows, Caller()))


def test_forward_takes_more_texts_than_one_completion_and_gives_each_its_own_room():
    texts = ["a", "12345678", "b", "", "c", "d"]
    assert forward(texts, max_choices=2) == ["a+4", "12345678+2", "b+4", "+4", "c+4", "d+4"]
    with pytest.raises(LimitExceeded, match="is 34, and the limit is 33"):
        forward(texts, max_computed_tokens=33)
