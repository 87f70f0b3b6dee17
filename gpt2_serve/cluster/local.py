"""Runs a Serve config on a new local Ray cluster: deploys it, waits until it serves, and drains it."""

import contextlib
import http.client
import importlib.metadata
import io
import json
import logging
import re
import ssl
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray
import yaml
from pydantic import ValidationError
from ray import serve
from ray.serve.schema import ServeDeploySchema

from gpt2_serve.cluster import ray_compat
from gpt2_serve.cluster.local_node import START_TIMEOUT_S, local_node
from gpt2_serve.cluster.proxy_limits import is_sending
from gpt2_serve.errors import StartupError

POLL_S = 0.25
CUT_OFF_S = 5  # to end the requests that a drain has left
LAST_BYTES_S = 2  # for a proxy that cannot be asked whether it has sent them


@contextlib.contextmanager
def local_cluster(**options: Any) -> Iterator[Path]:
    """Yields the folder of Ray's logs. `private_home.isolate` must have run before Ray was imported."""
    with local_node(namespace="serve", **options) as logs:
        try:
            yield logs
        finally:
            serve.shutdown()


def check_config(config: dict[str, Any]) -> None:
    """Refuses what Serve would, without waiting for Ray to start."""
    try:
        ServeDeploySchema.model_validate(config)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise StartupError(f"the Serve config is invalid at {where}: {first['msg']}") from None


def deploy(config: dict[str, Any], logs: Path) -> None:
    """Does `serve run` with a Serve config, and waits until it serves. Alone, that command never says."""
    logging.getLogger("ray.serve").disabled = True
    try:
        try:
            _serve_run(config)
        except TimeoutError:  # Serve gives its proxy a minute. A second run goes on without waiting for it
            _serve_run(config)
    except Exception as error:
        raise StartupError(f"Ray Serve did not start: {error}") from error
    while not _running(logs):
        time.sleep(POLL_S)
    _wait_for_routes(ServeDeploySchema.model_validate(config))


def _serve_run(config: dict[str, Any]) -> None:
    """Runs the command in this process, since a child would spend seconds on importing Ray."""
    command = importlib.metadata.distribution("ray").entry_points["serve"].load()
    ours = str(Path(__file__).parents[2])  # the current folder may have a `deployments` package of its own
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file, contextlib.redirect_stdout(io.StringIO()):
        yaml.safe_dump(config, file, sort_keys=False)
        file.flush()
        command(["run", file.name, "--non-blocking", "--app-dir", ours], standalone_mode=False)


def _running(logs: Path) -> bool:
    applications = ray_compat.applications().values()
    for application in applications:
        messages = "\n".join(
            [application.message, *(each.message for each in application.deployments.values())]
        )
        # Serve retries a constructor, but what this package refused once it will refuse again.
        if refusal := startup_error_in(messages):
            raise StartupError(refusal)
        if application.status == "DEPLOY_FAILED":
            cause = messages.strip().splitlines()[-1]
            raise StartupError(f"the graph did not start: {cause} (logs: {logs / 'serve'})")
    return bool(applications) and all(application.status == "RUNNING" for application in applications)


def startup_error_in(status_message: str) -> str | None:
    """Returns the message of a constructor's StartupError. Serve reports it only inside a traceback."""
    found = re.search(r"StartupError: (.+)", status_message)
    return found[1] if found else None


def _wait_for_routes(config: ServeDeploySchema) -> None:
    """On a busy machine, the proxy answers 404 for a while after the applications have started."""
    if config.proxy_location == "Disabled":
        return
    wanted = {application.name for application in config.applications if application.route_prefix}
    deadline = time.monotonic() + START_TIMEOUT_S
    while not wanted <= _routed_applications(config):
        if time.monotonic() > deadline:
            raise StartupError(f"Serve's proxy did not list the graph's routes within {START_TIMEOUT_S} s")
        time.sleep(POLL_S)


def _routed_applications(config: ServeDeploySchema) -> set[str]:
    options = config.http_options
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(options.host, options.host)
    if options.ssl_certfile:
        unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # the certificate names the public host
        unverified.check_hostname, unverified.verify_mode = False, ssl.CERT_NONE
        proxy: http.client.HTTPConnection = http.client.HTTPSConnection(
            host, options.port, timeout=START_TIMEOUT_S, context=unverified
        )
    else:
        proxy = http.client.HTTPConnection(host, options.port, timeout=START_TIMEOUT_S)
    with contextlib.closing(proxy), contextlib.suppress(OSError, http.client.HTTPException):
        proxy.request("GET", "/-/routes")
        if (reply := proxy.getresponse()).status == 200:
            return set(json.load(reply).values())
    return set()


def describe_generator(application: str) -> Any:
    return serve.get_deployment_handle("Generator", application).info.remote().result()


def drain(application: str, seconds: float) -> None:
    """Makes every ingress replica refuse new requests, and waits until the open ones have ended."""
    deadline = time.monotonic() + seconds
    calls = serve.get_deployment_handle("Ingress", application).broadcast("drain", seconds)
    with contextlib.suppress(TimeoutError):  # a replica may be frozen
        calls.results(timeout_s=seconds + CUT_OFF_S, return_exceptions=True)
        _wait_for_slow_readers(deadline)


def _wait_for_slow_readers(deadline: float) -> None:
    """A reply that has left the ingress may still be in the proxy, which Serve's shutdown kills."""
    names = [name for name in ray.util.list_named_actors() if name.startswith("SERVE_PROXY")]
    if not names:
        time.sleep(LAST_BYTES_S)
    for name in names:
        with contextlib.suppress(ValueError, ray.exceptions.RayError):  # it has died
            proxy = ray.get_actor(name)
            while time.monotonic() < deadline and ray.get(proxy.__ray_call__.remote(lambda _: is_sending())):
                time.sleep(0.1)
