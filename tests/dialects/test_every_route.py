"""What holds for every route."""

import json

import jsonschema
import pytest

from tests.fuzzing import statuses_of_generated_requests

pytestmark = pytest.mark.tiny


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_a_body_is_read_as_windows_sends_it(http, encoding):
    body = json.dumps({"prompt": "é🙂", "echo": True, "max_tokens": 0}, ensure_ascii=False).encode(encoding)
    reply = http.post("/v1/completions/", content=body, headers={"Content-Type": "text/plain"})
    assert reply.json()["choices"][0]["text"] == "é🙂"


@pytest.mark.parametrize(
    "path",
    ["/v1/completions", "/v1/chat/completions", "/score", "/tokenize", "/detokenize", "/", "/generate"],
)
def test_the_documented_examples_run_and_match_the_documented_shapes(http, path):
    document = http.get("/openapi.json").json()
    operation = document["paths"][path]["post"]
    request = operation["requestBody"]["content"]["application/json"]
    reply_schema = operation["responses"]["200"]["content"]["application/json"]["schema"] | document
    assert len(request["examples"]) >= (3 if path == "/v1/completions" else 2)
    for example in request["examples"].values():
        jsonschema.validate(example["value"], request["schema"])
        reply = http.post(path, json=example["value"])
        assert reply.status_code == 200
        if not example["value"].get("stream"):
            jsonschema.validate(reply.json(), reply_schema)


def test_generated_requests_find_no_5xx_in_the_default_task_and_embedding_model(http):
    """tests/faults does this for every route, on a server that has others."""
    assert {200, 400} <= statuses_of_generated_requests(http, ("/", "/forward", "/embed", "/v1/embeddings"))
