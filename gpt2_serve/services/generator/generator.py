"""The generator service: runs one model's completions, scores and hidden states on the engine's thread."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, aclosing

from gpt2_serve.errors import ReplicaBroken
from gpt2_serve.messages import (
    Chunk,
    Generation,
    ModelInfo,
    ModelStatus,
    ScoreQuery,
    States,
    StatesQuery,
    Update,
    WindowScores,
)
from gpt2_serve.sampling_params import Constraint
from gpt2_serve.services.generator.load import LoadedModel
from gpt2_serve.services.generator.model_pool import ModelPool
from gpt2_serve.services.generator.stream import Stream


class Generator:
    def __init__(
        self,
        pool: ModelPool,
        name: str | None = None,
        batcher: Callable[[Stream], Awaitable[object]] | None = None,
        on_finished: Callable[[str, Stream], None] | None = None,
    ) -> None:
        """Serves the named model, or the default. `on_finished` hears of each live completion."""
        self.pool, self._name = pool, name or pool.default_name
        self._batcher = batcher
        self._on_finished = on_finished

    @property
    def tokenizer_digest(self) -> str:
        info = self.pool.known_info(self._name)
        return info.tokenizer_digest if info else ""

    async def info(self, background: bool = False) -> ModelInfo:
        return await self.pool.info(self._name, background)

    async def describe(self, constraint: Constraint | None = None, owner: str = "") -> ModelInfo:
        return await self.pool.describe(self._name, constraint, owner)

    async def num_replicas(self) -> int:
        return 0 if self.pool.thread.failure else 1

    async def statuses(self) -> dict[str, ModelStatus]:
        return self.pool.statuses()

    async def ping(self) -> None:
        if self.pool.thread.failure:
            raise ReplicaBroken(self.pool.thread.failure)

    async def generate(self, generation: Generation, incremental: bool) -> AsyncGenerator[Update, None]:
        params, lengths = generation.params, [len(prompt.ids) for prompt in generation.prompts]
        tokens = sum(length + params.num_rows * params.most_tokens(length) for length in lengths)
        async with self._using(generation, tokens, bool(generation.delivered)) as model:
            grammar = None
            if constraint := params.constraint:
                grammar = await self.pool.compile(
                    model.info, model.vocabulary, constraint, generation.cache_salt
                )
            stream = model.open(generation, incremental, grammar)
            async with aclosing(self._run(stream)) as parts:
                async for chunks in parts:
                    yield Update(model.info.fingerprint, tuple(chunks), stream.cached_tokens)
        if self._on_finished and not generation.background and not generation.delivered:
            self._on_finished(self._name, stream)

    async def score(self, scoring: ScoreQuery) -> WindowScores:
        tokens = sum(len(window.ids) for window in scoring.windows)
        async with self._using(scoring, tokens, scoring.accepted) as model:
            stream, windows = model.open_scoring(scoring)
            async for _ in self._run(stream):
                pass
        return WindowScores(model.info.fingerprint, tuple(window.scores for window in windows))

    async def hidden_states(self, query: StatesQuery) -> States:
        async with self._using(query, sum(map(len, query.texts)), query.accepted) as model:
            stream, texts = model.open_states(query)
            async for _ in self._run(stream):
                pass
        return States(model.info.fingerprint, tuple(text.result for text in texts))

    def _using(
        self, request: Generation | ScoreQuery | StatesQuery, tokens: int, continues: bool
    ) -> AbstractAsyncContextManager[LoadedModel]:
        return self.pool.using(self._name, request.background, tokens, request.version, continues)

    async def _run(self, stream: Stream) -> AsyncGenerator[list[Chunk], None]:
        served = self.pool.served(self._name)
        served.follow(stream)  # since many names may share an engine
        try:
            if self._batcher:
                await self._batcher(stream)
            else:
                self.pool.thread.admit([stream])
            async for chunks in stream.read():
                yield chunks
        finally:
            served.unfollow(stream)
            self.pool.thread.close(stream)
