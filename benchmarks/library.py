"""Tokens/s of `LLM` against the bare engine, generating and scoring the same inputs."""

import statistics
from collections.abc import Callable
from functools import partial

from benchmarks import machine, workloads
from benchmarks.contenders import on_cpu, timed
from benchmarks.scoring import bare_seconds
from gpt2_serve import LLM
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.sampling_params import SamplingParams
from gpt2_serve.text.vocabulary import load_vocabulary

NEW_TOKENS = 24  # short rounds, and many, since a shared machine changes its speed within a minute


def compare(
    name: str, tokens: int, library: Callable[[], object], bare: Callable[[], object], rounds: int
) -> None:
    """The two take turns, in alternating order. The ratio is the median of the rounds' own."""
    times = []
    for number in range(rounds):
        step = -1 if number % 2 else 1
        times.append([timed(work) for work in (library, bare)[::step]][::step])
    ours, alone = (tokens / statistics.median(own) for own in zip(*times, strict=True))
    ratios = sorted(engine / llm for llm, engine in times)
    print(
        f"{name}: LLM {ours:.0f} tokens/s, the engine {alone:.0f}: "
        f"{statistics.median(ratios):.1%} ({ratios[0]:.0%} to {ratios[-1]:.0%})",
        flush=True,
    )


def main() -> None:
    parser = workloads.parser(__doc__)
    parser.add_argument("--precision", default="int16")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--prompts", type=int, nargs="+", default=[1, 32, 160])
    parser.add_argument("--paragraphs", type=int, default=24)
    args = parser.parse_args()
    print(f"{args.model} in {args.precision} on {machine.describe()}\n")
    vocabulary, engine = load_vocabulary(args.model), on_cpu(args.model, args.precision)
    tokenizer, ids = vocabulary.tokenizer, workloads.read_tokens(args.text, args.model, 50_000)
    llm = LLM(args.model, device="cpu", precision=args.precision, prefix_cache_bytes=0, speculation=False)

    def compare_generation(count: int) -> None:
        texts = [tokenizer.decode(request.prompt) for request in workloads.batch(ids, count).requests]
        prompts, found = [tokenizer.encode(text).ids for text in texts], {}

        def library() -> None:
            choices = llm.generate(
                texts, max_tokens=NEW_TOKENS, temperature=0, ignore_eos=True, progress=False
            )
            found["LLM"] = [choice.text for choice in choices]

        def bare() -> None:
            sequences = [
                Sequence(list(prompt), NEW_TOKENS, SamplingParams(temperature=0)) for prompt in prompts
            ]
            engine.run(sequences)
            found["engine"] = tokenizer.decode_batch(
                [s.generated for s in sequences], skip_special_tokens=False
            )

        rounds = args.rounds * (4 if count == 1 else 1)  # which are short, and so uneven
        compare(f"generate, {count} at once", count * NEW_TOKENS, library, bare, rounds)
        if found["LLM"] != found["engine"]:
            raise SystemExit("LLM's texts are not the engine's")

    for count in args.prompts:
        compare_generation(count)

    lines = (line.strip() for line in args.text.read_text(encoding="utf-8-sig").splitlines())
    paragraphs = [line for line in lines if line and not line.startswith("=")][: args.paragraphs]
    sentences = [sentence + " ." for text in paragraphs for sentence in text.removesuffix(" .").split(" . ")]
    for name, texts in {"paragraphs": paragraphs, "sentences": sentences}.items():
        marked = [[vocabulary.bos_id or 0, *tokenizer.encode(text).ids] for text in texts]
        compare(
            f"score, {len(texts)} {name}",
            sum(len(each) - 1 for each in marked),
            partial(llm.score, texts, progress=False),
            partial(bare_seconds, engine, marked),
            args.rounds,
        )


if __name__ == "__main__":
    main()
