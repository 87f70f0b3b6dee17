"""The queue as its routes see it, and the loops that run behind it."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Concatenate, ParamSpec, TypeVar
from weakref import WeakValueDictionary

from gpt2_serve.errors import Unavailable
from gpt2_serve.jobs.housekeeper import Housekeeper
from gpt2_serve.jobs.lines import named_models
from gpt2_serve.jobs.records import (
    Backlog,
    NewBatch,
    NewFile,
    NewPrompt,
    Page,
    StoredBatch,
    StoredFile,
    StoredPrompt,
    Work,
)
from gpt2_serve.jobs.runner import POLL_S, Executor, Runner
from gpt2_serve.jobs.store import batches, files, prompts, work
from gpt2_serve.jobs.store.database import Database, Transaction
from gpt2_serve.messages import Caller

P = ParamSpec("P")
R = TypeVar("R")
Stored = TypeVar("Stored", StoredPrompt, StoredBatch)


SLOW_FAILURE_S = 1.0


class CallerThreads:
    """Runs callers' transactions. When a transaction times out, those waiting for a thread fail with it.

    Each would otherwise take its own turn to wait for a locked database, and the last would wait for minutes.
    """

    def __init__(self, count: int, name: str) -> None:
        self._threads = ThreadPoolExecutor(count, name)
        self._timed_out = (0.0, "")  # when, and with what message

    async def run(self, transaction: Callable[[], R]) -> R:
        return await asyncio.wrap_future(self._threads.submit(self._run, transaction, time.monotonic()))

    def _run(self, transaction: Callable[[], R], asked: float) -> R:
        when, message = self._timed_out
        if asked < when:
            raise Unavailable(message)
        began = time.monotonic()
        try:
            return transaction()
        except Unavailable as error:
            if time.monotonic() - began >= SLOW_FAILURE_S:
                self._timed_out = time.monotonic(), error.message
            raise


class Queue:
    """Every operation is safe to repeat, and raises Unavailable while the database is."""

    def __init__(self, database: Database, models: Sequence[Executor]) -> None:
        self._database = database
        # Callers have threads of their own, so that a crowd cannot make a runner miss its renewals.
        self._readers = CallerThreads(4, "queue-read")
        self._writers = CallerThreads(2, "queue-write")
        self._unserved: dict[str, str] = {}  # why no runner here can take a key's work
        self._runners = {
            model.kind: Runner(database, model, self._settled, self._unserved) for model in models
        }
        self._housekeeper = Housekeeper(database, self._wake_runners, self._unserved)
        self._watched: WeakValueDictionary[str, asyncio.Event] = WeakValueDictionary()
        self._loops: list[asyncio.Task[None]] = []

    def start(self) -> None:
        loops = [
            self._housekeeper.run(),
            self._housekeeper.purge(),
            *(r.run() for r in self._runners.values()),
        ]
        self._loops = [asyncio.create_task(loop) for loop in loops]

    async def stop(self) -> None:
        for loop in self._loops:
            loop.cancel()
        await asyncio.gather(*self._loops, return_exceptions=True)
        for runner in self._runners.values():
            with contextlib.suppress(Unavailable):
                await runner.hand_back()

    async def backlog(self, owner: str | None) -> Backlog:
        return await self._read(work.backlog, owner)

    async def add_prompt(self, caller: Caller, prompt: NewPrompt) -> str:
        prompt_id = await self._write(prompts.add, caller, prompt)
        self._wake_runners(prompt.model)
        return prompt_id

    async def prompt(self, owner: str, prompt_id: str, wait_s: float) -> StoredPrompt:
        clock = asyncio.get_running_loop().time
        deadline = clock() + wait_s
        while True:
            settled = self._watched.setdefault(prompt_id, asyncio.Event())
            prompt = await self._read(prompts.find, owner, prompt_id)
            if prompt.result is not None or clock() >= deadline:
                return self._explained(prompt)
            with contextlib.suppress(TimeoutError):  # another replica may be the one to finish it
                await asyncio.wait_for(settled.wait(), min(POLL_S, deadline - clock()))

    async def prompts(self, owner: str, after: str | None, limit: int) -> Page[StoredPrompt]:
        page = await self._read(prompts.page, owner, after, limit)
        return Page(list(map(self._explained, page.records)), page.has_more)

    async def remove_prompt(self, owner: str, prompt_id: str) -> None:
        await self._write(prompts.remove, owner, prompt_id)

    async def begin_upload(self, owner: str, file: NewFile) -> None:
        await self._write(files.begin_upload, owner, file)

    async def upload_chunk(self, file_id: str, number: int, data: bytes) -> None:
        await self._write(files.upload_chunk, file_id, number, data)

    async def end_upload(self, file_id: str, lifetime_s: float) -> StoredFile:
        return await self._write(files.end_upload, file_id, lifetime_s)

    async def abandon_upload(self, file_id: str) -> None:
        await self._write(files.discard, file_id)

    async def file(self, owner: str, file_id: str) -> StoredFile:
        return await self._read(files.find, owner, file_id)

    async def files(
        self, owner: str, after: str | None, limit: int, newest_first: bool, purpose: str | None
    ) -> Page[StoredFile]:
        return await self._read(files.page, owner, after, limit, newest_first, purpose)

    async def chunk(self, file_id: str, number: int) -> bytes:
        return await self._read(files.chunk, file_id, number)

    async def models_in_file(self, owner: str, file_id: str) -> set[str | None]:
        """Returns the models that an input file's lines name, and None if any names none."""
        file = await self.file(owner, file_id)
        numbers = range(file.chunks if file.purpose == "batch" else 0)
        chunks = (self._database.read(files.chunk, file_id, number) for number in numbers)
        return await asyncio.to_thread(named_models, chunks)

    async def remove_file(self, owner: str, file_id: str) -> None:
        await self._write(files.remove, owner, file_id)

    async def create_batch(self, caller: Caller, batch: NewBatch) -> StoredBatch:
        created = await self._write(batches.create, caller, batch)
        self._housekeeper.wake.set()
        return created

    async def batch(self, owner: str, batch_id: str) -> StoredBatch:
        return self._explained(await self._read(batches.find, owner, batch_id))

    async def batches(self, owner: str, after: str | None, limit: int) -> Page[StoredBatch]:
        page = await self._read(batches.page, owner, after, limit)
        return Page(list(map(self._explained, page.records)), page.has_more)

    async def cancel_batch(self, owner: str, batch_id: str) -> StoredBatch:
        cancelled = await self._write(batches.cancel, owner, batch_id)
        self._housekeeper.wake.set()
        return cancelled

    async def _read(self, step: Callable[Concatenate[Transaction, P], R], *args: P.args, **kw: P.kwargs) -> R:
        return await self._readers.run(lambda: self._database.read(step, *args, **kw))

    async def _write(
        self, step: Callable[Concatenate[Transaction, P], R], *args: P.args, **kw: P.kwargs
    ) -> R:
        return await self._writers.run(lambda: self._database.write(step, *args, **kw))

    def _explained(self, record: Stored) -> Stored:
        return replace(record, why_waiting=self._unserved.get(record.model or ""))

    def _wake_runners(self, model: str | None = None) -> None:
        for kind, runner in self._runners.items():
            if model is None or model.startswith(kind):
                runner.wake.set()

    def _settled(self, requests: list[Work]) -> None:
        for request in requests:
            if request.prompt_id and (watcher := self._watched.pop(request.prompt_id, None)):
                watcher.set()
        if any(request.prompt_id is None for request in requests) and not any(
            runner.busy for runner in self._runners.values()
        ):
            self._housekeeper.wake.set()  # a batch has probably ended
