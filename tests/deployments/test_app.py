"""The graph that the builder binds for serve_config.yaml. tests/k8s has the same for the RayService."""

import subprocess
import sys

import ray
import yaml
from ray.serve.schema import ServeDeploySchema

from deployments.app import build
from gpt2_serve.cli.serve_config import default_config
from gpt2_serve.cluster.options import CONTROLLER_ENVIRONMENT
from tests.loopback import ROOT
from tests.ray_private import autoscaling_of, deployments_of

CONFIG = yaml.safe_load((ROOT / "serve_config.yaml").read_text())


def deployments_on(resources, monkeypatch, **args):
    monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": resources}])
    return deployments_of(build(CONFIG["applications"][0]["args"] | args))


def bounds_of(deployment):
    scaling = autoscaling_of(deployment)
    return (scaling.min_replicas, scaling.max_replicas) if scaling else (deployment.num_replicas,) * 2


def test_the_config_has_no_key_that_serve_would_ignore():
    assert ServeDeploySchema.model_validate(CONFIG).model_dump(mode="json", exclude_unset=True) == CONFIG
    assert CONFIG["controller_options"] == default_config()["controller_options"]


def test_the_controllers_environment_is_the_same_wherever_it_is_written():
    for config in (default_config(), CONFIG):
        assert config["controller_options"] == {"runtime_env": {"env_vars": CONTROLLER_ENVIRONMENT}}


def test_each_deployment_has_its_bounds_and_the_maxima_fit_the_machine(monkeypatch):
    graph = deployments_on({"CPU": 32}, monkeypatch)
    assert {name: bounds_of(d) for name, d in graph.items()} == {
        "Ingress": (1, 8),
        "Tokenizer": (1, 8),
        "Generator": (1, 2),
        "Cache": (1, 1),
        "Embedder": (0, 8),
        "Pipeline": (0, 8),
        "Jobs": (1, 1),
    }
    assert sum(bounds_of(d)[1] * d.ray_actor_options["num_cpus"] for d in graph.values()) == 32


def test_the_generator_reserves_a_gpu_when_ray_has_one(monkeypatch):
    graph = deployments_on({"CPU": 2, "GPU": 1}, monkeypatch)
    assert [name for name, d in graph.items() if d.ray_actor_options["num_gpus"]] == ["Generator"]


def test_the_ingress_does_not_import_sqlalchemy():
    check = "import sys, deployments.ingress; sys.exit('sqlalchemy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], cwd=ROOT).returncode == 0
