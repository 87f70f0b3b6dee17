"""A completion whose model is replaced after the request has been settled."""

import asyncio

import pytest

from gpt2_serve.core.requests import CompletionBody
from gpt2_serve.core.runtime import LocalServices
from gpt2_serve.errors import ModelChanged
from gpt2_serve.messages import Caller
from gpt2_serve.services.generator.generator import Generator
from gpt2_serve.services.generator.model_pool import ModelPool
from gpt2_serve.settings import load_settings


@pytest.mark.parametrize(
    ("change", "prompts", "mixed"),
    [({}, ["new"], False), ({}, ["cached", "new"], True), ({"generation_config": "model"}, ["new"], True)],
)
def test_a_reply_is_never_partly_the_old_models(tiny_pool, tiny_folder, request, change, prompts, mixed):
    replacement = ModelPool(load_settings({"model": str(tiny_folder), "device": "cpu"} | change))
    request.addfinalizer(replacement.stop)
    services, generator = LocalServices(tiny_pool.settings), Generator(tiny_pool)
    request.addfinalizer(services.close)
    models = services.registry(tiny_pool, lambda _: generator)

    async def answer(prompts, pool):
        generator.pool = tiny_pool
        completion = await models.resolve(None).complete.start(
            CompletionBody(prompt=prompts, temperature=0).decode(), Caller()
        )
        generator.pool = pool
        return [update.fingerprint async for update in completion.updates]

    asyncio.run(answer(["cached"], tiny_pool))
    if mixed:
        with pytest.raises(ModelChanged):
            asyncio.run(answer(prompts, replacement))
    else:
        assert asyncio.run(answer(prompts, replacement)) == [replacement.default_info.fingerprint]
