"""Runs a function over shards of input on Ray Data, with an actor for each GPU or each group of cores.

    read tasks, on this node -> `map_batches` on a pool of actors -> this node

A shard is one row of a block, pickled, since its cells keep the types of any file. Ray Data hands shards out,
does again those of an actor that dies, and stops the work. Two things that it lacks go through one small
actor, the `Monitor`. It holds back a reader that is far ahead, and shows whether any actor is alive.
"""

import contextlib
import functools
import math
import signal
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import pyarrow as pa
import ray
from more_itertools import distribute
from ray import cloudpickle
from ray.data import ActorPoolStrategy, DataContext, Dataset

from gpt2_serve.cluster import ray_compat
from gpt2_serve.cluster.actor_resources import ActorPool, actor_settings, plan_pool
from gpt2_serve.cluster.placement import MOST_THREADS
from gpt2_serve.errors import ServeError, Unavailable

Reader = Callable[[], Iterable[Any]]
MakeStage = Callable[[dict[str, Any]], Callable[[Any], Any]]

SHARDS_AT_ONCE = 2  # in an actor: one keeps the engine busy while the other is unpacked or packed
# More wait in the actor, since Ray Data hands out work only ten times a second. They cannot move to an idle
# actor at the end, so a CPU, which is slow, gets few.
SHARDS_IN_FLIGHT = {"cpu": 3, "gpu": 4}
QUEUED_PER_ACTOR = 6  # shards that no actor has taken, and results that the driver has not
ACTORS_PER_READ_TASK, MOST_READ_TASKS = 4, 8
# Of one actor or read task, since a shard may be what kills it. An actor's calls are retried with no limit:
# they fail many times before Ray notices that a node is gone.
MAX_RESTARTS = 10
HEARTBEAT_S, CHECK_S, ROOM_POLL_S = 2, 0.5, 0.05
NOTE_AFTER_S = 30


def map_shards(
    readers: Sequence[Reader],
    make_stage: MakeStage,
    device: str,
    most_threads: int = MOST_THREADS,
    actor_wait_s: float = math.inf,
    note: Callable[[str], None] = print,
) -> Generator[Any, None, None]:
    """Yields each shard's result once, in any order. Call it on the main thread. Closing it stops the work.

    If a reader's process dies it runs again, and Ray skips as many shards as it has had, so each must give
    the same shards every time. `make_stage` gets the settings that its actor's resources imply, and returns
    a thread-safe function of a shard. A ServeError or OSError of that, or of a reader, is raised here.

    While no actor runs, `note` is told why, and after `actor_wait_s` this raises.
    """
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    pool = plan_pool(device, nodes, ray_compat.free_resources(), most_threads)
    monitor: Any = (
        ray.remote(Monitor).options(max_restarts=-1, max_task_retries=-1, **_beside_driver()).remote()
    )
    dataset = _dataset(readers, make_stage, pool, monitor)
    blocks: Any = iter(dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0))
    taken = Counter[int]()
    try:
        with contextlib.closing(blocks), _Watchdog(monitor, pool, actor_wait_s, note) as watchdog:
            while (block := watchdog.next(blocks)) is not None:
                task, result = _unpacked(block)
                taken[task] += 1
                monitor.record_taken.remote(taken)
                yield result
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None)
        if isinstance(cause, ServeError | OSError):
            cause.__notes__ = []  # Ray Data adds advice on settings that the user does not have
            raise cause from None
        reason = str(cause or error).strip().partition("\n")[0]
        raise Unavailable(f"Ray could not finish a shard: {reason}") from None


def _dataset(readers: Sequence[Reader], make_stage: MakeStage, pool: ActorPool, monitor: Any) -> Dataset:
    context = DataContext.get_current().copy()
    context.target_max_block_size = 1  # so that no shard or result waits to be joined with others
    context.enable_progress_bars = False
    context.raise_original_map_exception = True
    context.execution_no_progress_timeout_s = -1  # on a CPU, one shard of prompts can take hours
    # Ray's limits are in bytes. They would let readers fill this node with a share of the whole cluster's
    # memory, or else idle the actors when results are large. The readers count shards instead.
    context.op_resource_reservation_enabled = False
    context.downstream_capacity_backpressure_ratio = None

    # A task takes many readers in turn, since starting one takes longer than reading a small file.
    tasks = min(len(readers), math.ceil(pool.size / ACTORS_PER_READ_TASK), MOST_READ_TASKS)
    groups = [_packed(task, list(group)) for task, group in enumerate(distribute(tasks, readers))]
    in_flight = SHARDS_IN_FLIGHT["gpu" if pool.num_gpus else "cpu"]
    actors = ActorPoolStrategy(
        size=pool.size,
        max_concurrent_calls_per_actor=SHARDS_AT_ONCE,
        max_tasks_in_flight_per_actor=in_flight,
        enable_true_multi_threading=True,
    )
    # Ray Data warns of the limits on retries, and has no other way to set them.
    with DataContext.current(context), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        shards = ray.data.from_blocks(groups).map_batches(
            _read,
            batch_format="pyarrow",
            fn_args=[monitor, pool.size * (in_flight + QUEUED_PER_ACTOR)],
            max_retries=MAX_RESTARTS,
            **_beside_driver(),
        )
        results = shards.map_batches(
            ShardActor,
            batch_format="pyarrow",
            fn_constructor_args=[make_stage, monitor],
            compute=actors,
            num_cpus=pool.num_cpus,
            num_gpus=pool.num_gpus,
            max_restarts=MAX_RESTARTS,
        )
        # A result that is lost with its node is made again only once another actor has ended and left room.
        # So a task of its own brings each one here: if the driver waited, those actors would never end.
        fetched: Dataset = results.map_batches(_fetch, batch_format="pyarrow", **_beside_driver())
    return fetched


def _read(block: pa.Table, monitor: Any, most_ahead: int) -> Iterator[pa.Table]:
    task, readers = _unpacked(block)
    for number, shard in enumerate(chain.from_iterable(reader() for reader in readers)):
        while not ray.get(monitor.has_room.remote(task, number, most_ahead)):
            time.sleep(ROOM_POLL_S)
        yield _packed(task, shard)


class ShardActor:
    def __init__(self, make_stage: MakeStage, monitor: Any) -> None:
        def beat() -> None:
            while True:
                monitor.count_heartbeats.remote(1)
                time.sleep(HEARTBEAT_S)

        threading.Thread(target=beat, daemon=True).start()
        # Ray would turn a constructor's exception into text, so the stage is made at the first call.
        self._stage = functools.cache(lambda: make_stage(actor_settings()))
        self._making = threading.Lock()  # or two shards that arrive together would each load a model

    def __call__(self, block: pa.Table) -> pa.Table:
        task, shard = _unpacked(block)
        with self._making:
            stage = self._stage()
        return _packed(task, stage(shard))


def _fetch(block: pa.Table) -> pa.Table:
    return block


def _packed(read_task: int, value: Any) -> pa.Table:
    return pa.table(
        {"read_task": [read_task], "value": pa.array([cloudpickle.dumps(value)], pa.large_binary())}
    )


def _unpacked(block: pa.Table) -> tuple[int, Any]:
    (row,) = block.to_pylist()
    return row["read_task"], cloudpickle.loads(row["value"])


def _beside_driver() -> dict[str, Any]:
    """Returns the options for light work on this node. Actors hold every core, and a head may have none."""
    return {"num_cpus": 0, "label_selector": {"ray.io/node-id": ray.get_runtime_context().get_node_id()}}


class Monitor:
    """Counts heartbeats, and each read task's shards. All can be told to it again, if it restarts."""

    def __init__(self) -> None:
        self._heartbeats = 0
        self._read, self._taken = Counter[int](), Counter[int]()

    def count_heartbeats(self, more: int) -> int:
        self._heartbeats += more
        return self._heartbeats

    def record_taken(self, taken: Counter[int]) -> None:
        self._taken = taken

    def has_room(self, task: int, num_read: int, most_ahead: int) -> bool:
        self._read[task] = num_read
        return (self._read - self._taken).total() < most_ahead


class _Watchdog:
    """Ends the wait for a result when no actor runs. Ray would wait for one for ever, and say nothing.

    A shard can take hours, so it listens for heartbeats. A signal interrupts the wait, as Ctrl-C does.
    """

    def __init__(self, monitor: Any, pool: ActorPool, wait_s: float, note: Callable[[str], None]) -> None:
        self._monitor, self._pool, self._wait_s, self._note = monitor, pool, wait_s, note
        self._failure = ""
        self._waiting, self._ended = False, threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._heard_at = time.monotonic()  # of an actor, or of a result

    def __enter__(self) -> "_Watchdog":
        self._handler = signal.signal(signal.SIGUSR1, self._interrupt)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()
        signal.signal(signal.SIGUSR1, self._handler)

    def next(self, blocks: Iterator[pa.Table]) -> pa.Table | None:
        self._waiting = True
        try:
            return next(blocks, None)
        finally:
            self._waiting, self._heard_at = False, time.monotonic()

    def _interrupt(self, *_: object) -> None:
        if self._failure and self._waiting and time.monotonic() - self._heard_at > self._wait_s:
            self._waiting = False
            raise Unavailable(self._failure)

    def _watch(self) -> None:
        """Says once what a long silence is waiting for, and interrupts when it has lasted too long."""
        asked = self._monitor.count_heartbeats.remote(0)
        heartbeats, noted = 0, False
        while not self._ended.wait(CHECK_S):
            earlier = heartbeats
            if ray.wait([asked], timeout=0)[0]:
                heartbeats, asked = ray.get(asked), self._monitor.count_heartbeats.remote(0)
            if heartbeats != earlier:
                self._heard_at, noted = time.monotonic(), False
            silent_s = time.monotonic() - self._heard_at
            if silent_s > min(NOTE_AFTER_S, self._wait_s) and not noted:
                noted = True
                self._note(f"Waiting up to {self._wait_s:g} s for Ray to start an actor. {self._cause()}")
            if silent_s > self._wait_s:
                self._failure = (
                    f"Ray has run no actor for {self._wait_s:g} s. {self._cause()} "
                    "GPT2_SERVE_ACTOR_WAIT_S sets how long to wait."
                )
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)

    def _cause(self) -> str:
        whole, free = ray.cluster_resources(), ray.available_resources()
        needs = {"CPU": self._pool.num_cpus} | ({"GPU": self._pool.num_gpus} if self._pool.num_gpus else {})
        each = " and ".join(f"{count} {kind}" for kind, count in needs.items())
        room = " and ".join(f"{free.get(kind, 0):g} of {whole.get(kind, 0):g} {kind}" for kind in needs)
        return f"Each needs {each} on one node, and the cluster has {room} free."
