"""How many actors a cluster gets, and the settings that an actor's resources imply."""

import pytest

from gpt2_serve.cluster.actor_resources import LEAST_CACHE_BYTES, ActorPool, plan_pool, settings_for
from gpt2_serve.errors import StartupError

GIB = 1 << 30


def cores(*counts):
    return [{"CPU": count} if count else {} for count in counts]


@pytest.mark.parametrize(
    ("nodes", "size", "threads"),
    [((2,), 1, 2), ((0, 64, 64), 8, 16), ((24,), 2, 12), ((4, 6), 5, 2), ((8, 32), 5, 8), ((1, 2), 3, 1)],
)
def test_the_largest_equal_actors_fill_the_cores(nodes, size, threads):
    assert plan_pool("auto", cores(*nodes), cores(*nodes), 16) == ActorPool(size, threads, 0)


def test_actors_fit_beside_other_jobs():
    assert plan_pool("cpu", cores(16), cores(4), 16) == ActorPool(4, 4, 0)
    assert plan_pool("cpu", cores(16), cores(0), 16) == ActorPool(1, 16, 0)


def test_each_gpu_gets_an_actor_unless_the_device_is_cpu():
    nodes = [{"CPU": 8}, {"CPU": 8, "GPU": 2}, {"CPU": 8, "GPU": 1}]
    assert plan_pool("auto", nodes, nodes, 16) == plan_pool("cuda", nodes, nodes, 16) == ActorPool(3, 1, 1)
    assert plan_pool("cpu", nodes, nodes, 16) == ActorPool(3, 8, 0)


@pytest.mark.parametrize(
    ("device", "count", "message"),
    [("cuda", 8, "no node with a GPU"), ("auto", 0, "no node with a core"), ("cuda:1", 8, "Ray chooses")],
)
def test_a_cluster_that_cannot_run_an_actor_is_refused(device, count, message):
    with pytest.raises(StartupError, match=message):
        plan_pool(device, cores(count), cores(count), 16)


def test_an_actor_uses_only_the_cores_and_the_gpu_that_it_was_given():
    node = {"CPU": 64, "GPU": 8, "memory": 512 * GIB}
    assert settings_for({"CPU": 4.0}, node) == {"threads": 4, "device": "cpu", "gpus_per_embedder": 0}
    shares = {"gpus_per_replica": 0.5, "gpus_per_embedder": 0.5}
    assert settings_for({"GPU": 0.5}, node) == {"threads": 1, "device": "cuda", **shares}


def test_actors_share_a_nodes_memory():
    node = {"CPU": 16, "memory": 16 * GIB}
    assert settings_for({"CPU": 2}, node)["kv_cache_bytes"] == GIB
    assert settings_for({"CPU": 1}, node)["kv_cache_bytes"] == LEAST_CACHE_BYTES
    assert "kv_cache_bytes" not in settings_for({"CPU": 1, "memory": 8 * GIB}, node)
