"""Replays any step, with prompts or without, as two CUDA graphs.

At GPT-2's size a step is bound by launches and Python, not by arithmetic. The layers have two graphs for
each bucket of tokens, with adapters and without. The head and the sampler have one for each bucket of rows
that pick a token. All read fixed buffers, attention's tiles and the adapters' handles included, so a graph
serves any mix of sequences that fits it. A plain step costs one copy to the device, two replays and one copy
back, and waits for none. Edits of logits, masks and adapters each add copies of their own.
"""

import bisect
import itertools
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from gpt2_serve.engine.admission import most_live_rows
from gpt2_serve.engine.batch import (
    BLOCK_SIZE,
    SAMPLING_COLUMNS,
    Batch,
    Ints,
    SamplingBatch,
    blocks_for,
    mask_words,
)
from gpt2_serve.engine.engine import Engine
from gpt2_serve.engine.kernels.cuda.attention import QUERY_TILE
from gpt2_serve.engine.kernels.cuda.kernels import TritonKernels, TritonStep
from gpt2_serve.engine.kernels.cuda.residual import values_of
from gpt2_serve.engine.kernels.cuda.staging import SIDES, Staging, pinned
from gpt2_serve.engine.kernels.cuda.stream import CAPTURE_LOCK, DeviceStream, Result
from gpt2_serve.engine.sizing import MAX_EDITS_PER_ROW, MAX_GRAPH_TOKENS
from gpt2_serve.engine.step import Computed


def buckets(most: int, fine: bool = False) -> list[int]:
    """Returns the sizes that get a graph. Past 16, under a third is padding; if `fine`, a fifth past 64."""
    sizes = {1, 2, 4, 8, *(factor << shift for factor in (2, 3) for shift in range(3, most.bit_length()))}
    if fine:
        sizes |= {factor << shift for factor in (5, 7) for shift in range(4, most.bit_length())}
    return sorted({size for size in sizes if size < most} | {most})


class StepGraphs:
    def __init__(self, engine: Engine, kernels: TritonKernels, stream: DeviceStream) -> None:
        """Captures every graph. It keeps the engine's model and cache, and not the engine."""
        self._model, self._caches, self._vocab_size = engine.model, engine.caches, engine.vocab_size
        self._kernels, self._stream = kernels, stream
        config, scheduler, device = engine.model.config, engine.scheduler, kernels.device
        self._spare_slot = scheduler.num_blocks * BLOCK_SIZE  # in a block that no sequence holds
        rows = most_live_rows(scheduler.max_rows)
        self._max_sequences = sequences = rows + scheduler.max_rows // 2 + 1  # some are only being scored
        tokens = min(scheduler.max_step_tokens, MAX_GRAPH_TOKENS, sequences * config.n_positions)
        picks = min(rows, tokens)
        self.token_buckets, self.pick_buckets = buckets(tokens, fine=True), buckets(picks)

        self._inputs = Staging(
            dict.fromkeys(("tokens", "positions", "slots"), (torch.int32, (tokens,)))
            | {
                "tiles": (torch.int32, (self._most_tiles(tokens), 3)),
                "rows": (torch.int32, (picks,)),
                "params": (torch.float32, (picks, len(SAMPLING_COLUMNS))),
                "edit_starts": (torch.int32, (picks + 1,)),
                "tables": (torch.int32, (sequences, blocks_for(config.n_positions))),
            },
            device,
            stream,
        )
        self._max_edits = edits = picks * min(config.n_positions, MAX_EDITS_PER_ROW)
        self._edit_tokens = Staging({"edits": (torch.int32, (edits,))}, device, stream)
        self._edit_values = Staging({"edits": (torch.float32, (edits, 3))}, device, stream)
        masks = picks, mask_words(engine.vocab_size)
        self._masks = Staging({"masks": (torch.int32, masks)}, device, stream)
        self._handles = Staging({"handles": (torch.int32, (tokens, 2))}, device, stream)  # halves of int64
        self._hidden = torch.zeros(tokens, config.n_embd, dtype=torch.float32, device=device)
        self._picked = torch.zeros(picks, dtype=torch.int32, device=device)
        self._picked_on_host = [pinned(picks, device) for _ in range(SIDES)]
        self._picked_arrays = [tensor.numpy() for tensor in self._picked_on_host]
        self._side = 0

        def capture(work: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
            with engine.device_lock, CAPTURE_LOCK:  # PyTorch may refuse to replay on this card meanwhile
                return stream.capture(work)

        kernels.select_device()
        self._inputs.host[0]["slots"][:] = self._spare_slot
        self._inputs.upload(0, 0)
        stream.mark()()
        # The largest first, so that the smaller ones fit in the memory that it has used.
        kinds = itertools.product(self.token_buckets[::-1], (True, False))
        self._layers = {kind: capture(partial(self.run_layers, *kind))[0] for kind in kinds}
        self._heads = {picks: capture(partial(self.run_head, picks, None))}
        logits = self._heads[picks][1]  # which the smaller ones write over
        self._heads |= {n: capture(partial(self.run_head, n, logits[:n])) for n in self.pick_buckets[-2::-1]}

    def run_layers(self, tokens: int, adapted: bool) -> None:
        """Runs what a graph captures. It may depend only on its size and the fixed buffers' contents."""
        given = self._inputs.device
        ids, positions, slots = (given[name][:tokens] for name in ("tokens", "positions", "slots"))
        tiles, hidden = given["tiles"][: self._most_tiles(tokens)], self._hidden[:tokens]
        handles = self._handles.device["handles"].view(torch.int64)[:tokens, 0] if adapted else None
        step = TritonStep(ids, positions, slots, tiles, given["tables"], self._picked, hidden, handles)
        if (found := values_of(self._model.forward(step, self._caches))) is not hidden:  # as with cuBLAS
            hidden.copy_(found)

    def run_head(self, picks: int, out: Tensor | None) -> Tensor:
        """As `run_layers`. Returns the logits, in `out` if that is given."""
        given = self._inputs.device
        head: Callable[..., Tensor] = self._model.head
        logits = head(self._hidden, out, given["rows"][:picks])
        edits = given["edit_starts"], self._edit_tokens.device["edits"], self._edit_values.device["edits"]
        sampling = *edits, self._masks.device["masks"], given["params"]
        self._kernels.sample_on_device(logits, sampling, self._vocab_size, self._picked)
        return logits

    def launch(self, batch: Batch, rows: Ints, sampling: SamplingBatch) -> Computed | None:
        tokens, picks, edits = len(batch.tokens), len(rows), len(sampling.edit_tokens)
        if (
            tokens > self.token_buckets[-1]
            or picks > self.pick_buckets[-1]
            or edits > self._max_edits
            or len(batch.block_tables) > self._max_sequences
        ):
            return None
        token_bucket = self.token_buckets[bisect.bisect_left(self.token_buckets, tokens)]
        pick_bucket = self.pick_buckets[bisect.bisect_left(self.pick_buckets, picks)]
        side = (self._side + 1) % SIDES
        self._stage_tokens(self._inputs.host[side], batch, token_bucket)
        self._stage_picks(self._inputs.host[side], rows, sampling, pick_bucket)

        self._kernels.select_device()
        self._inputs.upload(side, len(batch.block_tables))
        if edits:
            self._edit_tokens.host[side]["edits"][:edits] = sampling.edit_tokens
            self._edit_values.host[side]["edits"][:edits] = sampling.edit_values
            self._edit_tokens.upload(side, edits)
            self._edit_values.upload(side, edits)
        if masks := len(sampling.masks):
            self._masks.host[side]["masks"][:masks] = sampling.masks
            self._masks.upload(side, masks)
        if batch.adapters:
            handles = self._handles.host[side]["handles"].view(np.int64)[:, 0]
            handles[:tokens], handles[tokens:token_bucket] = batch.handles(), 0
            self._handles.upload(side, token_bucket)
        self._layers[token_bucket, bool(batch.adapters)]()
        replay_head, logits = self._heads[pick_bucket]
        picked = self._picked_arrays[side]
        if picks:
            replay_head()
            self._stream.copy(self._picked_on_host[side], self._picked)
        wait_for_device = self._stream.mark()
        self._side = side

        def wait() -> Ints:
            wait_for_device()
            return picked[:picks].copy()

        return Computed(wait, logits, partial(self._model.logits, self._hidden))

    def _most_tiles(self, tokens: int) -> int:
        sequences = min(tokens, self._max_sequences)
        return sequences + (tokens - sequences) // QUERY_TILE

    def _stage_tokens(self, host: dict[str, np.ndarray], batch: Batch, bucket: int) -> None:
        """Rows that pad the bucket hold token 0 and write to the spare slot. No tile attends for them."""
        count, tiles = len(batch.tokens), batch.tiles(QUERY_TILE)
        host["tokens"][:count], host["tokens"][count:bucket] = batch.tokens, 0
        host["positions"][:count], host["positions"][count:bucket] = batch.positions, 0
        host["slots"][:count], host["slots"][count:bucket] = batch.slots(), self._spare_slot
        host["tiles"][: len(tiles)], host["tiles"][len(tiles) : self._most_tiles(bucket)] = tiles, 0
        host["tables"][: len(batch.block_tables)] = batch.block_tables

    def _stage_picks(
        self, host: dict[str, np.ndarray], rows: Ints, sampling: SamplingBatch, bucket: int
    ) -> None:
        """Picks that pad the bucket are greedy ones from the first row, with no edits or mask."""
        count, starts = len(rows), sampling.edit_starts
        host["rows"][:count], host["rows"][count:bucket] = rows, 0
        host["params"][:count], host["params"][count:bucket] = sampling.params, 0
        host["edit_starts"][:count], host["edit_starts"][count : bucket + 1] = starts[:-1], starts[-1]
