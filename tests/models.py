"""Tiny random GPT-2s, with sizes that are no multiple of any tile, and transformers' answers for them."""

import numpy as np
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from gpt2_serve.engine import step
from gpt2_serve.engine.model import Model
from gpt2_serve.engine.prompt_lookup import PromptLookup
from gpt2_serve.engine.sequence import HiddenStates, Priority, Sequence
from gpt2_serve.engine.sizing import EngineOptions, build_engine
from gpt2_serve.engine.speculation import Speculator
from gpt2_serve.models.checkpoint import Checkpoint, read_checkpoint
from gpt2_serve.models.saved_model import find_model
from tests.oracle import checkpoint_of

TINY = {"vocab_size": 203, "n_positions": 150, "n_embd": 57, "n_head": 3, "n_layer": 2}
FREE_ROWS = {1: 1.0, 16: 1.0}  # step times with which every likely draft is worth its row


def tiny_model(seed=0, **options):
    torch.manual_seed(seed)
    model = GPT2LMHeadModel(GPT2Config(**TINY | {"bos_token_id": 0, "eos_token_id": 0} | options)).eval()
    with torch.no_grad():  # transformers starts biases at 0 and gains at 1, which would hide mistakes
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "ln_" in name and name.endswith("weight") else 0.0, 0.2)
    return model


def engine_of(oracle, kernels, **options):
    return build_engine(Model(checkpoint_of(oracle), kernels), EngineOptions(**options))


def lookups(step_seconds=FREE_ROWS):
    return Speculator(step_seconds, [PromptLookup()])


def draft_itself(engine):
    """Makes an engine draft with its low-bit copy at every step, whatever that costs."""
    engine.speculator = lookups()
    if copy := engine.kernels.low_bit_copy():  # the oldest Arm cores have none
        engine.draft_with(copy)
        engine.self_draft.cost = lambda sequences: 0.0
        engine.make_draft()
    return engine


def all_logits(model, ids, cuts=()):
    return torch.from_numpy(step.all_logits(model, ids, cuts))


def random_ids(count, seed=0, vocab_size=TINY["vocab_size"]):
    return torch.randint(vocab_size, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


@torch.inference_mode()
def oracle_logits(oracle, ids):
    return oracle(torch.tensor([ids])).logits[0]


def oracle_greedy(oracle, ids, count, **options):
    prompt = torch.tensor([ids])
    options = {"eos_token_id": None, "pad_token_id": 0} | options
    output = oracle.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, do_sample=False, **options
    )
    return output[0, len(ids) :].tolist()


def oracle_generate(oracle, ids, **options):
    """Returns each sequence's new tokens from `generate`, without the padding after its end."""
    prompt = torch.tensor([ids])
    ends = options.get("eos_token_id", oracle.generation_config.eos_token_id)
    ends = set(ends) if isinstance(ends, list) else {ends}
    rows = oracle.generate(prompt, attention_mask=torch.ones_like(prompt), **options)[:, len(ids) :].tolist()
    return [row[: next((i + 1 for i, token in enumerate(row) if token in ends), None)] for row in rows]


@torch.inference_mode()
def oracle_states(oracle, ids):
    """Returns transformers' hidden states, as an array [T, D] for each layer."""
    return [
        layer[0].numpy()
        for layer in oracle.transformer(torch.tensor([ids]), output_hidden_states=True).hidden_states
    ]


def wanting_states(ids, layer, first=0):
    return Sequence(ids, 0, priority=Priority.SCORING, hidden_states=HiddenStates((layer,), first, len(ids)))


def relative_error(found, expected):
    """Returns the largest distance between two vectors, over the expected one's length."""
    assert np.shape(found) == expected.shape
    return (np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()


def open_checkpoint(
    source: str,
    revision: str | None = None,
    base_model: str | None = None,
    base_revision: str | None = None,
    max_model_len: int | None = None,
) -> Checkpoint:
    """Reads the config and the names of the weights, and downloads them first if need be."""
    return read_checkpoint(find_model(source, revision, base_model, base_revision), max_model_len)
