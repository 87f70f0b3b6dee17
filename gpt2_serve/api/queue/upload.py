"""Reads the form of POST /v1/files. The file goes to a temporary one as it arrives, and not to memory."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal

from pydantic import Field
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from gpt2_serve.api.body import arriving
from gpt2_serve.api.queue.parameters import TextFields, lifetime_s
from gpt2_serve.core.fields import validate_fields
from gpt2_serve.errors import BodyTooLarge, InvalidRequest, Unavailable, check_limit
from gpt2_serve.jobs.records import CHUNK_BYTES
from gpt2_serve.settings import Settings

FORM_BYTES = 64 << 10  # all of the form but the file
MAX_FILENAME = 255
ANCHOR, SECONDS = "expires_after[anchor]", "expires_after[seconds]"

_FORM_SCHEMA = {
    "type": "object",
    "required": ["file", "purpose"],
    "additionalProperties": False,
    "properties": {
        "file": {"type": "string", "format": "binary", "description": "JSON Lines."},
        "purpose": {"type": "string", "enum": ["batch"]},
        ANCHOR: {"type": "string", "enum": ["created_at"]},
        SECONDS: {"type": "integer", "minimum": 1, "description": "How long to keep it."},
    },
}
DOCUMENTED_FORM = {
    "requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _FORM_SCHEMA}}}
}


class Expiry(TextFields):
    anchor: Literal["created_at"]
    seconds: int = Field(ge=1)


class UploadFields(TextFields):
    purpose: Literal["batch"]
    expires_after: Expiry | None = None


@dataclass(frozen=True)
class Upload:
    filename: str
    size: int
    lifetime_s: float
    file: BinaryIO

    def chunks(self) -> Iterator[bytes]:
        self.file.seek(0)
        while data := self.file.read(CHUNK_BYTES):
            yield data


@asynccontextmanager
async def read_upload(request: Request, settings: Settings) -> AsyncIterator[Upload]:
    too_large = BodyTooLarge(
        f"The file is larger than the limit of {settings.max_file_bytes:d} bytes "
        "(the setting max_file_bytes).",
        "file",
    )
    try:
        form = await _form(request, settings)
    except BodyTooLarge:
        raise too_large from None
    try:
        file = form.get("file")
        if not isinstance(file, UploadFile):
            raise InvalidRequest("The form needs a file called file. With curl: -F file=@NAME.jsonl.", "file")
        if (file.size or 0) > settings.max_file_bytes:
            raise too_large
        filename = (file.filename or "").replace("\0", "\ufffd")
        check_limit("The length of the file's name", len(filename), MAX_FILENAME, "file")
        expiry = _fields(form).expires_after
        lifetime = lifetime_s(expiry.seconds if expiry else None, settings, "expires_after.seconds")
        yield Upload(filename, file.size or 0, lifetime, file.file)
    finally:
        await form.close()


async def _form(request: Request, settings: Settings) -> FormData:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise InvalidRequest("The body must be multipart/form-data, with the fields file and purpose.")
    body = arriving(request, settings.max_file_bytes + FORM_BYTES, settings.stall_timeout_s)
    try:
        async with aclosing(body):
            return await MultiPartParser(request.headers, _gathered(body), max_files=1, max_fields=8).parse()
    except MultiPartException as error:
        raise InvalidRequest(f"The form cannot be read: {error.message}") from None
    except ValueError:
        raise InvalidRequest("The form cannot be read: it is not valid multipart data.") from None
    except OSError as error:
        raise Unavailable(f"The server cannot hold the upload: {error.strerror}.") from None


async def _gathered(parts: AsyncIterator[bytes]) -> AsyncGenerator[bytes, None]:
    """Joins small parts into large ones.

    The parser waits for a thread at each write, and Ray holds in memory all that arrives meanwhile.
    """
    gathered = bytearray()
    async for part in parts:
        gathered += part
        if len(gathered) >= CHUNK_BYTES:
            yield bytes(gathered)
            gathered.clear()
    yield bytes(gathered)


def _fields(form: FormData) -> UploadFields:
    fields: dict[str, Any] = {name: value for name, value in form.items() if name != "file"}
    parts = {"anchor": fields.pop(ANCHOR, None), "seconds": fields.pop(SECONDS, None)}
    return validate_fields(fields | ({"expires_after": parts} if any(parts.values()) else {}), UploadFields)
