"""How far each precision's next-token distributions are from transformers' in float32, on real text."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks import workloads
from benchmarks.oracle import load_oracle
from gpt2_serve.engine.checkpoint import open_checkpoint
from gpt2_serve.engine.load import load_engine
from gpt2_serve.engine.model import Model
from gpt2_serve.engine.probe import all_logits
from gpt2_serve.engine.sizing import EngineOptions

WINDOW = 512
ROWS = 8  # compared at a time: a whole window in float64 is 200 MB


@dataclass(frozen=True)
class Distance:
    text_error: float  # the largest, of the log-probabilities of the text's own tokens
    largest_error: float  # and over the whole vocabulary
    mean_kl: float
    same_top: float
    perplexity_change: float


@torch.inference_mode()
def distance(
    model: Model[Any, Any, Any], oracle: Callable[[list[int]], torch.Tensor], tokens: list[int]
) -> Distance:
    """Compares a model's logits with those that `oracle` gives for each window of the tokens."""
    text_error = error = kl = same = extra_nll = 0.0
    for start in range(0, len(tokens), WINDOW):
        window = tokens[start : start + WINDOW]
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


def main() -> None:
    parser = workloads.parser(__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    tokens = workloads.read_tokens(args.text, args.model, args.tokens)
    oracle = load_oracle(args.model)
    print(f"{args.model}: {len(tokens)} tokens, in windows of {WINDOW}\n")
    print("| Kernels | Precision | Error: text | Error: any token | Mean KL | Same top token | Perplexity |")
    print("|---" * 7 + "|")
    for precision in ("float32", "float16", "int8")[: 3 if args.device == "cpu" else 2]:
        model = load_engine(open_checkpoint(args.model), EngineOptions(args.device, precision)).model
        found = distance(model, lambda window: oracle(torch.tensor([window])).logits[0], tokens)
        print(
            f"| {model.kernels.name} | {precision} | {found.text_error:.1e} | {found.largest_error:.1e} "
            f"| {found.mean_kl:.1e} | {found.same_top:.2%} | {found.perplexity_change:+.3%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
