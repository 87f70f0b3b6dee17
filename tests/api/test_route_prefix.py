"""Every route under a `route_prefix`, with keys. Serve sends it in both `path` and `root_path`."""

import re

import pytest
from starlette.testclient import TestClient

from gpt2_serve.settings import load_settings
from tests.rig import app_of

KEY = {"Authorization": "Bearer k"}


@pytest.fixture(scope="module")
def app(tiny_pool):
    return app_of(load_settings({"api_keys": "k"}), tiny_pool)


@pytest.mark.parametrize("prefix", ["/gpt2", "/v1", "/a/health"])
@pytest.mark.parametrize("headers", [{}, KEY])
def test_each_route_answers_as_it_does_at_the_root(app, prefix, headers):
    bare = TestClient(app, headers=headers, raise_server_exceptions=False)
    under = TestClient(app, headers=headers, raise_server_exceptions=False, root_path=prefix)
    paths = app.openapi()["paths"]
    routes = [(method, re.sub(r"{\w+}", "x", path)) for path in paths for method in paths[path]]
    for method, path in [*routes, ("get", "/openapi.json"), ("head", "/health"), ("get", "/none")]:
        expected, reply = (
            c.request(method, p, content="[") for c, p in ((bare, path), (under, prefix + path))
        )
        assert reply.status_code == expected.status_code, path
        assert reply.is_success or reply.text == expected.text, path


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/v1/completions", {"prompt": "a", "seed": 1}, "choices"),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "a"}], "seed": 1, "max_tokens": 4},
            "choices",
        ),
        ("/score", {"input": "a b"}, "results"),
        ("/embed", {"inputs": "a", "layer": 1}, 0),
        ("/tokenize", {"prompt": "a b"}, "tokens"),
        ("/generate", {"inputs": "a", "parameters": {"max_new_tokens": 4}}, "generated_text"),
    ],
)
def test_a_valid_request_has_the_same_result_as_at_the_root(app, path, body, field):
    expected = TestClient(app, headers=KEY).post(path, json=body).json()[field]
    assert (
        TestClient(app, headers=KEY, root_path="/v1").post("/v1" + path, json=body).json()[field] == expected
    )


@pytest.mark.parametrize("path", ["/gpt2", "/gpt2/"])
def test_the_prefix_itself_is_the_root(app, path):
    client = TestClient(app, root_path="/gpt2")
    assert client.post(path, json={"inputs": "a"}, headers=KEY).json()[0]["generated_text"].startswith("a")
    page = client.get(path, headers={"Accept": "text/html"})
    assert (page.status_code, page.url.path.removesuffix("/")) == (200, "/gpt2/playground")
