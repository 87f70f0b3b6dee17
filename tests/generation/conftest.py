"""A tiny checkpoint with a token for each byte, so that any text can be written and stops are common."""

import contextlib
import json
import shutil

import pytest
from starlette.testclient import TestClient
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GPT2LMHeadModel, PreTrainedTokenizerFast

from gpt2_serve import LLM
from gpt2_serve.services.generator.model_pool import ModelPool
from gpt2_serve.settings import load_settings
from tests.models import tiny_model
from tests.rig import app_of

END, PAD, START, SIZE, CONTEXT = 256, 257, 258, 259, 400
TINY = {"device": "cpu", "precision": "float32", "threads": 1}


def retrained(seed=1):
    """Returns the model with other weights."""
    ids = {"eos_token_id": END, "pad_token_id": PAD, "bos_token_id": START}
    return tiny_model(seed, vocab_size=SIZE, n_positions=CONTEXT, **ids)


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "bytes"
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|pad|>", "<|start|>"])
    named = {"eos_token": "<|endoftext|>", "pad_token": "<|pad|>", "bos_token": "<|start|>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **named).save_pretrained(folder)
    retrained(seed=0).save_pretrained(folder)
    return folder


@pytest.fixture(scope="package")
def oracle(folder):
    return GPT2LMHeadModel.from_pretrained(folder).eval()


@pytest.fixture(scope="package")
def tokenizer(folder):
    return PreTrainedTokenizerFast.from_pretrained(folder)


@pytest.fixture(scope="package")
def llm(folder):
    with LLM(folder, **TINY) as llm:
        yield llm


@pytest.fixture
def variant(folder, tmp_path):
    """Copies the checkpoint, with files added. A dict is merged into a JSON file."""

    def make(files):
        copy = shutil.copytree(folder, tmp_path / "variant")
        for name, content in files.items():
            if isinstance(content, dict):
                content = json.dumps(json.loads((copy / name).read_text()) | content)
            (copy / name).write_text(content)
        return copy

    return make


@contextlib.contextmanager
def served(folder, **args):
    settings = load_settings({"model": str(folder)} | TINY | args)
    pool = ModelPool(settings)
    try:
        with TestClient(app_of(settings, pool)) as client:
            yield client
    finally:
        pool.stop()


@pytest.fixture(scope="package")
def http(folder):
    with served(folder) as client:
        yield client
