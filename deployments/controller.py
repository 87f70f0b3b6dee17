"""What runs in Serve's controller: the optional patches to it, or a line that says why they are off."""

import logging
from typing import Any

from gpt2_serve.cluster import ray_compat
from gpt2_serve.cluster.options import IMPORT_PATH
from gpt2_serve.cluster.replica_models import DEPLOYMENTS, check_models
from gpt2_serve.cluster.secret_settings import refuse_secrets

BUILDERS_KEYS = (
    "min_replicas",
    "max_replicas",
    "target_ongoing_requests",
    "upscale_delay_s",
    "downscale_delay_s",
    "policy",
)


def setup() -> None:
    """Runs as the controller starts. A Serve config names this function in the controller's environment."""
    if notice := ray_compat.off_notice():
        logging.getLogger("ray.serve").warning(notice)
    ray_compat.edit_autoscaling_overrides(IMPORT_PATH, completed)
    ray_compat.check_args_first(IMPORT_PATH, refuse_secrets)
    ray_compat.check_args_first(IMPORT_PATH, check_models)
    ray_compat.reconfigure_with_arg(IMPORT_PATH, "models", DEPLOYMENTS)
    ray_compat.stop_proxies_last()


def completed(given: dict[str, Any], built: dict[str, Any]) -> dict[str, Any]:
    """Fills a config's `autoscaling_config` from the builder's. Serve's defaults allow one replica."""
    merged = {key: built[key] for key in BUILDERS_KEYS} | given
    if "max_replicas" not in given:
        least = max(merged["min_replicas"], merged.get("initial_replicas") or 0)
        merged["max_replicas"] = max(merged["max_replicas"], least)
    if "min_replicas" not in given:
        initial = merged.get("initial_replicas")
        most = merged["max_replicas"] if initial is None else initial
        merged["min_replicas"] = min(merged["min_replicas"], most)
        if built["initial_replicas"] is not None:
            merged.setdefault("initial_replicas", min(built["initial_replicas"], most))
    return merged
