"""Keeps a local Ray to itself. Call `isolate` before Ray is imported.

By default Ray binds every interface, and asks the cloud providers' metadata addresses where it is
running, even with usage statistics off, unless ~/ray_bootstrap_config.yaml exists. A private HOME holds
that file and the cluster's auth token, and leaves the user's own ~/.ray alone.
"""

import os
import site
from pathlib import Path

from gpt2_serve.errors import StartupError
from gpt2_serve.machine import home

NO_USAGE_REPORTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",  # no such scheme, so the report fails before it connects
}
# The files that libraries look for in HOME, by the variable that names each instead.
USERS_FILES = {
    "PGPASSFILE": ".pgpass",
    "PGSERVICEFILE": ".pg_service.conf",
    "PGSSLCERT": ".postgresql/postgresql.crt",
    "PGSSLKEY": ".postgresql/postgresql.key",
    "PGSSLROOTCERT": ".postgresql/root.crt",
    "PGSSLCRL": ".postgresql/root.crl",
    "NETRC": ".netrc",
}
HUB_PATHS = ("HF_HOME", "HF_HUB_CACHE", "HF_TOKEN_PATH", "HF_XET_CACHE")  # in which its client expands ~


def isolate() -> Path:
    """Changes this process's environment, which Ray's processes inherit. Returns the private home."""
    home.provide_cache()
    _keep_users_files_in_sight()
    private = home.xdg_folder("XDG_STATE_HOME") / home.PRIVATE_HOME
    if not home.can_write(private):
        private = home.stand_in_home() / home.PRIVATE_HOME
    try:
        private.mkdir(parents=True, exist_ok=True)
        private.chmod(0o700)
        (private / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    except OSError as error:
        raise StartupError(
            f"{private} cannot be written: {error.strerror}. XDG_STATE_HOME moves it"
        ) from None
    os.environ.update(
        NO_USAGE_REPORTS,
        HOME=str(private),
        RAY_AUTH_MODE="token",  # each replica listens on every interface, and unpickles what it is sent
        RAY_ADDRESS="local",  # always a new cluster, whatever `ray start` has left behind
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on Linux too, this makes the node's address 127.0.0.1
    )
    return private


def _keep_users_files_in_sight() -> None:
    os.environ[home.USERS_HOME] = str(users := home.users_home())
    os.environ.update({name: str(home.xdg_folder(name)) for name in home.XDG_FOLDERS})
    os.environ.setdefault("HF_HOME", os.path.join(os.environ["XDG_CACHE_HOME"], "huggingface"))
    os.environ.update({name: home.expand_home(os.environ[name]) for name in HUB_PATHS if name in os.environ})
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    for name, file in USERS_FILES.items():
        if os.path.exists(users / file):
            os.environ.setdefault(name, str(users / file))
