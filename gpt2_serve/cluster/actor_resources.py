"""Decides how many actors a bulk run has, and turns what Ray gave one of them into its model's settings.

Importing it does not import Ray.
"""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpt2_serve.engine.sizing import cpu_cache_bytes
from gpt2_serve.errors import StartupError
from gpt2_serve.settings import ENV_PREFIX

LEAST_CACHE_BYTES = 640 << 20  # holds one context of GPT-2 XL in float32


Nodes = Sequence[Mapping[str, float]]  # each node's resources

LEAST_USE = 0.95  # of the cores. Past this, fewer and larger actors are better: each holds the weights


@dataclass(frozen=True)
class ActorPool:
    size: int
    num_cpus: int
    num_gpus: int


def plan_pool(device: str, nodes: Nodes, free: Nodes, most_threads: int) -> ActorPool:
    """Returns an actor for each GPU, or else the largest equal actors that fill the nodes' cores.

    They are sized for the cores that are `free`, so that some can start beside other jobs. The rest start as
    those jobs end.
    """
    if device not in ("auto", "cpu", "cuda"):
        raise StartupError(f"device is {device}, but Ray chooses the GPUs: use auto, cpu or cuda")
    gpus = sum(int(min(node.get("GPU", 0), node.get("CPU", 0))) for node in nodes)
    if device != "cpu" and gpus:
        return ActorPool(gpus, 1, 1)
    if device == "cuda":
        raise StartupError("device is cuda, but Ray finds no node with a GPU and a core")
    if not _fitting(nodes, 1):
        raise StartupError("Ray finds no node with a core: add a worker to the cluster")
    room = free if _fitting(free, 1) else nodes
    enough = LEAST_USE * _fitting(room, 1)
    threads = max(count for count in range(1, most_threads + 1) if count * _fitting(room, count) >= enough)
    return ActorPool(_fitting(nodes, threads), threads, 0)


def _fitting(nodes: Nodes, threads: int) -> int:
    return sum(int(node.get("CPU", 0)) // threads for node in nodes)


def actor_settings() -> dict[str, Any]:
    """Returns the settings for this actor or task. Anywhere else there are none."""
    if "ray" not in sys.modules:
        return {}
    import ray

    if not ray.is_initialized() or ray.get_runtime_context().worker.mode != ray.WORKER_MODE:
        return {}
    context = ray.get_runtime_context()
    node = next(node for node in ray.nodes() if node["NodeID"] == context.get_node_id())
    return settings_for(context.get_assigned_resources(), node["Resources"])


def settings_for(assigned: Mapping[str, float], node: Mapping[str, float]) -> dict[str, Any]:
    """Ray enforces no reservation: an actor sees every core, and with no GPU of its own, every GPU."""
    threads = max(int(assigned.get("CPU", 0)), 1)
    if gpus := min(assigned.get("GPU", 0), 1):
        return {"threads": threads, "device": "cuda", "gpus_per_replica": gpus, "gpus_per_embedder": gpus}
    settings = {"threads": threads, "device": "cpu", "gpus_per_embedder": 0}
    # The KV cache gets at most half of the actor's memory, which by default is its cores' share.
    memory = assigned.get("memory") or node.get("memory", 0) * threads / max(node.get("CPU", 0), threads)
    if 0 < memory / 2 < cpu_cache_bytes(threads) and not os.environ.get(ENV_PREFIX + "KV_CACHE_BYTES"):
        settings["kv_cache_bytes"] = max(int(memory / 2), LEAST_CACHE_BYTES)
    return settings
