"""The patches: every use of Ray's private APIs. Each adds speed or polish, and the product works without it.

They are on only with the tested Ray, and `GPT2_SERVE_RAY_PATCHES=0` turns them off there too. A function
that is off runs the stand-in named above it, which uses Ray's public API or does nothing. To accept a new
Ray, read each function against its source, change `TESTED_RAY`, and run the tests that start a cluster.

Importing this module does not import Ray, which reads its switches from the environment as it loads.
"""

import asyncio
import contextlib
import functools
import importlib.metadata
import itertools
import os
import pickle
import re
import signal
import socket
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from gpt2_serve.cluster import fork_server
from gpt2_serve.errors import StartupError, quote

if TYPE_CHECKING:
    from ray.serve.schema import ApplicationStatusOverview

TESTED_RAY = "2.61"
SWITCH = "GPT2_SERVE_RAY_PATCHES"
RAYS_METRIC_PORTS = 44217, 44227  # its autoscaler and dashboard take these, even if they are reserved

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@functools.cache
def off_notice() -> str | None:
    """Returns a line for the log that says why the patches are off, or None if they are on."""
    switch, version = os.environ.get(SWITCH) or "1", importlib.metadata.version("ray")
    if switch not in ("0", "1"):
        raise StartupError(f"{SWITCH} is {quote(switch)}, but must be 0 or 1")
    if switch == "0":
        return f"the optional patches to Ray are off, since {SWITCH} is 0"
    if not re.fullmatch(rf"{re.escape(TESTED_RAY)}\.\d+", version):
        return f"the optional patches to Ray are off, since they are for Ray {TESTED_RAY}, and not {version}"
    return None


def enabled() -> bool:
    return off_notice() is None


def _do_nothing(*_: object, **__: object) -> None:
    pass


def _optional(
    otherwise: Callable[..., Any] = _do_nothing,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Marks a patch. While the patches are off, `otherwise` is called in its place."""

    def mark(patch: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(patch)
        def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
            return (patch if enabled() else otherwise)(*arguments, **options)

        return call

    return mark


# Starting a local node. `node` holds what must last as long as the node does.


@_optional(otherwise=contextlib.nullcontext)
@contextlib.contextmanager
def forking_workers(node: contextlib.ExitStack) -> Iterator[None]:
    """Makes a node that starts meanwhile fork its workers from `fork_server.py`, which is quicker."""
    from unittest.mock import patch

    from ray._private import ray_constants
    from ray._private.workers import setup_worker

    variables = node.enter_context(fork_server.running(setup_worker.__file__))
    # Ray's spare workers would have no runtime environment, and so would never be used.
    variables["RAY_enable_worker_prestart"] = "0"
    added = variables.keys() - os.environ.keys()
    os.environ.update(variables)
    try:
        # Ray joins this name to a folder, which an absolute path replaces.
        with patch.object(ray_constants, "SETUP_WORKER_FILENAME", fork_server.__file__):
            yield
    finally:
        for name in added:
            del os.environ[name]


@_optional(otherwise=contextlib.nullcontext)
@contextlib.contextmanager
def not_waiting_for_agents(node: contextlib.ExitStack) -> Iterator[None]:
    """Chooses the agents' ports for a node that starts meanwhile, and writes the files that announce them.

    The raylet aborts unless its agents write those files within 15 seconds, which a busy machine can miss.
    No switch gives them longer.
    """
    from unittest.mock import patch

    from ray._private.node import Node
    from ray._raylet import persist_port  # type: ignore[attr-defined]

    names = "metrics_agent", "metrics_export", "runtime_env_agent", "dashboard_agent_listen"
    reserved = (node.enter_context(_reserved_port()) for _ in itertools.count())
    usable = (port for port in reserved if port not in RAYS_METRIC_PORTS)
    ports = {f"{name}_port": next(usable) for name in names}
    start = Node.start_raylet

    def start_with_ports(self: Any, *arguments: Any, **options: Any) -> None:
        self._ray_params.update(**ports)
        for name, port in ports.items():
            persist_port(self._session_dir, self._node_id, name, port)
        start(self, *arguments, **options)

    with patch.object(Node, "start_raylet", start_with_ports):
        yield


@contextlib.contextmanager
def _reserved_port() -> Iterator[int]:
    """Linux gives a bound port to nobody who asks for a free one, but lets a server that names it listen."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port: int = holder.getsockname()[1]
        if sys.platform != "linux":
            holder.close()
        yield port


@_optional()
def job_importing_from(folders: list[str]) -> Any:
    """Returns a JobConfig whose workers look for modules in this order. Ray puts the current folder first."""
    from ray.job_config import JobConfig

    class Ordered(JobConfig):
        def _serialize(self) -> str:
            self._py_driver_sys_path = [os.path.abspath(folder) for folder in reversed(folders)]
            return super()._serialize()

    return Ordered()


# Serve's replicas


@_optional(otherwise=lambda handle, method: handle.options(method_name=method))
def actor_call_handle(handle: Any, method: str) -> Any:
    """Returns a handle that never uses gRPC, so that the caller alone decides on retries.

    Over gRPC, Serve repeats a call, with no limit, if its replica dies before its acceptance has arrived.
    """
    return handle.options(method_name=method, _by_reference=True)


@_optional(otherwise=lambda handle: False)  # `options.actor_options` then keeps replicas to actor calls
def uses_grpc(handle: Any) -> bool:
    return not handle.handle_options._by_reference


@_optional()
def read_bodies_from_scope(key: str) -> None:
    """Makes this replica ask the proxy nothing about a request whose scope has its whole body at `key`.

    An Event takes the body's place. Once that is set, the proxy's messages follow, from the body again.
    """
    from ray.serve._private.common import StreamingHTTPRequest

    ask_proxy = vars(StreamingHTTPRequest)["receive_asgi_messages"].fget

    def source_of_messages(request: StreamingHTTPRequest) -> Any:
        if key not in request.asgi_scope:
            return ask_proxy(request)
        unread = [{"type": "http.request", "body": request.asgi_scope[key], "more_body": False}]
        wanted = request.asgi_scope[key] = asyncio.Event()

        async def next_messages(metadata: object) -> Any:
            if unread:
                return pickle.dumps([unread.pop()])
            await wanted.wait()  # Serve cancels this when the request ends
            return await ask_proxy(request)(metadata)

        return next_messages

    StreamingHTTPRequest.receive_asgi_messages = property(source_of_messages)  # type: ignore[assignment, method-assign]


def _public_applications() -> dict[str, "ApplicationStatusOverview"]:
    from ray import serve

    return serve.status().applications


@_optional(otherwise=_public_applications)
def applications() -> dict[str, "ApplicationStatusOverview"]:
    """Returns `serve.status().applications`, without the 0.1 s that it spends on validating every config."""
    from ray.serve.context import _get_global_client
    from ray.serve.schema import ApplicationStatusOverview, DeploymentStatusOverview

    def overview(deployment: dict[str, Any]) -> DeploymentStatusOverview:
        states = Counter(replica["state"] for replica in deployment["replicas"])
        return DeploymentStatusOverview(
            deployment["status"], deployment["status_trigger"], states, deployment["message"]
        )

    client: Any = _get_global_client()
    return {
        name: ApplicationStatusOverview(
            application["status"],
            application["message"],
            application["last_deployed_time_s"],
            {name: overview(deployment) for name, deployment in application["deployments"].items()},
        )
        for name, application in client.get_serve_details()["applications"].items()
    }


@_optional()
def first_value(key: str, make: Callable[[], str]) -> str | None:
    """Returns the value that the cluster first stored under a key. With the patches off, returns None."""
    from ray.experimental.internal_kv import _internal_kv_get, _internal_kv_put

    if _internal_kv_get(key, namespace="gpt2-serve") is None:
        _internal_kv_put(key, make(), overwrite=False, namespace="gpt2-serve")
    return str(_internal_kv_get(key, namespace="gpt2-serve").decode())


# Serve's controller


@_optional()
def edit_autoscaling_overrides(
    import_path: str, edit: Callable[[dict[str, Any], dict[str, Any]], dict[str, Any]]
) -> None:
    """Makes this controller pass an application's `autoscaling_config`, and the builder's, through `edit`."""
    from ray.serve._private import application_state

    override = application_state.override_deployment_info

    def override_edited(infos: Any, config: Any, *arguments: Any, **options: Any) -> Any:
        if config and config.import_path == import_path:
            config = config.model_copy(deep=True)
            for given in config.deployments:
                built = given.name in infos and infos[given.name].deployment_config.autoscaling_config
                if built and isinstance(given.autoscaling_config, dict) and given.num_replicas != "auto":
                    given.autoscaling_config = edit(given.autoscaling_config, built.model_dump())
        return override(infos, config, *arguments, **options)

    application_state.override_deployment_info = override_edited  # type: ignore[assignment]


@_optional()
def reconfigure_with_arg(import_path: str, arg: str, deployments: tuple[str, ...]) -> None:
    """Makes this controller restart nothing when only one of an application's `args` changes.

    The arg, which is a mapping, then reaches the deployments under its name in their `user_config`.
    """
    from ray.serve._private import application_state
    from ray.serve.schema import DeploymentSchema

    version_of = application_state.get_app_code_version  # type: ignore[attr-defined]
    override = application_state.override_deployment_info

    def version_without(config: Any) -> str:
        if config.import_path == import_path:
            config = config.model_copy(update={"args": {k: v for k, v in config.args.items() if k != arg}})
        return version_of(config)

    def override_with(infos: Any, config: Any, *arguments: Any, **options: Any) -> Any:
        if config and config.import_path == import_path:
            given = {each.name: each for each in config.deployments}
            for name in deployments:
                each = given.get(name) or DeploymentSchema(name=name)
                own = each.user_config if isinstance(each.user_config, dict) else {}
                given[name] = each.model_copy(update={"user_config": {arg: config.args.get(arg) or {}} | own})
            config = config.model_copy(update={"deployments": list(given.values())})
        return override(infos, config, *arguments, **options)

    application_state.get_app_code_version = version_without  # type: ignore[attr-defined, assignment]
    application_state.override_deployment_info = override_with  # type: ignore[assignment]


@_optional()
def check_args_first(import_path: str, check: Callable[[dict[str, Any]], None]) -> None:
    """Makes this controller pass an application's `args` to `check`, before it stores or logs a config."""
    from ray.serve._private import controller

    first_step = controller.calculate_target_capacity_direction

    def checked(curr_config: Any, new_config: Any, **options: Any) -> Any:
        for application in new_config.applications:
            if application.import_path == import_path:
                check(application.args)
        return first_step(curr_config, new_config, **options)

    controller.calculate_target_capacity_direction = checked  # type: ignore[assignment]


@_optional()
def stop_proxies_last() -> None:
    """Makes this controller keep its proxies until the replicas have drained. It would kill them first."""
    from ray.serve._private.deployment_state import DeploymentStateManager
    from ray.serve._private.proxy_state import ProxyStateManager

    stop_replicas, stop_proxies = DeploymentStateManager.shutdown, ProxyStateManager.shutdown
    replicas_gone = False

    def stop_replicas_noting(manager: Any) -> None:  # both are called at each turn of the controller's loop
        nonlocal replicas_gone
        stop_replicas(manager)
        replicas_gone = manager.is_ready_for_shutdown()

    def stop_proxies_if_idle(manager: Any) -> None:
        if replicas_gone:
            stop_proxies(manager)

    DeploymentStateManager.shutdown = stop_replicas_noting  # type: ignore[method-assign]
    ProxyStateManager.shutdown = stop_proxies_if_idle  # type: ignore[assignment, method-assign]


# The driver of `--ray`


@_optional(otherwise=lambda: "auto")  # which `ray.init` then resolves
def running_cluster_address() -> str:
    """Returns the host:port that "auto" stands for."""
    from ray._private.services import get_ray_address_from_environment

    try:
        return str(get_ray_address_from_environment("auto", None))
    except ConnectionError:
        raise StartupError("no Ray cluster is running on this machine") from None


@_optional()
def check_cluster(address: str, timeout_s: int) -> None:
    """Raises unless a driver here can join. Alone, `ray.init` would take minutes to find that out."""
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
    from ray._private.services import find_node_ids
    from ray._raylet import GcsClient  # type: ignore[attr-defined]

    ensure_token_if_auth_enabled(create_token_if_missing=False)
    with _muted():
        nodes = GcsClient(address=address).get_all_node_info(timeout=timeout_s)
    if not {node.hex() for node in nodes} & set(find_node_ids()):
        raise StartupError(
            f"this machine is not a node of the Ray cluster at {address}: run the command on one, "
            f"or first run `ray start --address {address} --num-cpus 0` here"
        )


@_optional(otherwise=contextlib.nullcontext)
@contextlib.contextmanager
def quiet_driver() -> Iterator[None]:
    """Keeps the output of Ray's core and workers off the terminal of a driver that connects meanwhile."""
    from unittest.mock import patch

    from ray._private import ray_constants, worker

    rays_connect = worker.connect

    def connect(*arguments: Any, **options: Any) -> None:
        # The driver's C++ core writes errors to the terminal, and each of Ray Data's actor pools causes one.
        # The level is set only here, so that a local cluster's other processes keep their logs.
        with _holding_interrupts(), _muted(), patch.dict(os.environ, RAY_BACKEND_LOG_LEVEL="fatal"):
            rays_connect(*arguments, **options)

    with (
        patch.object(worker, "connect", connect),
        patch.object(worker, "print_to_stdstream", _do_nothing),  # it reports each worker that dies
        patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),  # a C++ trace at SIGTERM
    ):
        yield


@contextlib.contextmanager
def _holding_interrupts() -> Iterator[None]:
    """Delays Ctrl-C. A driver that is interrupted as it connects crashes at exit."""
    held = []
    handler = signal.signal(signal.SIGINT, lambda number, _: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            signal.raise_signal(signal.SIGINT)


@contextlib.contextmanager
def _muted() -> Iterator[None]:
    """Discards what is written to standard output and error, by C++ too."""
    with contextlib.ExitStack() as restore, open(os.devnull, "wb") as nowhere:
        for stream in (1, 2):
            restore.callback(os.close, saved := os.dup(stream))
            restore.callback(os.dup2, saved, stream)
            os.dup2(nowhere.fileno(), stream)
        yield


def _public_free_resources() -> list[dict[str, float]]:
    """The public API gives only the cluster's sum, so each of several nodes is taken to be idle."""
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return nodes if len(nodes) > 1 else [ray.available_resources()]


@_optional(otherwise=_public_free_resources)
def free_resources() -> list[dict[str, float]]:
    """Returns what nothing has reserved on each live node."""
    from ray._private.state import available_resources_per_node

    return list(available_resources_per_node().values())
