"""Defines what the model asks of a set of kernels.

Each layer is built once from float32 weights, which the kernels copy and store in their own way. A matrix or
a table may be the user's own memory: they never write to it, and raise `NotFinite` unless it is finite.

A set of kernels has three types of its own, which the model only passes along: `Array`, `Prepared` (its form
of a step's batch) and `LayerCache`. Arrays may be wider than the model's sizes, with padding at the end.

A fourth is `Delta`: what the adapters of a step's rows add to one matmul. The model asks for it, and hands it
to that matmul. A row with no adapter must get the bits that it gets when there is no delta.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, Self, TypeVar, runtime_checkable

from gpt2_serve.engine.adapter import StoredAdapter
from gpt2_serve.engine.batch import Batch, Details, Floats, Ints, RowLogprobs, SamplingBatch, TopTokens
from gpt2_serve.engine.kernels.folded_head import FoldedHead, fold_head
from gpt2_serve.errors import StartupError
from gpt2_serve.models.config import ModelConfig
from gpt2_serve.models.formats.lora import AdapterWeights

Array = TypeVar("Array")
Prepared = TypeVar("Prepared")
LayerCache = TypeVar("LayerCache")
PreparedIn = TypeVar("PreparedIn", contravariant=True)
ArrayIn = TypeVar("ArrayIn", contravariant=True)
LayerCacheIn = TypeVar("LayerCacheIn", contravariant=True)

FLOAT16_MAX = 65504

Unary = Callable[[Array], Array]
Delta = Any


class LayerNorm(NamedTuple):
    gain: Floats
    bias: Floats
    epsilon: float


class NotFinite(StartupError):
    """A layer's weights hold NaN or infinity, or are so large that their squares do."""


@runtime_checkable
class ScoringHead(Protocol[ArrayIn]):
    """What a head may offer besides its logits."""

    def logprobs(self, x: ArrayIn, tokens: Ints) -> Floats:
        """Returns each row's log-probability of its token, as `Kernels.logprobs` would from logits."""


class LowBitCopy(Protocol[ArrayIn]):
    """A copy of a model's matrices in fewer bits, for drafts. It takes no memory until it is made."""

    nbytes: int
    share: float  # of the bytes that a step of the model reads
    is_made: bool

    def make(self) -> None:
        """Rounds the model's own weights, which takes as long as a few steps. Raises OSError."""

    def release(self) -> None:
        """Frees the memory. Any thread may call it: a draft that is running only guesses badly."""

    def record(
        self, logits: Callable[[], ArrayIn], rows: SamplingBatch, vocab_size: int
    ) -> Callable[[], tuple[Ints, Floats]]:
        """Returns a function that runs `logits` on the copy and samples, for one row of each sequence.

        Each call reads the tokens, the positions and `rows` anew. It returns the picks, and each one's
        *margin*: how far a rival's logit would have to rise to win in its place.
        """


class Linear(Protocol[Array]):
    def __call__(self, x: Array, residual: Array | None = None, delta: Delta | None = None) -> Array:
        """Returns activation(x @ weight + bias + delta) + residual. It may overwrite `residual`."""


class NormedLinear(Protocol[Array]):
    def __call__(self, x: Array, /, *, delta: Delta | None = None) -> Array:
        """Returns activation(norm(x) @ weight + bias + delta). The adapters multiply norm(x) too."""


class Mlp(Protocol[Array]):
    def __call__(self, x: Array, up_delta: Delta | None = None, down_delta: Delta | None = None, /) -> Array:
        """Returns x + down(up(x))."""


class Attention(Protocol[Array, PreparedIn, LayerCacheIn]):
    def __call__(
        self, qkv: Array, /, step: PreparedIn, cache: LayerCacheIn, outputs: Ints | None = None
    ) -> Array:
        """Takes [T, 3D], writes its keys and values to the cache, attends causally, and gives [T, D].

        With `outputs`, only those rows of the result are read, so the others need not be computed.
        """


class SelfAttention(Protocol[Array, PreparedIn, LayerCacheIn]):
    def __call__(
        self, x: Array, step: PreparedIn, cache: LayerCacheIn, outputs: Ints | None, delta: Delta | None, /
    ) -> Array:
        """Returns attention(qkv(x)), from [T, D]. The delta is that of qkv."""


class Kernels(Protocol[Array, Prepared, LayerCache]):
    name: str
    device: str  # "cpu", or as in "cuda:0"
    precision: str
    batch_invariant: bool  # whether a row's results have the same bits in every batch
    warnings: tuple[str, ...] = ()  # why a faster path is not in use

    def platform(self) -> str:
        """Names the hardware and libraries that decide the last bits. It is empty if none do."""
        return ""

    def embedding(self, tokens: Floats, positions: Floats | None) -> Callable[[Prepared], Array]:
        """Builds the embedding layer from the tables [V, D] and [P, D]. ALiBi has no second table."""

    def layer_norm(self, gain: Floats, bias: Floats, epsilon: float) -> Unary[Array]: ...

    def linear(self, weight: Floats, bias: Floats, activation: str) -> Linear[Array]:
        """Builds a linear layer from a weight [inputs, outputs]."""

    def normed_linear(
        self, norm: LayerNorm, weight: Floats, bias: Floats, activation: str
    ) -> NormedLinear[Array]:
        """Builds a layer norm and the linear layer after it. Kernels that fuse them override this."""
        normalize, project = self.layer_norm(*norm), self.linear(weight, bias, activation)
        return lambda x, delta=None: project(normalize(x), delta=delta)

    def mlp(self, up: NormedLinear[Array], down: Linear[Array]) -> Mlp[Array]:
        """Joins two layers. Kernels that fuse them override this."""
        return lambda x, up_delta=None, down_delta=None: down(up(x, delta=up_delta), x, down_delta)

    def attention(self, config: ModelConfig, scale: float) -> Attention[Array, Prepared, LayerCache]:
        """Builds attention. With ALiBi's slopes, a head adds -slope x distance to its scaled scores."""

    def self_attention(
        self, qkv: NormedLinear[Array], attention: Attention[Array, Prepared, LayerCache]
    ) -> SelfAttention[Array, Prepared, LayerCache]:
        """Joins two layers. Kernels that fuse them override this."""
        return lambda x, step, cache, outputs, delta: attention(qkv(x, delta=delta), step, cache, outputs)

    def head(self, head: FoldedHead, epsilon: float) -> Unary[Array]:
        """Builds the layer from hidden states [R, D], before the last norm, to float32 logits [R, V]."""

    def normed_head(self, norm: LayerNorm, weight: Floats) -> Unary[Array]:
        """Builds `head` from the last layer norm and the plain head [V, D]."""
        return self.head(fold_head(weight, norm.gain, norm.bias), norm.epsilon)

    def store_adapter(self, weights: AdapterWeights) -> StoredAdapter:
        """Copies an adapter's factors. Any thread may call it, while these kernels step."""

    def delta(self, step: Prepared, target: int, rows: Ints | None = None) -> Delta | None:
        """Returns a target's delta, for all the step's rows or for these. One that is zero may be None."""

    def low_bit_copy(self) -> LowBitCopy[Array] | None:
        """Returns a copy of the layers that have been built, where these kernels can run one."""
        return None

    def twin(self) -> Self:
        """Returns kernels that store weights as these do. Their layers are built, but never called.

        They may be built on any thread, while these kernels step.
        """

    def take_weights(self, twin: Self) -> None:
        """Gives each layer the weights of the same layer of a twin, which may then be closed.

        It allocates nothing, and may be called again if it was interrupted. No step may be running.
        """

    def block_bytes(self, config: ModelConfig) -> int:
        """Returns the size of one block of one layer's cache."""

    def cache(self, config: ModelConfig, num_blocks: int) -> LayerCache: ...

    def copy_blocks(
        self, old: list[LayerCache], sources: list[int], new: list[LayerCache], targets: list[int]
    ) -> None:
        """Copies blocks in every layer, from one cache to another or the same. It reads before it writes."""

    def prepare(self, batch: Batch) -> Prepared:
        """Does once what every layer needs of a batch."""

    def replayed(self, forward: Callable[[Prepared], Array]) -> Callable[[Prepared], Array]:
        """Returns `forward`, or a function that repeats its kernels without running its Python."""

    def take(self, x: Array, rows: Ints) -> Array:
        """Gathers rows."""

    def sample(self, logits: Array, rows: SamplingBatch, vocab_size: int) -> Ints:
        """Picks an id below `vocab_size` for each row, and leaves `logits` as they are.

        A row gets -1 if its logits are not finite, or if it is allowed no token.
        """

    def processed(self, logits: Array, rows: SamplingBatch, picks: Ints, vocab_size: int) -> Array:
        """Returns the logits whose softmax `sample` drew `picks` from. A token that it left out is BANNED.

        A greedy row gets only its edits and its mask. A row that nothing changes keeps its bits.
        """

    def top_tokens(
        self, logits: Array, rows: SamplingBatch, num_top: int, vocab_size: int, width: int
    ) -> TopTokens:
        """Returns each row's best ids below `vocab_size`, for beam search.

        As in transformers, the edits and masks apply to log-probabilities, which are over `width` logits.
        """

    def logprobs(self, logits: Array, tokens: Ints, num_top: int, vocab_size: int) -> RowLogprobs:
        """Returns each row's log-probability of its token or tokens, and its top log-probabilities."""

    def details(self, logits: Array, tokens: Ints, marks: Floats, vocab_size: int) -> Details:
        """Returns each row's rank, entropy and variance, and the log-probability of the tokens marked 1."""

    def read(self, x: Array) -> Floats:
        """Returns the values on the host. A norm's output may be in float16."""

    def from_host(self, logits: Floats) -> Array:
        """Returns logits [R, V] as these kernels hold them."""

    def finish(self) -> None:
        """Ends a step: layers may only have queued their work, and nothing need have asked for a result."""

    def scope(self) -> AbstractContextManager[object]:
        """Applies the process's settings that a step needs, and puts the caller's back afterwards."""

    def close(self) -> None:
        """Ends the kernels' threads and frees their memory. No layer may be called afterwards."""


def check_weights(weights: Floats, precision: str = "float32") -> None:
    check_range(max(weights.max(), -weights.min()), precision)


def check_range(largest: float, precision: str = "float32") -> None:
    """Raises if a weight of this magnitude is not finite, or cannot be stored in the precision."""
    if not math.isfinite(largest):
        raise NotFinite("the model has weights that are NaN or infinity")
    if precision == "float16" and largest > FLOAT16_MAX:
        raise StartupError("the model has weights too large for float16: set precision to float32")
