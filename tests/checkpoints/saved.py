"""Tiny checkpoints in other projects' formats, each with a forward pass in plain PyTorch."""

import torch
import torch.nn.functional as F

from gpt2_serve.engine.kernels.reference import ReferenceKernels
from gpt2_serve.engine.model import Model
from tests.models import all_logits, open_checkpoint

WIDTH, HEADS, LAYERS, CONTEXT = 12, 3, 2, 16
IDS = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3]


def assert_computes(expected, source, ids=IDS, **options):
    model = Model(open_checkpoint(str(source), **options), ReferenceKernels("cpu", "float32"))
    torch.testing.assert_close(all_logits(model, ids), expected, atol=5e-5, rtol=0)


def _random(shapes, bias):
    generator, state = torch.Generator().manual_seed(0), {}
    for module, shape in shapes.items():
        state[f"{module}.weight"] = 0.3 * torch.randn(shape, generator=generator) + (len(shape) == 1)
        if bias and not module.endswith(("wte", "wpe")):
            state[f"{module}.bias"] = 0.3 * torch.randn(shape[0], generator=generator)
    return state


def _layers(state):
    def norm(name, x):
        return F.layer_norm(x, (WIDTH,), state[f"{name}.weight"], state.get(f"{name}.bias"))

    def linear(name, x):
        return F.linear(x, state[f"{name}.weight"], state.get(f"{name}.bias"))

    return norm, linear


def _attend(qkv, slopes):
    query, key, value = (each.unflatten(1, (HEADS, -1)).transpose(0, 1) for each in qkv)
    positions = torch.arange(query.shape[1])
    distance = positions[:, None] - positions
    scores = query @ key.mT / query.shape[2] ** 0.5 - slopes[:, None, None] * distance
    return (scores.masked_fill(distance < 0, -torch.inf).softmax(-1) @ value).transpose(0, 1).flatten(1)


def nanogpt_state(vocab_size=20, bias=False):
    shapes = {"wte": (vocab_size, WIDTH), "wpe": (CONTEXT, WIDTH), "ln_f": (WIDTH,)}
    block = {"ln_1": (WIDTH,), "attn.c_attn": (3 * WIDTH, WIDTH), "attn.c_proj": (WIDTH, WIDTH)}
    block |= {"ln_2": (WIDTH,), "mlp.c_fc": (4 * WIDTH, WIDTH), "mlp.c_proj": (WIDTH, 4 * WIDTH)}
    shapes |= {f"h.{i}.{name}": shape for i in range(LAYERS) for name, shape in block.items()}
    state = _random({f"transformer.{name}": shape for name, shape in shapes.items()}, bias)
    return state | {"lm_head.weight": state["transformer.wte.weight"]}


def nanogpt_args(state):
    sizes = {"n_layer": LAYERS, "n_head": HEADS, "n_embd": WIDTH, "block_size": CONTEXT}
    return sizes | {"bias": "transformer.ln_f.bias" in state, "vocab_size": len(state["lm_head.weight"])}


def save_nanogpt(state, folder, prefix="_orig_mod.", **save_options):
    folder.mkdir(parents=True, exist_ok=True)
    saved = {
        "model": {prefix + name: tensor for name, tensor in state.items()},
        "optimizer": {"state": {0: {"exp_avg": torch.ones(9)}}, "param_groups": [{"betas": (0.9, 0.95)}]},
        "model_args": nanogpt_args(state),
        "best_val_loss": torch.tensor(1.5),
        "config": {"dataset": "plays", "out_dir": "/home/someone/out"},
    }
    torch.save(saved, folder / "ckpt.pt", **save_options)
    return folder / "ckpt.pt"


def nanogpt_logits(state, ids=IDS):
    norm, linear = _layers(state)
    x = state["transformer.wte.weight"][ids] + state["transformer.wpe.weight"][: len(ids)]
    for block in (f"transformer.h.{i}" for i in range(LAYERS)):
        qkv = linear(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x)).chunk(3, 1)
        x = x + linear(f"{block}.attn.c_proj", _attend(qkv, torch.zeros(HEADS)))
        x = x + linear(f"{block}.mlp.c_proj", F.gelu(linear(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x))))
    return linear("lm_head", norm("transformer.ln_f", x))


def zero_state(vocab_size=20, bias=True):
    block = {f"attn.{name}": (WIDTH, WIDTH) for name in ("key", "query", "value", "fc_resid")}
    block |= {
        "ln1": (WIDTH,),
        "ln2": (WIDTH,),
        "mlp.fc1": (4 * WIDTH, WIDTH),
        "mlp.fc_resid": (WIDTH, 4 * WIDTH),
    }
    shapes = {f"blocks.{i}.{name}": shape for i in range(LAYERS) for name, shape in block.items()}
    state = _random(shapes | {"wte": (vocab_size, WIDTH), "norm": (WIDTH,)}, bias)
    for i in range(LAYERS):
        state[f"blocks.{i}.attn.slopes"] = torch.tensor([2**-4, 2**-8, 2**-2])
        state[f"blocks.{i}.attn.mask"] = torch.ones(1, 1, CONTEXT, CONTEXT, dtype=torch.uint8).tril()
    return state | {"lm_head.weight": state["wte.weight"]}


def zero_logits(state, ids=IDS):
    norm, linear = _layers(state)
    x = state["wte.weight"][ids]
    for block in (f"blocks.{i}" for i in range(LAYERS)):
        qkv = (linear(f"{block}.attn.{name}", norm(f"{block}.ln1", x)) for name in ("query", "key", "value"))
        x = x + linear(f"{block}.attn.fc_resid", _attend(qkv, state[f"{block}.attn.slopes"]))
        x = x + linear(f"{block}.mlp.fc_resid", F.gelu(linear(f"{block}.mlp.fc1", norm(f"{block}.ln2", x))))
    return linear("lm_head", norm("norm", x))
