"""The model's logits against transformers' for every option of GPT2Config, and ALiBi's against PyTorch's."""

import numpy as np
import pytest
import torch
from transformers.activations import ACT2CLS

from gpt2_serve.engine.batch import blocks_for
from gpt2_serve.engine.kernels import reference
from gpt2_serve.engine.kernels.cpu.kernels import CpuKernels
from gpt2_serve.engine.kernels.reference import ReferenceKernels
from gpt2_serve.engine.model import Model
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.errors import StartupError
from tests.engine.alibi import alibi_checkpoint, batch_of, far_keys, plain_logits
from tests.models import (
    all_logits,
    checkpoint_of,
    engine_of,
    open_checkpoint,
    oracle_logits,
    random_ids,
    tiny_model,
)

OPTIONS = [
    {},
    {"n_inner": 71},
    {"n_embd": 128, "n_head": 2},
    {"n_embd": 5, "n_head": 5},
    {"n_embd": 70, "n_head": 1},
    {"scale_attn_weights": False},
    {"scale_attn_by_inverse_layer_idx": True},
    {"reorder_and_upcast_attn": True},
    {"tie_word_embeddings": False},
    {"layer_norm_epsilon": 0.1},
    *({"activation_function": name} for name in sorted(set(ACT2CLS) - {"prelu", "xielu"})),
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_logits_match_transformers(options, kernels, tmp_path):
    oracle = tiny_model(**options)
    oracle.save_pretrained(tmp_path)
    ids = random_ids(150)
    found = all_logits(Model(open_checkpoint(str(tmp_path)), kernels), ids)
    torch.testing.assert_close(found, oracle_logits(oracle, ids), atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: CpuKernels("float16"), id="numba"),
        pytest.param(lambda: ReferenceKernels(torch.device("cpu"), "float16"), id="reference"),
        pytest.param(
            lambda: ReferenceKernels(torch.device("cuda"), "float16"), id="gpu", marks=pytest.mark.gpu
        ),
    ],
)
def test_float16_keeps_the_logits_themselves_and_not_only_their_softmax(make):
    oracle = tiny_model()
    oracle.lm_head.weight.data -= 10  # a large common part, as in GPT-2's own head
    ids = random_ids(40)
    found = all_logits(Model(checkpoint_of(oracle), make()), ids)
    expected = oracle_logits(oracle, ids)
    assert found.dtype == torch.float32
    assert expected.mean(dim=1).abs().max() > 10
    torch.testing.assert_close(found, expected, atol=0.1, rtol=0)
    torch.testing.assert_close(found.log_softmax(1), expected.log_softmax(1), atol=0.02, rtol=0)


def test_weights_beyond_float16_are_refused_with_the_remedy():
    oracle = tiny_model()
    oracle.transformer.h[0].mlp.c_fc.weight.data[0, 0] = 1e6
    with pytest.raises(StartupError, match="set precision to float32"):
        Model(checkpoint_of(oracle), CpuKernels("float16"))


def test_reference_attention_makes_two_calls_a_layer_however_many_sequences(oracle, monkeypatch):
    calls = []
    attend = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda *a, **k: calls.append(1) or attend(*a, **k),
    )
    engine = engine_of(oracle, ReferenceKernels(torch.device("cpu"), "float32"))
    for length in range(1, 20):
        engine.add([Sequence(random_ids(length, seed=length), 2)])
    assert len(engine.step()) == 19
    assert len(calls) == 2 * oracle.config.n_layer


@pytest.mark.parametrize(("heads", "width"), [(1, 70), (3, 42), (4, 64), (12, 60)])
def test_alibi_logits_match_plain_pytorch(heads, width, kernels):
    checkpoint, ids = alibi_checkpoint(heads, width), random_ids(150)
    found = all_logits(Model(checkpoint, kernels), ids, cuts=[133, 149])
    torch.testing.assert_close(found, plain_logits(checkpoint, ids), atol=5e-5, rtol=0)


def on_cpu(kernels, values):
    buffer = kernels.commands.buffer(len(values), 64)
    buffer.view()[:] = np.pad(values, ((0, 0), (0, 64 - values.shape[1])))
    return buffer


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_alibi_keeps_its_precision_at_a_long_distance(precision):
    (config, qkv, expected), kernels = far_keys(length := 40_000), CpuKernels(precision)
    step, cache = kernels.prepare(batch_of(0, length)), kernels.cache(config, blocks_for(length))
    found = kernels.attention(config, 0.25)(on_cpu(kernels, qkv.numpy()), step, cache, np.array([length - 1]))
    np.testing.assert_allclose(kernels.read(found)[-1:, :16], expected, atol=2e-5, rtol=0)


def test_reference_attention_gathers_the_keys_of_long_sequences_a_few_tiles_at_a_time(monkeypatch):
    for name, value in {"QUERY_TILE": 8, "USUAL_CONTEXT": 16, "MAX_GROUP_KEYS": 100}.items():
        monkeypatch.setattr(reference, name, value)
    kernels, checkpoint, ids = ReferenceKernels("cpu", "float32"), alibi_checkpoint(), random_ids(121)
    shapes = [group.key_slots.shape for group in kernels.prepare(batch_of(0, 64)).groups]
    assert shapes == [(2, 16), (1, 64), (1, 56), (2, 48), (2, 32)]
    found = all_logits(Model(checkpoint, kernels), ids)
    torch.testing.assert_close(found, plain_logits(checkpoint, ids), atol=5e-5, rtol=0)


def test_exact_gelu_is_right_to_the_rounding_of_float32():
    kernels, small = CpuKernels("float32"), np.geomspace(1e-30, 1, 999)
    x = np.r_[np.linspace(-13, 13, 50_001), small, -small, -3e38, 3e38, np.nan].astype(np.float32)
    found = kernels.read(kernels.linear([[1]], [0], "gelu")(on_cpu(kernels, x[:, None])))[:, 0]
    exact = torch.from_numpy(x).double()
    expected = (exact / 2 * torch.erfc(-exact / 2**0.5)).numpy()
    np.testing.assert_allclose(found, expected, atol=2e-8, rtol=4e-7)
    np.testing.assert_allclose(found, expected, atol=1e-25, rtol=1e-5)  # far below zero too
