"""A server that is stopping. tests/clusters/test_start.py has the same under Ray."""

import asyncio
import json

import pytest

from gpt2_serve.api.app import build_app
from gpt2_serve.api.sse import EventStream
from gpt2_serve.core.registry import Registry
from gpt2_serve.messages import Chunk, ModelInfo, Update
from gpt2_serve.models.catalog import Catalog
from gpt2_serve.settings import load_settings
from tests.rig import client_of

STREAM, WHOLE = {"prompt": [1], "stream": True}, {"prompt": [1]}


class HeldGenerator:
    def __init__(self):
        self.open, self.begun, self.release = 0, asyncio.Semaphore(0), asyncio.Event()

    async def info(self, background=False):
        return ModelInfo("fp_0", 99, 99, 0, "cpu", "none", "float32", False)

    async def generate(self, generation, incremental):
        self.open += 1
        self.begun.release()
        try:
            if incremental:
                yield Update("fp_0", (Chunk(0, "so far", (1,)),))
            await self.release.wait()
            yield Update("fp_0", (Chunk(0, "the end", (2,), finish_reason="length"),))
        finally:
            self.open -= 1


async def drained(seconds, meanwhile=lambda generator: None):
    """Returns the replies to a stream and a whole completion that were open, and to two that came late."""
    generator = HeldGenerator()
    app = build_app(
        Registry(Catalog(load_settings({})), lambda _: None, lambda _: generator, None, None), None, None
    )
    async with asyncio.timeout(30), client_of(app) as client:
        held = [asyncio.create_task(client.post("/v1/completions", json=body)) for body in (STREAM, WHOLE)]
        for _ in held:
            await generator.begun.acquire()
        draining = asyncio.create_task(app.state.open_requests.drain(seconds))
        await asyncio.sleep(0)
        late = [await client.post("/generate", json={"inputs": "a"}), await client.get("/health")]
        meanwhile(generator)
        await draining
        assert generator.open == 0
        return *await asyncio.gather(*held), *late


def test_open_requests_finish_and_new_ones_are_refused():
    stream, whole, late, health = asyncio.run(drained(3600, lambda generator: generator.release.set()))
    assert stream.text.endswith("data: [DONE]\n\n")
    assert whole.json()["choices"][0]["text"] == "the end"
    assert (late.status_code, late.json()["error_type"]) == (503, "incomplete_generation")
    assert (late.headers["Connection"], health.status_code) == ("close", 503)


def test_those_that_outlast_the_drain_end_in_an_error():
    stream, whole, _, _ = asyncio.run(drained(0.01))
    first, last = (json.loads(line[6:]) for line in stream.text.splitlines() if line)
    assert (first["choices"][0]["text"], last["error"]["code"]) == ("so far", "shutting_down")
    assert (whole.status_code, whole.json()["error"]["code"]) == (503, "shutting_down")


def test_a_stream_that_is_cancelled_before_its_first_event_closes_its_source():
    closed = []

    async def events():
        try:
            yield b"data: 1\n\n"
        finally:
            closed.append(True)

    async def hang_up(message):
        raise asyncio.CancelledError

    async def main():
        source = events()
        with pytest.raises(asyncio.CancelledError):
            await EventStream(source, {}, str)({}, None, hang_up)
        assert closed

    asyncio.run(main())
