"""Tiny models on the Triton kernels, against transformers."""

import numpy as np
import pytest
import torch

from gpt2_serve.engine.batch import Batch
from gpt2_serve.engine.kernels import torch_sampling
from gpt2_serve.engine.kernels.reference import ReferenceKernels
from gpt2_serve.engine.model import Model
from gpt2_serve.engine.sampler import Sampler
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.models.config import ModelConfig
from gpt2_serve.sampling_params import SamplingParams
from tests.cuda import DEVICE
from tests.cuda.stand_ins import kernels_here
from tests.models import (
    all_logits,
    checkpoint_of,
    engine_of,
    oracle_greedy,
    oracle_logits,
    random_ids,
    tiny_model,
)

pytestmark = pytest.mark.triton


@pytest.mark.parametrize(
    ("capability", "options"),
    [
        ((8, 0), {"n_embd": 138, "n_head": 2, "n_inner": 70, "n_layer": 1}),
        (
            (8, 0),
            {
                "n_embd": 10,
                "n_head": 2,
                "activation_function": "relu",
                "scale_attn_by_inverse_layer_idx": True,
            },
        ),
        ((7, 5), {"n_layer": 1}),
    ],
    ids=["several K tiles", "other options", "T4"],
)
def test_logits_match_transformers_whole_and_in_chunks(capability, options):
    oracle, ids = tiny_model(**options), random_ids(75)
    found = all_logits(Model(checkpoint_of(oracle), kernels_here(capability)), ids, cuts=[67, 74])
    expected = oracle_logits(oracle, ids)
    assert found.dtype == torch.float32
    assert (found - expected).abs().max() < 0.02 * expected.std()


def test_a_batch_generates_through_the_engine_as_transformers_does(oracle):
    options = [{}, {"repetition_penalty": 1.5}, {}]
    sequences = [
        Sequence(
            random_ids(length, length, 61),
            4,
            SamplingParams(temperature=0, **option),
            logprobs=2,
            score_prompt=True,
        )
        for length, option in zip((1, 15, 30), options, strict=True)
    ]
    engine = engine_of(oracle, kernels_here(), max_step_tokens=24)
    for cache in engine.caches:  # whatever an earlier sequence left behind must not matter
        cache.fill_(torch.nan)
    engine.run(sequences)
    for sequence, option in zip(sequences, options, strict=True):
        assert sequence.generated == oracle_greedy(
            oracle, sequence.tokens[: sequence.num_prompt], 4, **option
        )
        expected = oracle_logits(oracle, sequence.tokens).log_softmax(dim=1)
        found = [sequence.scores[at].logprob for at in range(1, sequence.max_length)]
        assert found == pytest.approx(expected[range(len(found)), sequence.tokens[1:]].tolist(), abs=0.02)


def test_the_sampler_agrees_with_the_reference_on_every_option_and_many_edits():
    rows, size = (256, 50257) if DEVICE.type == "cuda" else (4, 700)
    logits = torch.randn(rows, -(-size // 16) * 16, generator=torch.Generator().manual_seed(0)) * 6 - 100
    options = [
        SamplingParams(temperature=0, repetition_penalty=1.3),
        SamplingParams(temperature=0.7, top_k=30, top_p=0.9, repetition_penalty=0.9),
        SamplingParams(min_p=0.02, logit_bias=tuple((token, token % 9 - 4.0) for token in range(600))),
        SamplingParams(temperature=1.2, top_p=0.5),
    ]
    sampling = Sampler(size).pack(
        [Sequence(random_ids(900, i, size), 1, options[i % 4], i) for i in range(rows)]
    )
    expected = torch_sampling.sample(logits[:, :size], sampling)
    assert kernels_here().sample(logits.to(DEVICE), sampling, size).tolist() == expected.tolist()


def test_results_on_cublas_are_declared_to_depend_on_the_batch():
    kernels = kernels_here((7, 5))
    assert (kernels.name, kernels.batch_invariant) == ("triton+cublas", False)


def test_the_reference_attends_without_cudnn_on_a_gpu_and_puts_the_flag_back(monkeypatch):
    attend, enabled, seen = (
        torch.nn.functional.scaled_dot_product_attention,
        torch.backends.cuda.cudnn_sdp_enabled,
        [],
    )
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda *arguments, scale: seen.append(enabled()) or attend(*arguments, scale=scale),
    )
    config, here = ModelConfig(n_embd=8, n_head=1), ReferenceKernels(DEVICE, "float32")
    zero = np.zeros(1, np.int32)
    step = here.prepare(Batch(zero, zero, np.arange(2, dtype=np.int32), zero[None]))
    qkv = torch.arange(24.0, device=DEVICE)[None]
    found = ReferenceKernels("cuda:0", "float32").attention(config, 1.0)(qkv, step, here.cache(config, 1))
    torch.testing.assert_close(found, qkv[:, 16:])  # one token attends to itself alone
    assert (seen, enabled()) == ([False], True)
