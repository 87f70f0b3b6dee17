"""Which models are in memory, with stand-ins whose loads and sizes the test controls."""

import asyncio
import random
import threading

import pytest

from gpt2_serve.errors import ModelUnavailable, Overloaded, StartupError, TimedOut
from gpt2_serve.services.generator import residency
from gpt2_serve.services.generator.residency import PendingLoad, Residency


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(residency, "IDLE_WAIT_S", 0.01)
    monkeypatch.setattr(residency, "EVICTION_DRAIN_S", 0.01)


class Model:
    can_pause = False

    def __init__(self, name, size, memory):
        self.name, self.size, self.memory = name, size, memory
        self.faults, self.may_open, self.opens = {}, threading.Event(), 0
        self.may_open.set()

    def open(self):
        self.opens += 1
        self.may_open.wait()
        if "open" in self.faults:
            raise self.faults["open"]
        return PendingLoad(self.size, self.load)

    def load(self):
        if "load" in self.faults:
            raise self.faults["load"]
        self.memory[self.name] = self.size

    def unload(self):
        self.memory.pop(self.name, None)

    def pause(self):
        self.can_pause = "pause" not in self.faults
        return self.can_pause and bool(self.memory.pop(self.name))

    def set_draining(self, draining):
        self.draining = draining


class Loader:
    def __init__(self, models):
        self.prepare = lambda name: models[name].open()
        self.unload = lambda name: models[name].unload()
        self.can_pause = lambda name: models[name].can_pause
        self.pause = lambda name: models[name].pause()
        self.set_draining = lambda name, draining: models[name].set_draining(draining)
        self.fit_drafts = lambda names, held_bytes: None


class Rig(Residency):
    def __init__(self, budget, max_waiting=100, timeout_s=10, **sizes):
        self.memory = {}
        self.models = {name: Model(name, size, self.memory) for name, size in sizes.items()}
        super().__init__(Loader(self.models), sizes, budget, max_waiting, timeout_s)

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
        model.can_pause = True
    for name in "abc":
        await rig.acquire(name)
    for name in "abc":
        await until(lambda name=name: set(rig.memory) == {name})
    last = await rig.blocked("d")
    rig.release(*rig.memory)
    await last
    for slot in rig.slots.values():
        if slot.users:
            rig.release(slot.name)
    await until(lambda: not any(slot.paused_at for slot in rig.slots.values()))
    assert len(rig.memory) <= 1


@in_a_loop
async def test_a_model_that_fails_to_pause_is_drained():
    rig = Rig(1, a=1, b=1)
    rig.models["a"].can_pause, rig.models["a"].faults = True, {"pause": None}
    await rig.acquire("a")
    other = await rig.blocked("b")
    await until(lambda: not rig.models["a"].can_pause and rig.slots["a"].status == "loaded")
    rig.release("a")
    await other


@in_a_loop
async def test_a_drain_ends_when_the_request_that_caused_it_leaves():
    rig = Rig(1, a=1, b=1)
    await rig.acquire("a")
    leaving, staying = await rig.blocked("b"), await rig.blocked("a")
    leaving.cancel()
    await staying
    assert (len(rig.slots["a"].users), rig.slots["b"].status) == (2, "not_loaded")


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
async def test_the_wait_has_a_deadline_and_a_bound_that_spares_other_models_and_kinds_of_work():
    rig = Rig(1, max_waiting=1, timeout_s=0.3, a=1, b=1, c=1)
    await rig.acquire("a")
    waiting = await rig.blocked("b")
    with pytest.raises(Overloaded, match="waiting for their models"):
        await rig.acquire("b")
    for other in (await rig.blocked("c"), await rig.blocked("b", background=True)):
        other.cancel()
    with pytest.raises(TimedOut, match="The model b was not loaded within"):
        await waiting
    await rig.use("a")


@in_a_loop
async def test_a_slow_download_holds_up_no_other_model():
    rig = Rig(1, slow=1, b=1)
    rig.models["slow"].may_open.clear()
    slow = await rig.blocked("slow")
    await rig.use("b")
    assert rig.slots["slow"].status == "loading"
    rig.models["slow"].may_open.set()
    await slow


@in_a_loop
async def test_a_model_that_fails_evicts_none_is_not_tried_again_at_once_and_can_recover():
    rig = Rig(1, a=1, bad=1)
    await rig.use("a")
    rig.models["bad"].faults = {"open": StartupError("no config")}
    for _ in range(3):
        with pytest.raises(ModelUnavailable, match="The model bad could not be loaded: no config"):
            await rig.acquire("bad")
    assert (set(rig.memory), rig.models["bad"].opens, rig.slots["bad"].status) == ({"a"}, 1, "failed")
    rig.models["bad"].faults, rig.slots["bad"].failed_at = {"load": MemoryError("none left")}, -99
    with pytest.raises(ModelUnavailable, match="too little memory"):
        await rig.acquire("bad")
    rig.models["bad"].faults, rig.slots["bad"].failed_at = {}, -99
    await rig.use("a", "bad")
    assert rig.slots["bad"].status == "loaded"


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
