"""The deployments that start at their first request: a real pipeline, and an embedder."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import ray
import transformers
from ray import serve

from tests.faults.conftest import NER
from tests.loopback import wait_for
from tests.services.hosted.test_task import close_to


def embedder_stats():
    return serve.get_deployment_handle("Embedder", "gpt2").stats.remote().result()


def test_forward_runs_the_pipeline_and_a_bad_input_fails_alone(http):
    inputs = ["Ada lives in Paris.", ["Tom works in Berlin.", "http://127.0.0.1/a.png"], "a " * 600]
    with ThreadPoolExecutor(3) as pool:
        replies = pool.map(lambda given: http.post("/forward", json={"inputs": given}), inputs)
        oracle = transformers.pipeline("ner", NER, device="cpu")
        one, several, too_long = replies
    assert one.json() == {"output": close_to(oracle(inputs[0]))}
    assert several.json() == {"output": close_to(oracle(inputs[1]))}
    assert (too_long.status_code, too_long.json()["error"]["code"]) == (400, "context_length_exceeded")
    assert http.get("/").json()["infos"]["id2label"]["3"] == "B-PER"


def test_an_embedder_names_its_missing_model_tries_again_and_survives_its_death(cluster, http):
    late_folder = cluster.encoder_folder
    for replica in cluster.replicas("Embedder"):  # which an earlier test has made load the model
        ray.kill(replica)
        wait_for(lambda killed=replica: killed not in cluster.replicas("Embedder"))
    hidden = late_folder.rename(late_folder.with_name("hidden"))
    try:
        reply = http.post(
            "/embed", json={"inputs": "a", "pooling": "mean"}, headers={"Cache-Control": "no-store"}
        )
    finally:
        hidden.rename(late_folder)
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "model_unavailable")
    assert str(late_folder) in reply.json()["error"]["message"]

    reply = http.post("/v1/embeddings", json={"input": "a", "model": "late"})
    assert reply.status_code == 400
    assert "late has no pooler weights" in reply.json()["error"]["message"]

    body = {"inputs": [f"{i} " + "word " * 55 for i in range(2000)], "pooling": "mean"}
    sample = http.post("/embed", json=body | {"inputs": body["inputs"][-3:]}).json()
    before = embedder_stats()
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(http.post, "/embed", json=body, headers={"Cache-Control": "no-store"})
        wait_for(lambda: embedder_stats()["texts"] > before["texts"])
        os.kill(before["pid"], signal.SIGKILL)
        assert answer.result().json()[-3:] == sample
    after = embedder_stats()
    assert (after["pid"] != before["pid"], after["texts"]) == (True, 2000)
