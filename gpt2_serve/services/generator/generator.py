"""The generator service: runs completions and scoring windows on the engine's thread."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import asdict

from gpt2_serve.errors import ReplicaBroken
from gpt2_serve.messages import Chunk, Generation, ModelInfo, Scored, Scoring, Update
from gpt2_serve.services.generator.engine_thread import EngineThread
from gpt2_serve.services.generator.stream import Stream


class Generator:
    def __init__(
        self,
        thread: EngineThread,
        batcher: Callable[[Stream], Awaitable[object]] | None = None,
        on_finished: Callable[[Stream], None] | None = None,
    ) -> None:
        """`on_finished` hears of each live completion."""
        self.thread = thread
        self._batcher = batcher
        self._on_finished = on_finished

    async def info(self) -> ModelInfo:
        return self.thread.info

    async def is_ready(self) -> bool:
        return not self.thread.failure

    async def ping(self) -> None:
        if self.thread.failure:
            raise ReplicaBroken(self.thread.failure)

    async def generate(self, generation: Generation, incremental: bool) -> AsyncGenerator[Update, None]:
        constraint = generation.params.constraint
        grammar = await self.thread.compile(constraint, generation.cache_salt) if constraint else None
        stream = self.thread.open(generation, incremental, grammar)
        async with aclosing(self._run(stream)) as parts:
            async for chunks in parts:
                yield Update(self.thread.info.fingerprint, tuple(chunks), stream.cached_tokens)
        if self._on_finished and not generation.background and not generation.delivered:
            self._on_finished(stream)

    async def score(self, scoring: Scoring) -> Scored:
        stream, windows = self.thread.open_scoring(scoring)
        async for _ in self._run(stream):
            pass
        return Scored(self.thread.info.fingerprint, tuple(window.scores for window in windows))

    def run_batch(self, streams: list[Stream]) -> None:
        """Admits requests together, and returns at once. The engine batches their steps."""
        self.thread.admit(streams)

    def stats(self) -> dict[str, int]:
        scheduler = self.thread.engine.scheduler
        return asdict(self.thread.engine.counters) | {
            "running_rows": scheduler.num_running,
            "used_blocks": scheduler.num_blocks - scheduler.num_free_blocks,
        }

    async def _run(self, stream: Stream) -> AsyncGenerator[list[Chunk], None]:
        try:
            if self._batcher:
                await self._batcher(stream)
            else:
                self.run_batch([stream])
            async for chunks in stream.read():
                yield chunks
        finally:
            self.thread.close(stream)
