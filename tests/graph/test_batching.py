"""Requests share forward passes, and join and leave the batch token by token."""

import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.loopback import open_request, wait_for


def steps_for(graph, complete, arrivals, max_tokens):
    """Sends a request at each of the given times. Returns how many forward passes they took in all."""

    def send(i):
        time.sleep(arrivals[i])
        # So hot that it does not repeat itself, and speculation saves no pass.
        return complete([i], max_tokens=max_tokens, ignore_eos=True, temperature=2).usage.completion_tokens

    before = graph.stats()["steps"]
    with ThreadPoolExecutor(len(arrivals)) as pool:
        assert set(pool.map(send, range(len(arrivals)))) == {max_tokens}
    return graph.stats()["steps"] - before


def test_concurrent_requests_share_forward_passes(graph, complete):
    assert steps_for(graph, complete, [0] * 8, max_tokens=60) < 8 * 60 / 3


def test_user_config_changes_the_size_and_the_wait_with_no_restart(graph, complete):
    replica = graph.stats()["replica"]
    staggered = [0, 0.4, 0.8, 1.2]  # one-token requests so far apart share a pass only if they are held
    try:
        graph.set_batching(max_batch_size=4, batch_wait_timeout_s=60)
        assert steps_for(graph, complete, staggered, max_tokens=1) == 1
        graph.set_batching(max_batch_size=2, batch_wait_timeout_s=60)
        assert steps_for(graph, complete, staggered, max_tokens=1) == 2
        with pytest.raises(httpx.ReadTimeout):  # alone, a request now waits for a partner
            httpx.post(f"http://127.0.0.1:{graph.port}/v1/completions", json={"max_tokens": 1}, timeout=2)
        with ThreadPoolExecutor(1) as pool:  # this one completes the abandoned batch
            pool.submit(complete, "a", max_tokens=1)
    finally:
        graph.set_batching()
    assert steps_for(graph, complete, [0], max_tokens=1) == 1
    assert graph.stats()["replica"] == replica


def test_a_short_request_passes_a_long_one(graph, complete):
    with complete("a", max_tokens=1000, ignore_eos=True, stream=True, temperature=2) as long:
        next(long)
        assert complete("b", max_tokens=3).usage.completion_tokens == 3
        assert graph.stats()["running_rows"] == 1


@pytest.mark.parametrize("options", [{"stream": True}, {}, {"seed": 1}], ids=str)
def test_a_client_that_hangs_up_frees_its_rows(graph, options):
    wait_for(lambda: graph.stats()["used_blocks"] == 0)
    before = graph.stats()["generated"]
    with open_request(graph.port, options | {"n": 2, "max_tokens": 1000, "ignore_eos": True}):
        wait_for(lambda: graph.stats()["running_rows"] == 2)
    wait_for(lambda: graph.stats()["used_blocks"] == 0)
    assert graph.stats()["generated"] - before < 2 * 500
