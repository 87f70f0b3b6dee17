"""Sums a text's token scores into its perplexity, and into a surprisal for each word."""

import math
import re
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2_serve.messages import Scores, Tokens
from gpt2_serve.results import Alternative, TextScore, TokenScore, WordScore

Spans = NDArray[np.int64]  # [N, 2], the end exclusive
ROWS_AT_ONCE = 1024

_WORD = re.compile(r"\S+")


def score_text(scores: Scores) -> TextScore:
    count, total = len(scores.logprobs), math.fsum(scores.logprobs.tolist())
    mean = -total / count if count else None
    perplexity = None if mean is None else math.exp(min(mean, 709))  # any more is no float
    return TextScore(count, total, mean, perplexity)


def score_tokens(
    text: str, tokens: Tokens, scores: Scores, names: Mapping[int, str] | None
) -> Iterator[TokenScore]:
    """`names` has those of the alternatives, or is None if they were not asked for."""
    unscored = [None] * (len(tokens.ids) - len(scores.logprobs))
    parts = scores.logprobs, scores.ranks, scores.entropies, scores.variances
    values = (unscored + part.tolist() for part in parts)
    tops = [None] * len(tokens.ids) if names is None else chain(unscored, _alternatives(scores, names))
    return (
        TokenScore(id, text[start:end], start, end, logprob, rank, entropy, variance, top)
        for id, (start, end), logprob, rank, entropy, variance, top in zip(
            tokens.ids.tolist(), tokens.spans.tolist(), *values, tops, strict=True
        )
    )


def _alternatives(scores: Scores, names: Mapping[int, str]) -> Iterator[list[Alternative]]:
    for ids, logprobs in zip(_rows(scores.top_ids), _rows(scores.top_logprobs), strict=True):
        yield [Alternative(id, names[id], p) for id, p in zip(ids, logprobs, strict=True)]


def _rows(array: NDArray[Any]) -> Iterator[Any]:
    """As `tolist`, a few at a time."""
    return chain.from_iterable(
        array[i : i + ROWS_AT_ONCE].tolist() for i in range(0, len(array), ROWS_AT_ONCE)
    )


def word_spans(text: str, cut: int | None) -> Spans:
    """Finds the runs of non-whitespace that end by `cut`."""
    end = len(text) if cut is None else cut
    spans = [word.span() for word in _WORD.finditer(text, 0, end + 1) if word.end() <= end]
    return np.array(spans, np.int64).reshape(-1, 2)


def score_words(
    text: str, spans: Spans, tokens: Tokens, scores: Scores, corrected: bool, cut: int | None
) -> Iterator[WordScore]:
    """A token belongs to the first word that ends after it starts, so whitespace goes to the next word.

    A word that ends after `cut` has lost tokens, so it has no values.
    """
    values = scores.logprobs.astype(np.float64)
    if corrected and len(values):
        # That a new word follows is part of the word that it ends. As in minicons, the first keeps its own.
        values += scores.boundaries[1:]
        values[1:] -= scores.boundaries[1:-1]
    values = np.concatenate([np.full(len(tokens.ids) - len(values), np.nan), values])
    owners = np.searchsorted(spans[:, 1], tokens.spans[:, 0], side="right")
    counts = _rows(np.bincount(owners, minlength=len(spans)))
    sums = _rows(np.bincount(owners, values, minlength=len(spans)))
    shared = _rows(_sharing_a_token(spans, tokens.spans))
    # Tokens after the last word, such as trailing whitespace, have a count and a sum too.
    for (start, end), count, total, shares_token in zip(_rows(spans), counts, sums, shared, strict=False):
        known = count and not math.isnan(total) and (cut is None or end <= cut)
        logprob, bits = (total, -total / math.log(2)) if known else (None, None)
        yield WordScore(text[start:end], start, end, count, logprob, bits, shares_token)


def _sharing_a_token(words: Spans, tokens: NDArray[np.int32]) -> NDArray[np.bool_]:
    """Marks each word that has characters in a token which also has another word's. Both are spans."""
    (written,) = (words[:, 0] < words[:, 1]).nonzero()
    # Of the words that are not empty, a token touches those from `first` up to `stop`.
    first = np.searchsorted(words[written, 1], tokens[:, 0], side="right")
    stop = np.searchsorted(words[written, 0], tokens[:, 1], side="left")
    shared, straddles = np.zeros(len(words), bool), stop - first > 1
    for a, b in zip(first[straddles], stop[straddles], strict=True):
        shared[written[a:b]] = True
    return shared
