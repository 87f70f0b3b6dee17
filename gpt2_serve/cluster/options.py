"""The Serve options that the deployments share, and the environment of Serve's controller and replicas."""

import os
from typing import Any

from gpt2_serve.cluster import ray_compat

IMPORT_PATH = "deployments.app:build"  # by which a Serve config names the builder

# Serve's controller passes these on to the proxies. serve_config.yaml and k8s/base/rayservice.yaml repeat
# them, and tests check that all agree. The manifest leaves out gRPC, which would not notice a silent node.
CONTROLLER_ENVIRONMENT = {
    # Lets the proxy close the connection of a client that stalls, and keep a reply to its reader's pace.
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "deployments.proxy.middleware",
    # Lets an `autoscaling_config` name only what it changes, and streams finish when Serve shuts down.
    # It also refuses a config with a secret in its `args` before Ray has logged them.
    "RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH": "deployments.controller.setup",
    # At the defaults of 5 and 10, the controller kills a proxy that is only slow, on a busy machine.
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "120",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "30",
    # A frozen replica would otherwise keep its requests, and its cores, for 5 more minutes.
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
    # At its default of 0.1, the controller takes a twentieth of a core from the generator.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    # The proxy talks to the ingress as replicas talk to each other, which halves its cost per message.
    "RAY_SERVE_PROXY_USE_GRPC": "1",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**31 - 1),  # the default, 4 MiB, is under our limits
}

# These cut what a message between replicas costs. They need handlers that never block their loop.
REPLICA_ENVIRONMENT = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**31 - 1),
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000",
}
LIBRARY_ENVIRONMENT = {
    "TOKENIZERS_PARALLELISM": "false",  # its pool would put short prompts behind long ones
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}
# For a replica that reserves no GPU, and must still see them all.
SEE_ALL_GPUS = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}

# Makes replicas call each other over gRPC.
USE_GRPC = "RAY_SERVE_USE_GRPC_BY_DEFAULT"

DRAIN_S = 300  # a replica that is going away may finish its streams
DEDICATED = "gpt2-serve/dedicated"  # a node with this label "true" takes only replicas that reserve something
COMMON: dict[str, Any] = {
    "logging_config": {"enable_access_log": False},  # the ingress writes the one line of a request
    # Three silences replace a replica. At the default of 30, callers would give up before a frozen one was.
    "health_check_timeout_s": 20,
}


def actor_options(num_cpus: int = 0, num_gpus: float = 0) -> dict[str, Any]:
    """Returns a replica's actor options. Only the generator reserves cores: the others are mostly idle."""
    options: dict[str, Any] = {
        "num_cpus": num_cpus,
        "num_gpus": num_gpus,
        "runtime_env": {"env_vars": REPLICA_ENVIRONMENT | _transport() | LIBRARY_ENVIRONMENT},
    }
    if not num_cpus and not num_gpus:
        options["label_selector"] = {DEDICATED: "!true"}
    return options


def _transport() -> dict[str, str]:
    """Returns how replicas call each other: over gRPC if the config asks that of the proxy, on one machine.

    A call costs a third to a half less that way. But Serve's gRPC would not notice a machine that goes
    silent. It may also repeat a call whose replica dies, which only a patch can prevent.
    """
    import ray

    if not ray_compat.enabled():
        return {USE_GRPC: "0"}
    asked = os.environ.get("RAY_SERVE_PROXY_USE_GRPC") == "1"  # the builder inherits the controller's
    if not asked or USE_GRPC in os.environ or on_kuberay():
        return {}
    return {USE_GRPC: "1"} if sum(node["Alive"] for node in ray.nodes()) == 1 else {}


def on_kuberay() -> bool:
    """Returns whether this is a KubeRay pod. Its cluster can grow after the graph is built."""
    return "RAY_CLUSTER_NAME" in os.environ


def scaling(least: int, most: int, target: int) -> dict[str, Any]:
    return {
        "min_replicas": least,
        "initial_replicas": max(least, 1),
        "max_replicas": most,
        "target_ongoing_requests": target,
        "upscale_delay_s": 10,
        "downscale_delay_s": 300,
    }
