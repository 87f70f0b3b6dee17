"""The queue, /forward, TGI's routes and the command line."""

import json

import httpx
import pytest
import torch
from transformers import GPT2LMHeadModel

from gpt2_serve.core.runtime import LocalServices
from gpt2_serve.services.generator.model_pool import ModelPool
from gpt2_serve.settings import load_settings
from tests.cli.running import failure, invoke, json_rows
from tests.generation.conftest import PAD, TINY
from tests.jobs.scripted import jsonl
from tests.loopback import wait_for
from tests.rig import serving_models

BEAMS = {"num_beams": 3, "max_length": 12, "no_repeat_ngram_size": 2, "early_stopping": True}


@pytest.fixture
def serve(tmp_path, request):
    def start(folder, **args):
        args |= {"model": str(folder), "database_url": f"sqlite:///{tmp_path}/queue.db"}
        pool = ModelPool(settings := load_settings(TINY | args))
        request.addfinalizer(pool.stop)
        server = serving_models(LocalServices(settings).registry(pool))
        client = httpx.Client(base_url=server.__enter__(), timeout=60, trust_env=False)
        request.addfinalizer(lambda: client.close() or server.__exit__(None, None, None))
        return client

    return start


def queued(http, **body):
    location = http.post("/add_prompt/", json={"text": "a"} | body).raise_for_status().headers["Location"]
    return http.get(location, params={"wait": 60}).json()["completion"]


def test_the_queue_takes_the_options_and_refuses_a_bad_grammar_at_once(serve, folder, llm):
    http = serve(folder)
    for options in (BEAMS, {"do_sample": True, "seed": 1, "max_tokens": 9}, {"guided_choice": ["b"]}):
        assert queued(http, **options) == llm.generate("a", skip_special_tokens=True, **options)[0].text
    assert "unclosed group" in http.post("/add_prompt/", json={"text": "a", "guided_regex": "("}).text
    assert http.post("/add_prompt/", json={"text": "a", "num_return_sequences": 2}).status_code == 400


def test_a_batch_may_hold_chats(serve, folder, llm):
    http, messages = serve(folder), [{"role": "user", "content": "Hi"}]
    bodies = [{"messages": messages, "seed": 1}, {"messages": messages, "tools": [{}]}]
    upload = {"file": ("in.jsonl", jsonl(bodies, "/v1/chat/completions"))}
    file = http.post("/v1/files", data={"purpose": "batch"}, files=upload).json()
    made = http.post("/v1/batches", json={"input_file_id": file["id"], "endpoint": "/v1/chat/completions"})
    batch = wait_for(lambda: (b := http.get(f"/v1/batches/{made.json()['id']}").json())["completed_at"] and b)
    assert batch["request_counts"] == {"total": 2, "completed": 1, "failed": 1}
    reply = http.get(f"/v1/files/{batch['output_file_id']}/content").json()["response"]["body"]
    assert reply["choices"][0]["message"]["content"] == llm.chat(messages, seed=1)[0].text


@pytest.mark.parametrize(
    "defaults",
    [BEAMS, {"do_sample": True, "top_k": 1, "max_new_tokens": 7, "repetition_penalty": 2}],
    ids=str,
)
def test_the_checkpoints_defaults_reach_the_queue_and_the_command_line(serve, variant, llm, defaults):
    http = serve(variant({"generation_config.json": defaults}), generation_config="model")
    assert queued(http) == llm.generate("a", skip_special_tokens=True, **defaults)[0].text
    lengths = {"max_length": None, "max_new_tokens": 5}
    shown = invoke(str(http.base_url), "generate", "a", "--max-tokens", 5).stdout_bytes.decode()
    assert shown == llm.generate("a", **defaults | lengths)[0].text + "\n"


def test_a_fine_tunes_padding_is_skipped_where_the_original_routes_skip_it(serve, variant):
    folder = variant({})
    model = GPT2LMHeadModel.from_pretrained(folder)
    with torch.no_grad():  # so that it says nothing else
        model.transformer.ln_f.bias += 300 * model.transformer.wte.weight[PAD]
    model.save_pretrained(folder)
    http = serve(folder)
    reply = http.post("/v1/completions", json={"prompt": "a", "max_tokens": 2})
    assert reply.json()["choices"][0]["text"] == "<|pad|><|pad|>"
    assert queued(http) == ""
    assert http.post("/forward", json={"inputs": "a"}).json()["output"] == [{"generated_text": "a"}]
    reply = http.post("/generate", json={"inputs": "a", "parameters": {"details": True}}).json()
    token = reply["details"]["tokens"][0]
    assert (reply["generated_text"], token["text"], token["special"]) == ("", "<|pad|>", True)


def test_the_command_line_has_the_options_of_a_script(serve, folder, llm, tmp_path):
    url = str(serve(folder).base_url)
    flags = (
        "--num-beams 3 --num-return-sequences 2 --max-length 12 --min-new-tokens 4 --no-do-sample "
        "--early-stopping True --bad-words-ids [[1,2],[3]] --bad-words-ids 4,5 --eos-token-id 6,7 "
        "--format jsonl"
    )
    options = {"num_beams": 3, "n": 2, "max_length": 12, "min_tokens": 4, "early_stopping": True}
    expected = llm.generate("a", **options, bad_words_ids=[[1, 2], [3], [4, 5]], eos_token_id=[6, 7])
    rows = json_rows(invoke(url, "generate", "a", *flags.split()).stdout_bytes)
    assert [row["completion"] for row in rows] == [choice.text for choice in expected]

    (tmp_path / "schema.json").write_text(json.dumps({"const": [1]}), "utf-16")
    (tmp_path / "grammar.lark").write_bytes(b'\xef\xbb\xbfstart: one\r\none: "[1]"\r\n')
    for flag, value in (
        ("--choice", "[1]"),
        ("--regex", r"\[1\]"),
        ("--json-schema", '{"const": [1]}'),
        ("--json-schema", tmp_path / "schema.json"),
        ("--grammar", tmp_path / "grammar.lark"),
    ):
        assert invoke(url, "generate", "a", flag, value).stdout == "[1]\n"
    assert "not valid JSON" in failure(invoke(url, "generate", "a", "--json-schema", "{"))
    assert invoke(url, "generate", "a", "--suppress-tokens", "cat").exit_code == 2


@pytest.mark.parametrize("extra", [{}, {"num_beams": 2}], ids=str)
def test_a_conversation_in_the_terminal_remembers_its_turns(serve, folder, llm, extra):
    options, messages, expected = (
        {"seed": 1, "max_tokens": 6} | extra,
        [{"role": "system", "content": "S"}],
        "",
    )
    for line in ("Hi", "And?"):
        messages.append({"role": "user", "content": line})
        messages.append({"role": "assistant", "content": llm.chat(messages, **options)[0].text})
        expected += messages[-1]["content"] + "\n"
    flags = ["--chat", "--system", "S", *(f"--{name.replace('_', '-')}={v}" for name, v in options.items())]
    url = str(serve(folder).base_url)
    for place in ([], ["--local", "--model", folder, "--precision", "float32", "--device", "cpu"]):
        assert (
            invoke(url, "generate", "Hi", *flags, *place, stdin="\nAnd?\n").stdout_bytes.decode() == expected
        )


@pytest.mark.parametrize("extra", [[], ["--num-beams=2"]], ids=["streamed", "whole"])
def test_a_chat_says_once_that_turns_were_dropped(serve, folder, extra):
    url = str(serve(folder).base_url)
    for place in ([], ["--local", "--model", folder]):
        for turns, notes in ((1, 0), (30, 1)):
            flags = ["--chat", "--max-tokens=4", *extra, *place]
            result = invoke(url, "generate", *flags, stdin="And what then?\n" * turns)
            assert (result.exit_code, result.stderr.count("oldest turns are left out")) == (0, notes)
