"""A LoRA adapter that shares its base's weights, KV cache and batch.

It holds only its own factors. Nothing of the base is folded into them, so it outlasts a swap of the base's
weights. Its memory is freed when the last sequence or caller lets go of it.
"""

import os
from typing import Any, NamedTuple

from gpt2_serve.models.formats.lora import MATRICES, AdapterWeights


class StoredAdapter(NamedTuple):
    """An adapter's factors, as one set of kernels stores them."""

    memory: Any
    handle: int  # by which the kernels find it. It is never 0, which stands for no adapter
    nbytes: int


class Adapter:
    def __init__(self, weights: AdapterWeights, stored: StoredAdapter, layout: object) -> None:
        self.source, self.stored, self.nbytes = weights.source, stored, stored.nbytes
        self.layout = layout  # equal for all the engines that can run it
        self.salt = os.urandom(16)  # of its block hashes. A handle would not do, since those are used again
        self.rank = max(len(factors.down) for factors in weights.factors.values())  # its largest
        # A bit for each of MATRICES that it changes in any layer.
        self.matrices = sum({1 << target % len(MATRICES) for target in weights.factors})
