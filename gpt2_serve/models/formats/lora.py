"""Merges a PEFT LoRA adapter into its base, one weight at a time, as each is read.

The result is the model that PEFT runs before merging. Where the embedding and the head are tied, that
differs from `merge_and_unload()`, which adds a change to either of them to both.
"""

import re
from dataclasses import dataclass, field, replace

import numpy as np

from gpt2_serve.engine.batch import Floats
from gpt2_serve.errors import StartupError
from gpt2_serve.models.formats import low_rank
from gpt2_serve.models.formats.base import (
    EMBEDDING,
    HEAD,
    POSITIONS,
    Shape,
    Stored,
    Weights,
    refuse_unknown,
    shapes,
)
from gpt2_serve.models.formats.lora_config import LoraConfig
from gpt2_serve.models.formats.prefixes import unwrapped

# What follows a module's name in an adapter's file, and the parameter and part of a change that it is.
_ENDINGS = {
    "lora_A.weight": ("weight", "A"),
    "lora_B.weight": ("weight", "B"),
    "lora_B.bias": ("bias", "B"),
    "lora_embedding_A": ("weight", "A"),
    "lora_embedding_B": ("weight", "B"),
    "lora_magnitude_vector": ("weight", "magnitude"),
    "lora_magnitude_vector.weight": ("weight", "magnitude"),
    "token_adapter.trainable_tokens_delta": ("weight", "rows"),
    "token_adapter.base_layer.weight": ("weight", "base"),
    **{
        f"{wrapper}{parameter}": (parameter, part)
        for parameter in ("weight", "bias")
        for wrapper, part in (
            ("base_layer.", "base"),
            ("original_module.", "base"),
            ("modules_to_save.", "copy"),
            ("", "plain"),
        )
    },
}
_NAME = re.compile(rf"(?:.*?base_model\.model\.)?(.+?)\.({'|'.join(map(re.escape, _ENDINGS))})")
_MASK = re.compile(r".*h\.\d+\.attn\.(masked_)?bias")  # older transformers saved these as if they were biases


@dataclass
class _Change:
    """All that an adapter holds for one weight."""

    module: str  # as the adapter's config would name it
    parts: dict[str, Stored] = field(default_factory=dict)


def merge(source: str, base: Weights, config: LoraConfig, saved: dict[str, Stored]) -> Weights:
    changes = _changes(source, base, config, saved)
    tensors = dict(base.tensors)
    tied = base.config.tie_word_embeddings
    if tied and changes.keys() & {EMBEDDING, HEAD}:
        embedding, head = (
            changes.setdefault(EMBEDDING, _Change("wte")),
            changes.setdefault(HEAD, _Change("lm_head")),
        )
        tensors.setdefault(HEAD, tensors[EMBEDDING])
        _share(embedding, head, config)
    for name, change in changes.items():
        parts = change.parts
        start = parts.get("copy") or parts.get("base") or tensors[name]
        tensors[name] = _merged(source, name, start, change, config, changes.get(EMBEDDING))

    resized = {"vocab_size": tensors[EMBEDDING].shape[0]} if tensors[EMBEDDING].shape else {}
    if HEAD in changes and tied and (changes[HEAD].parts != changes[EMBEDDING].parts):
        resized["tie_word_embeddings"] = False
    return Weights(replace(base.config, **resized), tensors, base.config_json | resized)  # type: ignore[arg-type]


def _changes(source: str, base: Weights, config: LoraConfig, saved: dict[str, Stored]) -> dict[str, _Change]:
    """Sorts an adapter's tensors by the weight that each changes."""
    known = dict(shapes(base.config))
    changes: dict[str, _Change] = {}
    unknown = []
    for key, tensor in saved.items():
        # A state dict that was saved by hand keeps the adapter's name.
        found = _NAME.fullmatch(re.sub(r"\.default(?=\.|$)", "", key))
        parameter, part = _ENDINGS[found[2]] if found else ("", "")
        if not found or (name := f"{unwrapped(found[1])}.{parameter}") not in known:
            unknown += [] if _MASK.fullmatch(key) else [key]
            continue
        if part == "plain":
            part = "copy" if config.is_copied(found[1]) else "base"
        changes.setdefault(name, _Change(found[1])).parts[part] = tensor
    refuse_unknown(source, unknown, "LoRA adapter of this GPT-2")
    if not changes:
        raise StartupError(f"adapter {source!r} holds no weights")
    return changes


def _share(embedding: _Change, head: _Change, config: LoraConfig) -> None:
    """Gives a tied embedding and head what they have in common: one base weight, and trained rows."""
    if shared := embedding.parts.get("base") or head.parts.get("base"):
        embedding.parts["base"] = head.parts["base"] = shared
    if "rows" in embedding.parts and not config.is_copied(head.module):
        head.parts.setdefault("rows", embedding.parts["rows"])


def _merged(
    source: str, name: str, start: Stored, change: _Change, config: LoraConfig, embedding: _Change | None
) -> Stored:
    """Checks a change against the weight that it starts from, and returns a reader of the two together."""
    parts, module = change.parts, change.module
    expected: dict[str, Shape] = {}
    rows: list[int] = []
    if parts.keys() & {"A", "B", "magnitude", "rows"} and name.endswith("weight") and len(start.shape) != 2:
        raise StartupError(f"adapter {source!r} adapts {module}, which has no matrix")
    if name.endswith("bias"):
        expected |= {"B": start.shape} if "B" in parts else {}
    elif parts.keys() & {"A", "B", "magnitude"}:
        # Only the head is an nn.Linear, [out, in]. PEFT corrects fan_in_fan_out for each layer likewise.
        inputs, outputs = start.shape[::-1] if name == HEAD else start.shape
        expected |= {"A": (config.rank(module), inputs), "B": (outputs, config.rank(module))}
        expected |= {"magnitude": (outputs,)} if config.use_dora else {}
    if "rows" in parts:
        inherited = config.token_indices(embedding.module) if name == HEAD and embedding else None
        rows = config.token_indices(module) or inherited or []
        if name not in (EMBEDDING, POSITIONS, HEAD) or not all(0 <= row < start.shape[0] for row in rows):
            raise StartupError(
                f"adapter {source!r} trains rows that its base's {name} lacks: "
                "save it with save_embedding_layers=True, or name the resized base with --base-model"
            )
        expected["rows"] = len(rows), start.shape[1]
    _check_parts(source, change, expected)
    if not expected:
        return start
    scale = config.scale(module) if "B" in parts else 0

    def read() -> Floats:
        with np.errstate(all="ignore"):  # the caller names a weight that is not finite
            weight: Floats = start().astype(np.float32, order="C", casting="same_kind", copy=False)
            weight = np.require(weight, requirements="W")
            if "rows" in parts:
                weight[rows] = parts["rows"]()
            if "A" in parts:
                down, up = parts["A"](), parts["B"]()
                low_rank.add_product(weight, *((up, down) if name == HEAD else (down.T, up.T)), scale)
            elif "B" in parts:
                weight += np.float32(scale) * parts["B"]()
            if "magnitude" in parts:
                low_rank.set_norms(weight.T if name == HEAD else weight, parts["magnitude"]())
        return weight

    return Stored(start.shape, read)


def _check_parts(source: str, change: _Change, expected: dict[str, Shape]) -> None:
    names = {"A": "lora_A", "B": "lora_B", "magnitude": "lora_magnitude_vector", "rows": "trainable tokens"}
    for part, label in names.items():
        found = change.parts[part].shape if part in change.parts else None
        if found != expected.get(part):
            has, needs = (f"shape {list(each)}" if each else "none" for each in (found, expected.get(part)))
            raise StartupError(
                f"adapter {source!r}: for the {label} of {change.module} it has {has}, but its config and "
                f"its base imply {needs}. If it was trained on another model, name that with --base-model"
            )
