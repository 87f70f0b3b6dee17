"""Measures how far a model's next-token distributions are from the oracle's, on inputs that are hard."""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from gpt2_serve.engine.adapter import Adapter
from gpt2_serve.engine.model import Model
from gpt2_serve.engine.step import all_logits
from gpt2_serve.text.vocabulary import load_vocabulary

WINDOW = 512
ROWS = 8  # compared at a time: a whole window in float64 is 200 MB
OTHER_SCRIPTS = """\
Утром над рекой стоял туман, и рыбаки долго не решались отплыть от берега. К полудню ветер переменился.
今天早上下了一场大雨，街上的行人都躲进了路边的书店。雨停以后，孩子们跑到公园里去看彩虹。
駅の近くに小さなパン屋があります。毎朝七時になると、焼きたてのパンの香りが通りに広がります。
Το πλοίο έφτασε στο λιμάνι λίγο πριν από τη δύση, και οι επιβάτες κατέβηκαν κουρασμένοι.
في المساء اجتمعت العائلة حول المائدة، وحكى الجد قصة رحلته الأولى إلى البحر.
सुबह की ट्रेन देर से आई, इसलिए हम स्टेशन पर बैठकर चाय पीते रहे।
주말마다 우리는 산에 올라가서 도시를 내려다보며 점심을 먹습니다.
"""


@dataclass(frozen=True)
class Distance:
    text_error: float  # the largest, of the log-probabilities of the text's own tokens
    largest_error: float  # and over the whole vocabulary
    mean_kl: float
    same_top: float
    perplexity_change: float


@torch.inference_mode()
def distance(
    model: Model[Any, Any, Any],
    oracle: Callable[[list[int]], torch.Tensor],
    tokens: list[int],
    size: int = WINDOW,
    adapter: Adapter | None = None,
) -> Distance:
    """Compares a model's logits with those that `oracle` gives for each window of the tokens."""
    text_error = error = kl = same = extra_nll = 0.0
    for start in range(0, len(tokens), size):
        window = tokens[start : start + size]
        logits = oracle(window), torch.from_numpy(all_logits(model, window, adapter=adapter))
        for first in range(0, len(window), ROWS):
            expected, found = (each[first : first + ROWS].double().log_softmax(dim=1) for each in logits)
            difference, following = expected - found, window[first + 1 : first + 1 + ROWS]
            of_text = difference[range(len(following)), following].tolist()
            text_error = max([text_error, *map(abs, of_text)])
            extra_nll += sum(of_text)
            error = max(error, difference.abs().max().item())
            kl += (expected.exp() * difference).sum().item()
            same += (expected.argmax(dim=1) == found.argmax(dim=1)).sum().item()
    return Distance(
        text_error, error, kl / len(tokens), same / len(tokens), math.expm1(extra_nll / len(tokens))
    )


def odd_inputs(model: str) -> dict[str, list[int]]:
    """Returns tokens that are far from English prose. Each list fits one context."""
    encode = load_vocabulary(model).tokenizer.encode
    return {
        "code": encode(Path(argparse.__file__).read_text()[3000:9000]).ids[:1000],
        "other scripts": encode(OTHER_SCRIPTS).ids[:1000],
        "one token repeated": encode(" the").ids * 1000,
    }


@torch.no_grad()
def plant_outliers(oracle: Any) -> None:
    """Gives a model what defeats plain rounding: huge channels, huge single weights and a huge activation."""
    random, width = torch.Generator().manual_seed(0), oracle.config.n_embd
    for layer in oracle.transformer.h:
        channels, attention, mlp = torch.randperm(width, generator=random)[:4], layer.attn, layer.mlp
        for norm, following in ((layer.ln_1, attention.c_attn), (layer.ln_2, mlp.c_fc)):
            norm.weight[channels] *= 100
            norm.bias[channels] *= 100
            following.weight[channels] /= 100
        attention.c_attn.weight[:, 2 * width + channels] *= 100  # four of the values
        attention.c_attn.bias[2 * width + channels] *= 100
        attention.c_proj.weight[channels] /= 100
        for part in (attention.c_attn, attention.c_proj, mlp.c_fc, mlp.c_proj):
            weights = part.weight.view(-1)
            weights[torch.randint(len(weights), (8,), generator=random)] *= 30
        mlp.c_fc.bias[channels[0]] += 300
        mlp.c_proj.weight[channels[0]] /= 300
