"""The store's promises, on both databases. Time is moved by hand."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from sqlalchemy import func, select

from gpt2_serve.errors import Conflict, NotFound, Overloaded
from gpt2_serve.jobs.lines import reply_line
from gpt2_serve.jobs.records import Finished, NewBatch, NewFile, NewPrompt, Released, new_id
from gpt2_serve.jobs.store import batch_steps, batches, expiry, files, prompts, results, tables, work
from gpt2_serve.messages import Caller

pytestmark = pytest.mark.usefixtures("balanced")

DONE = Finished(True, b"a result")
DAY = 24 * 3600


def later(seconds, step):
    return lambda tx, *arguments: step(replace(tx, now=tx.now + seconds), *arguments)


def add(database, body=b"a prompt", owner="", model="m", key=None):
    return database.write(prompts.add, Caller(owner), NewPrompt(new_id("prompt-"), model, body, False, key))


def claim(database, runner="a", count=100, after_s=0, held=(), model="m"):
    return database.write(later(after_s, work.claim), runner, model, held, count, 1 << 20)


def start_batch(database, count, loaded=None):
    lines = [json.dumps({"custom_id": str(i)}).encode() for i in range(count)]
    data = b"\n".join(lines)
    file = NewFile(new_id("file-"), "in.jsonl", len(data), count, "/score")
    database.write(files.begin_upload, "", file)
    for _ in range(2):  # as after a lost reply
        database.write(files.upload_chunk, file.id, 0, data)
    assert database.write(files.end_upload, file.id, DAY).size == len(data)
    batch = database.write(
        batches.create, Caller(), NewBatch(new_id("batch_"), "m", "/score", file.id, 24, DAY)
    )
    database.write(batch_steps.load, batch.id, 0, lines[:loaded])
    return batch, lines


def answer(database, claimed):
    outcomes = {request.id: Finished(True, reply_line(request.body, 200, {})) for request in claimed}
    database.write(results.settle, "a", outcomes, [])


def write_out(database, batch):
    while database.write(batch_steps.write_out, batch.id):
        pass
    batch = database.read(batches.find, "", batch.id)

    def lines(file_id):
        count = database.read(files.find, "", file_id).chunks if file_id else 0
        data = b"".join(database.read(files.chunk, file_id, number) for number in range(count))
        return [json.loads(line) for line in data.splitlines()]

    return batch, lines(batch.output_file_id), lines(batch.error_file_id)


def test_a_lease_keeps_work_from_others_until_it_lapses_and_then_only_the_new_holder_may_finish(connect):
    database = connect(job_lease_s=30)
    prompt_id = add(database)
    (first,) = claim(database, "a")
    assert database.read(prompts.find, "", prompt_id).status == "running"
    assert claim(database, "b", after_s=29) == []
    assert database.write(later(20, results.settle), "a", {}, [first.id]) == set()
    assert claim(database, "b", after_s=49) == []
    assert database.read(later(55, work.backlog), None) == (1, 0)

    (second,) = claim(database, "b", after_s=55)
    assert second == replace(first, failures=1)  # its entropy too
    assert database.write(results.settle, "a", {}, [first.id]) == {first.id}
    database.write(results.settle, "a", {first.id: Finished(True, b"late")}, [])
    for outcome in (DONE, Finished(False, b"again")):
        database.write(results.settle, "b", {first.id: outcome}, [])
    prompt = database.read(prompts.find, "", prompt_id)
    assert (prompt.status, prompt.result) == ("done", DONE.result)
    assert claim(database, after_s=DAY) == []


def test_replicas_that_race_from_an_empty_database_never_share_a_request(connect):
    def replica(name):
        database, taken = connect(), []
        for i in range(15):
            add(database, b"%d" % i, key=str(i))
        while claimed := claim(database, name, count=2):
            database.write(results.settle, name, {request.id: DONE for request in claimed}, [])
            taken += [int(request.body) for request in claimed]
        return taken

    with ThreadPoolExecutor(4) as pool:
        assert sorted(number for taken in pool.map(replica, "abcd") for number in taken) == list(range(15))


def test_work_is_claimed_only_for_its_own_model(connect):
    database = connect()
    old, new = add(database, model="old"), add(database, model="new")
    assert database.read(work.waiting_models) == ["new", "old"]
    assert [request.prompt_id for request in claim(database, model="new")] == [new]
    assert database.read(prompts.find, "", old).status == "queued"


def test_a_retry_waits_and_the_last_attempt_runs_alone(connect):
    database = connect(job_attempts=2)
    ids = [add(database) for _ in range(4)]
    first, second, third = claim(database, count=3)
    outcomes = {first.id: Released(), second.id: Released(True, 5), third.id: Released(True, 5)}
    database.write(results.settle, "a", outcomes, [])
    assert [(r.prompt_id, r.failures) for r in claim(database, after_s=6)] == [(ids[0], 0)]
    assert claim(database, after_s=6, held=[first.id]) is None
    assert [(r.prompt_id, r.failures) for r in claim(database, after_s=6)] == [(ids[1], 1)]
    assert [r.prompt_id for r in claim(database)] == [ids[3]]


def test_a_large_batch_takes_turns_with_later_prompts_and_batches_and_owners_with_each_other(connect):
    database = connect()
    start_batch(database, 500)
    answer(database, claim(database, count=200))
    mine = [add(database) for _ in range(20)]
    theirs = add(database, owner="another")
    small, _ = start_batch(database, 2)
    claimed = claim(database, count=7)
    assert [request.prompt_id for request in claimed if request.prompt_id] == [mine[0], theirs, mine[1]]
    answer(database, [request for request in claimed if not request.prompt_id])
    assert database.read(batches.find, "", small.id).completed == 2


def test_a_key_or_an_id_adds_once(connect):
    database = connect(job_retention_s=60)
    first = add(database, key="k")
    assert add(database, key="k") == first
    assert database.write(prompts.add, Caller(), NewPrompt(first, "m", b"a prompt")) == first
    with pytest.raises(Conflict):
        add(database, b"another", key="k")
    assert add(database, b"another", owner="another", key="k") != first
    assert database.read(work.backlog, "") == (1, 0)

    database.write(later(-61, results.settle), "a", {request.id: DONE for request in claim(database)}, [])
    assert add(database, b"another", key="k") != first  # the key has expired with its prompt


def test_the_limits_refuse_new_work_and_free_up(connect):
    database = connect(max_queued_requests=3, max_stored_bytes=3000)
    first = add(database)
    with pytest.raises(Overloaded, match="holds 1 requests, this would add 3, and the limit is 3"):
        start_batch(database, 3)
    with pytest.raises(Overloaded, match="storage is full"):
        add(database, b"x" * 2400)
    database.write(prompts.remove, "", first)
    add(database, b"x" * 2400)
    (request,) = claim(database)
    database.write(results.settle, "a", {request.id: Finished(True, b"y" * 5000)}, [])
    assert database.read(prompts.find, "", request.prompt_id).status == "done"


def test_a_deleted_prompt_gets_no_result_and_lends_its_id_to_no_other(connect):
    database = connect()
    add(database)
    (request,) = claim(database)
    database.write(prompts.remove, "", request.prompt_id)
    newer = add(database)
    claim(database)
    database.write(results.settle, "a", {request.id: DONE}, [])
    assert database.read(prompts.find, "", newer).status == "running"


def test_a_page_of_long_prompts_ends_early(connect, monkeypatch):
    database = connect()
    monkeypatch.setattr(prompts, "PAGE_BYTES", 1500)
    ids = [add(database, b"x" * 1000) for _ in range(3)]
    page = database.read(prompts.page, "", None, 100)
    assert ([prompt.id for prompt in page.records], page.has_more) == (ids[:2], True)


def test_output_keeps_the_order_of_the_lines_across_pages(connect, monkeypatch):
    monkeypatch.setattr(batch_steps, "PAGE_LINES", 4)
    database = connect()
    batch, lines = start_batch(database, 10, loaded=6)
    assert database.read(work.backlog, "") == database.read(work.backlog, None) == (10, 0)
    assert not database.write(batch_steps.load, batch.id, 0, lines)  # a replica that was slower
    database.write(batch_steps.load, batch.id, 6, lines[6:])
    claimed = claim(database)
    answer(database, claimed[5:])
    assert not database.write(batch_steps.write_out, batch.id)
    answer(database, claimed[:5])
    database.write(batch_steps.write_out, batch.id)
    assert len(database.read(files.page, "", None, 9, True, None).records) == 1  # none that is half written
    batch, output, errors = write_out(connect(), batch)
    assert (batch.status, batch.completed, errors) == ("completed", 10, [])
    assert [line["custom_id"] for line in output] == [str(i) for i in range(10)]


def test_cancelling_a_half_loaded_batch_whose_file_is_deleted_accounts_for_every_line(connect):
    database = connect()
    batch, lines = start_batch(database, 10, loaded=6)
    claimed = claim(database, count=4)
    answer(database, claimed[:2])
    database.write(files.remove, "", batch.input_file_id)
    assert database.write(batches.cancel, "", batch.id).status == "cancelling"
    answer(database, claimed[2:])  # too late
    assert not database.write(expiry.purge)
    database.write(batch_steps.load, batch.id, 6, lines[6:])
    assert claim(database) == []
    assert database.write(expiry.purge)
    batch, output, errors = write_out(database, batch)
    assert (batch.status, batch.completed, batch.failed) == ("cancelled", 2, 8)
    assert [line["custom_id"] for line in output + errors] == [str(i) for i in range(10)]
    assert {line["error"]["code"] for line in errors} == {"batch_cancelled"}


def test_lines_past_the_output_limit_fail(connect):
    database = connect(max_output_bytes=3 * len(reply_line(b'{"custom_id": "0"}', 200, {})) + 1)
    batch, _ = start_batch(database, 8)
    answer(database, claim(database, count=5))
    batch, output, errors = write_out(database, batch)
    assert (batch.status, len(output), batch.failed) == ("completed", 3, 5)
    assert {line["error"]["code"] for line in errors} == {"output_too_large"}


def test_finished_work_expires_and_is_deleted_but_unfinished_work_stays(connect):
    database = connect(job_retention_s=DAY)
    finished = add(database)
    batch, _ = start_batch(database, 3)
    database.write(results.settle, "a", {claim(database, count=1)[0].id: DONE}, [])
    answer(database, claim(database))
    batch, _, _ = write_out(database, batch)
    waiting = add(database)
    database.write(files.begin_upload, "", NewFile(new_id("file-"), "abandoned", 99, 1, "/score"))
    assert not database.write(expiry.purge)

    for find, name in (
        (prompts.find, finished),
        (batches.find, batch.id),
        (files.find, batch.output_file_id),
    ):
        assert database.read(later(DAY - 60, find), "", name).id == name
        with pytest.raises(NotFound):
            database.read(later(DAY + 1, find), "", name)
    while database.write(later(DAY + 1, expiry.purge)):
        pass
    rows = {
        table.name: database.read(
            lambda tx, table: tx.sql.scalar(select(func.count()).select_from(table)), table
        )
        for table in tables.metadata.sorted_tables
    }
    assert {name: count for name, count in rows.items() if count} == dict.fromkeys(
        ("queue_totals", "queue_requests", "queue_work"), 1
    )
    assert database.read(later(9 * DAY, prompts.find), "", waiting).status == "queued"
