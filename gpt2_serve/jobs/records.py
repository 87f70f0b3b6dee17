"""The frozen types that go into the queue and come out of it. Times are seconds since 1970."""

import secrets
import time
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

from gpt2_serve.errors import Overloaded

CHUNK_BYTES = 1 << 20  # a file is stored, and travels, in pieces of about this size

PromptStatus = Literal["queued", "running", "done", "failed"]
BatchStatus = Literal[
    "validating", "in_progress", "finalizing", "completed", "expired", "cancelling", "cancelled"
]
Record = TypeVar("Record")


class StorageFull(Overloaded):
    """It lasts until something is deleted or expires, so a client should not try again at once."""


class NotServed(Exception):
    """This server lacks the model that some work was accepted for. Another may have it, so the work waits."""

    def __init__(self, what_happened: str) -> None:
        super().__init__(f"{what_happened} since this was accepted. Only a server with its files can run it.")


def new_id(prefix: str) -> str:
    """Ids sort by age, so that a list can go on after one that has been deleted."""
    return f"{prefix}{time.time_ns() // 1000:014x}{secrets.token_hex(9)}"


@dataclass(frozen=True)
class Page(Generic[Record]):
    records: list[Record]
    has_more: bool


class Backlog(NamedTuple):
    queued: int
    running: int


@dataclass(frozen=True)
class NewPrompt:
    id: str
    model: str
    body: bytes  # of a completion request
    truncated: bool = False
    idempotency_key: str | None = None  # a digest of it


@dataclass(frozen=True)
class StoredPrompt:
    id: str
    status: PromptStatus
    body: bytes
    truncated: bool
    result: bytes | None
    model: str | None  # its key, while it is queued
    why_waiting: str | None = None


@dataclass(frozen=True)
class NewFile:
    id: str
    filename: str
    size: int
    lines: int  # that are not blank
    endpoint: str  # which they all name


@dataclass(frozen=True)
class StoredFile:
    id: str
    filename: str
    purpose: str
    size: int
    chunks: int
    created_at: float
    expires_at: float


@dataclass(frozen=True)
class NewBatch:
    id: str
    model: str
    endpoint: str
    input_file_id: str
    window_hours: int
    output_lifetime_s: float
    labels: bytes | None = None  # OpenAI's metadata, as JSON


@dataclass(frozen=True)
class StoredBatch:
    id: str
    status: BatchStatus
    endpoint: str
    input_file_id: str
    output_file_id: str | None
    error_file_id: str | None
    window_hours: int
    labels: bytes | None
    total: int
    completed: int
    failed: int
    created_at: float
    deadline: float
    in_progress_at: float | None
    stopped_at: float | None  # when nothing was left to run
    ended_at: float | None
    model: str | None  # its key, while it has lines to run
    why_waiting: str | None = None


@dataclass(frozen=True)
class Work:
    """One request, held under a lease."""

    id: int
    model: str
    owner: str
    prompt_id: str | None  # None for a batch's line
    body: bytes  # a prompt's completion request, or the whole line
    entropy: int  # stands in for fresh randomness, so that every attempt gives the same text
    read_cache: bool
    write_cache: bool
    failures: int


@dataclass(frozen=True)
class Finished:
    ok: bool
    result: bytes  # a prompt's reply or error, or a line of the batch's output or error file


@dataclass(frozen=True)
class Released:
    """Not finished, and to be claimed again."""

    failed: bool = False
    delay_s: float = 0


Outcome = Finished | Released
