"""Each format scores a text through `LLM` as its own forward pass does."""

import pickle

import pytest
import torch

from gpt2_serve import LLM, StartupError
from gpt2_serve.models.spec import resolve
from gpt2_serve.services.generator.load import open_model
from gpt2_serve.settings import Settings
from tests.checkpoints import saved
from tests.checkpoints.test_lora import save_adapter
from tests.models import oracle_logits

TEXT = "a fed cab faced a bad"
OPTIONS = {"device": "cpu", "precision": "float32", "threads": 1, "speculation": False}


@pytest.fixture
def tokenizer(tmp_path):
    """A character-level vocabulary, where nanoGPT's checkout has it."""
    path = tmp_path / "data" / "plays" / "meta.pkl"
    path.parent.mkdir(parents=True)
    path.write_bytes(pickle.dumps({"vocab_size": 8, "stoi": {each: i for i, each in enumerate("\n abcdef")}}))
    return str(path)


def assert_scores(logits_of, text, source, **settings):
    with LLM(source, **OPTIONS, **settings) as llm:
        (score,) = llm.score(text, detail="tokens", bos=False, progress=False)
    ids = [token.id for token in score.tokens]
    expected = logits_of(ids).log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    assert len(ids) == len(text)
    assert [token.logprob for token in score.tokens[1:]] == pytest.approx(expected.tolist(), abs=1e-4)


def test_zero_transformer_past_its_own_context(tokenizer, tmp_path):
    state = saved.zero_state(vocab_size=8)
    torch.save(state, tmp_path / "model.pth")
    settings = {"tokenizer": tokenizer, "max_model_len": 32}
    assert_scores(lambda ids: saved.zero_logits(state, ids), TEXT, tmp_path / "model.pth", **settings)


def test_nanogpt_with_its_datasets_characters(tokenizer, tmp_path):
    state = saved.nanogpt_state(vocab_size=8)
    path = saved.save_nanogpt(state, tmp_path / "out")
    assert_scores(lambda ids: saved.nanogpt_logits(state, ids), TEXT[:15], path)
    saved.save_nanogpt(saved.nanogpt_state(vocab_size=7), path.parent)
    with pytest.raises(StartupError, match=r"has 8 characters, but .* has 7"):
        open_model(resolve(Settings(model=str(path))))
    saved.save_nanogpt(saved.nanogpt_state(vocab_size=9), path.parent)
    with pytest.raises(StartupError, match=r"has 8 characters, but .* has 9"):
        open_model(resolve(Settings(model=str(path))))
    assert open_model(resolve(Settings(model=str(path), tokenizer=tokenizer))).vocabulary.size == 8


@pytest.mark.filterwarnings("ignore::UserWarning:peft.*")
def test_an_adapter_with_its_base_given(base, tokenizer, tmp_path):
    model = save_adapter((base[0], ""), tmp_path)
    settings = {"tokenizer": tokenizer, "base_model": str(base[1])}
    assert_scores(lambda ids: oracle_logits(model, ids), TEXT[:15], tmp_path, **settings)
