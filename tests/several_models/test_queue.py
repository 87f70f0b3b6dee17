"""The queue runs each job on the model that it was accepted for."""

import asyncio
import contextlib
import shutil
from unittest.mock import AsyncMock

import openai
import pytest

from gpt2_serve.api.queue import model_keys
from gpt2_serve.api.queue.executors import GeneratorExecutor
from gpt2_serve.errors import TimedOut
from gpt2_serve.jobs import housekeeper, runner
from gpt2_serve.services.generator import bases, residency
from tests.jobs.scripted import finish_batch, start_batch
from tests.loopback import wait_for
from tests.services.hosted.encoders import save_tiny_encoder
from tests.several_models.conftest import ONE_MODEL, server

GREEDY = {"max_tokens": 12, "temperature": 0, "ignore_eos": True, "skip_special_tokens": False}


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    for name in ("POLL_S", "BUSY_S", "FIRST_RETRY_S"):
        monkeypatch.setattr(runner, name, 0.02)
    monkeypatch.setattr(housekeeper, "PERIOD_S", 0.05)
    monkeypatch.setattr(residency, "IDLE_WAIT_S", 0.01)
    monkeypatch.setattr(bases, "FIRST_REQUEST_S", 0)


@contextlib.contextmanager
def only_accepting(*arguments):
    """A server that stops before it has run anything."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner.Runner, "_claim", lambda _: asyncio.sleep(0))
        with server(*arguments) as (http, _):
            yield http


def client_of(http):
    return openai.OpenAI(base_url=str(http.base_url.join("/v1")), api_key="none", http_client=http)


def add(http, model=None):
    return http.post("/add_prompt", json=GREEDY | {"text": "Hello", "model": model}).headers["Location"]


def result(http, location, wait=30):
    return http.get(location, params={"wait": wait}).json()


def lines(*names):
    return [GREEDY | {"prompt": "Hello", "model": name} for name in names]


def texts(output):
    return [line["response"]["body"]["choices"][0]["text"] for line in output]


def test_a_batch_may_name_more_models_than_fit_at_once(folders, expected, tmp_path, monkeypatch):
    with server(folders, tmp_path, model_memory_bytes=ONE_MODEL) as (http, _):
        client = client_of(http)
        _, output, errors = finish_batch(client, start_batch(client, lines(*"abcd" * 5, None, "e", 7)))
        assert texts(output) == [expected[name][1] for name in "abcd" * 5 + "a"]
        assert [line["response"]["status_code"] for line in errors] == [404, 400]
        monkeypatch.setattr(model_keys, "MAX_BATCH_MODELS", 3)
        with pytest.raises(openai.BadRequestError, match="models in the file is 4, and the limit is 3"):
            start_batch(client, lines(*"abcd"))


def test_a_prompt_is_checked_and_accepted_with_no_load(folders, tmp_path):
    with only_accepting(folders, tmp_path) as http:

        def status(**options):
            return http.post("/add_prompt", json={"text": "Hello", "model": "d"} | options).status_code

        assert status() == status(guided_json={"type": "boolean"}) == 200
        assert status(guided_regex="(") == status(max_tokens=100) == 400
        assert http.get("/v1/models/d").json()["status"] == "not_loaded"


def test_work_follows_its_weights_when_the_names_change(folders, expected, tmp_path):
    with only_accepting(folders, tmp_path) as http:
        prompts = {name: add(http, name) for name in "abcd"}
        batch = start_batch(client_of(http), lines("a", "b", "c"))
    moved = {"new": folders["b"], "b": folders["c"], "old": folders["a"]}
    with server(moved, tmp_path) as (http, _):
        assert [result(http, prompts[name])["completion"] for name in "abc"] == [
            expected[n][1] for n in "abc"
        ]
        assert texts(finish_batch(client_of(http), batch)[1]) == [expected[name][1] for name in "abc"]
        cause = wait_for(lambda: result(http, prompts["d"], wait=0)["error"])
        assert cause.startswith("The model 'd' has been removed")
        assert result(http, prompts["d"], wait=0)["status"] == "queued"
    with server({"alone": folders["d"]}, tmp_path) as (http, _):
        assert result(http, prompts["d"])["completion"] == expected["d"][1]


def test_work_from_a_server_of_one_model_finishes_when_that_is_one_of_several(folders, expected, tmp_path):
    with only_accepting({"b": folders["b"]}, tmp_path) as http:
        prompt, batch = add(http), start_batch(client_of(http), lines(None, "b"))
    with server(folders, tmp_path) as (http, _):
        assert result(http, prompt)["completion"] == expected["b"][1]
        assert texts(finish_batch(client_of(http), batch)[1]) == [expected["b"][1]] * 2


def test_work_that_names_no_model_has_the_key_that_it_always_had(folders, tmp_path, monkeypatch):
    keys = []
    monkeypatch.setattr(runner.Runner, "_batch_size", lambda _, key: asyncio.sleep(0, keys.append(key) or 0))
    with server(folders, tmp_path) as (http, pool):
        result(http, add(http), wait=0.2)
        assert set(keys) == {f"generator:{pool.default_info.model_digest}"}


def test_work_for_a_model_that_no_longer_loads_fails_by_name_and_holds_up_no_other(
    folders, expected, tmp_path
):
    with only_accepting(folders, tmp_path) as http:
        lost, kept = add(http, "b"), add(http, "c")
    with server(folders | {"b": str(tmp_path / "gone")}, tmp_path, job_attempts=2) as (http, _):
        assert result(http, kept)["completion"] == expected["c"][1]
        assert "The model b could not be loaded" in result(http, lost)["error"]


def test_making_a_batch_loads_no_model(folders, tmp_path):
    with only_accepting(folders, tmp_path) as http:
        start_batch(client_of(http), lines(*"abcd"))
        assert [card["status"] for card in http.get("/v1/models").json()["data"][1:4]] == ["not_loaded"] * 3


def test_a_last_attempt_which_runs_alone_does_not_wait_for_another_models_backlog(
    folders, tmp_path, monkeypatch
):
    ran, answer = [], GeneratorExecutor.answer

    async def failing_once(model, request):
        ran.append(bool(request.prompt_id))
        if request.prompt_id and not request.failures:
            raise TimedOut("It took too long.")
        await asyncio.sleep(0.01 * (1 + request.id % 3))
        return await answer(model, request)

    monkeypatch.setattr(GeneratorExecutor, "answer", failing_once)
    with server(folders, tmp_path, job_attempts=2, job_batch_size=4) as (http, _):
        start_batch(client_of(http), lines(*"a" * 600))
        wait_for(lambda: ran)
        assert result(http, add(http, "b"))["status"] == "done"
        assert ran.count(True) == 2
        assert ran.count(False) < 600


def test_a_batch_of_embeddings_runs_only_on_the_files_that_it_was_accepted_for(
    folders, tmp_path, monkeypatch
):
    @contextlib.contextmanager
    def client_of(encoder):
        with (
            server(folders, tmp_path, embedding_model=encoder) as (http, _),
            openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="none", max_retries=0) as client,
        ):
            yield client

    encoder = save_tiny_encoder(tmp_path / "encoder")
    moved = str(shutil.copytree(encoder, tmp_path / "moved"))
    with monkeypatch.context() as paused:
        paused.setattr(runner.Runner, "run", AsyncMock())
        with client_of(encoder) as client:
            batch = start_batch(client, [{"input": "A cat"}], "/v1/embeddings")
            expected = client.embeddings.create(model="encoder", input="A cat").data[0].embedding
    with client_of(save_tiny_encoder(encoder, seed=1)) as client:
        (cause,) = wait_for(lambda: client.batches.retrieve(batch.id).errors).data
        assert cause.message.startswith("The embedding model has changed")
    with client_of(moved) as client:
        _, (line,), _ = finish_batch(client, batch)
    assert line["response"]["body"]["data"][0]["embedding"] == expected
