"""Prefix caching over a paged KV cache: which blocks are free, which are shared, and which are cached.

A block's keys and values depend only on the tokens up to its end, so sequences that start alike can share
it, and no bit of their results changes. Its block hash covers those tokens, its cache salt and its adapter.
Full blocks are shared. The block where a prompt ends is still being written, so it is copied.
"""

from array import array
from collections import Counter, OrderedDict
from hashlib import blake2b
from itertools import chain

from gpt2_serve.engine.batch import BLOCK_SIZE
from gpt2_serve.engine.sequence import Sequence


class BlockPool:
    """Allocates blocks. A cached block whose ref count is 0 is evictable: it stays until room is needed."""

    def __init__(self, num_blocks: int, max_evictable: int) -> None:
        """Starts with every block free. A `max_evictable` of 0 turns prefix caching off."""
        self._max_evictable = max_evictable
        self._free_blocks = list(reversed(range(num_blocks)))  # a stack, so an idle server touches few pages
        self._ref_count = [0] * num_blocks
        self._block_of_hash: dict[bytes, int] = {}
        # A block has a hash from when its prompt ended inside it, and another once it is full.
        # They are tuples, which the garbage collector soon stops tracking.
        self._hashes_of_block: dict[int, tuple[bytes, ...]] = {}
        self.evictable: OrderedDict[int, None] = OrderedDict()  # the least recently used first
        self.copies: list[tuple[int, int]] = []  # from, to: for the engine to make before the next step

    @property
    def num_blocks(self) -> int:
        return len(self._ref_count)

    @property
    def num_free(self) -> int:
        return len(self._free_blocks) + len(self.evictable)

    def held_only_by(self, tables: list[list[int]]) -> int:
        """Returns the number of blocks that are held by these block tables alone."""
        return sum([self._ref_count[block] == count for block, count in Counter(chain(*tables)).items()])

    def match_prefix(self, sequence: Sequence) -> int:
        """Returns the number of cached blocks that match the sequence's prefix."""
        if self._max_evictable and not sequence.block_hashes:
            sequence.block_hashes = _hash_blocks(sequence, [], sequence.num_reusable)
        hashes = sequence.block_hashes
        return next((i for i, each in enumerate(hashes) if each not in self._block_of_hash), len(hashes))

    def allocate(self, sequence: Sequence) -> None:
        """Gives a sequence blocks for its whole answer, and counts its cached prefix as computed."""
        num_matched = self.match_prefix(sequence)
        cached = [self._block_of_hash[block_hash] for block_hash in sequence.block_hashes[:num_matched]]
        sequence.num_computed = sequence.num_reused = min(num_matched * BLOCK_SIZE, sequence.num_reusable)
        sequence.blocks = cached[: sequence.num_computed // BLOCK_SIZE]
        num_shared = len(sequence.blocks)
        for block in sequence.blocks:
            self.evictable.pop(block, None)
        sequence.blocks += [self._take() for _ in range(sequence.num_blocks - num_shared)]
        for block in sequence.blocks:
            self._ref_count[block] += 1
        self.copies += zip(cached[num_shared:], sequence.blocks[num_shared:], strict=False)

    def cache_blocks(self, sequence: Sequence) -> None:
        """Adds the computed blocks of a sequence's prompt to the prefix cache."""
        whole = sequence.num_computed >= sequence.num_reusable
        self._cache(sequence, sequence.block_hashes[: None if whole else sequence.num_computed // BLOCK_SIZE])

    def free(self, sequence: Sequence) -> None:
        """Takes back a finished sequence's blocks. Those that are cached and unshared become evictable."""
        if self._max_evictable and sequence.max_tokens:  # a later prompt may continue this answer
            known = min(sequence.num_computed, len(sequence.tokens))
            full = sequence.block_hashes[: min(sequence.num_reusable, known) // BLOCK_SIZE]
            self._cache(sequence, _hash_blocks(sequence, full, known // BLOCK_SIZE * BLOCK_SIZE))
        for block in reversed(sequence.blocks):  # so that a prefix outlasts what follows it
            self._ref_count[block] -= 1
            if self._ref_count[block]:
                continue
            if block in self._hashes_of_block:
                self.evictable[block] = None
            else:
                self._free_blocks.append(block)
        sequence.blocks = []
        while len(self.evictable) > self._max_evictable:
            self._free_blocks.append(self._evict())

    def clear(self) -> None:
        """Empties the prefix cache of the blocks that no sequence holds."""
        while self.evictable:
            self._free_blocks.append(self._evict())
        self._free_blocks.sort(reverse=True)

    def resize(self, num_blocks: int) -> None:
        """Grows the pool at any time. It may shrink only while no block is held, and loses its prefixes."""
        before = self.num_blocks
        if num_blocks < before:
            self.clear()
            self.copies = []
        kept = (block for block in self._free_blocks if block < num_blocks)
        self._free_blocks = [*reversed(range(before, num_blocks)), *kept]
        self._ref_count = self._ref_count[:num_blocks] + [0] * (num_blocks - before)

    def _cache(self, sequence: Sequence, hashes: list[bytes]) -> None:
        for block_hash, block in zip(hashes, sequence.blocks, strict=False):
            if block_hash not in self._block_of_hash:
                self._block_of_hash[block_hash] = block
                self._hashes_of_block[block] = (*self._hashes_of_block.get(block, ()), block_hash)

    def _take(self) -> int:
        return self._free_blocks.pop() if self._free_blocks else self._evict()

    def _evict(self) -> int:
        block, _ = self.evictable.popitem(last=False)
        for block_hash in self._hashes_of_block.pop(block):
            del self._block_of_hash[block_hash]
        return block


def _hash_blocks(sequence: Sequence, known: list[bytes], num_tokens: int) -> list[bytes]:
    """Extends the `known` block hashes to cover `num_tokens`. The last block may be part full."""
    tokens, hashes = array("i", sequence.tokens[len(known) * BLOCK_SIZE : num_tokens]), known.copy()
    last = known[-1] if known else _root_hash(sequence)
    for start in range(0, len(tokens), BLOCK_SIZE):
        last = blake2b(last + tokens[start : start + BLOCK_SIZE].tobytes(), digest_size=32).digest()
        hashes.append(last)
    return hashes


def _root_hash(sequence: Sequence) -> bytes:
    salt = sequence.adapter.salt if sequence.adapter else b""
    return blake2b(sequence.cache_salt.encode(), digest_size=32, salt=salt, person=b"salt").digest()
