"""Adapters with random factors: PEFT's own, and some that need no library."""

import copy

import numpy as np
import torch

from gpt2_serve.models.config import shapes
from gpt2_serve.models.formats import lora
from gpt2_serve.models.state_dict import LazyTensor


def random_adapter(config, seed, rank=3, targets=None, size=0.2):
    """Changes the given targets, or all."""
    random, known, factors = np.random.default_rng(seed), dict(shapes(config)), {}
    for target in range(4 * config.n_layer) if targets is None else targets:
        widths = known[f"h.{target // 4}.{lora.MATRICES[target % 4]}.weight"]
        down, up = (size * random.standard_normal((rank, width), np.float32) for width in widths)
        factors[target] = lora.Factors(down, up, (1 + seed % 3) / rank**0.5)
    return lora.AdapterWeights(f"random {seed}", lora.Sizes.of(config), factors)


def with_peft(oracle, config, size=0.1, **options):
    """Returns PEFT's model of a random adapter on a copy of the oracle, and that adapter's weights."""
    from peft import LoraConfig, get_peft_model, get_peft_model_state_dict  # scripts/check-arm has no PEFT

    torch.manual_seed(0)
    own = LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True, **options)
    model = get_peft_model(copy.deepcopy(oracle), own).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(size * torch.randn_like(parameter))
    state = get_peft_model_state_dict(model, save_embedding_layers=False)
    saved = {name: LazyTensor(tuple(tensor.shape), tensor.numpy) for name, tensor in state.items()}
    return model, lora.low_rank("peft", lora.LoraConfig("peft", own.to_dict()), saved).read(config)
