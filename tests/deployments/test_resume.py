"""A stream that is cut after any token, any number of times, is the stream that was never cut."""

import asyncio
import random
from dataclasses import replace
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2_serve.cluster import resume
from gpt2_serve.cluster.resume import Resumer
from gpt2_serve.errors import Overloaded, ReplicaBroken, ReplicaLost, Unavailable
from gpt2_serve.messages import Generation, Prompt, ScoreQuery, Update, join_chunks
from gpt2_serve.sampling_params import Constraint, SamplingParams
from gpt2_serve.services.generator.generator import Generator
from gpt2_serve.services.generator.model_pool import ModelPool
from gpt2_serve.services.generator.stream import Stream
from gpt2_serve.settings import load_settings
from tests.models import draft_itself, lookups

# " a", " b", the two halves of an emoji, and the end of text.
BIAS = ((257, 20.0), (275, 20.0), (8582, 20.0), (25081, 20.0), (50256, 17.0))
WORDS = Constraint("regex", "( [ab]|🙂| and then){6,20}", "guided_regex")
PLAIN = Generation((Prompt((1,)),), SamplingParams(max_tokens=5))


class Mortal(Generator):
    """Each call takes the next of `lives`: how many chunks to send before it dies, or an error to raise."""

    def __init__(self, worker, lives):
        super().__init__(worker)
        self.lives = list(lives)
        self.calls = 0

    async def generate(self, generation, incremental):
        self.calls += 1
        life = self.lives.pop(0) if self.lives else None
        if isinstance(life, Exception):
            raise life
        constraint = generation.params.constraint
        model = self.pool.default
        grammar = constraint and await self.pool.compile(model.info, model.vocabulary, constraint, "")
        stream, chunks = self.pool.default.open(generation, True, grammar), []
        stream.receive = lambda new, finished: (chunks.extend(new), Stream.receive(stream, new, finished))
        with mock.patch.object(self.pool.thread._delivery, "_clock", None):  # so that each step has its chunk
            self.pool.thread.admit([stream])
            async for _ in stream.read():
                pass
        self.pool.thread.close(stream)
        for chunk in chunks[:life]:
            yield Update(self.fingerprint(), (chunk,))
        if life is not None:
            raise ReplicaLost("died")

    def fingerprint(self):
        return "fp"


class EagerDrafts:
    """Drafts at every step, from so few tokens that many are right."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def propose(self, sequences):
        for sequence in sequences:
            size = min(4, sequence.max_length - len(sequence.tokens) - 1)
            sequence.draft = self.random.choices([*sequence.tokens[-3:], 257, 50256], k=size)


@pytest.fixture(scope="module", autouse=True)
def _no_pause():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resume, "PAUSE_S", 0.001)
        yield


def collect(replicas, generation, **args):
    async def read():
        resumer = Resumer(load_settings(args), replicas.ping, lambda: None)
        updates = resumer.generate(lambda rest: replicas.generate(rest, True), generation)
        return join_chunks([chunk async for update in updates for chunk in update.chunks])

    return asyncio.run(read())


@settings(max_examples=120)
@given(
    lives=st.lists(st.integers(0, 25), min_size=1, max_size=4),
    seed=st.integers(0, 99),
    n=st.integers(1, 3),
    echo=st.booleans(),
    temperature=st.sampled_from([0, 1]),
    stop=st.sampled_from([(), (" a b a", "🙂 b"), ("b a a a",)]),
    include_stop_str_in_output=st.booleans(),
    min_tokens=st.sampled_from([0, 6]),
    logprobs=st.sampled_from([None, 2]),
    speculation=st.booleans(),
    processor=st.sampled_from([{}, {"no_repeat_ngram_size": 3}, {"constraint": WORDS}]),
)
def test_a_resumed_stream_has_the_same_text_and_digits(
    tiny_pool, lives, seed, n, echo, temperature, speculation, processor, **options
):
    sampling = SamplingParams(
        temperature, top_p=0.99, repetition_penalty=1.05, frequency_penalty=0.1, logit_bias=BIAS
    )
    prompts = Prompt((64, 8582), seed, echo), Prompt((5,), seed)  # the first ends inside a character
    generation = Generation(prompts, replace(sampling, max_tokens=16, n=n, best_of=n, **options, **processor))
    worker = tiny_pool
    with mock.patch.object(worker.default.engine, "speculator", None):
        expected = collect(Mortal(worker, []), generation)
    assert [bool(chunk.finish_reason) for chunk in expected] == [True] * 2 * n
    with mock.patch.object(worker.default.engine, "speculator", EagerDrafts(seed) if speculation else None):
        assert collect(Mortal(worker, lives), generation, max_retries=4) == expected


def test_a_stream_that_drafts_with_the_models_copy_resumes_with_the_same_text_and_digits(tiny_folder):
    options = SamplingParams(0.8, top_p=0.95, logit_bias=BIAS, max_tokens=40, n=2, best_of=2, logprobs=2)
    generation = Generation((Prompt((64, 8582), 7),), options)
    worker = ModelPool(load_settings({"model": str(tiny_folder), "device": "cpu", "speculation": False}))
    try:
        expected = collect(Mortal(worker, []), generation)
        engine = draft_itself(worker.default.engine)
        assert collect(Mortal(worker, [3, 1, 4]), generation, max_retries=4) == expected
        assert engine.counters.accepted > 30
    finally:
        worker.stop()


@pytest.mark.parametrize("stop", [" a a a", "a a a a a a a"])
def test_tokens_drafted_past_a_stop_string_are_not_sent(tiny_pool, stop):
    options = SamplingParams(0, logit_bias=BIAS[:1], max_tokens=40, stop=(stop,), logprobs=1)
    generation, worker = Generation((Prompt((257,) * 12),), options), tiny_pool
    with mock.patch.object(worker.default.engine, "speculator", None):
        expected = collect(Mortal(worker, []), generation)
    accepted = worker.default.engine.counters.accepted
    with mock.patch.object(worker.default.engine, "speculator", lookups()):
        assert collect(Mortal(worker, []), generation) == expected
    assert worker.default.engine.counters.accepted - accepted > expected[0].num_tokens == stop.count("a")


def test_a_request_that_kills_replicas_is_given_up(tiny_pool):
    replicas = Mortal(tiny_pool, [1] * 9)
    with pytest.raises(ReplicaLost, match="not tried again"):
        collect(replicas, PLAIN)
    assert replicas.calls == 3


class Poisoned:
    """A generator that dies, with all that it holds, as soon as it has had the poison for a moment."""

    def __init__(self):
        self.deaths, self.death = 0, asyncio.Event()

    async def ping(self):
        pass

    async def score(self, scoring):
        death = self.death
        for _ in range(1 if scoring.cache_salt == "poison" else 50):
            await asyncio.sleep(0.001)
        if scoring.cache_salt == "poison":
            self.deaths, self.death = self.deaths + 1, asyncio.Event()
            death.set()
        if death.is_set():
            raise ReplicaLost("died")
        return scoring.cache_salt


@pytest.mark.parametrize("names", [["poison", "a", "b"], ["a", "b", "poison"]])
def test_a_request_that_kills_replicas_does_not_use_up_its_neighbours_retries(names):
    async def run():
        replicas, lost = Poisoned(), asyncio.Barrier(3)
        pings = iter([lost.wait] * 3)  # all three come back together, after the first death
        replicas.ping = lambda: next(pings, lambda: asyncio.sleep(0.06))()
        resumer = Resumer(load_settings({}), replicas.ping, lambda: None)
        calls = [resumer.repeat(replicas.score, ScoreQuery((), cache_salt=name)) for name in names]
        return dict(zip(names, await asyncio.gather(*calls, return_exceptions=True), strict=True))

    replies = asyncio.run(run())
    assert isinstance(replies.pop("poison"), ReplicaLost)
    assert replies == {"a": "a", "b": "b"}


def test_a_last_try_does_not_wait_for_the_end_of_a_long_one(monkeypatch):
    monkeypatch.setattr(resume, "TURN_WAIT_S", 0.05)

    async def run():
        replicas, lives, together = Poisoned(), iter([ReplicaLost("died")] * 4), asyncio.Barrier(2)

        async def score(_):
            await together.wait()
            if death := next(lives, None):
                raise death
            return "done"

        replicas.score = score
        resumer = Resumer(load_settings({}), replicas.ping, lambda: None)
        return await asyncio.gather(
            resumer.repeat(replicas.score, ScoreQuery(())), resumer.repeat(replicas.score, ScoreQuery(()))
        )

    assert asyncio.run(asyncio.wait_for(run(), 30)) == ["done", "done"]


def test_a_replica_that_is_broken_or_busy_uses_up_no_retry(tiny_pool):
    lives = [ReplicaBroken("")] * 3 + [2] + [Overloaded(""), ReplicaBroken("")] * 3
    assert collect(Mortal(tiny_pool, lives), PLAIN, max_retries=1)[0].num_tokens == 5


def test_a_new_request_is_refused_at_once_when_the_server_is_busy(tiny_pool):
    with pytest.raises(Overloaded):
        collect(Mortal(tiny_pool, [Overloaded("")]), PLAIN)


def test_the_wait_for_a_replacement_ends(tiny_pool):
    replicas = Mortal(tiny_pool, [1])
    replicas.ping = asyncio.Event().wait
    with pytest.raises(Unavailable, match=r"within 0\.05 seconds"):
        collect(replicas, PLAIN, call_timeout_s=0.05)


def test_a_stream_is_never_finished_by_another_model(tiny_pool):
    replicas = Mortal(tiny_pool, [1])
    replicas.fingerprint = lambda: f"fp{replicas.calls}"
    with pytest.raises(Unavailable, match="another model"):
        collect(replicas, PLAIN)
