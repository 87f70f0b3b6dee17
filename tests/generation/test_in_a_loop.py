"""`LLM` among other code: swapped weights, asyncio, pickles and `datasets`."""

import asyncio
import dataclasses
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import datasets
import numpy as np
import pandas as pd
import pytest

from gpt2_serve import LLM, InvalidRequest, ServeError
from tests.generation.conftest import TINY, retrained
from tests.loopback import wait_for

TEXTS = ["The cat sat.", "é🙂 hi", "a"]
ENDLESS = {"max_tokens": 380, "ignore_eos": True}


@pytest.fixture
def own(folder):
    with LLM(folder, cache_bytes=10**6, **TINY) as llm:
        yield llm


@pytest.fixture(scope="module")
def fresh(tokenizer):
    with LLM(retrained(), tokenizer=tokenizer, **TINY) as llm:
        yield llm


def test_a_call_in_progress_ends_on_the_old_weights_and_a_later_one_gets_the_new(llm, own, fresh):
    midway, go_on, prompts = threading.Event(), threading.Event(), [f"prompt {i}" for i in range(40)]

    def slowly():
        yield from prompts[:20]
        midway.set()
        assert go_on.wait(60)
        assert own.score("a") == llm.score("a")  # a call within a call does not wait for the swap
        yield from prompts[20:]

    with ThreadPoolExecutor(3) as pool:
        stream = own.stream("a", seed=1, **ENDLESS)
        early = pool.submit(own.generate, slowly(), seed=1)
        assert midway.wait(60)
        swap = pool.submit(own.load_weights, retrained())
        wait_for(lambda: own._calls._is_shut)
        late = pool.submit(own.generate, prompts, seed=1)
        go_on.set()
        swap.result()
        assert early.result() == llm.generate(prompts, seed=1)
        assert late.result() == fresh.generate(prompts, seed=1) != early.result()
    assert "".join(stream) == llm.generate("a", seed=1, **ENDLESS)[0].text
    assert own.score("a") == fresh.score("a")


def test_a_swap_does_not_hold_back_the_calls_that_feed_one_in_progress(own, llm):
    with ThreadPoolExecutor(2) as pool:

        def fed():
            yield "a"
            swaps.append(pool.submit(own.load_weights, retrained()))
            wait_for(lambda: own._calls._is_shut)
            yield pool.submit(own.generate, "a", seed=1).result(60)[0].text

        swaps = []
        assert own.score(fed()) == llm.score(["a", llm.generate("a", seed=1)[0].text])
        swaps[0].result()
    assert own.score("a") != llm.score("a")


def test_a_swap_from_within_a_call_is_refused_and_does_not_hang(own, llm):
    with pytest.raises(InvalidRequest, match="waits for the calls in progress"):
        own.generate("a", logits_processor=[lambda *_: own.load_weights(retrained())])
    assert own.score("a") == llm.score("a")


def test_a_swap_on_the_event_loop_lets_its_async_calls_finish(own, llm):
    async def main():
        call = asyncio.create_task(own.agenerate(TEXTS * 30, seed=1, **ENDLESS))
        await asyncio.to_thread(wait_for, lambda: own._calls._running)
        own.load_weights(retrained())
        return await call

    assert asyncio.run(main()) == llm.generate(TEXTS * 30, seed=1, **ENDLESS)


def test_async_methods_give_the_same_results(llm):
    chat = [{"role": "user", "content": "Hi"}]

    async def main():
        pieces = [piece async for piece in llm.astream("a", seed=1)]
        calls = llm.agenerate(TEXTS, seed=1), llm.achat(chat, seed=1, max_tokens=9), llm.ascore(TEXTS, top=1)
        with pytest.raises(InvalidRequest, match="top_p"):
            await anext(llm.astream("a", top_p=2))
        return "".join(pieces), *await asyncio.gather(*calls, llm.aembed(TEXTS, layer=1), llm.alogits(TEXTS))

    text, choices, replies, scores, vectors, logits = asyncio.run(main())
    assert (text, choices) == (llm.generate("a", seed=1)[0].text, llm.generate(TEXTS, seed=1))
    assert (replies, scores) == (llm.chat(chat, seed=1, max_tokens=9), llm.score(TEXTS, top=1))
    assert np.array_equal(vectors, llm.embed(TEXTS, layer=1))
    assert np.array_equal(logits, llm.logits(TEXTS))


@pytest.mark.parametrize("method", ["agenerate", "ascore", "astream"])
def test_cancelling_stops_the_work(own, method):
    engine, never = own._runtime._pool.default.engine, threading.Event()

    def endless():
        yield from map("{} ".format, range(10**9))

    async def call():
        if method == "astream":
            async for _ in own.astream("a", logits_processor=[lambda _, s: never.wait(0.2) or s], **ENDLESS):
                pass
        await getattr(own, method)(endless())

    async def main():
        task = asyncio.create_task(call())
        await asyncio.to_thread(wait_for, lambda: engine.counters.steps)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    wait_for(lambda: engine.idle and not own._calls._running)
    assert method != "astream" or engine.counters.generated < 100
    assert own.score("a")


def test_a_pickle_holds_settings_and_loads_at_its_first_call(llm, own, fresh):
    data = pickle.dumps(llm)
    with pickle.loads(data) as copy:
        assert (len(data) < 5000, repr(copy), copy._own) == (True, repr(llm), None)
        assert copy.score(TEXTS) == llm.score(TEXTS)
        assert pickle.dumps(copy) == data
    with pytest.raises(ServeError, match="closed"):
        asyncio.run(copy.ascore("a"))
    own.load_weights(retrained())
    for unsaved in (own, fresh):
        with pytest.raises(TypeError, match="memory"):
            pickle.dumps(unsaved)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_datasets_map_caches_and_uses_workers(folder, variant, tmp_path):
    datasets.Dataset.from_dict({"text": TEXTS * 2}).save_to_disk(tmp_path / "data")
    data, saved = datasets.load_from_disk(tmp_path / "data"), variant({})

    def scored(**options):
        with LLM(saved, **TINY) as llm:
            rows = data.map(lambda row: llm.score(row["text"])[0], **options)
            assert list(rows["logprob"]) == [each.logprob for each in llm.score(data["text"])]
            return rows.cache_files

    assert scored() == (first := scored())
    retrained().save_pretrained(saved)
    assert scored(num_proc=2)[0] not in first


def test_results_are_rows_of_a_dataset(llm):
    scores = llm.score(TEXTS, detail="words", top=2)
    rows = datasets.Dataset.from_list(scores)
    assert rows[1] == dict(scores[1])
    assert rows[1]["tokens"][0]["top"][1]["id"] == scores[1].tokens[0].top[1].id
    (choice, _) = choices = llm.generate(TEXTS[:2], seed=1, logprobs=1, prompt_logprobs=0)
    row = datasets.Dataset.from_list(choices)[0]
    assert row["text"] == choice.text
    assert {
        each["token"]: each["logprob"] for each in row["logprobs"]["top_logprobs"][0]
    } == choice.logprobs.top_logprobs[0]
    (first,) = row["prompt_logprobs"][1]
    assert {str(first.pop("id")): first} == choice.prompt_logprobs[1]


def test_numpy_and_pandas_take_a_result_for_one_value(llm):
    choices = llm.generate(TEXTS, seed=1, logprobs=1)
    assert np.array(choices)[::-1].tolist() == choices[::-1]
    assert pd.DataFrame(choices).to_dict("records") == list(map(dataclasses.asdict, choices))
