import functools

import pytest

from benchmarks.stand_in import serving
from gpt2_serve.cli import client
from tests.cli.running import invoke


@pytest.fixture
def server(monkeypatch):
    """Stands in for the real one, which tests/dialects uses. A completion is its prompt reversed."""
    monkeypatch.setattr(client, "FIRST_WAIT_S", 0.001)
    with serving() as server:
        yield server


@pytest.fixture
def cli(server):
    return functools.partial(invoke, server.url)


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save
