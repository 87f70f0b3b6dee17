"""How far each precision's next-token distributions are from transformers' in float32."""

import torch

from benchmarks.text import parser_with_text, read_tokens
from gpt2_serve.engine.load import load_engine
from gpt2_serve.engine.sizing import EngineOptions
from tests.accuracy import WINDOW, distance, odd_inputs, plant_outliers
from tests.oracle import checkpoint_of, load_oracle


def main() -> None:
    parser = parser_with_text(__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precisions", nargs="+", help="by default, all that the device has")
    args = parser.parse_args()
    prose, oracle = read_tokens(args.text, args.model, args.tokens), load_oracle(args.model)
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
