"""One real Ray cluster of two nodes on loopback, for tests that break it. Each begins with it whole.

It has tiny models, a key, a real pipeline, and an embedding model whose folder a test may take away.
"""

import contextlib
import os
from pathlib import Path

import httpx
import pytest
import ray
from ray import serve

from gpt2_serve.cli.serve_config import read_serve_config
from gpt2_serve.cluster import local
from gpt2_serve.cluster.local_node import OBJECT_STORE_BYTES
from gpt2_serve.cluster.options import DEDICATED
from tests.databases import empty_database
from tests.loopback import ROOT, free_port, wait_for
from tests.ray_private import replica_states, worker_node
from tests.services.hosted.encoders import save_tiny_encoder

NER = "dslim/bert-base-NER"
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


class Cluster:
    def __init__(self, logs, http, encoder_folder, stack):
        self.logs, self.http, self.encoder_folder = logs, http, encoder_folder
        self._stack = stack
        self._kill_worker = None

    def replicas(self, deployment):
        """Those that are running, or starting, or draining."""
        return [ray.get_actor(name) for name in ray.util.list_named_actors() if f"#{deployment}#" in name]

    def states(self, deployment):
        return replica_states(deployment)

    def settle(self, generators=1):
        wait_for(lambda: self.states("Generator") == {"RUNNING": generators}, seconds=180)

    def log_of(self, deployment):
        return "".join(path.read_text() for path in (self.logs / "serve").glob(f"replica_*{deployment}*"))

    def lose_worker(self):
        self._kill_worker()
        self._kill_worker = None

    def restore(self):
        """Replaces a lost worker node, and waits for one of each replica that must always run."""
        if not self._kill_worker:
            wait_for(lambda: sum(node["Alive"] for node in ray.nodes()) == 1, seconds=180)
            worker = worker_node(
                num_cpus=1,
                num_gpus=0,
                labels={DEDICATED: "true"},
                object_store_memory=OBJECT_STORE_BYTES,
                dashboard_agent_listen_port=free_port(),
            )
            self._kill_worker = self._stack.enter_context(worker)
        wait_for(lambda: all(map(self._has_one, ("Generator", "Tokenizer", "Cache"))), seconds=180)
        wait_for(lambda: self.http.get("/health").status_code == 200)

    def _has_one(self, deployment):
        """Serve's status can still count a replica that was killed, which Ray no longer lists."""
        return self.states(deployment) == {"RUNNING": 1} and len(self.replicas(deployment)) == 1


@pytest.fixture(scope="package")
def started(tmp_path_factory, long_folder, tiny_folder):
    folder = tmp_path_factory.mktemp("faults")
    encoder = Path(save_tiny_encoder(folder / "late", add_pooling_layer=False))
    port = free_port()
    config = read_serve_config(ROOT / "serve_config.yaml", None, port) | {"proxy_location": "HeadOnly"}
    application = config["applications"][0]
    application["args"] |= {"model": str(long_folder), "device": "cpu", "threads": 1, "max_retries": 1}
    application["args"] |= {"stuck_after_s": 8, "max_choices": 8, "max_computed_tokens": 150_000}
    application["args"] |= {"embedding_model": str(encoder), "task": "ner", "pipeline_model": NER}
    application["args"]["models"] = {"other": str(tiny_folder), "missing": str(folder / "missing")}
    application["deployments"][0] |= {"autoscaling_config": QUICK_SCALING, "health_check_period_s": 0.5}
    application["deployments"] += [
        {"name": name, "health_check_period_s": 0.5} for name in ("Tokenizer", "Embedder")
    ]

    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        database = empty_database("postgresql" if os.environ.get("TEST_POSTGRES_URL") else "sqlite", folder)
        patch.setenv("GPT2_SERVE_DATABASE_URL", stack.enter_context(database))
        patch.setenv("GPT2_SERVE_API_KEYS", KEY)
        patch.setenv("RAY_SERVE_USE_GRPC_BY_DEFAULT", "0")  # as on several machines
        logs = stack.enter_context(local.local_cluster(num_cpus=1, num_gpus=0, include_dashboard=False))
        local.deploy(config, logs)  # while there is one node, so that the queue may use SQLite
        deployments = serve.status().applications["gpt2"].deployments
        assert not deployments["Embedder"].replica_states
        assert not deployments["Pipeline"].replica_states
        headers = {"Authorization": f"Bearer {KEY}"}
        http = httpx.Client(
            base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=180, trust_env=False
        )
        yield Cluster(logs, stack.enter_context(http), encoder, stack)
        serve.shutdown()  # while the worker, if it still lives, can let its replica go


@pytest.fixture
def cluster(started):
    started.restore()
    return started


@pytest.fixture
def http(cluster):
    return cluster.http
