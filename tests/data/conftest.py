"""One real Ray cluster of two nodes on loopback, with a core each. The tests' process is its driver."""

import os
from typing import NamedTuple

import pytest
import ray

from gpt2_serve import LLM
from gpt2_serve.cluster import ray_compat
from gpt2_serve.cluster.local_node import OBJECT_STORE_BYTES, local_node
from tests.loopback import free_port, wait_for
from tests.ray_private import worker_node


class Cluster(NamedTuple):
    address: str
    environment: dict[str, str]  # the whole of it, for a process that is to join
    nodes: list[str]  # their ids, the driver's first


@pytest.fixture(scope="package")
def two_nodes():
    options = {"num_cpus": 1, "num_gpus": 0}
    with (
        ray_compat.quiet_driver(),
        local_node(include_dashboard=False, **options),
        worker_node(
            object_store_memory=OBJECT_STORE_BYTES, dashboard_agent_listen_port=free_port(), **options
        ),
    ):
        context = ray.get_runtime_context()
        wait_for(lambda: ray.cluster_resources()["CPU"] == 2)
        nodes = sorted((node["NodeID"] for node in ray.nodes()), key=lambda id: id != context.get_node_id())
        # HOME holds the token, and a switch keeps the driver to loopback.
        environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        yield Cluster(context.gcs_address, environment, nodes)


@pytest.fixture(scope="package")
def llm(tiny_folder):
    with LLM(tiny_folder, device="cpu", threads=1) as llm:
        yield llm
