"""GPT-2, written once over the kernel interface."""

from collections.abc import Callable
from typing import Generic

import numpy as np

from gpt2_serve.engine.batch import Floats, Ints
from gpt2_serve.engine.kernels.interface import Array, FoldedHead, Kernels, LayerCache, LayerNorm, Prepared
from gpt2_serve.models.checkpoint import Checkpoint

SLICE_ROWS = 64  # of the head are folded in float64 at a time, so that they stay in the cache


class Layer(Generic[Array, Prepared, LayerCache]):
    """One transformer layer: attention and an MLP, each after a layer norm."""

    def __init__(
        self, checkpoint: Checkpoint, kernels: Kernels[Array, Prepared, LayerCache], layer: int
    ) -> None:
        config = checkpoint.config
        width, inner = config.n_embd, config.inner_dim

        def norm(name: str) -> LayerNorm:
            gain = checkpoint.tensor(f"h.{layer}.{name}.weight", width)
            bias = checkpoint.tensor(f"h.{layer}.{name}.bias", width)
            return LayerNorm(gain, bias, config.layer_norm_epsilon)

        def dense(name: str, inputs: int, outputs: int) -> tuple[Floats, Floats]:
            weight = checkpoint.tensor(f"h.{layer}.{name}.weight", inputs, outputs)
            return weight, checkpoint.tensor(f"h.{layer}.{name}.bias", outputs)

        self._take = kernels.take
        self.qkv = kernels.normed_linear(norm("ln_1"), *dense("attn.c_attn", width, 3 * width), "linear")
        self.attention = kernels.attention(config, config.attention_scale(layer))
        self.self_attention = kernels.self_attention(self.qkv, self.attention)
        self.attention_out = kernels.linear(*dense("attn.c_proj", width, width), "linear")
        up = kernels.normed_linear(norm("ln_2"), *dense("mlp.c_fc", width, inner), config.activation_function)
        self.mlp = kernels.mlp(up, kernels.linear(*dense("mlp.c_proj", inner, width), "linear"))

    def __call__(self, x: Array, step: Prepared, cache: LayerCache, outputs: Ints | None = None) -> Array:
        """Runs the layer. With `outputs`, it caches all keys and values, but finishes only those rows."""
        mixed = self.self_attention(x, step, cache, outputs)  # [T, D]
        if outputs is not None:
            x, mixed = self._take(x, outputs), self._take(mixed, outputs)
            if not len(outputs):
                return x
        return self.mlp(self.attention_out(mixed, residual=x))


class Model(Generic[Array, Prepared, LayerCache]):
    def __init__(self, checkpoint: Checkpoint, kernels: Kernels[Array, Prepared, LayerCache]) -> None:
        self.config = config = checkpoint.config
        self.kernels = kernels
        width = config.n_embd
        tokens = checkpoint.tensor("wte.weight", config.vocab_size, width)
        positions = (
            None if config.alibi_slopes else checkpoint.tensor("wpe.weight", config.n_positions, width)
        )
        self.embed = kernels.embedding(tokens, positions)
        # As in transformers, a head that the checkpoint holds is used even where the config says "tied".
        tied = config.tie_word_embeddings and "lm_head.weight" not in checkpoint.readers
        if not tied:
            tokens = checkpoint.tensor("lm_head.weight", config.vocab_size, width)
        final_norm = checkpoint.tensor("ln_f.weight", width), checkpoint.tensor("ln_f.bias", width)
        self.final_norm = kernels.layer_norm(*final_norm, config.layer_norm_epsilon)  # for hidden states
        self.head = kernels.head(fold_head(tokens, *final_norm), config.layer_norm_epsilon)
        del tokens, positions  # before the layers are read, so that loading needs no more memory than serving
        self.layers = [Layer(checkpoint, kernels, layer) for layer in range(config.n_layer)]

    def close(self) -> None:
        """Frees the weights, and the kernels' threads and memory. Only `config` and `kernels` remain."""
        if self.layers:
            self.layers = []
            del self.embed, self.final_norm, self.head
            self.kernels.close()

    def forward(
        self,
        step: Prepared,
        caches: list[LayerCache],
        outputs: Ints | None = None,
        after_layer: Callable[[], None] | None = None,
        before_layer: Callable[[int, Array], None] | None = None,
    ) -> Array:
        """Caches the keys and values of the step's tokens, and returns their hidden states [T, D].

        With `outputs`, it returns those rows alone, and the last layer skips the rest. `before_layer` is
        shown each layer's number and input.
        """
        x = self.embed(step)
        for number, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            if before_layer:
                before_layer(number, x)
            x = layer(x, step, cache, outputs if layer is self.layers[-1] else None)
            if after_layer:
                after_layer()
        return x

    def logits(self, hidden: Array, rows: Ints) -> Array:
        """Returns float32 logits [R, V] for the given rows alone: the head is a third of a token's cost."""
        return self.head(self.kernels.take(hidden, rows))


def fold_head(head: Floats, gain: Floats, bias: Floats) -> FoldedHead:
    """Folds the last norm's gain and bias [D] into the head [V, D], so that the head survives rounding.

    That norm has a few huge gains, and all rows of the head share a large common part. Rounding the plain
    head to float16 causes 40 times the KL divergence of rounding everything else. With n the normalized
    hidden state, which sums to zero, and m the head's mean row:

        logits = (n * gain + bias) @ W.T
               = n @ centred((W - m) * gain).T      the folded head, which may be rounded
               + W @ bias                           its bias, kept in float32
               + n @ (m * gain)                     one shift for the whole row, kept in float32

    Softmax ignores the shift, but the repetition penalty depends on each logit's sign and size. The
    array `head` is overwritten.
    """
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
