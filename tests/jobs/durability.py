"""Kills the Jobs replica, then the whole server, with SIGKILL, and checks that no prompt is lost or doubled.

The prompts are sampled. Half have a seed, and must come out as the live route gives them.
"""

import argparse
import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import httpx
import psutil
from sqlalchemy import Connection, create_engine

from gpt2_serve.jobs.store.location import database_url
from gpt2_serve.settings import load_settings
from tests.servers import running

PATIENCE_S = 900
# The database itself notes each time that a result is written, so a second one could not go unseen.
AUDIT = {
    "sqlite": [
        "CREATE TRIGGER audit AFTER UPDATE OF result ON queue_requests"
        " BEGIN INSERT INTO results_written VALUES (NEW.prompt_id); END"
    ],
    "postgresql": [
        "CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS"
        " 'BEGIN INSERT INTO results_written VALUES (NEW.prompt_id); RETURN NULL; END'",
        "CREATE TRIGGER audit AFTER UPDATE OF result ON queue_requests FOR EACH ROW EXECUTE FUNCTION audit()",
    ],
}


@dataclass(frozen=True)
class Outcome:
    accepted: list[str]  # ids
    unfinished_at_kills: tuple[int, int]
    leases_broken: int  # by the second kill
    done: list[str]
    results_written: list[str]
    wrong_texts: int

    @property
    def exactly_once(self) -> bool:
        return sorted(self.accepted) == sorted(self.done) == sorted(self.results_written)


@dataclass(frozen=True)
class Crash:
    bodies: list[dict[str, Any]]
    accepted: list[str]
    unfinished_at_kills: tuple[int, int]
    leases_broken: int


def run(model: str, prompts: int, max_tokens: int) -> Outcome:
    """The settings come from the environment. Its database must be new."""
    with running(model) as (url, pid):
        crashed = crash(url, psutil.Process(pid), prompts, max_tokens)
    with running(model) as (url, _):
        return recover(url, crashed)


def jobs_replica(server: psutil.Process) -> list[psutil.Process]:
    (jobs,) = [p for p in server.children(recursive=True) if _title(p).endswith(":Jobs")]
    return [jobs]


def crash(
    url: str,
    server: psutil.Process,
    prompts: int,
    max_tokens: int,
    queue_of: Callable[[psutil.Process], list[psutil.Process]] = jobs_replica,
) -> Crash:
    """Adds the prompts, and kills the process that runs the queue, and later the whole server."""
    bodies = [
        {"text": f"Story number {i} begins", "max_tokens": max_tokens, "temperature": 1.0, "ignore_eos": True}
        | ({"seed": i} if i % 2 else {})
        for i in range(prompts)
    ]
    with _client(url) as http, ThreadPoolExecutor(16) as pool:
        _backlog(http)  # the tables now exist
        with _database() as sql:
            if sql.exec_driver_sql("SELECT stored_bytes FROM queue_totals").scalar():
                raise SystemExit("The database is in use. This needs a new one.")
            for statement in ["CREATE TABLE results_written (prompt_id TEXT)", *AUDIT[sql.dialect.name]]:
                sql.exec_driver_sql(statement)
        adding = [pool.submit(_add, http, i, body) for i, body in enumerate(bodies)]
        adding[prompts // 2].result()
        _wait(lambda: _count("results_written") > 0)
        _kill(queue_of(server))
        first_kill, finished = _count("queue_work"), _count("results_written")
        accepted = [future.result() for future in adding]
        _wait(lambda: _count("results_written") > max(finished, prompts // 3))
        _kill([server, *server.children(recursive=True)])
    leases = _count("queue_work WHERE runner IS NOT NULL")
    return Crash(bodies, accepted, (first_kill, _count("queue_work")), leases)


def recover(url: str, crashed: Crash) -> Outcome:
    """Waits for a new server on the same database to finish the prompts, and checks them."""
    with _client(url) as http, ThreadPoolExecutor(32) as pool:
        _wait(lambda: _backlog(http) == 0, 0.5)
        done = {prompt["id"]: prompt for prompt in _list(http) if prompt["status"] == "done"}

        def is_wrong(prompt_id: str, body: dict[str, Any]) -> bool:
            options = {name: value for name, value in body.items() if name != "text"}
            options["skip_special_tokens"] = True  # as the queue does by default
            live = http.post("/v1/completions", json=options | {"prompt": body["text"]}).raise_for_status()
            return bool(live.json()["choices"][0]["text"] != done.get(prompt_id, {}).get("completion"))

        wrong = sum(pool.map(is_wrong, crashed.accepted[1::2], crashed.bodies[1::2]))
    with _database() as sql:
        written = list(sql.exec_driver_sql("SELECT prompt_id FROM results_written").scalars())
    return Outcome(
        crashed.accepted, crashed.unfinished_at_kills, crashed.leases_broken, list(done), written, wrong
    )


def _client(url: str) -> httpx.Client:
    return httpx.Client(base_url=url, timeout=300, trust_env=False)


@contextlib.contextmanager
def _database() -> Iterator[Connection]:
    engine = create_engine(database_url(load_settings({})))
    with engine.begin() as sql:
        yield sql
    engine.dispose()


def _count(rows: str) -> int:
    with _database() as sql:
        return int(sql.exec_driver_sql(f"SELECT count(*) FROM {rows}").scalar_one())


def _add(http: httpx.Client, number: int, body: dict[str, Any]) -> str:
    for _ in range(60):
        with contextlib.suppress(httpx.NetworkError, httpx.RemoteProtocolError):
            reply = http.post("/add_prompt/", json=body, headers={"Idempotency-Key": str(number)})
            if reply.status_code != 503:
                return reply.raise_for_status().headers["Location"].rpartition("/")[2]
        time.sleep(1)
    raise SystemExit(f"Prompt {number} was not accepted.")


def _backlog(http: httpx.Client) -> int:
    return sum(http.get("/queue").raise_for_status().json().values())


def _list(http: httpx.Client) -> Iterator[dict[str, Any]]:
    page: dict[str, Any] = {"data": [{"id": ""}], "has_more": True}
    while page["has_more"]:
        page = http.get("/prompts/", params={"after": page["data"][-1]["id"]}).raise_for_status().json()
        yield from page["data"]


def _title(process: psutil.Process) -> str:
    with contextlib.suppress(psutil.NoSuchProcess):
        return " ".join(process.cmdline()).strip().partition(".")[0]  # less the method that it is running
    return ""


def _kill(processes: list[psutil.Process]) -> None:
    for send in (psutil.Process.suspend, psutil.Process.kill):  # so that none sees another die, and tidies up
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                send(process)


def _wait(condition: Callable[[], bool], pause_s: float = 0.05) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"The queue did not move on within {PATIENCE_S} seconds.")
        time.sleep(pause_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--prompts", type=int, default=1000)
    parser.add_argument("--max-tokens", type=int, default=20)
    parser.add_argument("--database-url", help="an empty PostgreSQL database; a temporary SQLite by default")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GPT2_SERVE_DATABASE_URL"] = args.database_url or f"sqlite:///{folder}/queue.db"
        outcome = run(args.model, args.prompts, args.max_tokens)
    first, second = outcome.unfinished_at_kills
    print(f"Accepted: {len(outcome.accepted)}")
    print(f"Unfinished when the Jobs replica was killed: {first}")
    print(f"Unfinished when the server was killed: {second}, {outcome.leases_broken} of them under a lease")
    print(f"Done after the restart: {len(outcome.done)}")
    print(f"Results written: {len(outcome.results_written)}")
    print(f"Seeded texts that differ from the live route's: {outcome.wrong_texts}")
    if not (first and second):
        raise SystemExit("The queue was empty at a kill. Raise --prompts or --max-tokens.")
    if not outcome.exactly_once or outcome.wrong_texts:
        raise SystemExit("FAILED")


if __name__ == "__main__":
    main()
