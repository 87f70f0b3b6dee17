"""What the ingress knows of the generator while Serve's controller is silent."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from gpt2_serve.cluster import generator_client
from gpt2_serve.errors import Unavailable
from gpt2_serve.models.catalog import Catalog
from gpt2_serve.settings import load_settings


@pytest.fixture
def world(monkeypatch):
    world = SimpleNamespace(questions=0, pings=0, replicas={}, alive=True, speaking=threading.Event())

    def details():
        world.questions += 1
        world.speaking.wait()
        return {
            "gpt2": SimpleNamespace(deployments={"Generator": SimpleNamespace(replica_states=world.replicas)})
        }

    async def ping():
        world.pings += 1
        if not world.alive:
            await asyncio.Event().wait()

    monkeypatch.setattr(generator_client, "applications", details)
    monkeypatch.setattr(generator_client, "Method", lambda *_: ping)
    monkeypatch.setattr(generator_client, "CONTROLLER_DEADLINE_S", 0.1)
    monkeypatch.setattr(generator_client, "STATUS_LIFETIME_S", 0)
    handle = SimpleNamespace(options=lambda **_: None, app_name="gpt2", deployment_name="Generator")
    world.client = lambda **args: generator_client.GeneratorReplicas(
        handle, Catalog(load_settings(args)), on_resume=None
    )
    yield world
    world.speaking.set()


def test_the_generator_answers_for_itself_and_only_one_thread_waits(world):
    async def main():
        client = world.client()
        assert [await client.count() for _ in range(50)] == [1] * 50
        world.alive = False
        assert not await client.count(0.01)

    asyncio.run(main())
    assert world.questions == 1


def test_a_generator_that_has_scaled_to_zero_is_not_woken_until_a_call_wakes_it(world):
    async def main():
        client = world.client(min_replicas=0, call_timeout_s=0.1)
        world.speaking.set()
        await client.count()
        await client._status_call
        world.speaking.clear()
        world.pings = 0
        assert not await client.count()
        assert world.pings == 0
        assert await client.fail_if_no_replica(asyncio.sleep(0.3, "woken")) == "woken"
        assert await client.count()

    asyncio.run(main())


def test_replicas_count_if_they_run_or_a_new_controller_is_recovering_them(world, monkeypatch):
    monkeypatch.setattr(generator_client, "CONTROLLER_DEADLINE_S", 60)
    world.replicas = dict.fromkeys(("RECOVERING", "RUNNING", "STARTING", "STOPPING"), 1)
    world.speaking.set()
    assert asyncio.run(world.client().count()) == 2


def test_a_call_does_not_wait_for_ever_when_both_are_silent(world):
    world.alive = False
    with pytest.raises(Unavailable, match="No generator is running"):
        asyncio.run(world.client(call_timeout_s=0.01).fail_if_no_replica(asyncio.sleep(30)))
