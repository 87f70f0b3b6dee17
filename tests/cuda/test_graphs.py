"""Buckets, padding rows, and whether a step is safe to capture."""

import contextlib
import gc
import itertools
import weakref

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gpt2_serve.engine.batch import BLOCK_SIZE
from gpt2_serve.engine.kernels.cuda.cards import card_for
from gpt2_serve.engine.kernels.cuda.graphs import StepGraphs, buckets
from gpt2_serve.engine.kernels.cuda.residual import values_of
from gpt2_serve.engine.model import Model
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.engine.sizing import EngineOptions, build_engine
from gpt2_serve.messages import LOGITS
from gpt2_serve.sampling_params import SamplingParams
from tests.cuda.stand_ins import DryKernels, ImmediateStream, kernels_here, record, stream_here
from tests.engine.alibi import alibi_checkpoint
from tests.models import (
    checkpoint_of,
    engine_of,
    oracle_greedy,
    oracle_logits,
    oracle_states,
    random_ids,
    relative_error,
    tiny_model,
    wanting_states,
)

pytestmark = pytest.mark.triton


def with_graphs(engine, stream):
    engine.graphs = StepGraphs(engine, engine.kernels, stream)
    return engine


@pytest.mark.parametrize(
    ("max_rows", "expected"),
    [(1, [1]), (5, [1, 2, 4, 5]), (256, [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256])],
)
def test_buckets_end_at_the_largest_batch(max_rows, expected):
    assert buckets(max_rows) == expected


def test_little_of_a_bucket_of_tokens_is_padding():
    sizes = buckets(4096, fine=True)
    assert all(size - (below + 1) < size / 5 for below, size in itertools.pairwise(sizes) if below >= 64)
    assert len(sizes) < 35


def test_hidden_states_are_read_in_an_eager_step_between_overlapped_graphs(oracle):
    engine = engine_of(oracle, kernels_here(), max_running_rows=2, max_step_tokens=16)
    with_graphs(engine, stream_here()).overlap = True
    engine.add([stream := Sequence([5, 6], 4, SamplingParams(temperature=0))])
    engine.step()
    ids = random_ids(3, 0, 61)
    engine.run(texts := [wanting_states(ids, 0), wanting_states(ids, 1)])
    assert stream.generated == oracle_greedy(oracle, [5, 6], 4)
    for text, expected in zip(texts, oracle_states(oracle, ids), strict=True):
        assert relative_error(text.hidden_states.rows[0], expected) < 5e-3


def test_logits_and_the_logit_lens_are_read_beside_graphs(oracle):
    engine = with_graphs(
        engine_of(oracle, kernels_here(), max_running_rows=2, max_step_tokens=16), stream_here()
    )
    ids = random_ids(3, 0, 61)
    lens = Sequence(ids[:2], 0, score_prompt=True, following=ids[2:], score_layer=0)
    engine.run([lens, text := wanting_states(ids, LOGITS)])
    assert np.allclose(text.hidden_states.rows[0], oracle_logits(oracle, ids), atol=0.02)
    with torch.no_grad():
        table = oracle.lm_head(
            oracle.transformer.ln_f(torch.from_numpy(oracle_states(oracle, ids)[0]))
        ).log_softmax(1)
    assert np.allclose(lens.scores.rows[:, 0], table[[0, 1], ids[1:]], atol=0.02)


def test_replays_of_mixed_steps_equal_eager_steps_and_padding_touches_no_sequence(oracle):
    def generate(engine):
        # Prompts join beside rows that decode, and rows leave, so what pads a bucket was real a step before.
        sequences = [
            Sequence(random_ids(19, 0, 61), 4, SamplingParams(top_k=9), seed=1),
            Sequence(random_ids(14, 1, 61), 3, SamplingParams(temperature=0)),
            Sequence(
                random_ids(3, 2, 61), 2, SamplingParams(frequency_penalty=1), logprobs=1, score_prompt=True
            ),
        ]
        for sequence in sequences:
            engine.add([sequence])
            engine.step()
        engine.run([])
        return sequences

    eager, graphed = (engine_of(oracle, kernels_here(), max_running_rows=4, max_step_tokens=24) for _ in "ab")
    with_graphs(graphed, stream_here()).overlap = True
    graphed.kernels.prepare = None  # which an eager step would call
    for engine in (eager, graphed):
        engine.caches[0].zero_()
    expected, found = generate(eager), generate(graphed)
    assert [(row.error, len(row.scores)) for row in found] == [(None, 0), (None, 0), (None, 4)]
    assert [row.tokens for row in found] == [row.tokens for row in expected]
    for row, wanted in zip(found, expected, strict=True):
        assert [s.logprob for s in row.scores.values()] == pytest.approx(
            [s.logprob for s in wanted.scores.values()], abs=0.01
        )
    held = eager.scheduler.num_blocks * BLOCK_SIZE
    torch.testing.assert_close(graphed.caches[0][:held], eager.caches[0][:held], atol=0.01, rtol=0)
    assert graphed.caches[0][held].any()  # the padding row's own slot


def test_a_draft_is_checked_in_one_replay():
    oracle = tiny_model(n_layer=1, n_embd=8, n_head=1, n_positions=32, vocab_size=20)
    engine = with_graphs(
        engine_of(oracle, kernels_here(), max_running_rows=4, max_step_tokens=14), stream_here()
    )
    prompt = random_ids(14, 0, 20)  # so that the draft crosses into a new block
    expected = oracle_greedy(oracle, prompt, 5, repetition_penalty=3.0)
    engine.add([sequence := Sequence(prompt, 5, SamplingParams(temperature=0, repetition_penalty=3.0))])
    engine.step()
    engine.kernels.prepare = None  # which an eager step would call
    sequence.draft = [*expected[1:3], (expected[3] + 1) % 20]
    engine.step()
    assert sequence.generated == expected[:4]
    engine.step()
    assert sequence.generated == expected


def test_a_step_with_more_edits_than_the_buffers_hold_runs_eagerly():
    oracle = tiny_model(n_layer=1, n_embd=8, n_head=1, n_positions=8, vocab_size=20)
    engine = with_graphs(engine_of(oracle, kernels_here(), max_running_rows=1), stream_here())
    sequence = Sequence(
        [1], 2, SamplingParams(logit_bias=tuple((token, 100.0 * (token == 17)) for token in range(20)))
    )
    engine.run([sequence])
    assert sequence.generated == [17, 17]


class Unsafe(Exception):
    pass


class NoHostWork(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags):
            raise Unsafe(f"{operation} waits for the device")
        places = [x.device if isinstance(x, torch.Tensor) else x for x in tree_leaves((args, kwargs))]
        if any(isinstance(place, torch.device) and place.type != "meta" for place in places):
            raise Unsafe(f"{operation} touches the host")
        return operation(*args, **kwargs or {})


class NoHostData(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (
            torch.tensor,
            torch.as_tensor,
            torch.Tensor.tolist,
            torch.Tensor.numpy,
            torch.Tensor.new_tensor,
        ):
            raise Unsafe(f"{function.__name__} moves data to or from the host")
        return function(*args, **kwargs or {})


def capture_dry(step):
    with NoHostData(), NoHostWork():
        return (lambda: None), step()


DRY_STREAM = ImmediateStream(capture_dry)


@pytest.mark.parametrize("capability", [(7, 5), (9, 0)], ids=str)
@pytest.mark.parametrize("alibi", [False, True])
def test_a_step_neither_waits_for_the_device_nor_touches_the_host(capability, alibi):
    kernels = DryKernels(card_for(capability))
    model = Model(alibi_checkpoint() if alibi else checkpoint_of(tiny_model()), kernels)
    with_graphs(build_engine(model, EngineOptions(max_running_rows=24, max_step_tokens=100)), DRY_STREAM)
    launched = [kernel.fn.__name__ for kernel, _, _ in kernels.launches]
    assert launched.count("embed") == 2 * len(buckets(100, fine=True))  # with adapters, and without
    assert launched.count("sample") == len(buckets(24 + 2 * 3))  # with the reserves


class OtherLaunches(TorchDispatchMode):
    """Notes PyTorch's own kernels. Views and allocations launch none."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view and operation is not torch.ops.aten.empty.memory_format:
            self.operations.append(operation)
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize(("adapted", "launches"), [(False, 64), (True, 112)])
@pytest.mark.parametrize("rows", [1, 256])
def test_a_step_of_twelve_layers_is_64_launches_and_one_more_for_each_matmul_with_adapters(
    rows, adapted, launches
):
    kernels = DryKernels(card_for((9, 0)))
    engine = engine_of(tiny_model(n_layer=12), kernels, max_running_rows=rows, max_step_tokens=rows)
    graphs = with_graphs(engine, ImmediateStream(lambda work: (work, work()))).graphs
    kernels.launches.clear()
    with OtherLaunches() as others:
        graphs._layers[rows, adapted]()
        graphs._heads[rows][0]()
    assert (len(kernels.launches), others.operations) == (launches, [])


def test_close_frees_the_graphs_and_the_cache_without_the_garbage_collector(oracle):
    engine = with_graphs(engine_of(oracle, DryKernels(card_for((9, 0))), max_running_rows=1), DRY_STREAM)
    engine.kernels.launches.clear()
    held = [weakref.ref(part) for part in (engine.graphs, *engine.caches, *engine.model.layers)]
    gc.disable()
    try:
        engine.close()
        assert {part() is None for part in held} == {True}
    finally:
        gc.enable()


FAULTS = {
    "item": lambda x: x * x.max().item(),
    "a branch on data": lambda x: x if x.sum() > 0 else -x,
    "a mask": lambda x: x[x[:, 0] > 0],
    "nonzero": lambda x: x + len(x.nonzero()),
    "unique": lambda x: x + x.unique().sum(),
    "tolist": lambda x: x + x.tolist()[0][0],
    "a copy to the host": lambda x: x.cpu().to(x.device),
    "a new tensor": lambda x: x * torch.tensor([1.0], device=x.device),
    "a copy from NumPy": lambda x: x * torch.from_numpy(np.ones(1, np.float32)).to(x.device),
    "a host tensor": lambda x: x * torch.ones(()),
    "a list of indices": lambda x: x[[0]],
}


@pytest.mark.parametrize("part", ["embed", "head"])  # one in each kind of graph
@pytest.mark.parametrize("fault", FAULTS)
def test_that_check_catches_a_planted_fault(oracle, fault, part):
    engine = engine_of(oracle, DryKernels(card_for((9, 0))), max_running_rows=1, max_step_tokens=1)
    layer = getattr(engine.model, part)
    setattr(engine.model, part, lambda *given: FAULTS[fault](values_of(layer(*given))))
    with pytest.raises(Unsafe):
        with_graphs(engine, DRY_STREAM)


@pytest.mark.parametrize("fault", [None, "Python state", "a rebound buffer"])
def test_a_replay_on_new_contents_catches_what_was_baked_in(fault):
    state = {"scale": 1.0, "buffer": torch.ones(3)}

    def step():
        return state["buffer"][:2] * state["scale"] + 1

    replay, output = record(step)
    state["buffer"].fill_(5)
    if fault == "Python state":
        state["scale"] = 2.0
    if fault == "a rebound buffer":
        state["buffer"] = torch.zeros(3)
    replay()
    with pytest.raises(AssertionError) if fault else contextlib.nullcontext():
        torch.testing.assert_close(output, step())
