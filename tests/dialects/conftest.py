"""The real application and services on loopback, with no Ray. A test marked `tiny` gets a tiny model."""

import contextlib
from functools import partial

import pytest

from gpt2_serve.core.runtime import LocalServices
from gpt2_serve.services.generator.generator import Generator
from gpt2_serve.services.generator.model_pool import ModelPool
from gpt2_serve.settings import load_settings
from tests.browser import launched, new_tab
from tests.conftest import GPT2
from tests.rig import serving_models


class Server:
    def __init__(self, settings, stack):
        pool = ModelPool(settings)
        stack.callback(pool.stop)
        self.thread, self.stats = pool.thread, pool.stats
        self._held, self._together = [], 1
        services = stack.enter_context(contextlib.closing(LocalServices(settings)))
        self.embedder = services.embedder
        self.url = stack.enter_context(
            serving_models(services.registry(pool, partial(Generator, pool, batcher=self._admit)))
        )

    @contextlib.contextmanager
    def admitting_together(self, count):
        """Holds each request until `count` have come, so that they start in the same step."""
        self._together = count
        try:
            yield
        finally:
            self._together = 1

    async def _admit(self, stream):
        self._held.append(stream)
        if len(self._held) >= self._together:
            self.thread.admit(self._held)
            self._held = []


@contextlib.contextmanager
def started(model, folder):
    args = {"model": str(model), "served_model_name": GPT2, "device": "cpu", "threads": 1}
    with contextlib.ExitStack() as stack:
        yield Server(load_settings(args | {"database_url": f"sqlite:///{folder}/queue.db"}), stack)


@pytest.fixture(scope="package")
def gpt2_server(tmp_path_factory):
    with started(GPT2, tmp_path_factory.mktemp("queue")) as server:
        yield server


@pytest.fixture(scope="package")
def tiny_server(long_folder, tmp_path_factory):
    with started(long_folder, tmp_path_factory.mktemp("queue")) as server:
        yield server


@pytest.fixture
def server(request):
    return request.getfixturevalue(
        "tiny_server" if request.node.get_closest_marker("tiny") else "gpt2_server"
    )


@pytest.fixture
def origin(server):
    return server.url


@pytest.fixture(scope="module")
def tab():
    with launched() as browser, new_tab(browser) as tab:
        yield tab


@pytest.fixture
def ui(tab, origin):
    with tab.visiting(origin) as ui:
        yield ui
