"""Names the GPT-2s that queued work was accepted for, and finds them among those that are served now.

Work is stored under a key: "generator:", and then for each model the digest of its files. On a server of
several, "=" and any name that was asked for follow, and commas part the models of a batch's lines.
A digest is not the fingerprint, since the next release, or another device, may finish the work.
"""

import asyncio
import contextlib
import contextvars
import math
import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gpt2_serve.core.registry import Flows, Registry
from gpt2_serve.errors import ModelChanged, ModelNotFound, ModelUnavailable, check_limit, quote
from gpt2_serve.jobs.records import NotServed
from gpt2_serve.messages import ModelInfo
from gpt2_serve.services.single_flight import SingleFlight

KIND = "generator:"
DEFAULT = ""  # the name of work that names no model, or that a server of one model accepted
MAX_BATCH_MODELS = 16  # so that a key fits in the database's index
# A model that has not been loaded is opened to be hashed, so its digest is kept for a while.
NAMED_LIFETIME_S, OTHER_LIFETIME_S = 60, 3600
SEARCH_WAIT_S = 1.0  # for the other models to be hashed. After that, work is said to be waiting


async def key_for(models: Registry, asked: Iterable[str | None]) -> str:
    """Returns the key for requests that name these models. A name that is not served fails when it runs."""
    served: dict[str | None, Flows] = {}
    for name in asked:
        with contextlib.suppress(ModelNotFound):
            await models.catalog.settle(name)
            served[name] = models.resolve(name)
    return await key_of(models, served or {None: models.resolve(None)})


async def key_of(models: Registry, served: Mapping[str | None, Flows]) -> str:
    """Returns the key for these flows, which are given by the names that were asked for."""
    chosen = {
        name if name and models.catalog.has_others else DEFAULT: flows for name, flows in served.items()
    }
    check_limit("The number of models in the file", len(chosen), MAX_BATCH_MODELS, "input_file_id")
    parts = []
    for name, flows in sorted(chosen.items()):
        digest = (await flows.generator.describe()).model_digest
        parts.append(f"{digest}={name}" if name else digest)
    return KIND + ",".join(parts)


def digests_in(key: str) -> dict[str, str]:
    """Returns each model's digest, by the name that it was accepted under."""
    parts = (part.partition("=") for part in key.removeprefix(KIND).split(","))
    return {name: digest for digest, _, name in parts}


class _Hashed(NamedTuple):
    asked_at: float
    digest: str | None  # None for a model that cannot be opened


class ModelFinder:
    def __init__(self, models: Registry) -> None:
        self._models = models
        self._hashed: dict[str, _Hashed] = {}  # by name
        self._names: dict[str | None, str] = {}  # by digest, as the last search found them
        self._hashing: SingleFlight[ModelInfo] = SingleFlight()
        self._search: asyncio.Task[None] | None = None
        models.catalog.follow(self.forget, self.forget)

    async def find(self, name: str, digest: str) -> Flows | None:
        """Returns the model of that name if it has those files, or else any that has, or else None.

        One of the setting `models` that has the name, but cannot be loaded, is a last resort: the work then
        fails with the cause. A folder in `model_dir` that cannot be loaded has changed, so its work waits.
        """
        named, found = await self._hashed_flows(name, NAMED_LIFETIME_S)
        if found == digest:
            return named
        if other := await self._with_digest(digest):
            return other
        if not self._search or self._search.done():
            self._search = asyncio.create_task(self._hash_all(), context=contextvars.Context())
        ended, _ = await asyncio.wait([self._search], timeout=SEARCH_WAIT_S)
        for search in ended:
            search.result()
        is_broken = named and named.listed and not (found or named.listed.stamp)
        return await self._with_digest(digest) or (named if is_broken and ended else None)

    async def for_request(self, key: str, asked: str | None, is_line: bool) -> tuple[Flows | None, str]:
        """Returns the model for one request, and the digest that it must have."""
        digests = digests_in(key)
        name = (asked if asked and asked in digests else DEFAULT) if is_line else next(iter(digests))
        unknown = ModelNotFound(f"The model {quote(asked)} was not served when the batch was made.", "model")
        if name not in digests:
            raise unknown
        flows = await self.find(name, digests[name])
        if (
            flows
            and name == DEFAULT
            and self._models.resolve(asked).name not in (flows.name, self._models.default_name)
        ):
            raise unknown
        return flows, digests[name]

    def absence(self, name: str) -> NotServed:
        """Says why `find` has found nothing."""
        try:
            self._models.resolve(name or None)
        except ModelNotFound:
            return NotServed(f"The model {quote(name)} has been removed")
        return NotServed(f"The model {quote(name)} has changed" if name else "The default model has changed")

    def forget(self, name: str, *_: object) -> None:
        self._hashed.pop(name, None)

    async def _with_digest(self, digest: str) -> Flows | None:
        if digest not in self._names:
            return None
        flows, found = await self._hashed_flows(self._names[digest], OTHER_LIFETIME_S)
        return flows if found == digest else None

    async def _hash_all(self) -> None:
        """Opens each model that has no digest yet, the newest first. All waiting work shares the search."""
        catalog = self._models.catalog
        names: dict[str | None, str] = {}
        for name in sorted(
            catalog.names, key=lambda name: -each.changed_at if (each := catalog.get(name)) else -math.inf
        ):
            if not self._is_known(name, OTHER_LIFETIME_S):
                await self._hashed_flows(name, OTHER_LIFETIME_S)
            if hashed := self._hashed.get(name):
                self._names[hashed.digest] = names.setdefault(hashed.digest, name)
        self._names = names

    async def _hashed_flows(self, asked: str, lifetime_s: float) -> tuple[Flows | None, str | None]:
        """Returns a model's flows and its digest, unless it is not served."""
        await self._models.catalog.look(asked)
        try:
            flows = self._models.resolve(asked or None)
        except ModelNotFound:
            return None, None
        if self._is_known(flows.name, lifetime_s):
            return flows, self._hashed[flows.name].digest
        asked_at, digest = time.monotonic(), None
        with contextlib.suppress(ModelUnavailable, ModelChanged):
            digest = (
                await self._hashing.run((flows.name, flows.listed), flows.generator.describe)
            ).model_digest
        if self._models.catalog.get(flows.name) is flows.listed:
            self._hashed[flows.name] = _Hashed(asked_at, digest)
        return flows, digest

    def _is_known(self, name: str, lifetime_s: float) -> bool:
        """The default model has been loaded, so it costs nothing to ask about each time."""
        hashed, listed = self._hashed.get(name), self._models.catalog.get(name)
        if not hashed or not listed or listed.outdates(hashed.asked_at):
            return False
        return time.monotonic() < hashed.asked_at + (lifetime_s if hashed.digest else NAMED_LIFETIME_S)
