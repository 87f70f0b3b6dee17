"""Many LoRA adapters of one base: their speed in one batch, their cost, and their replacement.

Contenders take turns, and each round has new prompts, so no cache helps. peft checks the adapters' tokens.
"""

import argparse
import gc
import json
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import numpy as np
import psutil
from more_itertools import chunked
from safetensors.numpy import save_file

from benchmarks.text import parser_with_text, read_tokens
from gpt2_serve import LLM
from gpt2_serve.machine import heap
from gpt2_serve.models.checkpoint import read_checkpoint
from gpt2_serve.models.config import shapes
from gpt2_serve.models.formats.lora import MATRICES
from gpt2_serve.models.saved_model import find_model
from tests.hardware import describe
from tests.servers import running
from tests.workloads import timed

RANK, REQUESTS, PROMPT_TOKENS, NEW_TOKENS = 8, 32, 32, 32
FIRST_REQUESTS = 200
CHURN_TOKENS, CHURN_CLIENTS = 4, 16
CHURN_PROMPT_TOKENS = 17  # which fill a block, so a prefix that passed between versions would show
TAKES_EFFECT_S = 2
SETTLE_S = 0.3  # the other side's threads spin for a while
MB = 1e6
GREEDY: dict[str, Any] = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, "progress": False}


class Bench:
    """Holds the arguments, new prompts, and a folder of adapters with random weights."""

    def __init__(self, args: argparse.Namespace, root: Path) -> None:
        self.args, self.root = args, root
        self._config = read_checkpoint(find_model(args.model)).config
        self._tokens = chunked(read_tokens(args.text, args.model, 50_000), PROMPT_TOKENS)

    def llm(self, **settings: Any) -> LLM:
        return LLM(self.args.model, device=self.args.device, **settings)

    def prompts(self, count: int) -> list[list[int]]:
        return [next(self._tokens) for _ in range(count)]

    def adapter(self, seed: int, folder: Path | None = None) -> Path:
        """Saves an adapter as PEFT does, over any that is in the folder."""
        folder, draw = folder or self.root / "adapters" / str(seed), np.random.default_rng(seed)
        known, targets = dict(shapes(self._config)), self.args.targets
        sizes = {target: known[f"h.0.{target}.weight"] for target in targets}
        tensors = {
            f"base_model.model.transformer.h.{layer}.{target}.lora_{part}.weight": 0.02
            * draw.standard_normal(shape, np.float32)
            for layer in range(self._config.n_layer)
            for target in targets
            for part, shape in (("A", (RANK, sizes[target][0])), ("B", (sizes[target][1], RANK)))
        }
        config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": self.args.model}
        config |= {"r": RANK, "lora_alpha": 2 * RANK, "target_modules": targets, "fan_in_fan_out": True}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "adapter_config.json").write_text(json.dumps(config))
        save_file({name: each.astype(self.args.dtype) for name, each in tensors.items()}, weights_in(folder))
        return folder


def weights_in(folder: Path) -> Path:
    return folder / "adapter_model.safetensors"


def memory() -> int:
    """Returns the bytes that this process holds, less the files that it maps."""
    gc.collect()
    heap.trim()
    found = psutil.Process().memory_info()
    return int(found.rss - found.shared)


def spread(values: list[float], unit: str = ".2f") -> str:
    return f"{statistics.median(values):{unit}} ({min(values):{unit}} to {max(values):{unit}})"


def in_turns(bench: Bench, contenders: dict[str, Callable[[Any], Any]]) -> dict[str, list[float]]:
    """Returns each contender's seconds, in the rounds after the first."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(bench.args.rounds + 1):
        for name, run in contenders.items():
            time.sleep(SETTLE_S)
            seconds[name].append(timed(partial(run, bench.prompts(REQUESTS))))
    return {name: each[1:] for name, each in seconds.items()}


def compared(seconds: dict[str, list[float]], ours: str, other: str) -> str:
    ratios = [theirs / own for own, theirs in zip(seconds[ours], seconds[other], strict=True)]
    speeds = (REQUESTS * NEW_TOKENS / statistics.median(seconds[name]) for name in (ours, other))
    return "{}x: {:.0f} against {:.0f} tokens/s".format(spread(ratios), *speeds)


def generate(llm: LLM, model: list[str] | None, prompts: list[list[int]]) -> list[Any]:
    return [each.token_ids for each in llm.generate(prompts, model=model, max_tokens=NEW_TOKENS, **GREEDY)]


def with_adapters(bench: Bench, llm: LLM) -> list[str]:
    names = [f"a{seed}" for seed in range(REQUESTS)]
    for seed, name in enumerate(names):
        llm.add_model(name, bench.adapter(seed))
    return names


def batch(bench: Bench) -> Iterator[tuple[str, str]]:
    with bench.llm() as llm, bench.llm() as alone:
        names = with_adapters(bench, llm)
        runs = {"mixed": (llm, names), "base": (llm, None), "alone": (alone, None)}
        seconds = in_turns(bench, {name: partial(generate, *run) for name, run in runs.items()})
    yield f"{REQUESTS} requests to {REQUESTS} adapters, against the base", compared(seconds, "mixed", "base")
    yield "the base beside them, against the base alone", compared(seconds, "base", "alone")


def http(bench: Bench) -> Iterator[tuple[str, str]]:
    """Each request has a client of its own. The adapters are in model_dir."""
    folders = [bench.adapter(seed) for seed in range(REQUESTS)]
    names = [folder.name for folder in folders]
    with (
        running(bench.args.model, model_dir=folders[0].parent, device=bench.args.device) as (url, _),
        httpx.Client(base_url=url, timeout=120) as client,
        ThreadPoolExecutor(REQUESTS) as clients,
    ):

        def ask(name: str | None, prompt: list[int], tokens: int = NEW_TOKENS) -> None:
            body = {"model": name, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
            client.post("/v1/completions", json=body | {"ignore_eos": True}).raise_for_status()

        def one_token(name: str | None) -> float:
            return timed(partial(ask, name, [464], 1))

        one_token(None)
        more_ms = [1000 * (one_token(name) - one_token(name)) for name in names]
        runs = {
            "mixed": lambda prompts: list(clients.map(ask, names, prompts)),
            "base": lambda prompts: list(clients.map(partial(ask, None), prompts)),
        }
        seconds = in_turns(bench, runs)
    yield "over HTTP, the adapters against the base", compared(seconds, "mixed", "base")
    yield "over HTTP, a first request less its second", f"{spread(more_ms, '.1f')} ms"


def peer(bench: Bench) -> Iterator[tuple[str, str]]:
    import torch
    from peft import PeftModel

    from tests.oracle import LEAST_AGREEMENT, NEAR_TIE, load_oracle

    with bench.llm() as llm, torch.no_grad():
        names, device = with_adapters(bench, llm), bench.args.device
        model = PeftModel.from_pretrained(load_oracle(bench.args.model), bench.adapter(0), names[0])
        for seed, name in enumerate(names[1:], 1):
            model.load_adapter(bench.adapter(seed), name)
        model.to(device).eval()

        def theirs(prompts: list[list[int]]) -> None:
            ids = torch.tensor(prompts, device=device)
            options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None}
            model.generate(
                input_ids=ids, attention_mask=torch.ones_like(ids), adapter_names=names, **options
            ).cpu()

        seconds = in_turns(bench, {"ours": partial(generate, llm, names), "peft": theirs})
        prompts = bench.prompts(REQUESTS)
        ids = torch.tensor(
            [a + b for a, b in zip(prompts, generate(llm, names, prompts), strict=True)], device=device
        )
        logits = model(input_ids=ids[:, :-1], adapter_names=names, logits_to_keep=NEW_TOKENS).logits
        chosen = logits.gather(2, ids[:, PROMPT_TOKENS:, None])[..., 0]
        if (share := float((chosen >= logits.amax(2) - NEAR_TIE).float().mean())) < LEAST_AGREEMENT:
            raise SystemExit(f"only {share:.1%} of the adapters' tokens are peft's first choice")
    yield "the same, against peft's mixed batch", compared(seconds, "ours", "peft")


def first(bench: Bench) -> Iterator[tuple[str, str]]:
    folders = {f"a{seed}": bench.adapter(seed) for seed in range(FIRST_REQUESTS)}
    size = weights_in(folders["a0"]).stat().st_size
    with bench.llm(models=folders, prefix_cache_bytes=0, speculation=False) as llm:

        def seconds(name: str | None) -> float:
            return timed(partial(llm.generate, "The sea", model=name, max_tokens=1, **GREEDY))

        seconds(None)
        before = memory()
        more_ms = [1000 * (seconds(name) - seconds(name)) for name in folders]
        each = (memory() - before) / len(folders)
    yield "an adapter's memory", f"{each / size:.2f}x its file: {each / MB:.2f} against {size / MB:.2f} MB"
    yield "its first request, less its second", f"{spread(more_ms, '.1f')} ms"


class Answer(NamedTuple):
    adapter: int
    began: float
    ended: float
    logprobs: list[float]


def churn(bench: Bench) -> Iterator[tuple[str, str]]:
    """Asks each adapter in model_dir once, then in mixed traffic while a tenth are saved over in place."""
    count, served = bench.args.adapters, bench.root / "served"
    prompt, draw = bench.prompts(1)[0][:CHURN_PROMPT_TOKENS], random.Random(0)
    options: dict[str, Any] = GREEDY | {"max_tokens": CHURN_TOKENS, "logprobs": 0}
    for seed in range(count):
        bench.adapter(seed, served / str(seed))
    replacing, done = draw.sample(range(count), count // 10), threading.Event()
    replaced: dict[int, tuple[float, float]] = {}  # when its saving began and ended
    answers: list[Answer] = []

    with bench.llm(model_dir=served) as llm, ThreadPoolExecutor(CHURN_CLIENTS) as clients:

        def ask(adapter: int) -> None:
            began = time.monotonic()
            (choice,) = llm.generate(prompt, model=str(adapter), **options)
            answers.append(Answer(adapter, began, time.monotonic(), choice.logprobs.token_logprobs))  # type: ignore[union-attr,arg-type]

        def client() -> None:
            while not done.is_set():  # half of it goes to those that change
                ask(draw.choice(replacing) if draw.random() < 0.5 else draw.randrange(count))

        list(clients.map(ask, range(count)))
        before, traffic = memory(), [clients.submit(client) for _ in range(CHURN_CLIENTS)]
        with ExitStack() as stack:
            stack.callback(done.set)
            for adapter in replacing:
                began = time.monotonic()
                bench.adapter(count + adapter, served / str(adapter))
                replaced[adapter] = began, time.monotonic()
                time.sleep(0.1)
            time.sleep(TAKES_EFFECT_S)
        for each in traffic:
            each.result()
        list(clients.map(ask, replacing))
        after = memory()

    seeds = [*range(count), *(count + adapter for adapter in replacing)]
    with bench.llm(models={str(seed): bench.adapter(seed) for seed in seeds}, prefix_cache_bytes=0) as fresh:
        choices: list[Any] = fresh.generate([prompt] * len(seeds), model=list(map(str, seeds)), **options)
    right = {seed: choice.logprobs.token_logprobs for seed, choice in zip(seeds, choices, strict=True)}
    if len(set(map(tuple, right.values()))) < len(right):
        raise SystemExit("two adapters give the same answer, so a wrong one might not show")
    for adapter, began, ended, logprobs in answers:
        saving_began, saving_ended = replaced.get(adapter, (np.inf, np.inf))
        is_old = began < saving_ended + TAKES_EFFECT_S and logprobs == right[adapter]
        if not is_old and not (ended > saving_began and logprobs == right[count + adapter]):
            raise SystemExit(
                f"adapter {adapter} gave a wrong answer, {began - saving_ended:.1f} s after its change"
            )
    yield (
        f"{count:,} adapters, with {len(replaced)} replaced",
        f"{len(answers):,} answers, all with a fresh load's bits",
    )
    yield "memory before and after that", f"{before / MB:,.0f} and {after / MB:,.0f} MB"


PARTS = {"batch": batch, "peft": peer, "first": first, "churn": churn, "http": http}


def main() -> None:
    parser = parser_with_text(__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="after one to warm up. The median counts")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--targets", nargs="+", choices=MATRICES, default=MATRICES[:1], help="as PEFT's default"
    )
    parser.add_argument("--dtype", choices=("float16", "float32"), default="float16", help="of the files")
    parser.add_argument("--adapters", type=int, default=1000, help="in the churn")
    args = parser.parse_args()
    print(
        f"{args.model} on {describe()}, with rank-{RANK} adapters of {', '.join(args.targets)}\n", flush=True
    )
    for part in (PARTS[name] for name in args.only):
        with tempfile.TemporaryDirectory() as root:
            for row, figure in part(Bench(args, Path(root))):
                print(f"{row:52}{figure}", flush=True)


if __name__ == "__main__":
    main()
