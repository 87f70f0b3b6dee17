"""How the two pages' files are served. What they do is tested in a browser, in tests/dialects."""

import base64
import hashlib
import mimetypes
import re

import pytest
from fastapi import FastAPI
from starlette.testclient import TestClient

from gpt2_serve.api.app import RoutePath
from gpt2_serve.api.pages import PLAYGROUND, page_routes
from gpt2_serve.errors import NotFound


@pytest.fixture(scope="module")
def client():
    app = FastAPI(docs_url=None)
    app.add_middleware(RoutePath)
    mimetypes.add_type("text/plain", ".js")  # as on some machines
    app.include_router(page_routes())
    return TestClient(app)


def test_every_file_is_served_under_a_policy_that_allows_only_this_server(client):
    assets = [path for path in PLAYGROUND.iterdir() if path.name != "index.html"]
    for url, path in [("", PLAYGROUND / "index.html"), *((f"/{path.name}", path) for path in assets)]:
        reply = client.get(f"/playground{url}")
        assert reply.content == path.read_bytes()
        assert reply.headers["x-content-type-options"] == "nosniff"
        policy = dict(rule.split(" ", 1) for rule in reply.headers["content-security-policy"].split("; "))
        assert policy["default-src"] == policy["frame-ancestors"] == policy["trusted-types"] == "'none'"
        assert set(policy.values()) == {"'none'", "'self'", "'script'"}


def test_the_reference_has_only_this_servers_files_and_pins_swagger_uis_by_their_hashes(client):
    page = client.get("/docs")
    policy = dict(rule.split(" ", 1) for rule in page.headers["content-security-policy"].split("; "))
    assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
    assert set(policy.values()) == {"'none'", "'self'", "'self' data:"}
    assert all(link.startswith("./") for link in re.findall(r'(?:src|href)="(.*?)"', page.text))
    pinned = dict(re.findall(r'"\.(\S+)"\s+integrity="sha384-(.*?)"', page.text))
    assert set(pinned) == {"/docs/swagger-ui.css", "/docs/swagger-ui-bundle.js"}
    for path, digest in pinned.items():
        assert hashlib.sha384(client.get(path).content).digest() == base64.b64decode(digest)
    with pytest.raises(NotFound, match="The API reference has no file"):
        client.get("/docs/__init__.py")


def test_a_browser_checks_its_copy_and_keeps_it_while_it_is_current(client):
    first = client.get("/playground/main.js")
    assert first.headers["cache-control"] == "no-cache"
    held = {"If-None-Match": first.headers["etag"]}
    assert client.get("/playground/main.js", headers=held).status_code == 304
    assert client.get("/playground/api.js", headers=held).status_code == 200


@pytest.mark.parametrize(
    ("path", "media_type"),
    [
        ("", "text/html"),
        ("/", "text/html"),
        ("/main.js", "text/javascript"),
        ("/page.css", "text/css"),
        ("/icon.svg", "image/svg+xml"),
    ],
)
def test_get_head_and_304_agree_on_their_headers(client, path, media_type):
    url = f"/playground{path}"
    got, head = client.get(url), client.head(url)
    assert got.headers["content-type"].partition(";")[0] == media_type
    assert (head.headers, head.content) == (got.headers, b"")
    unchanged = client.get(url, headers={"If-None-Match": got.headers["etag"]})
    assert unchanged.status_code == 304
    assert unchanged.headers["content-security-policy"] == got.headers["content-security-policy"]


def test_links_follow_a_trailing_slash(client):
    assert 'src="../playground/main.js"' in client.get("/playground/").text


def test_the_request_log_gets_a_route_pattern(client):
    patterns = []

    async def logged(scope, receive, send):
        await client.app(scope, receive, send)
        patterns.append(scope["route"].path)

    for path in ("/playground/", "/playground/main.js"):
        TestClient(logged).get(path)
    assert patterns == ["/playground", "/playground/{name}"]


@pytest.mark.parametrize(
    "name", ["missing.js", "index.html", "%2e%2e", "..%5csettings.py", "main.js%00", "%00.js"]
)
def test_no_other_file_is_served(client, name):
    with pytest.raises(NotFound, match="The playground has no file"):
        client.get(f"/playground/{name}")
