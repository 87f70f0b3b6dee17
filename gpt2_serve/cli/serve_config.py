"""The Serve config that `gpt2-serve start` runs: a file's, or a default one."""

import contextlib
from pathlib import Path
from typing import Any

import yaml

from gpt2_serve.cluster.options import CONTROLLER_ENVIRONMENT, IMPORT_PATH
from gpt2_serve.errors import StartupError


def default_config() -> dict[str, Any]:
    return {
        "http_options": {"host": "127.0.0.1", "port": 8000},
        "controller_options": {"runtime_env": {"env_vars": dict(CONTROLLER_ENVIRONMENT)}},
        "applications": [{"name": "gpt2", "route_prefix": "/", "import_path": IMPORT_PATH}],
    }


def read_serve_config(path: Path | None, host: str | None, port: int | None) -> dict[str, Any]:
    config = default_config()
    if path:
        try:
            given = yaml.safe_load(path.read_bytes())
        except yaml.MarkedYAMLError as error:  # whose own message quotes the line, which may have a secret
            mark = error.problem_mark
            where = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
            raise StartupError(f"{path} cannot be read: it is not valid YAML{where}") from None
        except (OSError, yaml.YAMLError) as error:
            raise StartupError(f"{path} cannot be read: {error}") from None
        try:
            # With no host, Serve would listen on every interface.
            http = config["http_options"] | (given.get("http_options") or {})
            config |= given | {"http_options": http, "controller_options": _controller_options(given)}
            our_application(given)
            for application in our_applications(given):
                application["args"] = dict(application.get("args") or {})
        except (AttributeError, LookupError, TypeError, ValueError):
            raise StartupError(
                f"{path} is not a Serve config with an application whose import_path is {IMPORT_PATH}, "
                "and whose args are a mapping"
            ) from None
    config["http_options"] |= {name: value for name, value in (("host", host), ("port", port)) if value}
    return config


def _controller_options(given: dict[str, Any]) -> dict[str, Any]:
    """Adds the controller's variables that a config leaves out, so that a short one needs none."""
    options: dict[str, Any] = given.get("controller_options") or {}
    environment = options.get("runtime_env") or {}
    variables = CONTROLLER_ENVIRONMENT | (environment.get("env_vars") or {})
    return options | {"runtime_env": environment | {"env_vars": variables}}


def our_applications(config: dict[str, Any]) -> list[dict[str, Any]]:
    return [app for app in config["applications"] if app.get("import_path") == IMPORT_PATH]


def partly_scaled_deployments(config: dict[str, Any]) -> list[str]:
    """Returns the names of the deployments whose `autoscaling_config` leaves out a bound."""
    names = []
    for application in our_applications(config):
        with contextlib.suppress(AttributeError, LookupError, TypeError):  # Serve will name the fault
            for deployment in application["deployments"]:
                given = deployment.get("autoscaling_config")
                if given is not None and not {"min_replicas", "max_replicas"} <= given.keys():
                    names.append(deployment["name"])
    return names


def our_application(config: dict[str, Any]) -> dict[str, Any]:
    return our_applications(config)[0]
