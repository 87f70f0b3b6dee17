"""The routes for files, and the check of a batch's input file."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from typing import TYPE_CHECKING, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field
from starlette.responses import StreamingResponse
from typing_extensions import TypedDict

from gpt2_serve.api.access import caller_of
from gpt2_serve.api.body import parse_body
from gpt2_serve.api.queue.parameters import (
    ListReply,
    PageQuery,
    documented_query,
    encode_list,
    plausible_id,
    read_query,
)
from gpt2_serve.api.queue.upload import DOCUMENTED_FORM, Upload, read_upload
from gpt2_serve.core.fields import Body
from gpt2_serve.core.registry import Registry
from gpt2_serve.errors import InvalidRequest, LimitExceeded, ServeError, quote
from gpt2_serve.jobs.lines import read_lines
from gpt2_serve.jobs.records import NewFile, StoredFile, new_id
from gpt2_serve.settings import Settings

if TYPE_CHECKING:
    from gpt2_serve.jobs.queue import Queue


Endpoint = Literal["/v1/completions", "/v1/chat/completions", "/v1/embeddings", "/score"]


class BatchLine(Body):
    custom_id: str = Field(min_length=1, max_length=512)
    method: Literal["POST"]
    url: Endpoint
    body: dict[str, Any]  # its route checks it when it runs, so that a bad one fails alone


def parse_line(line: bytes, settings: Settings) -> BatchLine:
    return parse_body(line, BatchLine, settings, settings.max_json_depth + 1)


async def check_upload(chunks: Iterable[bytes], settings: Settings) -> tuple[int, Endpoint]:
    """As `check_file`, which stops if this is cancelled.

    It has a thread of its own: a large file takes seconds, and large bodies need the loop's few threads.
    """
    is_wanted, thread = True, ThreadPoolExecutor(1, "batch-file")
    try:
        return await asyncio.wrap_future(
            thread.submit(check_file, takewhile(lambda _: is_wanted, chunks), settings)
        )
    finally:
        is_wanted = False
        thread.shutdown(wait=False)


def check_file(chunks: Iterable[bytes], settings: Settings) -> tuple[int, Endpoint]:
    """Returns the number of requests and their endpoint, or refuses the file at its first bad line."""
    first_use: dict[str, int] = {}
    endpoint: Endpoint | None = None
    for number, data in read_lines(chunks, settings.max_body_bytes):
        try:
            line = parse_line(data, settings)
        except InvalidRequest as error:
            problem = error.message
            if problem.startswith("The body is not valid JSON"):  # which quotes nothing of the line
                problem = problem.replace(" at line 1 column", " at column")
            if not error.param and problem.startswith("The body "):
                problem = "It" + problem.removeprefix("The body")
            hint = "" if error.param else " Each line must hold one whole request."
            raise InvalidRequest(f"Line {number}: {problem}{hint}", "file") from None
        endpoint = endpoint or line.url
        if line.url != endpoint:
            raise InvalidRequest(
                f"Line {number}: url is {line.url}, but the lines before it are for {endpoint}.", "file"
            )
        if (first := first_use.setdefault(line.custom_id, number)) != number:
            raise InvalidRequest(
                f"Line {number}: custom_id {quote(line.custom_id)} was used on line {first}.", "file"
            )
        if len(first_use) > settings.max_batch_requests:
            raise LimitExceeded(
                f"Line {number}: the file has more requests than the limit of {settings.max_batch_requests} "
                "(the setting max_batch_requests).",
                "file",
            )
    if endpoint is None:
        raise InvalidRequest("The file holds no requests.", "file")
    return len(first_use), endpoint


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
