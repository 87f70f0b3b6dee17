"""The one completion flow: validate, look up, generate what is missing, store."""

import asyncio
import pickle
from collections.abc import AsyncGenerator, Hashable
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from gpt2_serve.core.per_text import CacheStatus, cache_keys
from gpt2_serve.core.validation import CompletionRequest, validate, with_defaults
from gpt2_serve.errors import ModelChanged
from gpt2_serve.messages import (
    Caller,
    Chunk,
    Generation,
    ModelInfo,
    Prompt,
    TokenLogprob,
    Update,
    join_chunks,
)
from gpt2_serve.results import Answer, ChatChoice, Choice, Logprobs, PromptLogprobs, RankedToken
from gpt2_serve.sampling_params import SamplingParams
from gpt2_serve.services.interface import CacheService, GeneratorService, TokenizerService
from gpt2_serve.services.single_flight import SingleFlight
from gpt2_serve.settings import Settings

Hits = dict[int, list[Chunk]]  # the finished choices of a prompt, by its index in the request


@dataclass(frozen=True)
class Completion:
    request: CompletionRequest
    cache: CacheStatus
    prompts: tuple[Prompt, ...]
    # A chunk's index is prompt * n + i. Unless streamed there is one update, of whole choices in order.
    updates: AsyncGenerator[Update, None]
    dropped_messages: int | None = None  # of a chat, so that the rest would fit

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.ids) for prompt in self.prompts)

    async def answer(self) -> Answer[Choice]:
        """Runs a completion that is not streamed."""
        (update,) = [update async for update in self.updates]
        return Answer([self.choice(chunk) for chunk in update.chunks], update.fingerprint)

    def choice(self, chunk: Chunk, is_first: bool = True) -> Choice:
        """Describes a choice, or a piece of a streamed one. Only the first piece has the prompt's ids."""
        params, with_ids = self.request.params, self.request.return_token_ids
        fields: dict[str, Any] = {
            "index": chunk.index,
            "text": chunk.text,
            "finish_reason": chunk.finish_reason,
        }
        if params.logprobs is not None:
            fields["logprobs"] = Logprobs(
                [entry.token for entry in chunk.logprobs],
                [entry.logprob for entry in chunk.logprobs],
                [_top(entry) for entry in chunk.logprobs],
                [entry.offset for entry in chunk.logprobs],
            )
        if with_ids:
            fields["token_ids"] = list(chunk.ids)
        if with_ids and is_first:
            fields["prompt_token_ids"] = list(self.prompts[chunk.index // params.n].ids)
        if params.prompt_logprobs is not None:
            fields["prompt_logprobs"] = prompt_logprobs(chunk)
        if self.dropped_messages is None:
            return Choice(**fields)
        return ChatChoice(**fields, dropped_messages=self.dropped_messages)


class CompletionFlow:
    def __init__(
        self,
        settings: Settings,
        tokenizer: TokenizerService,
        generator: GeneratorService,
        cache: CacheService | None,
        flights: SingleFlight[list[Update]],
    ) -> None:
        """Equal requests share their work through `flights`."""
        self._settings, self._name = settings, settings.names[0]
        self._tokenizer = tokenizer
        self._generator = generator
        self._cache = cache
        self._flights = flights

    async def start(self, request: CompletionRequest, caller: Caller) -> Completion:
        """Raises if the request is invalid. Generation starts when the first update is awaited."""
        info = await self._generator.info()
        request = with_defaults(request, info)
        generation, _ = await validate(request, info, self._settings, self._tokenizer, caller.entropy)
        cache = self._cache if request.cacheable else None
        keys = self._keys(caller, info.fingerprint, generation)

        hits: Hits = {}
        if cache and caller.read_cache:
            for i, found in enumerate(await cache.get(keys)):
                if found:
                    hits[i] = pickle.loads(found)
                    await asyncio.sleep(0)  # with log-probabilities, all of them take a second
        store = cache if caller.write_cache else None
        updates = self._updates(generation, caller, info, hits, request.stream, store)
        if len(hits) == len(keys):
            return Completion(request, "HIT", generation.prompts, updates)
        if request.cacheable and caller.read_cache and not request.stream:
            updates = self._shared((caller.background, *keys), updates)
        return Completion(request, "MISS" if cache else "BYPASS", generation.prompts, updates)

    async def _updates(
        self,
        generation: Generation,
        caller: Caller,
        info: ModelInfo,
        hits: Hits,
        incremental: bool,
        store: CacheService | None,
    ) -> AsyncGenerator[Update, None]:
        params = generation.params
        # Hits wait for the generator's first update, so that a refusal comes before any text.
        ready = [replace(c, index=i * params.n + c.index) for i, choices in hits.items() for c in choices]
        missing = [i for i in range(len(generation.prompts)) if i not in hits]
        cached_tokens = sum(len(generation.prompts[i].ids) for i in hits)
        if not missing:
            yield Update(info.fingerprint, tuple(ready), cached_tokens)
            return

        prompts = tuple(generation.prompts[i] for i in missing)
        rest = replace(generation, prompts=prompts, background=caller.background, cache_salt=caller.owner)
        unfinished = len(missing) * params.n
        seen: list[Chunk] = []
        async with aclosing(self._generator.generate(rest, incremental)) as updates:
            async for update in updates:
                if hits and update.fingerprint != info.fingerprint:  # as on another kind of device
                    raise ModelChanged(f"The model {self._name} changed during the request. Send it again.")
                chunks = _best(update.chunks, params)
                unfinished -= sum(chunk.finish_reason is not None for chunk in chunks)
                if store:
                    seen += chunks
                    if not unfinished:  # before the last text is sent, so that a repeat of it is a hit
                        keys = self._keys(caller, update.fingerprint, rest)
                        await store.put(await _entries(keys, join_chunks(seen), params.n))
                for chunk in chunks:
                    prompt, choice = divmod(chunk.index, params.n)
                    ready.append(replace(chunk, index=missing[prompt] * params.n + choice))
                ready.sort(key=lambda chunk: chunk.index)
                yield Update(update.fingerprint, tuple(ready), cached_tokens + update.cached_tokens)
                ready = []

    async def _shared(
        self, key: Hashable, updates: AsyncGenerator[Update, None]
    ) -> AsyncGenerator[Update, None]:
        async def collect() -> list[Update]:
            return [update async for update in updates]

        for update in await self._flights.run(key, collect):
            yield update

    def _keys(self, caller: Caller, fingerprint: str, generation: Generation) -> list[str]:
        return cache_keys((caller.owner, self._name, fingerprint, generation.params), generation.prompts)


async def _entries(keys: list[str], choices: list[Chunk], n: int) -> dict[str, bytes]:
    renumbered = [replace(choice, index=choice.index % n) for choice in choices]
    entries = {}
    for i, key in enumerate(keys):
        entries[key] = pickle.dumps(renumbered[i * n : (i + 1) * n])
        await asyncio.sleep(0)
    return entries


def _best(chunks: tuple[Chunk, ...], params: SamplingParams) -> list[Chunk]:
    """Keeps each prompt's n candidates of highest log-probability per token. They arrive whole."""
    if not params.ranked:
        return list(chunks)
    kept: list[Chunk] = []
    for start in range(0, len(chunks), params.num_candidates):
        candidates = chunks[start : start + params.num_candidates]
        kept += sorted(candidates, key=lambda c: -c.total_logprob / max(c.num_tokens, 1))[: params.n]
    return [replace(chunk, index=i) for i, chunk in enumerate(kept)]


def _top(entry: TokenLogprob) -> dict[str, float] | None:
    if entry.logprob is None:
        return None
    return {name: logprob for _, name, logprob in entry.top} | {entry.token: entry.logprob}


def _ranked(entry: TokenLogprob) -> dict[str, RankedToken] | None:
    if entry.logprob is None:
        return None
    tokens = [(entry.rank, (entry.id, entry.token, entry.logprob)), *enumerate(entry.top, 1)]
    return {
        str(i): {"logprob": logprob, "rank": rank, "decoded_token": name}
        for rank, (i, name, logprob) in tokens
    }


def prompt_logprobs(chunk: Chunk) -> PromptLogprobs:
    return list(map(_ranked, chunk.prompt_logprobs))
