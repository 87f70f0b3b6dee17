"""The fields of vLLM, the names that mean one thing, and how a request is refused."""

import pytest
import torch
from tokenizers import Tokenizer, processors

from gpt2_serve import LLM
from tests.generation.conftest import CONTEXT, END, PAD, SIZE, START, TINY
from tests.models import oracle_logits
from tests.streams import events

A, B = 64, 65  # the ids of "a" and "b"
ABAB = {"prompt": "a", "temperature": 0, "allowed_token_ids": [A, B], "bad_words_ids": [[A, A], [B, B]]}


def post(http, **body):
    return http.post("/v1/completions", json=body)


def first(http, **body):
    return post(http, **body).raise_for_status().json()["choices"][0]


@pytest.mark.parametrize("extra", [{}, {"logprobs": 0}], ids=["in bulk", "token by token"])
@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"stop_token_ids": [A]}, "b"),
        ({"stop_token_ids": [A], "include_stop_str_in_output": True}, "ba"),
        ({"stop_token_ids": [A], "ignore_eos": True, "echo": True}, "ab"),
        ({"eos_token_id": A}, "ba"),
        ({"stop": "ab", "include_stop_str_in_output": True}, "bab"),
        ({"allowed_token_ids": [END]}, ""),
        ({"allowed_token_ids": [END], "eos_token_id": END}, ""),
        ({"allowed_token_ids": [END], "include_stop_str_in_output": True}, "<|endoftext|>"),
        ({"allowed_token_ids": [END], "include_stop_str_in_output": True, "skip_special_tokens": True}, ""),
    ],
    ids=str,
)
def test_what_a_stop_leaves_in_the_text(http, options, text, extra):
    choice = first(http, **ABAB | options | extra)
    assert (choice["text"], choice["finish_reason"]) == (text, "stop")


def test_special_tokens_are_skipped_only_when_asked_and_never_in_an_echo(http):
    body = {"prompt": "<|pad|>a", "echo": True, "max_tokens": 2, "allowed_token_ids": [PAD]}
    assert first(http, **body)["text"] == "<|pad|>a<|pad|><|pad|>"
    assert first(http, **body, skip_special_tokens=True)["text"] == "<|pad|>a"


def test_add_special_tokens_is_about_what_the_tokenizer_puts_round_a_prompt(variant):
    file = str(variant({}) / "tokenizer.json")
    tokenizer = Tokenizer.from_file(file)
    tokenizer.post_processor = processors.TemplateProcessing("<|start|> $A", None, [("<|start|>", START)])
    tokenizer.save(file)
    with LLM(file.removesuffix("tokenizer.json"), **TINY) as llm:
        assert llm.generate("a", return_token_ids=True)[0].prompt_token_ids == [START, A]
        assert llm.generate("a", return_token_ids=True, add_special_tokens=False)[0].prompt_token_ids == [A]


def test_a_stream_has_token_ids_and_its_prompts_once(http):
    options = {"stream": True, "stream_options": {"include_obfuscation": False}, "return_token_ids": True}
    parts = [event["choices"][0] for event in events(post(http, **ABAB, **options, max_tokens=40))]
    assert [token for part in parts for token in part["token_ids"]] == [B, A] * 20
    assert [part["prompt_token_ids"] for part in parts if "prompt_token_ids" in part] == [[A]]


@pytest.mark.parametrize("options", [{"logprobs": 1}, {"max_tokens": 0}, {"num_beams": 2, "n": 2}], ids=str)
def test_prompt_logprobs_have_vllms_shape_and_transformers_values(http, oracle, options):
    prompt = [5, 80, 200, 9]
    table = oracle_logits(oracle, prompt).log_softmax(dim=1)
    choice = post(http, prompt=prompt, prompt_logprobs=2, **options).json()["choices"][-1]
    assert choice["prompt_logprobs"][0] is None
    for found, row, token in zip(choice["prompt_logprobs"][1:], table, prompt[1:], strict=False):
        assert set(map(int, found)) == {token, *row.topk(2).indices.tolist()}
        for key, entry in found.items():
            assert entry["logprob"] == pytest.approx(row[int(key)].item(), abs=1e-4)
            assert entry["rank"] == torch.sum(row >= row[int(key)])
    assert not choice["logprobs"] or max(map(len, choice["logprobs"]["top_logprobs"])) <= 2


def test_a_seed_of_minus_one_is_random_and_is_not_cached(http):
    replies = [post(http, prompt="a", seed=-1, min_tokens=16) for _ in range(2)]
    assert [reply.headers["X-Cache"] for reply in replies] == ["BYPASS", "BYPASS"]
    assert replies[0].json()["choices"] != replies[1].json()["choices"]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"temperature": 0}, {"do_sample": False, "temperature": 0.7, "pad_token_id": END}),
        ({"seed": 1, "n": 2, "min_tokens": 3}, {"seed": 1, "num_return_sequences": 2, "min_new_tokens": 3}),
        ({"num_beams": 3, "n": 3}, {"use_beam_search": True, "n": 3}),
        ({"num_beams": 4}, {"use_beam_search": True, "best_of": 4, "temperature": 0.5}),
    ],
    ids=str,
)
def test_two_names_for_one_thing_share_a_cached_answer(http, one, other):
    replies = [post(http, prompt="names", **options) for options in (one, other)]
    assert [reply.headers["X-Cache"] for reply in replies] == ["MISS", "HIT"]


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"n": 2, "num_return_sequences": 3}, "num_return_sequences (3) and n (2) disagree"),
        ({"min_tokens": 2, "min_new_tokens": 3}, "min_new_tokens (3) and min_tokens (2) disagree"),
        ({"max_tokens": 2, "max_length": 9}, "max_length (9) and max_tokens (2) disagree"),
        ({"min_tokens": 2, "min_length": 9}, "min_length (9) and min_tokens (2) disagree"),
        ({"use_beam_search": False, "num_beams": 3}, "disagree"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "disagree"),
        ({"do_sample": True, "temperature": 0}, "temperature 0 is greedy"),
        ({"max_length": 3}, "counts the prompt, which has 3 tokens"),
        ({"max_length": CONTEXT + 1}, "above the model's context"),
        ({"min_length": 50}, "min_length (50) must be at most"),
        ({"num_beams": 2, "stream": True}, "num_beams 2) cannot be streamed"),
        ({"num_beams": 2, "do_sample": True}, "use best_of in place of num_beams"),
        ({"num_beams": 2, "n": 3}, "more texts than it has beams"),
        ({"num_beams": 65}, "the limit is 64"),
        ({"num_beams": 64, "prompt": ["a"] * 5}, "times num_beams is 320"),
        ({"num_beams": 3, "n": 3, "allowed_token_ids": [A]}, "only 1 of the 3"),
        ({"prompt_logprobs": 21}, "prompt_logprobs is 21"),
        ({"prompt_logprobs": 1, "stream": True}, "use echo with logprobs"),
        ({"stop_token_ids": list(range(257))}, "the limit is 256"),
        ({"bad_words_ids": [[1] * 300_001]}, "the limit is 300000"),
        ({"bad_words_ids": [1, 2]}, "list of non-empty lists"),
        ({"allowed_token_ids": []}, "at least one"),
        ({"early_stopping": "always"}, "true, false or 'never'"),
        ({"allowed_token_ids": [A], "no_repeat_ngram_size": 2}, "After 1 generated tokens, every token is"),
        ({"allowed_token_ids": [A], "suppress_tokens": [A], "num_beams": 2}, "by allowed_token_ids and supp"),
        ({"allowed_token_ids": [END], "min_tokens": 1}, "by allowed_token_ids and min_tokens"),
        ({"stop_strings": ["a"]}, "'stop_strings' is not supported. Use stop,"),
        ({"messages": []}, "/v1/chat/completions"),
        ({"no_repeat_ngram": 2}, "Did you mean no_repeat_ngram_size?"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_refusal_names_its_cause(http, body, named):
    reply = post(http, **{"prompt": "cba"} | body)
    assert reply.status_code == 400
    assert named in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    "body",
    [
        {"penalty_alpha": 0.6, "attention_mask": [1], "top_p": 2, "num_beams": "5", "suffix": "a"},
        dict.fromkeys(("eos_token_id", "pad_token_id", "suppress_tokens", "stop_token_ids"), SIZE)
        | {"num_beams": 2, "stream": True, "bad_words_ids": [[1, -1]]},
    ],
    ids=["in their form", "against the model"],
)
def test_all_the_fields_at_fault_are_listed_at_once(http, body):
    message = post(http, **body).json()["error"]["message"]
    assert [name for name in body if name not in message] == []


def test_a_body_of_unknown_fields_gets_a_short_list(http):
    message = post(http, **{f"field{i}": 1 for i in range(20_000)}).json()["error"]["message"]
    assert (message.count("is not supported"), message.endswith("There are more faults.")) == (20, True)


def test_tgis_default_length_shrinks_to_fit_and_a_given_one_does_not(http):
    def generate(length, **parameters):
        parameters |= {"details": True, "grammar": {"type": "regex", "value": "a{999}"}}
        return http.post("/generate", json={"inputs": "a" * length, "parameters": parameters}).json()

    assert [generate(length)["details"]["generated_tokens"] for length in (5, CONTEXT - 7)] == [100, 7]
    assert "context" in generate(CONTEXT - 7, max_new_tokens=100)["error"]
    assert "context" in generate(CONTEXT)["error"]
