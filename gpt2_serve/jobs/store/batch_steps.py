"""Moves a batch's lines from its input file into the queue, and from there into its output files.

Each step moves one page in one transaction. So any replica can take the next, whatever died meanwhile.
"""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import delete, func, insert, select

from gpt2_serve.jobs.lines import error_line
from gpt2_serve.jobs.records import CHUNK_BYTES, new_id
from gpt2_serve.jobs.store import batches, files, tables, work
from gpt2_serve.jobs.store.database import Transaction
from gpt2_serve.jobs.store.tables import requests
from gpt2_serve.messages import Caller

PAGE_LINES = 1000
NOT_RUN = {
    "batch_cancelled": "The batch was cancelled before this request had finished.",
    "batch_expired": "The batch's completion window ended before this request had finished.",
    "output_too_large": "The batch's output had reached its limit, which is the setting max_output_bytes.",
}
LAST_STATUS = {"batch_cancelled": "cancelled", "batch_expired": "expired"}


@dataclass(frozen=True)
class Pending:
    id: str
    late: bool  # still running, past its completion window
    loaded: int
    total: int
    input_file_id: str
    input_chunks: int | None


def pending(tx: Transaction) -> list[Pending]:
    """The batches that have a step to take."""
    batch = tables.batches.c
    late = batch.status.in_(batches.RUNNING) & (batch.deadline <= tx.now)
    rows = tx.sql.execute(
        select(batch.id, late, batch.loaded, batch.total, batch.input_file_id, tables.files.c.chunks)
        .outerjoin(tables.files, tables.files.c.id == batch.input_file_id)
        .where(batch.status.in_(("validating", "finalizing", "cancelling")) | late)
        .order_by(batch.id)
    )
    return [Pending(*row) for row in rows]


def load(tx: Transaction, batch_id: str, loaded: int, lines: list[bytes]) -> bool:
    """Adds the lines that follow the first `loaded`. False if another replica has got there first."""
    batch = batches.row(tx, batch_id)
    if batch.loaded != loaded:
        return False
    before = tx.sql.scalar(select(func.max(requests.c.id))) or 0
    shared = {"owner": batch.owner, "batch_id": batch_id}
    tx.sql.execute(
        insert(requests), [shared | {"body": line, "entropy": secrets.randbits(63)} for line in lines]
    )
    batches.change(tx, batch_id, loaded=loaded + len(lines))
    if batch.status == "validating":  # otherwise they are only to be listed in the error file
        first_id = tx.sql.execute(select(func.min(requests.c.id)).where(requests.c.id > before)).scalar_one()
        work.enqueue(
            tx, Caller(batch.owner, batch.read_cache, batch.write_cache), batch_id, batch.model, first_id
        )
        if loaded + len(lines) == batch.total:
            batches.change(tx, batch_id, status="in_progress", in_progress_at=tx.now)
    return True


def write_out(tx: Transaction, batch_id: str, unserved: Mapping[str, str] = {}) -> bool:
    """Moves the first results of a batch that has stopped to its files. False when none is left."""
    batch = batches.row(tx, batch_id)
    if batch.status not in ("finalizing", "cancelling") or batch.loaded < batch.total:
        return False
    page = _first_page(tx, batch_id)
    if not page:
        _end(tx, batch)
        return False

    reason = batch.stop_reason
    output, errors, not_run = [], [], []
    for request in page:
        if request.ok is None:
            message = f"{NOT_RUN[reason]} {unserved.get(batch.model, '')}".rstrip()
            not_run.append(error_line(request.body, reason, message))
        if request.ok:
            output.append(request.result)
        else:
            errors.append(request.result or not_run[-1])
    for kind, lines in (("output", output), ("error", errors)):
        if lines:
            _append(tx, batch, kind, b"".join(lines))
    tx.sql.execute(delete(requests).where(requests.c.id.in_([request.id for request in page])))
    tx.count(stored_bytes=sum(map(len, not_run)))  # results were counted when they were kept
    batches.change(tx, batch_id, failed=batch.failed + len(not_run))
    return True


def _first_page(tx: Transaction, batch_id: str) -> Any:
    size = func.length(requests.c.body) + func.coalesce(func.length(requests.c.result), 0)
    first = select(requests.c.id, size).where(requests.c.batch_id == batch_id).order_by(requests.c.id)
    ids: list[int] = []
    room = CHUNK_BYTES
    for request_id, length in tx.sql.execute(first.limit(PAGE_LINES)).all():
        if room > 0:
            ids.append(request_id)
            room -= length
    return tx.sql.execute(select(requests).where(requests.c.id.in_(ids)).order_by(requests.c.id)).all()


def _append(tx: Transaction, batch: Any, kind: str, data: bytes) -> None:
    column = f"{kind}_file_id"
    if not (file_id := getattr(batch, column)):
        file_id = new_id("file-")
        files.create(tx, file_id, batch.owner, f"{batch.id}_{kind}.jsonl", "batch_output")
        batches.change(tx, batch.id, **{column: file_id})
    for start in range(0, len(data), 2 * CHUNK_BYTES):  # one line may be very long
        part = data[start : start + 2 * CHUNK_BYTES]
        files.append(tx, file_id, part, newly_held=len(part))


def _end(tx: Transaction, batch: Any) -> None:
    for file_id in filter(None, (batch.output_file_id, batch.error_file_id)):
        files.publish(tx, file_id, batch.output_lifetime_s)
    held = batches.record_bytes(batch.labels)
    tx.count(stored_bytes=held - batch.held_bytes)
    batches.change(
        tx,
        batch.id,
        status=LAST_STATUS.get(batch.stop_reason, "completed"),
        held_bytes=held,
        ended_at=tx.now,
        expires_at=tx.now + tx.settings.job_retention_s,
    )
