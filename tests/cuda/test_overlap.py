"""Graphs with overlap give what serial, eager steps give, however far the host gets ahead of the device."""

import functools
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2_serve.engine import engine as engine_module
from gpt2_serve.engine.kernels.cuda import graphs, load, staging
from gpt2_serve.engine.sampler import Sampler
from gpt2_serve.engine.sequence import Priority, Sequence
from gpt2_serve.engine.sizing import EngineOptions
from gpt2_serve.sampling_params import SamplingParams
from tests.cuda.toy_device import ToyKernels, ToyStream
from tests.models import checkpoint_of, engine_of, random_ids, tiny_model

pytestmark = pytest.mark.triton

VOCAB = 24


class Rolling:
    call = None

    def __call__(self, tokens, num_prompt, logits):
        return np.roll(logits, tokens[-1])


SCORING = {"max_tokens": 0, "score_prompt": True, "priority": Priority.SCORING}
KINDS = {
    "greedy": {"sampling": SamplingParams(temperature=0)},
    "sampled": {"sampling": SamplingParams(top_p=0.9)},
    "stops": {"stop_ids": frozenset({1, 2, 3})},
    "stops later": {"stop_ids": frozenset(range(12)), "min_tokens": 4},
    "biased": {"sampling": SamplingParams(logit_bias=((5, 2.0), (6, -9.0)))},
    "penalized": {"sampling": SamplingParams(repetition_penalty=1.5, frequency_penalty=2)},
    "logprobs": {"logprobs": 2},
    "echo": {"logprobs": 1, "score_prompt": True},
    "processed": {
        "logprobs": 1,
        "sampling": SamplingParams(0.5, top_k=3, logprobs=1, logprobs_mode="processed_logprobs"),
    },
    "callback": {"logprobs": 1, "callback": Rolling(), "may_draft": False},
    "scoring": SCORING,
    "rivals": SCORING | {"following": [1, 2, 3], "score_temperature": 2},
    "queued": {"priority": Priority.QUEUED},
}


@functools.cache
def oracle():
    return tiny_model(n_layer=1, n_embd=2, n_head=1, vocab_size=VOCAB, n_positions=80)


def overlapped(late, **options):
    kernels = ToyKernels(ToyStream(late))
    engine = engine_of(oracle(), kernels, **options)
    engine.graphs, engine.overlap = graphs.StepGraphs(engine, kernels, kernels.stream), True
    return engine


class Drafter:
    """Now and then drafts what each sequence is known to say next, with mistakes."""

    def __init__(self, answers):
        self.answers, self.random = answers, random.Random(0)

    def expects_drafts(self, sequences):
        return self.random.random() < 0.4

    def propose(self, sequences):
        for sequence in (each for each in sequences if each.may_draft):
            size = min(self.random.randrange(4), sequence.max_length - len(sequence.tokens) - 1)
            right = (self.answers[sequence.seed][len(sequence.tokens) :] + [0] * size)[:size]
            sequence.draft = [token if self.random.random() < 0.8 else 4 for token in right]


def sequences_of(rows):
    """Rows are (kind, prompt's length, new tokens, step of arrival, steps until it is cancelled)."""
    return [
        Sequence(random_ids(60, i % 2, VOCAB)[:length], **{"max_tokens": new, "seed": i} | KINDS[kind])
        for i, (kind, length, new, _, _) in enumerate(rows)
    ]


def check(engine, rows, drafts=False):
    expected, found = sequences_of(rows), sequences_of(rows)
    engine_of(oracle(), ToyKernels(ToyStream(late=False)), prefix_cache_bytes=0).run(expected)
    engine.speculator = Drafter([sequence.tokens for sequence in expected]) if drafts else None
    for step in range(25):
        for sequence, (*_, arrival, patience) in zip(found, rows, strict=True):
            if step == arrival:
                engine.add([sequence])
            if patience and step == arrival + patience and not sequence.done:
                sequence.error = "cancelled"
        engine.step()
    engine.run([])
    for sequence, wanted in zip(found, expected, strict=True):
        if sequence.error == "cancelled":
            assert sequence.tokens == wanted.tokens[: len(sequence.tokens)]
        else:
            assert (sequence.error, sequence.tokens) == (None, wanted.tokens)
            assert (sequence.finish_reason, sequence.scores) == (wanted.finish_reason, wanted.scores)
    assert engine.scheduler.num_free_blocks == engine.scheduler.num_blocks


@settings(max_examples=100)
@given(
    rows=st.lists(
        st.tuples(
            st.sampled_from(list(KINDS)),
            st.integers(2, 60),
            st.integers(1, 20),
            st.integers(0, 12),
            st.sampled_from([None, None, None, 1, 2, 5]),
        ),
        min_size=1,
        max_size=9,
    ),
    late=st.booleans(),
    drafts=st.booleans(),
    max_running_rows=st.integers(1, 9),
    max_step_tokens=st.integers(3, 70),
    blocks=st.sampled_from([6, 12, 60]),
    graph_tokens=st.sampled_from([8, 70]),
)
def test_any_traffic_gets_the_answers_of_serial_steps(rows, late, drafts, blocks, graph_tokens, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graphs, "MAX_GRAPH_TOKENS", graph_tokens)  # a larger step is eager
        check(overlapped(late, kv_cache_bytes=blocks * 128, **options), rows, drafts)


def test_every_step_of_a_crowd_is_a_graph_that_starts_before_the_last_is_recorded():
    engine = overlapped(late=True, max_running_rows=8, max_step_tokens=64)
    sequences = sequences_of([("sampled", 5 + 6 * i, 12, 0, None) for i in range(8)])
    for sequence in sequences:
        engine.add([sequence])
        engine.step()
    assert [s.num_computed for s in sequences] == [len(s.tokens) for s in sequences]
    engine.run([])
    assert (engine.kernels.eager_steps, engine.counters.generated) == (0, 96)


def share_one_side(patch):
    patch.setattr(graphs, "SIDES", 1)
    patch.setattr(staging, "SIDES", 1)


def never_wait(patch):
    patch.setattr(ToyStream, "mark", lambda self: lambda: None)


def read_logits_late(patch):
    patch.setattr(engine_module, "_reads_logits", lambda step: False)


def penalize_early(patch):
    patch.setattr(Sampler, "needs_last_tokens", lambda self, sequences: False)


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (share_one_side, "sampled"),
        (never_wait, "sampled"),
        (read_logits_late, "logprobs"),
        (read_logits_late, "echo"),
        (penalize_early, "penalized"),
    ],
)
def test_that_proof_catches_a_planted_fault(monkeypatch, fault, kind):
    rows = [(kind, 9, 40, arrival, None) for arrival in range(4)]  # a late penalty changes few picks
    check(overlapped(late=True, max_running_rows=4), rows)
    fault(monkeypatch)
    with pytest.raises(AssertionError):
        check(overlapped(late=True, max_running_rows=4), rows)


@pytest.mark.parametrize(
    ("fault", "overlap", "expected"),
    [(None, True, True), (None, False, False), (share_one_side, True, False)],
)
def test_overlap_is_checked_at_start_and_falls_back_loudly(monkeypatch, fault, overlap, expected):
    kernels = ToyKernels(ToyStream(late=True))
    monkeypatch.setattr(load, "triton_kernels", lambda device: kernels)
    monkeypatch.setattr(load, "device_stream", lambda: kernels.stream)
    monkeypatch.setattr(load, "check_kernels", lambda *models: True)
    if fault:
        fault(monkeypatch)
    options = EngineOptions(max_running_rows=5, max_step_tokens=64, overlap=overlap)
    engine = load.load_gpu_engine(checkpoint_of(oracle()), "cpu", options, None)
    assert (engine.graphs is not None, engine.overlap) == (True, expected)
    starts = ["FALLING BACK to serial steps"] if fault else []
    assert [warning.partition(",")[0] for warning in engine.warnings] == starts
    check(engine, [("sampled", 9, 12, arrival, None) for arrival in range(3)])
