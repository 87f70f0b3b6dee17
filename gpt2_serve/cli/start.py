"""`gpt2-serve start`: checks what can fail early, starts the graph, and says when it is ready."""

import contextlib
import os
import signal
import socket
import sys
from pathlib import Path

from gpt2_serve.cli.serve_config import our_application, read_serve_config
from gpt2_serve.cli.terminal import hide_download_bars
from gpt2_serve.cluster.private_home import isolate
from gpt2_serve.errors import StartupError
from gpt2_serve.services.generator.opening import prefetch
from gpt2_serve.settings import (
    ENV_PREFIX,
    Settings,
    environment_warnings,
    exposure_warning,
    load_settings,
    missing_model_warnings,
)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run(config_path: Path | None, flags: dict[str, str], host: str | None, port: int | None) -> None:
    # The builder reads the environment last, so this is how a flag wins over everything.
    os.environ.update({ENV_PREFIX + name.upper(): value for name, value in flags.items()})
    config = read_serve_config(config_path, host, port)
    application = our_application(config)
    settings = load_settings(application.get("args") or {})
    exposure = exposure_warning(settings, str(config["http_options"]["host"]))
    for warning in filter(None, [*environment_warnings(), *missing_model_warnings(settings), exposure]):
        print(f"warning: {warning}", file=sys.stderr)
    address = _free_address(config["http_options"]["host"], config["http_options"]["port"])

    print(f"Loading {settings.model} ...", flush=True)
    _fetch_model(settings)
    isolate()
    from gpt2_serve.cluster import local  # imports Ray, which reads the environment as it loads

    with contextlib.suppress(KeyboardInterrupt), local.local_cluster() as logs:
        for number in STOP_SIGNALS:  # after Ray has set its own
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, signal.default_int_handler)
        local.deploy(config, logs)
        info = local.describe_generator(application.get("name", "default"))
        print(f"Running on {info.device}, with {info.kernels} kernels in {info.precision}")
        for warning in info.warnings:
            print(f"warning: {warning}", file=sys.stderr)
        print(f"Logs are in {logs / 'serve'}")
        print(f"Ready at http://{address} (API docs at /docs; Ctrl-C stops it)", flush=True)
        while True:
            signal.pause()


def _fetch_model(settings: Settings) -> None:
    """Downloads where the user can see the progress, and finds most faults without waiting for Ray."""
    hide_download_bars()
    prefetch(settings)


def _free_address(host: str, port: int) -> str:
    ipv6 = ":" in str(host)
    address = f"[{host}]:{port}" if ipv6 else f"{host}:{port}"
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ipv6 else socket.AF_INET).close()
    except (OSError, OverflowError, TypeError) as error:
        raise StartupError(f"cannot listen on {address}: {error}. Choose another --host or --port") from None
    return address
