"""transformers as the oracle: its models, its `generate`, and a check of generated tokens against it."""

import shutil
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel, logging

from gpt2_serve.models.checkpoint import Checkpoint
from gpt2_serve.models.config import ModelConfig
from gpt2_serve.text.vocabulary import load_vocabulary
from tests.workloads import Contender, Workload

NEAR_TIE = 0.05  # nats: rounding may swap two tokens this close
NEAR_TIE_IN_INT8 = 0.2
NEAR_TIE_OF_PEERS = 1.0  # with eight-bit weights or bfloat16 arithmetic, which are coarser than `int8`
LEAST_AGREEMENT = 0.97  # below 1, since text that is tokenized again may split differently


def load_oracle(model: str) -> Any:
    return GPT2LMHeadModel.from_pretrained(model, dtype=torch.float32).eval()


def save_random_model(folder: Path, model: str, **config: int) -> None:
    """Saves seeded random weights of the given shape, with the tokenizer of `model`."""
    torch.manual_seed(0)
    logging.disable_progress_bar()
    GPT2LMHeadModel(GPT2Config(**config)).save_pretrained(folder)
    for path in load_vocabulary(model).files:
        shutil.copyfile(path, folder / path.name)


def checkpoint_of(oracle: Any) -> Checkpoint:
    """The oracle's weights, with no trip through files."""
    given = {field.name for field in fields(ModelConfig)} - {"alibi_slopes"}
    config = ModelConfig(**{name: getattr(oracle.config, name) for name in given})
    weights = oracle.state_dict().items()
    return Checkpoint(
        "oracle", config, {name.removeprefix("transformer."): tensor.clone for name, tensor in weights}
    )


def greedy_contender(model: Any, **options: Any) -> Contender:
    """Returns transformers' `generate`, for one batch of requests that have equal lengths."""

    def generate(workload: Workload) -> list[list[int]]:
        ids = torch.tensor([request.prompt for request in workload.requests], device=model.device)
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=workload.requests[0].new_tokens,
            do_sample=False,
            eos_token_id=None,
            **options,
        )
        tokens: list[list[int]] = output[:, ids.shape[1] :].tolist()
        return tokens

    return generate


def near_tie_in(precision: str) -> float:
    return NEAR_TIE_IN_INT8 if precision == "int8" else NEAR_TIE


@torch.inference_mode()
def judge(
    oracle: Any, workload: Workload, outputs: list[list[int]], near_tie: float
) -> tuple[list[bool], list[bool]]:
    """Returns, for each token, whether it is the oracle's first choice, and whether it is in its nucleus."""
    first: list[bool] = []
    in_nucleus: list[bool] = []
    for request, output in zip(workload.requests, outputs, strict=True):
        logits = oracle(torch.tensor([request.prompt + output])).logits[0, len(request.prompt) - 1 : -1]
        chosen = logits.gather(1, torch.tensor(output)[:, None])
        first += (chosen[:, 0] >= logits.max(dim=1).values - near_tie).tolist()
        likelier = (logits / (workload.temperature or 1)).softmax(dim=1) * (logits > chosen + near_tie)
        in_nucleus += (likelier.sum(dim=1) <= workload.top_p).tolist()
    return first, in_nucleus


def check(
    oracle: Any, contender: str, workload: Workload, outputs: list[list[int]], near_tie: float = NEAR_TIE
) -> None:
    """Greedy tokens must be the oracle's first choice; sampled ones in its nucleus, and not all first."""
    first, in_nucleus = judge(oracle, workload, outputs, near_tie)
    share_first, share_in_nucleus = sum(first) / len(first), sum(in_nucleus) / len(first)
    if workload.temperature:
        right = share_in_nucleus >= LEAST_AGREEMENT and share_first < 0.9
    else:
        right = share_first >= LEAST_AGREEMENT
    if not right or abs(len(first) / workload.new_tokens - 1) > 1 - LEAST_AGREEMENT:
        raise SystemExit(
            f"{contender} is wrong on {workload.name}: {len(first)} tokens for {workload.new_tokens}, "
            f"{share_first:.1%} of them the oracle's first choice and {share_in_nucleus:.1%} in its nucleus"
        )
