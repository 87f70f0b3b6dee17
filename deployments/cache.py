"""The Cache deployment: the cache service, with its metrics."""

from ray.serve.metrics import Counter, Gauge

from gpt2_serve.cluster.metrics import tags
from gpt2_serve.machine import heap
from gpt2_serve.services import cache
from gpt2_serve.settings import Settings


class Cache:
    def __init__(self, settings: Settings) -> None:
        self._service = cache.Cache(settings)
        self._lookups = Counter("gpt2_serve_cache_lookups", "Results looked up.", tags("result"))
        self._bytes = Gauge("gpt2_serve_cache_bytes", "The size of the cached results.")
        heap.freeze()

    async def check_health(self) -> None:
        self._bytes.set(self._service.num_bytes)

    async def put_and_get(self, entries: dict[str, bytes], keys: list[str]) -> list[bytes | None]:
        await self._service.put(entries)
        found = await self._service.get(keys)
        misses = found.count(None)
        for result, count in (("hit", len(found) - misses), ("miss", misses)):
            if count:
                self._lookups.inc(count, {"result": result})
        return found
