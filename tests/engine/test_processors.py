"""Logits processors and beam searches, in the engine's batch."""

import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2_serve.engine.batch import BLOCK_SIZE
from gpt2_serve.engine.beam_search import BeamSearch
from gpt2_serve.engine.kernels.cpu.kernels import CpuKernels
from gpt2_serve.engine.kernels.cuda.graphs import StepGraphs
from gpt2_serve.engine.model import Model
from gpt2_serve.engine.processors import processors_for
from gpt2_serve.engine.sequence import Priority, Sequence
from gpt2_serve.engine.sizing import EngineOptions, build_engine
from gpt2_serve.errors import DeadEnd
from gpt2_serve.sampling_params import SamplingParams
from tests.cuda.toy_device import ToyKernels, ToyStream
from tests.models import checkpoint_of, draft_itself, lookups, random_ids, tiny_model

VOCAB = 40
KINDS = {
    "plain": SamplingParams(temperature=0),
    "n-grams": SamplingParams(temperature=0, no_repeat_ngram_size=4, logprobs=1),
    "phrases": SamplingParams(typical_p=0.6, bad_words_ids=tuple((i, i % 7) for i in range(VOCAB))),
    "allowed": SamplingParams(allowed_token_ids=(3, 33), min_tokens=2),
    "dead end": SamplingParams(allowed_token_ids=(3, 33), no_repeat_ngram_size=3),
    "beams": SamplingParams(num_beams=3, n=2, stop_token_ids=(1, 2), logprobs=2),
    "wide": SamplingParams(num_beams=6, no_repeat_ngram_size=2, repetition_penalty=1.2),
    "dying beams": SamplingParams(num_beams=4, allowed_token_ids=(3, 33), no_repeat_ngram_size=3),
}


@functools.cache
def checkpoint():
    return checkpoint_of(tiny_model(vocab_size=VOCAB, n_positions=80, n_embd=8, n_head=2, n_layer=1))


@functools.cache
def cpu_model():
    return Model(checkpoint(), CpuKernels("int16"))


def engine_on(device, overlap=False, **options):
    if device == "cpu":
        return build_engine(cpu_model(), EngineOptions(**options))
    kernels = ToyKernels(ToyStream(late=overlap))
    engine = build_engine(Model(checkpoint(), kernels), EngineOptions(**options))
    if overlap:
        engine.graphs, engine.overlap = StepGraphs(engine, kernels, kernels.stream), True
    return engine


def request(params, length, new, seed=0, **options):
    options = {"processors": processors_for(params, (), VOCAB), "logprobs": params.logprobs} | options
    options |= {"stop_ids": frozenset(params.stop_token_ids), "min_tokens": params.min_tokens}
    prompt = random_ids(50, seed % 2, VOCAB)[:length]
    sequences = [Sequence(prompt.copy(), new, params, seed, i, **options) for i in range(params.n)]
    if params.num_beams > 1:
        BeamSearch(sequences)
    return sequences


def outcome(sequences):
    return [(s.tokens, s.finish_reason, s.error, dict(s.scores)) for s in sequences]


@pytest.mark.parametrize("device", ["cpu", pytest.param("toy GPU", marks=pytest.mark.triton)])
@settings(max_examples=40)
@given(
    # A kind, its prompt's length, its new tokens, its step of arrival, and the step that cancels it.
    rows=st.lists(
        st.tuples(
            st.sampled_from(list(KINDS)),
            st.integers(1, 50),
            st.integers(2, 24),
            st.integers(0, 20),
            st.sampled_from([None, None, None, 9, 22]),
            st.sampled_from([Priority.LIVE, Priority.LIVE, Priority.QUEUED]),
        ),
        min_size=2,
        max_size=8,
    ),
    max_running_rows=st.integers(5, 16),
    max_step_tokens=st.sampled_from([2, 7, 64, 130]),
    blocks=st.sampled_from([24, 80]),
)
def test_the_same_bits_alone_and_in_any_traffic(device, rows, blocks, **options):
    def requests():
        return [request(KINDS[row[0]], *row[1:3], seed, priority=row[5]) for seed, row in enumerate(rows)]

    expected, found, alone = requests(), requests(), engine_on(device, prefix_cache_bytes=0)
    for sequences in expected:
        alone.run(sequences)
    engine = engine_on(device, overlap=True, kv_cache_bytes=blocks * alone.block_bytes, **options)
    engine.speculator = lookups()
    if device == "cpu" and len(rows) % 2:
        draft_itself(engine)
    for step in range(25):
        for sequences, (*_, arrival, cancelled_at, _) in zip(found, rows, strict=True):
            if step == arrival:
                engine.add(sequences)
            if step == cancelled_at and not sequences[0].done:
                sequences[0].error = "cancelled"
        engine.step()
    engine.run([])
    for sequences, wanted in zip(found, expected, strict=True):
        assert sequences[0].error == "cancelled" or outcome(sequences) == outcome(wanted)
    scheduler = engine.scheduler
    assert (scheduler.num_free_blocks, scheduler.num_running) == (scheduler.num_blocks, 0)
    assert engine._tables == engine._sampler._params == engine._sampler.failures == {}


def test_beams_run_in_the_batch_read_their_prompt_once_and_share_blocks():
    engine = engine_on("cpu")
    (leader,), (beside,) = request(SamplingParams(num_beams=5), 35, 40), request(KINDS["plain"], 1, 40, 1)
    engine.add([leader])
    engine.add([beside])
    for _ in range(39):
        engine.step()
    beams = list(leader.search.beams)
    assert (engine.counters.steps, engine.counters.tokens) == (39, 35 + 1 + 38 * (5 + 1))
    assert len({tuple(beam.tokens) for beam in beams}) == len({beam.blocks[-1] for beam in beams}) == 5
    for beam in beams:
        for i, block in enumerate(beam.blocks[:-1]):  # a full block is shared wherever the past is
            end = (i + 1) * BLOCK_SIZE + 1
            assert beam.tokens[:end] != beams[0].tokens[:end] or block == beams[0].blocks[i]
    assert len({beam.blocks[2] for beam in beams}) < 5  # which holds generated tokens


class Fails:
    option, reads_tokens = "broken", True

    def __init__(self, length):
        self.length = length

    def apply(self, tokens, mask):
        if len(tokens) == self.length:
            raise KeyError("planted")

    def fork(self):
        return self


@pytest.mark.parametrize("kind", ["plain", "beams"])
def test_a_processors_failure_fails_its_own_request(kind):
    engine, (expected,), (beside,) = engine_on("cpu"), *(request(KINDS["plain"], 5, 30) for _ in range(2))
    engine.run([expected])
    draft_itself(engine)
    broken = request(KINDS[kind].changed(stop_token_ids=()), 5, 30, processors=(Fails(25),))
    engine.run([*broken, beside])
    assert (broken[0].error, broken[0].refusal) == ("KeyError: 'planted'", None)
    assert len(broken[0].tokens) == (25 if kind == "plain" else 5)
    assert outcome([beside]) == outcome([expected])


def test_stop_tokens_that_fill_the_vocabulary_are_a_dead_end():
    sequences = request(SamplingParams(stop_token_ids=tuple(range(VOCAB)), min_tokens=1), 3, 3)
    engine_on("cpu").run(sequences)
    assert isinstance(sequences[0].refusal, DeadEnd)
