"""Finding, opening and migrating the database, and how it fails."""

import asyncio
import stat
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import event, select

from gpt2_serve.errors import StartupError, Unavailable
from gpt2_serve.jobs.queue import CallerThreads
from gpt2_serve.jobs.store import database as database_module
from gpt2_serve.jobs.store import prompts, tables, work
from gpt2_serve.jobs.store.database import VERSION_TABLE, Database
from gpt2_serve.jobs.store.location import database_url
from gpt2_serve.settings import load_settings
from tests.jobs.test_store import add
from tests.loopback import free_port


def open_database(**args):
    settings = load_settings(args)
    return Database(database_url(settings), settings)


def execute(database, *statements):
    with database.engine.begin() as sql:
        for statement in statements:
            sql.exec_driver_sql(statement)


def test_the_migrations_make_the_tables_that_the_code_uses(connect):
    def differences(tx):
        context = MigrationContext.configure(tx.sql, opts={"version_table": VERSION_TABLE})
        return compare_metadata(context, tables.metadata)

    assert connect().read(differences) == []


def test_a_database_from_a_newer_release_is_refused_untouched(connect, url):
    first = connect()
    add(first)
    execute(first, f"UPDATE {VERSION_TABLE} SET version_num = '999'")
    if url.startswith("sqlite"):
        execute(first, "PRAGMA journal_mode = DELETE")

    def contents():
        if url.startswith("sqlite"):
            return Path(url.removeprefix("sqlite:///")).read_bytes()
        with first.engine.connect() as sql:
            return [sql.execute(select(table)).all() for table in tables.metadata.sorted_tables]

    before = contents()
    with pytest.raises(Unavailable, match="from a newer release: its format is 999"):
        add(connect())
    assert contents() == before


def test_a_full_database_adds_nothing_logs_no_prompt_and_recovers(connect, url, caplog):
    database = connect()
    kept = add(database)
    if url.startswith("sqlite"):

        def fill(connection, _):
            connection.execute("PRAGMA max_page_count = 1")  # as many as it has now

        database.engine.dispose()
        event.listen(database.engine, "connect", fill)
    else:  # at the commit, after every statement has passed
        execute(
            database,
            "CREATE FUNCTION fill() RETURNS trigger LANGUAGE plpgsql AS"
            " $$BEGIN RAISE disk_full USING MESSAGE = encode(NEW.body, 'escape'); END$$",
            "CREATE CONSTRAINT TRIGGER fill AFTER INSERT ON queue_requests INITIALLY DEFERRED"
            " FOR EACH ROW EXECUTE FUNCTION fill()",
        )
    with pytest.raises(Unavailable, match="database is full") as refusal:
        add(database, b"a secret " * 10_000)
    assert "database failed" in caplog.text
    assert "secret" not in caplog.text + str(refusal.value)
    assert refusal.value.__suppress_context__
    assert [prompt.id for prompt in database.read(prompts.page, "", None, 9).records] == [kept]

    if url.startswith("sqlite"):
        event.remove(database.engine, "connect", fill)
        database.engine.dispose()
    else:
        execute(database, "DROP TRIGGER fill ON queue_requests")
    add(database, b"a secret " * 10_000)
    assert database.read(work.backlog, None) == (2, 0)


def test_a_writer_that_holds_the_lock_makes_others_give_up_but_not_readers(connect, monkeypatch):
    monkeypatch.setattr(database_module, "LOCK_WAIT_S", 0.2)
    holder, other = connect(), connect()
    add(other)

    def hold(tx):
        with pytest.raises(Unavailable):
            add(other)
        assert other.read(work.backlog, None) == (1, 0)

    holder.write(hold)
    add(other)


def test_a_crowd_does_not_take_turns_to_wait_for_a_locked_database(connect, monkeypatch):
    monkeypatch.setattr(database_module, "LOCK_WAIT_S", 0.2)
    monkeypatch.setattr("gpt2_serve.jobs.queue.SLOW_FAILURE_S", 0.1)
    holder, other, threads, tries = connect(), connect(), CallerThreads(2, "test"), []

    async def crowd(count):
        calls = [threads.run(lambda: tries.append(1) or add(other)) for _ in range(count)]
        return await asyncio.gather(*calls, return_exceptions=True)

    add(other)
    assert {type(each) for each in holder.write(lambda _: asyncio.run(crowd(20)))} == {Unavailable}
    assert len(tries) < 10
    asyncio.run(crowd(3))
    assert other.read(work.backlog, None) == (4, 0)


def test_a_server_that_is_down_is_named_in_the_log_without_the_password(caplog):
    port = free_port()
    database = open_database(database_url=f"postgres://user:hunter2@127.0.0.1:{port}/queue")
    with pytest.raises(Unavailable, match="not available") as refusal:
        add(database)
    assert str(port) in caplog.text
    assert "hunter2" not in caplog.text + str(refusal.value)


def test_a_file_that_is_no_database_is_left_alone(tmp_path):
    (tmp_path / "notes").write_text("my notes\n" * 100)
    with pytest.raises(Unavailable):
        add(open_database(database_url=f"sqlite:///{tmp_path}/notes"))
    assert (tmp_path / "notes").read_text() == "my notes\n" * 100


@pytest.mark.parametrize(("variable", "below"), [("XDG_DATA_HOME", "."), ("HOME", ".local/share")])
def test_the_default_is_a_private_file_in_the_data_folder(tmp_path, monkeypatch, variable, below):
    monkeypatch.delenv("XDG_DATA_HOME")
    monkeypatch.setenv(variable, str(tmp_path / "a b%20?"))
    add(open_database())
    assert stat.S_IMODE((tmp_path / "a b%20?" / below / "gpt2-serve/queue.db").stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("hunter2", "should be sqlite:///PATH or"),
        ("postgresql://user:hunter2", "should be sqlite:///PATH or"),
        ("mysql://user:hunter2@host/queue", "should start with"),
        ("postgresql://user:a@hunter2@host/queue", "%40"),
        ("sqlite://", "should name a file"),
        ("sqlite:///:memory:", "should name a file"),
    ],
)
def test_a_bad_url_is_refused_and_not_shown(given, words):
    with pytest.raises(StartupError, match=words) as refusal:
        database_url(load_settings({"database_url": given}))
    assert "hunter2" not in str(refusal.value)
