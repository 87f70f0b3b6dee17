"""Runs the flows and the services in this process, for `LLM`, `--local` and Ray Data's actors.

They have an event loop of their own, so that any thread can call them, in a notebook too.
"""

import asyncio
import atexit
import os
import queue
import threading
import warnings
from collections import abc
from collections.abc import Callable, Coroutine, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import aclosing, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

from gpt2_serve.core.complete import Completion
from gpt2_serve.core.embed import EmbedFlow, Floats, HiddenStatesFlow
from gpt2_serve.core.recipe import EMBEDDING_MODEL, Recipe
from gpt2_serve.core.registry import Flows, Registry, embed_texts
from gpt2_serve.core.requests import ChatBody, CompletionBody, EmbedBody, ScoreBody
from gpt2_serve.errors import Unavailable
from gpt2_serve.machine import heap
from gpt2_serve.machine.home import provide_cache
from gpt2_serve.machine.shortage import naming_shortages
from gpt2_serve.messages import Caller
from gpt2_serve.models.catalog import Catalog
from gpt2_serve.models.model_files import IN_MEMORY
from gpt2_serve.models.spec import pinned
from gpt2_serve.models.stamps import Stamps, stamp
from gpt2_serve.results import Answer, Choice, TextScore
from gpt2_serve.services.cache import Cache
from gpt2_serve.services.embedder import Embedder
from gpt2_serve.services.generator.generator import Generator
from gpt2_serve.services.generator.given import objects_in, open_given
from gpt2_serve.services.generator.load import OpenedModel
from gpt2_serve.services.generator.model_pool import ModelPool
from gpt2_serve.services.generator.sources import Sources
from gpt2_serve.services.tokenizer import Tokenizers
from gpt2_serve.settings import Settings, load_settings, missing_model_warnings

Result = TypeVar("Result")

CLOSED = "This LLM is closed. Make a new one."
FORKED = "This model was loaded before a fork. Load one in each process, or use threads."

# A server has these limits to protect its other clients. Here, inputs come in small batches anyway.
_LIFTED = (
    *("max_body_bytes", "max_texts", "max_computed_tokens", "max_detailed_tokens", "max_logprob_entries"),
    *("max_waiting_rows", "max_waiting_tokens", "max_messages", "max_hidden_values"),
)
MAX_CHOICES = 100_000  # of one prompt: each is a sequence in memory until all have ended
_FIRST_PID = os.getpid()


class LocalServices:
    """Holds the services beside the generator. Embedding needs no generator, so one is joined later."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.catalog = Catalog(settings)
        self._cache = Cache(settings)
        self._tokenizer: Tokenizers | None = None
        card = settings.device if settings.device.startswith("cuda:") else True
        self.embedder = Embedder(
            settings, on_gpu=settings.gpus_per_embedder > 0 and card, threads=settings.threads
        )
        self.embed = EmbedFlow(settings, self.embedder, self._cache if settings.cache_bytes else None)

    def registry(self, pool: ModelPool, generator: Callable[[str], Generator] | None = None) -> Registry:
        """Joins a pool's models, each behind a plain `Generator` unless another way is given."""
        self._tokenizer = Tokenizers(self._settings, pool.default.vocabulary)
        self.catalog.follow(pool.set_model, pool.remove_model)
        generator = generator or partial(Generator, pool)
        return Registry(self.catalog, self._tokenizer.of, generator, self._cache, self.embedder)

    def close(self) -> None:
        self.embedder.close()
        self.catalog.close()
        if self._tokenizer:
            self._tokenizer.close()


def local_settings(keywords: Mapping[str, Any]) -> Settings:
    """Returns the settings for one process: the keywords', then the environment's, less a server's limits."""
    given = {name: os.fspath(v) if isinstance(v, os.PathLike) else v for name, v in keywords.items()}
    settings = load_settings({"cache_bytes": 0}, given)
    choices = max(settings.max_choices, MAX_CHOICES)
    return settings.model_copy(update=dict.fromkeys(_LIFTED, 2**62) | {"max_choices": choices})


def _safely_after_fork(load: Callable[[], Result]) -> Result:
    """The thread that forked waits for ever for its OpenMP threads, so a child loads on a new one."""
    if os.getpid() == _FIRST_PID:
        return load()
    with ThreadPoolExecutor(1, "load") as thread:
        return thread.submit(load).result()


def pieces_of(start: Callable[[Callable[[str], object]], Future[None]]) -> abc.Generator[str, None, None]:
    """Starts a stream as `Runtime.forward` does, and iterates over its text. Dropping that stops the work."""

    def pieces() -> abc.Generator[str, None, None]:
        made: queue.SimpleQueue[str] = queue.SimpleQueue()
        work = start(made.put)
        try:
            yield ""
            yield from iter(made.get, "")
            work.result()
        finally:
            work.cancel()

    next(started := pieces())
    return started


class BatchLimits(NamedTuple):
    """What the engine runs at once."""

    sequences: int
    step_tokens: int


class Runtime:
    @naming_shortages()
    def __init__(self, keywords: Mapping[str, Any]) -> None:
        """Takes settings, which win over their variables. It loads no model, but for one in memory.

        `model` may be a module, or a state dict with `config`, and `tokenizer` one of transformers'.
        """
        objects = objects_in(keywords)
        named = {name: value for name, value in keywords.items() if name != "config"}
        settings = local_settings(named | dict.fromkeys(objects, IN_MEMORY))
        provide_cache()
        # The default model's files are all found at once, so it needs no pinning by itself.
        self._start(pinned(settings) if settings.models else settings, Stamps())
        if objects:  # which the program may change at any time
            with self._closing_on_failure():
                model, tokenizer, known = objects.get("model"), objects.get("tokenizer"), self._sources.known
                opened = open_given(self.settings, model, tokenizer, keywords.get("config"), known)
                self._load(opened)
                opened.weights.forget_memory()

    @classmethod
    @naming_shortages()
    def from_recipe(cls, recipe: Recipe) -> Self:
        """Loads the default model. Raises StartupError if the results would not be the first runtime's."""
        provide_cache()
        runtime = cls.__new__(cls)
        runtime._start(recipe.settings(), recipe.stamps())
        with runtime._closing_on_failure():
            recipe.check(runtime._load().default_info.fingerprint)
        return runtime

    def _start(self, settings: Settings, stamps: Stamps) -> None:
        self.settings, self._stamps, self._sources = settings, stamps, Sources(stamps)
        self._services: LocalServices | None = LocalServices(settings)
        self._catalog = self._services.catalog
        self._pool: ModelPool | None = None
        self._models: Registry | None = None
        self.batch_limits = BatchLimits(1, 1)  # until a model is loaded
        self._pid = os.getpid()
        self._loading = threading.Lock()
        self._submitting = threading.RLock()
        self._closed = False
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._thread = threading.Thread(target=self._run_loop, name="flows", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:
            self._loop.close()
            raise
        atexit.register(self.close)

    @property
    def services(self) -> LocalServices:
        return self._if_open(self._services)

    @property
    def pool(self) -> ModelPool:
        """The first use loads the default model, on the caller's thread."""
        return self._load()

    @property
    def models(self) -> Registry:
        """As `pool`."""
        self._load()
        return self._if_open(self._models)

    def flows(self, model: str | None = None) -> Flows:
        """Returns a model's flows, which keep to the first version that they see."""
        models = self.models
        if model and self.settings.model_dir:
            self.run(models.catalog.look, model)
        return models.resolve(model)

    def recipe(self) -> Recipe:
        """Raises TypeError if anything came from memory. A forked child may call it on a loaded runtime."""
        return Recipe.of(self._pool or self._load(), self._catalog, self._stamps)

    def complete(self, body: CompletionBody | ChatBody) -> Future[Answer[Choice]]:
        """Starts a completion or a chat. Like `score` and `embed`, it first loads the model if need be."""

        async def answer(flows: Flows) -> Answer[Choice]:
            return await (await flows.start(body, Caller())).answer()

        return self.submit(self.models.run, body.model, answer)

    def score(self, body: ScoreBody, flows: Flows | None = None) -> Future[Answer[TextScore]]:
        """With `flows`, it runs on their version of the model."""

        async def answer(flows: Flows) -> Answer[TextScore]:
            scored = await flows.score.run(body, Caller())
            return Answer(await scored.results(), scored.fingerprint)

        return self.submit(answer, flows) if flows else self.submit(self.models.run, body.model, answer)

    def embed(
        self, body: EmbedBody, first_index: int = 0, flow: EmbedFlow | HiddenStatesFlow | None = None
    ) -> Future[Answer[Floats]]:
        """Errors count the texts from `first_index`. `flow` is one that `embed_flow` has given."""

        async def answer(flow: EmbedFlow | HiddenStatesFlow) -> Answer[Floats]:
            embedded = await embed_texts(body, flow, Caller(), first_index)
            return Answer(embedded.texts, embedded.fingerprint)

        return self.submit(answer, flow or self.embed_flow(body, self.flows))

    def start(self, body: CompletionBody | ChatBody) -> Completion:
        """Checks a request against the model, and generates nothing yet. `forward` runs a streamed one."""
        return self.run(self.flows(body.model).start, body, Caller())

    def fingerprint(self, embeds: bool) -> str:
        """Loads the embedding model, or else the default GPT-2, and returns its fingerprint."""
        if embeds:
            return self.run(self.services.embedder.load).fingerprint
        return self.run(self.flows().load).fingerprint

    def embed_flow(self, body: EmbedBody, flows: Callable[[str], Flows]) -> EmbedFlow | HiddenStatesFlow:
        """Returns the flow for `embed_texts`. A bad body is refused before any model is loaded."""
        name = body.gpt2_name(self.services.catalog)
        if name is None:
            body.decode(self.settings)
            if EMBEDDING_MODEL not in self._stamps.noted:
                self._stamps.note(EMBEDDING_MODEL, stamp(self.settings.embedding_model))
            return self.services.embed
        body.decode_for_gpt2()
        return flows(name).hidden_states

    def submit(self, work: Callable[..., Coroutine[Any, Any, Result]], *arguments: Any) -> Future[Result]:
        """Starts a coroutine on the loop. Cancelling the future cancels it, and closing fails it."""
        self._if_open(self)  # first with no lock, which a fork may have copied while it was held
        with self._submitting:
            self._if_open(self)
            return asyncio.run_coroutine_threadsafe(self._unless_closed(work, arguments), self._loop)

    def run(self, work: Callable[..., Coroutine[Any, Any, Result]], *arguments: Any) -> Result:
        """Runs a coroutine on the loop, and waits for it. Ctrl-C cancels it."""
        future = self.submit(work, *arguments)
        try:
            return future.result()
        finally:
            future.cancel()

    def call_soon(self, work: Callable[..., object], *arguments: Any) -> None:
        """Makes a call on the loop, before any work that is submitted later, unless that has closed."""
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(work, *arguments)

    def forward(self, completion: Completion, put: Callable[[str], object]) -> Future[None]:
        """Runs a streamed completion. Another thread gives `put` each piece of text, then an empty one."""

        async def each_piece() -> None:
            async with aclosing(completion.updates) as updates:
                async for update in updates:
                    if text := "".join(chunk.text for chunk in update.chunks):
                        put(text)

        work = self.submit(each_piece)
        work.add_done_callback(lambda _: put(""))
        return work

    def begin_closing(self) -> None:
        """Ends the calls in progress, and lets the threads end. Any thread may call it, the loop's too."""
        if os.getpid() != self._pid:
            return
        with self._submitting:
            if not self._closed:
                self._closed = True
                self._loop.call_soon_threadsafe(self._stopping.set)

    def close(self) -> None:
        """Returns once the threads have ended and the models' memory is free."""
        if os.getpid() == self._pid:
            self.begin_closing()
            self._thread.join()

    def _load(self, given: OpenedModel | None = None) -> ModelPool:
        """Returns the pool. The first call makes it, with the default model."""
        self._if_open(self)
        if self._models and (pool := self._pool):
            return pool
        with self._loading:
            if not self._models:
                services = self.services
                load = partial(ModelPool, self.settings, serving=False, sources=self._sources, given=given)
                self._pool = pool = _safely_after_fork(load)
                self._models = services.registry(pool)
                if self.settings.model_dir:
                    self.submit(self._catalog.watch)
                scheduler = pool.default.engine.scheduler
                self.batch_limits = BatchLimits(scheduler.max_rows, scheduler.max_step_tokens)
                for warning in (*pool.default_info.warnings, *missing_model_warnings(self.settings)):
                    warnings.warn(warning, RuntimeWarning, stacklevel=5 if given else 6)
            return self._if_open(self._pool)

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _if_open(self, part: Result | None) -> Result:
        if os.getpid() != self._pid:
            raise Unavailable(FORKED)
        if self._closed or part is None:
            raise Unavailable(CLOSED)
        return part

    async def _unless_closed(
        self, work: Callable[..., Coroutine[Any, Any, Result]], arguments: Any
    ) -> Result:
        try:
            return await work(*arguments)
        except asyncio.CancelledError:
            if self._closed and (task := asyncio.current_task()):
                task.add_done_callback(asyncio.Task.exception)  # its caller may have cancelled it, and left
                raise Unavailable(CLOSED) from None
            raise

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._until_closed())
        self._services = self._pool = self._models = None
        heap.trim()
        atexit.unregister(self.close)

    async def _until_closed(self) -> None:
        await self._stopping.wait()
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        # The services' threads report to the loop, so they end before it does.
        with self._loading:
            if self._pool:
                self._pool.stop()
        if self._services:
            self._services.close()
