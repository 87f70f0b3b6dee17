"""What the builder makes of the settings of the Embedder and the Pipeline."""

import asyncio
import subprocess
import sys

import pytest

from gpt2_serve.cluster.clients import EmbedderClient
from gpt2_serve.errors import ModelUnavailable, StartupError
from gpt2_serve.settings import Settings
from tests.deployments.test_app import deployments_on
from tests.ray_private import autoscaling_of


def graph_of(monkeypatch, gpus=0, **args):
    return deployments_on({"CPU": 32, "GPU": gpus}, monkeypatch, **args)


def test_a_share_of_a_gpu_is_reserved_and_caps_the_replicas(monkeypatch):
    graph = graph_of(monkeypatch, gpus=1, gpus_per_replica=0.5, gpus_per_embedder=0.25)
    for name, share, most in (("Embedder", 0.25, 2), ("Pipeline", 0, 8)):
        scaling = autoscaling_of(graph[name])
        assert (scaling.min_replicas, scaling.initial_replicas, scaling.max_replicas) == (0, 0, most)
        assert graph[name].ray_actor_options["num_gpus"] == share


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"task": "image-classification"}, "'image-classification': /forward runs only"),
        ({"pipeline_model": "dslim/bert-base-NER"}, "pipeline_model is set, but the task is text-generation"),
        ({"gpus_per_embedder": 0.5}, "gpus_per_embedder is 0.5, but Ray finds no GPU"),
        ({"gpus_per_pipeline": 0.5, "gpus": 1}, "gpus_per_pipeline is 0.5, .* set gpus_per_replica lower"),
    ],
)
def test_what_could_never_run_stops_the_start(monkeypatch, args, message):
    with pytest.raises(StartupError, match=message):
        graph_of(monkeypatch, **args)


def test_a_replica_that_never_starts_is_reported_after_the_short_deadline():
    class NoReplica:
        deployment_name = "Embedder"

        def options(self, method_name, _by_reference):
            return self

        def remote(self):
            return asyncio.Future()

    client = EmbedderClient(NoReplica(), Settings(call_timeout_s=0.01))
    with pytest.raises(ModelUnavailable, match="all-MiniLM-L6-v2 has no replica"):
        asyncio.run(client.info())


def test_importing_the_deployments_loads_no_tensor_library():
    check = "import sys, deployments.app; sys.exit(bool({'torch', 'transformers'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
