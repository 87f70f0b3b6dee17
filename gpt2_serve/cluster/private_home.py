"""Keeps a local Ray to itself. Call `isolate` before Ray is imported.

By default Ray binds every interface, and asks the cloud providers' metadata addresses where it is
running, even with usage statistics off, unless ~/ray_bootstrap_config.yaml exists. A private HOME holds
that file and the cluster's auth token, and leaves the user's own ~/.ray alone.
"""

import os
import site
from pathlib import Path

from gpt2_serve.cluster.ray_compat import keep_to_loopback


def isolate() -> Path:
    """Changes this process's environment, which Ray's processes inherit. Returns the private home."""
    real_home = Path.home()
    for name, folder in (("CACHE", ".cache"), ("DATA", ".local/share"), ("STATE", ".local/state")):
        os.environ[f"XDG_{name}_HOME"] = os.environ.get(f"XDG_{name}_HOME") or str(real_home / folder)
    os.environ.setdefault("HF_HOME", os.path.join(os.environ["XDG_CACHE_HOME"], "huggingface"))
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())

    home = Path(os.environ["XDG_STATE_HOME"], "gpt2-serve", "ray-home")
    home.mkdir(parents=True, exist_ok=True)
    home.chmod(0o700)
    os.environ["HOME"] = str(home)
    keep_to_loopback(home)
    return home
