"""What holds for every route, and for the graph's processes."""

import os
import sys
from pathlib import Path

import httpx
import psutil
import pytest
import ray
from ray import serve

from tests.loopback import wait_for


def test_health_names_the_path_in_use_and_queues_no_work(graph, http):
    steps = graph.stats()["steps"]
    health = http.get("/health").json()
    assert (health["device"], health["kernels"], health["precision"]) == ("cpu", "numba", "int16")
    assert (health["status"], health["batch_invariant"]) == ("ok", True)
    assert (health["cuda_graphs"], health["batch_rows"]) == (False, 64)
    assert graph.stats()["steps"] == steps
    logged = "".join(path.read_text() for path in (graph.logs / "serve").glob("replica_*Generator*"))
    assert "on cpu, with numba kernels in int16" in logged


def test_a_metric_names_the_path_too(graph):
    token = (Path.home() / ".ray/auth_token").read_text().strip()
    url = f"http://127.0.0.1:{ray.nodes()[0]['MetricsExportPort']}/metrics"

    def scrape():
        lines = httpx.get(url, headers={"Authorization": f"Bearer {token}"}).text.splitlines()
        return [line for line in lines if line.startswith("ray_gpt2_serve_kernel_path")]

    labels = 'kernels="numba"', 'cuda_graphs="false"', 'device="cpu"', "} 1.0"
    for line in wait_for(scrape):  # a replica that an earlier test killed keeps its line for a while
        assert all(label in line for label in labels)


@pytest.mark.parametrize("path", ["/health/", "/v1/models/", "/v1/models/gpt2/", "/docs", "/docs/"])
def test_a_route_works_with_a_trailing_slash(http, path):
    assert http.get(path).status_code == 200


def test_wrong_routes_and_methods_get_openais_errors_and_a_request_id(http):
    missing, wrong = http.post("/v1/responses"), http.get("/v1/completions")
    assert (missing.status_code, missing.json()["error"]["code"]) == (404, "not_found")
    assert (wrong.status_code, wrong.headers["Allow"]) == (405, "POST")
    assert missing.headers["X-Request-Id"] != wrong.headers["X-Request-Id"]


def test_the_graph_fits_two_cores_and_the_generator_has_both(graph):
    assert set(serve.status().applications["gpt2"].deployments) == {
        "Ingress",
        "Tokenizer",
        "Generator",
        "Cache",
        "Embedder",
        "Pipeline",
        "Jobs",
    }
    assert graph.stats()["threads"] == min(2, os.cpu_count())


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_none_loads_torch_only_the_generator_loads_numba_and_all_fits_in_3_gb(graph):
    processes = psutil.Process().children(recursive=True)
    on_demand = (":Embedder", ":Pipeline", "chrom", "playwright")  # what other tests may have started
    processes = [p for p in processes if not any(name in " ".join(p.cmdline()) for name in on_demand)]
    mapped = [(p.cmdline()[0], " ".join(found.path for found in p.memory_maps())) for p in processes]
    assert [title for title, files in mapped if "libtorch" in files] == []
    with_numba = [title.partition(".")[0] for title, files in mapped if "libllvmlite" in files]
    assert with_numba == ["ray::ServeReplica:gpt2:Generator"]  # a title may end in the method that is running
    wait_for(lambda: sum(process.memory_full_info().pss for process in processes) < 3e9)  # even after load
