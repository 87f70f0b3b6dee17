"""Validates the lines of a batch's input file."""

import asyncio
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from typing import Any, Literal

from pydantic import Field

from gpt2_serve.api.body import parse_body
from gpt2_serve.core.fields import Body
from gpt2_serve.errors import InvalidRequest, LimitExceeded, quote
from gpt2_serve.jobs.lines import read_lines
from gpt2_serve.settings import Settings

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
                f"Line {number}: the file has more requests than the limit of {settings.max_batch_requests}.",
                "file",
            )
    if endpoint is None:
        raise InvalidRequest("The file holds no requests.", "file")
    return len(first_use), endpoint
