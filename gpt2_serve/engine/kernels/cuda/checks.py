"""Checks the kernels on this card before they are used, which also compiles them all."""

import re
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from gpt2_serve.engine.adapter import Adapter
from gpt2_serve.engine.batch import Floats
from gpt2_serve.engine.kernels.cuda.cards import Tile
from gpt2_serve.engine.kernels.interface import Kernels
from gpt2_serve.engine.model import Model
from gpt2_serve.engine.processors import processors_for
from gpt2_serve.engine.sampler import Sampler
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.engine.step import all_logits
from gpt2_serve.errors import device_failed
from gpt2_serve.machine.shortage import NO_MEMORY, shortage
from gpt2_serve.models.config import ModelConfig, shapes
from gpt2_serve.models.formats.lora import MATRICES, AdapterWeights, Factors, Sizes
from gpt2_serve.sampling_params import SamplingParams

if TYPE_CHECKING:
    from gpt2_serve.engine.kernels.cuda.kernels import TritonKernels

PROBE_TOKENS = 70  # more than one tile of rows, of queries and of keys, and so more than one split
ADAPTED_TOKENS = 4
TOLERANCE = 0.03  # of the logits' spread. float16 rounding is about a tenth of that


class Mismatch(Exception):
    pass


class Reference(NamedTuple):
    """What is kept of a model on the reference kernels, so that its weights can leave the card."""

    kernels: Kernels[Any, Any, Any]
    tokens: list[int]
    logits: Floats
    adapted_logits: Floats  # of the first tokens


def reference_of(model: Model[Any, Any, Any], vocab_size: int) -> Reference:
    random = np.random.default_rng(0)
    tokens = random.integers(vocab_size, size=min(PROBE_TOKENS, model.config.n_positions)).tolist()
    adapted = _adapted_logits(model, tokens[:ADAPTED_TOKENS])
    return Reference(model.kernels, tokens, all_logits(model, tokens), adapted)


def probe_adapter(config: ModelConfig) -> AdapterWeights:
    """Returns a random adapter that changes each matrix of the first layer."""
    random, known, factors = np.random.default_rng(0), dict(shapes(config)), {}
    for target, matrix in enumerate(MATRICES):
        shape = known[f"h.0.{matrix}.weight"]
        down, up = (random.standard_normal((2, size), np.float32) for size in shape)
        factors[target] = Factors(down, up, 0.3 / shape[0] ** 0.5)
    return AdapterWeights("probe", Sizes.of(config), factors)


def _adapted_logits(model: Model[Any, Any, Any], tokens: list[int]) -> Floats:
    weights = probe_adapter(model.config)
    return all_logits(model, tokens, adapter=Adapter(weights, model.kernels.store_adapter(weights), None))


def lack_of_memory(error: BaseException | None) -> str | None:
    """Returns the words that report a lack of memory, on the card or the host, in an error or its causes.

    Such an error says nothing about the path that was being checked. A card's errors are not among the signs
    of `shortage`, which would replace their text, and so lose the sizes that they give.
    """
    while error:
        if shortage(error) or re.search(f"out of memory|ALLOC_FAILED|{NO_MEMORY}", str(error)):
            return summary(error)
        error = error.__cause__ or error.__context__
    return None


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def check_kernels(model: Model[Any, Any, Any], reference: Reference, vocab_size: int) -> bool:
    """Raises unless the kernels agree with the reference. Returns whether they are batch-invariant."""
    tokens, expected = reference.tokens, reference.logits
    whole = all_logits(model, tokens)
    in_chunks = all_logits(model, tokens, cuts=[len(tokens) * 7 // 8, len(tokens) - 1])
    for found in (whole, in_chunks):
        _compare_logits(found, expected)
    _compare_logits(_adapted_logits(model, tokens[:ADAPTED_TOKENS]), reference.adapted_logits)
    _check_sampling(model.kernels, reference.kernels, vocab_size, model.config.vocab_size)
    return np.array_equal(whole, in_chunks)


def add_matching_tiles(
    model: Model[Any, Any, Any], kernels: "TritonKernels", candidates: tuple[Tile, ...]
) -> dict[Tile, str]:
    """Lets the matmuls also take each candidate that gives the bits of the tiles that they have.

    Every matmul of the model runs with each, on enough rows to fill it, so none is compiled later. One that
    is wider than the model would be mostly padding, and is not tried. Returns why the others were refused.
    """
    config, accepted, refused = model.config, kernels.tiles, {}
    usable = [tile for tile in candidates if tile.columns <= config.n_embd]
    if not usable:
        return {}
    count = min(max(tile.rows for tile in usable) + 1, config.n_positions)
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=count).tolist()
    expected = _adapted_logits(model, tokens)
    for tile in usable:
        kernels.tiles = (tile,)
        try:
            if np.array_equal(_adapted_logits(model, tokens), expected):
                accepted += (tile,)
            else:
                refused[tile] = "on this card it gives other bits"
        except Exception as error:  # such as a lack of shared memory
            if device_failed(error) or lack_of_memory(error):
                raise
            refused[tile] = summary(error)
    kernels.tiles = accepted
    return refused


def _compare_logits(found: Floats, expected: Floats) -> None:
    """Raises if logits differ. A row's shift can be far larger than its spread, so each is judged apart."""
    difference, spread = found - expected, expected.std(axis=1)
    shift_error = abs(difference.mean(axis=1)) / (abs(expected.mean(axis=1)) + spread)
    error = np.max([difference.std(axis=1) / spread, shift_error])
    if not error <= TOLERANCE:
        raise Mismatch(f"logits differ from the reference kernels' by {error:.1%} of their spread")


def probe_options(row: int, vocab_size: int) -> SamplingParams:
    return (
        SamplingParams(temperature=0.8, top_k=20, top_p=0.9, repetition_penalty=1.3),
        SamplingParams(temperature=0, logit_bias=((row % vocab_size, 100.0),)),
        SamplingParams(temperature=1.5, min_p=0.01, typical_p=0.8, no_repeat_ngram_size=1),
        SamplingParams(temperature=0, allowed_token_ids=tuple(range(0, min(vocab_size, 999), 3))),
    )[row % 4]


def probe_sequence(prompt: list[int], new: int, sampling: SamplingParams, size: int, **rest: Any) -> Sequence:
    """Makes a sequence with its options' processors. An n-gram ban is left out of a tiny vocabulary."""
    if size <= len(prompt) + new:
        sampling = sampling.changed(no_repeat_ngram_size=0)
    return Sequence(prompt, new, sampling, processors=processors_for(sampling, (), size), **rest)


def _check_sampling(
    kernels: Kernels[Any, Any, Any], reference: Kernels[Any, Any, Any], vocab_size: int, width: int
) -> None:
    """Compares the samplers on peaked logits, where rounding cannot change the token that is picked."""
    stride = -(-width // 16) * 16 if kernels.name == "triton" else width  # as served, so the same binary runs
    noise = torch.randn(
        4, stride, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu"
    )
    logits = (noise * 5).to(kernels.device)
    rows = Sampler(vocab_size).pack(
        [probe_sequence([0], 1, probe_options(i, vocab_size), vocab_size, seed=i) for i in range(len(logits))]
    )
    found, expected = kernels.sample(logits, rows, vocab_size), reference.sample(logits, rows, vocab_size)
    if not np.array_equal(found, expected):
        raise Mismatch(f"the sampler picked {found.tolist()}, and the reference {expected.tolist()}")
    scores = [each.logprobs(logits, expected, 1, width).chosen for each in (kernels, reference)]
    if not np.allclose(scores[0], scores[1], atol=1e-3):
        raise Mismatch("log-probabilities differ from the reference kernels'")
    best = [each.top_tokens(logits, rows, 1, vocab_size, width).scores for each in (kernels, reference)]
    if not np.allclose(best[0], best[1], atol=1e-3):
        raise Mismatch("the scores of beams differ from the reference kernels'")
    marks = (np.arange(width) % 2 == 0).astype(np.float32)
    details = [each.details(logits, expected, marks, width) for each in (kernels, reference)]
    if not np.allclose(details[0], details[1], atol=1e-3):
        raise Mismatch("ranks, entropies or variances differ from the reference kernels'")
