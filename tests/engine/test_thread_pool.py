"""How the CPU kernels' threads go through a command buffer, and how they wait."""

import itertools

import numpy as np
import pytest

from gpt2_serve.engine.kernels.cpu import rowwise, sampling, thread_pool
from gpt2_serve.engine.kernels.cpu.kernels import CpuKernels
from gpt2_serve.engine.model import Model
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.engine.sizing import EngineOptions, build_engine
from tests.models import all_logits, checkpoint_of, engine_of, tiny_model


def test_an_operation_with_no_rows_does_not_end_the_command_buffer():
    model = engine_of(tiny_model(), CpuKernels("float32", 1)).model
    expected, commands = all_logits(model, [1, 2, 3]), model.kernels.commands
    all_logits(model, [4, 5, 6])  # which leaves other values in the buffers
    add = commands.add
    commands.add = lambda *operation, **kind: (add(rowwise.take, 0), add(*operation, **kind))
    np.testing.assert_array_equal(all_logits(model, [1, 2, 3]), expected)


@pytest.mark.parametrize("pause_ns", [1, 50])
def test_a_thread_spins_for_a_time_however_long_a_pause_takes(pause_ns, monkeypatch):
    clock = itertools.count(0, pause_ns)
    monkeypatch.setattr(thread_pool, "monotonic_ns", clock.__next__)
    monkeypatch.setattr(thread_pool, "atomic_read", lambda done: 0)
    monkeypatch.setattr(thread_pool, "pause", lambda: None)
    assert thread_pool._stalled.py_func(None, 1, 1000)
    assert 1000 < next(clock) <= 1100


@pytest.mark.parametrize("precision", ["int16", "float16"])
def test_one_row_of_gpt2_gives_32_threads_a_task_in_every_matmul_and_in_attention_and_sampling(precision):
    checkpoint = checkpoint_of(tiny_model(n_embd=768, n_head=12, n_layer=1, n_inner=3072, vocab_size=3000))
    model = Model(checkpoint, CpuKernels(precision, 32))
    commands, tasks = model.kernels.commands, []
    add = commands.add
    commands.add = lambda kernel, count, *rest, **kind: (
        tasks.append((kernel, count)),
        add(kernel, count, *rest, **kind),
    )
    build_engine(model, EngineOptions()).run([Sequence([1], 1)])
    model.close()
    assert sum(count >= 32 for _, count in tasks) == 9  # five matmuls, and two each to attend and to sample
    # What is left reads one row of 768 values, or picks. An integer matmul does a layer's norm itself.
    alone = [kernel for kernel, count in tasks if count < 32]
    norms = [rowwise.layer_norm] * (2 if precision == "float16" else 0)
    assert alone == [rowwise.embed, *norms, rowwise.layer_norm, rowwise.dot, sampling.sample]
