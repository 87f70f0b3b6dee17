"""Decides which adapters are in memory, within the budget that they share with the bases.

One that a request is using counts as part of its base. The others have only what the bases leave, and the
least recently used go first: an adapter comes back in about a millisecond. It belongs to one event loop.
"""

import asyncio
from collections import Counter
from functools import partial

from gpt2_serve.engine.adapter import Adapter
from gpt2_serve.services.generator.background import in_background
from gpt2_serve.services.generator.base import Base
from gpt2_serve.services.generator.residency import Residency
from gpt2_serve.services.generator.version import Version
from gpt2_serve.services.single_flight import SingleFlight


class AdapterRoom:
    def __init__(self, residency: Residency) -> None:
        self._residency = residency
        self.idle_bytes = self.evictions = 0
        self._idle: dict[Version, int] = {}  # with their sizes. The latest used is last
        self._in_use: dict[Version, int] = {}
        self._users: Counter[Version] = Counter()
        self._loads: SingleFlight[None] = SingleFlight()
        self._waiting: dict[Base, dict[asyncio.Future[None], Version]] = {}  # in their order of arrival

    def note_loaded(self, version: Version, adapter: Adapter) -> None:
        """Counts an adapter that was loaded before any request."""
        version.adapter, self._idle[version] = adapter, adapter.nbytes
        version.events["load"] += 1
        self.idle_bytes += adapter.nbytes

    def takes(self, version: Version) -> bool:
        """Returns whether a request would start at once."""
        return not version.saved or (bool(version.adapter) and self._may_start(version))

    async def acquire(self, version: Version) -> None:
        """Returns once the version's adapter, if any, is in memory. The caller has acquired its base."""
        if not version.saved:
            return
        if self._may_start(version):
            self._enter(version)
        else:
            await self._wait_for_room(version)
        try:
            if not version.adapter:
                await self._loads.run(version, partial(self._load, version))
        except BaseException:
            self.release(version)
            raise

    def release(self, version: Version) -> None:
        if not version.saved:
            return
        self._users[version] -= 1
        if not self._users[version]:
            del self._users[version]
            version.base.slot.adapter_bytes -= (size := self._in_use.pop(version))
            if version.adapter:
                self._idle[version] = size
                self.idle_bytes += size
            self._let_in(version.base)

    def forget(self, version: Version) -> None:
        """Frees an adapter that no request is using."""
        self.idle_bytes -= self._idle.pop(version, 0)
        version.adapter = None

    def shed(self) -> None:
        """Evicts idle adapters until the budget holds."""
        while self._idle and self._residency.held_bytes + self.idle_bytes > self._residency.budget:
            oldest = next(iter(self._idle))
            oldest.events["eviction"] += 1
            self.evictions += 1
            self.forget(oldest)

    def _may_start(self, version: Version) -> bool:
        return version.base not in self._waiting and self._has_room(version)

    def _has_room(self, version: Version) -> bool:
        """A base may always run one adapter, so no request waits for those of a base that waits for it."""
        if version in self._in_use or self._residency.make_way(_size(version)):
            return True
        return not version.base.slot.adapter_bytes

    async def _wait_for_room(self, version: Version) -> None:
        turn = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(version.base, {})[turn] = version
        try:
            await turn
        except asyncio.CancelledError:
            if turn.cancelled():
                self._let_in(version.base)
            else:  # it was let in just then
                self.release(version)
            raise

    def _let_in(self, base: Base) -> None:
        waiting = self._waiting.get(base, {})
        while waiting:
            turn, version = next(iter(waiting.items()))
            if not turn.cancelled():
                if not self._has_room(version):
                    return
                self._enter(version)
                turn.set_result(None)
            del waiting[turn]
        self._waiting.pop(base, None)

    def _enter(self, version: Version) -> None:
        self._users[version] += 1
        if version not in self._in_use:
            self.idle_bytes -= self._idle.pop(version, 0)
            self._count(version)
            if not version.adapter:
                self._residency.on_change()

    def _count(self, version: Version) -> None:
        version.base.slot.adapter_bytes += _size(version) - self._in_use.get(version, 0)
        self._in_use[version] = _size(version)

    async def _load(self, version: Version) -> None:
        """It is cancelled if all of its requests leave."""
        version.adapter = await in_background(version.load_adapter)
        version.events["load"] += 1
        self._count(version)
        self._let_in(version.base)


def _size(version: Version) -> int:
    assert version.saved
    return version.adapter.nbytes if version.adapter else version.saved.size
