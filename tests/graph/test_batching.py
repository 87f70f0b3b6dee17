"""Requests share forward passes, and join and leave the batch token by token."""

import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.loopback import wait_for

NO_STORE = {"Cache-Control": "no-store"}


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
        assert complete("a", max_tokens=1).usage.completion_tokens == 1  # it completes the abandoned batch
    finally:
        graph.set_batching()
    assert steps_for(graph, complete, [0], max_tokens=1) == 1
    assert graph.stats()["replica"] == replica


def test_a_short_request_passes_a_long_one(graph, complete):
    with complete("a", max_tokens=1000, ignore_eos=True, stream=True, temperature=2) as long:
        next(long)
        assert complete("b", max_tokens=3).usage.completion_tokens == 3
        assert graph.stats()["running_rows"] == 1


def test_scores_go_through_the_generators_batch(graph, http):
    def score(**body):
        return http.post("/score", json=body, headers=NO_STORE).raise_for_status().json()["results"]

    try:
        graph.set_batching(max_batch_size=3, batch_wait_timeout_s=60)
        before = graph.stats()["steps"]
        with ThreadPoolExecutor(3) as pool:
            assert len(list(pool.map(lambda text: score(input=text), "abc"))) == 3
        assert graph.stats()["steps"] == before + 1
    finally:
        graph.set_batching()


def test_requests_share_passes_and_a_large_one_takes_turns_with_the_same_bits(graph, http):
    def stats():
        return graph.stats("Embedder")

    def ask(inputs):
        return http.post("/embed", json={"inputs": inputs}, headers=NO_STORE).json()

    small = [f"the number {i}" for i in range(16)]
    alone = [ask(text) for text in small]
    before = stats()
    with ThreadPoolExecutor(17) as pool:
        large = pool.submit(ask, [f"{i} " + "word " * 60 for i in range(250)])
        wait_for(lambda: stats()["texts"] > before["texts"])
        assert list(pool.map(ask, small)) == alone
        assert not large.done()
        assert len(large.result()) == 250
    # Eight of the long texts fit in a pass, which makes 32.
    assert stats()["passes"] - before["passes"] < 32 + len(small)
