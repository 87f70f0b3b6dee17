"""One real Ray cluster of two nodes on loopback, with a tiny model and a key, for tests that break it."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
import ray
from ray import serve
from transformers import AutoTokenizer

from gpt2_serve.cli.serve_config import read_serve_config
from gpt2_serve.cluster import local
from gpt2_serve.cluster.options import DEDICATED
from tests.loopback import ROOT, free_port, wait_for
from tests.models import tiny_model
from tests.nodes import worker_node

KEY = "sk-a-key-for-tests"
QUICK_SCALING = {
    "min_replicas": 1,
    "max_replicas": 2,
    "target_ongoing_requests": 4,
    "upscale_delay_s": 0,
    "downscale_delay_s": 3,
    "metrics_interval_s": 0.5,
    "look_back_period_s": 1,
}


@dataclass
class Cluster:
    logs: Path
    http: httpx.Client
    lose_worker: Callable[[], None]

    def replicas(self, deployment):
        """Those that are running, or starting, or draining."""
        return [ray.get_actor(name) for name in ray.util.list_named_actors() if f"#{deployment}#" in name]

    def states(self, deployment):
        states = serve.status().applications["gpt2"].deployments[deployment].replica_states
        return {state: count for state, count in states.items() if count}

    def settle(self, generators=1):
        wait_for(lambda: self.states("Generator") == {"RUNNING": generators}, seconds=180)

    def log_of(self, deployment):
        return "".join(path.read_text() for path in (self.logs / "serve").glob(f"replica_*{deployment}*"))


@pytest.fixture(scope="package")
def cluster(tmp_path_factory, tiny_folder):
    folder = tmp_path_factory.mktemp("models") / "long"  # a context long enough to be cut short
    tiny_model(vocab_size=50257, n_embd=12, n_positions=1024, eos_token_id=50256).save_pretrained(folder)
    AutoTokenizer.from_pretrained(tiny_folder).save_pretrained(folder)
    port = free_port()
    config = read_serve_config(ROOT / "serve_config.yaml", None, port) | {"proxy_location": "HeadOnly"}
    application = config["applications"][0]
    application["args"] |= {"model": str(folder), "device": "cpu", "threads": 1, "max_retries": 1}
    application["args"] |= {"stuck_after_s": 8, "max_choices": 8, "max_computed_tokens": 20_000}
    application["deployments"][0] |= {"autoscaling_config": QUICK_SCALING, "health_check_period_s": 0.5}

    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setenv("GPT2_SERVE_API_KEYS", KEY)
        patch.setenv("RAY_SERVE_USE_GRPC_BY_DEFAULT", "0")  # as on several machines
        logs = stack.enter_context(local.local_cluster(num_cpus=1, num_gpus=0))
        local.deploy(config, logs)  # while there is one node, so that the queue may use SQLite
        worker = worker_node(
            num_cpus=1,
            num_gpus=0,
            labels={DEDICATED: "true"},
            object_store_memory=local.OBJECT_STORE_BYTES,
            dashboard_agent_listen_port=free_port(),
        )
        headers = {"Authorization": f"Bearer {KEY}"}
        http = httpx.Client(
            base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=180, trust_env=False
        )
        yield Cluster(logs, stack.enter_context(http), stack.enter_context(worker))
        serve.shutdown()  # while the worker, if it still lives, can let its replica go
