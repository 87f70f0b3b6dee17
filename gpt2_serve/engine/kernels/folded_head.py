"""Folds the last layer norm's gain and bias into the head, so that the head survives rounding.

That norm has a few huge gains, and all rows of the head share a large common part. Rounding the plain head to
float16 causes 40 times the KL divergence of rounding everything else. With n the normalized hidden state,
which sums to zero, and m the mean row of the head W:

    logits = (n * gain + bias) @ W.T
           = n @ centred((W - m) * gain).T      the folded head, which may be rounded
           + W @ bias                           its bias, kept in float32
           + n @ (m * gain)                     one shift for the whole row, kept in float32

Softmax ignores the shift, but the repetition penalty depends on each logit's sign and size.
"""

from dataclasses import dataclass

import numpy as np

from gpt2_serve.engine.batch import Floats

SLICE_ROWS = 64  # of the head are folded in float64 at a time, so that they stay in the cache


@dataclass(frozen=True)
class FoldedHead:
    """logits = n @ weight + bias + n @ shift, where n is normalized with no gain or bias."""

    weight: Floats  # [D, V]
    bias: Floats  # [V]
    shift: Floats  # [D]


@np.errstate(invalid="ignore", over="ignore")  # what is not finite is refused when it is stored
def fold_head(head: Floats, gain: Floats, bias: Floats) -> FoldedHead:
    """Folds a head [V, D] in NumPy. The CPU's own kernels fold it as they pack it, with no copy."""
    # NumPy's own reductions, and no BLAS: these bits must not depend on the number of threads.
    mean_row = head.mean(axis=0, dtype=np.float64)
    wide_gain, wide_bias = gain.astype(np.float64), bias.astype(np.float64)
    folded, folded_bias = np.empty_like(head), np.empty(len(head), np.float32)
    for start in range(0, len(head), SLICE_ROWS):
        part = slice(start, start + SLICE_ROWS)
        rows = head[part].astype(np.float64)
        folded_bias[part] = np.einsum("vd,d->v", rows, wide_bias)
        rows -= mean_row
        rows *= wide_gain
        rows -= rows.mean(axis=1, keepdims=True)
        folded[part] = rows
    return FoldedHead(folded.T, folded_bias, (mean_row * wide_gain).astype(np.float32))
