"""Queued prompts: add, find, list and remove."""

import secrets
from typing import Any

from sqlalchemy import ColumnElement, delete, insert, select

from gpt2_serve.errors import Conflict, NotFound, quote
from gpt2_serve.jobs.records import NewPrompt, Page, PromptStatus, StoredPrompt
from gpt2_serve.jobs.store import tables, work
from gpt2_serve.jobs.store.database import Transaction
from gpt2_serve.jobs.store.tables import NO_BATCH, ROW_BYTES, requests
from gpt2_serve.messages import Caller

PAGE_BYTES = 16 << 20  # a page of very long prompts ends early


def add(tx: Transaction, caller: Caller, prompt: NewPrompt) -> str:
    """Returns its id, or that of the prompt which first used its key. Safe to repeat."""
    owned = requests.c.owner == caller.owner
    if tx.sql.scalar(select(requests.c.id).where(owned, requests.c.prompt_id == prompt.id)):
        return prompt.id
    if prompt.idempotency_key:
        same_key = requests.c.idempotency_key == prompt.idempotency_key
        discard(tx, owned, same_key, requests.c.expires_at <= tx.now)
        if first := tx.sql.execute(
            select(requests.c.prompt_id, requests.c.body).where(owned, same_key)
        ).first():
            if first.body != prompt.body:
                raise Conflict("This Idempotency-Key was used before, with another body.", "Idempotency-Key")
            return str(first.prompt_id)
    size = ROW_BYTES + len(prompt.body)
    tx.reserve(1, size)
    inserted: Any = tx.sql.execute(
        insert(requests),
        {
            "owner": caller.owner,
            "batch_id": NO_BATCH,
            "prompt_id": prompt.id,
            "idempotency_key": prompt.idempotency_key,
            "entropy": secrets.randbits(63),
            "truncated": prompt.truncated,
            "held_bytes": size,
            "body": prompt.body,
        },
    )
    work.enqueue(tx, caller, NO_BATCH, prompt.model, inserted.inserted_primary_key.id)
    return prompt.id


def find(tx: Transaction, owner: str, prompt_id: str) -> StoredPrompt:
    for prompt in _read(tx, _visible(tx, owner), requests.c.prompt_id == prompt_id):
        return prompt
    raise _missing(prompt_id)


def page(tx: Transaction, owner: str, after: str | None, limit: int) -> Page[StoredPrompt]:
    """Oldest first."""
    sizes = tx.sql.execute(
        select(requests.c.id, requests.c.held_bytes)
        .where(_visible(tx, owner), requests.c.prompt_id > (after or ""))
        .order_by(requests.c.prompt_id)
        .limit(limit + 1)
    ).all()
    ids: list[int] = []
    room = PAGE_BYTES
    for request_id, size in sizes[:limit]:
        if room > 0:
            ids.append(request_id)
            room -= size
    return Page(_read(tx, requests.c.id.in_(ids)), len(sizes) > len(ids))


def remove(tx: Transaction, owner: str, prompt_id: str) -> None:
    if not discard(tx, _visible(tx, owner), requests.c.prompt_id == prompt_id):
        raise _missing(prompt_id)


def discard(tx: Transaction, *where: ColumnElement[bool]) -> int:
    """Deletes up to 500 prompts, and returns how many."""
    sizes = dict(tx.sql.execute(select(requests.c.id, requests.c.held_bytes).where(*where).limit(500)).all())
    if sizes:
        tx.sql.execute(delete(requests).where(requests.c.id.in_(sizes)))
        tx.count(-work.drop(tx, tables.work.c.id.in_(sizes)), -sum(sizes.values()))
    return len(sizes)


def _visible(tx: Transaction, owner: str) -> ColumnElement[bool]:
    return (requests.c.owner == owner) & (requests.c.expires_at.is_(None) | (requests.c.expires_at > tx.now))


def _read(tx: Transaction, *where: ColumnElement[bool]) -> list[StoredPrompt]:
    rows = tx.sql.execute(
        select(requests, work.is_running(tx).label("running"), tables.work.c.model)
        .outerjoin(tables.work, tables.work.c.id == requests.c.id)
        .where(*where)
        .order_by(requests.c.prompt_id)
    )
    return [
        StoredPrompt(
            row.prompt_id,
            _status(row.ok, row.running),
            row.body,
            row.truncated,
            row.result,
            None if row.running else row.model,
        )
        for row in rows
    ]


def _status(ok: bool | None, running: bool | None) -> PromptStatus:
    if ok is None:
        return "running" if running else "queued"
    return "done" if ok else "failed"


def _missing(prompt_id: str) -> NotFound:
    return NotFound(f"There is no prompt {quote(prompt_id)}. It may have expired, or been deleted.")
