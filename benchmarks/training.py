"""What a training loop or an experiment asks of `LLM`, as a share of transformers' time in the same run.

The two take turns. Each round has new inputs, so no cache helps, and its results must agree.
"""

import random
import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from more_itertools import chunked
from transformers import AutoTokenizer, WatermarkLogitsProcessor

from benchmarks.text import parser_with_text, read_tokens
from gpt2_serve import LLM
from tests.hardware import describe
from tests.oracle import load_oracle

ROLLOUTS, PROMPT_TOKENS, NEW_TOKENS = 8, 32, 16
PARAGRAPH_TOKENS, CONTEXT_TOKENS, CANDIDATES = 128, 12, 2000
PEER_BATCH = 32  # prompts, sorted by length so that there is little padding
NATS = 0.05  # the largest error of a log-probability
RELATIVE = 0.06  # and of a hidden state, as docs/embeddings.md gives it for the last layer
SETTLE_S = 0.3  # the other side's threads spin for a while


class Round(NamedTuple):
    ours: Callable[[], Any]
    theirs: Callable[[], Any]
    error: Callable[[Any, Any], torch.Tensor]  # between their results
    tolerance: float = NATS


class Cases:
    """Each public method draws new inputs for one round."""

    def __init__(self, llm: LLM, model: str, tokens: list[int]) -> None:
        self._llm, self._module, self._tokens = llm, load_oracle(model), tokens
        self._tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
        self._tokenizer.pad_token = self._tokenizer.eos_token
        self._random, self._used = random.Random(0), 0

    def swap(self) -> Round:
        for weight in self._module.transformer.h.parameters():
            weight *= 1.01  # enough that the old weights would fail the check
        rollouts = self._rollouts([])

        def ours() -> Any:
            self._llm.load_weights(self._module)
            return rollouts.ours()

        return rollouts._replace(ours=ours)

    def watermark(self) -> Round:
        return self._rollouts([WatermarkLogitsProcessor(self._module.config.vocab_size, "cpu")])

    def logits(self, count: int) -> Round:
        prompts = [self._passage(self._random.randint(8, 24)) for _ in range(count)]

        def theirs() -> torch.Tensor:
            found = torch.empty(count, self._module.config.vocab_size)
            for rows in chunked(sorted(range(count), key=lambda row: len(prompts[row])), PEER_BATCH):
                batch = self._tokenizer.pad({"input_ids": [prompts[i] for i in rows]}, return_tensors="pt")
                positions = (batch.attention_mask.cumsum(1) - 1).clamp(min=0)
                output = self._module(**batch, position_ids=positions, logits_to_keep=1, use_cache=False)
                found[rows] = output.logits[:, -1]
            return found

        return Round(
            lambda: self._llm.logits(prompts, progress=False),
            theirs,
            lambda found, right: torch.from_numpy(found).log_softmax(1) - right.log_softmax(1),
        )

    def layers(self) -> Round:
        ids, body = self._passage(PARAGRAPH_TOKENS), self._module.transformer

        def error(found: Any, output: Any) -> Any:
            right = torch.cat(output.hidden_states)
            return (torch.from_numpy(found[0]) - right).norm(dim=2) / right.norm(dim=2)

        return Round(
            lambda: self._llm.embed(ids, layer="all", pooling="none", progress=False),
            lambda: body(torch.tensor([ids]), output_hidden_states=True, use_cache=False),
            error,
            RELATIVE,
        )

    def candidates(self) -> Round:
        context, vocabulary = self._tokenizer.decode(self._passage(CONTEXT_TOKENS)), self._tokenizer.vocab
        words = self._random.sample(sorted(filter(re.compile("Ġ[a-z]+").fullmatch, vocabulary)), CANDIDATES)
        ids, texts = [vocabulary[word] for word in words], [" " + word[1:] for word in words]

        def theirs() -> Any:
            batch = self._tokenizer(context, return_tensors="pt")
            return self._module(**batch, logits_to_keep=1, use_cache=False).logits[0, -1].log_softmax(0)

        return Round(
            lambda: self._llm.score(texts, context=context, bos=False, progress=False),
            theirs,
            lambda found, right: torch.tensor([each.logprob for each in found]) - right[ids],
        )

    def _rollouts(self, processors: list[Any]) -> Round:
        """The two draw different tokens, so transformers scores ours."""
        prompts = [self._passage(PROMPT_TOKENS) for _ in range(ROLLOUTS)]
        ids = torch.tensor(prompts)
        both: dict[str, Any] = {"max_new_tokens": NEW_TOKENS, "logits_processor": processors}
        options = both | {"logprobs": 0, "logprobs_mode": "processed_logprobs", "return_token_ids": True}
        peer = both | {"attention_mask": torch.ones_like(ids), "eos_token_id": None}

        def error(choices: list[Any], _: object) -> torch.Tensor:
            whole = torch.cat([ids, torch.tensor([each.token_ids for each in choices])], 1)
            logits, right = self._module(whole[:, :-1], logits_to_keep=NEW_TOKENS).logits, []
            for at, scores in enumerate(logits.unbind(1), PROMPT_TOKENS):
                for process in processors:
                    scores = process(whole[:, :at], scores)
                right.append(scores.log_softmax(1).gather(1, whole[:, at, None]))
            return torch.tensor([each.logprobs.token_logprobs for each in choices]) - torch.cat(right, 1)

        return Round(
            lambda: self._llm.generate(prompts, ignore_eos=True, progress=False, **options),
            lambda: self._module.generate(ids, do_sample=True, top_k=0, **peer),
            error,
        )

    def _passage(self, length: int) -> list[int]:
        self._used += length
        if self._used > len(self._tokens):
            raise SystemExit("The text is used up. Ask for fewer rounds.")
        return self._tokens[self._used - length : self._used]


CASES: dict[str, tuple[str, Callable[[Cases], Round]]] = {
    "logits-8": ("last logits of 8 prompts", partial(Cases.logits, count=8)),
    "logits-512": ("last logits of 512 prompts", partial(Cases.logits, count=512)),
    "layers": (f"every layer of {PARAGRAPH_TOKENS} tokens", Cases.layers),
    "candidates": (f"{CANDIDATES:,} one-token candidates", Cases.candidates),
    "watermark": (f"{ROLLOUTS} watermarked rollouts", Cases.watermark),
    "swap": (f"a swap and {ROLLOUTS} rollouts", Cases.swap),  # last, since it changes the weights
}


def seconds(name: str, one: Round) -> tuple[float, float]:
    """Returns our time and transformers'."""
    results, times = [], []
    for work in (one.ours, one.theirs):
        time.sleep(SETTLE_S)
        began = time.perf_counter()
        results.append(work())
        times.append(time.perf_counter() - began)
    if not (error := float(one.error(*results).abs().max())) <= one.tolerance:
        raise SystemExit(f"{name}: the results differ by {error:.3g}, and may by {one.tolerance}")
    return times[0], times[1]


@torch.no_grad()
def main() -> None:
    parser = parser_with_text(__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="after one to warm up. The median counts")
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    args = parser.parse_args()
    tokens = read_tokens(args.text, args.model, 10_000 * (args.rounds + 1))
    print(f"{args.model} on {describe()}\n")
    print(f"{'':28}{'LLM, ms':>10}{'transformers, ms':>18}  share (range)", flush=True)
    with LLM(args.model, device="cpu") as llm:
        cases = Cases(llm, args.model, tokens)
        for name, draw in (case for key, case in CASES.items() if key in args.only):
            _, *rounds = (seconds(name, draw(cases)) for _ in range(args.rounds + 1))
            ours, theirs = (1000 * statistics.median(side) for side in zip(*rounds, strict=True))
            shares = sorted(own / peer for own, peer in rounds)
            share = f"{statistics.median(shares):.2f} ({shares[0]:.2f} to {shares[-1]:.2f})"
            print(f"{name:28}{ours:10.0f}{theirs:18.0f}  {share}", flush=True)


if __name__ == "__main__":
    main()
