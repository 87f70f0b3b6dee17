"""A generator's inside, with no Ray."""

import asyncio
import contextlib
import json
import shutil
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from deployments.generator import Generator
from gpt2_serve.core.per_text import cache_keys
from gpt2_serve.engine.beam_search import BeamSearch
from gpt2_serve.errors import GenerationFailed, LimitExceeded, Overloaded, ReplicaBroken, ReplicaLost
from gpt2_serve.messages import Generation, Prompt
from gpt2_serve.models.file_versions import digest
from gpt2_serve.models.fingerprint import fingerprint
from gpt2_serve.sampling_params import SamplingParams
from gpt2_serve.services.generator.model_pool import ModelPool
from gpt2_serve.settings import load_settings
from gpt2_serve.text import vocabulary
from tests.loopback import wait_for
from tests.models import tiny_model


@pytest.fixture
def start(tiny_folder):
    workers = []

    def load(**args):
        workers.append(ModelPool(load_settings({"model": str(tiny_folder), "device": "cpu"} | args)))
        return workers[-1]

    yield load
    for worker in workers:
        worker.stop()


def run(worker, *generations):
    """Admits the generations together. Returns each one's chunks, or its error."""

    async def read(stream):
        try:
            return [chunk async for chunks in stream.read() for chunk in chunks]
        finally:
            worker.thread.close(stream)

    async def main():
        streams = [worker.default.open(generation, incremental=False) for generation in generations]
        worker.thread.admit(streams)
        return await asyncio.gather(*map(read, streams), return_exceptions=True)

    return asyncio.run(main())


def generation(*ids, **options):
    return Generation((Prompt(ids),), SamplingParams(**options))


def test_the_fingerprint_follows_the_content_and_not_the_folder(start, tiny_folder, tmp_path):
    def fingerprint(**args):
        return start(**{"model": str(tmp_path)} | args).default.info.fingerprint

    shutil.copytree(tiny_folder, tmp_path, dirs_exist_ok=True)
    found = [fingerprint(), fingerprint(precision="float32"), fingerprint(kernels="reference")]
    assert fingerprint(model=str(tiny_folder), threads=1, max_running_rows=3) == found[0]
    for name, change in (
        ("config.json", {"layer_norm_epsilon": 1}),
        ("tokenizer_config.json", {"add_prefix_space": True}),
    ):
        (tmp_path / name).write_text(json.dumps(json.loads((tmp_path / name).read_text()) | change))
        found.append(fingerprint())
    tiny_model(1, vocab_size=50257, n_embd=12, n_positions=256, eos_token_id=50256).save_pretrained(
        tmp_path / "b"
    )
    shutil.copy(tmp_path / "b/model.safetensors", tmp_path)
    found.append(fingerprint())
    assert len({cache_keys(fingerprint, generation(1).prompts)[0] for fingerprint in found}) == 6


def test_whatever_can_change_a_result_changes_the_fingerprint(start, tiny_folder, tmp_path):
    def fingerprint(generation=None, **args):
        (folder / "generation_config.json").write_text(json.dumps(generation or {}))
        return start(model=str(folder), **args).default.info.fingerprint

    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    for name in ("one.jinja", "same.jinja"):
        (tmp_path / name).write_text("{{ messages[0].content }}")
    found = [
        fingerprint(),
        fingerprint(generation_config="model"),
        fingerprint({"top_k": 3}, generation_config="model"),
        fingerprint({"bos_token_id": 7}),
        fingerprint(chat_template="dialogpt"),
        fingerprint(chat_template=str(tmp_path / "one.jinja")),
    ]
    assert len(set(found)) == len(found)
    assert fingerprint({"top_k": 3}) == found[0]  # which is not applied
    assert fingerprint(chat_template=str(tmp_path / "same.jinja"), served_model_name="other") == found[-1]


def test_only_pytorchs_kernels_have_the_processor_in_their_fingerprint(start, monkeypatch):
    def fingerprints():
        return [start(kernels=kernels).default.info.fingerprint for kernels in ("auto", "reference")]

    own, reference = fingerprints()
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "another")
    assert [found in (own, reference) for found in fingerprints()] == [True, False]


def test_a_fingerprint_does_not_depend_on_the_order_of_sets_and_keys():
    assert list({0, 8}) != list({8, 0})
    assert fingerprint([{0, 8}, {"a": 1, "b": 2}], []) == fingerprint([{8, 0}, {"b": 2, "a": 1}], [])


def test_a_separate_tokenizer_a_padded_vocabulary_and_another_end_of_text_id(start, tiny_folder, tmp_path):
    tiny_model(vocab_size=50304, n_embd=12, eos_token_id=13, bos_token_id=None).save_pretrained(tmp_path)
    worker = start(model=str(tmp_path), tokenizer=str(tiny_folder))
    assert (worker.default.info.vocab_size, worker.default.info.start_id, worker.default.info.context) == (
        50257,
        50256,
        150,
    )
    ((chunk,),) = run(worker, generation(1, logit_bias=((13, 100.0),)))
    assert (chunk.text, chunk.num_tokens, chunk.finish_reason) == ("", 1, "stop")


def test_waiting_work_is_bounded_in_tokens(start):
    worker = start(max_waiting_tokens=100)
    large, refused = run(worker, generation(1, max_tokens=200), generation(2))
    assert (large[0].finish_reason, type(refused)) == ("length", Overloaded)
    assert worker.default.engine.counters.steps == 200


@pytest.mark.parametrize(
    ("calls", "batches"),
    [([], 0), ([(1, 1)], 1 / 8), ([(6, 1)] * 2, 1.5), ([(1, 16)] * 3, 1.5), ([(50, 1), (1, 100)], 2)],
)
def test_work_is_measured_in_rows_or_unread_tokens_and_a_call_is_a_batch_at_most(start, calls, batches):
    worker = start(max_running_rows=8, max_step_tokens=32)
    worker.default.engine.device_lock = no_steps = threading.RLock()

    async def main():
        generations = [generation(*[1] * length, n=rows) for rows, length in calls]
        streams = [worker.default.open(each, incremental=False) for each in generations]
        with no_steps:
            worker.thread.admit(streams)
            assert worker.thread.batches() == batches
        for stream in streams:
            async for _ in stream.read():
                pass
        assert worker.thread.batches() == 0

    asyncio.run(main())


def test_a_failed_row_fails_its_own_request_alone(start):
    bad, good = run(start(), generation(99999), generation(1))
    assert (type(bad), good[0].num_tokens) == (GenerationFailed, 16)


@pytest.mark.parametrize(
    ("message", "fatal"),
    [
        ("CUDA error: an illegal memory access was encountered", True),
        ("Triton Error [CUDA]: unspecified launch failure", True),
        ("CUDA out of memory. Tried to allocate 2.00 GiB", False),
        ("CUDA error: out of memory", False),
        ("Triton Error [CUDA]: out of memory", False),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", False),
    ],
)
def test_a_cuda_error_fails_the_health_check(start, message, fatal):
    def fail(batch):
        raise RuntimeError(message)

    worker = start()
    worker.default.engine.kernels.prepare = fail
    assert type(run(worker, generation(1))[0]) is (ReplicaLost if fatal else GenerationFailed)
    replica = SimpleNamespace(_pool=worker, _metrics=Mock())
    with pytest.raises(RuntimeError, match="CUDA") if fatal else contextlib.nullcontext():
        asyncio.run(Generator.check_health(replica))


def test_if_the_engines_thread_dies_no_request_hangs(start):
    worker = start()
    worker.default.engine.step = lambda: 1 / 0
    assert [type(run(worker, generation(1))[0]) for _ in range(2)] == [ReplicaLost, ReplicaBroken]
    assert "ZeroDivisionError" in worker.thread.failure


def test_the_name_that_queued_work_is_stored_under_never_changes(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"weights")
    for name in vocabulary.FILES:
        (tmp_path / name).write_text(name)
    files = [tmp_path / name for name in ("model.safetensors", *vocabulary.FILES)]
    assert digest(files) == "e3d9db71e99826fba5634bc4f1b11275"


def test_a_stuck_engine_lets_its_requests_go_and_fails_the_health_check(start):
    worker, release = start(stuck_after_s=0.01), threading.Event()
    worker.default.engine.step = lambda: release.wait() and 1 / 0

    async def main():
        worker.thread.admit([stream := worker.default.open(generation(1), incremental=False)])
        with pytest.raises(RuntimeError, match="stuck"):
            await asyncio.to_thread(wait_for, worker.thread.check)
        with pytest.raises(ReplicaLost, match="stuck"):
            await anext(stream.read())
        worker.thread.close(stream)

    asyncio.run(main())
    release.set()


@pytest.mark.parametrize("place", ["mask", "text", "beams"])
def test_the_request_that_an_engine_is_stuck_on_is_refused_and_its_neighbour_is_let_go(start, place):
    worker, stuck, release = start(), threading.Event(), threading.Event()

    def jam(*_):
        stuck.set()
        release.wait()

    async def main():
        options = {"no_repeat_ngram_size": 2, "num_beams": 2 if place == "beams" else 1}
        streams = [worker.default.open(generation(1, **options), incremental=False) for _ in range(2)]
        output = streams[0].outputs[0]
        owner, name = {
            "mask": (output.sequence.processors[0], "apply"),
            "text": (output, "advance"),
            "beams": (output.sequence.search, "advance"),
        }[place]
        setattr(owner, name, jam)
        worker.thread.admit(streams)
        await asyncio.to_thread(stuck.wait)
        worker.thread._settings = worker.settings.model_copy(update={"stuck_after_s": 1e-9})
        with pytest.raises(RuntimeError, match="stuck"):
            worker.thread.check()
        return await asyncio.gather(*(anext(stream.read()) for stream in streams), return_exceptions=True)

    try:
        assert list(map(type, asyncio.run(main()))) == [LimitExceeded, ReplicaLost]
    finally:
        release.set()


def test_large_requests_that_fill_the_queue_do_not_get_a_small_one_refused(start):
    large, small = generation(1, n=200, max_tokens=1), generation(1, max_tokens=1)
    replies = run(start(max_waiting_rows=200), large, large, small)
    assert list(map(type, replies)) == [list, Overloaded, list]


@pytest.mark.parametrize("method", ["advance", "take"])
@pytest.mark.parametrize("calls", [0, 2])
def test_a_fault_in_making_one_text_fails_its_own_request_alone(tiny_pool, monkeypatch, method, calls):
    worker, before = tiny_pool, tiny_pool.default.engine.counters.generated
    monkeypatch.setattr(worker.thread._delivery, "_clock", None)  # so that every step is flushed

    async def main():
        bad, good = (worker.default.open(generation(1), incremental=True) for _ in range(2))
        sound, left = getattr(bad.outputs[0], method), iter(range(calls, -1, -1))
        setattr(bad.outputs[0], method, lambda: 1 / next(left) and sound())
        worker.thread.admit([bad, good])
        assert sum([chunk.num_tokens async for chunks in good.read() for chunk in chunks]) == 16
        with pytest.raises(GenerationFailed, match="ZeroDivisionError"):
            [_ async for _ in bad.read()]
        for stream in (bad, good):
            worker.thread.close(stream)

    asyncio.run(main())
    wait_for(lambda: worker.default.engine.idle)
    assert worker.default.engine.counters.generated - before < 32
    assert not worker.thread.failure


def test_a_fault_in_one_beam_search_fails_its_own_request_alone(tiny_pool, monkeypatch):
    monkeypatch.setattr(BeamSearch, "advance", lambda *_: 1 / 0)
    bad, good = run(tiny_pool, generation(1, num_beams=2, temperature=0), generation(1))
    assert (type(bad), good[0].num_tokens) == (GenerationFailed, 16)


@pytest.mark.parametrize("token", [1, 99999], ids=["text", "error"])
def test_a_request_whose_event_loop_has_closed_harms_no_other(tiny_pool, token):
    worker, before = tiny_pool, tiny_pool.default.engine.counters.generated

    async def open_stream():
        return worker.default.open(generation(token, max_tokens=200), incremental=True)

    worker.thread.admit([abandoned := asyncio.run(open_stream())])
    assert run(worker, generation(1))[0][0].num_tokens == 16
    wait_for(lambda: worker.default.engine.idle)
    assert worker.default.engine.counters.generated - before < 200
    worker.thread.close(abandoned)
