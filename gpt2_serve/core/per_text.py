"""What scoring and embedding share: inputs and layers, a cache entry for each text, and requests in parts.

The parts keep a generator busy, while it never holds much of one request.
"""

import asyncio
import hashlib
import pickle
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from typing import Any, Literal, TypeVar

import numpy as np
from more_itertools import constrained_batches
from numpy.typing import NDArray

from gpt2_serve.errors import InvalidRequest, ModelChanged, check_ids, quote
from gpt2_serve.messages import Caller, ModelInfo
from gpt2_serve.services.interface import CacheService

CacheStatus = Literal["HIT", "MISS", "BYPASS"]

PART_TOKENS, PART_SEQUENCES, PARTS_AT_ONCE = 16_384, 256, 2

Item = TypeVar("Item")
Result = TypeVar("Result")


def given_ids(ids: Sequence[int], info: ModelInfo, param: str) -> NDArray[np.int32]:
    check_ids(ids, info.vocab_size, param)
    return np.array(ids, np.int32)


def layer_number(layer: int, info: ModelInfo, name: str) -> int:
    """Returns a layer's number from 0, or refuses one that the model of this name lacks."""
    count = info.num_layers + 1
    if not -count <= layer < count:
        raise InvalidRequest(
            f"layer must be from {-count} to {count - 1} for {name}, but is {quote(layer)}.", "layer"
        )
    return layer % count


async def in_parts(
    items: Iterable[Item],
    num_tokens: Callable[[Item], int],
    send: Callable[[tuple[Item, ...], bool], Coroutine[Any, Any, tuple[str, Sequence[Result]]]],
    fingerprint: str,
) -> list[Result]:
    """Returns each item's result, in order. All must come from the model with that fingerprint.

    `send` takes a part, and whether an earlier one was admitted. It returns a fingerprint and the results.
    """
    found: list[Result] = []
    calls: deque[asyncio.Task[tuple[str, Sequence[Result]]]] = deque()
    parts = constrained_batches(items, PART_TOKENS, PART_SEQUENCES, num_tokens, strict=False)
    try:
        while True:
            # The first part goes alone. Only it may be refused, so that no work is wasted.
            while len(calls) < (PARTS_AT_ONCE if found else 1) and (part := next(parts, None)):
                calls.append(asyncio.create_task(send(part, bool(found))))
            if not calls:
                return found
            computed_by, results = await calls.popleft()
            if computed_by != fingerprint:
                raise ModelChanged("The model was replaced during the request. Send it again.")
            found += results
    finally:
        for call in calls:
            call.cancel()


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
    keys = cache_keys((caller.owner, identity), items) if cache else list(map(repr, items))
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
