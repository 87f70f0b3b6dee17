"""Tiny random encoders with BERT's own tokenizer, and a way to call one as a replica does."""

import asyncio
from functools import partial

import numpy as np
import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer

from gpt2_serve.flows.embed import EmbedBatch
from gpt2_serve.services.hosted.runner import ModelRunner
from gpt2_serve.settings import Settings

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BERT = "google-bert/bert-base-uncased"
TEXTS = [
    "A cat sat on the mat.",
    "",
    "  Héllo, WÖRLD 🙂 你好\n",
    "A dog lay on the rug.",
    "[PAD] and [SEP] are text too",
    "one",
    "The committee met on Tuesday, and agreed to nothing at all. " * 4,
]


def save_tiny_encoder(folder, model_type="bert", seed=0, tokenizer=None, **options):
    """Its sizes are no multiple of any vector's."""
    sizes = {"hidden_size": 39, "num_attention_heads": 3, "num_hidden_layers": 2, "intermediate_size": 75}
    torch.manual_seed(seed)
    config = AutoConfig.for_model(
        model_type, vocab_size=30522, max_position_embeddings=64, initializer_range=0.2, **sizes
    )
    AutoModel.from_config(config, **options).save_pretrained(folder)
    AutoTokenizer.from_pretrained(BERT, **tokenizer or {}).save_pretrained(folder)
    return str(folder)


def through_host(model, make_row, count):
    """The results of `count` inputs, and the number of passes that they took."""
    host = ModelRunner("The model", lambda: model, Settings())

    async def submit(turn):
        return (await host.run_batch([turn]))[0]

    async def answer():
        return await host.in_turns(await host.prepare(dict.fromkeys(range(count), 1), make_row, "x"), submit)

    return asyncio.run(answer()), host.num_passes


def embed(encoder, texts, recipe=None, truncate=False):
    order = EmbedBatch(dict(enumerate(texts)), "inputs", recipe or encoder.info.recipe, truncate)
    embeddings, _ = through_host(encoder, partial(encoder.row, order), len(texts))
    return np.stack([np.frombuffer(embedding.vector, "<f4") for embedding in embeddings])
