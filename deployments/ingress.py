"""The Ingress deployment: the FastAPI application, over handles to the other deployments."""

import logging
from typing import Any

from fastapi import FastAPI
from ray import serve

from gpt2_serve.api.app import build_app
from gpt2_serve.cluster import ray_compat
from gpt2_serve.cluster.calls import Handle
from gpt2_serve.cluster.clients import JobsClient, PipelineClient, connect
from gpt2_serve.cluster.proxy_bodies import ATTACHED_BODY, PaceReplies
from gpt2_serve.cluster.proxy_limits import NameStallTimeout
from gpt2_serve.cluster.replica_models import GivenModels, ReplicaModels
from gpt2_serve.cluster.request_log import RequestLog
from gpt2_serve.cluster.secret_settings import with_secret
from gpt2_serve.errors import StartupError
from gpt2_serve.machine import heap
from gpt2_serve.models.spec import tokenizer_source
from gpt2_serve.settings import Settings
from gpt2_serve.text.vocabulary import Vocabulary, load_vocabulary

logger = logging.getLogger("ray.serve")


def _vocabulary(settings: Settings) -> Vocabulary | None:
    """Loads the default model's tokenizer, for short prompts. An ingress starts even if the hub is down."""
    try:
        return load_vocabulary(*tokenizer_source(settings))
    except StartupError as error:
        logger.warning(f"Every prompt will go to the Tokenizer, since {error}")
        return None


@serve.ingress()
class Ingress:
    async def __init__(  # type: ignore[misc]
        self,
        settings: Settings,
        withheld: list[str],
        given: GivenModels,
        backends: dict[str, Handle],
        pipeline: Handle,
        jobs: Handle,
    ) -> None:
        settings = with_secret(settings, "api_keys", withheld)
        self._models = ReplicaModels(settings, given)
        models = connect(self._models.catalog, **backends, vocabulary=_vocabulary(settings))
        self._api = build_app(models, PipelineClient(pipeline, settings), JobsClient(jobs, settings))
        self._api.add_middleware(PaceReplies)
        self._api.add_middleware(NameStallTimeout, seconds=settings.stall_timeout_s)
        self._api.add_middleware(RequestLog)
        ray_compat.read_bodies_from_scope(ATTACHED_BODY)
        heap.freeze()

    async def reconfigure(self, user_config: Any) -> None:
        self._models.reconfigure(user_config)

    async def drain(self, seconds: float) -> None:
        """Refuses new requests, and returns when the open ones have ended. They have this long."""
        await self._api.state.open_requests.drain(seconds)

    def __serve_build_asgi_app__(self) -> FastAPI:
        """Serve's hook for an application that is built in the replica, and so is never pickled."""
        return self._api
