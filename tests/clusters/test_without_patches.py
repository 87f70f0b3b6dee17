"""`gpt2-serve start` with every patch to Ray off, as on a Ray that has not been tested.

The tests share one server, which the last one stops.
"""

import json
import re
import socket
import time
from contextlib import closing
from pathlib import Path

import pytest

from gpt2_serve.cluster.proxy_limits import MOST_HEAD_BYTES
from gpt2_serve.cluster.ray_compat import SWITCH
from tests.loopback import open_request, wait_for
from tests.started import frozen, started

NOTICE = f"the optional patches to Ray are off, since {SWITCH} is 0"
BODY = {"prompt": "a", "max_tokens": 20, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny_folder):
    variables = {SWITCH: "0", "GPT2_SERVE_DRAIN_TIMEOUT_S": "120", "GPT2_SERVE_CACHE_BYTES": "0"}
    variables["GPT2_SERVE_STALL_TIMEOUT_S"] = "120"
    with started("--model", tiny_folder, **variables) as server:
        yield server


def test_the_controllers_log_says_so_once_and_no_worker_is_forked(server):
    logs = Path(re.search("Logs are in (.+)", server.output)[1])
    wait_for(lambda: "".join(path.read_text() for path in logs.glob("*.log")).count(NOTICE) == 1)
    assert server.processes("fork_server") == []


def test_it_serves_and_streams_the_same_text(server):
    assert server.http.get("/health").status_code == 200
    text = server.http.post("/v1/completions", json=BODY).json()["choices"][0]["text"]
    with server.stream(**BODY) as events:
        *chunks, last = events
    assert text
    assert ("".join(chunk["choices"][0]["text"] for chunk in chunks), last) == (text, "[DONE]")


def test_only_the_replicas_ports_are_open_beyond_loopback(server):
    exposed = {
        process
        for process in server.processes()
        for found in process.net_connections("tcp")
        if found.status == "LISTEN" and "127.0.0.1" not in found.laddr.ip
    }
    assert exposed <= set(server.processes("ServeReplica"))


def test_the_limits_hold_and_errors_name_their_cause(server):
    error = server.http.post("/v1/completions", json={"max_tokens": -1})
    assert (error.status_code, error.json()["error"]["param"]) == (400, "max_tokens")
    with closing(open_request(server.port, b"", length=1 << 30)) as connection:
        assert connection.recv(999).startswith(b"HTTP/1.1 413 ")
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nX: " + b"a" * MOST_HEAD_BYTES)
        assert connection.recv(999).startswith(b"HTTP/1.1 431 ")


def test_sigterm_refuses_new_work_and_lets_a_stream_and_a_slow_reader_finish(server):
    line = {"method": "POST", "url": "/v1/completions", "body": {"prompt": "a" * 100_000}}
    data = "".join(json.dumps(line | {"custom_id": str(i)}) + "\n" for i in range(60)).encode()
    file = server.http.post("/v1/files", data={"purpose": "batch"}, files={"file": data}).json()["id"]
    with server.http.stream("GET", f"/v1/files/{file}/content") as download, server.stream(n=32) as events:
        with frozen(*server.processes(":Generator")):
            server.process.terminate()
            wait_for(lambda: server.http.get("/v1/models/none").status_code == 503)
            refused = server.http.post("/v1/completions", json={})
        assert refused.json()["error"]["code"] == "shutting_down"
        assert list(events)[-1] == "[DONE]"
        time.sleep(5)  # the ingress has sent all of the file, and the proxy holds its end
        assert hash(download.read()) == hash(data)  # which pytest would be slow to compare
    assert server.ending() == (0, [f"warning: {NOTICE}"])
    assert server.left_behind() == []
