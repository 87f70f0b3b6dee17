"""Tokens/s of the engine and the server against the fastest peers, tuned, in one run. It draws the chart."""

import tempfile
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import engine, llama, machine, peers, serving, speculation
from benchmarks.text import parser_with_text, read_tokens
from tests.hardware import describe
from tests.oracle import load_oracle

PARTS = ("engine", "stream", "profile", "speculation", "http", "constraints", "prefix")


def draw(speeds: dict[str, dict[str, float]], title: str, path: Path) -> None:
    figure = Figure(
        figsize=(7, 0.8 + 0.26 * sum(len(row) + 2 for row in speeds.values())), layout="constrained"
    )
    figure.suptitle(f"Tokens/s: {title}", fontsize=9)
    panels = figure.subplots(len(speeds), squeeze=False, height_ratios=list(map(len, speeds.values())))
    for axes, (workload, row) in zip(panels.flat, speeds.items(), strict=True):
        names = sorted(row, key=row.__getitem__)
        colours = ["#2563eb" if name.startswith("gpt2-serve") else "#9ca3af" for name in names]
        axes.bar_label(axes.barh(names, [row[name] for name in names], color=colours), fmt="%.0f", padding=3)
        axes.set_title(workload, loc="left", fontsize=10, fontweight="bold")
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = parser_with_text(__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="the median counts")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 32], help="sizes, for the engine")
    parser.add_argument("--chart", type=Path, help="where to write it, as PNG or SVG")
    args = parser.parse_args()
    tokens, oracle = read_tokens(args.text, args.model, 20_000), load_oracle(args.model)
    title = f"{args.model} on {describe()}"
    print(f"{title}\n")
    speeds: dict[str, dict[str, float]] = {}
    with tempfile.TemporaryDirectory() as folder:
        weights = (
            llama.write_weights(oracle, args.model, Path(folder))
            if {"engine", "stream", "http"} & {*args.only}
            else {}
        )
        if {"engine", "stream"} & {*args.only}:
            with peers.running(oracle, args.model, weights, Path(folder)) as others:
                if "engine" in args.only:
                    speeds |= engine.compare(args.model, oracle, tokens, others, args.rounds, args.batches)
                if "stream" in args.only:
                    engine.compare_stream(args.model, oracle, tokens, others, args.rounds)
        if "profile" in args.only:
            machine.report(args.model, tokens)
        if "speculation" in args.only:
            speculation.compare(args.model, tokens, args.rounds)
        if "http" in args.only:
            speeds |= serving.compare(args.model, oracle, tokens, weights, args.rounds)
    if "constraints" in args.only:
        serving.constraints(args.model, read_tokens(args.text, args.model, 50_000), args.rounds)
    if "prefix" in args.only:
        serving.prefix(args.model, tokens)
    if args.chart:
        draw(speeds, title, args.chart)


if __name__ == "__main__":
    main()
