"""Completion requests that are malformed, or over a limit."""

import pytest

pytestmark = pytest.mark.tiny


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"messages": []}, "messages", "not supported"),
        ({"suffix": "x"}, "suffix", "cannot fill a gap"),
        ({"num_beams": 2, "stream": True}, "num_beams", "cannot be streamed"),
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
