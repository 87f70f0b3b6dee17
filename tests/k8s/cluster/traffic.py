"""Stands in for clients, the Service and the kubelet, and records what they see."""

import asyncio
import contextlib
import itertools
import json
import time
from collections import Counter
from dataclasses import dataclass, field

import httpx

PROMPTS = ("Once upon a time,", "The committee found that", "My favourite recipe is", "In the year 1850,")
SHORT, LONG, BURST = 16, 1000, 8  # tokens, tokens and requests
REQUEST_TIMEOUT_S = 180


def options(number, tokens):
    """Seeded, so that a request has one right text, wherever it runs."""
    return {"max_tokens": tokens, "temperature": 1, "seed": number % len(PROMPTS), "ignore_eos": True}


@dataclass
class Record:
    streams: Counter = field(default_factory=Counter)  # by outcome
    pauses: list = field(default_factory=list)  # each stream's longest wait for an event
    spans: list = field(default_factory=list)  # when each stream's first event came, and when it ended
    failed_at: list = field(default_factory=list)
    prompts: Counter = field(default_factory=Counter)  # the queue's, by outcome
    accept_s: float = 0  # the longest that the queue took to accept one
    probes: Counter = field(default_factory=Counter)  # those that reached their failure threshold
    health: Counter = field(default_factory=Counter)  # by status

    def passed(self, excused):
        return set(self.streams) - excused == set(self.prompts) == {"right"} and not self.probes


class Traffic:
    def __init__(self, service, http):
        self._service, self._http = service, http
        self._headers = {"Authorization": f"Bearer {service.secret['api_keys']}", "Cache-Control": "no-store"}
        self._numbers, self._turns = itertools.count(), itertools.count()
        self._texts = {}
        self._pods, self._requests, self._record = [], None, None
        self._accepted = 0

    async def learn_texts(self):
        self._pods = list(self._service.workers)
        for number, tokens in itertools.product(range(len(PROMPTS)), (SHORT, LONG)):
            body = {"prompt": PROMPTS[number], **options(number, tokens)}
            reply = await self._send("POST", "/v1/completions", json=body, timeout=REQUEST_TIMEOUT_S)
            self._texts[number, tokens] = reply.raise_for_status().json()["choices"][0]["text"]

    @contextlib.asynccontextmanager
    async def flowing(self, pods):
        """Sends to each of these pods in turn. Yields the record, which is whole once this has ended."""
        self._pods, self._record = pods, Record()
        async with asyncio.TaskGroup() as self._requests:
            loops = [
                self._every(0.5, lambda: self._stream(SHORT)),
                self._every(2, lambda: self._queue(SHORT)),
                self._every(2, self._health),
                *(self._probe(pod, kind) for pod in pods for kind in ("livenessProbe", "readinessProbe")),
            ]
            tasks = [self._requests.create_task(loop) for loop in loops]
            yield self._record
            for task in tasks:
                task.cancel()
        if (stored := await self._count_prompts()) != self._accepted:
            self._record.prompts[f"{stored} stored for {self._accepted} accepted"] += 1

    async def burst(self):
        """Returns when long streams and long queued prompts are under way, for a fault to meet."""
        begun = [asyncio.Event() for _ in range(2 * BURST)]
        for event in begun[:BURST]:
            self._requests.create_task(self._queue(LONG, event))
        for event in begun[BURST:]:
            self._requests.create_task(self._stream(LONG, event))
        await asyncio.wait_for(asyncio.gather(*(event.wait() for event in begun)), REQUEST_TIMEOUT_S)

    async def _every(self, seconds, request):
        while True:
            self._requests.create_task(request())
            await asyncio.sleep(seconds)

    def _url(self, path):
        return f"http://{self._pods[next(self._turns) % len(self._pods)].address}:8000{path}"

    async def _send(self, method, path, headers=(), **arguments):
        headers = self._headers | dict(headers)
        return await self._http.request(method, self._url(path), headers=headers, **arguments)

    def _judge(self, number, tokens, text):
        return "right" if text == self._texts[number % len(PROMPTS), tokens] else "wrong text"

    async def _stream(self, tokens, begun=None):
        number, times = next(self._numbers), [time.monotonic()]
        body = {"prompt": PROMPTS[number % len(PROMPTS)], "stream": True, **options(number, tokens)}
        url, text, outcome = self._url("/v1/completions"), "", "cut short"
        try:
            async with self._http.stream(
                "POST", url, json=body, headers=self._headers, timeout=REQUEST_TIMEOUT_S
            ) as reply:
                async for line in reply.raise_for_status().aiter_lines():
                    if line == "data: [DONE]":
                        outcome = self._judge(number, tokens, text)
                    elif line.startswith("data: "):
                        if "error" in (event := json.loads(line.removeprefix("data: "))):
                            outcome = event["error"]["message"]
                            break
                        text += event["choices"][0]["text"]
                        times.append(time.monotonic())
                        if begun:
                            begun.set()
        except httpx.HTTPStatusError as error:
            outcome = f"status {error.response.status_code}"
        except httpx.HTTPError as error:
            outcome = type(error).__name__
        times.append(time.monotonic())
        self._record.streams[outcome] += 1
        self._record.spans.append((times[1], times[-1]))
        self._record.pauses.append(max(later - earlier for earlier, later in itertools.pairwise(times)))
        if outcome != "right":
            self._record.failed_at.append(times[0])

    async def _queue(self, tokens, begun=None):
        """Adds a prompt as the manual says to, with a key and again after a failure, and awaits its text."""
        number, began, outcome = next(self._numbers), time.monotonic(), "not accepted"
        body = {"text": PROMPTS[number % len(PROMPTS)], **options(number, tokens)}
        body["skip_special_tokens"] = False
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(2 * REQUEST_TIMEOUT_S):
                key = {"Idempotency-Key": str(number)}
                reply = await self._insist("POST", "/add_prompt/", json=body, headers=key)
                self._accepted += 1
                self._record.accept_s = max(self._record.accept_s, time.monotonic() - began)
                if begun:
                    begun.set()
                outcome, path = "queued", reply.headers["Location"]
                while outcome in ("queued", "running"):
                    prompt = (await self._insist("GET", path, params={"wait": 20})).json()
                    outcome = prompt["status"]
                if outcome == "done":
                    outcome = self._judge(number, tokens, prompt["completion"])
        self._record.prompts[outcome] += 1

    async def _insist(self, method, path, **arguments):
        while True:
            with contextlib.suppress(httpx.HTTPError):
                return (await self._send(method, path, **arguments)).raise_for_status()
            await asyncio.sleep(1)

    async def _count_prompts(self):
        count, after = 0, {}
        while True:
            page = (await self._send("GET", "/prompts/", params=after)).raise_for_status().json()
            count += len(page["data"])
            if not page["has_more"]:
                return count
            after = {"after": page["data"][-1]["id"]}

    async def _status(self, url, seconds):
        try:
            return (await self._http.get(url, timeout=seconds)).status_code
        except httpx.HTTPError as error:
            return type(error).__name__

    async def _health(self):
        status = await self._status(self._url("/health"), 10)
        self._record.health[status] += 1

    async def _probe(self, pod, kind):
        probe, url = self._service.probe(pod, kind)
        failures = 0
        while True:
            period = asyncio.create_task(asyncio.sleep(probe["periodSeconds"]))
            failures = 0 if await self._status(url, probe["timeoutSeconds"]) == 200 else failures + 1
            if failures == probe["failureThreshold"]:
                self._record.probes[f"{pod.name}'s {kind}"] += 1
            await period

    async def all_ready(self):
        urls = [self._service.probe(pod, "readinessProbe")[1] for pod in self._service.workers]
        return {await self._status(url, 5) for url in urls} == {200}
