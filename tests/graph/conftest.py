"""One real Ray cluster, running serve_config.yaml with the real GPT-2, for all the tests in this folder."""

import copy
from dataclasses import dataclass
from pathlib import Path

import pytest
from ray import serve

from gpt2_serve.cli.serve_config import read_serve_config
from gpt2_serve.cluster import local
from tests.loopback import ROOT, free_port, wait_for

STALL_TIMEOUT_S = 2


@dataclass
class Graph:
    config: dict
    logs: Path
    port: int
    model_dir: Path

    def stats(self, deployment="Generator"):
        return serve.get_deployment_handle(deployment, "gpt2").stats.remote().result()

    def set_batching(self, **user_config):
        config = copy.deepcopy(self.config)
        config["applications"][0]["deployments"][0]["user_config"] |= user_config
        local.deploy(config, self.logs)
        wanted = config["applications"][0]["deployments"][0]["user_config"]
        wait_for(lambda: self.stats()["batching"] == wanted)


@pytest.fixture(scope="package")
def graph(tmp_path_factory):
    port, model_dir = free_port(), tmp_path_factory.mktemp("model_dir")
    config = read_serve_config(ROOT / "serve_config.yaml", None, port)
    config["applications"][0]["args"] |= {
        "device": "cpu",
        "model_dir": str(model_dir),
        "stall_timeout_s": STALL_TIMEOUT_S,
        "max_waiting_rows": 100,
    }
    with local.local_cluster(num_cpus=2, num_gpus=0) as logs:
        local.deploy(config, logs)
        yield Graph(config, logs, port, model_dir)


@pytest.fixture
def origin(graph):
    return f"http://127.0.0.1:{graph.port}"
