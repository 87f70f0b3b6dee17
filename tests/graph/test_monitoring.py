"""The dashboard, the alert rules and the manual name only what a real scrape has."""

import json
import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import ray
from prometheus_client.parser import text_string_to_metric_families

from tests.k8s.manifests import ALERTS, DASHBOARD
from tests.loopback import ROOT, wait_for

PREFIX = "ray_gpt2_serve_"
OF_THE_TARGET = {"namespace", "job"}  # labels that Prometheus adds
OF_A_FAULT = {("status", "429"), ("kernels", "reference")}  # values that a healthy server does not report
FUNCTIONS = {"sum", "min", "max", "count", "rate", "increase", "histogram_quantile", "absent", "label_values"}
OPERATORS = {"by", "or", "and", "unless", "offset"}

QUERIES = [(rule["expr"], "") for group in ALERTS["groups"] for rule in group["rules"]]
QUERIES += [(t["expr"], t["legendFormat"]) for panel in DASHBOARD["panels"] for t in panel["targets"]]
QUERIES += [(v["query"], "") for v in DASHBOARD["templating"]["list"] if v["type"] == "query"]


def scrape():
    """Each metric's name, with every (label, value) that it has."""
    token = (Path.home() / ".ray/auth_token").read_text().strip()
    url = f"http://127.0.0.1:{ray.nodes()[0]['MetricsExportPort']}/metrics"
    text = httpx.get(url, headers={"Authorization": f"Bearer {token}"}, timeout=60, trust_env=False).text
    metrics = defaultdict(set)
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            # The parser adds _total to a counter that lacks it, which Prometheus does not.
            if sample.name.startswith(PREFIX) and f"\n{sample.name}{{" in text:
                metrics[sample.name] |= sample.labels.items()
    return dict(metrics)


def unknown_names(query, legend, metrics):
    """Each metric, label and label's value in a query that the scrape lacks."""
    grouped = re.findall(r"\w+", " ".join(re.findall(r"\bby \((.*?)\)", query)))
    shown = {*grouped, *re.findall(r"{{(\w+)}}", legend)}
    unknown = []
    for name, matchers in re.findall(
        r"\b([a-z_]\w*)(?:{(.*?)})?", re.sub(r"\[.*?\]|\bby \(.*?\)", "", query)
    ):
        if name in FUNCTIONS | OPERATORS | OF_THE_TARGET | {"up"}:
            continue
        if name not in metrics:
            unknown.append(name)
            continue
        matchers = re.findall(r'(\w+)([=!][=~]?)"(.*?)"', matchers)
        used = shown | {label for label, _, _ in matchers}
        unknown += used - OF_THE_TARGET - {label for label, _ in metrics[name]}
        exact = {(label, value) for label, operator, value in matchers if "~" not in operator}
        unknown += exact - OF_A_FAULT - metrics[name]
    return unknown


def all_unknown_names(metrics):
    return {name for query, legend in QUERIES for name in unknown_names(query, legend, metrics)}


@pytest.fixture(scope="module")
def metrics(graph):
    with httpx.Client(base_url=f"http://127.0.0.1:{graph.port}", timeout=300, trust_env=False) as http:
        if f"{PREFIX}resumes_total" not in scrape():  # a counter appears with its first count
            body = {"max_tokens": 200, "ignore_eos": True, "temperature": 2, "seed": 0}
            (undisturbed,) = http.post("/v1/completions", json=body).json()["choices"]
            streamed, headers = body | {"stream": True}, {"Cache-Control": "no-store"}
            with (
                ThreadPoolExecutor(1) as pool,
                http.stream("POST", "/v1/completions", json=streamed, headers=headers) as reply,
            ):
                lines = reply.iter_lines()
                first = next(lines)
                whole = pool.submit(http.post, "/v1/completions", json=body, headers=headers)
                wait_for(lambda: graph.stats()["running_rows"] == 2)
                (name,) = (actor for actor in ray.util.list_named_actors() if "Generator" in actor)
                ray.kill(ray.get_actor(name))
                rest = list(lines)
            assert whole.result().json()["choices"] == [undisturbed]
            assert "data: [DONE]" in rest
            events = [json.loads(line[5:]) for line in (first, *rest) if "{" in line]
            assert "".join(event["choices"][0]["text"] for event in events) == undisturbed["text"]
        for _ in range(2):  # a miss, then a hit
            body = {"prompt": "What the dashboard shows", "max_tokens": 3, "temperature": 0}
            http.post("/v1/completions", json=body).raise_for_status()
        body = {"prompt": "a b c " * 9, "temperature": 0}  # which gives speculation something to count
        http.post("/v1/completions", json=body).raise_for_status()
        http.get("/health/").raise_for_status()

    def complete_scrape():
        return not all_unknown_names(metrics := scrape()) and metrics

    try:
        return wait_for(complete_scrape)
    except AssertionError:  # the tests say what is missing
        return scrape()


def test_every_metric_label_and_value_that_they_name_is_scraped(metrics):
    assert all_unknown_names(metrics) == set()


@pytest.mark.parametrize(
    ("query", "legend", "unknown"),
    [
        (f"rate({PREFIX}requests_totl[5m])", "", f"{PREFIX}requests_totl"),
        (f'{PREFIX}requests_total{{code=~"5.."}}', "", "code"),
        (f"sum by (route) ({PREFIX}requests_total)", "", "route"),
        (f"{PREFIX}requests_total", "{{route}}", "route"),
        (f'{PREFIX}kv_cache_bytes{{state="full"}}', "", ("state", "full")),
    ],
)
def test_a_wrong_name_would_be_found(metrics, query, legend, unknown):
    assert unknown_names(query, legend, metrics) == [unknown]


def test_the_manual_lists_exactly_the_metrics_that_are_scraped(metrics):
    table = re.search(r"^\| Metric .*?\n\n", (ROOT / "docs/operations.md").read_text(), re.M | re.S)[0]
    listed = {
        name for row in table.strip().splitlines() for name in re.findall(r"`(\w+)`", row.split("|")[1])
    }
    scraped = {re.sub("_(bucket|sum|count)$", "", name.removeprefix(PREFIX)) for name in metrics}
    # Ray also exports each counter as a gauge, under its old name.
    assert listed == {name for name in scraped if f"{name}_total" not in scraped}
