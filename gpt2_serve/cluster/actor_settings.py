"""Turns the resources that Ray gave this process into an LLM's settings. Importing it does not import Ray."""

import os
import sys
from collections.abc import Mapping
from typing import Any

from gpt2_serve.cluster import ray_compat
from gpt2_serve.engine.sizing import cpu_cache_bytes
from gpt2_serve.settings import ENV_PREFIX

LEAST_CACHE_BYTES = 640 << 20  # holds one context of GPT-2 XL in float32


def actor_settings() -> dict[str, Any]:
    """Returns the settings for this actor or task. Anywhere else there are none."""
    if "ray" not in sys.modules or not ray_compat.in_worker():
        return {}
    import ray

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
