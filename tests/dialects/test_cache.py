"""The response cache, as clients see it."""

import json

import pytest

pytestmark = pytest.mark.tiny


@pytest.fixture
def post(http, request):
    """Returns the X-Cache header and the choices. Each test has a prompt of its own."""

    def send(control="", **options):
        body = {"prompt": request.node.name[-20:], "temperature": 0, "max_tokens": 3} | options
        reply = http.post("/v1/completions", json=body, headers={"Cache-Control": control})
        if not options.get("stream"):
            return reply.headers["X-Cache"], reply.json()["choices"]
        events = [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: {")]
        return reply.headers["X-Cache"], [event["choices"][0] for event in events]

    return send


def test_a_repeat_is_a_hit_that_computes_nothing_and_can_be_streamed(server, post):
    options = {"temperature": 1, "seed": 4, "n": 2, "echo": True, "logprobs": 2}
    status, choices = post(**options)
    steps = server.stats()["steps"]
    assert status == "MISS"
    assert post(**options) == post(stream=True, **options) == ("HIT", choices)
    assert server.stats()["steps"] == steps


def test_a_streamed_reply_is_stored_too(post):
    status, chunks = post(stream=True, max_tokens=20)
    again, (choice,) = post(max_tokens=20)
    assert (status, again, choice["text"]) == ("MISS", "HIT", "".join(chunk["text"] for chunk in chunks))


def test_sampling_with_no_seed_bypasses_it(post):
    assert [post(temperature=1)[0] for _ in range(2)] == ["BYPASS"] * 2


def test_only_the_missing_prompts_are_computed(server, post):
    options = {"temperature": 1, "seed": 2, "n": 2}
    post(prompt=[[11, 12, 13]], **options)
    before = server.stats()["tokens"]
    status, choices = post(prompt=[[21], [11, 12, 13], [31]], **options)
    assert (status, server.stats()["tokens"] - before) == ("MISS", 2 * 2 * 3)
    assert choices == post("no-store", prompt=[[21], [11, 12, 13], [31]], **options)[1]
    assert post(prompt=[[31], [21]], **options)[0] == "HIT"


def test_cache_control_skips_the_look_up_and_the_store(post):
    controls = ["no-store", "No-Cache", "", "max-age=9, no-cache", "no-store"]
    assert [post(control)[0] for control in controls] == ["MISS", "MISS", "HIT", "MISS", "MISS"]


def test_every_option_is_in_the_key(post):
    base = {"temperature": 1, "seed": 1}
    changes = {
        "prompt": "other", "max_tokens": 2, "min_tokens": 1, "temperature": 0.9, "top_p": 0.9, "top_k": 9,
        "min_p": 0.1, "seed": 2, "n": 2, "best_of": 2, "stop": "x", "echo": True, "logprobs": 0,
        "logit_bias": {"1": 1}, "presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 2,
        "ignore_eos": True, "truncate_prompt_tokens": 1,
    }  # fmt: skip
    assert [post(**base)[0], post(**base, user="someone")[0]] == ["MISS", "HIT"]
    assert [name for name, value in changes.items() if post(**base | {name: value})[0] != "MISS"] == []


def test_a_prefix_is_reused_and_counted_and_changes_no_digit(server, http, complete):
    start = list(range(7000, 7064))
    first = complete([*start, 1, 2], max_tokens=2, logprobs=2)
    before = server.stats()["tokens"]
    again, other = (complete([*start, *end], max_tokens=2, logprobs=2, n=2) for end in ([1, 2], [3, 4]))
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in (first, again, other)] == [0, 65, 64]
    assert again.choices[0] == first.choices[0]
    assert server.stats()["tokens"] - before == 4 * 2 + 1
    body = {"prompt": [*start, 5], "max_tokens": 1, "temperature": 0}
    _, hit = (http.post("/v1/completions", json=body).json() for _ in range(2))
    assert hit["usage"]["prompt_tokens_details"] == {"cached_tokens": 65}
