"""Several real models behind the routes, and in `LLM`."""

import asyncio
import json
import random
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import BertTokenizer, GPT2LMHeadModel, PreTrainedTokenizerFast

from gpt2_serve import LLM, InvalidRequest, StartupError
from gpt2_serve.engine import load
from gpt2_serve.engine.kernels.cpu import weights
from gpt2_serve.engine.self_draft import SelfDraft
from gpt2_serve.engine.sizing import weight_bytes
from gpt2_serve.errors import Overloaded
from gpt2_serve.messages import Generation, Prompt
from gpt2_serve.models.config import ModelConfig
from gpt2_serve.sampling_params import SamplingParams
from gpt2_serve.services.generator import base, bases, engine_thread, residency
from gpt2_serve.services.generator.generator import Generator
from gpt2_serve.services.generator.model_pool import ModelPool
from gpt2_serve.services.generator.stream import FlushClock
from tests.cli.running import invoke
from tests.loopback import wait_for
from tests.models import TINY, oracle_states, relative_error
from tests.several_models.conftest import NAMES, ONE_MODEL, OPTIONS, save, server, settings_of
from tests.text.kinds import save_chinese

GREEDY = {"prompt": "Hello", "max_tokens": 12, "temperature": 0, "ignore_eos": True}
INT16_MODEL = weight_bytes(ModelConfig(**TINY | {"vocab_size": 257}), "int16", "numba")
DRAFT = 75_008  # its bytes


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(residency, "IDLE_WAIT_S", 0.01)
    monkeypatch.setattr(residency, "EVICTION_DRAIN_S", 0.005)
    monkeypatch.setattr(bases, "FIRST_REQUEST_S", 0)


@pytest.fixture(scope="module")
def http(folders, tmp_path_factory):
    root = tmp_path_factory.mktemp("server")
    models = {name: folders[name] for name in NAMES[1:]} | {
        "acme/twin": folders["a"],
        "gone": str(root / "x"),
    }
    models["half"] = {"model": folders["b"], "precision": "float16", "chat_template": "dialogpt"}
    args = {"models": models, "model_memory_bytes": 2 * ONE_MODEL, "served_model_name": "a,first"}
    with server(folders, root, **args) as (http, _):
        yield http


def test_each_model_gives_its_own_hidden_states(http, folders):
    for name in ("b", "d", "a"):
        ids = PreTrainedTokenizerFast.from_pretrained(folders[name]).encode("Hello")
        expected = oracle_states(GPT2LMHeadModel.from_pretrained(folders[name]), ids)[-1][-1]
        (found,) = http.post("/embed", json={"inputs": "Hello", "model": name, "pooling": "last"}).json()
        assert relative_error(found, expected) < 1e-4


def test_mixed_traffic_under_a_tight_budget_has_the_bits_of_each_model_alone(http, folders, expected):
    body = GREEDY | {"logprobs": 1, "return_token_ids": True}
    alone = {}
    for name, folder in folders.items():
        with LLM(folder, **OPTIONS) as llm:
            (alone[name],) = llm.generate(**body)
        assert alone[name].token_ids == expected[name][0]

    def ask(name):
        headers = {"Cache-Control": "no-store"}
        reply = http.post("/v1/completions", json=body | {"model": name}, headers=headers).json()
        assert reply["model"] == name
        assert reply["choices"][0]["logprobs"]["token_logprobs"] == alone[name].logprobs.token_logprobs

    with ThreadPoolExecutor(6) as clients:
        list(clients.map(ask, random.Random(0).choices(NAMES, k=80)))
    cards = http.get("/v1/models").json()["data"]
    assert sum(card["status"] == "loaded" and not card["alias_of"] for card in cards) == 2


def test_every_route_takes_a_model(http, expected):
    def post(path, **body):
        return http.post(path, json=body | {"model": "d"}).raise_for_status().json()

    text = post("/v1/completions", **GREEDY | {"ignore_eos": False})["choices"][0]["text"]
    assert text
    assert expected["d"][1].startswith(text)
    assert post("/generate", inputs="Hello", parameters={"max_new_tokens": 12})["generated_text"] == text
    by_adapter = {"inputs": "Hello", "parameters": {"max_new_tokens": 12, "adapter_id": "d"}}
    assert http.post("/generate", json=by_adapter).json()["generated_text"] == text
    forwarded = post("/forward", inputs="Hello", parameters={"max_new_tokens": 12, "do_sample": False})
    assert forwarded["output"] == [{"generated_text": "Hello" + text}]
    assert http.get("/", params={"model": "d"}).json()["infos"]["n_positions"] == 100
    assert post("/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}])["model"] == "d"
    fingerprint = http.get("/v1/models/d").json()["system_fingerprint"]
    assert post("/score", input="Hello")["system_fingerprint"] == fingerprint
    ids = post("/tokenize", prompt="Hi")["tokens"]
    assert ids == [255 - i for i in http.post("/tokenize", json={"prompt": "Hi"}).json()["tokens"]]
    assert post("/tokenize", text_input="Hi", return_ids=True)["tokens_ids"] == ids
    assert [token["id"] for token in post("/tokenize", inputs="Hi")] == ids
    assert post("/detokenize", tokens=ids)["prompt"] == post("/detokenize", tokens_ids=ids)["text"] == "Hi"
    assert http.get("/info", params={"model": "d"}).json()["max_total_tokens"] == 100
    assert http.get("/tokenizer_info", params={"model": "e"}).status_code == 404


def test_each_model_has_its_own_context_and_precision(http):
    long = {"prompt": "x" * 110, "max_tokens": 1}
    assert [http.post("/v1/completions", json=long | {"model": m}).status_code for m in "cd"] == [200, 400]
    for name in ("b", "half"):
        http.post("/score", json={"model": name, "input": "a"}).raise_for_status()
    full, half = (http.get(f"/v1/models/{name}").json() for name in ("b", "half"))
    assert (full["precision"], half["precision"]) == ("float32", "float16")
    assert full["system_fingerprint"] != half["system_fingerprint"]


def test_nothing_cached_is_shared_even_by_models_with_the_same_weights(http):
    def ask(path, name, **body):
        reply = http.post(path, json=body | {"model": name})
        return reply.headers["X-Cache"], reply.json()["usage"].get("prompt_tokens_details")

    body = GREEDY | {"prompt": "A prompt that fills more than one block."}
    assert ask("/v1/completions", "a", **body) == ("MISS", {"cached_tokens": 0})
    assert ask("/v1/completions", "twin", **body) == ("MISS", {"cached_tokens": 0})
    assert ask("/v1/completions", "first", **body)[0] == "HIT"
    assert [ask("/score", name, input="Same")[0] for name in ("a", "twin", "first")] == [
        "MISS",
        "MISS",
        "HIT",
    ]


def test_only_configured_names_are_served_and_a_broken_one_fails_by_name(http, folders):
    for name in (folders["b"], "openai-community/gpt2", ""):
        assert http.post("/v1/completions", json={"model": name}).json()["error"]["code"] == "model_not_found"
    failed = http.post("/v1/completions", json={"model": "gone", "stream": True})
    assert failed.status_code == 503
    assert failed.json()["error"]["message"].startswith("The model gone could not be loaded")
    cards = {card["id"]: card for card in http.get("/v1/models").json()["data"]}
    assert (cards["gone"]["status"], cards["first"]["alias_of"]) == ("failed", "a")
    shown = invoke(str(http.base_url), "status").stdout
    assert "The model gone could not be loaded" in shown
    assert "model acme/twin" in shown
    assert "model first" not in shown


def test_a_model_is_loaded_for_its_fingerprint_only_when_that_is_asked_for(folders, tmp_path):
    models = {"b": folders["b"], "gone": str(tmp_path / "x")}
    with server(folders, tmp_path, models=models) as (http, _):
        for query in ("", "?load=false"):
            assert http.get(f"/v1/models/b{query}").json()["system_fingerprint"] is None
        for name in ("b", "a"):
            card = http.get(f"/v1/models/{name}?load=true").json()
            assert card == http.get(f"/v1/models/{name}").json()
            scored = http.post("/score", json={"model": name, "input": "a"}).json()
            assert (card["status"], card["system_fingerprint"]) == ("loaded", scored["system_fingerprint"])
        failed = http.get("/v1/models/gone?load=true")
        assert failed.status_code == 503
        assert failed.json() == http.post("/score", json={"model": "gone", "input": "a"}).json()
        assert http.get("/v1/models/b?load=soon").json()["error"]["param"] == "load"


def test_the_tokenizer_routes_take_the_pipelines_model_by_name(folders, tmp_path):
    (folder := tmp_path / "bert").mkdir()
    save_chinese(folder)
    oracle = BertTokenizer.from_pretrained(folder)
    with server({"a": folders["a"]}, tmp_path, task="fill-mask", pipeline_model=str(folder)) as (http, _):
        ids = http.post("/tokenize", json={"model": "bert", "prompt": "playing [MASK]"}).json()["tokens"]
        assert ids == oracle.encode("playing [MASK]")
        text = http.post("/detokenize", json={"model": "bert", "tokens": ids}).json()["prompt"]
        assert text == oracle.decode(ids)
        assert http.get("/tokenizer_info", params={"model": "bert"}).json()["pad_token"] == "[PAD]"
        assert http.post("/tokenize", json={"prompt": "playing"}).json()["count"] == 7
        assert http.post("/v1/completions", json={"model": "bert"}).status_code == 404


def test_a_stream_goes_on_while_another_model_loads_and_is_never_evicted(folders, monkeypatch):
    pool = ModelPool(settings_of(folders, model_memory_bytes=2 * ONE_MODEL), serving=False)
    loading, may_load, load = threading.Event(), threading.Event(), base.load_engine
    monkeypatch.setattr(
        base, "load_engine", lambda *given: (loading.set(), may_load.wait(), load(*given))[-1]
    )
    generation = Generation((Prompt((1,)),), SamplingParams(max_tokens=50, ignore_eos=True))

    async def tokens(name):
        updates = Generator(pool, name).generate(generation, True)
        return sum([chunk.num_tokens async for update in updates for chunk in update.chunks])

    async def main():
        other = asyncio.create_task(tokens("b"))
        await asyncio.to_thread(loading.wait)
        assert await tokens("a") == 50
        unread = Generator(pool, "a").generate(generation, True)
        await anext(unread)
        may_load.set()
        assert [await other, await tokens("c"), await tokens("d")] == [50] * 3
        assert not pool.figures()["a"].events["eviction"]
        await unread.aclose()
        assert [await tokens(name) for name in "bca"] == [50] * 3
        assert pool.figures()["a"].events["eviction"] == 1

    try:
        asyncio.run(asyncio.wait_for(main(), 30))
    finally:
        may_load.set()
        pool.stop()


def test_an_evicted_model_comes_back_as_it_was_whatever_became_of_its_files(folders, expected, tmp_path):
    copy, before = shutil.copytree(folders["b"], tmp_path / "b"), set(threading.enumerate())
    with LLM(folders["a"], models={"b": copy}, model_memory_bytes=ONE_MODEL, **OPTIONS) as llm:
        for name in "bababa":
            assert llm.generate(**GREEDY, model=name)[0].text == expected[name][1]
            shutil.rmtree(copy, ignore_errors=True)
        started = [thread.name for thread in set(threading.enumerate()) - before]
        assert (started.count("engine"), started.count("kernels")) == (1, 1)
        assert "".join(llm.stream(**GREEDY, model="b")) == expected["b"][1]
        assert llm.score("Hi", model="b") != llm.score("Hi")
        assert llm.generate("x", model="b", guided_choice=["yes"])[0].text == "yes"
        with pytest.raises(InvalidRequest, match="Use a or b"):
            llm.score("Hi", model="c")


@pytest.fixture
def drafting(folders, monkeypatch):
    """Two models with drafts, in a budget of both models and so many drafts."""
    monkeypatch.setattr(load, "LEAST_DRAFTED_WEIGHTS", 0)
    monkeypatch.setattr(SelfDraft, "cost", lambda *_: 0.0)
    monkeypatch.setattr(engine_thread, "MAKE_DRAFT_AFTER_S", 0.001)
    options = OPTIONS | {"precision": "int16", "speculation": True, "models": {"b": folders["b"]}}
    return lambda drafts: LLM(
        folders["a"], model_memory_bytes=2 * INT16_MODEL + int(drafts * DRAFT), **options
    )


def sample_and_rest(llm, name):
    """Returns a text, and then the models that hold a draft."""
    pool = llm._runtime._pool
    text = llm.generate(**GREEDY | {"temperature": 1, "seed": 1, "max_tokens": 30}, model=name)[0].text
    own = pool.versions()[name].base
    wait_for(lambda: not own.slot.users and not own.engine.self_draft.is_due)
    return text, [each for each, figures in pool.figures().items() if figures.held_bytes > INT16_MODEL]


def test_a_draft_is_made_when_idle_and_given_up_before_any_model_is(drafting):
    with drafting(0) as llm:
        pool = llm._runtime._pool
        assert pool.figures()["a"].held_bytes == INT16_MODEL
        text, holders = sample_and_rest(llm, "a")
        assert (holders, pool.figures()["a"].held_bytes) == (["a"], INT16_MODEL + DRAFT)
        accepted = pool.stats()["accepted"]
        assert sample_and_rest(llm, "a") == (text, ["a"])
        assert pool.stats()["accepted"] - accepted > 15
        assert sample_and_rest(llm, "b")[1] == []
        assert (sample_and_rest(llm, "a"), pool.stats()["evictions"]) == ((text, []), 0)


def test_room_for_one_draft_stays_with_a_model_that_uses_it(drafting, monkeypatch):
    with drafting(1.5) as llm:
        sample_and_rest(llm, "a")
        llm.score("Hi", model="b")
        assert [sample_and_rest(llm, name)[1] for name in "bab"] == [["a"]] * 3
        monkeypatch.setattr(bases, "DRAFT_KEPT_S", 0.05)
        time.sleep(0.1)
        assert [sample_and_rest(llm, name)[1] for name in "bb"][-1] == ["b"]


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_a_model_that_cannot_be_swapped_to_disk_is_loaded_again(folders, expected, monkeypatch, kernels):
    monkeypatch.setattr(weights, "nameless_file", lambda: open("/dev/full", "w+b"))  # noqa: SIM115
    budget = ONE_MODEL * 3 // 2
    with LLM(
        folders["a"], models={"b": folders["b"]}, model_memory_bytes=budget, kernels=kernels, **OPTIONS
    ) as llm:
        for name in "baba":
            assert llm.generate(**GREEDY, model=name)[0].text == expected[name][1]
        assert not llm._runtime._pool.versions()["b"].base.engine
        assert llm._runtime._pool.stats()["generated"] == 4 * 12


def test_a_model_whose_files_change_is_never_given_another_tokenizers_ids(folders, expected, tmp_path):
    copy = shutil.copytree(folders["b"], tmp_path / "b")
    options = {"kernels": "reference", "model_memory_bytes": ONE_MODEL * 3 // 2}  # which loads again
    with server({"a": folders["a"], "b": str(copy)}, tmp_path, cache_bytes=0, **options) as (http, _):

        def ask(name):
            reply = http.post("/v1/completions", json=GREEDY | {"model": name}).json()
            return reply["choices"][0]["text"] if "choices" in reply else reply["error"]["message"]

        http.post("/tokenize", json={"model": "b", "prompt": "Hello"}).raise_for_status()
        shutil.copytree(folders["d"], copy, dirs_exist_ok=True)
        assert [ask("b"), ask("a")] == [expected["d"][1], expected["a"][1]]
        shutil.copytree(folders["c"], copy, dirs_exist_ok=True)
        assert ask("b") == expected["c"][1]


@pytest.mark.parametrize("leaves", [False, True])
@pytest.mark.parametrize("options", [{"n": 3}, {"num_beams": 3}])
def test_a_long_request_is_paused_for_another_model_and_ends_as_it_would_alone(
    folders, options, leaves, monkeypatch
):
    pool = ModelPool(settings_of(folders, model_memory_bytes=ONE_MODEL))
    engine = pool.default.engine

    async def ask(name, **options):
        generation = Generation((Prompt((1,), 1),), SamplingParams(max_tokens=40, ignore_eos=True, **options))
        return [update.chunks async for update in Generator(pool, name).generate(generation, False)]

    async def main():
        alone, before = await ask("a", **options), engine.counters.steps
        engine.step = lambda: type(engine).step(engine) if engine.counters.steps < before + 9 else []
        long = asyncio.create_task(ask("a", **options))
        await asyncio.to_thread(wait_for, lambda: engine.counters.steps == before + 9)
        monkeypatch.setattr(FlushClock, "may_wake", lambda _, __, open_sequences: not open_sequences)
        await ask("b")  # though no later step comes to send its reply
        monkeypatch.undo()
        async with pool.using("b"):
            del engine.step
            if leaves:
                long.cancel()
            else:
                assert await long == alone
        assert await ask("a", **options) == alone

    try:
        asyncio.run(asyncio.wait_for(main(), 60))
    finally:
        pool.stop()


def test_one_models_crowd_does_not_get_another_refused(folders):
    pool = ModelPool(settings_of(folders, max_waiting_rows=2))
    two_rows = Generation((Prompt((1,)),), SamplingParams(max_tokens=1, n=2))

    async def main():
        async with pool.using("a") as a, pool.using("b") as b:
            streams = [model.open(two_rows, False) for model in (a, a, b, b)]
            pool.thread.admit(streams)
            return await asyncio.gather(*(anext(stream.read()) for stream in streams), return_exceptions=True)

    try:
        assert list(map(type, asyncio.run(main()))) == [list, Overloaded, list, Overloaded]
    finally:
        pool.stop()


def test_a_model_that_is_larger_than_the_budget_is_refused_by_name(folders, tmp_path):
    with pytest.raises(
        StartupError, match=f"the weights of a take {ONE_MODEL} bytes, but model_memory_bytes"
    ):
        LLM(folders["a"], model_memory_bytes="1KiB", **OPTIONS)
    models = json.dumps({"large": save(tmp_path, 0, n_layer=5)})
    with server(folders, tmp_path, models=models, model_memory_bytes=ONE_MODEL) as (http, pool):
        error = http.post("/v1/completions", json={"model": "large"}).json()["error"]
        assert "the weights of large take" in error["message"]
        assert pool.stats()["evictions"] == 0
