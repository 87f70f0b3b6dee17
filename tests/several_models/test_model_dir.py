"""Models that come, change and go in `model_dir`, through every route of a server in this process."""

import asyncio
import shutil
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from peft import LoraConfig, get_peft_model
from transformers import GPT2LMHeadModel, PreTrainedTokenizerFast

from gpt2_serve.cluster import metrics
from gpt2_serve.models import catalog, model_dir
from gpt2_serve.services.generator.generator import Generator
from tests.cli.running import invoke
from tests.jobs.scripted import finish_batch, start_batch
from tests.loopback import wait_for
from tests.models import oracle_greedy
from tests.several_models.conftest import publish, save_adapter, server
from tests.several_models.test_queue import GREEDY, add, client_of, impatient, lines, result, texts  # noqa: F401


@pytest.fixture
def root(tmp_path):
    (tmp_path / "models").mkdir()
    return tmp_path / "models"


@pytest.fixture
def served(folders, root, tmp_path, monkeypatch):
    for name, seconds in {"POLL_S": 0.02, "QUIET_S": 0.05, "FRESH_S": 0.01}.items():
        monkeypatch.setattr(catalog, name, seconds)
    monkeypatch.setattr(model_dir, "QUIET_S", catalog.QUIET_S)
    with server({"a": folders["a"]}, tmp_path, model_dir=str(root)) as served:
        yield served


@pytest.fixture
def http(served):
    return served[0]


def ask(http, name, **fields):
    reply = http.post("/v1/completions", json=GREEDY | {"prompt": "Hello", "model": name} | fields)
    return reply.json()["choices"][0]["text"] if reply.is_success else reply.status_code


def cards(http):
    return {
        card["id"]: card for card in http.get("/v1/models").json()["data"] if card["type"] == "generation"
    }


def test_nothing_passes_between_versions_on_any_route(http, root, folders, expected, tmp_path):
    def answers(name):
        def post(path, **body):
            reply = http.post(path, json=body | {"model": name}).raise_for_status().json()
            return reply.get("choices") or reply.get("results") or reply if isinstance(reply, dict) else reply

        return [
            post("/tokenize", prompt="Hello"),
            post("/v1/completions", prompt="Hello", **GREEDY),
            post("/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], **GREEDY),
            post("/score", input="Hello"),
            post("/embed", inputs="Hello"),
            post("/generate", inputs="Hello"),
            post("/forward", inputs="Hello", parameters={"do_sample": False, "max_new_tokens": 5}),
            http.get("/info", params={"model": name}).json()["max_total_tokens"],
            cards(http)[name]["system_fingerprint"],
        ]

    other = shutil.copytree(folders["d"], tmp_path / "other")  # with its own tokenizer and context
    (other / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    assert ask(http, "m") == 404
    for name, target in {"m": folders["b"], "first": folders["b"], "second": other}.items():
        publish(root / name, target)
    first, second = answers("first"), answers("second")
    assert all(a != b for a, b in zip(first, second, strict=True))
    assert answers("m") == first
    publish(root / "m", other)
    wait_for(lambda: ask(http, "m") == expected["d"][1])
    assert answers("m") == second
    (root / "m").unlink()
    wait_for(lambda: ask(http, "m") == 404)
    assert list(cards(http)) == ["a", "first", "second"]


def test_a_request_that_meets_a_change_starts_over(http, root, folders, expected, monkeypatch):
    publish(root / "m", folders["b"])
    generate, swaps = Generator.generate, [folders["d"]]

    async def after_a_swap(self, *arguments):
        """The prompt already has the ids of the old tokenizer."""
        if swaps:
            stamp = self.pool.served("m").stamp
            publish(root / "m", swaps.pop())
            await asyncio.to_thread(wait_for, lambda: self.pool.served("m").stamp != stamp)
        async for update in generate(self, *arguments):
            yield update

    monkeypatch.setattr(Generator, "generate", after_a_swap)
    assert ask(http, "m") == expected["d"][1]


def test_requests_beside_many_changes_each_get_one_version(http, root, folders, expected):
    publish(root / "m", folders["b"])
    with ThreadPoolExecutor(4) as threads:
        for name in "dcbd":
            replies = [threads.submit(ask, http, "m", seed=seed) for seed in range(12)]
            publish(root / "m", folders[name])
            wait_for(lambda name=name: ask(http, "m") == expected[name][1])
            assert {reply.result() for reply in replies} <= {expected[each][1] for each in "bcd"}


def test_a_damaged_folder_leaves_the_working_version_and_says_so(http, root, folders, expected):
    weights = shutil.copytree(folders["b"], root / "m") / "model.safetensors"
    assert ask(http, "m") == expected["b"][1]
    shutil.copytree(folders["d"], root / "m", dirs_exist_ok=True, ignore=shutil.ignore_patterns(weights.name))
    whole = Path(folders["d"], weights.name).read_bytes()
    weights.write_bytes(whole[: len(whole) // 2])
    assert "model.safetensors" in wait_for(lambda: cards(http)["m"]["error"])
    assert ask(http, "m", prompt=["Hello", "uncached"]) == expected["b"][1]
    assert "but its newest files are not in use" in invoke(str(http.base_url), "status").stdout
    weights.write_bytes(whole)
    wait_for(lambda: ask(http, "m") == expected["d"][1])
    assert cards(http)["m"]["error"] is None


@pytest.mark.parametrize("is_adapter", [False, True])
def test_a_file_of_full_length_that_is_half_filled_replaces_nothing(http, root, folders, is_adapter):
    if is_adapter:
        save_adapter(folders["a"], root / "m", 0, target_modules="all-linear")
    else:
        shutil.copytree(folders["b"], root / "m")
    text, (weights,) = ask(http, "m"), (root / "m").glob("*.safetensors")
    whole = weights.read_bytes()
    weights.write_bytes(whole[: len(whole) * 2 // 3].ljust(len(whole), b"\0"))
    assert "unfinished copy" in wait_for(lambda: cards(http)["m"]["error"])
    assert ask(http, "m", prompt=["Hello", "uncached"]) == text


def test_zeros_that_belong_in_a_file_are_served(http, root, folders, expected):
    model = GPT2LMHeadModel.from_pretrained(folders["a"])
    model.transformer.wte.weight.data[-20:] = 0
    model.save_pretrained(shutil.copytree(folders["a"], root / "padded"))
    untrained = get_peft_model(
        GPT2LMHeadModel.from_pretrained(folders["a"]), LoraConfig(r=8, fan_in_fan_out=True)
    )
    untrained.save_pretrained(root / "untrained")
    assert isinstance(ask(http, "padded"), str)
    assert ask(http, "untrained") == expected["a"][1]


def test_a_new_base_is_a_new_version_of_its_adapters(http, root, folders, tmp_path):
    publish(root / "base", folders["b"])
    save_adapter(root / "base", root / "m", 0)
    save_adapter(folders["c"], root / "on-c", 0)
    new = ask(http, "on-c")
    assert ask(http, "m") != new
    publish(root / "base", folders["c"])
    wait_for(lambda: ask(http, "m") == new)


def test_work_that_follows_a_copy_at_once_is_accepted_for_the_new_files(
    http, root, folders, expected, monkeypatch
):
    shutil.copytree(folders["b"], root / "m")
    assert ask(http, "m") == expected["b"][1]
    for module in (catalog, model_dir):
        monkeypatch.setattr(module, "QUIET_S", 0.5)
    shutil.copytree(folders["c"], root / "m", dirs_exist_ok=True)
    assert result(http, add(http, "m"))["completion"] == expected["c"][1]
    shutil.copytree(folders["b"], root / "m", dirs_exist_ok=True)
    batch = start_batch(client_of(http), lines("m"))
    assert texts(finish_batch(client_of(http), batch)[1]) == [expected["b"][1]]


def test_queued_work_waits_for_its_version_and_says_so(http, root, folders, expected, monkeypatch):
    publish(root / "m", folders["b"])
    with monkeypatch.context() as paused:
        paused.setattr("gpt2_serve.jobs.runner.Runner._batch_sizes", lambda _: asyncio.sleep(0, {}))
        prompt, batch = add(http, "m"), start_batch(client_of(http), lines("m", "a"))
        publish(root / "m", folders["c"])
        wait_for(lambda: ask(http, "m") == expected["c"][1])
    assert wait_for(lambda: result(http, prompt, 0)["error"]).startswith("The model 'm' has changed")
    assert (
        wait_for(lambda: client_of(http).batches.retrieve(batch.id).errors).data[0].code == "model_not_served"
    )
    assert result(http, add(http, "m"))["completion"] == expected["c"][1]
    (root / "m").unlink()
    wait_for(lambda: result(http, prompt, 0)["error"].startswith("The model 'm' has been removed"))
    publish(root / "m-v1", folders["b"])
    assert result(http, prompt)["completion"] == expected["b"][1]
    assert texts(finish_batch(client_of(http), batch)[1]) == [expected[name][1] for name in "ba"]


def test_a_thousand_adapters_are_listed_with_their_parent_and_summed_up(http, root, folders, tmp_path):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folders["a"])
    model = save_adapter(folders["a"], tmp_path / "adapter", 0)
    save_adapter(folders["a"], root / "merged", 1, use_dora=True)
    for i in range(1000):
        (root / f"lora-{i}").symlink_to(tmp_path / "adapter")
    assert ask(http, "lora-999") == tokenizer.decode(oracle_greedy(model, tokenizer.encode("Hello"), 12))
    assert http.get("/v1/models/merged?load=true").json()["parent"] is None
    listed = cards(http)
    assert len(listed) == 1002
    assert [listed[name]["parent"] for name in ("a", "merged", "lora-0", "lora-999")] == [
        None,
        None,
        "a",
        "a",
    ]
    assert len(http.post("/v1/completions", json={"model": "lora"}).text) < 300
    shown = invoke(str(http.base_url), "status").stdout
    assert "1,002: 3 loaded, 999 not loaded" in shown
    assert "loaded, adapter of a, float32" in next(line for line in shown.splitlines() if "lora-999" in line)
    assert len(shown.splitlines()) < 35


def test_metrics_have_few_series_and_count_every_token(served, root, folders, monkeypatch):
    (http, pool), series = served, defaultdict(Counter)

    class Recorded:
        def __init__(self, name, *_):
            self.values = series[name.removeprefix("gpt2_serve_")]

        def inc(self, value, labels=None):
            self.values[(labels or {}).get("model")] += value

        def set(self, value, labels=None):
            self.values[(labels or {}).get("model")] = value

        observe = inc

    for name, value in {"MOST_LABELS": 3, "OTHERS_A_REPORT": 2}.items():
        monkeypatch.setattr(metrics, name, value)
    for kind in ("Counter", "Gauge", "Histogram"):
        monkeypatch.setattr(metrics, kind, Recorded)
    reporter = metrics.GeneratorMetrics(pool)

    def after_a_round(name):
        for _ in range(8):
            reporter.report()
        return series[name]

    for name in "tuvwxyz":
        publish(root / name, folders["b"])
        ask(http, name)
    assert sorted(after_a_round("generated_tokens").values()) == [12, 12, 60]
    assert len(series["model_memory_bytes"]) == 4
    assert series["model_memory_bytes"].total() == 2 * (own := series["model_memory_bytes"]["a"])
    for link in root.iterdir():
        link.unlink()
    wait_for(lambda: len(pool.names) == 1)
    assert after_a_round("model_memory_bytes").total() == own
    assert series["generated_tokens"][metrics.OTHERS] == 60
