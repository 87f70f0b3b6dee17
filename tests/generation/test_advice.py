"""Follows the advice in each refusal of a request, and checks that it gives what was asked for."""

import copy
import json
import math
import re
import shutil
from typing import Any, NamedTuple

import httpx
import pytest
import torch
from starlette.testclient import TestClient
from transformers import GPT2LMHeadModel

from gpt2_serve import LLM, InvalidRequest
from gpt2_serve.api.huggingface.forward_generation import TextGeneration
from gpt2_serve.api.huggingface.forward_parameters import PARAMETERS
from gpt2_serve.api.huggingface.tgi import TgiParameters
from gpt2_serve.api.queue.prompts import PromptBody
from gpt2_serve.core.fields import Body
from gpt2_serve.core.requests import ChatBody, ChatMessage, CompletionBody
from gpt2_serve.core.runtime import MAX_CHOICES, LocalServices, local_settings
from gpt2_serve.sampling_params import ALIASES, OPTIONS
from gpt2_serve.services.generator.model_pool import ModelPool
from gpt2_serve.settings import load_settings
from tests.generation.conftest import CONTEXT, END, PAD, SIZE, START, TINY
from tests.models import oracle_generate, oracle_logits, oracle_states, relative_error
from tests.rig import app_of, serving_models
from tests.services.hosted import test_parameters as tasks
from tests.services.hosted.test_task import close_to

served = tasks.served

PROMPT, LONG, NEW = "a cat", "a red fox " * 50, 8
ID = {chr(byte): byte - ord("!") for byte in range(ord("!"), ord("~") + 1)} | {" ": 220}
SAID = "sqeqqele"  # by the model, after PROMPT
FIRST, LATER = ID[SAID[0]], ID[SAID[2]]
GREEDY = {"do_sample": False, "max_new_tokens": NEW}
NO_LENGTH = {"max_new_tokens": None}
SAMPLED = {"do_sample": True, "seed": 1, "temperature": 2}
CONVERSATION = [{"role": "user", "content": PROMPT}]
TOO_LONG = [{"role": "user", "content": LONG}, *CONVERSATION]
WITH_SYSTEM = [{"role": "system", "content": "dog"}, *CONVERSATION]
UNFINISHED = [{"role": "assistant", "content": PROMPT}]

COMPLETE, CHAT, QUEUE, FORWARD, TGI = (
    "/v1/completions",
    "/v1/chat/completions",
    "/add_prompt",
    "/forward",
    "/generate",
)
MESSAGE, SCORE, EMBED = "a chat's message", "/score", "/embed"
SHAPES = {
    COMPLETE: CompletionBody,
    CHAT: ChatBody,
    MESSAGE: ChatMessage,
    QUEUE: PromptBody,
    FORWARD: TextGeneration,
    TGI: TgiParameters,
}
OPENAI = (COMPLETE, CHAT)
OURS = (*OPENAI, QUEUE)
ALL = (*OURS, FORWARD)


class Rig(NamedTuple):
    http: Any
    oracle: Any
    tokenizer: Any
    pool: ModelPool
    arguments: dict[str, Any]

    def send(self, route, fields):
        """Continues PROMPT greedily, unless the fields say otherwise. `given` replaces the prompt."""
        fields = GREEDY | fields
        given = fields.pop("given", PROMPT)
        if route == MESSAGE:
            return self.send(CHAT, {"messages": [CONVERSATION[0] | fields | dict.fromkeys(GREEDY)]})
        body = {
            COMPLETE: {"prompt": given} | fields,
            CHAT: {"messages": [{"role": "user", "content": given}]} | fields,
            QUEUE: {"text": given} | fields,
            FORWARD: {"inputs": given, "parameters": {"return_full_text": False} | fields},
            TGI: {"inputs": given, "parameters": fields},
            SCORE: {"input": given} | fields | dict.fromkeys(GREEDY),
            EMBED: {"inputs": given} | fields | dict.fromkeys(GREEDY),
        }[route]
        reply = self.http.post(route, json=body)
        if route == QUEUE and reply.is_success:
            return self.http.get(reply.headers["Location"], params={"wait": 60})
        return reply

    def text(self, route, fields):
        return text_of(route, self.send(route, fields))

    def generate(self, given=PROMPT, **options):
        """Returns the new text of transformers' `generate`."""
        ids = self.tokenizer.encode(given) if isinstance(given, str) else given
        (new,) = oracle_generate(self.oracle, ids, tokenizer=self.tokenizer, **GREEDY | options)
        return self.tokenizer.decode(new, skip_special_tokens=True)

    def logprobs(self, ids):
        return oracle_logits(self.oracle, ids).log_softmax(-1)


def text_of(route, reply):
    assert reply.is_success, reply.text
    if "event-stream" in reply.headers["content-type"]:
        events = [json.loads(line[6:]) for line in reply.text.split("\n\n") if line.startswith("data: {")]
        choices = [event["choices"][0] for event in events]
        return "".join(each.get("text") or each.get("delta", {}).get("content") or "" for each in choices)
    found = reply.json()
    if route in OPENAI:
        return found["choices"][0]["text"] if route == COMPLETE else found["choices"][0]["message"]["content"]
    if route == FORWARD:
        return found["output"][0]["generated_text"]
    return found["completion" if route == QUEUE else "generated_text"]


@pytest.fixture(scope="module")
def rig(folder, tokenizer, tmp_path_factory):
    """Serves a model that writes letters alone, and whose chats are their messages joined."""
    folder = shutil.copytree(folder, tmp_path_factory.mktemp("advice") / "letters")
    oracle = GPT2LMHeadModel.from_pretrained(folder).eval()
    with torch.no_grad():
        oracle.lm_head.weight[[i for i in range(SIZE) if not ID["a"] <= i <= ID["z"]]] *= 0.1
    oracle.save_pretrained(folder)
    (template := folder.parent / "joined.jinja").write_text(
        "{% for each in messages %}{{ each.content }}{% endfor %}"
    )
    arguments = TINY | {"model": str(folder), "chat_template": str(template)}
    arguments["database_url"] = f"sqlite:///{folder.parent}/queue.db"
    pool = ModelPool(settings := load_settings(arguments))
    with (
        serving_models(LocalServices(settings).registry(pool)) as url,
        httpx.Client(base_url=url, timeout=60, trust_env=False) as http,
    ):
        rig = Rig(http, oracle, tokenizer, pool, arguments)
        assert rig.generate() == SAID
        yield rig
    pool.stop()


# What a reply may be asked to have, beyond the text of `generate`.


def is_text(text):
    return lambda rig, route, reply: text_of(route, reply) == text


def varies(rig, route, reply):
    return text_of(route, reply) not in (SAID, rig.text(route, SAMPLED | {"seed": 2}))


def has_top_two(temperature):
    def check(rig, route, reply):
        found = reply.json()["choices"][0]["logprobs"]
        top = found["top_logprobs"][0].values() if route == COMPLETE else found["content"][0]["top_logprobs"]
        top = sorted((each if route == COMPLETE else each["logprob"] for each in top), reverse=True)
        expected = (rig.logprobs(rig.tokenizer.encode(PROMPT))[-1] / temperature).log_softmax(-1)
        return top[:2] == close_to(expected.topk(2).values.tolist())

    return check


def is_unpadded(rig, route, reply):
    ids = torch.tensor([[PAD, *rig.tokenizer.encode(PROMPT)]])
    (whole,) = rig.oracle.generate(ids, attention_mask=(ids != PAD).long(), **GREEDY)
    return text_of(route, reply) == rig.tokenizer.decode(whole[-NEW:])


def has_ids(rig, route, reply):
    return reply.json()["choices"][0]["token_ids"] == rig.tokenizer.encode(SAID)


def streams(rig, route, reply):
    return "event-stream" in reply.headers["content-type"] and text_of(route, reply) == SAID


def streams_the_prompts_logprobs(rig, route, reply):
    ids, first = rig.tokenizer.encode(PROMPT), json.loads(reply.text.split("\n\n")[0][6:])["choices"][0]
    expected = rig.logprobs(ids)[range(len(ids) - 1), ids[1:]].tolist()
    return first["logprobs"]["token_logprobs"][1 : len(ids)] == close_to(expected)


def has_forwards_defaults(rig, route, reply):
    unset = dict.fromkeys((*GREEDY, "return_full_text"))
    return text_of(route, reply) == rig.text(FORWARD, unset | {"seed": 1})


def scores(key):
    return lambda rig, route, reply: f'"{key}":' in reply.text


def has_states(given, layer, pool):
    def check(rig, route, reply):
        expected = pool(oracle_states(rig.oracle, rig.tokenizer.encode(given))[layer])
        return relative_error(reply.json()[0], expected) < 1e-4

    return check


class Row(NamedTuple):
    routes: tuple[str, ...]
    sent: dict[str, Any]  # which is refused
    says: str
    then: dict[str, Any]  # what the advice leads to
    wanted: Any = None  # the arguments of `generate`, or a check of the reply; by default, `then`
    at: str | None = None  # where the advice leads to another route


def each_of(routes, names, value, *rest, **more):
    return [Row(routes, {name: value}, *rest, **more) for name in names.split()]


def renamed(routes, old, new, value, wanted=None):
    return Row(routes, {old: value}, f"Use {new}", {new: value}, wanted)


STOP, KEEP = SAID[3:5], {"include_stop_str_in_output": True}
BIASED = {"logit_bias": {ID["z"]: 5.0}}, {"sequence_bias": [[[ID["z"]], 5.0]]}
RUN = [ID[letter] for letter in STOP]
WITH_DOG = {"structured_outputs": {"regex": ".dog"}}, lambda rig, route, reply: "dog" in text_of(route, reply)
AS_JSON = {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": 7}}}}, is_text("7")
BEAMS, TOP_TWO = {"num_beams": 3}, {"logprobs": True, "top_logprobs": 2}
PROCESSED = SAMPLED | {"logprobs_mode": "processed_logprobs"}
FORWARDS_DEFAULTS = {"echo": True, "temperature": 0.7, "top_k": 50, "max_tokens": 256}
# A value that changes nothing, for each option whose default cannot be sent.
NEUTRAL = {"logit_bias": {}, "allowed_token_ids": list(range(SIZE)), "eos_token_id": END, "pad_token_id": PAD}
NEUTRAL |= {"logprobs": 0, "prompt_logprobs": 0}
OTHER_OPTIONS = {
    name: NEUTRAL.get(name, OPTIONS[ALIASES.get(name, name)].default)
    for name in (*OPTIONS, *ALIASES)
    if name not in (*TgiParameters.model_fields, "max_tokens", "max_length", "truncate_prompt_tokens")
}

# fmt: off
ROWS = [
    # Other names for the same thing.
    renamed(OURS, "beam_width", "num_beams", 3),
    renamed(OURS, "repeat_penalty", "repetition_penalty", 3.0),
    *(
        Row(routes, {old: 3}, f"Use {new}", NO_LENGTH | {new: 3}, {"max_new_tokens": 3})
        for routes, old, new in (
            (OURS, "n_predict", "max_tokens"),
            ((COMPLETE, QUEUE), "max_completion_tokens", "max_tokens"),
            ((FORWARD, TGI), "max_tokens", "max_new_tokens"),
        )
    ),
    Row((FORWARD,), {"min_tokens": 3}, "Use min_new_tokens", {"min_new_tokens": 3, "eos_token_id": FIRST}),
    renamed(
        (FORWARD,), "n", "num_return_sequences", 2, lambda rig, _, reply: len(reply.json()["output"]) == 2
    ),
    *each_of((COMPLETE,), "inputs input text", "dog", "Use prompt", {"given": "dog"}),
    *each_of((QUEUE,), "inputs input", "dog", "Use text", {"given": "dog"}),
    Row((QUEUE,), {"prompt": "dog"}, "should be called text", {"given": "dog"}),
    Row((COMPLETE,), {"input_ids": [[70, 71]]}, "Use prompt", {"given": [[70, 71]]}, {"given": [70, 71]}),
    Row((QUEUE,), {"input_ids": [70, 71]}, "the prompt of /v1/completions", {"given": [70, 71]}, at=COMPLETE),
    Row((COMPLETE, QUEUE), {"messages": CONVERSATION}, "/v1/chat/completions", {}, at=CHAT),
    Row((CHAT,), {"prompt": "dog"}, "Use messages", {"given": "dog"}),
    Row((CHAT,), {"system": "dog"}, "the role system", {"messages": WITH_SYSTEM}, {"given": "dog" + PROMPT}),
    Row((TGI,), {"truncate_prompt_tokens": 2}, "Use truncate.", {"truncate": 2}, {"given": PROMPT[-2:]}),
    Row((TGI,), {"max_length": 9}, "does not count the prompt", {"max_new_tokens": 9 - len(PROMPT)},
        NO_LENGTH | {"max_length": 9}),
    *(
        Row((TGI,), {name: value}, "/v1/completions, which samples unless do_sample is false", {name: value},
            is_text(SAID), COMPLETE)
        for name, value in OTHER_OPTIONS.items()
    ),
    *each_of((FORWARD,), "generation_config generate_kwargs", BEAMS, "Put its options in parameters", BEAMS),
    # Fields that can be left out.
    Row(OURS, {"attention_mask": [0, 1, 1, 1, 1, 1]}, "Take the padding out", {}, is_unpadded),
    *each_of(OURS, "use_cache return_dict_in_generate", False, "Leave it out", {}, {"use_cache": False}),
    Row(OURS, {"guided_decoding_backend": "x"}, "Leave it out", {"guided_choice": ["a"]}, is_text("a")),
    Row((FORWARD,), {"num_workers": 2}, "Leave it out", {}),
    Row(ALL, {"bos_token_id": START}, "Leave it out", {}, {"bos_token_id": START}),
    Row(ALL, {"bos_token_id": 70}, "send its id as a completion's prompt", {"given": [70]}, at=COMPLETE),
    # Stops and bans.
    *each_of(OURS, "stop_strings stop_sequences", [STOP], "stop, with include_stop_str_in_output",
        {"stop": [STOP]} | KEEP, {"stop_strings": STOP}),
    Row((TGI,), {"stop_sequences": [STOP]}, "Use stop", {"stop": [STOP]}, {"stop_strings": STOP}),
    Row((FORWARD,), {"stop": STOP}, "stop_sequence, which stays", {"stop_sequence": STOP},
        {"stop_strings": STOP}),
    Row(OURS, {"stopping_criteria": []}, "The nearest is stop", {"stop": STOP}, is_text(SAID.split(STOP)[0])),
    Row(OURS, {"eos_token_id": LATER, "ignore_eos": True}, "Use stop_token_ids",
        {"stop_token_ids": LATER, "ignore_eos": True} | KEEP, {"eos_token_id": LATER}),
    Row(OURS, BIASED[1], "logit_bias for single tokens", *BIASED),
    Row((FORWARD,), BIASED[1], "logit_bias for single tokens", *BIASED, COMPLETE),
    Row(OURS, {"logits_processor": []}, "Use logit_bias", *BIASED),
    Row(OURS, {"sequence_bias": [[RUN, -1e9]]}, "can only be banned", {"bad_words_ids": [RUN]},
        {"sequence_bias": [[RUN, -math.inf]]}),
    Row(ALL, {"bad_words": [STOP]}, "with and without a space", {"bad_words_ids": [RUN, [ID[" "], *RUN]]}),
    Row(ALL, {"begin_suppress_tokens": [FIRST]}, "set min_new_tokens to 1",
        {"min_new_tokens": 1, "eos_token_id": FIRST, "max_new_tokens": 1},
        {"begin_suppress_tokens": [FIRST], "eos_token_id": FIRST, "max_new_tokens": 1}),
    Row(ALL, {"begin_suppress_tokens": [LATER]}, "only throughout", {"suppress_tokens": [LATER]}),
    # What has only a near substitute, or none.
    *each_of(
        ALL, "epsilon_cutoff eta_cutoff top_h", 0.1, "The nearest are min_p", SAMPLED | {"min_p": 1.0}, {}
    ),
    *each_of(ALL, "num_beam_groups diversity_penalty", 2, "sample in place of num_beams", SAMPLED, varies),
    Row(ALL, {"penalty_alpha": 0.6}, "There is no contrastive search", {"no_repeat_ngram_size": 1}),
    Row(ALL, {"encoder_repetition_penalty": 3.0}, "No option counts the prompt alone",
        {"repetition_penalty": 3.0}),
    Row(ALL, {"encoder_no_repeat_ngram_size": 1}, "No option counts the prompt alone",
        {"no_repeat_ngram_size": 1}),
    *each_of((CHAT,), "audio modalities", {}, "text alone", {}),
    *each_of((FORWARD,), "tools documents", [], "only the messages", {}),
    Row((CHAT,), {"chat_template": "a"}, "a setting of the server", {}),
    # Constraints.
    Row(OURS, {"force_words_ids": [RUN]}, "The nearest is a regex in structured_outputs", *WITH_DOG),
    Row((FORWARD,), {"force_words_ids": [RUN]}, "a regex in structured_outputs", *WITH_DOG, COMPLETE),
    Row(OURS, {"prefix_allowed_tokens_fn": "f"}, "structured_outputs", *WITH_DOG),
    Row(OURS, {"grammar": 'root ::= "ok"'}, 'as {"grammar": ...}',
        {"structured_outputs": {"grammar": 'root ::= "ok"'}}, is_text("ok")),
    Row(OURS, {"json_schema": {"const": 7}}, 'as {"json": ...}',
        {"structured_outputs": {"json": {"const": 7}}}, is_text("7")),
    *each_of((CHAT,), "functions function_call tools tool_choice", "f", "Use response_format", *AS_JSON),
    *each_of((MESSAGE,), "function_call tool_call_id role", "tool", "Use response_format", *AS_JSON, CHAT),
    # More in the reply.
    *each_of((COMPLETE, QUEUE), "output_logits top_logprobs", True, "Use logprobs, with a number",
        {"logprobs": 2}, has_top_two(1), COMPLETE),
    Row((FORWARD,), {"output_logits": True}, "has logprobs", {"logprobs": 2}, has_top_two(1), COMPLETE),
    Row((CHAT,), {"output_logits": True}, "true, and top_logprobs to a number", TOP_TWO, has_top_two(1)),
    Row((COMPLETE, QUEUE, FORWARD), {"output_scores": True}, 'logprobs_mode "processed_logprobs"',
        PROCESSED | {"logprobs": 2}, has_top_two(2), COMPLETE),
    Row((CHAT,), {"output_scores": True}, "a number and logprobs_mode", PROCESSED | TOP_TWO, has_top_two(2)),
    Row((COMPLETE,), {"return_full_text": True}, "Use echo", {"echo": True}, is_text(PROMPT + SAID)),
    Row((CHAT,), {"echo": True}, "Use /v1/completions", {"echo": True}, is_text(PROMPT + SAID), COMPLETE),
    Row((QUEUE,), {"return_full_text": True}, "generated_text starts with the prompt", {},
        lambda rig, _, reply: reply.json()["generated_text"] == PROMPT + SAID),
    Row((FORWARD,), {"return_type": 2}, "return_full_text to true or false", {"return_full_text": True},
        is_text(PROMPT + SAID)),
    *each_of((FORWARD,), "return_type return_tensors", 0, "has return_token_ids", {"return_token_ids": True},
        has_ids, COMPLETE),
    Row((FORWARD,), {"return_tensors": True}, "echo, temperature 0.7, top_k 50 and max_tokens 256",
        dict.fromkeys(GREEDY) | FORWARDS_DEFAULTS | {"seed": 1}, has_forwards_defaults, COMPLETE),
    Row(OPENAI, {"streamer": {}}, "Use stream", {"stream": True}, streams),
    Row((QUEUE, FORWARD), {"streamer": {}}, "/v1/completions, which has stream", {"stream": True}, streams,
        COMPLETE),
    Row((QUEUE,), {"stream": True}, "/v1/completions may have it", {"stream": True}, streams, COMPLETE),
    Row(OPENAI, {"prompt_logprobs": 0, "stream": True}, "on /v1/completions, use echo with logprobs",
        {"echo": True, "logprobs": 0, "stream": True}, streams_the_prompts_logprobs, COMPLETE),
    # Options that do not go together.
    Row(OPENAI, BEAMS | {"stream": True}, "Leave out stream", BEAMS),
    Row(ALL, BEAMS | {"do_sample": True}, "Leave out do_sample", BEAMS | {"do_sample": None}, BEAMS),
    Row(OURS, BEAMS | SAMPLED, "best_of in place of num_beams", SAMPLED | {"best_of": 3}, varies),
    Row((COMPLETE,), PROCESSED | {"logprobs": 2, "best_of": 2}, "Leave out logprobs_mode",
        SAMPLED | {"logprobs": 2, "best_of": 2}, has_top_two(1)),
    Row(OURS, BEAMS | {"best_of": 2}, "Leave one out", BEAMS),
    Row(OURS, {"stop": "a", "guided_choice": ["cat"]}, "Leave one out", {"guided_choice": ["cat"]},
        is_text("cat")),
    # Lengths.
    Row((COMPLETE, QUEUE, FORWARD), NO_LENGTH | {"max_length": 3}, "Raise it", NO_LENGTH | {"max_length": 9}),
    Row(ALL, {"min_length": 20}, "Raise max_length or", {"min_length": 20, "max_new_tokens": 15}),
    Row((COMPLETE,), {"given": LONG}, "truncate_prompt_tokens to 392",
        {"given": LONG, "truncate_prompt_tokens": 392}, {"given": LONG[-392:]}),
    Row((TGI,), {"given": LONG}, "truncate to 392", {"given": LONG, "truncate": 392}, {"given": LONG[-392:]}),
    Row((FORWARD,), {"given": LONG[:399]}, "handle_long_generation to 'hole'",
        {"given": LONG[:399], "handle_long_generation": "hole"}, {"given": LONG[7:399]}),
    Row((COMPLETE, TGI, FORWARD), {"max_new_tokens": CONTEXT}, ". Lower ", {}),
    Row((FORWARD,), {"tokenizer_encode_kwargs": {"truncation": True, "max_length": 3}},
        "Send max_new_tokens too", {"truncation": True, "max_length": 3}, {"given": PROMPT[:3]}),
    # /forward's chats.
    Row((FORWARD,), {"given": CONVERSATION, "prefix": "dog"}, "the role system", {"given": WITH_SYSTEM},
        {"given": "dog" + PROMPT}),
    *(
        Row((FORWARD,), {"given": TOO_LONG} | sent, says,
            {"given": TOO_LONG, "handle_long_generation": "hole"}, {})
        for sent, says in (
            ({}, "'hole' to drop"),
            ({"truncation": True, "max_length": 9}, "Leave out truncation and max_length"),
        )
    ),
    Row((FORWARD,), {"given": UNFINISHED}, "continue_final_message to false",
        {"given": UNFINISHED, "continue_final_message": False}, {}),
    # Scores and hidden states.
    Row((SCORE,), {"bow_correction": True}, 'set detail to "words"',
        {"bow_correction": True, "detail": "words"}, scores("words")),
    Row((SCORE,), {"top": 1, "detail": "none"}, "leave detail out", {"top": 1}, scores("top")),
    Row((SCORE,), {"separator": "-"}, "words in place of input",
        {"separator": "-", "input": None, "words": ["a", "b"]}, scores("words")),
    Row((EMBED,), {"pooling": "last"}, "set model to", {"pooling": "last", "model": "letters"},
        has_states(PROMPT, -1, lambda states: states[-1])),
    Row((EMBED,), {"given": LONG, "layer": 1}, "set truncate to true",
        {"given": LONG, "layer": 1, "truncate": True},
        has_states(LONG[:CONTEXT], 1, lambda states: states.mean(0))),
]
# fmt: on
CASES = [(route, row) for row in ROWS for route in row.routes]


@pytest.mark.parametrize(
    ("route", "row"), CASES, ids=[f"{route} {' '.join(row.sent)}" for route, row in CASES]
)
def test_following_the_advice_gives_what_was_asked_for(rig, route, row):
    refusal = rig.send(route, row.sent)
    assert refusal.is_client_error
    error = refusal.json()["error"]
    assert row.says in (error if route == TGI else error["message"])

    route = row.at or route
    reply = rig.send(route, row.then)
    assert reply.is_success, reply.text
    if callable(row.wanted):
        assert row.wanted(rig, route, reply), reply.text
    else:
        assert text_of(route, reply) == rig.generate(**row.then if row.wanted is None else row.wanted)


TEXT, MASKED, CUT = "an old cat", "a [MASK] fox", {"truncation": True, "max_length": 5}
LABELS = {"candidate_labels": ["cat", "dog"]}
USUAL = dict.fromkeys(PARAMETERS, (TEXT, {}))
USUAL |= {tasks.ZERO_SHOT: (TEXT, LABELS), tasks.MASKS: (MASKED, {}), tasks.TABLES: (tasks.TABLE, {})}
TOKENIZING = CUT | {"padding": True, "add_special_tokens": False}
# The task, the parameters that are refused, the advice, the parameters that it leads to, and any other input.
TASK_ROWS = [
    *((task, {"num_workers": 2}, "Leave it out", {}, None) for task in PARAMETERS),
    (
        tasks.CLASSES,
        {"return_all_scores": True},
        "null. The labels then come in order of score",
        {"top_k": None},
        None,
    ),
    (tasks.TOKENS, {"grouped_entities": True}, "to 'simple'", {"aggregation_strategy": "simple"}, None),
    (tasks.TOKENS, {"ignore_subwords": True}, "to 'first'", {"aggregation_strategy": "first"}, None),
    (tasks.TOKENS, {"offset_mapping": []}, "Leave it out", {}, None),
    (tasks.TOKENS, CUT, "Use stride", {"stride": 2}, tasks.LONG),
    (tasks.ZERO_SHOT, {"multi_class": True}, "Use multi_label", {"multi_label": True}, None),
    (tasks.ZERO_SHOT, {"labels": ["a", "b"]}, "Use candidate_labels", {"candidate_labels": ["a", "b"]}, None),
    (tasks.MASKS, TOKENIZING, "Put it in tokenizer_kwargs", {"tokenizer_kwargs": TOKENIZING}, None),
    (tasks.FEATURES, TOKENIZING, "Put it in tokenize_kwargs", {"tokenize_kwargs": TOKENIZING}, None),
    (tasks.FEATURES, {"return_tensors": True}, "Leave it out", {}, None),
    (tasks.TABLES, tasks.TABLE, "Put it in inputs", {}, None),
    *(
        (task, {}, "Set truncation", {"truncation": True}, tasks.LONG)
        for task in (tasks.CLASSES, tasks.FEATURES, tasks.ZERO_SHOT)
    ),
    (tasks.CLASSES, {"max_length": 40}, "Lower max_length to 32", {"max_length": 32}, tasks.LONG),
    (tasks.TOKENS, {}, "Set stride", {"stride": 2}, tasks.LONG),
    (
        tasks.MASKS,
        {},
        "truncation in tokenizer_kwargs",
        {"tokenizer_kwargs": {"truncation": True}},
        MASKED + tasks.LONG,
    ),
    (tasks.TABLES, {}, "Set truncation", {"truncation": True}, tasks.LARGE_TABLE),
]


@pytest.mark.parametrize(
    ("task", "sent", "says", "then", "other"), TASK_ROWS, ids=[f"{row[0]} {row[2]}" for row in TASK_ROWS]
)
def test_following_a_tasks_advice_gives_the_pipelines_result(served, task, sent, says, then, other):
    server, (inputs, usual) = served(task), USUAL[task]
    inputs = other or inputs
    assert says in server.reply(inputs, usual | sent).json()["error"]["message"]
    reply = server.reply(inputs, usual | then)
    assert reply.json() == {"output": close_to(server.oracle(copy.deepcopy(inputs), **usual | then))}


def advice_of(shape):
    return {(name, advice) for name, advice in shape.field_advice.items() if name not in shape.model_fields}


def below(shape):
    return {shape}.union(*map(below, shape.__subclasses__()))


def test_every_fields_advice_is_followed_on_each_route_that_gives_it():
    sent = {(route, name) for route, row in CASES for name in row.sent}
    sent |= {(task, name) for task, fields, *_ in TASK_ROWS for name in fields}
    tested = SHAPES | PARAMETERS
    assert {(route, name) for route, shape in tested.items() for name, _ in advice_of(shape)} <= sent
    assert set().union(*map(advice_of, below(Body))) <= set().union(*map(advice_of, tested.values()))


@pytest.mark.parametrize(
    ("setting", "route", "fields"),
    [
        ("max_logprobs", COMPLETE, {"logprobs": 2}),
        ("max_logprobs", CHAT, {"logprobs": True, "top_logprobs": 2}),
        ("max_logprobs", TGI, {"details": True, "top_n_tokens": 2}),
        ("max_logprob_entries", COMPLETE, {"logprobs": 0}),
        ("max_choices", COMPLETE, {"n": 2}),
        ("max_beams", FORWARD, BEAMS),
        ("max_stop_strings", COMPLETE, {"stop": ["a", "b"]}),
        ("max_stop_length", COMPLETE, {"stop": "ab"}),
        ("max_stop_token_ids", COMPLETE, {"stop_token_ids": [1, 2]}),
        ("max_logit_bias", COMPLETE, {"logit_bias": {1: 1, 2: 1}}),
        ("max_listed_tokens", COMPLETE, {"suppress_tokens": [1, 2]}),
        ("max_grammar_bytes", COMPLETE, {"guided_regex": "ab"}),
        ("max_body_bytes", COMPLETE, {}),
        ("max_messages", CHAT, {"messages": CONVERSATION * 2}),
        ("max_texts", SCORE, {"given": ["a", "b"]}),
        ("max_computed_tokens", FORWARD, {}),
        ("max_detailed_tokens", SCORE, {"detail": "tokens"}),
        ("max_hidden_values", EMBED, {"layer": 1}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_limit_names_the_setting_that_raises_it(rig, setting, route, fields):
    http = TestClient(app_of(load_settings(rig.arguments | {setting: 1}), rig.pool))
    refusal = rig._replace(http=http).send(route, fields)
    assert refusal.is_client_error
    assert re.search(rf"(the setting|raise) {setting}\b", refusal.text)
    assert rig.send(route, fields).is_success


def test_advice_for_python_names_a_method_that_does_it(llm, oracle, tokenizer):
    for sent, says in (
        ({"streamer": object()}, r"llm\.stream\(prompt\)"),
        ({"messages": CONVERSATION}, r"llm\.chat"),
        ({"output_logits": True}, r"LLM\.logits"),
    ):
        with pytest.raises(InvalidRequest, match=says):
            llm.generate(PROMPT, **sent)
    assert "".join(llm.stream(PROMPT, **GREEDY)) == llm.generate(PROMPT, **GREEDY)[0].text
    with pytest.raises(InvalidRequest, match="leave it out, for a whole reply"):
        llm.chat(CONVERSATION, stream=True)
    for name, says in (("token_type_ids", "return_token_type_ids=False"), ("position_ids", "Leave them out")):
        with pytest.raises(InvalidRequest, match=says):
            llm.generate(tokenizer(PROMPT) | {name: [0]})
    assert llm.generate(tokenizer(PROMPT, return_token_type_ids=False), **GREEDY) == llm.generate(
        PROMPT, **GREEDY
    )
    assert llm.chat(messages=CONVERSATION, guided_choice=["a"])[0].text == "a"
    expected = oracle_logits(oracle, tokenizer.encode(PROMPT))[-1].numpy()
    assert relative_error(llm.logits(PROMPT)[0], expected) < 1e-4


def test_an_llm_takes_the_setting_that_its_refusal_names(folder, llm):
    with pytest.raises(
        InvalidRequest, match=r"logprobs is 100, and the limit is 20 \(the setting max_logprobs\)"
    ):
        llm.generate("a", logprobs=100)
    with LLM(folder, max_logprobs=100, **TINY) as raised:
        assert len(raised.generate("a", logprobs=100, temperature=0)[0].logprobs.top_logprobs[0]) == 100
    assert local_settings({"max_choices": 2 * MAX_CHOICES}).max_choices == 2 * MAX_CHOICES
