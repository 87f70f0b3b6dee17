"""Chat completions: templates against transformers', and what is dropped to fit."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from gpt2_serve import LLM, InvalidRequest, ServeError, StartupError, model_files
from gpt2_serve.chat_template import render
from tests.generation.conftest import CONTEXT, PAD, TINY
from tests.streams import events

TEMPLATE = """\
{{ bos_token }}{{ unk_token }}{% set seen = namespace(turns=0) %}
{% for message in messages %}
    {% if message.content == "skip" %}{% continue %}{% endif %}
    {% if message.content == "refuse" %}{{ raise_exception("Not that") }}{% endif %}
    {% set seen.turns = seen.turns + 1 %}
    {% generation %}<{{ message['role'] }}>{{ message | tojson }}{{ eos_token }}{% endgeneration %}

{% endfor %}
{% if add_generation_prompt and tools is none %}{{ seen.turns }}{{ strftime_now("%Y") }}:{% endif %}
"""
HI = [{"role": "user", "content": "Hi"}]


def conversation(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]


def prompt_of(llm, tokenizer, messages, **options):
    (choice,) = llm.chat(messages, return_token_ids=True, **options)
    return tokenizer.decode(choice.prompt_token_ids)


def chat(http, **body):
    return http.post("/v1/chat/completions", json={"messages": HI} | body)


@pytest.mark.parametrize(
    "files",
    [
        {"chat_template.jinja": TEMPLATE, "tokenizer_config.json": {"chat_template": "outdated"}},
        {"tokenizer_config.json": {"chat_template": TEMPLATE}},
        {"tokenizer_config.json": {"chat_template": [{"name": "default", "template": TEMPLATE}]}},
    ],
    ids=["in its file", "in the config", "one of several"],
)
def test_a_tokenizers_template_is_rendered_as_transformers_renders_it(variant, files):
    folder = variant(files)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    messages = conversation("é<🙂> {{ 7 * 7 }}", "skip", " a\n")
    with LLM(folder, **TINY) as llm:
        expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        assert prompt_of(llm, tokenizer, messages) == expected
        with pytest.raises(InvalidRequest, match=r"messages\[1\]: .* refuses these messages: 'Not that'"):
            llm.chat([HI, conversation("refuse")])


def test_the_setting_wins_over_the_tokenizers_template(variant, tokenizer, tmp_path):
    folder = variant({"chat_template.jinja": "{% broken"})
    (tmp_path / "mine.jinja").write_bytes(b"\xef\xbb\xbf{{ messages[-1].content }}\r\n>\r\n")
    with LLM(folder, **TINY) as llm, pytest.raises(InvalidRequest, match="setting chat_template"):
        llm.chat(HI)
    with LLM(folder, chat_template=tmp_path / "mine.jinja", **TINY) as llm:
        assert prompt_of(llm, tokenizer, HI) == "Hi\n>"
    with LLM(folder, chat_template="DialoGPT", **TINY) as llm:
        assert prompt_of(llm, tokenizer, conversation("a", "b")) == "a<|endoftext|>b<|endoftext|>"
    with pytest.raises(StartupError, match="line 1"):
        LLM(folder, chat_template=folder / "chat_template.jinja", **TINY)
    with pytest.raises(StartupError, match="must be dialogpt, or a Jinja file"):
        LLM(folder, chat_template="chatml", **TINY)


def test_a_template_that_cannot_be_fetched_fails_chat_alone(folder, monkeypatch):
    def offline(source, revision, patterns, role="model"):
        if "chat_template.jinja" in patterns:
            raise StartupError("the hub is down")
        return folder

    monkeypatch.setattr(model_files, "fetch", offline)
    with LLM(folder, **TINY) as llm:
        assert llm.generate("a")
        with pytest.raises(ServeError, match="template is missing, since the hub is down"):
            llm.chat(HI)


@pytest.mark.parametrize("source", ["{{ ''.__class__.__mro__ }}", "{{ messages.append(1) }}"])
def test_a_template_runs_in_a_sandbox(source):
    with pytest.raises(InvalidRequest, match="SecurityError"):
        render(source, {}, [])


def test_with_no_template_it_is_a_transcript_that_stops_before_the_next_speaker(llm, tokenizer):
    parts = [{"type": "text", "text": "c"}, {"type": "text", "text": "d"}]
    messages = [{"role": "developer", "content": "Be kind."}, *conversation("a", "b", parts)]
    assert prompt_of(llm, tokenizer, messages) == "Be kind.\n\nUser: a\nAssistant: b\nUser: c\nd\nAssistant:"

    said = tokenizer.encode(": ok\nUser:")  # each token may only be followed by the next
    only_next = [[a, b] for a, wanted in pairwise(said) for b in said if b != wanted]
    (choice,) = llm.chat(HI, allowed_token_ids=said, bad_words_ids=only_next)
    assert (choice.text, choice.finish_reason) == ("ok", "stop")


@settings(max_examples=25)
@given(
    lengths=st.lists(st.integers(0, 90), min_size=1, max_size=41).filter(lambda turns: len(turns) % 2),
    max_tokens=st.sampled_from([None, 1, 200]),
)
def test_the_fewest_oldest_turns_are_dropped_and_never_the_system_message(
    llm, tokenizer, lengths, max_tokens
):
    turns = conversation(*("x" * length for length in lengths))

    def transcript(dropped):
        lines = "".join(f"{turn['role'].title()}: {turn['content']}\n" for turn in turns[dropped:])
        return f"Rules\n\n{lines}Assistant:"

    room = CONTEXT - (max_tokens or 64)
    dropped = next(count for count in range(0, len(turns), 2) if len(transcript(count)) <= room)
    options = {"max_tokens": max_tokens, "return_token_ids": True, "allowed_token_ids": [PAD]}
    (choice,) = llm.chat([{"role": "system", "content": "Rules"}, *turns], **options)
    assert (choice.dropped_messages, tokenizer.decode(choice.prompt_token_ids)) == (
        dropped,
        transcript(dropped),
    )
    assert len(choice.token_ids) == (max_tokens or min(256, CONTEXT - len(transcript(dropped))))
    assert choice.text == ""  # special tokens are skipped


def test_turns_are_dropped_to_make_room_for_min_tokens(llm):
    (choice,) = llm.chat(conversation("x" * 250, "b", "c"), min_tokens=200, return_token_ids=True)
    assert (choice.dropped_messages, len(choice.token_ids) >= 200) == (2, True)


def test_a_stream_joins_to_the_whole_reply(http):
    body = {"n": 2, "seed": 3, "max_completion_tokens": 50, "logprobs": True, "top_logprobs": 2}
    body["messages"] = conversation("x" * 400, "b", "c")
    whole = chat(http, **body).json()
    *chunks, usage = events(chat(http, **body, stream=True, stream_options={"include_usage": True}))
    assert (whole["object"], whole["dropped_messages"]) == ("chat.completion", 2)
    assert {(chunk["object"], chunk["dropped_messages"]) for chunk in chunks} == {
        ("chat.completion.chunk", 2)
    }
    assert usage["usage"]["total_tokens"] == whole["usage"]["total_tokens"]
    for choice in whole["choices"]:
        own = [part for chunk in chunks for part in chunk["choices"] if part["index"] == choice["index"]]
        assert [part["delta"].get("role") for part in own] == ["assistant"] + [None] * (len(own) - 1)
        assert "".join(part["delta"]["content"] for part in own) == choice["message"]["content"]
        assert [entry for part in own for entry in part["logprobs"]["content"]] == choice["logprobs"][
            "content"
        ]


def test_the_bytes_of_log_probabilities_spell_the_text(http):
    (choice,) = chat(http, guided_choice=[" é🙂"], logprobs=True, top_logprobs=3).json()["choices"]
    *entries, end = choice["logprobs"]["content"]
    assert (
        bytes(b for entry in entries for b in entry["bytes"]).decode()
        == choice["message"]["content"]
        == " é🙂"
    )
    assert (end["token"], len(end["top_logprobs"])) == ("<|endoftext|>", 3)


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"tools": [{"type": "function"}], "tool_choice": "auto"}, "tool_choice should be left out"),
        ({"functions": [{}]}, "cannot call tools"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "cannot call tools"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "'image_url'"),
        ({"messages": [{"role": "user"}]}, "'messages.0.content' is required"),
        ({"messages": []}, "messages"),
        ({"messages": HI * 10_001}, "the limit is 10000"),
        ({"messages": conversation("a", "b", "x" * 500)}, "the last turn and any system messages take 517"),
        ({"max_tokens": CONTEXT}, f"max_tokens is {CONTEXT}"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, "disagree"),
        ({"max_tokens": 2, "max_new_tokens": 3}, "max_new_tokens (3) and max_tokens (2) disagree"),
        ({"top_logprobs": 21, "logprobs": True}, "top_logprobs is 21"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"prompt": "a"}, "Use messages"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_refusal_names_its_cause(http, body, named):
    reply = chat(http, **body)
    assert reply.status_code == 400
    assert named in reply.json()["error"]["message"]


def test_python_takes_one_conversation_or_many_and_has_the_routes_text(llm, http):
    conversations = [HI, conversation("a", "b", "c")]
    expected = [chat(http, messages=each, seed=1, n=2).json()["choices"] for each in conversations]
    choices = llm.chat(iter(conversations), seed=1, n=2)
    assert [choice.index for choice in choices] == [0, 1, 2, 3]
    assert [choice.text for choice in choices] == [c["message"]["content"] for both in expected for c in both]
    for wrong in ("Hello", [], HI[0], ["Hello"]):
        with pytest.raises(InvalidRequest, match="should be a list of messages"):
            llm.chat(wrong)
