"""Sends each route the worst body of each shape, and measures what it costs the server and another client.

It needs Linux. Settings, such as GPT2_SERVE_TOKENIZER, are taken from the environment.
"""

import argparse
import asyncio
import contextlib
import io
import itertools
import json
import re
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import aiohttp
import psutil

from tests import servers
from tests.hardware import describe
from tests.stress.worst_bodies_cases import BOUNDARY, SECOND_MODEL, Case, cases

SHORT = {"prompt": "Once upon a time,", "max_tokens": 16, "ignore_eos": True, "seed": 1}
CONSTRAINED = SHORT | {"guided_regex": "( [a-z]+){20}", "ignore_eos": False}
PAUSE_S = 0.05  # between the other client's requests
NEXT_BODY_S = 0.2
QUIET_S, QUIET_SHARE = 0.2, 0.3  # the server is at rest once it uses no more of a core than this, for so long
MOST_SETTLING_S, FILE_PATIENCE_S = 20, 60
LEFT = "left"


class Usage:
    """The processor time and memory of a server's processes, from the moment that this is made."""

    def __init__(self, pid: int) -> None:
        self._root = psutil.Process(pid)
        self._processes = self._tree()
        for process in self._processes:
            with contextlib.suppress(OSError):
                Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets its peak
        self._before = {process.pid: _peak_mb(process.pid) for process in self._processes}
        self._peaks = dict(self._before)
        self._began, self._used = time.perf_counter(), self._cpu_s()

    def _tree(self) -> list[psutil.Process]:
        return [self._root, *self._root.children(recursive=True)]

    def _cpu_s(self) -> float:
        total = 0.0
        for process in self._processes:
            with contextlib.suppress(psutil.Error):
                total += sum(process.cpu_times()[:4])  # with its children that have ended
        return total

    def look(self) -> None:
        """Notes the peaks, since a process may start and end meanwhile."""
        self._processes = self._tree()
        for pid in (process.pid for process in self._processes):
            self._peaks[pid] = max(self._peaks.get(pid, 0), _peak_mb(pid))

    def cpu_s(self, idle_share: float = 0) -> float:
        return self._cpu_s() - self._used - idle_share * (time.perf_counter() - self._began)

    def extra_mb(self) -> float:
        return sum(peak - self._before.get(pid, 0) for pid, peak in self._peaks.items())


def _peak_mb(pid: int) -> float:
    with contextlib.suppress(OSError, IndexError):
        return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024 / 1e6
    return 0


class Result(NamedTuple):
    outcome: str  # a status, or LEFT
    cpu_s: float
    extra_mb: float
    wait_s: float
    after_s: float  # for which the server went on working

    @property
    def is_refusal(self) -> bool:
        return self.outcome.startswith("4")


class Bench:
    def __init__(self, session: aiohttp.ClientSession, pid: int, patience_s: float) -> None:
        self._session, self._pid, self._patience_s = session, pid, patience_s
        self.idle_share = self.short_s = 0.0
        self._shorts = itertools.cycle([SHORT, CONSTRAINED])

    async def warm_up(self, embeds: bool, has_second: bool) -> None:
        second = [("/score", {"input": "a", "model": SECOND_MODEL})] * has_second
        for path, body in [*second, ("/score", {"input": "a"}), *[("/embed", {"inputs": "a"})] * embeds]:
            async with self._session.post(path, json=body, raise_for_status=True):
                pass
        self.short_s = statistics.median([await self._short() for _ in range(15)])
        usage = Usage(self._pid)
        await asyncio.sleep(5)
        self.idle_share = usage.cpu_s() / 5

    async def measure(self, case: Case) -> Result:
        """A refusal is sent again, alone, so that the other client's work is not counted in its time."""
        body = case.body()
        result = await self._once(case, body, beside=True)
        if not result.is_refusal:
            return result
        alone = await self._once(case, body, beside=False)
        return result._replace(cpu_s=alone.cpu_s, extra_mb=max(result.extra_mb, alone.extra_mb))

    async def _once(self, case: Case, body: bytes, beside: bool) -> Result:
        usage, done, waits = Usage(self._pid), asyncio.Event(), [self.short_s]

        async def other_client() -> None:
            while beside and not done.is_set():
                await asyncio.sleep(PAUSE_S)
                waits.append(await self._short())

        other, sending = asyncio.create_task(other_client()), asyncio.create_task(self._outcome(case, body))
        while not sending.done():
            await asyncio.wait([sending], timeout=0.5)
            usage.look()
        done.set()
        ended = time.perf_counter()
        await other
        while time.perf_counter() - ended < MOST_SETTLING_S:
            used = usage.cpu_s()
            await asyncio.sleep(QUIET_S)
            if usage.cpu_s() - used <= (self.idle_share + QUIET_SHARE) * QUIET_S:
                break
        after_s = time.perf_counter() - ended - QUIET_S
        usage.look()
        cpu_s = usage.cpu_s(self.idle_share)
        return Result(sending.result(), cpu_s, usage.extra_mb(), max(waits) - self.short_s, after_s)

    async def _short(self) -> float:
        began = time.perf_counter()
        async with self._session.post(
            "/v1/completions", json=next(self._shorts), raise_for_status=True
        ) as reply:
            await reply.read()
        return time.perf_counter() - began

    async def _outcome(self, case: Case, body: bytes) -> str:
        is_file = case.is_batch or case.path == "/v1/files"
        try:
            async with asyncio.timeout(FILE_PATIENCE_S if is_file else self._patience_s):
                if case.is_batch:
                    return await self._run_batch(body)
                sends = (self._send(case, each, i * NEXT_BODY_S) for i, each in enumerate((body, *case.then)))
                return max(await asyncio.gather(*sends))
        except TimeoutError:
            return LEFT
        except aiohttp.ClientError:
            return "closed"

    async def _send(self, case: Case, body: bytes, delay_s: float) -> str:
        await asyncio.sleep(delay_s)
        payload = _payload(body, is_form=case.path == "/v1/files")
        async with self._session.request(case.method, case.path, data=payload) as reply:
            async for _ in reply.content.iter_any():
                pass
            return str(reply.status)

    async def _run_batch(self, form: bytes) -> str:
        async with self._session.post("/v1/files", data=_payload(form, is_form=True)) as reply:
            if not reply.ok:
                return str(reply.status)
            body = {"input_file_id": (await reply.json())["id"], "endpoint": "/v1/completions"}
        async with self._session.post("/v1/batches", json=body) as reply:
            batch = await reply.json()
        while batch["status"] != "completed":
            await asyncio.sleep(0.2)
            async with self._session.get(f"/v1/batches/{batch['id']}") as reply:
                batch = await reply.json()
        return str(reply.status)


def _payload(body: bytes, is_form: bool) -> aiohttp.Payload:
    kind = f"multipart/form-data; boundary={BOUNDARY.decode()}" if is_form else "application/json"
    return aiohttp.BytesIOPayload(io.BytesIO(body), content_type=kind, disposition=None)


async def run(url: str, pid: int, chosen: list[Case], patience_s: float) -> None:
    connector = aiohttp.TCPConnector(force_close=True)
    async with aiohttp.ClientSession(url, connector=connector) as session:
        bench = Bench(session, pid, patience_s)
        await bench.warm_up(
            embeds=any("embed" in case.path for case in chosen), has_second=chosen[0].room > 0
        )
        print(f"A short completion: {bench.short_s:.3f} s. At rest: {bench.idle_share:.0%} of a core.\n")
        print("| Request | Outcome | CPU, s | Extra memory, MB | Another's wait, s | Work afterwards, s |")
        print("|---|---|---|---|---|---|")
        results = {}
        for case in chosen:
            results[case.name] = outcome, cpu_s, extra_mb, wait_s, after_s = await bench.measure(case)
            figures = f"{cpu_s:.2f} | {extra_mb:.0f} | {wait_s:.2f} | {after_s:.1f}"
            print(f"| {case.name} | {outcome} | {figures} |", flush=True)
    for kind, is_refusal in (("refusals", True), ("others", False)):
        if some := {name: result for name, result in results.items() if result.is_refusal == is_refusal}:
            print(f"\nOf {len(some)} {kind}:")
            for field in Result._fields[1:]:
                values = {name: getattr(result, field) for name, result in some.items()}
                median, worst = statistics.median(values.values()), max(values, key=values.__getitem__)
                print(f"- {field}: median {median:.2f}, most {values[worst]:.2f} ({worst})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--model-bytes", type=int, default=260 * 10**6, help="that one copy of it needs")
    parser.add_argument("--only", default="", help="a regular expression for the requests' names")
    parser.add_argument("--patience", type=float, default=3, help="seconds, after which a client hangs up")
    args = parser.parse_args()
    chosen = [case for case in cases() if re.search(args.only, case.name)]
    print(describe())
    for room in sorted({case.room for case in chosen}):
        settings = {"models": json.dumps({SECOND_MODEL: args.model})} if room else {}
        with servers.running(
            args.model, **settings, model_memory_bytes=room * args.model_bytes or None
        ) as server:
            asyncio.run(run(*server, [case for case in chosen if case.room == room], args.patience))


if __name__ == "__main__":
    main()
