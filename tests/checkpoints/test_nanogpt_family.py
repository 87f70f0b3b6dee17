"""nanoGPT's relatives share its weights' names, but not its GELU. transformers is the oracle for each."""

import dataclasses
import json

import pytest
import torch
from torch import nn
from transformers import GPT2Config

from gpt2_serve.models.spec import GPT2_TOKENIZER, resolve
from gpt2_serve.services.generator.load import open_model
from gpt2_serve.settings import Settings
from tests.checkpoints.saved import IDS, assert_computes
from tests.checkpoints.test_formats import refusal, tokenizer_of
from tests.models import open_checkpoint, oracle_logits, tiny_model

SIZES = {"block_size": 16, "vocab_size": 20, "n_layer": 2, "n_head": 3, "n_embd": 12}
ARGS = SIZES | {"bias": True, "dropout": 0.1}


@dataclasses.dataclass
class GPTConfig:
    block_size: int
    vocab_size: int
    n_layer: int
    n_head: int
    n_embd: int


def trained(activation, modules=None, vocab_size=20):
    """Returns a model's logits, and its weights as nn.Linear holds them.

    With `modules`, they are the state dict of a model whose MLP has those too.
    """
    model = tiny_model(vocab_size=vocab_size, n_embd=12, n_positions=16, activation_function=activation)
    with torch.no_grad():
        for block in model.transformer.h:  # so that the two forms of GELU are far apart
            block.mlp.c_fc.weight.mul_(3)
            block.mlp.c_proj.weight.mul_(5)
    logits = oracle_logits(model, IDS)
    for block in model.transformer.h:
        del block.mlp.act, block.mlp.dropout
        for name in modules or ():
            block.mlp.add_module(name, nn.Identity())
    state = model.state_dict()
    for name, tensor in state.items():
        state[name] = tensor.T.contiguous() if ".c_" in name and tensor.dim() == 2 else tensor
    return logits, dict(state) if modules is None else state


def test_the_two_forms_of_gelu_can_be_told_apart():
    assert (trained("gelu")[0] - trained("gelu_new")[0]).abs().max() > 2e-4


FILES = {
    "nanoGPT": ("gelu", ["gelu", "dropout"], {"model_args": ARGS}),
    "nanoGPT until June 2023": ("gelu_new", ["dropout"], {"model_args": ARGS}),
    "nanoGPT, renamed": ("gelu", None, {"model_args": ARGS}),
    "build-nanogpt": ("gelu_new", ["gelu"], {"config": GPTConfig(**SIZES), "step": 5000}),
    "build-nanogpt, renamed": ("gelu_new", None, {"config": GPTConfig(**SIZES)}),
    "build-nanogpt, with a plain config": ("gelu_new", ["gelu"], {"config": SIZES}),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_file_shows_which_gelu_it_was_trained_with(kind, tmp_path):
    activation, modules, described = FILES[kind]
    logits, state = trained(activation, modules)
    torch.save({"model": state, **described}, tmp_path / "model_05000.pt")
    assert_computes(logits, tmp_path)


@pytest.mark.parametrize(
    ("activation", "modules", "options"), [("relu", ["act", "dropout"], ARGS), ("gelu_new", None, SIZES)]
)
def test_an_activation_that_nothing_shows_must_be_given(activation, modules, options, tmp_path):
    logits, state = trained(activation, modules)
    torch.save(state, tmp_path / "model.pt")
    (tmp_path / "config.json").write_text(json.dumps(options))
    assert f"add activation_function to {tmp_path / 'config.json'}" in refusal(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(options | {"activation_function": activation}))
    assert_computes(logits, tmp_path)


UNCLEAR = {
    "the first nanoGPT, renamed": ("gelu_new", None, {"model_args": SIZES | {"dropout": 0.0}}),
    "nanoGPT without its dropout": ("gelu", ["gelu"], {"model_args": SIZES}),
    "build-nanogpt with a bias option": ("gelu_new", ["gelu"], {"config": SIZES | {"bias": True}}),
    "a fork's flag": ("relu", ["gelu", "dropout"], {"model_args": ARGS, "config": {"activation": "relu"}}),
}


@pytest.mark.parametrize("kind", UNCLEAR)
def test_mixed_signs_are_settled_by_a_config_beside_the_file(kind, tmp_path):
    activation, modules, described = UNCLEAR[kind]
    logits, state = trained(activation, modules)
    torch.save({"model": state, **described}, tmp_path / "ckpt.pt")
    assert f"add activation_function to {tmp_path / 'config.json'}" in refusal(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"activation_function": activation}))
    assert_computes(logits, tmp_path)


def test_a_config_beside_model_args_counts_only_if_someone_chose_its_activation(tmp_path):
    logits, state = trained("gelu", ["gelu", "dropout"])
    torch.save({"model": state, "model_args": ARGS}, tmp_path / "ckpt.pt")
    GPT2Config().save_pretrained(tmp_path)
    assert_computes(logits, tmp_path)
    GPT2Config(activation_function="relu").save_pretrained(tmp_path)
    assert_computes(trained("relu")[0], tmp_path)
    torch.save({"model": state, "model_args": ARGS | {"activation_function": "gelu"}}, tmp_path / "ckpt.pt")
    assert "remove the wrong one" in refusal(tmp_path)


@pytest.mark.parametrize("place", ["model_args", "config", "config.json"])
def test_a_forks_options_are_refused_by_name_unless_they_are_harmless(place, tmp_path):
    logits, state = trained("gelu", ["gelu", "dropout"])

    def save(options):
        config = GPTConfig(**SIZES)
        vars(config).update(options)
        described = {"model_args": {"model_args": options}, "config": {"config": config}}
        torch.save({"model": state, **described.get(place, {})}, tmp_path / "ckpt.pt")
        (tmp_path / "config.json").write_text(json.dumps(options if place == "config.json" else ARGS))

    harmless = ARGS | {"attn_dropout": 0.2, "flash": True, "model_type": "gpt2", "learning_rate": 1e-3}
    save(harmless | {"activation": "relu", "norm": "rms", "use_rope": False})
    assert "'activation', 'norm', 'use_rope'" in refusal(tmp_path)
    save(harmless)
    assert_computes(logits, tmp_path)


def save_llm_c(state, path, version=3):
    """Writes the weights by kind, each for all layers, after an embedding that is padded."""
    vocab_size = len(state["lm_head.weight"])
    header = torch.zeros(256, dtype=torch.int32)
    header[:8] = torch.tensor([20240326, version, 16, vocab_size, 2, 3, 12, vocab_size + 12])
    modules = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
    layers = [f"h.{i}.{module}.{part}" for module in modules for part in ("weight", "bias") for i in (0, 1)]
    tensors = [state[f"transformer.{name}"] for name in ("wpe.weight", *layers, "ln_f.weight", "ln_f.bias")]
    weights = torch.cat([each.flatten() for each in (state["lm_head.weight"], torch.ones(12, 12), *tensors)])
    weights = weights.bfloat16() if version == 5 else weights
    path.write_bytes(header.numpy().tobytes() + weights.view(torch.uint8).numpy().tobytes())
    return path


def test_llm_c_loads_in_float32_and_bfloat16(tmp_path):
    logits, state = trained("gelu_new")
    path = save_llm_c(state, tmp_path / "model_00001000.bin")
    (tmp_path / "state_00001000_00000.bin").write_bytes((20240527).to_bytes(1024, "little"))
    assert_computes(logits, tmp_path)
    found = open_checkpoint(str(save_llm_c(state, path, 5))).tensor("ln_f.bias", 12)
    assert found.tolist() == state["transformer.ln_f.bias"].bfloat16().tolist()
    path.write_bytes(path.read_bytes()[:-2])
    assert "is damaged" in refusal(path)
    assert "llm.c file of version 2" in refusal(save_llm_c(state, path, 2))


def test_build_nanogpt_and_llm_c_take_gpt2s_tokenizer(tmp_path):
    state = trained("gelu_new", ["gelu"], 50304)[1]
    torch.save({"model": state, "config": GPTConfig(**SIZES)}, path := tmp_path / "model_05000.pt")
    assert tokenizer_of(path) == tokenizer_of(save_llm_c(state, tmp_path / "gpt2.bin")) == GPT2_TOKENIZER
    open_model(resolve(Settings(model=str(path))))
