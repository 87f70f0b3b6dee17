"""Faults that a real graph cannot be made to produce on demand."""

import json

import pytest
from starlette.testclient import TestClient

from gpt2_serve.api.app import build_app
from gpt2_serve.core.registry import Registry
from gpt2_serve.messages import Chunk, ModelInfo, Update
from gpt2_serve.models.catalog import Catalog
from gpt2_serve.settings import load_settings


class BrokenGenerator:
    async def info(self, background=False):
        return ModelInfo("fp_0", 99, 99, 0, "cpu", "none", "float32", False)

    async def generate(self, generation, incremental):
        if incremental:
            yield Update("fp_0", (Chunk(0, "so far", (1,)),))
        raise RuntimeError("a secret detail")


@pytest.mark.parametrize(("stream", "status"), [(True, 200), (False, 500)])
def test_an_unexpected_failure_ends_in_an_error_object(stream, status):
    client = TestClient(
        build_app(
            Registry(Catalog(load_settings({})), lambda _: None, lambda _: BrokenGenerator(), None, None),
            None,
            None,
        ),
        raise_server_exceptions=False,
    )
    reply = client.post("/v1/completions", json={"prompt": [1], "stream": stream})
    last = json.loads(reply.text.strip().splitlines()[-1].removeprefix("data: "))
    assert (reply.status_code, last["error"]["code"]) == (status, "internal_error")
    assert "secret" not in reply.text
