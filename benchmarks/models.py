"""Eight fine-tunes behind one server, under a budget that holds three: loads, memory, and right answers.

Each fine-tune is the model with seeded noise on its weights. Exits with 1 if any digit of an answer
differs from that of its model served alone.
"""

import itertools
import os
import random
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import psutil
import torch
from transformers import AutoTokenizer, GPT2LMHeadModel

from benchmarks.text import parser_with_text, read_tokens
from gpt2_serve import LLM
from gpt2_serve.cli.serve_config import our_application, read_serve_config
from gpt2_serve.cluster.private_home import isolate
from gpt2_serve.engine.sizing import weight_bytes
from gpt2_serve.models.checkpoint import read_checkpoint
from gpt2_serve.models.saved_model import find_model
from tests.hardware import describe
from tests.loopback import free_port

NAMES = [f"tune-{number}" for number in range(8)]
RESIDENT, CLIENTS, PROMPTS, NEW_TOKENS = 3, 8, 6, 16
NOISE = 0.05  # of each matrix's standard deviation
OPTIONS: dict[str, Any] = {"max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True, "logprobs": 0}
MB = 1e6

Answers = dict[tuple[str, int], list[float | None]]  # the log-probabilities, by model and prompt


def save_fine_tunes(model: str, root: Path, prompts: list[list[int]]) -> tuple[Answers, int]:
    """Returns each one's answers when it is served alone, and the number of parameters."""
    answers: Answers = {}
    for seed, name in enumerate(NAMES):
        torch.manual_seed(seed)
        tuned = GPT2LMHeadModel.from_pretrained(model).eval().requires_grad_(False)
        for weight in (weight for weight in tuned.transformer.h.parameters() if weight.dim() == 2):
            weight += NOISE * weight.std() * torch.randn_like(weight)
        tuned.save_pretrained(root / name)
        AutoTokenizer.from_pretrained(model).save_pretrained(root / name)
        time.sleep(2)  # so that its digest is kept, and the server's first load need not hash it
        with LLM(root / name, device="cpu") as llm:
            choices = llm.generate(prompts, return_token_ids=True, progress=False, **OPTIONS)
        for index, (prompt, choice) in enumerate(zip(prompts, choices, strict=True)):
            assert choice.logprobs
            assert choice.token_ids
            answers[name, index] = found = choice.logprobs.token_logprobs
            logits = tuned(torch.tensor([prompt + choice.token_ids])).logits[0, len(prompt) - 1 : -1]
            right = logits.log_softmax(1)[range(NEW_TOKENS), choice.token_ids]
            torch.testing.assert_close(torch.tensor(found), right, atol=0.05, rtol=0)
    return answers, sum(weight.numel() for weight in tuned.parameters())


class Server:
    def __init__(self, http: httpx.Client) -> None:
        from ray import serve

        self._http = http
        self._generator: Any = serve.get_deployment_handle("Generator", "gpt2")
        self._process = psutil.Process(self._generator.stats.remote().result()["pid"])

    def evictions(self) -> int:
        return int(self._generator.stats.remote().result()["evictions"])

    def memory(self) -> tuple[float, float]:
        """Returns the generator's own memory, and what it has mapped of files, in megabytes."""
        found = self._process.memory_info()
        return (found.rss - found.shared) / MB, found.shared / MB

    def complete(self, name: str, prompt: list[int], **options: Any) -> list[float]:
        body = OPTIONS | {"model": name, "prompt": prompt} | options
        reply = self._http.post("/v1/completions", json=body).raise_for_status().json()
        return list(reply["choices"][0]["logprobs"]["token_logprobs"])

    def first_token_s(self, name: str) -> float:
        began = time.perf_counter()
        self.complete(name, [0], max_tokens=1)
        return time.perf_counter() - began

    def longest_gap_s(self, name: str, meanwhile: str | None) -> float:
        """Returns the longest wait for a stream's next chunk, while another model is asked for."""
        body = {"model": name, "max_tokens": 300, "seed": 0, "ignore_eos": True, "stream": True}
        with ThreadPoolExecutor(1) as pool, self._http.stream("POST", "/v1/completions", json=body) as reply:
            lines = filter(None, reply.raise_for_status().iter_lines())
            next(lines)
            other = pool.submit(self.first_token_s, meanwhile) if meanwhile else None
            times = [time.perf_counter(), *(time.perf_counter() for _ in lines)]
            if other:
                other.result()
        return max(later - earlier for earlier, later in itertools.pairwise(times))


def measure_loads(server: Server, prompts: list[list[int]], stored_mb: float) -> None:
    def use(name: str) -> tuple[float, float]:
        for prompt in prompts:
            server.complete(name, prompt)
        return server.memory()

    before, first = use(NAMES[0]), []
    for name in NAMES[1:RESIDENT]:
        first.append(server.first_token_s(name))
        after = use(name)
    own, mapped = ((a - b) / (RESIDENT - 1) for a, b in zip(after, before, strict=True))
    print(f"A resident model: {own:.0f} MB, {own / stored_mb:.2f} times its {stored_mb:.0f} MB of weights,")
    print(f"  and {mapped:.0f} MB of the system's file cache mapped")
    first += map(server.first_token_s, NAMES[RESIDENT:-1])
    gaps = [server.longest_gap_s(NAMES[-2], other) for other in (None, NAMES[-1], NAMES[0])]
    print(
        "A stream's longest gap: {:.2f} s alone, {:.2f} beside a load, {:.2f} beside a return".format(*gaps)
    )
    again = [server.first_token_s(name) for name in 2 * (NAMES[1:] + NAMES[:1])]
    load_s, return_s = statistics.median(first), statistics.median(again)
    print(f"First load: {load_s:.2f} s ({min(first):.2f} to {max(first):.2f})")
    print(f"Return: {return_s:.2f} s ({min(again):.2f} to {max(again):.2f})")
    print(f"  which is {return_s / load_s:.2f} of a first load")


def mixed_traffic(server: Server, prompts: list[list[int]], answers: Answers, swaps: int) -> bool:
    """Each client asks models at random, until there have been so many swaps."""
    done, outcomes = threading.Event(), list[tuple[bool, float]]()

    def client(seed: int) -> None:
        draw = random.Random(seed)
        while not done.is_set():
            name, index, began = draw.choice(NAMES), draw.randrange(len(prompts)), time.perf_counter()
            right = server.complete(name, prompts[index]) == answers[name, index]
            outcomes.append((right, time.perf_counter() - began))

    start, samples = server.evictions(), list[tuple[int, float]]()
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(client, seed) for seed in range(CLIENTS)]
        try:
            deadline = time.monotonic() + 10 * swaps
            while (count := server.evictions() - start) < swaps and time.monotonic() < deadline:
                samples.append((count, server.memory()[0]))
                time.sleep(0.25)
        finally:
            done.set()
        for each in clients:
            each.result()
    wrong, waits = sum(not right for right, _ in outcomes), sorted(wait for _, wait in outcomes)
    print(f"Mixed traffic: {len(outcomes)} requests over {count} swaps, {wrong} wrong")
    print(f"  each took {statistics.median(waits):.1f} s, and at most {waits[-1]:.1f}")
    peaks = [max(mb for at, mb in samples if at * 5 // swaps == fifth) for fifth in range(5)]
    print(f"  the most memory in each fifth of the swaps: {', '.join(f'{mb:.0f}' for mb in peaks)} MB")
    return not wrong and count >= swaps


def main() -> None:
    parser = parser_with_text(__doc__)
    parser.add_argument("--swaps", type=int, default=100)
    args = parser.parse_args()
    print(f"{args.model} on {describe()}\n", flush=True)
    tokens, port = read_tokens(args.text, args.model, 10_000), free_port()
    prompts = [tokens[500 * i : 500 * i + 32] for i in range(PROMPTS)]
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        answers, parameters = save_fine_tunes(args.model, root, prompts)
        os.environ["XDG_DATA_HOME"] = folder
        isolate()
        from gpt2_serve.cluster import local

        one = weight_bytes(read_checkpoint(find_model(str(root / NAMES[0]))).config, "int16", "numba")
        config = read_serve_config(None, None, port)
        our_application(config)["args"] = {
            "model": str(root / NAMES[0]),
            "models": {name: str(root / name) for name in NAMES[1:]},
            "model_memory_bytes": RESIDENT * one,
            "device": "cpu",
            "max_replicas": 1,
            "cache_bytes": 0,
        }
        with (
            local.local_cluster() as logs,
            httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300) as http,
        ):
            local.deploy(config, logs)
            server = Server(http)
            measure_loads(server, prompts, 2 * parameters / MB)
            passed = mixed_traffic(server, prompts, answers, args.swaps)
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
