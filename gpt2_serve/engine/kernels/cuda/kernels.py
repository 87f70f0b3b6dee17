"""The kernel interface on a GPU: each layer stores its weights once, and then launches Triton kernels."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
import triton
from torch import Tensor
from triton import cdiv, next_power_of_2

from gpt2_serve.engine.adapter import StoredAdapter
from gpt2_serve.engine.batch import (
    BLOCK_SIZE,
    NOISE_GROUP,
    Batch,
    Details,
    Floats,
    Ints,
    RowLogprobs,
    SamplingBatch,
    TopTokens,
)
from gpt2_serve.engine.kernels import torch_sampling
from gpt2_serve.engine.kernels.cuda import adapters, attention, matmul, rowwise, sampling
from gpt2_serve.engine.kernels.cuda.adapters import NO_NORM, Norm, Target
from gpt2_serve.engine.kernels.cuda.cards import Card, best_tile, grid_for
from gpt2_serve.engine.kernels.cuda.residual import Residual, values_of
from gpt2_serve.engine.kernels.folded_head import FoldedHead
from gpt2_serve.engine.kernels.interface import (
    Attention,
    Delta,
    Kernels,
    LayerNorm,
    Linear,
    NormedLinear,
    SelfAttention,
    Unary,
)
from gpt2_serve.engine.kernels.reference import ACTIVATIONS, ReferenceKernels
from gpt2_serve.engine.sizing import ATTENTION_SPLITS, MAX_SPLIT_TOKENS
from gpt2_serve.models.config import ModelConfig
from gpt2_serve.models.formats.lora import AdapterWeights

MIN_VOCAB_BLOCK, MAX_VOCAB_BLOCK = 64, 4096
CACHE_LINE = 32  # floats. The sampler reads at least so many of a group of ids at a time


class TritonStep(NamedTuple):
    """A Batch's arrays, on the device."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    tiles: Tensor
    tables: Tensor
    picked: Tensor  # by the step before: a token below zero stands for picked[~token]
    hidden: Tensor | None = None  # where to keep the residual stream's values, if not in a new array
    handles: Tensor | None = None  # of each row's adapter, if any row has one


class TritonKernels(Kernels[Any, TritonStep, Tensor]):
    """An array is a Tensor. The residual stream is a Residual, unless the matmuls go to cuBLAS."""

    precision = "float16"

    def __init__(self, device: torch.device | str, card: Card) -> None:
        self.device = str(device)
        self.name = "triton+cublas" if card.cublas else "triton"
        self.batch_invariant = not card.cublas
        self.tiles = card.tiles  # those that a matmul may take. The check at start may drop some
        self._card = card
        self._torch = ReferenceKernels(device, self.precision)  # the same types and cache, over cuBLAS

    def platform(self) -> str:
        return f"Triton {triton.__version__} and {self._torch.platform()}"

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        # The compiler would fuse multiplies and adds as it sees fit, which may differ from tile to tile.
        kernel[grid](*arguments, **constants, enable_fp_fusion=False)

    def embedding(self, tokens: Floats, positions: Floats | None) -> Callable[[TritonStep], Any]:
        tables = self._torch.upload(tokens), None if positions is None else self._torch.upload(positions)
        width = tokens.shape[1]

        def layer(step: TritonStep) -> Tensor | Residual:
            rows = len(step.tokens)
            out = Residual(
                self._empty(rows, width) if step.hidden is None else step.hidden,
                self._empty(rows, width, dtype=torch.float16),
                *(self._empty(rows, 2, dtype=torch.int64) for _ in range(2)),
            )
            arguments = *tables, step.tokens, step.picked, step.positions, width, *out
            self.launch(rowwise.embed, (rows,), *arguments, BLOCK=next_power_of_2(width))
            return out.values if self._card.cublas else out

        return layer

    def layer_norm(self, gain: Floats, bias: Floats, epsilon: float) -> Unary[Any]:
        gains, biases, width = self._torch.upload(gain), self._torch.upload(bias), len(gain)

        def layer(x: Tensor | Residual) -> Tensor:
            out = self._empty(*values_of(x).shape, dtype=torch.float16)
            arguments = values_of(x), gains, biases, out, width, float(epsilon)
            self.launch(rowwise.layer_norm, (len(out),), *arguments, BLOCK=next_power_of_2(width))
            return out

        return layer

    def linear(self, weight: Floats, bias: Floats, activation: str) -> Linear[Any]:
        if self._card.cublas:
            return self._torch.linear(weight, bias, activation)
        multiply = self._matmul(weight, bias)
        project = self._projection(multiply, len(bias), activation)

        def layer(
            x: Tensor, residual: Residual | None = None, delta: Delta | None = None
        ) -> Tensor | Residual:
            if residual is None:
                return project(x, delta=delta)
            values, rounded, moments, zeros = residual  # GPT-2 activates nothing that it adds to the stream
            multiply(matmul.matmul_float32, x, values, 1, rounded, moments, zeros, values, target=delta)
            return Residual(values, rounded, zeros, moments)

        return layer

    def normed_linear(
        self, norm: LayerNorm, weight: Floats, bias: Floats, activation: str
    ) -> NormedLinear[Any]:
        if self._card.cublas:
            return super().normed_linear(norm, weight, bias, activation)
        # NumPy's own reductions, and no BLAS: these bits must not depend on the number of threads.
        with np.errstate(invalid="ignore", over="ignore"):  # what is not finite is refused when it is stored
            folded_bias = bias + np.einsum("io,i->o", weight, norm.bias)
            folded = weight * norm.gain[:, None]
            folded -= folded.mean(axis=0)
        own = Norm(self._torch.upload(norm.gain), self._torch.upload(norm.bias), float(norm.epsilon))
        return self._projection(self._matmul(folded, folded_bias, own), len(bias), activation, own.epsilon)

    def attention(self, config: ModelConfig, scale: float) -> Callable[..., Tensor]:
        """The layer also takes queries alone, [T, D], whose keys and values are in the cache already."""
        width, heads, d = config.n_embd, config.n_head, config.head_dim
        sizes = {"D": d, "D_PADDED": max(next_power_of_2(d), 16), "CACHE_BLOCK": BLOCK_SIZE}
        sizes |= {"QUERIES": attention.QUERY_TILE, "KEYS": self._card.key_tile}
        slopes = (
            self._torch.upload(np.array(config.alibi_slopes, np.float32)) if config.alibi_slopes else None
        )
        arrivals = torch.zeros(MAX_SPLIT_TOKENS, heads, dtype=torch.int32, device=self.device)

        def layer(qkv: Tensor, step: TritonStep, cache: Tensor, outputs: Ints | None = None) -> Tensor:
            rows, stride = qkv.shape
            if stride > width:
                block = next_power_of_2(width)
                self.launch(attention.write_cache, (rows, 2), qkv, step.slots, cache, width, BLOCK=block)
            out, shares = (
                self._empty(rows, width, dtype=torch.float16),
                self._card.attention_shares(rows, heads),
            )
            stored = rows * heads * ATTENTION_SPLITS if shares > 1 else 1
            self.launch(
                attention.attend,
                (len(step.tiles), heads, shares),
                *(qkv, cache, step.positions, step.tiles, step.tables, out),
                *(self._empty(stored, d), self._empty(stored, 2), arrivals),
                *(stride, step.tables.shape[1], width, scale, slopes),
                **sizes,
            )
            return out

        return layer

    def self_attention(
        self, qkv: Callable[..., Tensor], attention: Attention[Any, TritonStep, Tensor]
    ) -> SelfAttention[Any, TritonStep, Tensor]:
        if self._card.cublas:
            return super().self_attention(qkv, attention)
        return lambda x, step, cache, outputs, delta: attention(qkv(x, cache, step.slots, delta), step, cache)

    def head(self, head: FoldedHead, epsilon: float) -> Callable[..., Tensor]:
        """The layer also takes `out`, the first rows of an earlier result to write over, and `rows` of x."""
        if self._card.cublas:
            plain = self._torch.head(head, epsilon)

            def on_cublas(x: Tensor, out: Tensor | None = None, rows: Tensor | None = None) -> Tensor:
                logits = plain(x if rows is None else x.index_select(0, rows))
                return logits if out is None else out.copy_(logits)

            return on_cublas
        multiply, shift = self._matmul(head.weight, head.bias), self._torch.upload(head.shift)
        width, padded_vocab = len(shift), cdiv(len(head.bias), 16) * 16  # so that every row is aligned
        unused = self._empty(1, dtype=torch.int64)

        def layer(x: Tensor | Residual, out: Tensor | None = None, rows: Tensor | None = None) -> Tensor:
            count = len(values_of(x) if rows is None else rows)
            normal, shifts = self._empty(count, width, dtype=torch.float16), self._empty(count)
            arguments = values_of(x), rows, shift, normal, shifts, width, float(epsilon)
            self.launch(rowwise.head_norm, (count,), *arguments, BLOCK=next_power_of_2(width))
            out = self._empty(count, padded_vocab) if out is None else out
            multiply(matmul.matmul_float32, normal, out, 0, normal, unused, unused, shifts)
            return out

        return layer

    def store_adapter(self, weights: AdapterWeights) -> StoredAdapter:
        return adapters.store(weights, self.device)

    def delta(self, step: TritonStep, target: int, rows: Ints | None = None) -> Delta | None:
        """Returns a Target, or for cuBLAS what the reference kernels take."""
        if step.handles is None:
            return None
        own = Target(step.handles if rows is None else self._torch.take(step.handles, rows), target)

        def add(x: Tensor, y: Tensor) -> None:
            deltas, ranks = self._deltas(own, x, y.shape[1], None, NO_NORM)
            y += deltas.where(ranks[:, None] > 0, 0)

        return add if self._card.cublas else own

    def twin(self) -> Self:
        twin = copy.copy(self)
        twin._torch = self._torch.twin()
        twin.device = twin._torch.device
        return twin

    def take_weights(self, twin: Self) -> None:
        self._torch.take_weights(twin._torch)

    def block_bytes(self, config: ModelConfig) -> int:
        return self._torch.block_bytes(config)

    def cache(self, config: ModelConfig, num_blocks: int) -> Tensor:
        """Allocates one block more than asked, for the rows that pad a graph's batch."""
        return self._torch.cache(config, num_blocks + 1)

    def copy_blocks(
        self, old: list[Tensor], sources: list[int], new: list[Tensor], targets: list[int]
    ) -> None:
        self._torch.copy_blocks(old, sources, new, targets)

    def select_device(self) -> None:
        """Makes this the calling thread's current device, which is where Triton launches."""
        if self.device.startswith("cuda"):
            torch.cuda.set_device(self.device)

    def prepare(self, batch: Batch) -> TritonStep:
        self.select_device()
        arrays = (
            batch.tokens,
            batch.positions,
            batch.slots(),
            batch.tiles(attention.QUERY_TILE),
            batch.block_tables,
        )
        tokens, positions, slots, tiles, tables = map(self._put, arrays)
        handles = self._put(batch.handles()) if batch.adapters else None
        picked = tokens  # which is never read
        return TritonStep(tokens, positions, slots, tiles, tables, picked, handles=handles)

    def replayed(self, forward: Callable[[TritonStep], Tensor]) -> Callable[[TritonStep], Tensor]:
        """Returns `forward` as it is: the CUDA graphs replay it, with the head and the sampler."""
        return forward

    def take(self, x: Tensor | Residual, rows: Ints) -> Tensor | Residual:
        if isinstance(x, Residual):
            return Residual(*(self._torch.take(part, rows) for part in x))
        return self._torch.take(x, rows)

    def sample(self, logits: Tensor, rows: SamplingBatch, vocab_size: int) -> Ints:
        out = self._empty(len(logits), dtype=torch.int32)
        self.sample_on_device(logits, [self._put(array) for array in rows], vocab_size, out)
        return out.cpu().numpy()

    def sample_on_device(self, logits: Tensor, rows: Sequence[Tensor], vocab_size: int, out: Tensor) -> None:
        sizes = self._over_vocabulary(vocab_size)
        padded = cdiv(vocab_size, sizes["BLOCK"]) * sizes["BLOCK"]
        groups = min(next_power_of_2(cdiv(padded, NOISE_GROUP)), sizes["BLOCK"] // CACHE_LINE)
        sizes |= {"PADDED": padded, "GROUPS": groups}
        arguments = logits, self._empty(len(logits), sizes["PADDED"]), out, *rows, logits.shape[1]
        self.launch(sampling.sample, (len(logits),), *arguments, **sizes, **self._card.sampler_options)

    def log_sum_exp(self, logits: Tensor, vocab_size: int) -> Tensor:
        out = self._empty(len(logits), 1)
        self.launch(
            sampling.log_sum_exp,
            (len(logits),),
            logits,
            out,
            logits.shape[1],
            **self._over_vocabulary(vocab_size),
        )
        return out

    def processed(self, logits: Tensor, rows: SamplingBatch, picks: Ints, vocab_size: int) -> Tensor:
        return torch_sampling.processed(logits, rows, picks, vocab_size)

    def top_tokens(
        self, logits: Tensor, rows: SamplingBatch, num_top: int, vocab_size: int, width: int
    ) -> TopTokens:
        logprobs = logits[:, :vocab_size] - self.log_sum_exp(logits, width)
        return torch_sampling.top_tokens(logprobs, rows, num_top)

    def logprobs(self, logits: Tensor, tokens: Ints, num_top: int, vocab_size: int) -> RowLogprobs:
        sums = self.log_sum_exp(logits, vocab_size)
        chosen = logits.gather(1, self._put(tokens.astype(np.int64)).reshape(len(logits), -1)) - sums
        parts, count = [chosen], chosen.shape[1]
        if num_top:
            ids = torch_sampling.likeliest(logits[:, :vocab_size], num_top)
            # An id below 2**24 is exact as a float, and one copy then brings everything back.
            parts += logits.gather(1, ids) - sums, ids.float()
        own, top, top_ids = np.split(self.read(torch.cat(parts, dim=1)), [count, count + num_top], axis=1)
        return RowLogprobs(own.reshape(tokens.shape), top_ids.astype(np.int32), top)

    def details_on_device(self, logits: Tensor, tokens: Tensor, marks: Tensor, vocab_size: int) -> Tensor:
        out = self._empty(len(logits), len(Details._fields))
        arguments = logits, tokens, marks, out, logits.shape[1]
        self.launch(sampling.details, (len(logits),), *arguments, **self._over_vocabulary(vocab_size))
        return out

    def details(self, logits: Tensor, tokens: Ints, marks: Floats, vocab_size: int) -> Details:
        found = self.details_on_device(logits, self._put(tokens), self._put(marks), vocab_size)
        rank, *others = self.read(found).T
        return Details(rank.astype(np.int32), *others)

    def read(self, x: Tensor | Residual) -> Floats:
        return self._torch.read(values_of(x))

    def from_host(self, logits: Floats) -> Tensor:
        """Pads them as the head does, since a row's alignment may decide the order of its sums."""
        return F.pad(self._put(logits), (0, 0 if self._card.cublas else -logits.shape[1] % 16))

    def finish(self) -> None:
        """Does nothing: everything has been launched already."""

    def scope(self) -> AbstractContextManager[object]:
        return self._torch.scope()

    def close(self) -> None:
        self._torch.close()

    def _matmul(self, weight: Floats, bias: Floats, norm: Norm = NO_NORM) -> Callable[..., None]:
        """Stores a weight. Returns a function that launches either matmul, with its own last arguments."""
        card, (depth, width) = self._card, weight.shape
        deepest, widest = max(tile.depth for tile in card.tiles), max(tile.columns for tile in card.tiles)
        padding = 0, -depth % deepest, 0, -width % widest
        keep, upload = self._torch.keep, self._torch.upload
        weights = keep(F.pad(upload(weight, torch.float16).T, padding).contiguous())
        biases = keep(F.pad(upload(bias), padding[2:]))
        no_ranks = self._empty(1, dtype=torch.int32)

        def multiply(
            kernel: Any,
            x: Tensor,
            out: Tensor,
            *arguments: Any,
            target: Target | None = None,
            **constants: Any,
        ) -> None:
            moments = None if norm.gain is None else arguments[0]
            deltas = (1, *self._deltas(target, x, width, moments, norm)) if target else (0, x, no_ranks)
            rows, columns = len(out), max(out.shape[1], width)  # `out` may be padded, or lack the cache's
            tile = best_tile(self.tiles, card.multiprocessors, rows, columns)
            self.launch(
                kernel,
                grid_for(tile, rows, columns),
                *(x, weights, biases, out, rows, depth, weights.shape[1], out.shape[1], *deltas, *arguments),
                ROWS=tile.rows,
                COLUMNS=tile.columns,
                K_TILE=tile.depth,
                **constants,
                num_warps=tile.warps,
                num_stages=tile.stages,
                **card.matmul_options,
            )

        return multiply

    def _deltas(
        self, target: Target, x: Tensor, width: int, moments: Tensor | None, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        """Returns each row's delta, and its rank. A row of rank 0 has no delta."""
        (rows, depth), sizes = x.shape, self._card.low_rank_sizes
        out = self._empty(rows, width, dtype=torch.float16), self._empty(rows, dtype=torch.int32)
        arguments = x, *target, *out, rows, depth, width, moments, *norm
        self.launch(adapters.low_rank, (rows, cdiv(width, sizes["COLUMNS"])), *arguments, **sizes)
        return out

    def _projection(
        self, multiply: Callable[..., None], width: int, activation: str, epsilon: float = 0
    ) -> Callable[..., Tensor]:
        """Builds a layer with float16 results. It normalizes a Residual, so its weights must be folded.

        Given a cache and the rows' slots, it stores the keys and values there, and returns the queries.
        """
        gelu, unused = activation in ("gelu_new", "gelu"), self._empty(1, dtype=torch.int32)
        activate = ACTIVATIONS["linear" if gelu else activation]

        def layer(
            x: Tensor | Residual,
            cache: Tensor | None = None,
            slots: Tensor = unused,
            delta: Delta | None = None,
        ) -> Tensor:
            x, moments = (x.rounded, x.moments) if isinstance(x, Residual) else (x, None)
            cached = 0 if cache is None else 2 * width // 3
            out = self._empty(len(x), width - cached, dtype=torch.float16)
            arguments = moments, float(epsilon), int(gelu), out if cache is None else cache, slots, cached
            multiply(matmul.matmul_float16, x, out, *arguments, target=delta, EXACT_GELU=activation == "gelu")
            return activate(out)

        return layer

    def _over_vocabulary(self, vocab_size: int) -> dict[str, int]:
        block = min(max(next_power_of_2(vocab_size), MIN_VOCAB_BLOCK), MAX_VOCAB_BLOCK)
        # Where a block has fewer values than the program has threads, several threads would hold each value.
        return {"VOCAB": vocab_size, "BLOCK": block, "num_warps": min(block // self._card.warp_threads, 16)}

    def _empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def _put(self, array: np.ndarray) -> Tensor:
        """Copies an array to the device, without waiting. An empty one gets an element, for an address."""
        values = torch.from_numpy(array if array.size else np.zeros(1, array.dtype))
        return values.to(self.device, non_blocking=True)
