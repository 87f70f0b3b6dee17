"""What the encoder and the pipeline share: a transformers model's files, its inputs, and its device."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import nn

from gpt2_serve.engine.torch_build import torch_finds
from gpt2_serve.errors import StartupError
from gpt2_serve.models.model_files import commit_of, fetch
from gpt2_serve.models.saved_model import (
    ADAPTER_CONFIG,
    CONFIG_FILES,
    MERGE_FIRST,
    no_config,
    pretrained_weights,
)
from gpt2_serve.services.hosted.matmul import BATCHED_TYPES, is_batch_invariant, use_fixed_order
from gpt2_serve.services.hosted.torch_state import one_thread
from gpt2_serve.services.token_counts import LONG_TEXT, AtLeast
from gpt2_serve.text.encoding import WINDOW, TextEncoder

SMALL_FILES = ["*.json", "*.txt", "*.model"]  # configurations and vocabularies
CHUNK_TOKENS = {"cpu": 512, "cuda": 16_384}
MAX_PADDING = {"cpu": 0, "cuda": 2048}  # tokens in a pass. On the CPU any would change the last bits
# These mix tokens only in attention, which masks the padding. A convolution or an FFT would read it.
PADDED_TYPES = (*BATCHED_TYPES, "mpnet")
NO_LIMIT = 1_000_000  # a tokenizer that states no length has 1e30
PROBE = "Seven or eight short words, and then a few more, are enough to try a model at an odd length."


def fetch_model(source: str, revision: str | None) -> tuple[Path, list[Path]]:
    """Downloads a model's configuration, tokenizer and weights. Returns their folder, and the files."""
    folder = fetch(source, revision, CONFIG_FILES)
    if (folder / ADAPTER_CONFIG).is_file():  # transformers would apply it only where PEFT is installed
        raise StartupError(f"model {source!r} has an {ADAPTER_CONFIG}: {MERGE_FIRST}")
    if not (folder / "config.json").is_file():
        raise no_config(source, folder)
    commit = commit_of(source, folder)
    fetch(source, commit, SMALL_FILES)
    small = sorted(path for pattern in SMALL_FILES for path in folder.glob(pattern))
    if not (weights := pretrained_weights(source, commit)):
        raise StartupError(
            f"model {source!r} has no model.safetensors or pytorch_model.bin, whole or in shards"
        )
    return folder, [*weights, *small]


def check_weights(source: str, model: Any, missing: Iterable[str], needs_pooler: bool) -> None:
    """Refuses a checkpoint that lacks weights, which transformers has filled at random."""
    if needed := sorted(key for key in missing if needs_pooler or not key.startswith("pooler.")):
        raise StartupError(
            f"model {source!r} lacks {len(needed)} weights of a {type(model).__name__}, such as {needed[0]}, "
            "which would be random"
        )


def thread_safe_tokenizer(source: str, tokenizer: Any) -> Tokenizer:
    """Returns a copy that never pads or truncates. transformers' own changes its settings at each call."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise StartupError(
            f"model {source!r} has a {type(tokenizer).__name__}, which is not a fast tokenizer"
        )
    # With no files, transformers builds one that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise StartupError(f"model {source!r} has no tokenizer: save one beside it with save_pretrained()")
    copy: Tokenizer = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    copy.no_padding()
    copy.no_truncation()
    return copy


def max_input_tokens(model: Any, tokenizer: Any) -> int:
    """Returns the lesser of the tokenizer's stated limit and the model's number of positions."""
    limit: int = min(tokenizer.model_max_length, _num_positions(model) or NO_LIMIT)
    if limit >= NO_LIMIT:
        raise StartupError("the model states no longest input: set model_max_length in its tokenizer")
    return limit


class LongInputs:
    """Spares a tokenizer the megabytes of a text that its model will never read."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def _encoder(self) -> TextEncoder:
        return TextEncoder(Tokenizer.from_str(self._tokenizer.to_str()))  # a copy, since this changes it

    def fewest_tokens(self, text: str, limit: int) -> AtLeast:
        return AtLeast(self._encoder.fewest_tokens(text, limit) if len(text) > LONG_TEXT else 0)

    def enough_of(self, text: str, limit: int, keep_end: bool) -> str:
        """Returns a start or an end of the text that has more of its tokens than the limit, or else all."""
        if len(text) <= LONG_TEXT:
            return text
        pieces, count = list(self._encoder.cut(text, WINDOW)), 0
        for piece in pieces[:0:-1] if keep_end else pieces[:-1]:
            count += len(self._encoder.encode([piece])[0].ids)
            if count > limit:
                return text[piece.start :] if keep_end else text[: piece.start + len(piece.text)]
        return text


class ModelDevice:
    """Puts a model, and any layers that follow it, on a device. A GPU trades equal bits for speed."""

    def __init__(
        self,
        model: Any,
        tokenizer: Tokenizer | None,
        on_gpu: bool | str,
        *layers: nn.Module,
        threads: int | None = None,
    ) -> None:
        """With no tokenizer to try the model with, nothing is batched on the CPU."""
        self.device = _device(on_gpu)
        self.chunk_tokens = CHUNK_TOKENS[self.device.type]
        self.can_batch = self.device.type == "cuda"
        self.max_padding = MAX_PADDING[self.device.type] if model.config.model_type in PADDED_TYPES else 0
        with one_thread():
            whole = nn.ModuleList([model, *layers]).eval().to(self.device)
            self._kernels = use_fixed_order(whole, threads) if self.device.type == "cpu" else None
            if self._kernels and tokenizer:
                probe = tokenizer.encode(PROBE).ids[: _num_positions(model)]
                self.can_batch = is_batch_invariant(model, probe)
        self.kernels_name = self._kernels.name if self._kernels else "reference"

    def close(self) -> None:
        """Ends the matmul's threads. The model cannot run afterwards."""
        if self._kernels:
            self._kernels.close()


def _device(on_gpu: bool | str) -> torch.device:
    device = torch.device(on_gpu if isinstance(on_gpu, str) else "cuda" if on_gpu else "cpu")
    if device.type not in CHUNK_TOKENS:
        raise StartupError(f"it runs on a CPU or a CUDA device, and not on {device}")
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        found = f"only {count}" if count else "no CUDA device"
        raise StartupError(f"it was given a GPU ({device}), but {torch_finds(found)}")
    return device


def _num_positions(model: Any) -> int | None:
    count = getattr(model.config, "max_position_embeddings", None)
    if not count or count < 0:
        return None
    # RoBERTa and its kin number positions from after their padding id.
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return int(count if padding is None else min(count, len(table.weight) - padding - 1))  # type: ignore[union-attr]
