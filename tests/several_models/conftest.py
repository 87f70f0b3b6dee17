"""Tiny models that differ in their weights, and some also in their context and tokenizer."""

import contextlib
import os
import uuid

import httpx
import pytest
import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GPT2LMHeadModel, PreTrainedTokenizerFast

from gpt2_serve.core.runtime import LocalServices
from gpt2_serve.engine.sizing import weight_bytes
from gpt2_serve.models.config import ModelConfig
from gpt2_serve.services.generator.model_pool import ModelPool
from gpt2_serve.settings import load_settings
from tests.models import TINY, oracle_greedy, tiny_model
from tests.rig import serving_models

NAMES = ("a", "b", "c", "d")
OPTIONS = {"device": "cpu", "precision": "float32", "threads": 2, "speculation": False}
ONE_MODEL = weight_bytes(ModelConfig(**TINY | {"vocab_size": 257}), "float32", "numba")


def save(folder, seed, reverse=False, **config):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>").save_pretrained(folder)
    tiny_model(seed, vocab_size=257, eos_token_id=256, bos_token_id=256, **config).save_pretrained(folder)
    return str(folder)


def save_adapter(base, folder, seed, **options):
    """Saves a LoRA adapter with random weights, and returns PEFT's model."""
    torch.manual_seed(seed)
    config = LoraConfig(r=2, lora_alpha=16, init_lora_weights=False, fan_in_fan_out=True, **options)
    model = get_peft_model(GPT2LMHeadModel.from_pretrained(base), config).eval()
    model.save_pretrained(folder)
    return model


def publish(link, target):
    """Points a link at another folder, in one step."""
    (new := link.with_name(f".{uuid.uuid4()}")).symlink_to(target)
    os.replace(new, link)


@pytest.fixture(scope="package")
def folders(tmp_path_factory):
    """The last has a shorter context, and numbers its tokens the other way round."""
    root = tmp_path_factory.mktemp("models")
    own = {"d": {"reverse": True, "n_positions": 100}}
    return {name: save(root / name, seed, **own.get(name, {})) for seed, name in enumerate(NAMES)}


@pytest.fixture(scope="package")
def expected(folders):
    """transformers' greedy continuation of "Hello", as ids and as text, for each model."""
    found = {}
    for name, folder in folders.items():
        tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        ids = oracle_greedy(GPT2LMHeadModel.from_pretrained(folder), tokenizer.encode("Hello"), 12)
        found[name] = ids, tokenizer.decode(ids)
    assert len({text for _, text in found.values()}) == len(NAMES)
    return found


def settings_of(folders, **args):
    first, *others = folders
    given = {"model": folders[first], "served_model_name": first}
    return load_settings(OPTIONS | given | {"models": {name: folders[name] for name in others}} | args)


@contextlib.contextmanager
def server(folders, database, **args):
    """Yields a client of a server with a queue, and its pool."""
    settings = settings_of(folders, database_url=f"sqlite:///{database}/queue.db", **args)
    pool = ModelPool(settings)
    try:
        with (
            contextlib.closing(LocalServices(settings)) as services,
            serving_models(services.registry(pool)) as url,
            httpx.Client(base_url=url, timeout=60, trust_env=False, verify=False) as http,
        ):
            yield http, pool
    finally:
        pool.stop()
