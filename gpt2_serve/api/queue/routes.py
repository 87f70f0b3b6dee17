"""The routes of the durable queue."""

from typing import TYPE_CHECKING

from fastapi import APIRouter, Request
from typing_extensions import TypedDict

from gpt2_serve.api.access import caller_of
from gpt2_serve.api.errors import ERRORS
from gpt2_serve.api.queue.batches import batch_routes
from gpt2_serve.api.queue.files import file_routes
from gpt2_serve.api.queue.prompts import prompt_routes
from gpt2_serve.core.registry import Registry

if TYPE_CHECKING:  # the ingress has a client in its place, and stays free of SQLAlchemy
    from gpt2_serve.jobs.queue import Queue


class BacklogReply(TypedDict):
    queued: int
    running: int


def queue_routes(models: Registry, queue: "Queue") -> APIRouter:
    router = APIRouter(responses=ERRORS)
    for routes in (prompt_routes, file_routes, batch_routes):
        router.include_router(routes(models, queue))

    @router.get("/queue", tags=["Prompt queue"])
    async def count_backlog(request: Request) -> BacklogReply:
        """Counts your unfinished requests: prompts and the lines of batches together."""
        backlog = await queue.backlog(caller_of(request).owner)
        return {"queued": backlog.queued, "running": backlog.running}

    return router
