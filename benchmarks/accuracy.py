"""How far each precision's next-token distributions are from transformers' in float32."""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks import workloads
from gpt2_serve.engine.load import load_engine
from gpt2_serve.engine.model import Model
from gpt2_serve.engine.probe import all_logits
from gpt2_serve.engine.sizing import EngineOptions
from gpt2_serve.text.vocabulary import load_vocabulary
from tests.oracle import checkpoint_of, load_oracle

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
) -> Distance:
    """Compares a model's logits with those that `oracle` gives for each window of the tokens."""
    text_error = error = kl = same = extra_nll = 0.0
    for start in range(0, len(tokens), size):
        window = tokens[start : start + size]
        logits = oracle(window), torch.from_numpy(all_logits(model, window))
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


def main() -> None:
    parser = workloads.parser(__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precisions", nargs="+", help="by default, all that the device has")
    args = parser.parse_args()
    prose, oracle = workloads.read_tokens(args.text, args.model, args.tokens), load_oracle(args.model)
    precisions = args.precisions or [
        "float32",
        "float16",
        *(["int16", "int8"] if args.device == "cpu" else []),
    ]
    print(f"{args.model}: {len(prose)} tokens of prose, in windows of {WINDOW}\n")
    print("| Precision | Input | Error: text | Error: any token | Mean KL | Same top token | Perplexity |")
    print("|---" * 7 + "|")

    def report(inputs: dict[str, list[int]]) -> None:
        for precision in precisions:
            engine = load_engine(checkpoint_of(oracle), EngineOptions(args.device, precision))
            for name, tokens in inputs.items():
                size = WINDOW if "prose" in name else len(tokens)
                found = distance(
                    engine.model, lambda ids: oracle(torch.tensor([ids])).logits[0], tokens, size
                )
                print(
                    f"| {precision} | {name} | {found.text_error:.1e} | {found.largest_error:.1e} "
                    f"| {found.mean_kl:.1e} | {found.same_top:.2%} | {found.perplexity_change:+.3%} |",
                    flush=True,
                )
            engine.close()

    report({"prose": prose, **odd_inputs(args.model)})
    plant_outliers(oracle)
    report({"prose, with planted outliers": prose[: 4 * WINDOW]})


if __name__ == "__main__":
    main()
