"""Opens the database, migrates it, and gives out transactions.

On PostgreSQL as on SQLite, one transaction writes at a time. They are all short, and the rest of the
store can then read a row and act on it, with no race and no deadlock.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import URL, Connection, Engine, create_engine, event, select, update
from sqlalchemy.exc import DBAPIError, OperationalError, SQLAlchemyError
from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_random

from gpt2_serve.errors import Overloaded, ShuttingDown, Unavailable
from gpt2_serve.jobs.records import StorageFull
from gpt2_serve.jobs.store.tables import totals
from gpt2_serve.settings import Settings

logger = logging.getLogger(__name__)

MIGRATIONS = Path(__file__).parent.parent / "migrations"
VERSION_TABLE = "queue_version"
LOCK_WAIT_S = 15
RECONNECT_AFTER_S = 1.0
POOL_SIZE = 10
POSTGRESQL_OPTIONS = {"connect_timeout": "5", "tcp_user_timeout": "15000", "keepalives_idle": "10"}
POSTGRESQL_CLOCK = "SELECT extract(epoch FROM clock_timestamp())::float8"
# A writer that freezes is thrown out, or it would hold up every other replica.
POSTGRESQL_LOCK = (
    "SELECT set_config('lock_timeout', %s, true),"
    " set_config('idle_in_transaction_session_timeout', '10s', true),"
    " pg_advisory_xact_lock(x'677074327175'::bigint)"
)

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True)
class Transaction:
    sql: Connection
    now: float  # by the database's clock, since the nodes' own may differ
    settings: Settings

    def count(self, unfinished: int = 0, stored_bytes: int = 0) -> None:
        self.sql.execute(
            update(totals).values(
                unfinished=totals.c.unfinished + unfinished, stored_bytes=totals.c.stored_bytes + stored_bytes
            )
        )

    def reserve(self, unfinished: int = 0, stored_bytes: int = 0) -> None:
        """Counts new work, or refuses it."""
        held = self.sql.execute(select(totals)).one()
        if unfinished and held.unfinished + unfinished > self.settings.max_queued_requests:
            raise Overloaded(
                f"The queue is full: it holds {held.unfinished} requests, this would add {unfinished}, "
                f"and the limit is {self.settings.max_queued_requests}. Try again later."
            )
        if held.stored_bytes + stored_bytes > self.settings.max_stored_bytes:
            raise StorageFull(
                f"The queue's storage is full: it holds {held.stored_bytes} bytes, this would add "
                f"{stored_bytes}, and the limit is {self.settings.max_stored_bytes:d}. "
                "Delete files or finished prompts."
            )
        self.count(unfinished, stored_bytes)


class Database:
    """Connects at first use, and again after any failure. Every failure is raised as Unavailable."""

    def __init__(self, url: URL, settings: Settings) -> None:
        self._url = url
        self.settings = settings
        self._sqlite = url.drivername == "sqlite"
        self.engine = _sqlite_engine(url) if self._sqlite else _postgresql_engine(url)
        scripts = ScriptDirectory.from_config(_alembic_config()).walk_revisions()
        self._formats = [script.revision for script in scripts]  # newest first
        self._opening = threading.Lock()
        self._writing = threading.Lock()  # quicker than SQLite's own, which polls
        self._open = self._closed = False
        self._refusal = (0.0, "")  # until when, and why
        self._logged = (0.0, "")

    def read(self, step: Callable[Concatenate[Transaction, P], R], *args: P.args, **kwargs: P.kwargs) -> R:
        with self._available(), self._transaction(writes=False) as tx:
            return step(tx, *args, **kwargs)

    def write(self, step: Callable[Concatenate[Transaction, P], R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Returns once the change is on disk."""
        with self._available(), self._transaction(writes=True) as tx:
            return step(tx, *args, **kwargs)

    def close(self) -> None:
        """Refuses further writes, and moves what is in SQLite's write-ahead log into the database's file."""
        with contextlib.suppress(Unavailable), self._translating(), self._turn():
            self._closed = True
            # SQLite does it unasked only when its last connection closes.
            if self._sqlite and Path(f"{self._url.database}-wal").exists():
                with self.engine.connect() as sql:
                    sql.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")
        self.engine.dispose()

    @contextlib.contextmanager
    def _available(self) -> Iterator[None]:
        with self._opening:
            if not self._open:
                # Callers that were waiting here would otherwise each wait for a time-out of their own.
                if time.monotonic() < self._refusal[0]:
                    raise Unavailable(self._refusal[1])
                try:
                    with self._translating():
                        self._migrate()
                except Unavailable as error:
                    self._refusal = time.monotonic() + RECONNECT_AFTER_S, error.message
                    raise
                self._open = True
        with self._translating():
            yield

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except (SQLAlchemyError, OSError) as error:
            self._open = False
            cause = self._cause(error)
            self._log(f"The queue's database failed: {cause}")
            state = "full" if cause in ("SQLITE_FULL", "DiskFull") else "not available"
            raise Unavailable(f"The queue's database is {state}. Try again later.") from None

    @contextlib.contextmanager
    def _transaction(self, writes: bool) -> Iterator[Transaction]:
        with self._turn() if writes else contextlib.nullcontext(), self.engine.connect() as sql:
            if self._sqlite:
                sql.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
            elif writes:
                sql.exec_driver_sql(POSTGRESQL_LOCK, (f"{LOCK_WAIT_S}s",))
            else:
                sql.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            now = time.time() if self._sqlite else sql.exec_driver_sql(POSTGRESQL_CLOCK).scalar_one()
            yield Transaction(sql, now, self.settings)
            sql.commit()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        if not self._writing.acquire(timeout=LOCK_WAIT_S):
            raise TimeoutError("another write has not ended")
        try:
            if self._closed:  # the thread of a call that was cancelled may come late
                raise ShuttingDown("The queue is stopping. Try again later.")
            yield
        finally:
            self._writing.release()

    def _migrate(self) -> None:
        if self._sqlite and not (path := Path(str(self._url.database))).exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.touch(mode=0o600)
        with self._transaction(writes=False) as tx:
            current = self._is_current(tx)
        if not current:
            with self._transaction(writes=True) as tx:
                if not self._is_current(tx):  # another replica may have been first
                    config = _alembic_config()
                    config.attributes.update(connection=tx.sql, version_table=VERSION_TABLE)
                    command.upgrade(config, "head")
        if self._sqlite:  # only now, since it changes the file
            self._use_write_ahead_log()

    # SQLite refuses at once, and does not wait, if another connection is making the same change.
    @retry(
        retry=retry_if_exception_type(OperationalError),
        stop=stop_after_delay(1),
        wait=wait_random(0, 0.02),
        reraise=True,
    )
    def _use_write_ahead_log(self) -> None:
        with self.engine.connect() as sql:
            sql.exec_driver_sql("PRAGMA journal_mode = WAL")

    def _is_current(self, tx: Transaction) -> bool:
        found = MigrationContext.configure(
            tx.sql, opts={"version_table": VERSION_TABLE}
        ).get_current_revision()
        if found is not None and found not in self._formats:
            message = (
                f"The queue's database is from a newer release: its format is {found}, and this release "
                f"knows up to {self._formats[0]}. Upgrade gpt2-serve, or set database_url to another."
            )
            self._log(message)
            raise Unavailable(message)
        return found == self._formats[0]

    def _cause(self, error: Exception) -> str:
        """What is safe to log. The text of a statement's error may quote a prompt."""
        if isinstance(error, OSError):
            return str(error)
        if not isinstance(error, DBAPIError):
            return type(error).__name__
        if self._sqlite or error.statement or getattr(error.orig, "sqlstate", None):
            return getattr(error.orig, "sqlite_errorname", type(error.orig).__name__)
        reason = str(error.orig).partition("\n")[0]  # it could not connect
        return reason.replace(self._url.password, "***") if self._url.password else reason

    def _log(self, message: str) -> None:
        if message != self._logged[1] or time.monotonic() > self._logged[0]:
            self._logged = time.monotonic() + 60, message
            logger.warning(message)


def _alembic_config() -> Config:
    config = Config()
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    return config


def _sqlite_engine(url: URL) -> Engine:
    options = {"timeout": LOCK_WAIT_S, "isolation_level": None}  # the driver would begin too late
    engine = create_engine(url, hide_parameters=True, pool_size=POOL_SIZE, connect_args=options)

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        connection.execute("PRAGMA synchronous = FULL")  # a commit outlasts a power cut

    return engine


def _postgresql_engine(url: URL) -> Engine:
    return create_engine(
        url.set(query=POSTGRESQL_OPTIONS | dict(url.query)),
        hide_parameters=True,
        pool_size=POOL_SIZE,
        pool_pre_ping=True,
        isolation_level="READ COMMITTED",  # a writer must see what was committed while it waited
        connect_args={"prepare_threshold": None},  # a kept plan may date from when the queue was empty
    )
