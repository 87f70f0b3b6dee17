"""Folds the last layer norm into the output head, so that the head survives rounding.

That norm has a few huge gains, and all rows of the head share a large common part. Rounding the plain
head to float16 causes 40 times the KL divergence of rounding everything else. With n the normalized
hidden state, which sums to zero, and m the head's mean row:

    logits = (n * gain + bias) @ W.T
           = n @ centred((W - m) * gain).T      the folded head, which may be rounded
           + W @ bias                           its bias, kept in float32
           + n @ (m * gain)                     one shift for the whole row, kept in float32

Softmax ignores the shift, but the repetition penalty depends on each logit's sign and size.
"""

from dataclasses import dataclass

import numpy as np

from gpt2_serve.engine.batch import Floats

SLICE_ROWS = 64  # are in float64 at a time, so that they stay in the cache


@dataclass(frozen=True)
class FoldedHead:
    """logits = n @ weight + bias + n @ shift, where n is normalized with no gain or bias."""

    weight: Floats  # [D, V]
    bias: Floats  # [V]
    shift: Floats  # [D]


def fold_head(head: Floats, gain: Floats, bias: Floats) -> FoldedHead:
    """Folds the last norm's gain and bias [D] into the head [V, D], which it overwrites."""
    # NumPy's own reductions, and no BLAS: these bits must not depend on the number of threads.
    mean_row = head.mean(axis=0, dtype=np.float64)
    wide_gain, wide_bias = gain.astype(np.float64), bias.astype(np.float64)
    folded_bias = np.empty(len(head), np.float32)
    for start in range(0, len(head), SLICE_ROWS):
        part = slice(start, start + SLICE_ROWS)
        rows = head[part].astype(np.float64)
        folded_bias[part] = np.einsum("vd,d->v", rows, wide_bias)
        rows -= mean_row
        rows *= wide_gain
        rows -= rows.mean(axis=1, keepdims=True)
        head[part] = rows
    return FoldedHead(head.T, folded_bias, (mean_row * wide_gain).astype(np.float32))
