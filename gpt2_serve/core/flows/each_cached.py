"""The cache as scores and embeddings use it: one entry for each text."""

import hashlib
import pickle
from collections.abc import Awaitable, Callable, Sequence
from typing import Literal, TypeVar

from gpt2_serve.core.caller import Caller
from gpt2_serve.services.interface import CacheService

CacheStatus = Literal["HIT", "MISS", "BYPASS"]

Item = TypeVar("Item")
Result = TypeVar("Result")


def cache_keys(shared: object, items: Sequence[object]) -> list[str]:
    """One for each item. Dataclasses' reprs name every field, so a new option cannot be left out."""
    prefix = hashlib.sha256(repr(shared).encode()).digest()
    return [hashlib.sha256(prefix + repr(item).encode()).hexdigest() for item in items]


async def each_cached(
    cache: CacheService | None,
    caller: Caller,
    identity: object,
    items: Sequence[Item],
    compute: Callable[[list[Item]], Awaitable[list[Result]]],
) -> tuple[CacheStatus, list[Result]]:
    """Computes the distinct items that the cache lacks, and returns every item's result in order.

    `identity` is all that a result depends on beside its item: the fingerprint, and the options.
    """
    keys = cache_keys((caller.owner, identity), items)
    distinct = dict(zip(keys, items, strict=True))
    results: dict[str, Result] = {}
    if cache and caller.read_cache:
        found = zip(distinct, await cache.get(list(distinct)), strict=True)
        results = {key: pickle.loads(value) for key, value in found if value}
    missing = [key for key in distinct if key not in results]
    if missing:
        results |= zip(missing, await compute([distinct[key] for key in missing]), strict=True)
        if cache and caller.write_cache:
            await cache.put({key: pickle.dumps(results[key]) for key in missing})
    return "BYPASS" if not cache else "MISS" if missing else "HIT", [results[key] for key in keys]
