"""A request's line and headers, at the real proxy."""

import socket

import pytest

from gpt2_serve.cluster.proxy_limits import MOST_HEAD_BYTES

HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
CHUNKED = b"POST /score HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{\r\n0\r\n"


def reply_to(graph, request):
    with socket.create_connection(("127.0.0.1", graph.port), timeout=60) as connection:
        connection.sendall(request)
        return connection.recv(1 << 16)


@pytest.mark.parametrize(
    "unfinished",
    [HEALTH + b"X: " + b"a" * (8 << 20), HEALTH + b"a: b\r\n" * 20_000, b"GET /" + b"a" * 100_000],
    ids=["one header", "many", "the path"],
)
def test_a_long_head_is_refused_before_it_ends(graph, unfinished):
    reply = reply_to(graph, unfinished)
    assert reply.startswith(b"HTTP/1.1 431 ")
    assert b"headers_too_large" in reply


def test_a_head_at_the_limit_is_served(graph):
    request = (HEALTH + b"X: ").ljust(MOST_HEAD_BYTES - 4, b"a") + b"\r\n\r\n"
    assert reply_to(graph, request).startswith(b"HTTP/1.1 200 ")


def test_endless_trailers_close_the_connection(graph):
    with pytest.raises(ConnectionError):
        reply_to(graph, CHUNKED + b"X: " + b"a" * (32 << 20))


@pytest.mark.parametrize("value", [b"odd" * 20_000, b"odd\xe9", b"odd\todd"], ids=["long", "Latin-1", "tab"])
def test_an_odd_header_that_serve_reads_is_dropped(graph, http, value):
    for name in ("X-Request-Id", "X-Session-Id", "serve_multiplexed_model_id", "X-Request-Timeout-Seconds"):
        reply = http.get("/v1/models", headers={name: value})
        assert (reply.status_code, len(reply.headers["X-Request-Id"])) == (200, 36)


def test_a_plain_request_id_is_kept(http):
    assert http.get("/health", headers={"X-Request-Id": "job 7/a"}).headers["X-Request-Id"] == "job 7/a"
