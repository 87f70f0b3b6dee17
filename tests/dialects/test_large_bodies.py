"""Large bodies are refused before they are read whole, unless they are within every limit."""

import asyncio
import json
import threading

import openai
import pytest

from gpt2_serve.api.queue.files import check_upload
from gpt2_serve.api.replies import MESSAGE_BYTES, long_json_reply, with_lists
from gpt2_serve.settings import load_settings
from gpt2_serve.text.encoding import TextEncoder
from tests.loopback import wait_for

pytestmark = pytest.mark.tiny

CROWD = "[" + "[]," * 600_000 + "[]]"
UNBROKEN = "a" * 200_000


def post(http, path, body):
    return http.post(path, content=json.dumps(body, separators=(",", ":")).replace('"@"', CROWD))


def said(content, **more):
    return {"messages": [{"role": "user", "content": content, **more}], "max_tokens": 0}


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/v1/completions", {"prompt": "@"}, None),
        ("/v1/chat/completions", said("@"), None),
        ("/score", {"words": "@"}, None),
        ("/forward", {"inputs": "@"}, None),
        ("/v1/chat/completions", {"messages": [{}] * 10_001}, "messages"),
        ("/v1/completions", {"logit_bias": dict.fromkeys(map(str, range(10_001)), "")}, "logit_bias"),
        ("/detokenize", {"tokens": [10097] * 262_145}, "tokens"),  # each has 64 dashes
    ],
    ids=lambda value: str(value)[:20],
)
def test_too_many_values_are_refused(http, path, body, param):
    error = post(http, path, body).json()["error"]
    assert (error["code"], error["param"]) == ("limit_exceeded", param)


def test_a_body_within_every_other_limit_is_taken(http):
    def prompt_of(body):
        reply = post(
            http, "/v1/chat/completions", body | {"return_token_ids": True, "truncate_prompt_tokens": 99}
        )
        return reply.json()["prompt_token_ids"]

    part = {"type": "text", "text": "a"}
    assert prompt_of(said([part | {"more": [[]]}, part], parsed=[[]])) == prompt_of(said("a\na"))
    assert prompt_of(said([part] * 70_000)) == prompt_of(said("a\n" * 99 + "a"))
    words = {"words": ["a"] * 300_000, "truncate": 2, "detail": "none"}
    assert post(http, "/score", words).json()["results"][0]["num_tokens"] == 2
    bans = {"bad_words_ids": [[1]] * 300_000, "max_tokens": 0}
    assert post(http, "/v1/completions", bans).status_code == 200


def test_a_batch_file_is_refused_by_the_line_that_has_too_many_values(client):
    line = {"body": {"prompt": "@"}, "custom_id": "a", "method": "POST", "url": "/v1/completions"}
    with pytest.raises(openai.BadRequestError, match=r"Line 1: It has 6000\d\d arrays, objects and strings"):
        client.files.create(file=json.dumps(line).replace('"@"', CROWD).encode(), purpose="batch")


def test_queued_work_that_has_both_lengths_finishes_with_max_new_tokens(client):
    body = {"prompt": "a", "max_tokens": 9, "max_new_tokens": 2, "ignore_eos": True}
    line = {"body": body, "custom_id": "a", "method": "POST", "url": "/v1/completions"}
    file = client.files.create(file=json.dumps(line).encode(), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint="/v1/completions", completion_window="24h")
    wait_for(lambda: client.batches.retrieve(batch.id).status == "completed")
    output = json.loads(client.files.content(client.batches.retrieve(batch.id).output_file_id).text)
    assert output["response"]["body"]["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": UNBROKEN}),
        ("/v1/completions", {"prompt": UNBROKEN, "truncate_prompt_tokens": 10**6}),
        ("/v1/chat/completions", said(UNBROKEN)),
        ("/generate", {"inputs": UNBROKEN}),
        ("/forward", {"inputs": UNBROKEN}),
        ("/forward", {"inputs": "a", "parameters": {"prefix": UNBROKEN}}),
        ("/embed", {"inputs": UNBROKEN, "layer": 0}),
        ("/score", {"input": UNBROKEN, "stride": 1}),
        ("/score", {"input": ["a"] * 50, "context": UNBROKEN}),
        ("/score", {"input": UNBROKEN, "top": 100}),
        ("/score", {"input": ["猫" * 1000] * 400, "detail": "tokens"}),
        ("/tokenize", {"prompt": " " * 2_100_000}),
        ("/tokenize", {"inputs": " " * 400_000}),
        ("/add_prompt", {"text": UNBROKEN, "max_tokens": 2000}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_text_far_over_a_limit_is_never_encoded(http, monkeypatch, path, body):
    monkeypatch.delattr(TextEncoder, "encode")
    reply = http.post(path, json=body)
    assert (reply.status_code, "at least" in reply.text) == (400, True)


def test_a_long_reply_is_made_as_it_is_sent():
    made = []

    def content():
        rows = ({"row": i, "cells": iter(["é" * 500] * i)} for i in range(100) if not made.append(i))
        return {"none": iter([]), "inner": {"rows": rows}, "last": [1]}

    async def sent():
        reply = await long_json_reply(content())
        assert len(made) < 50
        return [message async for message in reply.body_iterator]

    messages = asyncio.run(sent())
    assert json.loads(b"".join(messages)) == with_lists(content())
    assert max(map(len, messages)) < 1.1 * MESSAGE_BYTES


def test_the_check_of_a_file_stops_when_its_client_leaves():
    begun, sent = threading.Event(), []

    def chunks():
        for number in range(10_000):
            begun.set()
            sent.append(number)
            yield b"\n" * 100_000

    async def leave():
        check = asyncio.create_task(check_upload(chunks(), load_settings({})))
        await asyncio.to_thread(begun.wait)
        check.cancel()

    asyncio.run(leave())
    wait_for(lambda: not any(thread.name.startswith("batch-file") for thread in threading.enumerate()))
    assert len(sent) < 10_000
