"""The graph under load, and with its parts killed."""

import contextlib
import json
import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
import ray
from ray import serve

from gpt2_serve.engine.sequence import Priority
from tests.cli.running import COMMAND
from tests.faults.conftest import KEY, QUICK_SCALING
from tests.loopback import wait_for

SAMPLED = {"prompt": "a b c", "max_tokens": 400, "ignore_eos": True, "n": 2, "seed": 3, "top_p": 0.9}
SAMPLED |= {"logprobs": 1, "echo": True, "stop": ["the end of", " and so"], "frequency_penalty": 0.1}
GREEDY = {"prompt": ["a", "b c"], "max_tokens": 600, "ignore_eos": True, "temperature": 0}
GREEDY |= {"repetition_penalty": 1.3, "logprobs": 0}
BEAMS = {"prompt": "a", "num_beams": 3, "n": 2, "max_tokens": 200, "guided_regex": "[a-z]{9999}"}


def read_stream(cluster, body, after_first=lambda: None):
    """Returns each choice's text, log-probabilities and reason, or else the error that ended the stream."""
    choices = {}
    body, headers = body | {"stream": True}, {"Cache-Control": "no-store"}
    with cluster.http.stream("POST", "/v1/completions", json=body, headers=headers) as reply:
        events = (json.loads(line[5:]) for line in reply.raise_for_status().iter_lines() if "{" in line)
        for i, event in enumerate(events):
            if "error" in event:
                return event["error"]
            (choice,) = event["choices"]
            text, logprobs, _ = choices.get(choice["index"], ("", [], None))
            logprobs += zip(*choice["logprobs"].values(), strict=True)
            choices[choice["index"]] = text + choice["text"], logprobs, choice["finish_reason"]
            if not i:
                after_first()
    return choices


def inside(replica, function):
    return ray.get(replica.__ray_call__.remote(lambda _: function()))


def with_pool(replica, function):
    return inside(replica, lambda: function(serve.get_replica_context().servable_object._pool))


def with_engine(replica, function):
    return with_pool(replica, lambda pool: function(pool.default.engine))


def slow_down(replica):
    def dawdle(engine):
        engine.step = lambda: time.sleep(0.05) or type(engine).step(engine)

    with_engine(replica, dawdle)


def scale_up(cluster, first):
    """Waits for a second generator. The first dawdles meanwhile, and leaves the cores to its start."""
    slow_down(first)
    try:
        cluster.settle(generators=2)
    finally:
        with_engine(first, lambda engine: delattr(engine, "step"))


def is_busy(replica):
    return ray.get(replica.get_num_ongoing_requests.remote()) > 0


def running_rows(replica):
    return is_busy(replica) and with_engine(replica, lambda engine: engine.scheduler.num_running)


def runs_a_stream(replica):
    """A cancelled batch's rows may run a little longer, and do not count."""
    return with_engine(replica, lambda engine: engine.scheduler._admission.common[Priority.LIVE].num_rows)


def node_of(replica):
    return inside(replica, lambda: ray.get_runtime_context().get_node_id())


def deaths_seen(cluster):
    return cluster.log_of("Ingress").count("resumed")


@contextlib.contextmanager
def clients(cluster, count, expected):
    """Each client reads up to 200 streams, and checks every one. Yields their stop switches."""
    stops = [threading.Event() for _ in range(count)]

    def client(stop):
        for _ in range(200):
            assert read_stream(cluster, GREEDY) == expected
            if stop.is_set():
                return

    with ThreadPoolExecutor(count) as pool:
        running = [pool.submit(client, stop) for stop in stops]
        try:
            yield stops
        finally:
            for stop in stops:
                stop.set()
        for each in running:
            each.result()


@pytest.fixture(scope="module")
def undisturbed(started):
    started.restore()
    return [read_stream(started, body) for body in (SAMPLED, GREEDY)]


def check_that_a_hot_model_spreads(cluster):
    def ask(_):
        body, headers = {"model": "other", "temperature": 0}, {"Cache-Control": "no-store"}
        reply = cluster.http.post("/v1/completions", json=body, headers=headers).raise_for_status().json()
        return reply["model"], reply["system_fingerprint"], reply["choices"][0]["text"]

    def has_served(replica):
        return with_pool(replica, lambda pool: pool.served("other").figures().counters.generated)

    replicas, answers = cluster.replicas("Generator"), set()
    with ThreadPoolExecutor(4) as pool:
        wait_for(lambda: answers.update(pool.map(ask, range(8))) or all(map(has_served, replicas)))
    assert [name for name, _, _ in answers] == ["other"]


def test_it_scales_up_across_nodes_and_back_down_and_cuts_no_stream(cluster, undisturbed):
    (first,) = cluster.replicas("Generator")
    before = deaths_seen(cluster)
    with clients(cluster, 8, undisturbed[1]) as stops:
        scale_up(cluster, first)
        assert len(set(map(node_of, cluster.replicas("Generator")))) == 2
        for stop in stops[3:]:
            stop.set()
        check_that_a_hot_model_spreads(cluster)
        cluster.settle(generators=1)
    assert deaths_seen(cluster) - before == 0


def test_a_corpus_starts_and_uses_a_second_generator_with_too_few_calls_to_ask_for_one(cluster, tmp_path):
    (first,) = cluster.replicas("Generator")
    corpus = tmp_path / "corpus.txt"
    corpus.write_text("".join(f"{number}{' a' * 900}\n" for number in range(3000)))
    command = [COMMAND, "score", "--url", str(cluster.http.base_url), "--api-key", KEY, "--file", corpus]
    command += ["--concurrency", str(QUICK_SCALING["target_ongoing_requests"] - 1)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            scale_up(cluster, first)
            wait_for(lambda: all(map(running_rows, cluster.replicas("Generator"))))
            wait_for(lambda: cluster.http.get("/health").json()["batch_rows"] == 2 * 64)
            assert process.poll() is None
        finally:
            process.kill()


def test_requests_outlive_their_only_generator(cluster, undisturbed):
    (replica,) = cluster.replicas("Generator")
    process, before = psutil.Process(inside(replica, os.getpid)), deaths_seen(cluster)
    begun = threading.Barrier(2, action=process.kill)
    search = partial(cluster.http.post, "/v1/completions", json=BEAMS, headers={"Cache-Control": "no-store"})
    best = search().json()["choices"]
    slow_down(replica)  # so that all four requests are under way when it dies
    with ThreadPoolExecutor(4) as pool:
        whole, beams = pool.submit(cluster.http.post, "/v1/completions", json=GREEDY), pool.submit(search)
        wait_for(lambda: running_rows(replica) == 2 + 3)
        streams = [pool.submit(read_stream, cluster, body, begun.wait) for body in (SAMPLED, GREEDY)]
        wait_for(lambda: cluster.http.get("/health").status_code == 503)
        assert [stream.result() for stream in streams] == undisturbed
        texts = [choice["text"] for choice in whole.result().json()["choices"]]
    assert texts == [undisturbed[1][i][0] for i in range(2)]
    assert beams.result().json()["choices"] == best
    assert deaths_seen(cluster) - before == 4
    wait_for(lambda: cluster.http.get("/health").status_code == 200)


def test_a_stuck_engine_is_replaced_and_a_request_that_breaks_that_too_is_given_up(cluster):
    def jam(engine):
        engine.kernels.prepare = lambda batch: threading.Event().wait()

    def replacement():
        return [replica for replica in cluster.replicas("Generator") if replica != stuck]

    (stuck,) = cluster.replicas("Generator")
    before = deaths_seen(cluster)
    with ThreadPoolExecutor(1) as pool:
        slow = SAMPLED | {"n": 8, "max_tokens": 1000}
        stream = pool.submit(read_stream, cluster, slow, lambda: with_engine(stuck, jam))
        (second,) = wait_for(replacement, seconds=120)
        wait_for(lambda: cluster.states("Generator").get("RUNNING") and running_rows(second), seconds=120)
        ray.kill(second)
        assert "not tried again" in stream.result()["message"]
    assert deaths_seen(cluster) - before == 1
    assert "The engine is stuck" in cluster.log_of("Generator")


def test_a_slow_or_dead_cache_is_a_miss_and_a_dead_tokenizer_is_retried(cluster):
    def post():
        reply = cluster.http.post("/v1/completions", json=GREEDY | {"max_tokens": 2}).raise_for_status()
        return reply.headers["X-Cache"], reply.json()["choices"]

    cache, tokenizer = (
        psutil.Process(inside(cluster.replicas(n)[0], os.getpid)) for n in ("Cache", "Tokenizer")
    )
    _, choices = post()
    wait_for(lambda: post() == ("HIT", choices))
    cache.suspend()
    try:
        assert post() == ("MISS", choices)
    finally:
        cache.kill()
    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(cluster.http.post, "/tokenize", json={"prompt": " " * 10**6})
        wait_for(lambda: is_busy(cluster.replicas("Tokenizer")[0]))
        tokenizer.kill()
        assert post() == ("MISS", choices)
        assert "The number of tokens is" in busy.result().text
    assert "its Tokenizer replica died" in cluster.log_of("Ingress")
    wait_for(lambda: post() == ("HIT", choices))


def test_a_backlog_makes_it_scale_up_and_it_survives_the_loss_of_the_worker_node(cluster, undisturbed):
    (first,) = cluster.replicas("Generator")
    line = {"method": "POST", "url": "/v1/completions", "body": {"max_tokens": 1000, "ignore_eos": True}}
    lines = "\n".join(json.dumps(line | {"custom_id": str(i)}) for i in range(2000))
    file = cluster.http.post("/v1/files", data={"purpose": "batch"}, files={"file": ("a.jsonl", lines)})
    batch = cluster.http.post(
        "/v1/batches", json={"input_file_id": file.json()["id"], "endpoint": line["url"]}
    )
    scale_up(cluster, first)
    before = deaths_seen(cluster)
    with clients(cluster, 8, undisturbed[1]):
        cluster.http.post(f"/v1/batches/{batch.json()['id']}/cancel").raise_for_status()
        wait_for(lambda: cluster.http.get("/queue").json() == {"queued": 0, "running": 0})
        # After the tests above, either generator may be the worker's.
        head = ray.get_runtime_context().get_node_id()
        (doomed,) = (replica for replica in cluster.replicas("Generator") if node_of(replica) != head)
        slow_down(doomed)  # so that its streams are still under way when its node is lost
        wait_for(lambda: runs_a_stream(doomed))
        cluster.lose_worker()
        wait_for(lambda: deaths_seen(cluster) > before)
    assert read_stream(cluster, SAMPLED) == undisturbed[0]
