"""Tells whether two checkpoints hold the same weights, wherever each came from, and reads little to do so.

A few small tensors tell most models apart. Only where those agree are the files' digests compared, and only
where those differ, or one model is in memory, is every value read.
"""

import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from gpt2_serve.errors import StartupError
from gpt2_serve.machine.capacity import usable_cores
from gpt2_serve.models.checkpoint import Checkpoint
from gpt2_serve.models.config import Shape, shapes
from gpt2_serve.models.file_versions import file_digests

SAMPLED = ("ln_f.weight", "ln_f.bias")
CHECKSUM_THREADS = 4  # each may hold a copy of one weight
_KEYS = np.random.default_rng().integers(0, 2**64, 1024, np.uint64)  # of the checksum, in this process


class Weights:
    """A whole model's checkpoint, with what is known of its contents. Any thread may use it."""

    def __init__(self, checkpoint: Checkpoint, is_merged: bool = False) -> None:
        self.checkpoint = checkpoint
        self.is_merged = is_merged  # an adapter is part of them
        width = checkpoint.config.n_embd
        self.sample = hashlib.blake2b(
            b"".join(checkpoint.view(name, width).data for name in SAMPLED)
        ).digest()
        self._digests: tuple[bytes, ...] = ()
        self._checksum: bytes | None = None
        self._hashing = threading.Lock()

    def file_digests(self) -> tuple[bytes, ...]:
        """Hashes the files as they were opened, or raises. Weights in memory have none."""
        with self._hashing:
            self._digests = self._digests or file_digests(self.checkpoint.files, self.checkpoint.versions)
        return self._digests

    def checksum(self) -> bytes | None:
        """Hashes every value, unless they can no longer be read."""
        with self._hashing:
            if not self._checksum and self.is_readable():
                self._checksum = _checksum(self.checkpoint)
        return self._checksum

    def equals(self, other: "Weights") -> bool:
        """Weights that cannot be read equal no others."""
        if self is other:
            return True
        if (self.checkpoint.config, self.sample) != (other.checkpoint.config, other.sample):
            return False
        try:
            if self.checkpoint.files and self.file_digests() == other.file_digests():
                return True
            return other.checksum() is not None and other.checksum() == self.checksum()
        except StartupError:
            return False

    def is_readable(self) -> bool:
        """Says whether a load would still read these weights."""
        try:
            self.check_readable()
        except StartupError:
            return False
        return True

    def check_readable(self) -> None:
        if not self.checkpoint.readers:
            raise StartupError("its weights came from memory, and have been lost: make a new LLM")
        self.checkpoint.versions.check(self.checkpoint.files)

    def forget_memory(self) -> None:
        """Lets go of any weights in the user's memory."""
        if not self.checkpoint.files:
            self.checkpoint = replace(self.checkpoint, readers={})


def _checksum(checkpoint: Checkpoint) -> bytes:
    """Hashes all values five times as fast as BLAKE2, which would take longer than loading them.

    Each run of values is multiplied by random keys and summed, modulo 2**64. That is a universal hash:
    whatever a run has become, its sum stays the same with a chance of at most 2**-33.
    """

    def sums(weight: tuple[str, Shape]) -> bytes:
        words = checkpoint.view(weight[0], *weight[1]).reshape(-1).view(np.uint32)
        runs, rest = np.split(words, [len(words) - len(words) % len(_KEYS)])
        found = np.einsum("ij,j->i", runs.reshape(-1, len(_KEYS)), _KEYS)
        return b"".join((weight[0].encode(), found.data, rest.data))

    weights = [weight for weight in shapes(checkpoint.config) if weight[0] in checkpoint.readers]
    with ThreadPoolExecutor(min(usable_cores(), CHECKSUM_THREADS), "checksum") as threads:
        return hashlib.blake2b(b"".join(threads.map(sums, weights))).digest()
