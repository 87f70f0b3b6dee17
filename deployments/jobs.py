"""The Jobs deployment: the durable queue, which drains through the same flows as live requests."""

import asyncio
import logging
from pathlib import Path
from typing import Any

from pydantic import SecretStr
from ray import serve
from ray.serve.metrics import Gauge

from gpt2_serve.api.queue.executors import EmbedderExecutor, GeneratorExecutor
from gpt2_serve.cluster.calls import Handle, returning_errors
from gpt2_serve.cluster.clients import connect
from gpt2_serve.cluster.options import COMMON, actor_options
from gpt2_serve.cluster.replica_models import GivenModels, ReplicaModels
from gpt2_serve.cluster.secret_settings import with_secret, without_secrets
from gpt2_serve.errors import ServeError, Unavailable
from gpt2_serve.jobs.loops import repeat
from gpt2_serve.machine.home import can_write
from gpt2_serve.settings import Settings

logger = logging.getLogger("ray.serve")

REPORT_S = 5.0
MAX_CALLS = 4096  # most are only waiting for a prompt to finish
NEEDS_POSTGRESQL = (
    "The queue is off: a cluster of several nodes needs PostgreSQL, since its nodes share no SQLite file. "
    "Set database_url."
)
# A temporary folder would not keep the promise that accepted work is never lost.
NEEDS_A_FOLDER = (
    "The queue is off: the server's user has no data folder that it can write. Set HOME or database_url."
)


class Jobs:
    async def __init__(  # type: ignore[misc]
        self,
        settings: Settings,
        withheld: list[str],
        given: GivenModels,
        backends: dict[str, Handle],
        refusal: str | None,
    ) -> None:
        # The ingress imports this module too, and must stay free of SQLAlchemy.
        from gpt2_serve.jobs.queue import Queue
        from gpt2_serve.jobs.store.database import Database
        from gpt2_serve.jobs.store.location import database_url

        settings = with_secret(settings, "database_url", withheld)
        # The runner counts its own attempts, and they must not be multiplied.
        self._models = ReplicaModels(settings.model_copy(update={"max_retries": 0}), given)
        models = connect(self._models.catalog, **backends, vocabulary=None)
        self._database = Database(database_url(settings), settings)
        self._queue = Queue(self._database, [GeneratorExecutor(models), EmbedderExecutor(models)])
        self._refusal = refusal
        self._backlog = Gauge("gpt2_serve_backlog", "Unfinished requests in the whole queue.", ("state",))
        self._up = Gauge("gpt2_serve_database_up", "1 while the queue's database answers.")
        self._reporting = asyncio.create_task(repeat(self._report, asyncio.Event(), REPORT_S))
        if refusal:
            logger.warning(refusal)
        else:
            self._queue.start()

    async def reconfigure(self, user_config: Any) -> None:
        self._models.reconfigure(user_config)

    @returning_errors
    async def call(self, operation: str, *arguments: Any) -> Any:
        """Runs one of Queue's methods."""
        if self._refusal:
            raise Unavailable(self._refusal)
        return await getattr(self._queue, operation)(*arguments)

    async def _report(self) -> None:
        """Sets the gauges. Ray forgets a gauge that is not set again."""
        backlog = await self.call("backlog", None)
        self._up.set(int(not isinstance(backlog, ServeError)))
        if not isinstance(backlog, ServeError):
            for state, count in backlog._asdict().items():
                self._backlog.set(count, {"state": state})

    async def __del__(self) -> None:
        """Stops the queue. Serve awaits this when it stops a replica."""
        self._reporting.cancel()
        await self._queue.stop()
        await asyncio.to_thread(self._database.close)


def bind_jobs(
    settings: Settings, given: GivenModels, backends: dict[str, Any], several_nodes: bool
) -> serve.Application:
    from gpt2_serve.jobs.store.location import database_url

    url = database_url(settings)  # a bad one stops the start; a database that is down does not
    refusal = None
    if several_nodes and url.drivername == "sqlite":
        refusal = NEEDS_POSTGRESQL
    elif not settings.database_url and not can_write(Path(str(url.database))):
        refusal = NEEDS_A_FOLDER
    if settings.database_url and url.drivername == "sqlite":  # a replica may have another working folder
        settings = settings.model_copy(update={"database_url": SecretStr(url.render_as_string())})
    jobs = serve.deployment(
        Jobs,
        **COMMON,
        user_config={},
        ray_actor_options=actor_options(),
        max_ongoing_requests=MAX_CALLS,
        max_queued_requests=MAX_CALLS,
        graceful_shutdown_timeout_s=settings.max_wait_s + 10,
        health_check_period_s=2,
    )
    return jobs.bind(*without_secrets(settings), given, backends, refusal)
