"""Each route, once, through Ray's proxy and the replicas. tests/dialects has their options and refusals."""

import re

import numpy as np
import pytest
from huggingface_hub import InferenceClient
from ray import serve

from tests.jobs.scripted import jsonl
from tests.loopback import wait_for
from tests.streams import check_stream_joins, events

ONCE, ONCE_IDS = "Once upon a time,", [7454, 2402, 257, 640, 11]
GREEDY = " the world was a"
TGI_BODY = {"inputs": ONCE, "parameters": {"max_new_tokens": 4}}
COVERED = set()


def covers(*routes):
    """Names a test's routes, as in the OpenAPI document. The `http` fixture holds it to that."""
    COVERED.update(routes)
    return pytest.mark.covers(*routes)


@pytest.fixture
def http(http, request):
    replies = []
    http.event_hooks["response"] = [replies.append]
    yield http
    served = [f"{reply.request.method} {reply.url.path}" for reply in replies if reply.is_success]
    for marker in request.node.iter_markers("covers"):
        for route in marker.args:
            assert any(re.fullmatch(re.sub(r"{\w+}", "[^/]+", route), call) for call in served), route


def upload(http, content):
    return http.post("/v1/files", data={"purpose": "batch"}, files={"file": ("in.jsonl", content)}).json()


def test_every_documented_route_has_a_test_here(http):
    paths = http.get("/openapi.json").json()["paths"]
    assert {f"{method.upper()} {path}" for path in paths for method in paths[path]} == COVERED


@covers("POST /v1/completions")
def test_the_plainest_request_works_as_curl_sends_it(http):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    reply = http.post("/v1/completions", content='{"prompt": "Once upon a time,"}', headers=form)
    assert (reply.status_code, reply.headers["X-Cache"]) == (200, "BYPASS")
    assert reply.headers["X-Request-Id"]
    assert 1 <= reply.json()["usage"]["completion_tokens"] <= 16


@covers("POST /v1/chat/completions")
def test_a_chat_is_constrained_and_a_bad_grammar_is_refused(http):
    body = {"messages": [{"role": "user", "content": "Is the sun a star?"}], "temperature": 0}
    reply = http.post("/v1/chat/completions", json=body | {"guided_choice": ["Yes", "No"]}).json()
    assert reply["choices"][0]["message"]["content"] in ("Yes", "No")
    refused = http.post("/v1/chat/completions", json=body | {"guided_regex": "(", "stream": True})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "guided_regex")


@covers("POST /forward")
def test_a_list_gives_a_list_for_each_text_and_wakes_no_pipeline(http):
    texts = ["The first thing that", ""]
    output = http.post("/forward", json={"inputs": texts}).json()["output"]
    for text, (result,) in zip(texts, output, strict=True):
        assert result["generated_text"].startswith(text)
        assert len(result["generated_text"]) > len(text) or not text
    assert not serve.status().applications["gpt2"].deployments["Pipeline"].replica_states


@covers("POST /v1/completions")
def test_a_stream_joins_to_the_whole_reply(http):
    check_stream_joins(http, {"prompt": "é🙂", "n": 2, "seed": 1, "echo": True, "logprobs": 2})


@covers("GET /health", "GET /", "GET /info", "GET /v1/models", "GET /v1/models/{model}")
def test_the_model_is_described(http):
    assert http.get("/health").json()["model"] == "openai-community/gpt2"
    assert http.get("/").json()["infos"]["n_layer"] == 12
    assert http.get("/info").json()["max_total_tokens"] == 1024
    model = http.get("/v1/models/gpt2").json()
    assert (model["max_model_len"], http.get("/v1/models").json()["data"][0]) == (1024, model)


@covers("POST /", "POST /generate", "POST /generate_stream")
def test_tgi_generates(http, origin):
    assert http.post("/", json=TGI_BODY).json() == [{"generated_text": ONCE + GREEDY}]
    assert http.post("/generate", json=TGI_BODY).json() == {"generated_text": GREEDY}
    stream = http.post("/generate_stream", json=TGI_BODY, headers={"Cache-Control": "no-store"})
    assert "".join(event["token"]["text"] for event in events(stream)) == GREEDY
    assert "".join(InferenceClient(origin).text_generation(ONCE, max_new_tokens=4, stream=True)) == GREEDY


@covers("POST /tokenize", "POST /detokenize", "GET /tokenizer_info")
def test_the_tokenizer_answers_and_its_refusal_arrives_whole(http):
    assert http.post("/tokenize", json={"text_input": ONCE, "return_ids": True}).json() == {
        "tokens": ["Once", "Ġupon", "Ġa", "Ġtime", ","],
        "tokens_ids": ONCE_IDS,
    }
    spans = http.post("/tokenize", json={"inputs": ONCE}).json()
    assert spans[1] == {"id": 2402, "text": " upon", "start": 4, "stop": 9}
    assert http.post("/detokenize", json={"tokens": ONCE_IDS}).json() == {"prompt": ONCE}
    assert http.get("/tokenizer_info").json()["eos_token"] == "<|endoftext|>"
    refusal = http.post("/detokenize", json={"tokens": [50257]})
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "tokens")


@covers("POST /score")
def test_a_score_has_the_log_probabilities_of_an_echoed_prompt(http, complete):
    (result,) = http.post("/score", json={"input": ONCE, "detail": "tokens"}).json()["results"]
    echoed = complete([50256, *ONCE_IDS], echo=True, logprobs=0, max_tokens=0).choices[0].logprobs
    assert [token["id"] for token in result["tokens"]] == ONCE_IDS
    assert [token["logprob"] for token in result["tokens"]] == pytest.approx(echoed.token_logprobs[1:])


@covers("POST /embed", "POST /v1/embeddings")
def test_the_embedder_answers_and_its_refusal_arrives_whole(http):
    texts = ["A cat sat on the mat.", "A kitten lay on the rug.", "Interest rates rose."]
    cat, kitten, rates = vectors = http.post("/embed", json={"inputs": texts}).json()
    assert np.dot(cat, kitten) > 0.4 > np.dot(cat, rates)
    data = http.post("/v1/embeddings", json={"input": texts}).json()["data"]
    assert [entry["embedding"] for entry in data] == vectors
    refusal = http.post("/embed", json={"inputs": "a " * 300})
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (400, "context_length_exceeded")


@covers(
    "POST /add_prompt",
    "GET /prompts",
    "GET /prompts/{prompt_id}",
    "DELETE /prompts/{prompt_id}",
    "GET /queue",
)
def test_a_prompt_is_queued_listed_and_deleted(http):
    location = http.post("/add_prompt", json={"text": ONCE, "max_tokens": 4}).headers["Location"]
    prompt = http.get(location, params={"wait": 60}).json()
    assert prompt["generated_text"] == ONCE + GREEDY
    assert prompt in http.get("/prompts").json()["data"]
    assert http.get("/queue").json() == {"queued": 0, "running": 0}
    assert http.delete(location).json() == {"id": prompt["id"], "deleted": True}
    assert http.get(location).status_code == 404


@covers(
    "POST /v1/files",
    "GET /v1/files",
    "GET /v1/files/{file_id}",
    "GET /v1/files/{file_id}/content",
    "DELETE /v1/files/{file_id}",
)
def test_a_file_is_stored_listed_and_deleted(http):
    content = jsonl([{"prompt": "é🙂"}])
    file = upload(http, content)
    location = f"/v1/files/{file['id']}"
    assert http.get(location).json() == file
    assert file in http.get("/v1/files").json()["data"]
    assert http.get(f"{location}/content").text == content
    assert http.delete(location).json()["deleted"] is True
    assert http.get(location).status_code == 404


@covers(
    "POST /v1/batches", "GET /v1/batches", "GET /v1/batches/{batch_id}", "POST /v1/batches/{batch_id}/cancel"
)
def test_a_batch_is_started_listed_and_cancelled(graph, http):
    file = upload(http, jsonl([{"max_tokens": 1000, "ignore_eos": True}] * 4))
    batch = http.post("/v1/batches", json={"input_file_id": file["id"], "endpoint": "/v1/completions"}).json()
    location = f"/v1/batches/{batch['id']}"
    assert batch["id"] in [each["id"] for each in http.get("/v1/batches").json()["data"]]
    http.post(f"{location}/cancel").raise_for_status()
    wait_for(lambda: http.get(location).json()["status"] == "cancelled")
    wait_for(lambda: graph.stats()["used_blocks"] == 0)
