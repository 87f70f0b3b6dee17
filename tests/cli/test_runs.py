"""Long runs, and servers that are busy, refuse or go away."""

import itertools
import signal
import subprocess
import threading

import psutil
import pytest

from gpt2_serve.cli import client, dispatch
from tests.cli.memory import peak_mb, write_table
from tests.cli.running import COMMAND, failure, invoke, json_rows, refusal
from tests.cli.stand_in import Reply, answer
from tests.loopback import free_port, wait_for

TEXTS = [f"row {number}" for number in range(200)]


@pytest.fixture
def texts(save):
    return save("texts.txt", "\n".join(TEXTS))


def answered(text):
    return [row["completion"] and row["completion"][::-1] for row in json_rows(text)]


def test_requests_overlap_and_rows_keep_their_order(cli, server, texts):
    together, last_is_in = threading.Barrier(4, timeout=60), threading.Event()
    arrivals = itertools.count()

    def first_ends_last(path, body):
        if next(arrivals) < 4:
            together.wait()
        if "row 190" in body["prompt"]:
            last_is_in.set()
        if "row 0" in body["prompt"]:
            assert last_is_in.wait(60)
        return answer(path, body)

    server.answer = first_ends_last
    assert answered(cli("generate", "-f", texts, "--concurrency", 4).stdout) == TEXTS
    assert not together.broken


def test_more_requests_are_in_flight_once_the_server_has_added_generators(cli, server, save, monkeypatch):
    monkeypatch.setattr(client, "BATCH_ROWS_LIFETIME_S", 0)
    rows, sizes = [f"row {number}" for number in range(16 * 64)], iter([64, None, 256])
    arrivals, together = itertools.count(), threading.Barrier(2 * 256 // 16, timeout=60)

    def growing(path, body):
        if path == "/health":
            size = next(sizes, 256)
            return Reply({"batch_rows": size}) if size else Reply({"status": "unavailable"}, 503)
        if next(arrivals) < together.parties:
            together.wait()
        return answer(path, body)

    server.answer = growing
    assert answered(cli("generate", "-f", save("many.txt", "\n".join(rows))).stdout) == rows
    assert not together.broken


@pytest.mark.parametrize(
    "no",
    [
        refusal("Too long.", code="context_length_exceeded", param="max_tokens"),
        refusal("Too long.", 413, "body_too_large"),
        refusal("Too long.", 500, "generation_failed"),
    ],
    ids=[400, 413, 500],
)
def test_a_refused_row_fails_alone(cli, server, texts, no):
    bad = {"row 3", "row 4", "row 199"}
    server.answer = lambda path, body: no if bad & set(body["prompt"]) else answer(path, body)
    result = cli("generate", "-f", texts)
    assert answered(result.stdout) == [None if text in bad else text for text in TEXTS]
    assert {row["text"] for row in json_rows(result.stdout) if row["error"] == "Too long."} == bad
    assert result.exit_code == 3


@pytest.mark.parametrize("arguments", ["generate a", "score a", "embed a", "status"])
def test_with_no_server_the_commands_that_need_none_suggest_local(arguments):
    line = failure(invoke(f"http://127.0.0.1:{free_port()}", *arguments.split()))
    assert ("--local" in line) == (arguments != "status")


def test_a_refused_option_ends_the_run(cli, server, texts):
    server.answer = lambda path, body: refusal("top_p: should be at most 1.", param="top_p")
    result = cli("generate", "-f", texts, "--top-p", 2)
    assert failure(result) == "error: top_p: should be at most 1."
    assert result.stdout == ""


def test_it_backs_off_for_longer_each_time_and_as_long_as_it_is_asked(cli, server, texts, monkeypatch):
    pauses, arrivals = [], itertools.count()
    monkeypatch.setattr(client, "FIRST_WAIT_S", 1)
    monkeypatch.setattr(client.ServerBackend, "_pause", lambda self, seconds: pauses.append(seconds))
    busy = refusal("Busy.", 429, "overloaded", **{"Retry-After": "7"})
    server.answer = lambda path, body: busy if next(arrivals) < 8 else answer(path, body)
    result = cli("generate", "-f", texts, "--concurrency", 1)
    assert (result.exit_code, answered(result.stdout)) == (0, TEXTS)
    for pause, most in zip(pauses, [1, 2, 4, 8, 16, 30, 30, 30], strict=True):
        assert 7 + most / 2 <= pause <= 7 + most
    assert result.stderr.count("busy") == 1


@pytest.mark.parametrize("command", ["generate", "embed"])
@pytest.mark.parametrize("after", ["old", "new"])
def test_it_rides_out_a_restart_unless_the_model_changed(cli, server, texts, command, after):
    arrivals = itertools.count()
    faults = {2: None, 3: Reply(b"Path not found", 404), 4: refusal("Lost.", 503, "unavailable")}

    def restarting(path, body):
        if not body:
            return answer(path, body)
        number, reply = next(arrivals), answer(path, body)
        fingerprint = "old" if number < 2 else after
        if command == "embed":
            reply.headers["X-System-Fingerprint"] = fingerprint
        else:
            reply.body["system_fingerprint"] = fingerprint
        return faults.get(number, reply)

    server.answer = restarting
    result = cli(command, "-f", texts, "--concurrency", 1)
    rows = [row["text"] for row in json_rows(result.stdout)]
    if after == "old":
        assert (result.exit_code, rows) == (0, TEXTS)
    else:
        assert "its fingerprint was old, and is now new" in failure(result)
        assert rows == TEXTS[: 64 if command == "embed" else 32]


def test_a_server_that_stays_away_leaves_whole_rows_and_their_count(cli, server, texts, monkeypatch):
    monkeypatch.setattr(dispatch, "OUTAGE_WAIT_S", 0.05)

    def dying(path, body):
        if "row 32" not in body["prompt"]:
            return answer(path, body)
        server.shutdown()
        server.socket.close()

    server.answer = dying
    result = cli("generate", "-f", texts, "--concurrency", 1)
    assert failure(result).endswith("has gone away. The first 32 of 200 rows were written.")
    assert answered(result.stdout) == TEXTS[:32]


def test_a_reply_with_a_result_missing_is_not_written(cli, server, texts):
    server.answer = lambda path, body: answer(path, {"inputs": body["inputs"][1:]})
    result = cli("embed", "-f", texts)
    assert "does not answer as gpt2-serve does" in failure(result)
    assert result.stdout == ""


def is_asleep(pid):
    threads = psutil.Process(pid).threads()
    return all(psutil.Process(thread.id).status() == psutil.STATUS_SLEEPING for thread in threads)


def test_rows_are_written_as_they_come_and_ctrl_c_waits_for_nothing(server, texts, tmp_path):
    released, output = threading.Event(), tmp_path / "out.jsonl"
    server.answer = lambda path, body: answer(path, body) if "row 0" in body["prompt"] else released.wait(600)
    with subprocess.Popen(
        [COMMAND, "generate", "--url", server.url, "-f", texts, "-o", output],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as process:
        try:
            wait_for(lambda: output.exists() and output.stat().st_size)
            wait_for(lambda: is_asleep(process.pid))  # it counts rows after it has written them
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            released.set()
        assert (
            process.stderr.read()
            == "Interrupted. The first 16 of 200 rows were written. --resume goes on from there.\n"
        )
    assert answered(output.read_text()) == TEXTS[:16]


def test_a_closed_pipe_ends_the_run_quietly(server, tmp_path):
    command = [COMMAND, "generate", "--url", server.url, "-f", write_table(tmp_path / "a.csv", 5000)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_memory_does_not_grow_with_the_rows(server, tmp_path):
    output = tmp_path / "out.csv"
    command = ["score", "--group-by", "id", "--url", server.url, "-o", str(output), "-f"]
    few, many = (peak_mb([*command, str(write_table(tmp_path / "a.csv", rows))]) for rows in (2000, 30_000))
    assert output.read_text().count("\n") == 30_001
    assert many - few < 6  # holding the rows would take about 15 MB
