"""The Triton sampler's search for the cut-off of top_k and top_p, against a sort."""

import functools

import numpy as np
import pytest
import torch

from gpt2_serve.engine.kernels.cuda import kernels as triton_kernels
from gpt2_serve.engine.kernels.cuda import sampling
from gpt2_serve.engine.sampler import Sampler
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.sampling_params import SamplingParams
from tests.cuda import DEVICE
from tests.cuda.stand_ins import kernels_here, record
from tests.engine.gumbel import key_that_picks, picks, set_keys

pytestmark = pytest.mark.triton
interpreted = pytest.mark.skipif(DEVICE.type == "cuda", reason="it changes functions within a kernel")

SIZE = 300
RANKS = np.arange(SIZE)
NORMAL = np.sort(np.random.default_rng(0).normal(size=SIZE))[::-1]
# Each row falls, so the tokens that are kept come first.
CASES = {
    "top_k": (NORMAL * 3 - 100, SamplingParams(top_k=200, temperature=5)),
    "top_p": (NORMAL * 2 - 100, SamplingParams(top_p=0.95, temperature=0.8)),
    "both": (NORMAL, SamplingParams(top_k=140, top_p=0.9)),
    "gaps one bit apart": (np.r_[0, -1 - RANKS[1:] * 2.0**-23], SamplingParams(top_k=131)),
    "gaps of every size": (-(2.0 ** (RANKS / 3 - 60)), SamplingParams(top_k=7)),
    "a tie at the cut-off": (-(RANKS // 10) / 8, SamplingParams(top_k=25)),
    "a flat row": (np.zeros(SIZE), SamplingParams(top_p=0.1)),
}


@pytest.fixture(autouse=True)
def several_blocks(monkeypatch):
    monkeypatch.setattr(triton_kernels, "MAX_VOCAB_BLOCK", 128)


def last_by_sorting(logits, params):
    logits = logits.astype(np.float32).astype(np.float64)
    kept = logits[logits >= logits[(params.top_k or SIZE) - 1]]
    cumulative = np.exp((kept - kept[0]) / params.temperature).cumsum()
    return int((kept >= kept[np.searchsorted(cumulative, params.top_p * cumulative[-1])]).sum()) - 1


@functools.cache
def probes(name):
    """Returns keys that pick the last token to keep and, were it kept, the next. Also their right picks."""
    logits, params = CASES[name]
    weights, last = np.exp((logits - logits[0]) / params.temperature), last_by_sorting(logits, params)
    keys = np.array(
        [key_that_picks(weights * (token >= RANKS), token) for token in (last, min(last + 1, SIZE - 1))]
    )
    return keys, picks(weights * (last >= RANKS), keys).tolist()


def inputs_of(name):
    logits, params = CASES[name]
    rows = set_keys(Sampler(SIZE).pack([Sequence([0], 1, params) for _ in range(2)]), probes(name)[0])
    return torch.tensor(np.array([logits] * 2, np.float32), device=DEVICE), rows


@pytest.mark.parametrize("name", CASES)
def test_it_keeps_what_a_sort_keeps(name):
    assert kernels_here().sample(*inputs_of(name), SIZE).tolist() == probes(name)[1]


@interpreted
@pytest.mark.parametrize(
    ("name", "function", "fault"),
    [
        ("top_k", "_store_gaps", lambda widest: widest / 2),
        ("top_p", "_three_masses", lambda masses: masses[::-1]),
        ("gaps one bit apart", "_narrowed", lambda bounds: (bounds[0] + 64, *bounds[1:])),
        ("both", "_mass", lambda mass: mass * 1.05),
    ],
    ids=["starts too narrow", "mixes up its limits", "stops early", "misjudges the whole"],
)
def test_that_check_catches_a_planted_fault(monkeypatch, name, function, fault):
    sound = getattr(sampling, function)
    monkeypatch.setattr(sampling, function, lambda *arguments: fault(sound(*arguments)))
    assert kernels_here().sample(*inputs_of(name), SIZE).tolist() != probes(name)[1]


@interpreted
@pytest.mark.parametrize(("name", "most"), [("top_k", 6), ("top_p", 6), ("a tie at the cut-off", 16)])
def test_it_takes_few_passes_over_the_row(monkeypatch, name, most):
    passes, weigh = [], sampling._three_masses
    monkeypatch.setattr(sampling, "_three_masses", lambda *arguments: passes.append(1) or weigh(*arguments))
    kernels_here().sample(*inputs_of(name), SIZE)
    assert 0 < len(passes) / 2 <= most  # there are two rows


@interpreted
def test_a_replay_reads_new_options_and_nothing_that_was_left_in_the_scratch(monkeypatch):
    kernels, (logits, rows) = kernels_here(), inputs_of("top_k")
    arrays, out = [kernels._put(array) for array in rows], torch.zeros(2, dtype=torch.int32)
    monkeypatch.setattr(kernels, "_empty", torch.zeros)  # a gap of 0 is the likeliest token's
    replay, _ = record(lambda: kernels.sample_on_device(logits, arrays, SIZE, out))
    for name in ("top_p", "top_k"):
        new_logits, new_rows = inputs_of(name)
        logits.copy_(new_logits)
        arrays[-1].copy_(torch.from_numpy(new_rows.params))
        replay()
        assert out.tolist() == probes(name)[1]
