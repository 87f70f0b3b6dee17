"""The Jobs deployment's class, without a cluster."""

import asyncio
import gc
import os
from unittest.mock import MagicMock

import pytest

from deployments import jobs
from gpt2_serve.errors import StartupError, Unavailable
from gpt2_serve.settings import load_settings
from tests.loopback import free_port

BACKENDS = {name: MagicMock() for name in ("tokenizer", "generator", "cache", "embedder")}


@pytest.fixture
def start(monkeypatch):
    """Starts and stops what `bind_jobs` binds. Returns its answer for the backlog, and its gauges' values."""
    gauges = {}
    monkeypatch.setattr(jobs, "Gauge", lambda name, *_: gauges.setdefault(name, MagicMock()))
    monkeypatch.setattr(jobs.serve, "deployment", lambda *_, **__: MagicMock(bind=lambda *given: given))
    stop = jobs.Jobs.__del__
    monkeypatch.delattr(jobs.Jobs, "__del__")  # only Serve knows to await it

    async def run(several_nodes, args):
        replica = jobs.Jobs.__new__(jobs.Jobs)
        await replica.__init__(*jobs.bind_jobs(load_settings(args), {}, BACKENDS, several_nodes))
        answer = await replica.call("backlog", None)
        while not gauges["gpt2_serve_database_up"].set.called:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await stop(replica)
        return answer, {name: [call.args for call in gauge.set.mock_calls] for name, gauge in gauges.items()}

    yield lambda several_nodes, **args: asyncio.run(run(several_nodes, args))
    gc.collect()


def test_one_node_uses_sqlite_and_reports_its_gauges(start, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert start(False, database_url="sqlite:///here.db") == (
        (0, 0),
        {
            "gpt2_serve_backlog": [(0, {"state": "queued"}), (0, {"state": "running"})],
            "gpt2_serve_database_up": [(1,)],
        },
    )
    assert (tmp_path / "here.db").exists()


def test_several_nodes_need_postgresql(start, tmp_path):
    answer, gauges = start(True, database_url=f"sqlite:///{tmp_path}/queue.db")
    assert (answer.status, gauges["gpt2_serve_database_up"]) == (503, [(0,)])
    assert "needs PostgreSQL" in answer.message
    assert list(tmp_path.iterdir()) == []


def test_a_database_that_is_down_does_not_stop_the_start_but_a_bad_url_does(start):
    answer, gauges = start(True, database_url=f"postgresql://user@127.0.0.1:{free_port()}/queue")
    assert (type(answer), gauges["gpt2_serve_database_up"]) == (Unavailable, [(0,)])
    assert "not available" in answer.message
    with pytest.raises(StartupError, match="database_url"):
        start(False, database_url="mysql://host/queue")


def test_with_no_data_folder_the_queue_is_off_and_says_why(start, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", os.devnull)
    assert start(False)[0].message.endswith("no data folder that it can write. Set HOME or database_url.")
