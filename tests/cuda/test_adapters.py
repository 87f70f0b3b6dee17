"""Adapters on the Triton kernels: against PEFT, in any company, and inside graphs."""

import numpy as np
import pytest

from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.engine.step import all_logits
from gpt2_serve.sampling_params import SamplingParams
from tests.cuda.stand_ins import kernels_here, stream_here, sum_in_order
from tests.cuda.test_graphs import with_graphs
from tests.engine.adapters import random_adapter, with_peft
from tests.models import engine_of, oracle_logits, random_ids

pytestmark = pytest.mark.triton


@pytest.mark.parametrize("capability", [(8, 0), (7, 5)], ids=str)
def test_logits_match_pefts(oracle, capability):
    pytest.importorskip("peft")
    engine, ids = engine_of(oracle, kernels_here(capability)), random_ids(19, 0, 61)
    options = {"r": 3, "rank_pattern": {"c_fc": 18}, "target_modules": ["c_attn", "c_proj", "c_fc"]}
    model, weights = with_peft(oracle, engine.model.config, **options)
    found = all_logits(engine.model, ids, adapter=engine.load_adapter(weights))
    expected = oracle_logits(model, ids).numpy()
    assert (
        abs(found - expected).max()
        < 0.02 * expected.std()
        < abs(found - oracle_logits(oracle, ids).numpy()).mean()
    )


def test_a_row_has_the_same_bits_in_a_mixed_graph_as_alone_and_an_overflow_fails_its_own(oracle, monkeypatch):
    def scores(engine, rows):
        sequences = [
            Sequence(random_ids(3, i, 61), 2, SamplingParams(temperature=0), logprobs=0, adapter=adapters[i])
            for i in rows
        ]
        with np.errstate(all="ignore"):
            engine.run(sequences)
        return [sequence.error or sequence.scores.rows.tobytes() for sequence in sequences]

    sum_in_order(monkeypatch)
    eager, graphed = (engine_of(oracle, kernels_here(), max_running_rows=6, max_step_tokens=24) for _ in "ab")
    kinds = (0, 2), (1, 17, [0, 3]), (2, 1, [2], 1e6)
    small, wide, huge = (eager.load_adapter(random_adapter(eager.model.config, *kind)) for kind in kinds)
    adapters = small, None, huge, wide, small, small  # the last run crosses into another tile of rows
    with_graphs(graphed, stream_here()).kernels.prepare = None  # which an eager step would call
    found = scores(graphed, range(6))
    assert [i for i, each in enumerate(found) if isinstance(each, str)] == [2]
    assert [found[i] for i in (1, 3, 5)] == [scores(eager, [i])[0] for i in (1, 3, 5)]
