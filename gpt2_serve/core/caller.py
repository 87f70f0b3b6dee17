"""Who a request is for, and how it may use the cache and the generator."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Caller:
    owner: str = ""  # a digest of the API key; empty on a server without keys
    read_cache: bool = True
    write_cache: bool = True
    background: bool = False  # queued work, which yields to live requests
    entropy: int | None = None  # stands in for fresh randomness, so that a retry draws the same seeds
