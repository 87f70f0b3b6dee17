import functools

import pytest

from gpt2_serve.cli import client
from tests.cli.running import invoke
from tests.cli.stand_in import serving


@pytest.fixture
def server(monkeypatch):
    """Stands in for the real one, which tests/dialects uses. A completion is its prompt reversed."""
    monkeypatch.setattr(client, "FIRST_WAIT_S", 0.001)
    with serving() as server:
        yield server


@pytest.fixture
def cli(server):
    return functools.partial(invoke, server.url)


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture
def tiny(tiny_folder):
    """Runs a command with a real model, in this process."""
    flags = "--local", "--model", tiny_folder, "--precision", "float32", "--device", "cpu"
    return lambda command, *arguments: invoke("", command, *flags, *arguments)


@pytest.fixture(scope="session")
def tiny_score(tiny_folder):
    """Gives transformers' log-probability of a text after a context."""
    import torch
    from transformers import AutoTokenizer, GPT2LMHeadModel

    model, tokenizer = (
        GPT2LMHeadModel.from_pretrained(tiny_folder),
        AutoTokenizer.from_pretrained(tiny_folder),
    )

    def score(context, text):
        before, ids = [tokenizer.bos_token_id, *tokenizer.encode(context)], tokenizer.encode(text)
        with torch.no_grad():
            logprobs = model(torch.tensor([before + ids])).logits[0, len(before) - 1 :].log_softmax(-1)
        return logprobs[range(len(ids)), ids].sum().item()

    return score
