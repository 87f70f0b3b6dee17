"""The time limit on a request's line and headers, under a real uvicorn. tests/graph has the limit on size."""

import asyncio
import select
import socket
import threading

import pytest
import uvicorn

from gpt2_serve.cluster import proxy_limits
from tests.loopback import wait_for

GET = b"GET / HTTP/1.1\r\nHost: localhost\r\n"
LIMIT_S = 0.1


async def answer(scope, receive, send):
    """Outlasts the limit, and answers without reading the body, as a refusal does."""
    await asyncio.sleep(2 * LIMIT_S)
    await send({"type": "http.response.start", "status": 204})
    await send({"type": "http.response.body"})


@pytest.fixture
def connect(monkeypatch):
    """What is sent first has arrived before the server starts, so that it is never late."""
    monkeypatch.setattr(proxy_limits, "MOST_HEAD_SECONDS", LIMIT_S)
    options = {"loop": "asyncio", "log_config": None, "lifespan": "off", "timeout_keep_alive": 600}
    server = uvicorn.Server(uvicorn.Config(answer, http=proxy_limits.BoundedHeadProtocol, **options))
    listener = socket.create_server(("127.0.0.1", 0))
    thread = threading.Thread(target=server.run, args=([listener],))
    with listener, socket.create_connection(listener.getsockname(), timeout=30) as connection:

        def send_and_start(first):
            connection.sendall(first)
            thread.start()
            return connection

        yield send_and_start
        server.should_exit = True
        thread.join()


def test_a_client_that_sends_nothing_is_closed(connect):
    assert connect(b"").recv(999) == b""


def test_stalled_headers_get_a_408(connect):
    reply = connect(GET).recv(999)
    assert reply.startswith(b"HTTP/1.1 408 ")
    assert b"request_timeout" in reply


def test_a_later_requests_headers_may_not_trickle(connect):
    connection = connect(GET + b"\r\n")
    assert connection.recv(999).startswith(b"HTTP/1.1 204 ")
    assert not select.select([connection], [], [], 2 * LIMIT_S)[0]  # an idle connection is kept
    connection.sendall(GET + b"X: ")
    wait_for(lambda: select.select([connection], [], [], 0)[0] or connection.sendall(b"a"))
    assert connection.recv(999).startswith(b"HTTP/1.1 408 ")


def test_a_body_that_stalls_after_its_reply_is_closed(connect):
    connection = connect(GET + b"Content-Length: 9\r\n\r\n")
    assert connection.recv(999).startswith(b"HTTP/1.1 204 ")
    connection.sendall(b"a")
    assert connection.recv(999) == b""
