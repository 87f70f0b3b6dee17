"""Sampling and log-probabilities in plain PyTorch, for a whole batch at once."""

import numpy as np
import torch
from torch import Tensor

from gpt2_serve.engine.batch import (
    BANNED,
    NOISE_GROUP,
    SAMPLING_COLUMNS,
    Details,
    Floats,
    Ints,
    RowLogprobs,
    SamplingBatch,
    TopTokens,
    noise_bits,
)

_ONE = 2.0**40  # weights are summed as integers: exactly, in whatever order the device adds them
SORTED_ROWS = 64  # at once, since a sort takes several times its rows' memory


def sample(logits: Tensor, rows: SamplingBatch) -> Ints:
    """Picks a token for each row, or -1 if its logits are not finite or it is allowed none."""
    finite = logits.sum(dim=1).isfinite()
    logits = _edited(logits.where(finite[:, None], 0), rows)
    peak, picked = logits.max(dim=1, keepdim=True)
    finite &= peak[:, 0].isfinite()
    if (samples := rows.column("inverse_temperature") > 0).any():
        weights = _weights(logits.where(finite[:, None], 0), peak.where(finite[:, None], 0), rows)
        picked = _pick(weights, rows).where(_column(samples, logits), picked)
    return picked[:, 0].where(finite, -1).int().cpu().numpy()


def processed(logits: Tensor, rows: SamplingBatch, picks: Ints, vocab_size: int) -> Tensor:
    edited, factors = _edited(logits[:, :vocab_size].clone(), rows), rows.column("inverse_temperature")
    peak, out = edited.amax(dim=1, keepdim=True), torch.full_like(logits, BANNED)
    scaled = (edited - peak) * _column(factors, logits)
    values = edited.where(_column(np.isin(factors, (0, 1)), logits), scaled).clamp_(min=BANNED)
    if (filtered := rows.filtered()).any():
        finite = peak.isfinite()
        dropped = (_weights(edited.where(finite, 0), peak.where(finite, 0), rows) == 0) & _column(
            filtered, logits
        )
        # Triton's sampler rounds its sums otherwise, so it may have kept a token at the very edge.
        values.masked_fill_(dropped.scatter_(1, _column(picks.clip(min=0), logits).long(), False), BANNED)
    out[:, :vocab_size] = values
    return out


def _weights(logits: Tensor, peak: Tensor, rows: SamplingBatch) -> Tensor:
    """Returns each token's weight under the temperature, as an integer. The filters make some 0."""
    params, vocab_size = torch.from_numpy(rows.params).to(logits.device), logits.shape[1]

    def column(name: str) -> Tensor:
        return params[:, SAMPLING_COLUMNS[name], None]

    gaps = (peak - logits).abs()  # abs() turns -0.0, whose bits would sort last, into 0.0
    relative = (-gaps * column("inverse_temperature").clamp(min=1e-20)).exp()  # the likeliest token has 1
    weights = (relative * _ONE).long()
    if (rows.column("top_k") > 0).any():
        counts = column("top_k").long().clamp(max=vocab_size)
        weights *= _within(gaps, torch.ones_like(weights), counts.where(counts > 0, vocab_size))
    if (rows.column("top_p") < 1).any():
        wanted = weights.sum(dim=1, keepdim=True) * column("top_p").double()
        weights *= _within(gaps, weights, wanted.ceil().long().clamp(min=1))
    weights *= relative >= column("min_p")
    if (rows.column("typical_p") < 1).any():
        # A token's surprisal differs from the entropy as its gap does from the mean gap.
        mass = weights.sum(dim=1, keepdim=True)
        mean = (weights * gaps.where(weights > 0, 0).double()).sum(dim=1, keepdim=True) / mass
        wanted = (mass * column("typical_p").double()).ceil().long().clamp(min=1)
        weights *= _within((gaps - mean.float()).abs(), weights, wanted)
    return weights


def _column(values: np.ndarray, like: Tensor) -> Tensor:
    """Returns a value for each row, [R, 1], on the device of another tensor."""
    return torch.from_numpy(np.ascontiguousarray(values)).to(like.device)[:, None]


def top_tokens(logprobs: Tensor, rows: SamplingBatch, num_top: int) -> TopTokens:
    """Returns each row's best tokens, by their edited log-probabilities."""
    scores, ids = _edited(logprobs.clone(), rows).topk(num_top, dim=1)
    return TopTokens(ids.int().cpu().numpy(), *torch.stack([scores, logprobs.gather(1, ids)]).cpu().numpy())


def logprobs(logits: Tensor, tokens: Ints, num_top: int) -> RowLogprobs:
    table = logits.log_softmax(dim=1)
    chosen = table.gather(1, _column(tokens, logits).long().flatten(1)).reshape(tokens.shape)
    ids = likeliest(logits, num_top)
    return RowLogprobs(chosen.cpu().numpy(), ids.int().cpu().numpy(), table.gather(1, ids).cpu().numpy())


def likeliest(logits: Tensor, num_top: int) -> Tensor:
    """Returns the ids [R, K] of each row's largest logits. Among equals the lower id comes first.

    `topk` orders ties as it likes, and that may depend on K. So the few rows that have one are sorted.
    """
    top, ids = logits.topk(min(num_top + 1, logits.shape[1]) if num_top else 0, dim=1)
    ids = ids[:, :num_top]
    for rows in (top[:, 1:] == top[:, :-1]).any(dim=1).nonzero()[:, 0].split(SORTED_ROWS):
        if len(rows):
            ids[rows] = logits[rows].argsort(dim=1, descending=True, stable=True)[:, :num_top]
    return ids


def details(logits: Tensor, tokens: Ints, marks: Floats) -> Details:
    chosen = logits.gather(1, _column(tokens, logits).long())
    table = logits.log_softmax(dim=1)
    rank = (logits > chosen).sum(dim=1).int() + 1
    entropy = -(table.exp() * table).sum(dim=1)
    marked = (table + torch.from_numpy(marks).to(logits.device).log()).logsumexp(dim=1)
    variance = (table + entropy[:, None]).square_().mul_(table.exp()).sum(dim=1)
    return Details(rank.cpu().numpy(), *torch.stack([entropy, marked, variance]).cpu().numpy())


def _pick(weights: Tensor, rows: SamplingBatch) -> Tensor:
    """Returns each row's token [R, 1], by the Gumbel-max that SamplingBatch describes.

    Each round has few candidates, so it is quicker in NumPy than as many small operations of PyTorch's.
    """
    size, keys = (
        weights.shape[1],
        [rows.column(key)[:, None].astype(np.int64) for key in ("key_low", "key_high")],
    )

    def winner(weights: np.ndarray, counters: np.ndarray) -> np.ndarray:
        draws = -np.log((noise_bits(counters, *keys) + 0.5) / 2**23)
        places: np.ndarray = (weights / draws).argmax(axis=1, keepdims=True)
        return places

    groups, rest = weights.tensor_split([size - size % NOISE_GROUP], dim=1)
    masses = groups.unflatten(1, (size // NOISE_GROUP, NOISE_GROUP)).sum(dim=2), rest.sum(dim=1, keepdim=True)
    group = winner(torch.cat(masses, dim=1).cpu().numpy(), 2 * np.arange(size // NOISE_GROUP + 1) + 1)
    ids = group * NOISE_GROUP + np.arange(NOISE_GROUP)
    inside = torch.from_numpy(np.minimum(ids, size - 1)).to(weights.device)
    place = winner(weights.gather(1, inside).cpu().numpy() * (ids < size), 2 * ids)
    return torch.from_numpy(group * NOISE_GROUP + place).to(weights.device)


def _edited(logits: Tensor, rows: SamplingBatch) -> Tensor:
    if len(rows.edit_tokens):
        edited_rows = np.repeat(np.arange(len(logits)), np.diff(rows.edit_starts))
        where = tuple(torch.from_numpy(np.stack([edited_rows, rows.edit_tokens])).to(logits.device))
        bias, repetition, penalty = torch.from_numpy(rows.edit_values).to(logits.device).T
        values = logits[where] + bias
        logits[where] = torch.where(values < 0, values * repetition, values / repetition) - penalty
    if len(masked := rows.column("mask").nonzero()[0]):
        words = torch.from_numpy(rows.masks[rows.column("mask")[masked].astype(int) - 1]).to(logits.device)
        bits = words[:, :, None] >> torch.arange(32, dtype=torch.int32, device=logits.device) & 1
        which = torch.from_numpy(masked).to(logits.device)
        logits[which] = logits[which].where(bits.flatten(1)[:, : logits.shape[1]] == 1, -torch.inf)
    return logits


def _within(gaps: Tensor, weights: Tensor, wanted: Tensor) -> Tensor:
    """Marks the fewest tokens, by rising gap, whose weights sum to `wanted` [R, 1].

    A radix select, not a sort: the bits of non-negative floats order as the floats do, so three
    histograms find the last gap to keep, 11 bits at a time.
    """
    keys = gaps.view(torch.int32).long()
    limit = torch.zeros_like(wanted)
    for shift in (22, 11, 0):
        digits = keys >> shift
        in_range = weights * (digits >> 11 == limit)
        histogram = weights.new_zeros(len(keys), 2048).scatter_add_(1, digits & 2047, in_range)
        cumulative = histogram.cumsum(dim=1)
        digit = torch.searchsorted(cumulative, wanted).clamp(max=2047)
        wanted = wanted - (cumulative - histogram).gather(1, digit)
        limit = limit << 11 | digit
    return keys <= limit
