"""Constrained output, from a random model that would never write it by itself."""

import json
import multiprocessing
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from gpt2_serve import LLM, InvalidRequest
from tests.generation.conftest import END, TINY
from tests.streams import events

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 2},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["cat", "é🙂", None]}},
}
CHOICES = ["yes", "yes, sir", '"é"\n🙂', "<|pad|>", ""]
SUMS = r"[0-9](\+[0-9]){0,3}"
CASES = {
    "choice": ({"choice": CHOICES}, CHOICES.__contains__),
    "regex": ({"regex": SUMS}, re.compile(SUMS).fullmatch),
    "json": ({"json": SCHEMA}, lambda text: jsonschema.validate(json.loads(text), SCHEMA) is None),
    "lark": ({"grammar": 'start: D ("+" D)~0..3\nD: /[0-9]/'}, re.compile(SUMS).fullmatch),
    "gbnf": ({"grammar": 'root ::= [0-9] ("+" [0-9]){0,3}'}, re.compile(SUMS).fullmatch),
}


@pytest.mark.parametrize("search", [{"n": 24, "seed": 0}, {"n": 3, "num_beams": 4}], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_every_reply_that_stops_is_valid(llm, name, search):
    constraint, is_valid = CASES[name]
    choices = llm.generate("a", structured_outputs=constraint, max_tokens=150, **search)
    assert {choice.finish_reason for choice in choices} == {"stop"}
    assert all(is_valid(choice.text) for choice in choices)
    assert len({choice.text for choice in choices}) > 1


DIGIT = {"enum": [1, 2]}
A, B = ({"type": "object", "properties": {key: DIGIT}, "required": [key]} for key in "ab")


def objects_with_commas(llm, tokenizer, schema, **options):
    """Generates with a model that adds a key wherever it may."""
    bias = {tokenizer.encode(",")[0]: 100}
    return llm.generate("a", guided_json=schema, logit_bias=bias, n=4, seed=0, **options)


def test_a_pydantic_model_gets_only_its_own_keys(llm, tokenizer):
    class Place(BaseModel):
        enum: bool

    class Feature(BaseModel):
        type: Literal["point"]
        properties: Place = Field(description="where it is")
        oneOf: list[Place | None] = Field(min_length=1, max_length=2)

    for choice in objects_with_commas(llm, tokenizer, Feature.model_json_schema(), max_tokens=150):
        assert Feature.model_validate_json(choice.text).model_dump() == json.loads(choice.text)


@pytest.mark.parametrize(
    ("schema", "start"),
    [
        (A | {"additionalProperties": True}, r'{"a": ., "'),
        (A | {"patternProperties": {"^x$": DIGIT}}, r'{"a": ., "'),
        (A | {"minProperties": 2}, r'{"a": ., "'),
        (A | {"required": ["a", "b"]}, r'{"a": ., "b": '),
        (A | {"const": {"a": 1, "b": 2}}, r'{"a": 1, "b": 2}'),
        ({"type": "object", "properties": {}, "required": ["b"]}, r'{"b": '),
        ({"allOf": [A, B]}, r'{"a": ., "b": '),
        (A | {"anyOf": [B]}, r'{"a": ., "b": '),
        (A | {"$ref": "#/parts/b", "parts": {"b": B}}, r'{"a": ., "b": '),
        ({"const": A}, re.escape(json.dumps(A)) + "$"),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_a_schema_that_asks_for_further_keys_gets_them(llm, tokenizer, schema, start):
    for choice in objects_with_commas(llm, tokenizer, schema, max_tokens=100):
        assert re.match(start, choice.text)


def test_a_stop_token_ends_only_a_whole_match_and_is_not_in_it(llm, tokenizer):
    (plus,) = tokenizer.encode("+")
    options = {"eos_token_id": plus, "logit_bias": {plus: 100}, "include_stop_str_in_output": True}
    (choice,) = llm.generate("a", guided_regex=r"[a+]{4,}", **options)
    assert (choice.text, choice.finish_reason) == ("aaaa", "stop")


def test_a_match_that_is_cut_short_ends_with_length(llm):
    (choice,) = llm.generate("a", guided_regex="abcdef", max_tokens=3)
    assert (choice.text, choice.finish_reason) == ("abc", "length")


def test_every_dialects_field_gives_the_same_text(http):
    def text(**fields):
        body = {"prompt": "a", "temperature": 0, "max_tokens": 100} | fields
        return http.post("/v1/completions", json=body).json()["choices"][0]["text"]

    def tgi(**grammar):
        return http.post("/generate", json={"inputs": "a", "parameters": {"grammar": grammar}}).json()

    named = {"name": "person", "strict": True, "schema": SCHEMA}
    assert (
        text(structured_outputs={"json": SCHEMA, "regex": None})
        == text(guided_json=json.dumps(SCHEMA))
        == text(response_format={"type": "json_schema", "json_schema": named})
        == tgi(type="json", value=SCHEMA)["generated_text"]
        == tgi(type="json_schema", value=named)["generated_text"]
    )
    assert text(response_format={"type": "text"}) == text()
    assert text(response_format={"type": "json_object"}).startswith("{")


DEEP = "start: a0\n" + "".join(f'a{i}: a{i + 1} "x"\n' for i in range(9000)) + 'a9000: "y"'


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"guided_regex": "(a"}, "unclosed group"),
        ({"guided_regex": "[a&&b]"}, "no text can match it"),
        ({"guided_regex": "a" * 300_000}, "the limit is 262144"),
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"guided_json": {"type": "object", "x-guidance": {"key_separator": "="}}}, "no x-guidance"),
        ({"guided_json": {"oneOf": [{"type": "integer"}, {"minimum": 2}]}}, "Use anyOf"),
        ({"guided_grammar": "root ::= ("}, "not valid GBNF"),
        ({"guided_regex": "ba", "stop_token_ids": [64]}, "needs a token of stop_token_ids"),
        ({"guided_json": {"$ref": "other.json"}}, "other.json"),
        ({"guided_json": "{oops"}, "guided_json cannot be used"),
        ({"guided_json": {"type": "text"}}, 'used: type cannot be "text".'),
        ({"guided_json": 5}, "should have a JSON schema"),
        ({"guided_choice": []}, "non-empty list of texts"),
        ({"guided_grammar": "start: missing"}, "missing"),
        ({"guided_grammar": DEEP}, "nested too deeply"),  # which overflows llguidance's stack
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "just one of"),
        ({"response_format": {"type": "json_schema"}}, "with a json_schema"),
        ({"guided_regex": "a", "stop": "a"}, "could cut a match"),
        ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos"),
        (
            {"guided_regex": "aaa", "no_repeat_ngram_size": 2},
            "After 2 generated tokens, every token is banned",
        ),
        ({"guided_regex": "a", "min_tokens": 2}, "by guided_regex and min_tokens"),
        ({"guided_regex": "a", "suppress_tokens": [END]}, "every token is banned"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_grammar_or_a_dead_end_fails_its_own_request_alone(http, fields, cause):
    def post(**fields):
        body = {"prompt": "b", "max_tokens": 60, "seed": 1} | fields
        return http.post("/v1/completions", json=body, headers={"Cache-Control": "no-store"})

    expected = post(guided_regex="[a-z]{50}").json()["choices"]
    with ThreadPoolExecutor() as pool:
        beside, reply = pool.submit(post, guided_regex="[a-z]{50}"), post(**fields)
    assert (reply.status_code, beside.result().json()["choices"]) == (400, expected)
    assert cause in reply.json()["error"]["message"]


def test_a_dead_end_in_a_stream_is_its_last_event(http):
    body = {"prompt": "b", "guided_regex": "a{300}b", "bad_words_ids": [[64, 65]], "max_tokens": 350}
    reply = http.post("/v1/completions", json=body | {"stream": True})
    assert (events(reply) or [reply.json()])[-1]["error"]["code"] == "dead_end"


def test_a_slow_grammar_is_given_up_and_the_next_one_compiles(folder):
    slow = "start: " + " | ".join(f"/(?i)[a-z]{{{i}}}\\w\\pL\\w{{20}}x/" for i in range(1, 8000))
    with LLM(folder, grammar_timeout_s=0.05, **TINY) as llm:
        with pytest.raises(InvalidRequest, match=r"takes over the limit of 0\.05 seconds"):
            llm.generate("a", guided_grammar=slow)
        assert llm.generate("a", guided_choice=["b"])[0].text == "b"


def test_an_ambiguous_grammar_is_given_up_before_it_holds_up_the_engine(llm):
    with pytest.raises(InvalidRequest, match="takes too long to follow"):
        llm.generate(
            "a",
            guided_grammar="start: a\na: a a | a a a | a a a a | a a a a a | /./",
            min_tokens=390,
            max_tokens=390,
        )


def test_close_returns_while_a_forked_worker_lives(folder):
    llm = LLM(folder, **TINY)
    llm.generate("a", guided_choice=["b"])
    with ThreadPoolExecutor() as threads, multiprocessing.get_context("fork").Pool(1):
        threads.submit(llm.close).result(timeout=30)


def test_a_billion_forced_letters_are_not_expanded(llm):
    (choice,) = llm.generate("a", guided_regex="[0-9](a{1000}){1000}{1000}", max_tokens=4)
    assert choice.text[1:] == "aaa"


def test_forced_text_is_written_in_whole_tokens_unless_it_branches_or_they_are_banned(tiny_folder):
    def spellings(choices, **options):
        found = llm.generate("a", guided_choice=choices, n=24, seed=0, logprobs=0, **options)
        return {"|".join(choice.logprobs.tokens[:-1]) for choice in found}

    with LLM(tiny_folder, **TINY) as llm:
        assert spellings(["hello world"]) == {"hello| world"}
        assert spellings(["hello"], suppress_tokens=[31373]) == {"hell|o"}
        for choices in (["hello", "hel"], ["hello", "hellq"]):
            assert {each.replace("|", "") for each in spellings(choices)} == set(choices)
