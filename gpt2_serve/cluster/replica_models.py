"""Keeps a replica's models up to date, with `model_dir` and with its deployment's `user_config`.

Serve restarts every replica when an application's `args` change, but only calls `reconfigure` when a
`user_config` does. So each deployment that knows the models' names also takes `models` there.
"""

import asyncio
import contextvars
import logging
import os
from collections.abc import Mapping
from typing import Any

from gpt2_serve.errors import StartupError, quote
from gpt2_serve.models.catalog import Catalog
from gpt2_serve.settings import ENV_PREFIX, Settings, load_settings, named_models

logger = logging.getLogger("ray.serve")

DEPLOYMENTS = ("Ingress", "Generator", "Jobs")

GivenModels = dict[str, Any] | None  # `models` as the builder's `args` had it. None if a variable overrode it


def given_models(args: Mapping[str, Any]) -> GivenModels:
    is_overridden = any(value and name.upper() == ENV_PREFIX + "MODELS" for name, value in os.environ.items())
    return None if is_overridden else named_models(args.get("models") or {})


def check_models(args: Mapping[str, Any]) -> None:
    """Raises for a fault in `models`, which no builder sees when only they have changed."""
    load_settings({name: args.get(name) for name in ("model", "served_model_name", "models")})


class ReplicaModels:
    def __init__(self, settings: Settings, given: GivenModels) -> None:
        """Make it on the replica's event loop."""
        self.catalog = Catalog(settings)
        self._given = given
        self._is_configured = False
        self._watching = asyncio.create_task(self.catalog.watch(), context=contextvars.Context())

    def reconfigure(self, user_config: Any) -> None:
        """A fault fails only a replica that is starting. Serve would stop a running one that raised."""
        try:
            self._take(user_config)
        except StartupError as error:
            if not self._is_configured:
                raise
            logger.error(f"The models stay as they were, since the user_config has a fault: {error}")
        self._is_configured = True

    def _take(self, user_config: Any) -> None:
        if not isinstance(user_config, Mapping) or user_config.keys() - {"models"}:
            raise StartupError(f"invalid user_config {quote(user_config)}: it takes only models")
        built, given, wanted = self.catalog.settings, self._given, user_config.get("models")
        if wanted is None or given is None:
            self.catalog.configure(built.models)
            return
        entries = load_settings({}, {"served_model_name": built.names, "models": wanted}).models
        # An entry that has not been edited keeps the commits and the paths that the builder found.
        kept = {
            name: built.models[name] for name, each in named_models(wanted).items() if given.get(name) == each
        }
        self.catalog.configure(entries | kept)
