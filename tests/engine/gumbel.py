"""Gumbel-max in NumPy, as the oracle for the kernels' picks."""

import numpy as np

from gpt2_serve.engine.batch import NOISE_GROUP, noise_bits


def random_keys(count, seed=0):
    return np.random.default_rng(seed).integers(2**24, size=(count, 2))


def set_keys(rows, keys):
    rows.column("key_low")[:], rows.column("key_high")[:] = np.asarray(keys).T
    return rows


def gumbel(counters, keys):
    return -np.log(-np.log((noise_bits(counters, keys[:, :1], keys[:, 1:]) + 0.5) / 2**23))


def picks(weights, keys):
    """Returns the token that each key picks."""
    groups = np.pad(weights, (0, -len(weights) % NOISE_GROUP)).reshape(-1, NOISE_GROUP)
    with np.errstate(divide="ignore"):
        group = (np.log(groups.sum(axis=1)) + gumbel(2 * np.arange(len(groups)) + 1, keys)).argmax(axis=1)
        ids = group[:, None] * NOISE_GROUP + np.arange(min(NOISE_GROUP, len(weights)))
        place = (np.log(groups.ravel()[ids]) + gumbel(2 * ids, keys)).argmax(axis=1)
    return group * NOISE_GROUP + place


def key_that_picks(weights, token):
    for seed in range(200):
        keys = random_keys(2000, seed)
        if len(found := keys[picks(weights, keys) == token]):
            return found[0]
    raise AssertionError(f"no key picks token {token}")
