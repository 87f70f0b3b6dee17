"""Tokens/s of POST /score against the bare engine and transformers, and how its time grows with the text."""

import statistics
import time
from typing import Any

import httpx
import torch
from transformers import AutoTokenizer

from benchmarks import machine, workloads
from benchmarks.contenders import on_cpu, timed
from gpt2_serve.engine.engine import Engine
from gpt2_serve.engine.sequence import Sequence
from tests.oracle import load_oracle
from tests.servers import running

BATCH = 16
AGREEMENT = 1e-3


@torch.inference_mode()
def padded_loop(oracle: Any, tokenizer: Any, texts: list[str]) -> list[float]:
    """Each text's log-probability, as people write it: batches in order, padded to their longest."""
    totals: list[float] = []
    for start in range(0, len(texts), BATCH):
        marked = [tokenizer.bos_token + text for text in texts[start : start + BATCH]]
        batch = tokenizer(marked, padding=True, return_tensors="pt")
        logits = oracle(**batch, use_cache=False).logits[:, :-1]
        chosen = logits.gather(2, batch.input_ids[:, 1:, None])[..., 0] - logits.logsumexp(dim=2)
        totals += (chosen * batch.attention_mask[:, 1:]).sum(dim=1).tolist()
    return totals


def score(url: str, texts: list[str]) -> tuple[float, list[dict[str, Any]]]:
    start = time.perf_counter()
    reply = httpx.post(
        f"{url}/score", json={"input": texts}, timeout=3600, trust_env=False
    ).raise_for_status()
    return time.perf_counter() - start, reply.json()["results"]


def bare_seconds(engine: Engine, texts: list[list[int]]) -> float:
    sequences = [Sequence(ids[:-1], 0, score_prompt=True, following=ids[-1:]) for ids in texts]
    return timed(lambda: engine.run(sequences))


def against_the_engine(
    model: str, precision: str, texts: list[str], ids: list[list[int]], rounds: int
) -> None:
    """The server starts anew in each round, so that the engine is timed with no Ray running."""
    engine, bare, served = on_cpu(model, precision), [], []
    bare_seconds(engine, ids[:2])
    for _ in range(rounds):
        bare.append(bare_seconds(engine, ids))
        with running(model, precision=precision) as (url, _):
            score(url, texts[:2])
            served += [score(url, texts)[0] for _ in range(2)]
        bare.append(bare_seconds(engine, ids))
    ours, alone = (sum(len(each) - 1 for each in ids) / statistics.median(times) for times in (served, bare))
    print(f"{precision}: /score {ours:.0f} tokens/s, the engine {alone:.0f}: {ours / alone:.0%}", flush=True)


def main() -> None:
    parser = workloads.parser(__doc__)
    parser.add_argument("--paragraphs", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3, help="against the bare engine; the median counts")
    parser.add_argument("--tokens", type=int, default=1536, help="of the shorter long text")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    lines = (line.strip() for line in args.text.read_text(encoding="utf-8-sig").splitlines())
    paragraphs = [line for line in lines if line and not line.startswith("=")][: args.paragraphs]
    ids = workloads.read_tokens(args.text, args.model, 10 * args.tokens)
    print(f"{args.model} on {machine.describe()}\n")

    marked = tokenizer([tokenizer.bos_token + text for text in paragraphs]).input_ids
    for precision in ("int16", "int8"):
        against_the_engine(args.model, precision, paragraphs, marked, args.rounds)
    with running(args.model) as (url, _):
        score(url, paragraphs[:2])
        seconds, results = score(url, paragraphs)
        growth = [score(url, [tokenizer.decode(ids[:count])]) for count in (args.tokens, len(ids))]
    oracle = load_oracle(args.model)
    padded_loop(oracle, tokenizer, paragraphs[:2])
    start = time.perf_counter()
    totals = padded_loop(oracle, tokenizer, paragraphs)
    peer_seconds = time.perf_counter() - start

    worst = max(abs(result["logprob"] / total - 1) for result, total in zip(results, totals, strict=True))
    if worst > AGREEMENT:
        raise SystemExit(f"a paragraph's log-probability is {worst:.2%} from transformers'")
    tokens = sum(result["num_tokens"] for result in results)
    print(f"{len(paragraphs)} paragraphs, {tokens} tokens; the worst is {worst:.4%} from transformers")
    print(f"POST /score: {tokens / seconds:.0f} tokens/s")
    print(f"transformers, padded, batch {BATCH}: {tokens / peer_seconds:.0f} tokens/s")
    print(f"ratio: {peer_seconds / seconds:.2f}x")
    for took, (result,) in growth:
        print(
            f"one text of {result['num_tokens']} tokens: {took:.1f} s, perplexity {result['perplexity']:.1f}"
        )
    print(f"ten times the text takes {growth[1][0] / growth[0][0]:.1f} times as long")


if __name__ == "__main__":
    main()
