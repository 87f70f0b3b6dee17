"""Mixed requests at up to four times capacity, with bad ones, abandoned ones and replicas killed.

It runs three small random models, with room for two, on a local Ray. So the graph and not the arithmetic is
what is loaded. Then it times short requests beside heavy ones. It exits with 1 on a 500, a hang, a wrong
text, a short request that is held up, a cache block not returned, or memory that keeps growing.
"""

import argparse
import asyncio
import collections
import os
import random
import tempfile
import time
from typing import Any

import aiohttp
import psutil

from gpt2_serve.cli.serve_config import our_application, read_serve_config
from gpt2_serve.cluster.private_home import isolate
from tests.loopback import free_port
from tests.stress.soak_requests import MALFORMED, MODELS, Case, abandon, send, valid_cases
from tests.stress.worst_bodies_cases import rivals

LOADS = (1, 2, 4, 4, 2)  # times capacity, for a fifth of the requests each
VICTIMS = ("Generator", "Tokenizer", "Cache", "Generator")  # one in each of the first four fifths
HANG_S = 150
MOST_GROWTH = 1.1
MODEL_BYTES = 4_000_000  # that one of them needs
SHORT = Case("/v1/completions", b'{"prompt": "Hello there", "max_tokens": 16, "seed": 1}')
BESIDE_S, MOST_EXTRA_WAIT_S = 3, 1


class Soak:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._draw = random.Random(0)
        self._cases = valid_cases(self._draw, 300)
        self._answers: dict[Case, Any] = {}
        self.outcomes: collections.Counter[str] = collections.Counter()

    async def learn(self) -> float:
        """Records each case's answer on an idle server, and returns its capacity in requests a second."""
        for case in self._cases:
            self._answers[case] = await send(self._session, case, cached=False)
        slots, start = asyncio.Semaphore(16), time.perf_counter()

        async def limited(case: Case) -> None:
            async with slots:
                await send(self._session, case, cached=False)

        await asyncio.gather(*map(limited, self._cases))
        return len(self._cases) / (time.perf_counter() - start)

    async def offer(self, count: int, rate: float, victim: str | None) -> float:
        """Sends at a fixed rate, whatever the server does. Returns the rate that was reached."""
        start, tasks = time.perf_counter(), []
        for i in range(count):
            await asyncio.sleep(start + i / rate - time.perf_counter())
            tasks.append(asyncio.create_task(self._one()))
            if victim and i == count * 3 // 4:
                for process in replicas(victim):
                    process.kill()
        reached = count / (time.perf_counter() - start)
        await asyncio.gather(*tasks)
        return reached

    async def extra_wait(self) -> float:
        """Returns the most time that a short request loses, beside each group of heavy ones in turn."""

        async def timed() -> tuple[float, Any]:
            began = time.perf_counter()
            answer = await send(self._session, SHORT, cached=False)
            return time.perf_counter() - began, answer

        await timed()  # which may load its model
        (idle_s, right), waits = await timed(), []
        for case in rivals():
            bodies, end = (case.body(), *case.then), time.perf_counter() + BESIDE_S
            heavy = [asyncio.create_task(send(self._session, Case(case.path, b), False)) for b in bodies]
            while time.perf_counter() < end:
                seconds, answer = await timed()
                self.outcomes["right" if answer == right else f"FAILED: beside {case.shape}"] += 1
                waits.append(seconds - idle_s)
            for task in heavy:
                task.cancel()
        return max(waits)

    async def _one(self) -> None:
        try:
            async with asyncio.timeout(HANG_S):
                outcome = await self._outcome(self._draw.random())
        except TimeoutError:
            outcome = "FAILED: hung"
        except aiohttp.ClientError as error:
            outcome = f"FAILED: {type(error).__name__}"
        self.outcomes[outcome] += 1

    async def _outcome(self, kind: float) -> str:
        if kind < 0.1:
            await abandon(self._session, self._draw)
            return "abandoned"
        case = Case(*self._draw.choice(MALFORMED)) if kind < 0.2 else self._draw.choice(self._cases)
        status, answer = await send(self._session, case, cached=self._draw.random() < 0.2)
        if status == 429 and answer:
            return "refused as busy"
        if case not in self._answers:
            return "refused as malformed" if status == 400 else f"FAILED: {status} for a malformed request"
        if status != 200:
            return f"FAILED: {status} {answer}"
        return "right" if (status, answer) == self._answers[case] else "FAILED: wrong answer"


def replicas(deployment: str = "") -> list[psutil.Process]:
    found = []
    for process in psutil.Process().children(recursive=True):
        try:
            if f"ServeReplica:gpt2:{deployment}" in "".join(process.cmdline()):
                found.append(process)
        except psutil.Error:
            continue
    return found


def memory_mb() -> float:
    return (
        sum(p.memory_full_info().pss for p in psutil.Process().children(recursive=True) if p.is_running())
        / 1e6
    )


async def soak(url: str, requests: int) -> bool:
    from ray import serve

    timeout, connector = aiohttp.ClientTimeout(total=None), aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(url, timeout=timeout, connector=connector) as session:
        run = Soak(session)
        capacity = await run.learn()
        print(f"Capacity: {capacity:.0f} requests/s. Warming up ...", flush=True)
        await run.offer(requests // len(LOADS), capacity * max(LOADS), None)
        await asyncio.sleep(12)
        warm, run.outcomes = memory_mb(), collections.Counter()
        for load, victim in zip(LOADS, (*VICTIMS, None), strict=True):
            reached = await run.offer(requests // len(LOADS), capacity * load, victim)
            print(
                f"{reached / capacity:.1f} x capacity, {victim or 'nothing'} killed: {memory_mb():.0f} MB",
                flush=True,
            )
        wait_s = await run.extra_wait()
    await asyncio.sleep(12)
    generator: Any = serve.get_deployment_handle("Generator", "gpt2")
    blocks, memory = (await generator.stats.remote())["used_blocks"], memory_mb()
    print(
        "MB:", *(f"{p.cmdline()[0].split(':')[-1]} {p.memory_full_info().pss / 1e6:.0f}" for p in replicas())
    )
    for outcome, count in run.outcomes.most_common():
        print(f"{count:6d}  {outcome}")
    print(f"Cache blocks still held: {blocks}. Memory: {warm:.0f} MB warm, {memory:.0f} MB at the end")
    print(f"Beside heavy requests, a short one took at most {wait_s:.2f} s more")
    failed = any("FAILED" in name for name in run.outcomes)
    return not failed and not blocks and memory < MOST_GROWTH * warm and wait_s < MOST_EXTRA_WAIT_S


def save_small_model(folder: str, seed: int = 0) -> None:
    import torch
    from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

    torch.manual_seed(seed)
    GPT2LMHeadModel(GPT2Config(n_embd=32, n_head=2, n_layer=2, initializer_range=0.5)).save_pretrained(folder)
    AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    args = parser.parse_args()
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_DATA_HOME"] = folder
        isolate()
        from gpt2_serve.cluster import local

        models = {name: f"{folder}/{name}" for name in MODELS}
        for seed, path in enumerate(models.values()):
            save_small_model(path, seed)
        config = read_serve_config(None, None, port)
        our_application(config)["args"] = {
            "model": models.pop(MODELS[0]),
            "served_model_name": MODELS[0],
            "models": models,
            "model_memory_bytes": 2 * MODEL_BYTES,
            "max_replicas": 1,
            "max_waiting_rows": 64,
        }
        # An added replica is memory too, and would hide or feign a leak.
        our_application(config)["deployments"] = [
            {"name": name, "autoscaling_config": {"min_replicas": 1, "max_replicas": 1}}
            for name in ("Ingress", "Tokenizer")
        ]
        with local.local_cluster() as logs:
            local.deploy(config, logs)
            passed = asyncio.run(soak(f"http://127.0.0.1:{port}", args.requests))
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
