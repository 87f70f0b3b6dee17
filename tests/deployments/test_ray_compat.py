"""The patches to Ray stay in one module, and can be off. tests/clusters runs a server without them."""

import ast
import builtins
import contextlib
import importlib.metadata
import inspect
import re
from pathlib import Path
from unittest.mock import Mock

import pytest
import ray
from ray import serve

from gpt2_serve.cli.serve_config import partly_scaled_deployments
from gpt2_serve.cluster import local_node, options, ray_compat
from gpt2_serve.errors import StartupError
from tests.loopback import ROOT

PRIVATE = re.compile(r"ray(\.\w+)*\.(_(?!_)\w+|experimental|core|context|scripts)(\.|$)")
PUBLIC = ("ray.data.context",)


def private_names(node):
    """Returns the private names of Ray's that some code imports, or reaches from `ray` or `serve`."""
    names = []
    for each in ast.walk(node):
        if isinstance(each, ast.Import):
            names += [alias.name for alias in each.names]
        elif isinstance(each, ast.ImportFrom):
            names += [f"{each.module}.{alias.name}" for alias in each.names]
        elif isinstance(each, ast.Attribute):
            names.append(re.sub(r"^serve\.", "ray.serve.", ast.unparse(each)))
    return [name for name in names if PRIVATE.match(name) and not name.startswith(PUBLIC)]


@pytest.fixture
def installed(monkeypatch):
    """Yields a function that sets Ray's version, and the switch."""

    def install(version, switch=""):
        monkeypatch.setattr(importlib.metadata, "version", lambda _: version)
        monkeypatch.setenv(ray_compat.SWITCH, switch)
        ray_compat.off_notice.cache_clear()

    yield install
    ray_compat.off_notice.cache_clear()


@pytest.mark.parametrize(
    "code", ["import ray._raylet", "from ray.serve import _private", "ray._private.worker", "serve.context.x"]
)
def test_a_private_name_is_recognised(code):
    assert private_names(ast.parse(code))


def test_no_other_module_uses_a_private_name():
    files = {*ROOT.glob("gpt2_serve/**/*.py"), *ROOT.glob("deployments/*.py")} - {Path(ray_compat.__file__)}
    texts = {file: text for file in files if re.search(r"(import|from) ray\b", text := file.read_text())}
    assert texts
    assert {file: names for file, text in texts.items() if (names := private_names(ast.parse(text)))} == {}


@pytest.mark.parametrize(
    ("version", "switch", "cause"),
    [
        ("2.61.0", "", None),
        ("2.61.3", "1", None),
        ("2.61.0", "0", "GPT2_SERVE_RAY_PATCHES is 0"),
        ("2.62.0", "1", "not 2.62.0"),
        ("2.610.0", "", "not 2.610.0"),
        ("2.61.0.dev0", "", "not 2.61.0.dev0"),
    ],
)
def test_the_patches_are_on_only_with_the_tested_ray(installed, version, switch, cause):
    installed(version, switch)
    assert ray_compat.enabled() == (cause is None)
    assert cause is None or ray_compat.off_notice().endswith(cause)


def test_the_switch_is_0_or_1(installed):
    installed("2.61.0", "off")
    with pytest.raises(StartupError, match="must be 0 or 1"):
        ray_compat.enabled()


def test_the_pinned_ray_is_the_tested_one():
    assert f"\nray=={ray_compat.TESTED_RAY}." in (ROOT / "constraints.txt").read_text()


def test_no_patch_imports_anything_private_on_another_ray(installed, monkeypatch):
    installed("2.62.0")
    monkeypatch.setattr(serve, "status", Mock())
    monkeypatch.setattr(ray, "nodes", list)
    monkeypatch.setattr(ray, "available_resources", dict)
    imported, real_import = [], builtins.__import__

    def noting_import(name, globals=None, locals=None, fromlist=(), level=0):
        if globals is vars(ray_compat):
            imported.extend(f"{name}.{each}" for each in fromlist or [""])
        return real_import(name, globals, locals, fromlist, level)

    monkeypatch.setattr(builtins, "__import__", noting_import)
    patches = [node for node in ast.parse(inspect.getsource(ray_compat)).body if private_names(node)]
    assert patches
    for node in patches:
        assert any(ast.unparse(mark).startswith("_optional(") for mark in node.decorator_list), node.name
        result = getattr(ray_compat, node.name)(*(Mock() for _ in node.args.args))
        if isinstance(result, contextlib.AbstractContextManager):
            with result:
                pass
    assert [name for name in imported if PRIVATE.match(name)] == []


@pytest.mark.parametrize(
    ("switch", "variables", "nodes", "expected"),
    [
        ("1", {"RAY_SERVE_PROXY_USE_GRPC": "1"}, 1, "1"),
        ("1", {"RAY_SERVE_PROXY_USE_GRPC": "1"}, 2, None),
        ("1", {"RAY_SERVE_PROXY_USE_GRPC": "1", "RAY_CLUSTER_NAME": "a"}, 1, None),
        ("1", {"RAY_SERVE_PROXY_USE_GRPC": "1", options.USE_GRPC: "0"}, 1, None),
        ("1", {}, 1, None),
        ("0", {"RAY_SERVE_PROXY_USE_GRPC": "1", options.USE_GRPC: "1"}, 1, "0"),
    ],
)
def test_replicas_use_grpc_only_with_the_patches_and_on_one_machine(
    installed, monkeypatch, switch, variables, nodes, expected
):
    installed("2.61.0", switch)
    monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True}] * nodes)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert options.actor_options()["runtime_env"]["env_vars"].get(options.USE_GRPC) == expected


def test_a_ray_that_would_leave_loopback_is_not_started(monkeypatch):
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "192.0.2.1")
    monkeypatch.setattr(ray, "init", Mock(side_effect=AssertionError))
    with pytest.raises(StartupError, match=r"would listen on 192\.0\.2\.1"), local_node.local_node():
        pass


@pytest.mark.parametrize(
    ("deployments", "names"),
    [
        ([{"name": "A", "autoscaling_config": {"max_replicas": 2}}, {"name": "B"}], ["A"]),
        ([{"name": "A", "autoscaling_config": {"min_replicas": 1, "max_replicas": 2}}], []),
        (["malformed"], []),
        (None, []),
    ],
)
def test_an_autoscaling_config_that_needs_a_patch_is_found(deployments, names):
    application = {"import_path": options.IMPORT_PATH, "deployments": deployments}
    assert partly_scaled_deployments({"applications": [application]}) == names


def test_no_agent_is_given_a_port_that_ray_takes_for_itself(monkeypatch):
    from ray._private.node import Node
    from ray.autoscaler._private.constants import AUTOSCALER_METRIC_PORT
    from ray.dashboard.consts import DASHBOARD_METRIC_PORT

    offered = iter([40001, DASHBOARD_METRIC_PORT, AUTOSCALER_METRIC_PORT, 40003, 40005, 40007])
    monkeypatch.setattr(ray_compat, "_reserved_port", lambda: contextlib.nullcontext(next(offered)))
    monkeypatch.setattr("ray._raylet.persist_port", Mock())
    monkeypatch.setattr(Node, "start_raylet", Mock())
    with contextlib.ExitStack() as stack, ray_compat.not_waiting_for_agents(stack):
        Node.start_raylet(node := Mock())
    assert sorted(node._ray_params.update.call_args.kwargs.values()) == [40001, 40003, 40005, 40007]
