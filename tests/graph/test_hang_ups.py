"""Ray tells a replica that its client has left, and the work stops."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from tests.browser import answer, launched, needs_chromium, playground
from tests.loopback import open_request, wait_for
from tests.prose import PROSE


@pytest.fixture
def ui(origin):
    with launched() as browser, playground(browser, origin) as ui:
        yield ui


@pytest.mark.parametrize("options", [{"stream": True}, {}, {"seed": 1}], ids=str)
def test_a_client_that_hangs_up_frees_its_rows(graph, options):
    wait_for(lambda: graph.stats()["used_blocks"] == 0)
    before = graph.stats()["generated"]
    with open_request(graph.port, options | {"n": 2, "max_tokens": 1000, "ignore_eos": True}):
        wait_for(lambda: graph.stats()["running_rows"] == 2)
    wait_for(lambda: graph.stats()["used_blocks"] == 0)
    assert graph.stats()["generated"] - before < 2 * 500


def test_identical_requests_in_flight_are_computed_once_even_if_the_first_leaves(graph, http):
    body = {"prompt": [77], "temperature": 0, "max_tokens": 200, "ignore_eos": True}
    before = graph.stats()
    with ThreadPoolExecutor(4) as pool:
        with open_request(graph.port, body):
            wait_for(lambda: graph.stats()["running_rows"] == 1)
            followers = [pool.submit(http.post, "/v1/completions", json=body) for _ in range(4)]
            wait_for(lambda: graph.stats()["generated"] - before["generated"] > 100)
        assert len({json.dumps(follower.result().json()["choices"]) for follower in followers}) == 1
    assert graph.stats()["tokens"] - before["tokens"] == 200


def test_a_stream_passes_a_book_and_a_client_that_leaves_stops_it(graph, complete):
    before = graph.stats()
    with open_request(graph.port, {"input": PROSE * 1000}, path="/score"):
        wait_for(lambda: graph.stats()["running_rows"])
        assert complete("a", max_tokens=5, ignore_eos=True).usage.completion_tokens == 5
        during = graph.stats()
    assert during["used_blocks"] <= 2 * 64  # of nearly 900 windows
    assert during["prompt_tokens"] - before["prompt_tokens"] < 20_000
    wait_for(lambda: graph.stats()["used_blocks"] == 0)


@needs_chromium
def test_stop_ends_the_stream_and_the_work_and_continue_goes_on_from_it(ui, graph, http):
    def stats():  # Ray refuses to wait in a thread that runs an event loop, as Playwright's does
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(graph.stats).result()

    assert ui.button("Stop").is_disabled()
    assert ui.button("Continue").is_disabled()
    before = stats()["generated"]
    ui.field("Prompt").fill("A long story:")
    ui.field("Tokens to generate").fill("1000")
    ui.sample("Nucleus", Seed=1)
    ui.field("Stop at end of text").uncheck()
    ui.button("Generate").click()
    expect(ui.parts.nth(1)).to_be_attached()
    assert ui.button("Generate").is_disabled()
    ui.press("Stop")
    assert (ui.status.inner_text(), ui.error.count(), ui.sent["ignore_eos"]) == ("Stopped", 0, True)
    wait_for(lambda: stats()["used_blocks"] == 0)
    assert stats()["generated"] - before < 1000

    so_far = ui.passage.text_content()
    ui.field("Tokens to generate").fill("5")
    ui.press("Continue")
    assert ui.sent["prompt"] == so_far
    assert ui.passage.text_content() == so_far + answer(http, ui.sent)["text"]
