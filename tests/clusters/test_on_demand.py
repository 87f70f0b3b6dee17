"""A graph with a real pipeline, and an embedding model whose folder is not there at first."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import transformers
from ray import serve

from gpt2_serve.cli.serve_config import read_serve_config
from gpt2_serve.cluster import local
from tests.loopback import ROOT, free_port, wait_for
from tests.services.hosted.encoders import save_tiny_encoder
from tests.services.hosted.test_task import NER, close_to


@pytest.fixture(scope="module")
def late_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("encoders") / "late"


@pytest.fixture(scope="module")
def http(tiny_folder, late_folder):
    port = free_port()
    config = read_serve_config(ROOT / "serve_config.yaml", None, port)
    config["applications"][0]["args"] |= {
        "model": str(tiny_folder),
        "device": "cpu",
        "embedding_model": str(late_folder),
        "task": "ner",
        "pipeline_model": NER,
    }
    with local.local_cluster(num_cpus=2, num_gpus=0) as logs:
        local.deploy(config, logs)
        deployments = serve.status().applications["gpt2"].deployments
        assert not deployments["Embedder"].replica_states
        assert not deployments["Pipeline"].replica_states
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client:
            yield client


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


def test_an_embedder_names_its_missing_model_tries_again_and_survives_its_death(http, late_folder):
    reply = http.post("/embed", json={"inputs": "a"})
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "model_unavailable")
    assert str(late_folder) in reply.json()["error"]["message"]

    shutil.move(save_tiny_encoder(late_folder.with_name("whole"), add_pooling_layer=False), late_folder)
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
