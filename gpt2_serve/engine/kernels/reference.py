"""The kernels in plain PyTorch: the standard that the others are checked against, and a GPU path.

Matmuls and attention run in the chosen precision. The residual stream, the norms and the head stay in
float32. PyTorch picks its algorithms by shape, so a row's last bits can depend on its batch.
"""

import itertools
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Self
from weakref import WeakValueDictionary

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gpt2_serve.engine.adapter import StoredAdapter
from gpt2_serve.engine.batch import (
    BLOCK_SIZE,
    Batch,
    Details,
    Floats,
    Ints,
    RowLogprobs,
    SamplingBatch,
    TopTokens,
)
from gpt2_serve.engine.kernels import torch_sampling
from gpt2_serve.engine.kernels.folded_head import FoldedHead
from gpt2_serve.engine.kernels.interface import (
    Attention,
    Kernels,
    Linear,
    Unary,
    check_weights,
)
from gpt2_serve.engine.kernels.low_rank import stored_as
from gpt2_serve.engine.torch_build import torch_platform
from gpt2_serve.models.config import ModelConfig
from gpt2_serve.models.formats.lora import AdapterWeights

QUERY_TILE = 128  # prompt rows that attend together; it bounds the padding beside a long prompt
# A group holds a copy of each tile's keys, padded to the longest. Beyond a usual context, that is bounded.
USUAL_CONTEXT, MAX_GROUP_KEYS = 2048, 1 << 15

TorchDelta = Callable[[Tensor, Tensor], None]  # takes a matmul's inputs, and adds to its result in place
TorchFactors = dict[int, list[Tensor]]  # an adapter's StoredFactors, by target

_FLAG_LOCK = threading.Lock()  # or two engines would each put back the other's setting

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda x: x,
    "gelu_new": lambda x: F.gelu(x, approximate="tanh"),
    "gelu": F.gelu,
    "gelu_10": lambda x: F.gelu(x).clamp(-10, 10),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
    "mish": F.mish,
    "hardswish": F.hardswish,
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "relu6": F.relu6,
    "leaky_relu": F.leaky_relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "laplace": lambda x: 0.5 * (1 + torch.erf((x - 0.707107) / (0.282095 * math.sqrt(2)))),
    "sqrtsoftplus": lambda x: F.softplus(x).sqrt(),
}


@dataclass(frozen=True)
class _Group:
    """N tiles of rows, padded to Q queries and L keys, for one call of attention."""

    query_rows: Tensor  # [N, Q]
    positions: Tensor  # [N, 1, Q, 1], of the queries
    key_slots: Tensor  # [N, L]
    mask: Tensor  # [N, 1, Q, L]
    real: Tensor  # the indices into N * Q that are not padding
    rows: Tensor  # and the batch's rows that they stand for

    def alibi_mask(self, slopes: Tensor) -> Tensor:
        """Returns what each head adds to its scores, [N, H, Q, L]."""
        offsets = torch.arange(self.mask.shape[-1], device=slopes.device) - self.positions
        return (slopes[:, None, None] * offsets).masked_fill_(~self.mask, -math.inf)


@dataclass(frozen=True)
class TorchStep:
    tokens: Tensor
    positions: Tensor
    slots: Tensor
    groups: list[_Group]  # decode rows, and prefill rows. Those of long sequences are apart
    adapters: list[tuple[TorchFactors, Ints]]  # each with its rows


class ReferenceKernels(Kernels[Tensor, TorchStep, Tensor]):
    name = "reference"
    batch_invariant = False

    def __init__(self, device: torch.device | str, precision: str, threads: int | None = None) -> None:
        """Steps on the CPU use `threads`, or by default as many as PyTorch has been told to."""
        self.device = str(device)
        self._on_gpu = self.device.startswith("cuda")
        self._threads = threads
        self.precision = precision
        self._dtype = torch.float16 if precision == "float16" else torch.float32
        self._weights: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # in order. Layers own them
        self._numbers = itertools.count()

    def platform(self) -> str:
        return torch_platform(self.device)

    def embedding(self, tokens: Floats, positions: Floats | None) -> Callable[[TorchStep], Tensor]:
        token_table = self.upload(tokens)
        if positions is None:
            return lambda step: token_table[step.tokens]
        position_table = self.upload(positions)
        return lambda step: token_table[step.tokens] + position_table[step.positions]

    def layer_norm(self, gain: Floats, bias: Floats, epsilon: float) -> Unary[Tensor]:
        gains, biases = self.upload(gain), self.upload(bias)
        return lambda x: F.layer_norm(x, gains.shape, gains, biases, epsilon).to(self._dtype)

    def linear(self, weight: Floats, bias: Floats, activation: str) -> Linear[Tensor]:
        weights, biases = (self.upload(part, self._dtype) for part in (weight, bias))
        activate, addmm = ACTIVATIONS[activation], _addmm_in_float32 if self._on_gpu else torch.addmm

        def layer(x: Tensor, residual: Tensor | None = None, delta: TorchDelta | None = None) -> Tensor:
            y = addmm(biases, x, weights)
            if delta:
                delta(x, y)
            return activate(y) if residual is None else residual + activate(y)

        return layer

    def store_adapter(self, weights: AdapterWeights) -> StoredAdapter:
        memory: TorchFactors = {
            target: [torch.from_numpy(part).to(self.device) for part in stored_as(factors, self.precision)]
            for target, factors in weights.factors.items()
        }
        nbytes = sum(part.nbytes for parts in memory.values() for part in parts)
        return StoredAdapter(memory, id(memory), nbytes)

    def delta(self, step: TorchStep, target: int, rows: Ints | None = None) -> TorchDelta | None:
        """Each adapter multiplies its own rows, in float32."""
        products = [
            (factors[target], self._put(own if rows is None else np.flatnonzero(np.isin(rows, own))))
            for factors, own in step.adapters
            if target in factors
        ]

        def add(x: Tensor, y: Tensor) -> None:
            for (down, up, scales), own in products:
                shrunk = x[own].float() @ down.T.float() * scales
                y[own] = torch.addmm(y[own].float(), shrunk, up.float()).to(y)

        return add if products else None

    def attention(self, config: ModelConfig, scale: float) -> Attention[Tensor, TorchStep, Tensor]:
        attend = _attention_without_cudnn if self._on_gpu else F.scaled_dot_product_attention
        slopes = self.upload(np.array(config.alibi_slopes, np.float32)) if config.alibi_slopes else None

        def layer(qkv: Tensor, step: TorchStep, cache: Tensor, outputs: Ints | None = None) -> Tensor:
            qkv = qkv.view(len(qkv), 3, config.n_head, config.head_dim)
            cache[step.slots] = qkv[:, 1:]
            out = torch.empty_like(qkv[:, 0])
            for group in step.groups:
                queries = qkv[:, 0][group.query_rows].transpose(1, 2)  # [N, H, Q, d]
                keys, values = cache[group.key_slots].permute(2, 0, 3, 1, 4)  # each [N, H, L, d]
                if slopes is None:
                    mixed = attend(queries, keys, values, group.mask, scale=scale)
                else:  # in float32, since a mask has the type of the queries, and float16 would round it
                    inputs = queries.float(), keys.float(), values.float(), group.alibi_mask(slopes)
                    mixed = attend(*inputs, scale=scale).to(out.dtype)
                out[group.rows] = mixed.transpose(1, 2).flatten(0, 1)[group.real]
            return out.flatten(1)

        return layer

    def head(self, head: FoldedHead, epsilon: float) -> Callable[[Tensor], Tensor]:
        weight, bias, shift = map(self.upload, (head.weight, head.bias, head.shift))

        def layer(x: Tensor) -> Tensor:
            normal = F.layer_norm(x, shift.shape, eps=epsilon)
            return torch.addmm(bias, normal, weight).add_((normal @ shift)[:, None])

        return layer

    def twin(self) -> Self:
        """The twin's tensors are on the host, since a card's KV cache may leave no room for them."""
        return type(self)("cpu", self.precision)

    def take_weights(self, twin: Self) -> None:
        """Overwrites the tensors in place, since CUDA graphs hold their addresses."""
        pairs = list(zip(self._weights.values(), twin._weights.values(), strict=True))
        with self.scope(), torch.inference_mode():  # which the model may have been loaded in
            for own, new in pairs:
                own.copy_(new)

    def block_bytes(self, config: ModelConfig) -> int:
        return BLOCK_SIZE * 2 * config.n_embd * self._dtype.itemsize

    def cache(self, config: ModelConfig, num_blocks: int) -> Tensor:
        shape = (num_blocks * BLOCK_SIZE, 2, config.n_head, config.head_dim)
        return torch.empty(shape, dtype=self._dtype, device=self.device)

    def copy_blocks(
        self, old: list[Tensor], sources: list[int], new: list[Tensor], targets: list[int]
    ) -> None:
        read, written = self._put(np.array([sources, targets]))
        for source, target in zip(old, new, strict=True):
            blocks = source.unflatten(0, (-1, BLOCK_SIZE)).index_select(0, read)
            target.unflatten(0, (-1, BLOCK_SIZE)).index_copy_(0, written, blocks)

    def prepare(self, batch: Batch) -> TorchStep:
        tiles = batch.tiles(QUERY_TILE)
        single = tiles[:, 2] == 1
        parts = (part for kind in (tiles[single], tiles[~single]) for part in _split_long(batch, kind))
        groups = [self._group(batch, part) for part in parts]
        stored = {adapter.stored.handle: adapter.stored.memory for adapter in batch.adapters if adapter}
        handles = batch.handles() if stored else None
        adapters = [(each, np.flatnonzero(handles == key).astype(np.int32)) for key, each in stored.items()]
        tokens, positions, slots = map(self._put, (batch.tokens, batch.positions, batch.slots()))
        return TorchStep(tokens, positions, slots, groups, adapters)

    def replayed(self, forward: Callable[[TorchStep], Tensor]) -> Callable[[TorchStep], Tensor]:
        return forward

    def take(self, x: Tensor, rows: Ints) -> Tensor:
        return x[self._put(rows)]

    def sample(self, logits: Tensor, rows: SamplingBatch, vocab_size: int) -> Ints:
        return torch_sampling.sample(logits[:, :vocab_size], rows)

    def processed(self, logits: Tensor, rows: SamplingBatch, picks: Ints, vocab_size: int) -> Tensor:
        return torch_sampling.processed(logits, rows, picks, vocab_size)

    def top_tokens(
        self, logits: Tensor, rows: SamplingBatch, num_top: int, vocab_size: int, width: int
    ) -> TopTokens:
        return torch_sampling.top_tokens(logits[:, :width].log_softmax(dim=1)[:, :vocab_size], rows, num_top)

    def logprobs(self, logits: Tensor, tokens: Ints, num_top: int, vocab_size: int) -> RowLogprobs:
        return torch_sampling.logprobs(logits[:, :vocab_size], tokens, num_top)

    def details(self, logits: Tensor, tokens: Ints, marks: Floats, vocab_size: int) -> Details:
        return torch_sampling.details(logits[:, :vocab_size], tokens, marks)

    def read(self, x: Tensor) -> Floats:
        return x.cpu().numpy()

    def from_host(self, logits: Floats) -> Tensor:
        return torch.from_numpy(logits).to(self.device)

    def finish(self) -> None:
        """Does nothing: PyTorch has launched everything already."""

    @contextmanager
    def scope(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._on_gpu:
                stack.enter_context(torch.cuda.device(self.device))
            if self._threads and self._threads != torch.get_num_threads():
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(self._threads)
            yield

    def close(self) -> None:
        if self._on_gpu:
            torch.cuda.empty_cache()

    def upload(self, weight: Floats, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns a copy of a weight on the device."""
        check_weights(weight, str(dtype).removeprefix("torch."))
        return self.keep(torch.tensor(weight, dtype=dtype, device=self.device))

    def keep(self, weight: Tensor) -> Tensor:
        """Notes a tensor for `take_weights` to overwrite, for as long as a layer holds it."""
        self._weights[next(self._numbers)] = weight
        return weight

    def _group(self, batch: Batch, tiles: Ints) -> _Group:
        sequences, first, count = tiles.T[:, :, None]  # each [N, 1]
        offsets = np.arange(count.max())
        query_rows = first + np.minimum(offsets, count - 1)
        positions = batch.positions[query_rows]
        # Padding repeats the tile's own last key. Any other slot might hold a NaN, which no mask hides.
        every = np.arange(positions.max() + 1)
        read = np.minimum(every, positions[:, -1:])
        key_slots = batch.block_tables[sequences, read // BLOCK_SIZE] * BLOCK_SIZE + read % BLOCK_SIZE
        query_positions = self._put(positions)[:, None, :, None]
        real = np.flatnonzero(offsets < count)
        return _Group(
            self._put(query_rows),
            query_positions,
            self._put(key_slots),
            self._put(every) <= query_positions,
            self._put(real),
            self._put(query_rows.flat[real]),
        )

    def _put(self, indices: np.ndarray) -> Tensor:
        # CUDA has read memory that is not pinned by the time the call returns, so it need not wait.
        return torch.from_numpy(indices.astype(np.int64)).to(self.device, non_blocking=True)


def _split_long(batch: Batch, tiles: Ints) -> Iterator[Ints]:
    """Yields the tiles within a usual context together, and the others a few at a time, the longest first."""
    lengths = batch.positions[tiles[:, 1]] + tiles[:, 2]
    usual = lengths <= USUAL_CONTEXT
    if usual.any():
        yield tiles[usual]
    left = np.argsort(-lengths)[: np.count_nonzero(~usual)]
    while len(left):
        taken, left = np.split(left, [max(MAX_GROUP_KEYS // lengths[left[0]], 1)])
        yield tiles[taken]


def _addmm_in_float32(bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Multiplies with cuBLAS's sums in float32. That takes a global flag, which is put back."""
    flags = torch.backends.cuda.matmul
    with _FLAG_LOCK:
        if not flags.allow_fp16_reduced_precision_reduction:
            return torch.addmm(bias, x, weight)
        flags.allow_fp16_reduced_precision_reduction = False
        try:
            return torch.addmm(bias, x, weight)
        finally:
            flags.allow_fp16_reduced_precision_reduction = True


def _attention_without_cudnn(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float
) -> Tensor:
    """Attends without cuDNN, which PyTorch prefers on an H100. That too takes a flag, which is put back.

    cuDNN builds a plan for each new shape, and here the keys grow at every step.
    """
    with _FLAG_LOCK:
        enabled = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(False)
        try:
            return F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
        finally:
            torch.backends.cuda.enable_cudnn_sdp(enabled)
