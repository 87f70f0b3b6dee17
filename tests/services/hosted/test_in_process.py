"""The embedder in a user's process: it leaves the settings alone, and no thread behind."""

import asyncio
import gc
import logging
import re
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

from gpt2_serve.messages import EmbedBatch, PoolingConfig
from gpt2_serve.services.embedder import Embedder
from gpt2_serve.services.hosted.torch_state import one_thread
from gpt2_serve.settings import Settings
from tests.services.hosted.encoders import TEXTS, save_tiny_encoder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Saves models with layers that start at random: a missing pooler, and a dense layer."""
    root = tmp_path_factory.mktemp("models")
    bare = save_tiny_encoder(root / "bare", width=48, add_pooling_layer=False)
    modules = [Transformer(bare), Pooling(48), Dense(48, 20, bias=False)]
    SentenceTransformer(modules=modules, device="cpu").save(str(root / "dense"), create_model_card=False)
    return root


async def embed(embedder):
    info, pooling = await embedder.info(), PoolingConfig(("mean",), dense=True, normalize=False)
    batch = EmbedBatch(dict(enumerate(TEXTS)), "inputs", pooling, truncate=True)
    return await embedder.embed(batch, info.fingerprint)


def process_state():
    with ThreadPoolExecutor(1) as new_thread:
        return (
            torch.__config__.parallel_info(),
            new_thread.submit(torch.get_num_threads).result(),
            torch.get_default_dtype(),
            torch.is_grad_enabled(),
            torch.get_rng_state().tolist(),
            transformers.logging.get_verbosity(),
            transformers.logging.is_progress_bar_enabled(),
            logging.getLogger("sentence_transformers").level,
        )


@pytest.mark.parametrize("name", ["bare", "dense"])
def test_the_callers_settings_are_kept_and_change_no_bit(name, models, capfd):
    results, settings = [], Settings(embedding_model=str(models / name))
    with ExitStack() as restore:
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        restore.callback(torch.set_default_dtype, torch.get_default_dtype())
        for threads, dtype in ((1, torch.float32), (3, torch.float64), (2, torch.bfloat16)):
            torch.set_num_threads(threads)
            torch.set_default_dtype(dtype)
            before = process_state()
            with closing(Embedder(settings)) as embedder:
                results.append(asyncio.run(embed(embedder)))
                assert process_state() == before
    assert results[0] == results[1] == results[2]
    assert capfd.readouterr() == ("", "")


def test_one_thread_limits_every_library_until_it_ends():
    def limits():
        return set(re.findall(r"get_(?:num|max)_threads\(\) : (\d+)", torch.__config__.parallel_info()))

    with ExitStack() as restore:
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(2)
        with one_thread():
            assert limits() == {"1"}
        assert limits() == {"2"}


def test_closing_ends_the_threads_and_frees_the_model(models):
    before, embedder = set(threading.enumerate()), Embedder(Settings(embedding_model=str(models / "dense")))
    gc.disable()
    try:
        asyncio.run(embed(embedder))
        model = weakref.ref(asyncio.run(embedder.runner.model())._model)
        embedder.close()
        assert model() is None
        assert set(threading.enumerate()) <= before
    finally:
        gc.enable()
    embedder.close()
