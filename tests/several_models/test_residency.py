"""Which models are in memory, with stand-ins whose loads and sizes the test controls."""

import asyncio
import random

import pytest

from gpt2_serve.errors import StartupError
from gpt2_serve.services.generator import residency
from gpt2_serve.services.generator.residency import Residency, Slot, State, Use


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(residency, "IDLE_WAIT_S", 0.01)
    monkeypatch.setattr(residency, "EVICTION_DRAIN_S", 0.01)


class Model:
    may_pause = False

    def __init__(self, name, size, memory):
        self.name, self.size, self.memory, self.faults = name, size, memory, {}

    def load(self):
        if "load" in self.faults:
            raise self.faults["load"]
        self.memory[self.name] = self.size

    def unload(self):
        self.memory.pop(self.name, None)

    close = unload

    def can_pause(self):
        return self.may_pause

    def pause(self):
        self.may_pause = "pause" not in self.faults
        return self.may_pause and bool(self.memory.pop(self.name))

    def set_draining(self, draining):
        self.draining = draining

    def count(self, event):
        pass


class Rig:
    def __init__(self, budget, **sizes):
        self.memory, self.residency = {}, Residency(budget, lambda: None)
        self.models = {name: Model(name, size, self.memory) for name, size in sizes.items()}
        self.slots = {name: Slot(model, model.size) for name, model in self.models.items()}

    async def acquire(self, name, **use):
        await self.residency.acquire(self.slots[name], Use(**use))

    def release(self, name, **use):
        self.residency.release(self.slots[name], Use(**use))

    async def use(self, *names):
        for name in names:
            await self.acquire(name)
            self.release(name)

    async def blocked(self, name, **options):
        task = asyncio.create_task(self.acquire(name, **options))
        assert not (await asyncio.wait([task], timeout=0.08))[0]
        return task


def in_a_loop(test):
    return lambda: asyncio.run(asyncio.wait_for(test(), 30))


@in_a_loop
async def test_the_least_recently_used_leave_and_no_more_than_must():
    rig = Rig(3, a=1, b=1, c=1, d=1, large=2)
    await rig.use("a", "b", "c", "a", "d")
    assert set(rig.memory) == {"a", "c", "d"}
    await rig.use("large")
    assert set(rig.memory) == {"d", "large"}


@in_a_loop
async def test_one_in_use_stays_and_its_new_requests_wait_their_turn():
    rig = Rig(1, a=1, b=1)
    await rig.acquire("a")
    first = await rig.blocked("b")
    second = await rig.blocked("a")
    assert (set(rig.memory), rig.models["a"].draining) == ({"a"}, True)
    rig.release("a")
    await first
    assert (set(rig.memory), second.done()) == ({"b"}, False)
    rig.release("b")
    await second


@in_a_loop
async def test_a_model_that_drains_serves_small_requests_beside_a_large_one_and_still_leaves():
    rig = Rig(1, a=1, b=1)
    await rig.acquire("a", tokens=100_000)
    other = await rig.blocked("b")
    await rig.acquire("a", tokens=1000)
    waiting = [await rig.blocked("a", tokens=5000), await rig.blocked("a", tokens=20, background=True)]
    rig.release("a", tokens=100_000)
    await rig.acquire("a", tokens=20)
    waiting.append(await rig.blocked("a", tokens=1000))
    rig.release("a", tokens=1000)
    waiting.append(await rig.blocked("a", tokens=20))
    rig.release("a", tokens=20)
    await other
    rig.release("b")
    await asyncio.gather(*waiting)


async def until(condition):
    while True:
        await asyncio.sleep(0.001)
        if condition():
            return


@in_a_loop
async def test_busy_models_that_can_pause_take_turns_but_only_two_are_paused_for_a_third():
    rig = Rig(1, a=1, b=1, c=1, d=1)
    for model in rig.models.values():
        model.may_pause = True
    for name in "abc":
        await rig.acquire(name)
    for name in "abc":
        await until(lambda name=name: set(rig.memory) == {name})
    last = await rig.blocked("d")
    rig.release(*rig.memory)
    await last
    for name, slot in rig.slots.items():
        if slot.users:
            rig.release(name)
    await until(lambda: not any(slot.paused_at for slot in rig.slots.values()))
    assert len(rig.memory) <= 1


@in_a_loop
async def test_a_model_that_fails_to_pause_is_drained():
    rig = Rig(1, a=1, b=1)
    rig.models["a"].may_pause, rig.models["a"].faults = True, {"pause": None}
    await rig.acquire("a")
    other = await rig.blocked("b")
    await until(lambda: not rig.models["a"].may_pause and rig.slots["a"].state is State.LOADED)
    rig.release("a")
    await other


@in_a_loop
async def test_a_drain_ends_when_the_request_that_caused_it_leaves():
    rig = Rig(1, a=1, b=1)
    await rig.acquire("a")
    leaving, staying = await rig.blocked("b"), await rig.blocked("a")
    leaving.cancel()
    await staying
    assert (len(rig.slots["a"].users), rig.slots["b"].is_wanted) == (2, False)


@in_a_loop
async def test_queued_work_is_patient_and_lets_live_requests_go_first():
    rig = Rig(1, a=1, queued=1, live=1)
    await rig.acquire("a")
    queued = await rig.blocked("queued", background=True)
    await rig.use("a")
    live = await rig.blocked("live")
    rig.release("a")
    await live
    rig.release("live")
    await queued


@in_a_loop
async def test_a_load_that_fails_leaves_its_room_and_can_be_tried_again():
    rig = Rig(1, a=1, bad=1)
    rig.models["bad"].faults = {"load": StartupError("no weights")}
    with pytest.raises(StartupError, match="no weights"):
        await rig.acquire("bad")
    rig.models["bad"].faults = {}
    await rig.use("a", "bad")
    assert set(rig.memory) == {"bad"}


@in_a_loop
async def test_one_that_is_removed_goes_with_its_last_request():
    rig = Rig(2, a=1, b=1)
    await rig.acquire("a")
    await rig.use("b")
    for slot in rig.slots.values():
        rig.residency.remove(slot)
    await until(lambda: set(rig.memory) == {"a"})
    rig.release("a")
    await until(lambda: not rig.memory and not rig.residency._slots)


@pytest.mark.parametrize("seed", range(3))
def test_with_any_traffic_and_hang_ups_the_budget_holds_and_every_request_is_served(seed):
    draw = random.Random(seed)
    rig = Rig(4, a=1, b=1, c=2, d=2, e=3, f=4)

    async def request(name):
        await rig.acquire(name)
        try:
            await asyncio.sleep(draw.random() / 500)
            assert name in rig.memory
            assert sum(rig.memory.copy().values()) <= 4
        finally:
            rig.release(name)

    async def client():
        for _ in range(15):
            task = asyncio.create_task(request(draw.choice("aaabcdef")))
            if draw.random() < 0.3:
                asyncio.get_running_loop().call_later(draw.random() / 200, task.cancel)
            await asyncio.wait([task])
            assert task.cancelled() or task.result() is None

    async def main():
        await asyncio.wait_for(asyncio.gather(*(client() for _ in range(12))), 30)

    asyncio.run(main())
    assert [(slot.users, slot.waiters) for slot in rig.slots.values()] == [([], {})] * 6
