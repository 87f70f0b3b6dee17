"""Loads a transformers model with its tokenizer: no remote code, and no weight left random."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer
from torch import nn

from gpt2_serve.errors import StartupError
from gpt2_serve.model_files import fetch, find_config, find_weights
from gpt2_serve.services.hosted.matmul import batches_exactly, use_fixed_order

SMALL_FILES = ["*.json", "*.txt", "*.model"]  # configurations and vocabularies
TURN_TOKENS = {"cpu": 512, "cuda": 16_384}
NO_LIMIT = 1_000_000  # a tokenizer that states no length has 1e30
PROBE = "Seven or eight short words, and then a few more, are enough to try a model at an odd length."


@dataclass(frozen=True)
class Pretrained:
    model: Any
    tokenizer: Any  # transformers' own, which changes its settings at each call: for one thread only
    encoder: Tokenizer  # a copy that never pads or cuts, for any thread
    files: tuple[Path, ...]
    missing: frozenset[str]  # weights that the checkpoint lacks
    positions: int | None  # the most tokens that the model can read


@dataclass(frozen=True)
class Runner:
    device: torch.device
    kernels: str
    batches: bool
    turn_tokens: int


def load_pretrained(source: str, revision: str | None, kind: Any, may_lack: str | None = None) -> Pretrained:
    """`kind` is one of transformers' Auto classes. Weights under the prefix `may_lack` are optional."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    find_config(source, revision)
    folder = fetch(source, revision, SMALL_FILES)
    weights = find_weights(source, revision)
    model, report = kind.from_pretrained(
        folder, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
    )
    missing = frozenset(report["missing_keys"])
    if needed := sorted(key for key in missing if not (may_lack and key.startswith(may_lack))):
        raise StartupError(
            f"model {source!r} lacks {len(needed)} weights of a {type(model).__name__}, such as {needed[0]}, "
            "which would be random"
        )

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise StartupError(
            f"model {source!r} has a {type(tokenizer).__name__}, which is not a fast tokenizer"
        )
    # With no files, transformers builds one that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise StartupError(f"model {source!r} has no tokenizer: save one beside it with save_pretrained()")
    encoder = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    encoder.no_padding()
    encoder.no_truncation()
    small = sorted(path for pattern in SMALL_FILES for path in folder.glob(pattern))
    return Pretrained(model.eval(), tokenizer, encoder, (*weights, *small), missing, _positions(model))


def most_tokens(pretrained: Pretrained, stated: int | None = None) -> int:
    """The least of what the model can read, and what is `stated` for it or else by its tokenizer."""
    limit: int = min(stated or pretrained.tokenizer.model_max_length, pretrained.positions or NO_LIMIT)
    if limit >= NO_LIMIT:
        raise StartupError("the model states no longest input: set model_max_length in its tokenizer")
    return limit


def place(pretrained: Pretrained, on_gpu: bool, *more: nn.Module) -> Runner:
    """Puts the model, and any layers that follow it, on their device. A GPU trades equal bits for speed."""
    if on_gpu:
        if not torch.cuda.is_available():
            raise StartupError(f"it was given a GPU, but PyTorch {torch.__version__} finds no CUDA device")
        for module in (pretrained.model, *more):
            module.cuda()
        return Runner(torch.device("cuda"), "reference", True, TURN_TOKENS["cuda"])
    kernels = use_fixed_order(pretrained.model, *more)
    ids = pretrained.encoder.encode(PROBE).ids[: pretrained.positions]
    batches = kernels != "reference" and batches_exactly(pretrained.model, ids)
    return Runner(torch.device("cpu"), kernels, batches, TURN_TOKENS["cpu"])


def _positions(model: Any) -> int | None:
    count = getattr(model.config, "max_position_embeddings", None)
    if not count or count < 0:
        return None
    # RoBERTa and its kin number positions from after their padding id.
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return int(count if padding is None else min(count, len(table.weight) - padding - 1))  # type: ignore[union-attr]
