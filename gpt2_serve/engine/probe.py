"""Runs a model directly, with no scheduler, for checks and measurements."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from gpt2_serve.engine.batch import Floats, blocks_for
from gpt2_serve.engine.model import Model
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.engine.step import block_tables, pack


def all_logits(model: Model[Any, Any, Any], tokens: list[int], cuts: Iterable[int] = ()) -> Floats:
    """Returns the logits [len(tokens), V] after each token. A new step starts at each of the `cuts`."""
    kernels, num_blocks = model.kernels, blocks_for(len(tokens))
    caches = [kernels.cache(model.config, num_blocks) for _ in model.layers]
    blocks = list(reversed(range(num_blocks)))
    parts = []
    for start, end in itertools.pairwise(sorted({0, *cuts, len(tokens)})):
        sequence = Sequence(tokens, 0, num_computed=start, blocks=blocks)
        batch = pack([(sequence, end - start)], block_tables(len(tokens))).batch
        hidden = model.forward(kernels.prepare(batch), caches)
        parts.append(kernels.read(model.logits(hidden, np.arange(end - start, dtype=np.int32))))
    return (np.concatenate(parts) if len(parts) > 1 else parts[0])[:, : model.config.vocab_size]
