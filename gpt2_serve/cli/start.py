"""`gpt2-serve start`: checks what can fail early, starts the graph, says when it is ready, and stops it."""

import contextlib
import json
import math
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpt2_serve.cli.serve_config import (
    our_application,
    our_applications,
    partly_scaled_deployments,
    read_serve_config,
)
from gpt2_serve.cli.terminal import hide_download_bars
from gpt2_serve.cluster import ray_compat
from gpt2_serve.cluster.driver import Driver, Ready, StartFailed, running_driver
from gpt2_serve.cluster.private_home import isolate
from gpt2_serve.cluster.secret_settings import move_secrets_to_environment
from gpt2_serve.errors import StartupError, quote
from gpt2_serve.machine.capacity import address_space
from gpt2_serve.machine.home import provide_cache
from gpt2_serve.machine.shortage import naming_shortages, with_limit
from gpt2_serve.models.spec import resolve
from gpt2_serve.services.generator.load import open_model
from gpt2_serve.settings import (
    ENV_PREFIX,
    Settings,
    environment_warnings,
    exposure_warning,
    load_settings,
    missing_model_warnings,
    name_of,
)

TRIES = 3  # at starting Ray, some of whose time-outs cannot be raised
SHUTDOWN_S = 30  # after the drain, for the replicas to stop before they are killed
ECHO_S = 0.1  # a wrapper such as `timeout` delivers one signal twice
LEAST_ADDRESS_SPACE = 1536 << 20  # with less, Ray's processes abort or wait for ever


@naming_shortages()
def run(config_path: Path | None, flags: dict[str, str], host: str | None, port: int | None) -> int:
    """Returns the exit status."""
    if (address_space() or math.inf) < LEAST_ADDRESS_SPACE:
        raise StartupError(with_limit("there is too little memory for Ray, which needs about 2.5 GiB"))
    # The builder reads the environment last, so this is how a flag wins over everything.
    os.environ.update({ENV_PREFIX + name.upper(): value for name, value in flags.items()})
    config = read_serve_config(config_path, host, port)
    move_secrets_to_environment(our_applications(config))
    application = our_application(config)
    settings = load_settings(application.get("args") or {})
    exposure = exposure_warning(settings, str(config["http_options"]["host"]))
    warnings = [
        *environment_warnings(),
        *missing_model_warnings(settings),
        *_patch_warnings(config),
        exposure,
    ]
    for warning in filter(None, warnings):
        print(f"warning: {warning}", file=sys.stderr)
    address = _free_address(config["http_options"]["host"], config["http_options"]["port"])

    print(f"Loading {settings.model} ...", flush=True)
    _fetch_model(settings)
    isolate()
    url = f"http://{address}{(application.get('route_prefix') or '').removesuffix('/')}"
    with _stop_signals() as signals:
        for tries_left in reversed(range(TRIES)):
            with running_driver(config, application.get("name", "default")) as driver:
                if _signalled(signals, driver):
                    return 0
                report = driver.report()
                if isinstance(report, Ready):
                    _announce(report, url)
                    return _serve(driver, signals, settings.drain_timeout_s)
            failure = _error(report)
            if not (isinstance(report, StartFailed) and report.in_ray and tries_left):
                break
            _say(f"Trying again: {failure}")
    raise failure


def _patch_warnings(config: dict[str, Any]) -> Iterator[str]:
    """Says why the patches to Ray are off, if they are, and which part of the config then means less."""
    if not (notice := ray_compat.off_notice()):
        return
    yield notice
    for name in partly_scaled_deployments(config):
        yield f"the autoscaling_config of {name} gets Serve's defaults for what it omits: 1 for each bound"


class StopSignals:
    """The signals that stop a server, as something that `select` can wait for."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def fileno(self) -> int:
        return self._descriptor

    def take(self) -> int:
        """Returns the number of the signal that has come."""
        time.sleep(ECHO_S)
        return os.read(self._descriptor, 4096)[0]


@contextlib.contextmanager
def _stop_signals() -> Iterator[StopSignals]:
    """The signals stay caught afterwards, so that a late one cannot change the exit status."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    earlier = signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda *_: None)
    try:
        yield StopSignals(reading)
    finally:
        signal.set_wakeup_fd(earlier)
        os.close(reading)
        os.close(writing)


def _announce(ready: Ready, url: str) -> None:
    _say(ready.running)
    for warning in ready.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    _say(f"Logs are in {ready.logs}")
    _say(f"Ready at {url} (API docs at {url}/docs; Ctrl-C stops it)")


def _serve(driver: Driver, signals: StopSignals, drain_s: float) -> int:
    if not _signalled(signals, driver):
        raise _error(driver.report())
    signals.take()
    driver.stop(drain_s)
    _say(f"Stopping. Open requests have {drain_s:g} s to finish; a second signal ends them now")
    deadline = time.monotonic() + drain_s + SHUTDOWN_S
    while _signalled(signals, driver, max(deadline - time.monotonic(), 0)):
        if (number := signals.take()) != signal.SIGHUP:  # a closing terminal sends several
            return 128 + number
    if time.monotonic() < deadline and isinstance(report := driver.report(), StartFailed):
        raise _error(report)
    return 0


def _error(report: object) -> StartupError:
    return StartupError(
        report.message if isinstance(report, StartFailed) else "Ray's driver was told to stop"
    )


def _signalled(signals: StopSignals, driver: Driver, seconds: float | None = None) -> bool:
    """Waits for a signal, or for the driver to report or end. Returns whether it was a signal."""
    return signals.fileno() in select.select([signals.fileno(), driver.fileno()], [], [], seconds)[0]


def _say(line: str) -> None:
    with contextlib.suppress(OSError):  # the terminal may have closed
        os.write(1, os.fsencode(line + "\n"))


def _fetch_model(settings: Settings) -> None:
    """Downloads where the user can see the progress, and finds most faults without waiting for Ray."""
    provide_cache()
    hide_download_bars()
    open_model(resolve(settings))


def _free_address(host: str, port: int) -> str:
    ipv6 = ":" in str(host)
    address = f"[{host}]:{port}" if ipv6 else f"{host}:{port}"
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ipv6 else socket.AF_INET).close()
    except (OSError, OverflowError, TypeError) as error:
        raise StartupError(f"cannot listen on {address}: {error}. Choose another --host or --port") from None
    return address


def model_settings(flags: list[str]) -> dict[str, str]:
    """Returns the `--model` flags as the environment has those settings. The first model is the default."""
    sources: dict[str, str] = {}
    settings: dict[str, str] = {}
    for flag in flags:
        name, source = _name_and_source(flag)
        if not sources:
            settings = {"model": source} | ({"served_model_name": name} if name else {})
        path = os.path.expanduser(source)
        name = name or name_of(
            os.path.abspath(path) if os.path.exists(path) or source[0] in "./~" else source
        )
        if name in sources:
            raise StartupError(
                f"two models would be called {quote(name)}: name each, as in --model NAME={source}"
            )
        sources[name] = source
    others = dict(list(sources.items())[1:])
    return settings | ({"models": json.dumps(others)} if others else {})


def _name_and_source(flag: str) -> tuple[str | None, str]:
    """Returns a flag's name, if it has one, and its source. A path may hold "=", as in runs/lr=0.1."""
    name, equals, source = flag.partition("=")
    if not equals or flag[0] in "./~" or os.path.exists(flag):
        name, source = "", flag
    elif not name.strip() or "," in name:
        source = ""
    if not source.strip():
        raise StartupError(
            f"--model {quote(flag)} should be SOURCE or NAME=SOURCE, with no comma in the name"
        )
    return name.strip() or None, source.strip() if name else source
