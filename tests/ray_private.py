"""Every use that the tests make of Ray's private APIs. Check this file when Ray is upgraded."""

import contextlib
from collections import Counter
from unittest.mock import patch

import psutil
import ray
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._raylet import IMPLICIT_RESOURCE_PREFIX, node_labels_match_selector
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.experimental import internal_kv
from ray.serve._private import api
from ray.serve._private.build_app import build_app
from ray.serve.context import _get_global_client


def deployments_of(application):
    """Returns the deployments that Serve would make of a bound application, by name."""
    return {deployment.name: deployment for deployment in build_app(application, name="gpt2").deployments}


def autoscaling_of(deployment):
    return deployment._deployment_config.autoscaling_config


def replica_states(deployment):
    """Counts a deployment's replicas by state. `serve.status()` is too slow to poll: a third of a second."""
    deployments = _get_global_client().get_serve_details()["applications"]["gpt2"]["deployments"]
    return Counter(replica["state"] for replica in deployments[deployment]["replicas"])


@contextlib.contextmanager
def counting_calls_for_bodies():
    """Yields a function that says how often replicas have called the proxy for a body, or for a hang-up."""
    (proxy,) = ray.get(_get_global_client()._controller.get_proxies.remote()).values()

    def in_proxy(function):
        return ray.get(proxy.__ray_call__.remote(lambda actor: function(actor.http_proxy)))

    def count(http):
        receive, http.calls = http.receive_asgi_messages, []
        http.receive_asgi_messages = lambda request: http.calls.append(request) or receive(request)

    in_proxy(count)
    try:
        yield lambda: in_proxy(lambda http: len(http.calls))
    finally:
        in_proxy(lambda http: delattr(http, "receive_asgi_messages"))


def giving_up_on_the_proxy_at_once():
    """Returns a context in which starting Serve times out, as it does on a busy machine."""
    return patch.object(api, "HTTP_PROXY_TIMEOUT", 0.001)


def node_types_of(cluster):
    """Returns each group's resources and labels, as Ray's autoscaler reads them from a RayCluster."""
    return _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]


def per_node_resource(deployment):
    """Returns the resource by which Serve enforces `max_replicas_per_node`."""
    return IMPLICIT_RESOURCE_PREFIX + deployment.name


def labels_match(labels, selector):
    return node_labels_match_selector(labels, selector)


@contextlib.contextmanager
def worker_node(**options):
    """Adds a node to a local Ray, which `ray start` refuses to do for a cluster that keeps to loopback.

    Yields a function that kills the node and all that runs on it, with no warning.
    """
    address = ray.get_runtime_context().gcs_address
    parameters = RayParams(gcs_address=address, include_log_monitor=False, node_manager_port=0, **options)
    node = Node(parameters, head=False, shutdown_at_exit=False, spawn_reaper=False)

    def kill():
        roots = [psutil.Process(process.pid) for _, process in node.live_processes()]
        for process in [each for root in roots for each in (root, *root.children(recursive=True))]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    try:
        yield kill
    finally:
        node.kill_all_processes(check_alive=False, allow_graceful=True)


def stored_by_serve():
    """Returns Serve's checkpoints, which hold its config and each deployment's arguments, as Redis would."""
    keys = internal_kv._internal_kv_list("", namespace="serve")
    return b"".join(internal_kv._internal_kv_get(key, namespace="serve") or b"" for key in keys)
