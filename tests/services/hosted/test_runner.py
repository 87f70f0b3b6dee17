"""Loading on demand, chunks and limits, with a model that only records what it is given."""

import asyncio

import pytest

from deployments import embedder, pipeline
from gpt2_serve.errors import (
    InvalidRequest,
    LimitExceeded,
    ModelUnavailable,
    Overloaded,
    ReplicaBroken,
    ReplicaLost,
)
from gpt2_serve.services.hosted.runner import BACKLOG, ModelRunner, TokenizedInput
from gpt2_serve.settings import Settings

CUDA_ERROR = "CUDA error: an illegal memory access was encountered\nFor debugging consider passing"


class Shouter:
    """A character is a token, and a question mark breaks its pass."""

    chunk_tokens = 8
    can_batch = True
    max_padding = 0

    def __init__(self, error=IndexError):
        self.passes = []
        self.error = error

    def run(self, inputs):
        texts = [item.content for item in inputs]
        self.passes.append(texts)
        if "?" in "".join(texts):
            raise self.error
        return [text.upper() for text in texts]

    def failure(self, item, error):
        return InvalidRequest(f"input {item.index}")


def inputs_of(*texts):
    return [TokenizedInput(index, len(text), text) for index, text in enumerate(texts)]


def runner_of(model, **settings):
    return ModelRunner("The model", lambda: model, Settings(**settings))


def test_callers_share_one_failed_load_and_a_later_call_tries_again():
    attempts = []

    async def scenario():
        loop, asked = asyncio.get_running_loop(), asyncio.Event()

        def load():
            asyncio.run_coroutine_threadsafe(asked.wait(), loop).result()
            attempts.append(Shouter())
            if len(attempts) == 1:
                raise OSError("the disk is gone\nand here is a long story")
            return attempts[-1]

        runner = ModelRunner("The model acme/tiny", load, Settings())
        callers = [asyncio.create_task(runner.model()) for _ in range(3)]
        await asyncio.sleep(0)
        callers.pop(0).cancel()  # the one who began it leaves
        asked.set()
        for error in await asyncio.gather(*callers, return_exceptions=True):
            assert isinstance(error, ModelUnavailable)
            assert error.message == "The model acme/tiny could not be loaded: OSError: the disk is gone"
        assert await runner.model() is await runner.model() is attempts[1]

    asyncio.run(scenario())
    assert len(attempts) == 2


@pytest.mark.parametrize(
    ("can_batch", "passes"),
    [(True, [["ab", "cd"], ["xyz", "uvw"], ["rst"]]), (False, [["ab"], ["cd"], ["xyz"], ["uvw"], ["rst"]])],
)
def test_a_pass_holds_inputs_of_one_length_from_any_requests(can_batch, passes):
    model = Shouter()
    model.can_batch = can_batch
    results = asyncio.run(runner_of(model).run_batch([inputs_of("ab", "xyz"), inputs_of("uvw", "cd", "rst")]))
    assert results == [["AB", "XYZ"], ["UVW", "CD", "RST"]]
    assert model.passes == passes


@pytest.mark.parametrize(
    ("max_padding", "passes"),
    [(1, [["a", "b"], ["cde", "ghij"], ["klmn"]]), (4, [["a", "b", "cde"], ["ghij", "klmn"]])],
)
def test_a_padded_pass_is_bounded_in_its_padding_and_its_size(max_padding, passes):
    model = Shouter()
    model.chunk_tokens, model.max_padding = 9, max_padding
    results = asyncio.run(runner_of(model).run_batch([inputs_of("ghij", "a"), inputs_of("klmn", "cde", "b")]))
    assert results == [["GHIJ", "A"], ["KLMN", "CDE", "B"]]
    assert model.passes == passes


@pytest.mark.parametrize(
    "error",
    [IndexError, RuntimeError("CUDA error: out of memory"), ValueError("cannot read 'CUDA error'")],
    ids=repr,
)
def test_an_input_that_breaks_its_pass_fails_alone(error):
    runner = runner_of(Shouter(error))
    (good,), (bad,) = asyncio.run(runner.run_batch([inputs_of("ab"), inputs_of("a?")]))
    assert good == "AB"
    assert isinstance(bad, InvalidRequest)
    runner.check()


def test_a_cuda_error_ends_the_batch_and_every_later_call():
    runner = runner_of(model := Shouter(RuntimeError(CUDA_ERROR)))
    (results,) = asyncio.run(runner.run_batch([inputs_of("a", "ab", "a?", "abc")]))
    assert [type(result) for result in results] == [str, ReplicaLost, ReplicaLost, ReplicaLost]
    with pytest.raises(ReplicaBroken, match=r"The model can no longer use its GPU: CUDA error.*encountered$"):
        asyncio.run(runner.run_in_chunks(inputs_of("ab"), None))
    assert model.passes == [["a"], ["ab", "a?"]]


@pytest.mark.parametrize(
    ("module", "kind", "call"), [(embedder, "Embedder", "info"), (pipeline, "Pipeline", "config")]
)
def test_a_cuda_error_fails_the_replicas_health_check_even_in_a_load(monkeypatch, module, kind, call):
    def load(*_):
        raise RuntimeError(CUDA_ERROR)

    monkeypatch.setattr(module, "has_gpu", lambda: True)
    monkeypatch.setattr(f"gpt2_serve.services.{kind.lower()}._load", load)
    replica = getattr(module, kind)(Settings(task="ner"))
    asyncio.run(replica.check_health())
    assert [type(asyncio.run(getattr(replica, call)())) for _ in range(2)] == [
        ModelUnavailable,
        ReplicaBroken,
    ]
    with pytest.raises(RuntimeError, match="illegal memory access"):
        asyncio.run(replica.check_health())


def test_a_large_request_takes_turns_with_a_small_one_and_keeps_its_order():
    model = Shouter()
    runner = runner_of(model)
    texts = ["x" * (1 + i % 4) for i in range(40)]

    async def submit(chunk):
        return (await runner.run_batch([chunk]))[0]

    async def scenario():
        await runner.model()
        return await asyncio.gather(
            runner.run_in_chunks(inputs_of(*texts), submit), runner.run_in_chunks(inputs_of("small"), submit)
        )

    assert asyncio.run(scenario()) == [[text.upper() for text in texts], ["SMALL"]]
    assert model.passes.index(["small"]) == 1 < len(model.passes) - 10


def test_the_tokens_of_a_request_are_limited():
    runner, inputs = runner_of(Shouter(), max_computed_tokens=5), inputs_of("abc", "de", "f")
    assert asyncio.run(runner.tokenize({0: 3, 1: 50_000}, inputs.__getitem__, "inputs")) == inputs[:2]
    with pytest.raises(LimitExceeded, match="is 6, and the limit is 5"):
        asyncio.run(runner.tokenize({0: 3, 1: 2, 2: 1}, inputs.__getitem__, "inputs"))


@pytest.mark.parametrize("full", [dict.fromkeys(range(2 * BACKLOG), 1), {0: 1000 * BACKLOG}])
def test_a_full_replica_refuses_work_until_it_has_room(full):
    runner = runner_of(Shouter(), max_texts=2, max_body_bytes=100)
    with runner.holding(full), pytest.raises(Overloaded), runner.holding({0: 1}):
        pass
    with runner.holding({0: 1}), runner.holding({0: 1}):
        pass
