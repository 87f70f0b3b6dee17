"""Inputs that have broken other GPT-2 servers. Checkpoints and tokenizers have tests of their own."""

import math
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.dialects.test_completions import END, ONCE, ONCE_IDS, texts
from tests.models import oracle_greedy
from tests.prose import PROSE


def test_a_prompt_alone_and_beside_longer_ones_has_the_same_bits(complete):
    options = {"temperature": 1, "seed": 9, "echo": True, "logprobs": 5, "max_tokens": 8}
    alone = complete(ONCE, **options).choices[0]
    beside = complete([PROSE[:1300], PROSE[:99], ONCE], **options).choices[2]
    assert (beside.text, beside.logprobs) == (alone.text, alone.logprobs)


def test_empty_text_starts_a_new_document(complete, http):
    (expected,) = texts(complete([END], max_tokens=5))
    assert texts(complete("", max_tokens=5, echo=True)) == [expected]
    assert texts(complete(["a", ""], max_tokens=5))[1] == expected
    missing = http.post("/v1/completions", json={"max_tokens": 5, "temperature": 0})
    assert missing.json()["choices"][0]["text"] == expected


@pytest.mark.tiny
@pytest.mark.parametrize(
    "prompt", [[], [[]], [[1], []], [50257], [-1], [[1, 2**70]], ["a", 1], [True], [1.0]], ids=str
)
def test_empty_lists_and_bad_ids_are_refused(complete, prompt):
    with pytest.raises(openai.BadRequestError) as caught:
        complete(prompt)
    assert caught.value.param == "prompt"


@pytest.mark.tiny
@pytest.mark.parametrize("token", ["50257", "-1"])
def test_bad_ids_are_refused_in_logit_bias_too(complete, token):
    with pytest.raises(openai.BadRequestError, match=f"logit_bias holds token id {token}"):
        complete("a", logit_bias={token: 1})


@pytest.mark.tiny
def test_the_context_can_be_filled_but_not_passed(complete):
    assert complete(" a" * 1023, max_tokens=1).usage.total_tokens == 1024
    with pytest.raises(
        openai.BadRequestError, match=r"context is 1024 tokens.*has 1024 and max_tokens is 1,"
    ):
        complete(" a" * 1024, max_tokens=1)


@pytest.mark.tiny
def test_a_finished_row_never_advances(server, complete):
    options = {"ignore_eos": True, "temperature": 2, "seed": 1}  # too hot for speculation to skip steps
    server.thread.step_rows.clear()
    with server.admitting_together(2), ThreadPoolExecutor(2) as pool:
        short = pool.submit(complete, [64], max_tokens=200, **options)
        long = pool.submit(complete, [257] * 1000, max_tokens=10, **options)
    assert (long.result().usage.total_tokens, short.result().usage.total_tokens) == (1010, 201)
    rows = list(server.thread.step_rows)
    assert rows.count(2) >= 10  # they ran side by side,
    assert rows[-100:] == [1] * 100  # and one went on past the other's end


def test_end_of_text_in_a_prompt_is_attended_to_and_echoed(complete, gpt2_oracle, gpt2_vocabulary):
    expected = "a<|endoftext|>b" + gpt2_vocabulary.tokenizer.decode(
        oracle_greedy(gpt2_oracle, [64, END, 65], 5)
    )
    for prompt in ([64, END, 65], "a<|endoftext|>b"):
        assert texts(complete(prompt, echo=True, max_tokens=5)) == [expected]


def test_a_character_split_across_tokens_is_streamed_whole(complete):
    options = {"logit_bias": {"8582": 30, "25081": 30}, "max_tokens": 6}
    pieces = [chunk.choices[0].text for chunk in complete([8582, 25081] * 4, stream=True, **options)]
    assert "".join(pieces) == "🙂🙂🙂" == texts(complete([8582, 25081] * 4, **options))[0]
    assert texts(complete([8582, 25081] * 4, **options | {"max_tokens": 3})) == ["🙂\ufffd"]


@pytest.mark.parametrize("stream", [False, True])
def test_the_earliest_stop_wins_and_no_part_of_it_leaks(complete, stream):
    def run(prompt, **options):
        reply = complete(prompt, stream=stream, **options)
        choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
        return "".join(choice.text for choice in choices), choices[-1].finish_reason

    paris, newline, two_newlines = ({str(token): 100} for token in (6342, 198, 628))
    assert run("in", logit_bias=paris, stop=["ris", "Pari"]) == (" ", "stop")
    assert (
        run("a", logit_bias=newline, stop="\n\n")
        == run("a", logit_bias=two_newlines, stop="\n\n")
        == ("", "stop")
    )
    assert run("a", logit_bias=newline, stop="\n\n", max_tokens=1) == ("\n", "length")
    assert run(ONCE, stop=["time", ", the"], echo=True, max_tokens=2) == (ONCE + " the world", "length")


def test_top_p_zero_and_a_tiny_temperature_are_greedy(complete):
    greedy = texts(complete(ONCE))
    assert texts(complete(ONCE, temperature=1, top_p=0)) == texts(complete(ONCE, temperature=1e-4)) == greedy


def test_repetition_penalty_equals_transformers(complete, gpt2_oracle, gpt2_vocabulary):
    expected = oracle_greedy(gpt2_oracle, ONCE_IDS, 30, repetition_penalty=1.2)
    assert texts(complete(ONCE, repetition_penalty=1.2, max_tokens=30)) == [
        gpt2_vocabulary.tokenizer.decode(expected)
    ]


@pytest.mark.tiny
def test_seed_zero_is_reproducible_beside_unseeded_rows_and_choices_differ(complete):
    alone = texts(complete(ONCE, temperature=1, seed=0, n=3))
    with ThreadPoolExecutor(4) as pool:
        replies = list(
            pool.map(lambda seed: texts(complete(ONCE, temperature=1, seed=seed, n=3)), [None, 0, None, 1])
        )
    assert replies[1] == alone
    assert len({tuple(reply) for reply in replies}) == 4
    assert len(set(alone)) == 3


@pytest.mark.tiny
@pytest.mark.parametrize(
    "body",
    [
        rb'{"prompt": "a\ud800b"}',
        rb'{"stop": ["\udc00"]}',
        rb'{"\ud800": 1}',
        b'{"prompt": "a\xed\xa0\x80b"}',
        b'{"temperature": NaN}',
        b'{"temperature": 1e999}',
        b'{"logit_bias": {"1": -Infinity}}',
        b'{"seed": ' + b"9" * 5000 + b"}",
        bytes(range(256)),
        b"\xff\xfe\x00",
        b"",
        b"[]",
    ],
    ids=lambda body: repr(body[:30]),
)
def test_a_body_that_is_not_sound_json_is_a_400(http, body):
    reply = http.post("/v1/completions", content=body)
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")


def test_echoed_log_probabilities_are_aligned_and_partial_characters_distinct(complete):
    choice = complete("é🙂 hi", echo=True, logprobs=20, max_tokens=0).choices[0]
    found = choice.logprobs
    assert choice.text == "é🙂 hi"
    assert found.tokens == ["é", r"bytes:\xf0\x9f", r"bytes:\x99\x82", " hi"]
    assert found.text_offset == [0, 1, 1, 2]
    assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
    assert len(found.token_logprobs) == len(found.top_logprobs) == 4
    assert all(len(top) >= 20 and all(map(math.isfinite, top.values())) for top in found.top_logprobs[1:])


def test_a_whole_context_can_be_scored(complete):
    found = complete([257] * 1024, echo=True, logprobs=1, max_tokens=0).choices[0].logprobs
    assert sum(map(math.isfinite, found.token_logprobs[1:])) == 1023


@pytest.mark.tiny
def test_spaces_are_not_cleaned_up(complete):
    assert texts(complete([88, 318, 5633], echo=True, max_tokens=0)) == ["y is ?"]
