"""GPT-2, written once over the kernel interface."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Generic

from gpt2_serve.engine.batch import Floats, Ints
from gpt2_serve.engine.kernels.interface import (
    Array,
    Kernels,
    LayerCache,
    LayerNorm,
    Linear,
    NormedLinear,
    NotFinite,
    Prepared,
)
from gpt2_serve.models.checkpoint import Checkpoint
from gpt2_serve.models.formats.lora import MATRICES


class Layer(Generic[Array, Prepared, LayerCache]):
    """One transformer layer: attention and an MLP, each after a layer norm."""

    def __init__(
        self, checkpoint: Checkpoint, kernels: Kernels[Array, Prepared, LayerCache], layer: int
    ) -> None:
        config = checkpoint.config
        width, inner = config.n_embd, config.inner_dim

        def linear(name: str, inputs: int) -> Linear[Array]:
            with _matrix(checkpoint, f"h.{layer}.{name}.weight", inputs, width) as weight:
                bias = checkpoint.tensor(f"h.{layer}.{name}.bias", width)
                return kernels.linear(weight, bias, "linear")

        def normed_linear(norm_name: str, name: str, outputs: int, activation: str) -> NormedLinear[Array]:
            norm = _norm(checkpoint, f"h.{layer}.{norm_name}")
            with _matrix(checkpoint, f"h.{layer}.{name}.weight", width, outputs) as weight:
                bias = checkpoint.tensor(f"h.{layer}.{name}.bias", outputs)
                return kernels.normed_linear(norm, weight, bias, activation)

        self._take, self._delta = kernels.take, kernels.delta
        self._targets = range(len(MATRICES) * layer, len(MATRICES) * (layer + 1))
        self.qkv = normed_linear("ln_1", "attn.c_attn", 3 * width, "linear")
        self.attention = kernels.attention(config, config.attention_scale(layer))
        self.self_attention = kernels.self_attention(self.qkv, self.attention)
        self.attention_out = linear("attn.c_proj", width)
        up = normed_linear("ln_2", "mlp.c_fc", inner, config.activation_function)
        self.mlp = kernels.mlp(up, linear("mlp.c_proj", inner))

    def __call__(self, x: Array, step: Prepared, cache: LayerCache, outputs: Ints | None = None) -> Array:
        """Runs the layer. With `outputs`, it caches all keys and values, but finishes only those rows."""
        delta, (qkv, out, up, down) = self._delta, self._targets
        mixed = self.self_attention(x, step, cache, outputs, delta(step, qkv))  # [T, D]
        if outputs is not None:
            x, mixed = self._take(x, outputs), self._take(mixed, outputs)
            if not len(outputs):
                return x
        x = self.attention_out(mixed, residual=x, delta=delta(step, out, outputs))
        return self.mlp(x, delta(step, up, outputs), delta(step, down, outputs))


class Model(Generic[Array, Prepared, LayerCache]):
    def __init__(self, checkpoint: Checkpoint, kernels: Kernels[Array, Prepared, LayerCache]) -> None:
        self.config = config = checkpoint.config
        self.kernels = kernels
        shape = config.vocab_size, config.n_embd
        # As in transformers, a head that the checkpoint holds is used even where the config says "tied".
        tied = config.tie_word_embeddings and "lm_head.weight" not in checkpoint.readers
        with _matrix(checkpoint, "wte.weight", *shape) as tokens:
            positions = (
                None if config.alibi_slopes else checkpoint.tensor("wpe.weight", config.n_positions, shape[1])
            )
            self.embed = kernels.embedding(tokens, positions)
            norm = _norm(checkpoint, "ln_f")
            self.final_norm = kernels.layer_norm(*norm)  # for hidden states
            with nullcontext(tokens) if tied else _matrix(checkpoint, "lm_head.weight", *shape) as head:
                self.head = kernels.normed_head(norm, head)
        del tokens, positions, head  # before the layers are read, so that loading needs no more than serving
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


def _norm(checkpoint: Checkpoint, name: str) -> LayerNorm:
    config = checkpoint.config
    gain, bias = (checkpoint.tensor(f"{name}.{part}", config.n_embd) for part in ("weight", "bias"))
    return LayerNorm(gain, bias, config.layer_norm_epsilon)


@contextmanager
def _matrix(checkpoint: Checkpoint, name: str, *shape: int) -> Iterator[Floats]:
    """Gives a large weight with no copy. The kernels check it as they store it, and this names it."""
    try:
        yield checkpoint.view(name, *shape)
    except NotFinite:
        raise checkpoint.not_finite(name) from None
