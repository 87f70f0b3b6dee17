"""Bad and oversized requests, overload, and clients that stall."""

import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.loopback import open_request, wait_for


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"messages": []}, "messages", "not supported"),
        ({"suffix": "x"}, "suffix", "not supported"),
        ({"num_beams": 2}, "num_beams", "no beam search"),
        ({"stream_options": {"include_usage": True}}, "stream_options", "needs stream"),
        ({"stream": True, "stream_options": {"other": 1}}, "stream_options.other", "not supported"),
        ({"max_tokens": "5"}, "max_tokens", "valid integer"),
        ({"max_tokens": -1}, "max_tokens", "greater than or equal to 0"),
        ({"logprobs": True}, "logprobs", "valid integer"),
        ({"temperature": -1}, "temperature", "-1"),
        ({"top_p": 1.5}, "top_p", "1.5"),
        ({"repetition_penalty": 0}, "repetition_penalty", "0.001"),
        ({"presence_penalty": 3}, "presence_penalty", "less than or equal to 2"),
        ({"logit_bias": {"a": 1}}, "logit_bias", "token ids"),
        ({"logit_bias": {"1": 101}}, "logit_bias", "100"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "positive"),
        ({"stop": [""]}, "stop", "non-empty"),
        ({"n": 0}, "n", "greater than or equal to 1"),
        ({"n": 3, "best_of": 2}, "best_of", "at least n (3)"),
        ({"best_of": 2, "stream": True}, "best_of", "cannot be streamed"),
        ({"min_tokens": 17}, "min_tokens", "max_tokens (16)"),
        ({"max_tokens": 2000, "stream": True}, "max_tokens", "prompt has 1 and max_tokens is 2000"),
        ({"prompt": ["a"] * 129, "n": 2}, "n", "258, and the limit is 256"),
        ({"best_of": 257}, "best_of", "257, and the limit is 256"),
        ({"stop": ["a"] * 33}, "stop", "33, and the limit is 32"),
        ({"stop": "a" * 257}, "stop", "257, and the limit is 256"),
        ({"logprobs": 21}, "logprobs", "21, and the limit is 20"),
        ({"logit_bias": {str(i): 1 for i in range(1025)}}, "logit_bias", "1025, and the limit is 1024"),
        ({"n": 50, "max_tokens": 1000, "logprobs": 20}, "logprobs", "1050000, and the limit is 1000000"),
        ({"seed": "x" * 9999}, "seed", "xxx..."),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_refused_by_name(http, body, param, words):
    reply = http.post("/v1/completions", json=body)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, param)
    assert set(error) == {"message", "type", "param", "code"}
    assert words in error["message"]
    assert len(error["message"]) < 300


@pytest.mark.parametrize(
    ("depth", "words"), [(32, "prompt should be"), (33, "limit of 32"), (10**5, "limit of 32")]
)
def test_nesting_is_bounded(http, depth, words):
    reply = http.post("/v1/completions", content='{"prompt": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}")
    assert reply.status_code == 400
    assert words in reply.json()["error"]["message"]


@pytest.mark.parametrize("chunked", [False, True])
def test_the_body_is_counted_as_it_arrives(http, chunked):
    def post(size):
        body = b'{"max_tokens": 0}'.ljust(size)
        return http.post(
            "/v1/completions", content=iter([body[:999], body[999:]]) if chunked else body
        ).status_code

    assert (post(8 << 20), post((8 << 20) + 1)) == (200, 413)


def test_megabytes_of_prompt_are_counted_while_other_requests_pass(complete):
    with ThreadPoolExecutor(1) as pool:
        huge = pool.submit(complete, " lengthy" * 600_000)
        passed = 0
        while not huge.done():
            passed += complete("a", max_tokens=0).usage.prompt_tokens
    assert "the prompt has 600000" in str(huge.exception())
    assert passed > 1


def test_prompts_of_very_different_lengths_keep_their_order(complete):
    prompts = ["a", " b" * 9000, " c" * 9000, " d" * 30000, "e"]
    reply = complete(prompts, echo=True, max_tokens=0, truncate_prompt_tokens=1)
    assert [choice.text for choice in reply.choices] == ["a", " b", " c", " d", "e"]


def test_a_reply_can_be_larger_than_rays_default_message(complete):
    dashes = 10097  # 64 of them
    reply = complete([[dashes] * 1024] * 256, echo=True, max_tokens=0)
    assert [choice.text for choice in reply.choices] == ["-" * 64 * 1024] * 256


def test_an_idle_server_takes_any_request_and_a_full_one_refuses_at_once(graph, complete):
    with complete("a", n=256, max_tokens=60, ignore_eos=True, stream=True) as large:
        next(large)
        for stream in (False, True):
            with pytest.raises(openai.RateLimitError, match="rows with") as caught:
                complete("b", stream=stream)
            assert caught.value.response.headers["Retry-After"] == "1"
    wait_for(lambda: graph.stats()["used_blocks"] == 0)
    assert complete("b", max_tokens=1).usage.completion_tokens == 1


def test_a_sender_that_stalls_is_closed(graph):
    with open_request(graph.port, b'{"prompt"', length=100) as connection:
        reply = connection.makefile("rb").read()  # returns only when the server closes
    assert reply.startswith(b"HTTP/1.1 408")
    assert b"x-stall-timeout" not in reply


@pytest.mark.skipif(sys.platform != "linux", reason="it needs TCP_USER_TIMEOUT")
def test_a_reader_that_stalls_is_closed_and_frees_its_rows(graph):
    options = {"n": 8, "max_tokens": 1000, "logprobs": 20, "ignore_eos": True, "stream": True}
    before = graph.stats()["generated"]
    with open_request(graph.port, options, receive_buffer=1024) as connection:
        wait_for(lambda: graph.stats()["running_rows"] == 8)
        wait_for(lambda: graph.stats()["used_blocks"] == 0)
        assert connection.getsockname() not in [found.raddr for found in psutil.net_connections("tcp")]
    assert graph.stats()["generated"] - before < 8 * 1000
