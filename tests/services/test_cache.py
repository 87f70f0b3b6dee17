import asyncio
import time

from gpt2_serve.services.cache import ENTRY_OVERHEAD, Cache
from gpt2_serve.settings import load_settings


def present(cache, keys):
    return "".join(key for key, value in zip(keys, asyncio.run(cache.get(list(keys))), strict=True) if value)


def test_it_is_bounded_in_bytes_and_drops_the_least_recently_used():
    cache = Cache(load_settings({"cache_bytes": 3 * (1000 + ENTRY_OVERHEAD)}))
    asyncio.run(cache.put(dict.fromkeys("abc", b"x" * 1000)))
    assert present(cache, "a") == "a"
    asyncio.run(cache.put({"d": b"x" * 1000}))
    assert present(cache, "abcd") == "acd"
    asyncio.run(cache.put({"e": b"x" * 2000, "f": b"x" * 99999}))
    assert present(cache, "acdef") == "de"


def test_entries_expire():
    cache = Cache(load_settings({"cache_ttl_s": 0.5}))
    asyncio.run(cache.put({"a": b"x"}))
    assert present(cache, "a") == "a"
    time.sleep(0.6)
    assert present(cache, "a") == ""
