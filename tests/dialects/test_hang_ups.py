"""A client that leaves stops its work, in each dialect. tests/graph shows that Ray passes a hang-up on."""

import httpx
import pytest

from tests.loopback import open_request, wait_for

LONG = {"max_tokens": 1000, "ignore_eos": True}
CHAT = {"messages": [{"role": "user", "content": "Hello"}]}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", LONG),
        ("/v1/completions", LONG | {"stream": True}),
        ("/v1/chat/completions", LONG | CHAT | {"stream": True}),
        ("/generate_stream", {"inputs": "a a a a a a a a", "parameters": {"max_new_tokens": 1000}}),
    ],
)
def test_a_client_that_hangs_up_frees_its_sequences(server, path, body):
    before = server.stats()["generated"]
    with open_request(httpx.URL(server.url).port, body, path=path):
        wait_for(lambda: server.stats()["running_rows"] == 1)
    wait_for(lambda: server.stats()["used_blocks"] == 0)
    assert server.stats()["generated"] - before < 900
