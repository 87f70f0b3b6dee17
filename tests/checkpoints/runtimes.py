"""Tiny models over a few letters, and what a runtime answers with them."""

import copy

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from gpt2_serve.core.requests import CompletionBody, ScoreBody
from gpt2_serve.core.runtime import Runtime
from gpt2_serve.library.changes import staged_weights
from tests.models import oracle_logits, tiny_model

OPTIONS = {"device": "cpu", "precision": "float32", "threads": 1, "speculation": False}
LETTERS, TEXT = "\n abcdefghijklmnopqr", "a fed cab"
IDS = [LETTERS.index(letter) for letter in TEXT]


def letters():
    ids = {letter: i for i, letter in enumerate(LETTERS)}
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE(ids, [])))


def small(seed=0, **options):
    return tiny_model(seed, **{"vocab_size": 20, "n_embd": 12, "n_positions": 16} | options)


def save(model, folder):
    model.save_pretrained(folder)
    letters().save_pretrained(folder)
    return str(folder)


def adapted(model, name="default", **options):
    config = LoraConfig(**{"task_type": "CAUSAL_LM", "r": 3, "lora_alpha": 5} | options)
    return train(get_peft_model(copy.deepcopy(model), config, name)).eval()


@torch.no_grad()
def train(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def start(model, **settings):
    runtime = Runtime({"model": model, **OPTIONS, **settings})
    runtime.flows()
    return runtime


def swap(runtime, weights, model=None, config=None):
    with staged_weights(runtime, weights, model, config) as commit:
        commit()


def scores(runtime, model=None):
    body = ScoreBody.of(input=TEXT, detail="tokens", bos=False, model=model)
    return [token.logprob for token in runtime.score(body).result().results[0].tokens[1:]]


def complete(runtime, **options):
    body = CompletionBody.of(**{"prompt": "a", "max_tokens": 8, "temperature": 0} | options)
    return runtime.complete(body).result()


def oracle_scores(model):
    return oracle_logits(model, IDS).log_softmax(-1)[range(len(IDS) - 1), IDS[1:]].tolist()
