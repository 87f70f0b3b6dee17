"""Every option of POST /v1/completions, through the stock openai client."""

import openai
import pytest

from tests.models import oracle_greedy, oracle_logits

ONCE = "Once upon a time,"
ONCE_IDS = [7454, 2402, 257, 640, 11]
END = 50256


def texts(reply):
    return [choice.text for choice in reply.choices]


def test_greedy_text_is_that_of_transformers(complete, gpt2_oracle, gpt2_vocabulary, http):
    reply = complete(ONCE)
    assert texts(reply) == [gpt2_vocabulary.tokenizer.decode(oracle_greedy(gpt2_oracle, ONCE_IDS, 16))]
    assert (reply.object, reply.model) == ("text_completion", "openai-community/gpt2")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (5, 16, 21)
    assert (reply.choices[0].finish_reason, reply.choices[0].logprobs) == ("length", None)
    assert reply.system_fingerprint == http.get("/health").json()["system_fingerprint"]


def test_the_four_forms_of_prompt_agree(complete):
    (once,), (other,) = texts(complete(ONCE, max_tokens=4)), texts(complete("a", max_tokens=4))
    assert texts(complete(ONCE_IDS, max_tokens=4)) == [once]
    assert texts(complete([ONCE, "a"], max_tokens=4)) == [once, other]
    assert texts(complete([[64], ONCE_IDS], max_tokens=4)) == [other, once]


@pytest.mark.tiny
def test_a_choices_index_is_prompt_times_n_plus_i(complete):
    options = {"temperature": 1, "seed": 5, "n": 2, "max_tokens": 5}
    reply = complete([ONCE, "a"], **options)
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert texts(reply) == texts(complete(ONCE, **options)) + texts(complete("a", **options))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (6, 20)


@pytest.mark.tiny
def test_a_prompt_sent_twice_with_no_seed_is_sampled_twice(complete):
    assert len(set(texts(complete([ONCE] * 3, temperature=2)))) == 3


@pytest.mark.tiny
def test_best_of_returns_the_likeliest_candidates_first(complete):
    options = {"temperature": 1, "seed": 1, "max_tokens": 6}
    candidates = complete([ONCE, "a"], n=4, logprobs=0, **options).choices
    ranked = [
        sorted(part, key=lambda c: -sum(c.logprobs.token_logprobs) / len(c.logprobs.tokens))
        for part in (candidates[:4], candidates[4:])
    ]
    reply = complete([ONCE, "a"], n=2, best_of=4, **options)
    assert texts(reply) == [choice.text for part in ranked for choice in part[:2]]
    assert [(choice.index, choice.logprobs) for choice in reply.choices] == [(i, None) for i in range(4)]


@pytest.mark.parametrize("option", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}], ids=str)
def test_each_filter_at_its_tightest_is_greedy(complete, option):
    assert texts(complete(ONCE, temperature=1.5, max_tokens=6, **option)) == texts(
        complete(ONCE, max_tokens=6)
    )


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_a_penalty_ends_a_repetition(complete, penalty):
    prompt = "yes no yes no yes"
    plain, penalized = (complete(prompt, logprobs=0, **{penalty: amount}).choices[0] for amount in (0, 2))
    assert len(set(penalized.logprobs.tokens)) > len(set(plain.logprobs.tokens))


def test_end_of_text_stops_unless_ignored_or_too_early(complete):
    options = {"logit_bias": {str(END): 100}, "max_tokens": 4, "logprobs": 1}
    stopped = complete(ONCE, **options).choices[0]
    assert (stopped.text, stopped.finish_reason, stopped.logprobs.tokens) == ("", "stop", ["<|endoftext|>"])
    ignored = complete(ONCE, ignore_eos=True, **options).choices[0]
    assert (ignored.text, ignored.finish_reason) == ("<|endoftext|>" * 4, "length")
    assert texts(complete(ONCE, min_tokens=2, **options)) == [" the world"]


def test_min_tokens_also_holds_off_stop_strings(complete):
    assert texts(complete(ONCE, stop=" ", min_tokens=2)) == [" the world"]


@pytest.mark.tiny
def test_max_tokens_may_be_zero_and_must_agree_with_max_new_tokens(complete):
    nothing = complete(ONCE, max_tokens=0)
    assert (texts(nothing), nothing.choices[0].finish_reason, nothing.usage.total_tokens) == (
        [""],
        "length",
        5,
    )
    assert texts(complete(ONCE, max_tokens=0, echo=True)) == [ONCE]
    assert complete(ONCE, max_new_tokens=2).usage.completion_tokens == 2
    with pytest.raises(openai.BadRequestError, match=r"max_new_tokens \(2\) and max_tokens \(9\) disagree"):
        complete(ONCE, max_tokens=9, max_new_tokens=2)


def test_truncation_keeps_the_end(complete):
    assert texts(complete(" a" * 3000 + ONCE, truncate_prompt_tokens=5, echo=True, max_tokens=1)) == [
        ONCE + " the"
    ]
    assert complete([64] * 2000, truncate_prompt_tokens=-1, max_tokens=0).usage.prompt_tokens == 1024


def test_log_probabilities_are_the_models_own_and_in_lm_evals_shape(complete, gpt2_oracle):
    options = {"temperature": 0.3, "top_k": 2, "logit_bias": {"13": 100}}
    found = complete([ONCE_IDS], echo=True, logprobs=3, max_tokens=1, **options).choices[0].logprobs
    expected = oracle_logits(gpt2_oracle, ONCE_IDS).log_softmax(dim=1)
    assert found.tokens == ["Once", " upon", " a", " time", ",", "."]
    assert found.token_logprobs[1:] == pytest.approx(
        expected[range(5), [*ONCE_IDS[1:], 13]].tolist(), abs=0.02
    )
    for i, row in enumerate(expected, 1):
        assert list(found.top_logprobs[i].values())[:3] == pytest.approx(
            row.topk(3).values.tolist(), abs=0.02
        )
        assert found.top_logprobs[i][found.tokens[i]] == found.token_logprobs[i]


def test_a_stream_joins_to_the_whole_reply_and_ends_with_usage(complete):
    options = {
        "temperature": 1,
        "seed": 3,
        "n": 2,
        "echo": True,
        "logprobs": 2,
        "max_tokens": 24,
        "stop": ".",
    }
    whole = complete([ONCE, "é🙂"], **options)
    *chunks, last = complete([ONCE, "é🙂"], stream=True, stream_options={"include_usage": True}, **options)
    counts = [reply.usage.model_dump(exclude={"prompt_tokens_details"}) for reply in (last, whole)]
    assert (last.choices, counts[0]) == ([], counts[1])
    assert {(len(chunk.choices), chunk.usage, chunk.id) for chunk in chunks} == {(1, None, last.id)}
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        for name, values in choice.logprobs:
            assert [value for part in parts for value in getattr(part.logprobs, name)] == values


def test_usage_can_come_with_every_chunk(complete):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = list(complete(ONCE, max_tokens=40, logprobs=0, stream=True, stream_options=options))
    so_far = 0
    for chunk in chunks:
        so_far += sum(len(choice.logprobs.tokens) for choice in chunk.choices)
        assert chunk.usage.completion_tokens == so_far
    assert so_far == 40
    assert 2 < len(chunks) < 40  # later tokens travel together


@pytest.mark.tiny
def test_a_stream_ends_with_done_and_no_character_can_split_an_event(http):
    body = {"prompt": "a\u2028b\x85\n\ndata: c", "echo": True, "max_tokens": 0, "stream": True}
    reply = http.post("/v1/completions", json=body)
    assert reply.headers["Content-Type"].startswith("text/event-stream")
    assert reply.text.splitlines()[1:] == ["", "data: [DONE]", ""]


def test_the_model_goes_by_its_name_or_its_last_part(client):
    model, embedder = client.models.list()
    assert embedder.id == "sentence-transformers/all-MiniLM-L6-v2"
    assert (model.id, model.root, model.max_model_len) == (
        "openai-community/gpt2",
        "openai-community/gpt2",
        1024,
    )
    assert client.models.retrieve("gpt2") == client.models.retrieve(model.id) == model
    assert client.completions.create(model=model.id, prompt="a", max_tokens=0).model == model.id
    with pytest.raises(openai.NotFoundError, match="gpt-4"):
        client.models.retrieve("gpt-4")
    with pytest.raises(openai.NotFoundError) as caught:
        client.completions.create(model="gpt-4", prompt="a")
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


def test_nulls_and_neutral_values_pass(complete):
    neutral = {"num_beams": 1, "suffix": "", "top_k": -1, "user": "u", "stop": [], "logit_bias": {}}
    nulls = dict.fromkeys(["seed", "n", "logprobs", "best_of", "echo", "anything"])
    assert texts(complete(ONCE, max_tokens=2, **neutral, **nulls)) == [" the world"]
