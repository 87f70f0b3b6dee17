"""The engine's hidden states, against transformers', and under any load."""

import numpy as np
import pytest

from gpt2_serve.engine.kernels.cpu.kernels import CpuKernels
from gpt2_serve.engine.sequence import Priority, Sequence
from gpt2_serve.sampling_params import SamplingParams
from tests.models import engine_of, oracle_states, random_ids, relative_error, wanting_states


def test_every_layer_is_transformers_when_read_in_chunks(oracle, kernels):
    ids = random_ids(70)
    sequences = [wanting_states(ids, layer, first) for layer in range(3) for first in (0, 69)]
    engine_of(oracle, kernels, max_step_tokens=48).run(sequences)
    for states in (sequence.hidden_states for sequence in sequences):
        assert (
            relative_error(states.rows[0], oracle_states(oracle, ids)[states.layers[0]][states.first :])
            < 1e-4
        )


@pytest.mark.parametrize("precision", ["float32", "float16", "int16", "int8"])
def test_states_and_their_neighbours_have_the_same_bits_at_any_load(oracle, precision):
    ids = random_ids(75)

    def work():
        others = [
            Sequence(ids[:50], 30, SamplingParams(top_k=5), logprobs=1),
            Sequence(random_ids(9, 1), 30, seed=1),
            Sequence(random_ids(90, 2), 0, score_prompt=True, priority=Priority.SCORING),
        ]
        return others + [wanting_states(ids, layer, first) for layer in range(3) for first in (74, 0)]

    def results(sequences):
        assert not any(sequence.error for sequence in sequences)
        return [
            (s.tokens, dict(s.scores), s.hidden_states and s.hidden_states.rows.tobytes()) for s in sequences
        ]

    alone, engine = work(), engine_of(oracle, CpuKernels(precision), prefix_cache_bytes=0)
    for sequence in alone:
        engine.run([sequence])
    for step_tokens in (23, 200):
        crowd = work()
        engine_of(oracle, CpuKernels(precision, threads=2), max_step_tokens=step_tokens).run(crowd)
        assert results(crowd) == results(alone)
        # A last token's state needs only the keys and values before it.
        assert [sequence.num_reused for sequence in crowd[-2:]] == [74, 0]


def test_a_step_that_is_given_up_loses_no_state(oracle):
    engine = engine_of(oracle, CpuKernels("float32"), max_step_tokens=40)
    undisturbed, disturbed = (wanting_states(random_ids(75), 1) for _ in range(2))
    engine.run([undisturbed])
    engine.add([disturbed])
    engine.step()
    engine.interrupt_for(Priority.LIVE)
    engine.step()
    assert disturbed.num_computed == 40
    engine.forget_interruptions()
    engine.run([])
    assert np.array_equal(disturbed.hidden_states.rows, undisturbed.hidden_states.rows)
