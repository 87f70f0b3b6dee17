"""A short request takes few calls between processes, and gets the answer that the long way gives."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse

import psutil
import ray
from ray import serve

from gpt2_serve.cluster import ray_compat
from gpt2_serve.cluster.cache_client import FEW_KEYS
from gpt2_serve.cluster.clients import FEW_TEXTS
from gpt2_serve.cluster.options import USE_GRPC
from gpt2_serve.cluster.proxy_bodies import MOST_ATTACHED_BYTES
from tests.loopback import open_request, wait_for
from tests.ray_private import counting_calls_for_bodies

BODY = json.dumps({"prompt": "a b", "max_tokens": 0}).encode()


def prompt_tokens(connection):
    """Reads the reply on a bare socket."""
    with connection:
        reply = HTTPResponse(connection)
        reply.begin()
        return json.load(reply)["usage"]["prompt_tokens"]


def test_only_a_large_or_late_body_is_fetched_from_the_proxy(graph):
    with counting_calls_for_bodies() as calls:
        assert prompt_tokens(open_request(graph.port, BODY)) == 2
        assert calls() == 0
        late = open_request(graph.port, b"", length=len(BODY))
        wait_for(calls)
        late.sendall(BODY)
        assert prompt_tokens(late) == 2
    with counting_calls_for_bodies() as calls:
        assert prompt_tokens(open_request(graph.port, BODY.ljust(MOST_ATTACHED_BYTES + 1))) == 2
        assert calls() > 0


def test_replicas_call_each_other_over_grpc(graph):
    name = next(name for name in ray.util.list_named_actors() if "#Ingress#" in name)
    assert ray.get(ray.get_actor(name).__ray_call__.remote(lambda _: os.getenv(USE_GRPC))) == "1"


def test_the_quick_status_is_serves_own(graph):
    assert ray_compat.applications() == serve.status().applications


def test_short_prompts_need_no_tokenizer_and_get_the_same_tokens(complete):
    def tokens(prompts):
        reply = complete(prompts, echo=True, max_tokens=0, logprobs=0)
        return [choice.logprobs.tokens for choice in reply.choices]

    prompts = [" é🙂 hi\n\n", "a<|endoftext|>b  c"]
    expected = tokens(prompts + ["a"] * FEW_TEXTS)[:2]
    names = [name for name in ray.util.list_named_actors() if "#Tokenizer#" in name]
    pids = ray.get([ray.get_actor(name).__ray_call__.remote(lambda _: os.getpid()) for name in names])
    try:
        for pid in pids:
            psutil.Process(pid).suspend()
        assert tokens(prompts) == expected
    finally:
        for pid in pids:
            psutil.Process(pid).resume()


def test_requests_that_share_calls_to_the_cache_each_hit_their_own_entries(http):
    def ask(number):
        count = FEW_KEYS + 1 if number == 0 else 1 + number % 3
        prompts = [[4000 + number, i] for i in range(count)]
        reply = http.post("/v1/completions", json={"prompt": prompts, "echo": True, "max_tokens": 0})
        return reply.headers["X-Cache"], reply.json()["choices"]

    with ThreadPoolExecutor(16) as pool:
        for first, again in pool.map(lambda number: (ask(number), ask(number)), range(32)):
            assert (first[0], again) == ("MISS", ("HIT", first[1]))
