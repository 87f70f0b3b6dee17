"""The default batch and KV cache on a CPU, on machines that are made up."""

from contextlib import closing

import pytest

from gpt2_serve.engine import load, sizing
from gpt2_serve.engine.sizing import EngineOptions
from tests.models import checkpoint_of, tiny_model

GIB = 1 << 30


@pytest.mark.parametrize(
    ("threads", "limits"),
    [(1, (64, 256)), (2, (64, 256)), (3, (96, 384)), (8, (256, 1024)), (64, (256, 1024))],
)
def test_the_batch_grows_with_the_threads(threads, limits):
    assert sizing.batch_limits("cpu", "numba", threads) == limits


@pytest.mark.parametrize(
    ("threads", "cores", "memory", "cache"),
    [(2, 2, 512, 2), (4, 4, 64, 4), (16, 16, 512, 8), (16, 64, 64, 4), (16, 4, 16, 4), (6, 7, 6, 2)],
)
def test_the_cache_grows_with_the_batch_where_there_is_memory(monkeypatch, threads, cores, memory, cache):
    monkeypatch.setattr(sizing, "usable_cores", lambda: cores)
    monkeypatch.setattr(sizing, "usable_memory", lambda: memory * GIB)
    assert sizing.cpu_cache_bytes(threads) == cache * GIB


@pytest.mark.parametrize(
    ("options", "limits"),
    [({}, (96, 384)), ({"threads": 2}, (64, 256)), ({"max_running_rows": 5, "max_step_tokens": 7}, (5, 7))],
)
def test_an_engine_is_sized_for_the_threads_that_it_runs(monkeypatch, options, limits):
    monkeypatch.setattr(load, "usable_cores", lambda: 3)
    with closing(load.load_engine(checkpoint_of(tiny_model()), EngineOptions("cpu", **options))) as engine:
        assert (engine.scheduler.max_rows, engine.scheduler.max_step_tokens) == limits


def test_the_cache_leaves_room_under_a_limit_on_address_space(monkeypatch):
    monkeypatch.setattr(sizing, "address_space", lambda: 2 * GIB)
    assert sizing.cpu_cache_bytes(8) == GIB // 4
