"""Makes a model and a tokenizer of GPT-2 small's sizes with no network, or tiny ones for a rehearsal."""

import itertools
import math
import string
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel

TINY = {"n_layer": 1, "n_embd": 32, "n_head": 2, "n_positions": 256, "vocab_size": 1000}
TINY |= {"bos_token_id": 999, "eos_token_id": 999}
LOGIT_SPREAD = 3  # so that a few hundred tokens hold most of the probability, as in a trained model
SPACE = "Ġ"  # in a byte-level vocabulary


def random_model(device: str) -> Any:
    """Returns the same weights each time, on the CPU. The head is untied, or it would repeat its input."""
    torch.manual_seed(0)
    config = GPT2Config(**TINY if device == "cpu" else {}, tie_word_embeddings=False)
    model = GPT2LMHeadModel(config).eval().requires_grad_(False)
    model.lm_head.weight.normal_(0, LOGIT_SPREAD / math.sqrt(config.n_embd))
    return model


def save_with_tokenizer(model: Any, folder: Path) -> None:
    """The tokens are the bytes, then made-up words, then the end of text."""
    words = (SPACE + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4))
    every = itertools.chain(sorted(pre_tokenizers.ByteLevel.alphabet()), words)
    tokenizer = Tokenizer(models.BPE(dict(zip(every, range(model.config.vocab_size - 1), strict=False)), []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
