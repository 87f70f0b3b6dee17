"""A pool's names, while their models are slow to come, damaged, replaced or removed."""

import asyncio
import os
import random
import shutil
import threading
from contextlib import aclosing

import pytest
import torch
from transformers import GPT2LMHeadModel

from gpt2_serve.errors import ModelChanged, ModelUnavailable, Overloaded, TimedOut
from gpt2_serve.messages import Generation, Prompt
from gpt2_serve.sampling_params import SamplingParams
from gpt2_serve.services.generator import bases, residency, served
from gpt2_serve.services.generator.generator import Generator
from gpt2_serve.services.generator.model_pool import ModelPool
from gpt2_serve.settings import ModelEntry
from tests.several_models.conftest import ONE_MODEL, save_adapter, settings_of

HELLO = Prompt((39, 68, 75, 75, 78))
GREEDY = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)


@pytest.fixture
def run(folders, monkeypatch):
    """Runs a test on the loop of a pool that begins with one model."""
    monkeypatch.setattr(residency, "IDLE_WAIT_S", 0.01)
    monkeypatch.setattr(bases, "FIRST_REQUEST_S", 0)

    def run(test, **settings):
        pool = ModelPool(settings_of({"a": folders["a"]}, **settings), serving=False)
        try:
            asyncio.run(asyncio.wait_for(test(pool), 30))
        finally:
            pool.stop()

    return run


def put(pool, name, folder, stamp=""):
    pool.set_model(name, pool.settings.for_entry(name, ModelEntry(model=str(folder))), stamp)


async def ask(pool, name, **fields):
    updates = Generator(pool, name).generate(Generation((HELLO,), GREEDY, **fields), False)
    return [token async for update in updates for token in update.chunks[0].ids]


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.002)


def hold_back(pool, slow):
    """Makes the files of these names come only once the event is set."""
    may_open, real = threading.Event(), pool.sources.open
    pool.sources.open = lambda name, settings: (name in slow and may_open.wait(30), real(name, settings))[1]
    return may_open


def test_an_old_version_serves_only_the_work_that_began_on_it(run, folders, expected):
    async def test(pool):
        put(pool, "x", folders["b"])
        old = (await pool.info("x")).version
        async with aclosing(Generator(pool, "x").generate(Generation((HELLO,), GREEDY), True)) as begun:
            tokens = list((await anext(begun)).chunks[0].ids)
            put(pool, "x", folders["c"])
            assert pool.served("x").status().fingerprint is None
            assert await ask(pool, "x") == expected["c"][0]
            with pytest.raises(ModelChanged, match="model x changed"):
                await ask(pool, "x", version=old)
            pool.remove_model("x")
            first = (tuple(expected["b"][0][:2]),)
            assert await ask(pool, "x", version=old, delivered=first) == expected["b"][0][2:]
            assert tokens + [t async for update in begun for t in update.chunks[0].ids] == expected["b"][0]
        with pytest.raises(ModelChanged, match="model x"):
            await ask(pool, "x", version=old, delivered=first)
        await until(lambda: len(pool.bases.all_engines()) == 1)

    run(test)


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_a_bad_version_never_replaces_a_working_one_even_when_evicted(
    run, folders, expected, tmp_path, kernels
):
    folder = shutil.copytree(folders["b"], tmp_path / "x")
    broken = GPT2LMHeadModel.from_pretrained(folders["c"])
    with torch.no_grad():
        broken.transformer.h[1].mlp.c_proj.weight[0, 0] = torch.nan

    async def test(pool):
        put(pool, "x", folder, "good")
        assert await ask(pool, "x") == expected["b"][0]
        for cause, damage in (
            ("holds NaN", lambda: broken.save_pretrained(folder)),
            ("model.safetensors", lambda: os.truncate(folder / "model.safetensors", 50_000)),
        ):
            damage()
            put(pool, "x", folder, cause)
            assert [await ask(pool, name) for name in "xax"] == [expected[name][0] for name in "bab"]
            assert (pool.served("x").status().state, cause in pool.served("x").status().error) == (
                "loaded",
                True,
            )
        shutil.copytree(folders["c"], folder, dirs_exist_ok=True)
        put(pool, "x", folder, "mended")
        assert (await ask(pool, "x"), pool.served("x").status().error) == (expected["c"][0], None)
        assert pool.figures()["x"].events["failure"] == 2

    run(test, kernels=kernels, model_memory_bytes=ONE_MODEL * 3 // 2)


def test_a_new_version_is_tried_again_since_its_fault_may_pass(run, folders, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(served, "RETRY_AFTER_S", 0)

    async def test(pool):
        put(pool, "x", folders["b"])
        await ask(pool, "x")
        put(pool, "x", tmp_path / "later")
        assert await ask(pool, "x") == expected["b"][0]
        os.symlink(folders["c"], tmp_path / "later")
        while await ask(pool, "x") != expected["c"][0]:
            pass

    run(test)


def test_the_last_of_several_changes_wins_and_a_removal_ends_the_wait(run, folders, expected):
    async def test(pool):
        may_open = hold_back(pool, "xy")
        for name in "xy":
            put(pool, name, folders["b"])
        first, removed = (asyncio.create_task(ask(pool, name)) for name in "xy")
        assert await ask(pool, "a") == expected["a"][0]  # a slow download holds up no other
        assert pool.served("x").status().state == "loading"
        put(pool, "x", folders["c"])
        pool.remove_model("y")
        later = asyncio.create_task(ask(pool, "x"))
        may_open.set()
        assert await first in (expected["b"][0], expected["c"][0])
        assert await later == expected["c"][0]
        with pytest.raises(ModelChanged, match="model y was removed"):
            await removed
        await until(lambda: len(pool.bases._open) == 2)

    run(test)


def test_the_wait_has_a_deadline_and_a_bound_that_spares_other_models_and_kinds_of_work(run, folders):
    async def test(pool):
        may_open = hold_back(pool, "bc")
        for name in "bc":
            put(pool, name, folders[name])
        waiting = [asyncio.create_task(ask(pool, "b"))]
        await asyncio.sleep(0)
        with pytest.raises(Overloaded, match="waiting for their models"):
            await ask(pool, "b")
        waiting += map(asyncio.create_task, (ask(pool, "c"), ask(pool, "b", background=True)))
        for each in waiting:
            with pytest.raises(TimedOut, match=r"The model . was not loaded within 0\.2 seconds"):
                await each
        may_open.set()

    run(test, max_waiting_rows=1, work_timeout_s=0.2)


def test_a_model_that_fails_evicts_none_is_not_tried_again_at_once_and_can_recover(
    run, folders, expected, tmp_path, monkeypatch
):
    async def test(pool):
        put(pool, "x", tmp_path / "x")
        for _ in range(3):
            with pytest.raises(ModelUnavailable, match=r"The model x could not be loaded: .* does not exist"):
                await ask(pool, "x")
        assert [pool.served(name).status().state for name in "ax"] == ["loaded", "failed"]
        assert pool.figures()["x"].events == {"failure": 1}
        os.symlink(folders["b"], tmp_path / "x")
        monkeypatch.setattr(served, "RETRY_AFTER_S", 0)
        assert (await ask(pool, "x"), pool.served("x").status().error) == (expected["b"][0], None)

    run(test, model_memory_bytes=ONE_MODEL)


def test_a_request_that_comes_at_any_moment_of_an_adapters_load_runs_on_it(run, folders, tmp_path):
    async def adapter_of(pool):
        async with pool.using("x") as model:
            return model.adapter

    async def test(pool):
        put(pool, "x", tmp_path)
        await pool.info("x")
        pool.bases.adapters.forget(version := pool.versions()["x"])
        requests = []
        while not version.adapter:
            requests.append(asyncio.create_task(adapter_of(pool)))
            await asyncio.sleep(0)
        assert set(await asyncio.gather(*requests)) == {version.adapter}

    save_adapter(folders["a"], tmp_path, 0)
    run(test, max_waiting_rows=10**6)


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_with_any_traffic_changes_and_hang_ups_each_answer_is_one_versions_and_nothing_is_left(
    run, folders, tmp_path, kernels, monkeypatch
):
    monkeypatch.setattr(residency, "EVICTION_DRAIN_S", 0.005)
    sources, draw, right = [folders["b"]], random.Random(0), {}
    for seed, base in enumerate("aaabb"):
        save_adapter(folders[base], tmp_path / str(seed), seed)
        sources.append(tmp_path / str(seed))

    async def answer(pool, name):
        updates = Generator(pool, name).generate(Generation((HELLO,), GREEDY.changed(logprobs=0)), True)
        async with aclosing(updates):
            found = [(u.fingerprint, entry.logprob) async for u in updates for entry in u.chunks[0].logprobs]
        (fingerprint,) = {each for each, _ in found}
        return fingerprint, [logprob for _, logprob in found]

    async def client(pool):
        for _ in range(15):
            name = draw.choice("uvwxyz")
            if draw.random() < 0.1:
                pool.remove_model(name)
            if draw.random() < 0.2 or name not in pool.names:
                put(pool, name, draw.choice(sources))
            task = asyncio.create_task(answer(pool, name))
            if draw.random() < 0.3:
                asyncio.get_running_loop().call_later(draw.random() / 50, task.cancel)
            await asyncio.wait([task])
            if not (task.cancelled() or isinstance(task.exception(), ModelChanged)):
                fingerprint, logprobs = task.result()  # only the reference kernels depend on the batch
                assert logprobs == pytest.approx(right[fingerprint], abs=1e-4 * (kernels == "reference"))

    async def test(pool):
        for source in sources:
            put(pool, "x", source)
            right.update([await answer(pool, "x")])
        assert len(right) == len(sources)
        await asyncio.gather(*(client(pool) for _ in range(8)))
        for name in "uvwxyz":
            pool.remove_model(name)
        (default,), room = pool.versions().values(), pool.bases.adapters
        await until(lambda: list(pool.bases._open) == [default.base] and not default.base.adapted)
        assert (default.holders, default.base.slot.adapter_bytes, room.idle_bytes) == (1, 0, 0)
        assert not any((room._idle, room._users, room._waiting))

    run(
        test,
        kernels=kernels,
        model_memory_bytes=ONE_MODEL + 12_000 if kernels == "auto" else ONE_MODEL * 7 // 4,
    )
