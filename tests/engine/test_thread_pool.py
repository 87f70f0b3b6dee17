"""How the CPU kernels' threads go through a command buffer, and how they wait."""

import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest

from gpt2_serve.engine.kernels.cpu import rowwise, sampling, thread_pool
from gpt2_serve.engine.kernels.cpu.kernels import CpuKernels
from gpt2_serve.engine.kernels.cpu.memory import at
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


@numba.njit(nogil=True)
def stalled(counter, goal, limit_ns):
    return thread_pool._stalled(at(counter, 0), goal, limit_ns)


@pytest.fixture
def spin():
    """Starts the compiled wait for a counter to reach 2. Its future gives the verdict and the time of it."""
    counter = np.zeros(1, np.int32)
    assert not stalled(counter, 0, 0)  # this compiles it

    def start(limit_s):
        return counter, pool.submit(lambda: (stalled(counter, 2, int(limit_s * 1e9)), time.monotonic()))

    with ThreadPoolExecutor(1) as pool:
        yield start
        counter[0] = 2  # so that the thread ends even if the test has failed


@pytest.mark.parametrize("limit_s", [0.001, 0.2])
def test_a_thread_spins_until_its_limit_and_then_reports_a_stall(spin, limit_s):
    began = time.monotonic()
    _, waiting = spin(limit_s)
    is_stalled, ended = waiting.result(30)
    assert is_stalled
    assert ended - began >= limit_s


def test_a_spinning_thread_sees_another_finish_the_tasks(spin):
    counter, waiting = spin(limit_s=600)
    time.sleep(0.05)
    assert not waiting.done()
    counter[0] = 2
    assert waiting.result(30)[0] is False


def test_each_task_that_ends_starts_the_limit_again(spin):
    counter, waiting = spin(limit_s=2)
    time.sleep(0.3)
    rose = time.monotonic()
    counter[0] = 1
    is_stalled, ended = waiting.result(30)
    assert is_stalled
    assert ended - rose >= 2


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
