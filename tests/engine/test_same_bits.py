"""On the CPU kernels, a row's logits depend on that row alone."""

import functools
import os
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2_serve.engine.kernels.cpu.kernels import CpuKernels
from gpt2_serve.engine.kernels.cpu.thread_pool import ThreadPool
from gpt2_serve.engine.model import Model
from gpt2_serve.engine.sequence import Priority, Sequence
from gpt2_serve.engine.sizing import EngineOptions, build_engine
from gpt2_serve.engine.step import block_tables, pack
from gpt2_serve.sampling_params import SamplingParams
from tests.engine.alibi import alibi_checkpoint
from tests.models import all_logits, checkpoint_of, draft_itself, lookups, random_ids, tiny_model

SHAPES = {
    "plain": lambda: checkpoint_of(tiny_model()),
    "wide": lambda: checkpoint_of(tiny_model(n_embd=140, n_head=2, n_inner=333, activation_function="silu")),
    "alibi": alibi_checkpoint,
}


@functools.cache
def model_of(shape, precision):
    return Model(SHAPES[shape](), CpuKernels(precision))


def run(model, rows, threads=1, speculator=None, **options):
    """Runs (length, new tokens, seed, step of arrival) rows. Returns each one's logits, tokens and scores."""
    model.kernels.commands.pool = ThreadPool(threads)
    engine = build_engine(model, EngineOptions(**options))
    engine.speculator = speculator
    for keys, values in engine.caches:  # whatever an earlier sequence left behind must not matter
        keys.array[:] = values.array[:] = float("nan")
    sampling = SamplingParams(temperature=0.9, top_k=50, top_p=0.9, repetition_penalty=1.2)
    sequences = [
        Sequence(random_ids(length, seed), new, sampling, seed, logprobs=2, score_prompt=True, detailed=True)
        for length, new, seed, _ in rows
    ]
    logits = {sequence: {} for sequence in sequences}
    score = engine.scorer._score

    def record(spans, logits_of, logprobs_of):
        targets = [(span.sequence, span.position + i) for span in spans for i in range(len(span.tokens))]

        def recorded(rows):
            found = logits_of(rows)
            for row in model.kernels.read(found):
                sequence, position = targets.pop(0)
                logits[sequence][position] = row[: model.config.vocab_size].tobytes()
            return found

        score(spans, recorded, logprobs_of)

    engine.scorer._score = record
    step = 0
    while not all(sequence.done for sequence in sequences):
        for sequence, (*_, arrival) in zip(sequences, rows, strict=True):
            if arrival == step:
                engine.add([sequence])
        engine.step()
        step += 1
    for sequence in sequences:
        assert sequence.error is None
        assert len(logits[sequence]) == sequence.max_length - 1
    return [(logits[sequence], sequence.tokens, sequence.scores) for sequence in sequences]


@settings(max_examples=60)
@given(
    rows=st.lists(
        st.tuples(st.integers(1, 100), st.integers(1, 20), st.integers(0, 99), st.integers(0, 12)),
        min_size=1,
        max_size=14,
    ),
    budget=st.integers(1, 200),
    max_rows=st.integers(1, 14),
    threads=st.integers(1, 7) | st.sampled_from([16, 17, 33]),
    shape=st.sampled_from(list(SHAPES)),
    precision=st.sampled_from(["float32", "float16", "int16", "int8"]),
)
def test_alone_in_any_batch_joined_late_or_in_chunks(rows, budget, max_rows, threads, shape, precision):
    model = model_of(shape, precision)
    together = run(model, rows, threads, lookups(), max_step_tokens=budget, max_running_rows=max_rows)
    assert together == [run(model, [row], max_running_rows=1)[0] for row in rows]


@pytest.mark.parametrize("precision", ["float32", "float16", "int16", "int8"])
@pytest.mark.parametrize("shape", ["plain", "alibi"])
def test_a_generated_token_has_the_logits_that_it_would_have_in_a_prompt(shape, precision):
    model = model_of(shape, precision)
    ((logits, tokens, _),) = run(model, [(3, 60, 0, 0)])
    assert [row.numpy().tobytes() for row in all_logits(model, tokens[:-1])] == list(logits.values())


@settings(max_examples=60)
@given(
    # Which of two texts it starts as, for how long, its own further tokens, its new ones, and its arrival.
    rows=st.lists(
        st.tuples(
            st.integers(0, 1),
            st.integers(1, 70),
            st.sampled_from([0, 0, 9]),
            st.integers(1, 20),
            st.integers(0, 30),
        ),
        min_size=2,
        max_size=10,
    ),
    budget=st.integers(1, 200),
    blocks=st.integers(10, 40),
    evictable=st.integers(1, 40),
    releases=st.booleans(),
    shape=st.sampled_from(["plain", "alibi"]),
    precision=st.sampled_from(["int16", "int8"]),
)
def test_a_reused_prefix_changes_no_bit(rows, budget, blocks, evictable, releases, shape, precision):
    model = model_of(shape, precision)
    size = model.config.n_layer * model.kernels.block_bytes(model.config)

    def results(**options):
        engine = build_engine(model, EngineOptions(**options))
        for keys, values in engine.caches:
            keys.array[:] = values.array[:] = float("nan")
        sequences = [
            Sequence(random_ids(70, text)[:shared] + random_ids(own, i + 2), new, seed=i, logprobs=203)
            for i, (text, shared, own, new, _) in enumerate(rows)
        ]
        for step in range(31):
            engine.add([s for s, (*_, arrival) in zip(sequences, rows, strict=True) if arrival == step])
            engine.step()
            if releases:
                engine.release_memory()
        engine.run([])
        assert engine.scheduler.num_free_blocks == engine.scheduler.num_blocks
        assert len(engine.scheduler.pool.evictable) <= evictable
        return [(sequence.error, sequence.tokens, sequence.scores) for sequence in sequences]

    shared = results(
        max_step_tokens=budget, kv_cache_bytes=blocks * size, prefix_cache_bytes=evictable * size
    )
    assert shared == results(prefix_cache_bytes=0)


class Informed:
    """Drafts what each sequence is known to say next, with a mistake at random."""

    def __init__(self, answers, seed):
        self.answers, self.random = answers, random.Random(seed)

    def propose(self, sequences):
        for sequence in sequences:
            size = min(self.random.randrange(9), sequence.max_length - len(sequence.tokens) - 1)
            right = (self.answers[sequence.choice][len(sequence.tokens) :] + [0] * size)[:size]
            sequence.draft = [token if self.random.random() < 0.8 else 1 for token in right]


@settings(max_examples=80)
@given(
    samplings=st.lists(
        st.builds(
            SamplingParams,
            temperature=st.sampled_from([0, 0.3, 1]),
            top_k=st.sampled_from([0, 4]),
            top_p=st.sampled_from([1, 0.8]),
            typical_p=st.sampled_from([1, 1, 0.7]),
            repetition_penalty=st.sampled_from([1, 0.8, 1.3]),
            presence_penalty=st.sampled_from([0, 0.5]),
            frequency_penalty=st.sampled_from([0, -0.1, 0.4]),
            logit_bias=st.sampled_from([(), ((7, 4.0), (8, 6.0))]),
        ),
        min_size=1,
        max_size=4,
    ),
    stop_ids=st.sampled_from([frozenset(), frozenset({7, 20})]),
    min_tokens=st.sampled_from([0, 9]),
    logprobs=st.sampled_from([None, 203]),
    seed=st.integers(0, 99),
    drafter=st.sampled_from(["informed", "lookup", "copy", "copy"]),
    shape=st.sampled_from(["plain", "alibi"]),
    precision=st.sampled_from(["float32", "float16", "int16", "int8"]),
)
def test_speculation_changes_no_bit(samplings, seed, drafter, shape, precision, **options):
    precision = precision if drafter != "copy" or precision == "int8" else "int16"

    def results(speculator):
        engine = build_engine(model_of(shape, precision), EngineOptions())
        engine.speculator = speculator
        if speculator and drafter == "copy":
            draft_itself(engine)
        sequences = [
            Sequence(random_ids(5 + 9 * i, seed), 40 - 7 * i, sampling, seed, i, **options)
            for i, sampling in enumerate(samplings)
        ]
        engine.run(sequences)
        # These start from the blocks that the drafts were written to.
        sequels = [Sequence([*sequence.tokens, 3], 1, logprobs=203) for sequence in sequences]
        engine.run(sequels)
        return [(s.tokens, s.scores, s.finish_reason, s.error, s.num_reused) for s in sequences + sequels]

    expected = results(None)
    answers = [tokens for tokens, *_ in expected]
    assert results(Informed(answers, seed) if drafter == "informed" else lookups()) == expected


@pytest.mark.parametrize("precision", ["float32", "float16", "int16", "int8"])
@pytest.mark.parametrize("shape", SHAPES)
def test_64_threads_change_no_bit(shape, precision):
    """They share a panel in strips, and a lone row's attention by blocks and by values."""
    model, rows = model_of(shape, precision), [(120, 12, 0, 0), (3, 5, 1, 1), (9, 4, 2, 2)]
    assert run(model, rows, threads=64) == run(model, rows, threads=1)


@pytest.mark.parametrize("precision", ["float32", "float16", "int16", "int8"])
@pytest.mark.parametrize("vocab_size", [203, 256, 1030])
def test_the_scoring_head_stores_no_logits_and_gives_the_bits_of_those_that_are_stored(precision, vocab_size):
    model = Model(checkpoint_of(tiny_model(vocab_size=vocab_size)), CpuKernels(precision, threads=3))
    engine = build_engine(model, EngineOptions(prefix_cache_bytes=0))
    engine.run([generated := Sequence([vocab_size - 1], 149, seed=1, logprobs=1)])
    model.logits = lambda *_: pytest.fail("logits were stored")
    engine.run(
        scored := [Sequence(generated.tokens[:n], 0, logprobs=0, score_prompt=True) for n in (150, 9, 2)]
    )
    for sequence in scored:
        expected = {
            position: generated.scores[position].logprob for position in range(1, sequence.max_length)
        }
        assert {position: score.logprob for position, score in sequence.scores.items()} == expected


@pytest.mark.parametrize("threads", [2, 5])
@pytest.mark.parametrize("shape", ["plain", "wide"])
def test_prompts_that_are_not_scored_have_the_same_bits_together(shape, threads):
    """Their last layer runs on a few rows, gathered from rows whose width is no whole number of vectors."""
    model = model_of(shape, "int16")

    def results(seeds, threads):
        model.kernels.commands.pool = ThreadPool(threads)
        sequences = [Sequence(random_ids(7, seed), 2, seed=seed, logprobs=203) for seed in seeds]
        build_engine(model, EngineOptions()).run(sequences)
        return [(sequence.tokens, sequence.scores) for sequence in sequences]

    alone = [results([seed], 1)[0] for seed in range(30)]
    assert all(results(range(30), threads) == alone for _ in range(10))


@pytest.mark.parametrize("outputs", [[], [0], [39], [3, 17, 18, 39]], ids=str)
@pytest.mark.parametrize("precision", ["int16", "int8"])
def test_the_last_layer_finishes_only_the_rows_that_are_read(precision, outputs):
    model = model_of("plain", precision)
    kernels, plan = model.kernels, [(Sequence(random_ids(40), 0, blocks=[0, 1, 2]), 40)]

    def forward(outputs):
        caches = [kernels.cache(model.config, 3) for _ in model.layers]
        for keys, values in caches:
            keys.array[:] = values.array[:] = 0
        batch = pack(plan, block_tables(40)).batch
        hidden = kernels.read(model.forward(kernels.prepare(batch), caches, outputs))
        return hidden, [part.array.tobytes() for cache in caches for part in cache]

    (every, all_cached), (some, cached) = forward(None), forward(np.array(outputs, np.int32))
    assert (some.tobytes(), cached) == (every[outputs].tobytes(), all_cached)


def test_a_step_that_is_given_up_for_a_live_request_changes_no_bit():
    def scores(interrupted):
        engine = build_engine(model_of("plain", "int16"), EngineOptions())
        engine.add(
            [row := Sequence(random_ids(90), 3, priority=Priority.QUEUED, logprobs=1, score_prompt=True)]
        )
        if interrupted:
            engine.interrupt_for(Priority.LIVE)
            assert (engine.step(), row.num_computed) == ([], 0)
            engine.forget_interruptions()
        engine.run([])
        return row.tokens, row.scores

    assert scores(interrupted=True) == scores(interrupted=False)


@pytest.mark.parametrize("precision", ["float16", "int16"])
def test_threads_that_lose_their_cores_mid_task_change_no_bit(precision):
    """Large enough, and with threads enough, that matmuls are often overdue and computed twice."""
    model = Model(checkpoint_of(tiny_model(n_embd=600, n_head=6, vocab_size=5000)), CpuKernels(precision))
    rows = [(5, 140, 0, 0), (2, 100, 1, 7)]
    expected = run(model, rows)
    assert run(model, rows, threads=2) == expected
    for _ in range(20):
        assert run(model, rows, threads=2 * os.cpu_count() + 1) == expected
        if model.kernels.commands.pool.repeated_tasks:
            return
    pytest.fail("no task was computed twice")


@settings(max_examples=40)
@given(
    sampling=st.builds(
        SamplingParams,
        temperature=st.sampled_from([0, 0.7]),
        top_k=st.sampled_from([0, 9]),
        top_p=st.sampled_from([1, 0.8]),
        min_p=st.sampled_from([0, 0.1]),
        typical_p=st.sampled_from([1, 0.7]),
        repetition_penalty=st.sampled_from([1, 1.3]),
        allowed_token_ids=st.sampled_from([(), (3, 100, 202), (201,)]),
    ),
    seed=st.integers(0, 99),
)
def test_threads_that_share_out_the_vocabulary_pick_the_same_tokens(sampling, seed):
    def tokens(threads):
        model = model_of("plain", "int16")
        model.kernels.commands.pool = ThreadPool(threads)
        build_engine(model, EngineOptions()).run([sequence := Sequence(random_ids(5), 8, sampling, seed)])
        assert sequence.error is None
        return sequence.tokens

    assert tokens(9) == tokens(1)
