"""Hashes all that a model's results depend on. Equal fingerprints mean interchangeable results."""

import hashlib
import json
from collections.abc import Iterable
from functools import cache
from importlib import metadata

from gpt2_serve import __version__


def fingerprint(parts: Iterable[object], libraries: Iterable[str]) -> str:
    """Hashes JSON values and sets, with the versions of the libraries and of this package.

    The order of a set or of a dict's keys does not count, so every process gets the same result.
    """
    identity = [*parts, {name: _version(name) for name in libraries}, __version__]
    text = json.dumps(identity, sort_keys=True, default=sorted)
    return "fp_" + hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


@cache
def _version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:  # `scripts/check-gpu` runs with few
        return None
