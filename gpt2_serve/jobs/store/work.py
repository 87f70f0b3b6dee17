"""Unfinished requests: the order that they run in, and their leases.

Each batch is a lane, and so are each owner's prompts. A lane's requests take consecutive turns, starting
no earlier than the turn now being served. So lanes alternate, however long one of them is.
"""

from collections.abc import Collection

from sqlalchemy import ColumnElement, case, delete, func, insert, literal, select, update

from gpt2_serve.jobs.records import Backlog, Released, Work
from gpt2_serve.jobs.store.database import Transaction
from gpt2_serve.jobs.store.tables import batches, requests, totals, work
from gpt2_serve.messages import Caller


def enqueue(tx: Transaction, caller: Caller, batch_id: str, model: str, first_id: int) -> None:
    """Gives turns to the requests that this transaction has inserted, from `first_id` on."""

    def turn(order: ColumnElement[int], *where: ColumnElement[bool]) -> int:
        """0 if there is none."""
        first = select(work.c.turn).where(work.c.model == model, *where).order_by(order).limit(1)
        return int(tx.sql.scalar(first) or 0)

    serving = turn(work.c.turn.asc(), work.c.due_at == 0) or turn(work.c.turn.desc())
    last_of_lane = turn(work.c.turn.desc(), work.c.owner == caller.owner, work.c.batch_id == batch_id)
    values = {
        "id": requests.c.id,
        "owner": requests.c.owner,
        "batch_id": requests.c.batch_id,
        "model": literal(model),
        "turn": requests.c.id + (max(serving, last_of_lane + 1) - first_id),
        "size": func.length(requests.c.body),
        "read_cache": literal(caller.read_cache),
        "write_cache": literal(caller.write_cache),
        "failures": literal(0),
        "due_at": literal(0.0),
    }
    tx.sql.execute(
        insert(work).from_select(list(values), select(*values.values()).where(requests.c.id >= first_id))
    )


def waiting_models(tx: Transaction) -> list[str]:
    """The models that have unfinished requests, at one look in the index for each."""
    models: list[str] = []
    first = select(func.min(work.c.model))
    while model := tx.sql.scalar(first.where(work.c.model > models[-1]) if models else first):
        models.append(model)
    return models


def is_last_attempt(failures: int, attempts: int) -> bool:
    """Such an attempt runs alone, so that a request which kills replicas takes no other down with it."""
    return 0 < failures == attempts - 1


def claim(
    tx: Transaction, runner: str, model: str, held: Collection[int], count: int, max_bytes: int
) -> list[Work] | None:
    """Leases the next requests to a runner that is running `held`. None if the next must wait for those."""
    due = tx.sql.execute(
        select(work)
        .where(work.c.model == model, work.c.due_at <= tx.now, work.c.id.not_in(held))
        .order_by(work.c.turn, work.c.id)
        .limit(count)
    ).all()
    chosen: list[int] = []
    for row in due:
        failures = row.failures + (row.runner is not None)  # a lease that lapsed is a failure
        alone = is_last_attempt(failures, tx.settings.job_attempts)
        max_bytes -= row.size
        if (held or chosen) and (alone or max_bytes < 0):
            break
        chosen.append(row.id)
        if alone:
            break
    if not chosen:
        return None if due else []
    tx.sql.execute(
        update(work)
        .where(work.c.id.in_(chosen))
        .values(
            runner=runner,
            due_at=tx.now + tx.settings.job_lease_s,
            failures=work.c.failures + case((work.c.runner.is_(None), 0), else_=1),
        )
    )
    leased = (
        select(
            *work.c["id", "model", "owner", "read_cache", "write_cache", "failures"],
            *requests.c["prompt_id", "body", "entropy"],
        )
        .join_from(work, requests, work.c.id == requests.c.id)
        .where(work.c.id.in_(chosen), requests.c.id.in_(chosen))
    )
    found = {row.id: Work(**row._asdict()) for row in tx.sql.execute(leased)}
    return [found[request_id] for request_id in chosen]


def renew(tx: Transaction, runner: str, ids: Collection[int]) -> set[int]:
    """Returns those that the runner still holds."""
    held = work.c.runner == runner, work.c.id.in_(ids)
    tx.sql.execute(update(work).where(*held).values(due_at=tx.now + tx.settings.job_lease_s))
    return set(tx.sql.scalars(select(work.c.id).where(*held)))


def release(tx: Transaction, request_id: int, outcome: Released) -> None:
    tx.sql.execute(
        update(work)
        .where(work.c.id == request_id)
        .values(runner=None, due_at=tx.now + outcome.delay_s, failures=work.c.failures + int(outcome.failed))
    )


def drop(tx: Transaction, *where: ColumnElement[bool]) -> int:
    """A runner that holds one of these finds out when it renews, and its result is not kept."""
    return tx.sql.execute(delete(work).where(*where)).rowcount


def is_running(tx: Transaction) -> ColumnElement[bool]:
    return (work.c.runner > "") & (work.c.due_at > tx.now)  # unlike IS NOT NULL, this uses the index


def backlog(tx: Transaction, owner: str | None) -> Backlog:
    """One owner's, or everyone's."""
    count = select(func.count()).select_from(work)
    if owner is None:
        unfinished = tx.sql.execute(select(totals.c.unfinished)).scalar_one()
    else:
        count = count.where(work.c.owner == owner)
        not_loaded = select(batches.c.total - batches.c.loaded).where(
            batches.c.status == "validating", batches.c.owner == owner
        )
        unfinished = tx.sql.execute(count).scalar_one() + sum(tx.sql.scalars(not_loaded))
    running = tx.sql.execute(count.where(is_running(tx))).scalar_one()
    return Backlog(unfinished - running, running)
