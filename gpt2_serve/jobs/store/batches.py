"""Batches: create, find, list, and stop."""

from dataclasses import asdict, fields
from typing import Any, Literal

from sqlalchemy import ColumnElement, case, insert, select, update

from gpt2_serve.errors import Conflict, InvalidRequest, NotFound, quote
from gpt2_serve.jobs.records import NewBatch, Page, StoredBatch
from gpt2_serve.jobs.store import files, tables, work
from gpt2_serve.jobs.store.database import Transaction
from gpt2_serve.jobs.store.tables import ROW_BYTES, batches
from gpt2_serve.messages import Caller

StopReason = Literal["batch_cancelled", "batch_expired", "output_too_large"]

RUNNING = ("validating", "in_progress")
_COLUMNS = [
    batches.c[field.name] for field in fields(StoredBatch) if field.name not in ("model", "why_waiting")
]
STORED = select(*[*_COLUMNS, case((batches.c.status.in_(RUNNING), batches.c.model))])


def create(tx: Transaction, caller: Caller, batch: NewBatch) -> StoredBatch:
    """Safe to repeat."""
    if tx.sql.scalar(select(batches.c.id).where(batches.c.id == batch.id)):
        return find(tx, caller.owner, batch.id)
    file = files.find(tx, caller.owner, batch.input_file_id)
    if file.purpose != "batch":
        raise InvalidRequest(f"The file's purpose is {file.purpose}, and must be batch.", "input_file_id")
    lines, endpoint = tx.sql.execute(
        select(tables.files.c.lines, tables.files.c.endpoint).where(tables.files.c.id == file.id)
    ).one()
    if endpoint != batch.endpoint:
        raise InvalidRequest(
            f"endpoint is {batch.endpoint}, but the file's lines are for {endpoint}.", "endpoint"
        )
    held = record_bytes(batch.labels) + file.size + lines * ROW_BYTES  # its lines will be copied
    tx.reserve(lines, held)
    tx.sql.execute(
        insert(batches).values(
            **asdict(batch),
            **dict.fromkeys(("loaded", "completed", "failed", "output_bytes"), 0),
            owner=caller.owner,
            read_cache=caller.read_cache,
            write_cache=caller.write_cache,
            status="validating",
            total=lines,
            held_bytes=held,
            created_at=tx.now,
            deadline=tx.now + batch.window_hours * 3600,
        )
    )
    return find(tx, caller.owner, batch.id)


def record_bytes(labels: bytes | None) -> int:
    """What a batch holds after it has ended."""
    return ROW_BYTES + len(labels or b"")


def find(tx: Transaction, owner: str, batch_id: str) -> StoredBatch:
    if found := tx.sql.execute(STORED.where(batches.c.id == batch_id, _visible(tx, owner))).first():
        return StoredBatch(*found)
    raise NotFound(f"There is no batch {quote(batch_id)}. It may have expired.")


def page(tx: Transaction, owner: str, after: str | None, limit: int) -> Page[StoredBatch]:
    """Newest first."""
    query = STORED.where(_visible(tx, owner)).order_by(batches.c.id.desc()).limit(limit + 1)
    found = tx.sql.execute(query.where(batches.c.id < after) if after else query).all()
    return Page([StoredBatch(*batch) for batch in found[:limit]], len(found) > limit)


def cancel(tx: Transaction, owner: str, batch_id: str) -> StoredBatch:
    status = find(tx, owner, batch_id).status
    if status not in (*RUNNING, "cancelling", "cancelled"):
        raise Conflict(f"The batch is {status}, so there is nothing to cancel.")
    stop(tx, batch_id, "batch_cancelled")
    return find(tx, owner, batch_id)


def stop(tx: Transaction, batch_id: str, reason: StopReason | None) -> None:
    """No more of its lines will run, and its files can be written. Does nothing if it has stopped."""
    batch = row(tx, batch_id)
    if batch.status in RUNNING:
        work.drop(tx, tables.work.c.owner == batch.owner, tables.work.c.batch_id == batch_id)
        tx.count(unfinished=batch.completed + batch.failed - batch.total)
        status = "cancelling" if reason == "batch_cancelled" else "finalizing"
        change(tx, batch_id, status=status, stop_reason=reason, stopped_at=tx.now)


def row(tx: Transaction, batch_id: str) -> Any:
    return tx.sql.execute(select(batches).where(batches.c.id == batch_id)).one()


def change(tx: Transaction, batch_id: str, **values: Any) -> None:
    tx.sql.execute(update(batches).where(batches.c.id == batch_id).values(values))


def _visible(tx: Transaction, owner: str) -> ColumnElement[bool]:
    return (batches.c.owner == owner) & (batches.c.expires_at.is_(None) | (batches.c.expires_at > tx.now))
