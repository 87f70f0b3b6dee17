"""OpenAI's Files API, for the input and output of batches."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field
from starlette.responses import StreamingResponse
from typing_extensions import TypedDict

from gpt2_serve.api.http import caller_of
from gpt2_serve.api.queue.batch_file import check_upload
from gpt2_serve.api.queue.parameters import (
    ListReply,
    PageQuery,
    documented_query,
    encode_list,
    plausible_id,
    read_query,
)
from gpt2_serve.api.queue.upload import DOCUMENTED_FORM, Upload, read_upload
from gpt2_serve.core.registry import Registry
from gpt2_serve.errors import ServeError
from gpt2_serve.jobs.records import NewFile, StoredFile, new_id

if TYPE_CHECKING:
    from gpt2_serve.jobs.queue import Queue


class FilesQuery(PageQuery):
    order: Literal["asc", "desc"] = Field("desc", description="By the time of creation.")
    purpose: str | None = Field(None, pattern=r"^[a-z_-]+$", description="`batch` or `batch_output`.")


class FileReply(TypedDict):
    id: str
    object: Literal["file"]
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: str
    status: Literal["processed"]


class FileDeletedReply(TypedDict):
    id: str
    object: Literal["file"]
    deleted: Literal[True]


def file_routes(models: Registry, queue: "Queue") -> APIRouter:
    router = APIRouter(prefix="/v1/files", tags=["Batches"])
    settings = models.settings

    @router.post("", openapi_extra=DOCUMENTED_FORM)
    async def upload_file(request: Request) -> FileReply:
        """Stores a batch's requests, one on each line. A malformed file is refused with the line's number."""
        async with read_upload(request, settings) as upload:
            lines, endpoint = await check_upload(upload.chunks(), settings)
            file = NewFile(new_id("file-"), upload.filename, upload.size, lines, endpoint)
            return _encode(await _store(queue, caller_of(request).owner, file, upload))

    @router.get("", openapi_extra=documented_query(FilesQuery))
    async def list_files(request: Request) -> ListReply[FileReply]:
        """Lists your files."""
        query = read_query(request, FilesQuery)
        page = await queue.files(
            caller_of(request).owner, query.after, query.size(settings), query.order == "desc", query.purpose
        )
        return encode_list([_encode(file) for file in page.records], page.has_more)

    @router.get("/{file_id}")
    async def retrieve_file(request: Request, file_id: str) -> FileReply:
        """Describes a file."""
        return _encode(await queue.file(caller_of(request).owner, plausible_id("file", file_id)))

    @router.get(
        "/{file_id}/content",
        response_class=Response,
        responses={200: {"content": {"application/octet-stream": {}}, "description": "The file's bytes."}},
    )
    async def download_file(request: Request, file_id: str) -> Response:
        """Gives a file's bytes, as they were uploaded or written."""
        file = await queue.file(caller_of(request).owner, plausible_id("file", file_id))
        first = await queue.chunk(file.id, 0)

        async def content() -> AsyncIterator[bytes]:
            yield first
            for number in range(1, file.chunks):
                yield await queue.chunk(file.id, number)

        # With the length, a client can tell a download that was cut short.
        headers = {"Content-Length": str(file.size), "X-Content-Type-Options": "nosniff"}
        return StreamingResponse(content(), headers=headers, media_type="application/octet-stream")

    @router.delete("/{file_id}")
    async def delete_file(request: Request, file_id: str) -> FileDeletedReply:
        """Deletes a file. A batch that was made from it goes on."""
        await queue.remove_file(caller_of(request).owner, plausible_id("file", file_id))
        return {"id": file_id, "object": "file", "deleted": True}

    return router


async def _store(queue: "Queue", owner: str, file: NewFile, upload: Upload) -> StoredFile:
    await queue.begin_upload(owner, file)
    try:
        chunks, number = upload.chunks(), 0
        while data := await asyncio.to_thread(next, chunks, b""):
            await queue.upload_chunk(file.id, number, data)
            number += 1
        return await queue.end_upload(file.id, upload.lifetime_s)
    except BaseException:
        with contextlib.suppress(ServeError):  # then it expires by itself
            await queue.abandon_upload(file.id)
        raise


def _encode(file: StoredFile) -> FileReply:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.size,
        "created_at": int(file.created_at),
        "expires_at": int(file.expires_at),
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
    }
