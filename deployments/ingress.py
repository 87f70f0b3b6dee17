"""The Ingress deployment: the FastAPI application, over handles to the other deployments."""

from fastapi import FastAPI
from ray import serve

from gpt2_serve.api.app import build_app
from gpt2_serve.cluster.calls import Handle
from gpt2_serve.cluster.clients import JobsClient, PipelineClient, connect
from gpt2_serve.cluster.request_log import RequestLog
from gpt2_serve.cluster.stall_timeout import NameStallTimeout
from gpt2_serve.settings import Settings


@serve.ingress()
class Ingress:
    def __init__(
        self, settings: Settings, backends: dict[str, Handle], pipeline: Handle, jobs: Handle
    ) -> None:
        self._api = build_app(
            connect(settings, **backends), PipelineClient(pipeline, settings), JobsClient(jobs, settings)
        )
        self._api.add_middleware(NameStallTimeout, seconds=settings.stall_timeout_s)
        self._api.add_middleware(RequestLog)

    def __serve_build_asgi_app__(self) -> FastAPI:
        """Serve's hook for an application that is built in the replica, and so is never pickled."""
        return self._api
