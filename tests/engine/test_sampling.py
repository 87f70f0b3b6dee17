"""The sampling kernels, against transformers' logits processors."""

import hashlib
import math
import sys

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
    TypicalLogitsWarper,
)

from gpt2_serve.engine.batch import BANNED, SamplingBatch
from gpt2_serve.engine.kernels.cpu.kernels import CpuKernels
from gpt2_serve.engine.kernels.reference import ReferenceKernels
from gpt2_serve.engine.processors import processors_for
from gpt2_serve.engine.sampler import Sampler
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.sampling_params import FILTERS, SamplingParams
from tests.cuda import DEVICE
from tests.engine.gumbel import key_that_picks, picks, random_keys, set_keys


@pytest.fixture(
    params=["numba", "numba in parts", "reference", pytest.param("triton", marks=pytest.mark.triton)]
)
def kernels(request):
    if request.param == "triton":
        if sys.platform != "linux":
            pytest.skip("Triton exists on Linux alone")
        from tests.cuda.stand_ins import kernels_here

        return kernels_here()
    if request.param == "reference":
        return ReferenceKernels(DEVICE, "float32")
    return CpuKernels("float32", threads=2 if request.param == "numba" else 16)


def on_device(kernels, logits):
    """The padding is huge, so that a kernel that reads it is caught."""
    logits = np.pad(
        np.asarray(logits, np.float32), ((0, 0), (0, 64 - len(logits[0]) % 64)), constant_values=1e9
    )
    if kernels.name != "numba":
        return torch.from_numpy(logits).to(kernels.device)
    buffer = kernels.commands.buffer(*logits.shape)
    buffer.view()[:] = logits
    return buffer


def sequence_of(size, **options):
    params = SamplingParams(**options)
    return Sequence([0], 1, params, seed=3, processors=processors_for(params, (), size))


def pick(kernels, logits, keys, **options):
    rows = set_keys(Sampler(len(logits)).pack([sequence_of(len(logits), **options) for _ in keys]), keys)
    return kernels.sample(on_device(kernels, [logits] * len(keys)), rows, len(logits)).tolist()


def noise(places):
    """Returns the sampler's key for each (seed, choice, position)."""
    sequences = [Sequence(range(position), 1, seed=s, choice=c, num_computed=-1) for s, c, position in places]
    rows = Sampler(1).pack(sequences)
    return np.stack([rows.column("key_low"), rows.column("key_high")], axis=1).astype(np.int64)


def kept(kernels, probabilities, **options):
    """Each token gets a key under which it wins if it is kept, even with a hundredth of its weight."""
    size = len(probabilities)
    keys = [key_that_picks(np.where(np.arange(size) == i, 0.01, 1), i) for i in range(size)]
    return set(pick(kernels, np.log(probabilities) - 100, keys, **options))


def chi_squared_is_small(counts, expected):
    return scipy.stats.chisquare(np.ravel(counts), np.ravel(expected)).pvalue > 0.001


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {0, 1, 2, 3}),
        ({"top_p": 0.8}, {1, 2, 3}),
        ({"top_p": 0.0}, {2}),
        ({"top_p": 1e-60}, {2}),
        ({"top_k": 2}, {2, 3}),
        ({"top_k": 1}, {2}),
        ({"top_k": -1}, {0, 1, 2, 3}),
        ({"top_k": 2**31 - 1}, {0, 1, 2, 3}),
        ({"min_p": 0.6}, {2, 3}),
        ({"min_p": 1.0}, {2}),
        ({"top_k": 2, "top_p": 0.5}, {2}),
        ({"typical_p": 0.0}, {3}),
        ({"typical_p": 0.4}, {1, 3}),
        ({"typical_p": 0.8}, {1, 2, 3}),
        ({"typical_p": 0.4, "top_k": 2}, {2}),
        ({"suppress_tokens": (2,), "top_k": 2}, {1, 3}),
        ({"allowed_token_ids": (0, 1), "temperature": 0, "logit_bias": ((2, 100.0),)}, {1}),
        ({"allowed_token_ids": (0,), "no_repeat_ngram_size": 1, "typical_p": 0.5}, {-1}),
        ({"allowed_token_ids": (0,), "no_repeat_ngram_size": 1, "temperature": 0}, {-1}),
        ({"temperature": 0}, {2}),
        ({"temperature": 1e-320}, {2}),
        ({"temperature": 1e300, "top_k": 3}, {1, 2, 3}),
    ],
    ids=str,
)
def test_filters_keep_the_right_tokens(kernels, options, expected):
    assert kept(kernels, [0.1, 0.2, 0.4, 0.3], **options) == expected


def test_there_is_no_hidden_top_k(kernels):
    logits, wanted = np.linspace(0, -0.01, 600), list(range(0, 600, 59))
    assert pick(kernels, logits, [key_that_picks(np.exp(logits), token) for token in wanted]) == wanted


def test_a_tiny_temperature_on_large_logits_gives_no_nan(kernels):
    assert pick(kernels, [-300, -299.5, -310], random_keys(3), temperature=1e-4) == [1, 1, 1]


def test_greedy_takes_the_lowest_id_among_equals(kernels):
    assert pick(kernels, [0.0] * 20 + [1.0] * 30, random_keys(1), temperature=0) == [20]


@settings(max_examples=25)
@given(
    seed=st.integers(0, 1000),
    size=st.sampled_from([2, 17, 203, 4500]),
    temperature=st.floats(0.2, 3),
    top_k=st.integers(0, 60),
    top_p=st.just(1.0) | st.floats(0.05, 0.99),
    min_p=st.just(0.0) | st.floats(0.001, 0.5),
    typical_p=st.just(1.0) | st.floats(0.05, 0.99),
    masked=st.booleans(),
)
def test_the_distribution_is_that_of_transformers(kernels, seed, size, masked, **options):
    temperature, top_k, top_p, min_p, typical_p = (options[name] for name in ("temperature", *FILTERS))
    random = np.random.default_rng(seed)
    logits = (random.normal(size=size) * 3 - 100).astype(np.float32)
    scores = torch.from_numpy(logits).double()[None]
    if masked:
        options["suppress_tokens"] = tuple(random.choice(size, size // 2).tolist())
        scores[0, list(options["suppress_tokens"])] = -math.inf
    warpers = TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or size), TopPLogitsWarper(top_p)
    for warper in (*warpers, MinPLogitsWarper(min_p)):
        scores = warper(None, scores)
    if typical_p < 1:
        scores = TypicalLogitsWarper(typical_p)(None, scores)
    probabilities = scores.softmax(dim=1)[0].numpy()
    keys = random_keys(3 if kernels.name == "triton" else 30, seed)
    assert pick(kernels, logits, keys, **options) == picks(probabilities, keys).tolist()


def test_rows_with_different_options_do_not_affect_each_other(kernels):
    options = [{"temperature": 0}, {"top_k": 3}, {"top_p": 0.3}, {}, {"logit_bias": ((5, 100.0),)}]
    options += [{"allowed_token_ids": (31, 98)}, {"typical_p": 0.2}, {"suppress_tokens": tuple(range(90))}]
    logits = np.random.default_rng(0).normal(size=(len(options), 99))
    sequences = [sequence_of(99, **option) for option in options]
    together = kernels.sample(on_device(kernels, logits), Sampler(99).pack(sequences), 99).tolist()
    key = noise([(3, 0, 1)])
    assert together == [pick(kernels, row, key, **o)[0] for row, o in zip(logits, options, strict=True)]


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_row_that_is_not_finite_is_marked_and_harms_no_other(kernels, bad):
    rows = Sampler(3).pack([Sequence([0], 1, SamplingParams(top_p=0.5)) for _ in range(2)])
    assert kernels.sample(on_device(kernels, [[0, bad, 1], [0, 9, 1]]), rows, 3).tolist() == [-1, 1]


def test_logprobs_are_the_log_softmax_and_sampling_leaves_the_logits_alone(kernels):
    logits = np.random.default_rng(0).normal(size=(3, 1001)).astype(np.float32) * 30 - 200
    expected = torch.from_numpy(logits).double().log_softmax(dim=1)
    array = on_device(kernels, logits)
    biased = SamplingParams(logit_bias=((7, 50.0),), top_p=0.5)
    kernels.sample(array, Sampler(1001).pack([Sequence([0], 1, biased)] * 3), 1001)
    tokens = np.array([7, logits[1].argmin(), logits[2].argmax()], np.int32)
    found = kernels.logprobs(array, tokens, 5, 1001)
    np.testing.assert_allclose(found.chosen, expected[range(3), tokens], atol=1e-4)
    np.testing.assert_allclose(found.top, expected.topk(5).values, atol=1e-4)
    assert found.top_ids.tolist() == expected.topk(5).indices.tolist()
    assert found.chosen[2] == found.top[2, 0]  # lm-eval tests greediness by exact equality


def test_beams_get_the_best_edited_log_probabilities_of_the_ids_that_may_be_generated(kernels):
    logits = np.random.default_rng(0).normal(size=(3, 110)).astype(np.float32) * 3 - 50
    logits[:, 105] = -40  # the model is padded, and its likeliest id is not in the vocabulary
    own = torch.from_numpy(logits).log_softmax(dim=1)[1:, :100]
    edited = own.clone()
    edited[0, 0], edited[0, 7] = 0.01 * own[0, 0], own[0, 7] + 50
    edited[1, [i for i in range(100) if i not in (32, 99)]] = -math.inf
    options = [{"top_k": 2}, {"repetition_penalty": 0.01, "logit_bias": ((7, 50.0),)}]
    sequences = [sequence_of(100, **each) for each in (*options, {"allowed_token_ids": (32, 99)})]
    rows = Sampler(100).pack(sequences).take(np.array([1, 2], np.int32))
    found = kernels.top_tokens(on_device(kernels, logits[1:]), rows, 4, 100, 110)
    np.testing.assert_allclose(found.scores, edited.topk(4).values, atol=1e-4)
    assert found.ids[:, :2].tolist() == edited.topk(2).indices.tolist()
    np.testing.assert_allclose(found.logprobs[:, :2], own.gather(1, edited.topk(2).indices), atol=1e-4)


def test_details_are_the_rank_the_entropy_and_the_marked_tokens_share(kernels):
    logits = np.random.default_rng(0).normal(size=(3, 1001)).astype(np.float32) * 4 - 200
    table = torch.from_numpy(logits).double().log_softmax(dim=1)
    order = np.argsort(-logits, axis=1)
    tokens = np.array([order[0, 0], order[1, 41], order[2, -1]], np.int32)
    marks = (np.arange(1001) % 3 == 0).astype(np.float32)
    found = kernels.details(on_device(kernels, logits), tokens, marks, 1001)
    assert found.rank.tolist() == [1, 42, 1001]
    np.testing.assert_allclose(found.entropy, -(table.exp() * table).sum(dim=1), atol=1e-4)
    np.testing.assert_allclose(found.marked, table[:, ::3].logsumexp(dim=1), atol=1e-4)


def test_the_variance_keeps_its_digits_when_it_is_small_beside_the_entropy(kernels):
    logits = np.random.default_rng(0).normal(size=(4, 1001)).astype(np.float32) * [[4], [1e-2], [1e-2], [1]]
    logits[2:, 0] = 0.5, 25  # the rest lie far below the peak, and close together
    logits = (logits - 100).astype(np.float32)
    table = torch.from_numpy(logits).double().log_softmax(dim=1)
    expected = (table.exp() * table**2).sum(dim=1) - (table.exp() * table).sum(dim=1) ** 2
    found = kernels.details(
        on_device(kernels, logits), np.zeros(4, np.int32), np.ones(1001, np.float32), 1001
    )
    np.testing.assert_allclose(found.variance, expected, rtol=1e-4)


@pytest.mark.parametrize("num_top", [1, 5, 100])
def test_top_tokens_that_tie_come_by_rising_id_however_many_are_asked_for(kernels, num_top):
    logits = np.random.default_rng(0).integers([[2], [300], [10**6]], size=(3, 1001)).astype(np.float32)
    found = kernels.logprobs(on_device(kernels, logits), np.zeros(3, np.int32), num_top, 1001)
    assert found.top_ids.tolist() == np.argsort(-logits, kind="stable")[:, :num_top].tolist()


def test_the_noise_of_a_seed_never_changes():
    places = [(0, 0, 1), (-7, 3, 1023), (2**63, 127, 40)]
    digests = [hashlib.blake2b(b"%d %d %d" % place, digest_size=8).digest() for place in places]
    assert noise(places).tolist() == [
        [int.from_bytes(d[i : i + 3], "little") for i in (1, 5)] for d in digests
    ]
    assert picks(np.ones(50_257), noise(places)).tolist() == [33622, 32711, 20033]


@pytest.mark.parametrize("size", [5, 700])
def test_picks_follow_the_weights(size):
    weights = np.exp(np.random.default_rng(0).normal(size=size))
    counts = np.bincount(picks(weights, random_keys(40_000)), minlength=size)
    assert chi_squared_is_small(counts, weights / weights.sum() * 40_000)


@pytest.mark.parametrize("varying", range(3))
def test_picks_at_neighbouring_seeds_choices_and_positions_are_independent(varying):
    weights = np.zeros(600)
    weights[tokens := [0, 1, 255, 256, 599]] = shares = np.array([0.1, 0.3, 0.2, 0.25, 0.15])
    places = [[i if axis == varying else 0 for axis in range(3)] for i in range(6000)]
    pairs = np.searchsorted(tokens, picks(weights, noise(places))).reshape(-1, 2)
    assert chi_squared_is_small(np.bincount(pairs @ [5, 1], minlength=25), np.outer(shares, shares) * 3000)


def test_processed_logits_are_transformers_scores_and_can_be_picked_from_again(kernels):
    logits = np.random.default_rng(0).normal(-90, 2, (4, 70)).astype(np.float32)
    options = [
        {"temperature": 0.5, "top_k": 9, "top_p": 0.8},
        {},
        {"temperature": 0, "top_k": 2},
        {"suppress_tokens": (3,)},
    ]
    rows = Sampler(67).pack([sequence_of(67, **each) for each in options])
    picked = kernels.sample(held := kernels.from_host(logits), rows, 67)
    found = kernels.read(processed := kernels.processed(held, rows, picked, 67))[:, :70]

    expected = torch.from_numpy(logits[:, :67].copy())
    for warper in (TemperatureLogitsWarper(0.5), TopKLogitsWarper(9), TopPLogitsWarper(0.8)):
        expected[:1] = warper(None, expected[:1])
    expected[3, 3] = -math.inf
    assert np.array_equal(found[:, :67] == BANNED, expected.isinf())
    assert (found[:, 67:] == BANNED).all()
    assert np.array_equal(found[1:3, :67], logits[1:3, :67])
    tokens = np.stack([picked, expected.argmax(dim=1).int()], axis=1)
    right = expected.log_softmax(dim=1).gather(1, torch.from_numpy(tokens).long())
    assert np.allclose(kernels.logprobs(processed, tokens, 2, 70).chosen, right, atol=1e-4)
    again = kernels.sample(kernels.from_host(found), SamplingBatch.unedited(rows.params), 67)
    assert again[1:].tolist() == picked[1:].tolist()
