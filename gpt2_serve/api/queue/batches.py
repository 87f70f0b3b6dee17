"""OpenAI's Batches API."""

import json
import re
from typing import TYPE_CHECKING, Annotated, Any, Literal

from fastapi import APIRouter, Request
from pydantic import Field, field_validator
from typing_extensions import TypedDict

from gpt2_serve.api.access import caller_of
from gpt2_serve.api.body import documented, read_body
from gpt2_serve.api.queue.executors import EmbedderExecutor
from gpt2_serve.api.queue.files import Endpoint
from gpt2_serve.api.queue.model_keys import key_for
from gpt2_serve.api.queue.parameters import (
    ListReply,
    PageQuery,
    documented_query,
    encode_list,
    lifetime_s,
    plausible_id,
    read_query,
)
from gpt2_serve.core.fields import MANY_KEYS, Body
from gpt2_serve.core.registry import Registry
from gpt2_serve.errors import check_limit
from gpt2_serve.jobs.records import BatchStatus, NewBatch, StoredBatch, new_id
from gpt2_serve.settings import PLACEHOLDERS, Settings

if TYPE_CHECKING:
    from gpt2_serve.jobs.queue import Queue

MAX_LABELS = 16
WINDOW = r"^[1-9][0-9]{0,3}h$"
EXAMPLES: dict[str, dict[str, Any]] = {
    "Completions": {
        "input_file_id": "file-0006589a1b2c3d4e5f60718293a4b5c6",
        "endpoint": "/v1/completions",
        "completion_window": "24h",
    }
}


class OutputExpiry(Body):
    anchor: Literal["created_at"]
    seconds: int = Field(ge=1)


class BatchBody(Body):
    input_file_id: str = Field(description="From POST /v1/files.")
    endpoint: Endpoint = Field(description="The url that the file's lines name.")
    completion_window: str = Field(
        "24h",
        json_schema_extra={"pattern": WINDOW},
        description="Hours, as in `24h`. Requests that have not finished by then fail.",
    )
    metadata: dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] | None = (
        Field(None, max_length=MAX_LABELS, description="Your own labels, which replies repeat.")
    )
    output_expires_after: OutputExpiry | None = Field(
        None, description="How long to keep the output and error files."
    )

    @classmethod
    def check_counts(cls, fields: dict[str, Any], settings: Settings) -> None:
        if isinstance(labels := fields.get("metadata"), dict) and len(labels) > MANY_KEYS:
            check_limit("The number of metadata entries", len(labels), MAX_LABELS, "metadata")

    @field_validator("completion_window")
    @classmethod
    def _in_hours(cls, window: str) -> str:
        if not re.fullmatch(WINDOW, window):
            raise ValueError("should be from 1 to 9999 hours, as in '24h'")
        return window


class RequestCounts(TypedDict):
    total: int
    completed: int
    failed: int


class BatchError(TypedDict):
    code: Literal["model_not_served"]
    message: str
    param: None
    line: None


class BatchErrors(TypedDict):
    object: Literal["list"]
    data: list[BatchError]


class BatchReply(TypedDict):
    id: str
    object: Literal["batch"]
    endpoint: str
    input_file_id: str
    completion_window: str
    status: BatchStatus
    output_file_id: str | None
    error_file_id: str | None
    errors: BatchErrors | None
    request_counts: RequestCounts
    metadata: dict[str, str] | None
    created_at: int
    expires_at: int
    in_progress_at: int | None
    finalizing_at: int | None
    completed_at: int | None
    failed_at: None
    expired_at: int | None
    cancelling_at: int | None
    cancelled_at: int | None


def batch_routes(models: Registry, queue: "Queue") -> APIRouter:
    router = APIRouter(prefix="/v1/batches", tags=["Batches"])
    settings = models.settings

    async def key_of(body: BatchBody, owner: str) -> str:
        if body.endpoint == "/v1/embeddings":
            return await EmbedderExecutor(models).key()
        asked = await queue.models_in_file(owner, body.input_file_id) if models.catalog.has_others else set()
        in_chat = body.endpoint == "/v1/chat/completions"
        return await key_for(models, (None if in_chat and name in PLACEHOLDERS else name for name in asked))

    @router.post("", openapi_extra=documented(BatchBody, EXAMPLES))
    async def create_batch(request: Request) -> BatchReply:
        """Queues every request in a file."""
        body = await read_body(request, BatchBody, settings)
        seconds = body.output_expires_after.seconds if body.output_expires_after else None
        batch = NewBatch(
            id=new_id("batch_"),
            input_file_id=plausible_id("file", body.input_file_id),
            endpoint=body.endpoint,
            window_hours=int(body.completion_window.removesuffix("h")),
            output_lifetime_s=lifetime_s(seconds, settings, "output_expires_after.seconds"),
            labels=None if body.metadata is None else json.dumps(body.metadata).encode(),
            model=await key_of(body, caller_of(request).owner),
        )
        return _encode(await queue.create_batch(caller_of(request), batch))

    @router.get("", openapi_extra=documented_query(PageQuery))
    async def list_batches(request: Request) -> ListReply[BatchReply]:
        """Lists your batches, newest first."""
        query = read_query(request, PageQuery)
        page = await queue.batches(caller_of(request).owner, query.after, query.size(settings))
        return encode_list([_encode(batch) for batch in page.records], page.has_more)

    @router.get("/{batch_id}")
    async def retrieve_batch(request: Request, batch_id: str) -> BatchReply:
        """Gives a batch's status and counts, and its files once it has ended."""
        return _encode(await queue.batch(caller_of(request).owner, plausible_id("batch", batch_id)))

    @router.post("/{batch_id}/cancel")
    async def cancel_batch(request: Request, batch_id: str) -> BatchReply:
        """Stops a batch. What has finished goes to its output file, and the rest to its error file."""
        return _encode(await queue.cancel_batch(caller_of(request).owner, plausible_id("batch", batch_id)))

    return router


def _errors(message: str) -> BatchErrors:
    """OpenAI lists a file's faults there. Here a malformed file was refused when it was uploaded."""
    error: BatchError = {"code": "model_not_served", "message": message, "param": None, "line": None}
    return {"object": "list", "data": [error]}


def _encode(batch: StoredBatch) -> BatchReply:
    def when(time: float | None, *statuses: BatchStatus) -> int | None:
        return None if time is None or (statuses and batch.status not in statuses) else int(time)

    ended = batch.ended_at is not None
    return {
        "id": batch.id,
        "object": "batch",
        "endpoint": batch.endpoint,
        "input_file_id": batch.input_file_id,
        "completion_window": f"{batch.window_hours}h",
        "status": batch.status,
        "output_file_id": batch.output_file_id if ended else None,
        "error_file_id": batch.error_file_id if ended else None,
        "errors": _errors(batch.why_waiting) if batch.why_waiting else None,
        "request_counts": {"total": batch.total, "completed": batch.completed, "failed": batch.failed},
        "metadata": json.loads(batch.labels) if batch.labels else None,
        "created_at": int(batch.created_at),
        "expires_at": int(batch.deadline),
        "in_progress_at": when(batch.in_progress_at),
        "finalizing_at": when(batch.stopped_at, "finalizing", "completed", "expired"),
        "completed_at": when(batch.ended_at, "completed"),
        "failed_at": None,
        "expired_at": when(batch.ended_at, "expired"),
        "cancelling_at": when(batch.stopped_at, "cancelling", "cancelled"),
        "cancelled_at": when(batch.ended_at, "cancelled"),
    }
