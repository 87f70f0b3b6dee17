"""The cache service: finished results, in an LRU that is bounded in bytes."""

from cachetools import LRUCache, TTLCache

from gpt2_serve.settings import Settings

ENTRY_OVERHEAD = 500  # bytes: the key, and the bookkeeping around an entry


def _size(value: bytes) -> int:
    return len(value) + ENTRY_OVERHEAD


class Cache:
    def __init__(self, settings: Settings) -> None:
        self._entries: LRUCache[str, bytes] | TTLCache[str, bytes]
        if settings.cache_ttl_s:
            self._entries = TTLCache(settings.cache_bytes, settings.cache_ttl_s, getsizeof=_size)
        else:
            self._entries = LRUCache(settings.cache_bytes, getsizeof=_size)

    @property
    def num_bytes(self) -> float:
        return self._entries.currsize

    async def get(self, keys: list[str]) -> list[bytes | None]:
        return [self._entries.get(key) for key in keys]

    async def put(self, entries: dict[str, bytes]) -> None:
        for key, value in entries.items():
            if _size(value) <= self._entries.maxsize:
                self._entries[key] = value
