"""Tiny random encoders with BERT's own tokenizer, and a way to call one as a replica does."""

import asyncio
from functools import partial

import numpy as np
import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer

from gpt2_serve.messages import EmbedBatch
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


def save_tiny_encoder(folder, model_type="bert", seed=0, tokenizer=None, width=39, **options):
    """Saves a random encoder. By default its sizes are no multiple of any SIMD vector's."""
    sizes = {"hidden_size": width, "num_attention_heads": 3, "num_hidden_layers": 2, "intermediate_size": 75}
    torch.manual_seed(seed)
    config = AutoConfig.for_model(
        model_type, vocab_size=30522, max_position_embeddings=64, initializer_range=0.2, **sizes
    )
    AutoModel.from_config(config, **options).save_pretrained(folder)
    AutoTokenizer.from_pretrained(BERT, **tokenizer or {}).save_pretrained(folder)
    return str(folder)


def through_host(model, tokenize_one, count):
    """Returns the results of `count` inputs, and the number of passes that they took."""
    runner = ModelRunner("The model", lambda: model, Settings())

    async def answer():
        return await runner.run_in_chunks(
            await runner.tokenize(dict.fromkeys(range(count), 1), tokenize_one, "x"), None
        )

    return asyncio.run(answer()), runner.num_passes


def embed(encoder, texts, pooling=None, truncate=False):
    batch = EmbedBatch(dict(enumerate(texts)), "inputs", pooling or encoder.info.pooling, truncate)
    embeddings, _ = through_host(encoder, partial(encoder.tokenize, batch), len(texts))
    return np.stack([np.frombuffer(embedding.vector, "<f4") for embedding in embeddings])
