"""Reads a PEFT LoRA adapter: as low-rank factors that share their base, or else merged into it.

An adapter shares its base if it has only factors, and only for the matrices of the layers. Any other is
merged, one weight at a time, as each is read. The result is the model that PEFT runs before merging. Where
the embedding and the head are tied, that differs from `merge_and_unload()`, which adds a change to either of
them to both.
"""

import math
import re
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpt2_serve.errors import StartupError, quote
from gpt2_serve.models.config import (
    EMBEDDING,
    HEAD,
    POSITIONS,
    ModelConfig,
    Shape,
    not_a_language_model,
    shapes,
)
from gpt2_serve.models.file_versions import FileVersions
from gpt2_serve.models.model_files import read_json
from gpt2_serve.models.saved_model import MERGE_FIRST
from gpt2_serve.models.state_dict import LazyTensor, ModelWeights, refuse_unknown, unwrapped

_TYPES: dict[str, Any] = {
    "r": int,
    "lora_alpha": int | float,
    "rank_pattern": dict,
    "alpha_pattern": dict,
    "use_rslora": bool,
    "use_dora": bool,
    "modules_to_save": list,
    "trainable_token_indices": list | dict,
}
# These only steer training, or show in which tensors were saved. Any other option must be unset.
_HARMLESS = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias", "lora_bias"),
    *("ensure_weight_tying", "modules_to_tie", "target_modules_to_tie", "fan_in_fan_out", "merge_weights"),
    *("inference_mode", "lora_dropout", "init_lora_weights", "runtime_config", "velora_config"),
    *("eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config"),
    *("megatron_core", "qalora_group_size"),
}
_INITS_THAT_KEEP_THE_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_OTHER_TASKS = {
    "SEQ_CLS": "text-classification",
    "TOKEN_CLS": "token-classification",
}
# PEFT's other methods that work on GPT-2's layers, and whose merged model computes what they did.
MERGEABLE = (
    *("ADALORA", "DEFT", "FOURIERFT", "FROD", "GRALORA", "HIRA", "IA3", "LN_TUNING", "PVERA", "RANDLORA"),
    *("TINYLORA", "TRAINABLE_TOKENS", "UNILORA", "VBLORA", "VERA", "WAVEFT"),
)
_NEVER_MERGED = ("alora_invocation_tokens", "arrow_config", "layer_replication")
_ONLY_PEFT = "run it with PEFT itself"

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

# A *target* is one of these matrices in one layer, numbered as len(MATRICES) * layer + its index here.
MATRICES = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
MAX_RANK = 256  # of an adapter that shares its base
_TARGET = re.compile(rf"h\.(\d+)\.({'|'.join(map(re.escape, MATRICES))})\.weight")

SLICE_VALUES = 1 << 16  # are in float64 at a time, so that they stay in the cache
BLAS_RANK = 48  # below it, waking BLAS's threads costs more than they save, and takes cores from the engine
BLAS_SLICE_VALUES = 1 << 21


class LoraConfig:
    """Reads PEFT's adapter_config.json, and refuses by name what cannot be honoured."""

    merge_first = MERGE_FIRST

    def __init__(self, path: Path | str, options: dict[str, Any] | None = None) -> None:
        """If the `options` are given, `path` only names them in errors."""
        self._path = path
        options = read_json(Path(path)) if options is None else options
        self._raw = raw = {name: value for name, value in options.items() if value is not None}
        if raw.get("num_virtual_tokens"):
            learned = "it learned virtual tokens to put before each prompt, which no weights can stand for"
            raise self._unsupported("peft_type", f"{learned}, so {_ONLY_PEFT}")
        if (kind := raw.get("peft_type")) != "LORA":
            remedy = self.merge_first if kind in MERGEABLE else _ONLY_PEFT
            raise self._unsupported("peft_type", f"only LORA is merged at load, so {remedy}")
        if raw.get("task_type") == "QUESTION_ANS":
            raise not_a_language_model(f"{path} has task_type QUESTION_ANS", None)
        if task := _OTHER_TASKS.get(str(raw.get("task_type"))):
            error = not_a_language_model(f"{path} has task_type {raw['task_type']}", task)
            raise StartupError(f"{error}, after you {self.merge_first}")
        if raw.get("task_type", "CAUSAL_LM") not in ("CAUSAL_LM", "FEATURE_EXTRACTION"):
            raise self._unsupported("task_type", "a language model's is CAUSAL_LM")
        if str(raw.get("init_lora_weights")).lower() not in _INITS_THAT_KEEP_THE_BASE:
            raise self._unsupported(
                "init_lora_weights",
                "that changed the base's weights, so save the adapter with "
                f"path_initial_model_for_weight_conversion, or {self.merge_first}",
            )
        for name, value in raw.items():
            if name in _TYPES and not isinstance(value, _TYPES[name]):
                raise self._unsupported(name, "it has the wrong type")
            if value and name in _NEVER_MERGED:
                raise self._unsupported(name, f"PEFT cannot merge such an adapter, so {_ONLY_PEFT}")
            if value and name not in _TYPES and name not in _HARMLESS:
                raise self._unsupported(name, f"remove it if it changes nothing, or else {self.merge_first}")
        self.use_dora: bool = raw.get("use_dora", False)

    def rank(self, module: str) -> int:
        return int(self._for_module(module, "r", "rank_pattern"))

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        alpha = self._for_module(module, "lora_alpha", "alpha_pattern")
        return alpha / (math.sqrt(rank) if self._raw.get("use_rslora") else rank)

    def is_copied(self, module: str) -> bool:
        """Says whether a module was trained as a copy of the base's, which unties it from any other."""
        return any(_ends_with(module, name) for name in self._raw.get("modules_to_save", ()))

    def token_indices(self, module: str) -> list[int] | None:
        """Returns the rows of an embedding, or of the head, that were trained alone."""
        indices = self._raw.get("trainable_token_indices")
        if isinstance(indices, dict):
            indices = next((rows for name, rows in indices.items() if _ends_with(module, name)), None)
        if indices is None or (isinstance(indices, list) and all(type(row) is int for row in indices)):
            return indices
        raise self._unsupported("trainable_token_indices", "it must list token ids")

    def _for_module(self, module: str, option: str, patterns: str) -> float:
        """Returns the value of the first pattern that matches the end of a module's name, as PEFT does."""
        value = self._raw.get(option, 8)  # PEFT's default for both
        try:
            for pattern, own in self._raw.get(patterns, {}).items():
                if re.match(rf"(.*\.)?({pattern})$", module):
                    option, value = patterns, own
                    break
        except (re.error, OverflowError, RecursionError) as error:
            raise self._unsupported(patterns, str(error)) from error
        if type(value) not in (int, float) or not abs(value) <= sys.float_info.max:
            raise self._unsupported(option, "it must be a number")
        if patterns == "rank_pattern" and value < 1:
            raise self._unsupported(option, "a rank must be at least 1")
        return float(value)

    def _unsupported(self, name: str, remedy: str) -> StartupError:
        value = quote(self._raw.get(name))
        return StartupError(f"{self._path} sets {quote(name)} to {value}, which is not supported: {remedy}")


def _ends_with(module: str, name: Any) -> bool:
    return f".{module}".endswith(f".{name}")


@dataclass
class _Change:
    """All that an adapter holds for one weight."""

    module: str  # as the adapter's config would name it
    parts: dict[str, LazyTensor] = field(default_factory=dict)


class Factors(NamedTuple):
    """They add `scale * (x @ down.T) @ up` to the result of one matrix."""

    down: NDArray[np.float32]  # [rank, inputs]: lora_A
    up: NDArray[np.float32]  # [rank, outputs]: lora_B, transposed
    scale: float


class Sizes(NamedTuple):
    """All that an adapter's factors need their base to match."""

    layers: int
    width: int
    inner: int

    @classmethod
    def of(cls, config: ModelConfig) -> "Sizes":
        return cls(config.n_layer, config.n_embd, config.inner_dim)


class AdapterWeights(NamedTuple):
    """An adapter's factors, which are finite, and fit a base of these sizes."""

    source: str
    sizes: Sizes
    factors: dict[int, Factors]  # by target


@dataclass(frozen=True)
class LowRankAdapter:
    """An adapter that shares its base. None of its values has been read yet."""

    source: str
    config: LoraConfig
    saved: dict[str, LazyTensor]
    files: tuple[Path, ...] = ()
    generation_json: dict[str, Any] | None = None  # its own options for generating, in place of its base's
    versions: FileVersions = field(default_factory=FileVersions)  # of the files, as they were opened

    def read(self, base: ModelConfig) -> AdapterWeights:
        known, factors = dict(shapes(base)), {}
        with self.versions.unchanged(self.files):
            for name, change in _changes(self.source, base, self.config, self.saved).items():
                _check_parts(self.source, change, _factor_shapes(name, known[name], change, self.config))
                down, up = self._values(change, "A"), self._values(change, "B")
                layer, matrix = _TARGET.findall(name)[0]
                target = len(MATRICES) * int(layer) + MATRICES.index(matrix)
                factors[target] = Factors(down, up, self.config.scale(change.module))
        return AdapterWeights(self.source, Sizes.of(base), factors)

    def _values(self, change: _Change, part: str) -> NDArray[np.float32]:
        found, values = f"adapter {self.source!r}: the lora_{part} of {change.module}", change.parts[part]()
        if values.dtype.kind != "f":
            raise StartupError(f"{found} is {values.dtype}, not floating point")
        with np.errstate(over="ignore"):
            copy = np.array(values.T if part == "B" else values, np.float32, order="C")
        if not np.isfinite(copy).all():
            raise StartupError(f"{found} holds NaN or infinity")
        return copy


def low_rank(source: str, config: LoraConfig, saved: dict[str, LazyTensor]) -> LowRankAdapter | None:
    """Returns None for an adapter that must be merged. Its config and its tensors' names alone decide."""
    for key in saved:
        module, name, part = _parse(key)
        is_factor = part in ("A", "B") and _TARGET.fullmatch(name) and config.rank(module) <= MAX_RANK
        if not (is_factor or _MASK.fullmatch(key)):
            return None
    return None if config.use_dora else LowRankAdapter(source, config, saved)


def merge(source: str, base: ModelWeights, config: LoraConfig, saved: dict[str, LazyTensor]) -> ModelWeights:
    changes = _changes(source, base.config, config, saved)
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
    return ModelWeights(replace(base.config, **resized), tensors, base.config_json | resized)  # type: ignore[arg-type]


def _parse(key: str) -> tuple[str, str, str]:
    """Returns a saved tensor's module, the weight that it changes, and its part. All are empty if unknown."""
    # A state dict that was saved by hand keeps the adapter's name.
    if not (found := _NAME.fullmatch(re.sub(r"\.default(?=\.|$)", "", key))):
        return "", "", ""
    parameter, part = _ENDINGS[found[2]]
    return found[1], f"{unwrapped(found[1])}.{parameter}", part


def _changes(
    source: str, base: ModelConfig, config: LoraConfig, saved: dict[str, LazyTensor]
) -> dict[str, _Change]:
    """Sorts an adapter's tensors by the weight that each changes."""
    known = dict(shapes(base))
    changes: dict[str, _Change] = {}
    unknown = []
    for key, tensor in saved.items():
        module, name, part = _parse(key)
        if name not in known:
            if not _MASK.fullmatch(key):
                unknown.append(key)
            continue
        if part == "plain":
            part = "copy" if config.is_copied(module) else "base"
        changes.setdefault(name, _Change(module)).parts[part] = tensor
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
    source: str, name: str, start: LazyTensor, change: _Change, config: LoraConfig, embedding: _Change | None
) -> LazyTensor:
    """Checks a change against the weight that it starts from, and returns a reader of the two together."""
    parts, module = change.parts, change.module
    expected: dict[str, Shape] = {}
    rows: list[int] = []
    if parts.keys() & {"A", "B", "magnitude", "rows"} and name.endswith("weight") and len(start.shape) != 2:
        raise StartupError(f"adapter {source!r} adapts {module}, which has no matrix")
    if name.endswith("bias"):
        expected |= {"B": start.shape} if "B" in parts else {}
    elif parts.keys() & {"A", "B", "magnitude"}:
        expected |= _factor_shapes(name, start.shape, change, config)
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

    def read() -> NDArray[np.float32]:
        with np.errstate(all="ignore"):  # the caller names a weight that is not finite
            weight: NDArray[np.float32] = start().astype(
                np.float32, order="C", casting="same_kind", copy=False
            )
            weight = np.require(weight, requirements="W")
            if "rows" in parts:
                weight[rows] = parts["rows"]()
            if "A" in parts:
                down, up = parts["A"](), parts["B"]()
                add_product(weight, *((up, down) if name == HEAD else (down.T, up.T)), scale)
            elif "B" in parts:
                weight += np.float32(scale) * parts["B"]()
            if "magnitude" in parts:
                set_norms(weight.T if name == HEAD else weight, parts["magnitude"]())
        return weight

    return LazyTensor(start.shape, read)


def _factor_shapes(name: str, weight: Shape, change: _Change, config: LoraConfig) -> dict[str, Shape]:
    # Only the head is an nn.Linear, [out, in]. PEFT corrects fan_in_fan_out for each layer likewise.
    (inputs, outputs), rank = weight[::-1] if name == HEAD else weight, config.rank(change.module)
    factors: dict[str, Shape] = {"A": (rank, inputs), "B": (outputs, rank)}
    return factors | {"magnitude": (outputs,)} if config.use_dora else factors


def _check_parts(source: str, change: _Change, expected: dict[str, Shape]) -> None:
    names = {"A": "lora_A", "B": "lora_B", "magnitude": "lora_magnitude_vector", "rows": "trainable tokens"}
    for part, label in names.items():
        found = change.parts[part].shape if part in change.parts else None
        if found != expected.get(part):
            has, needs = (f"shape {list(each)}" if each else "none" for each in (found, expected.get(part)))
            raise StartupError(
                f"adapter {source!r}: for the {label} of {change.module} it has {has}, but its config and "
                f"its base imply {needs}. Check that the config is its own. "
                "If it was trained on another model, name that with --base-model"
            )


def add_product(weight: NDArray[np.float32], left: np.ndarray, right: np.ndarray, scale: float) -> None:
    """Adds `scale * left @ right` to a weight, in place, with the same bits on any BLAS or processor.

    Each row of `left` and column of `right` is first rounded to a grid about as fine as float32's. Then every
    product and partial sum is exact in float64, so the order in which they are added cannot show.
    """
    bits = (53 - (len(right) - 1).bit_length()) // 2
    left, right = _on_grid(left, bits), np.ascontiguousarray(_on_grid(right.T, bits).T)
    blas = len(right) >= BLAS_RANK
    for rows in _slices(weight, BLAS_SLICE_VALUES if blas else SLICE_VALUES):
        product = left[rows] @ right if blas else np.einsum("ir,ro->io", left[rows], right)
        product *= scale
        product += weight[rows]
        weight[rows] = product


def set_norms(weight: NDArray[np.float32], norms: np.ndarray) -> None:
    """Scales each column of a weight to the given norm, in place, as DoRA does."""
    squares = np.zeros(weight.shape[1])
    for rows in _slices(weight, SLICE_VALUES):
        squares += np.square(weight[rows], dtype=np.float64, order="C").sum(axis=0)
    weight *= (norms / np.sqrt(squares)).astype(np.float32)


def _on_grid(matrix: np.ndarray, bits: int) -> np.ndarray:
    """Rounds each row to integers of at most 2**bits, times one power of two."""
    wide = matrix.astype(np.float64)
    _, exponents = np.frexp(np.abs(wide).max(axis=1, keepdims=True))
    rounded: np.ndarray = np.ldexp(np.rint(np.ldexp(wide, bits - exponents)), exponents - bits)
    return rounded


def _slices(weight: NDArray[np.float32], values: int) -> list[slice]:
    step = max(values // weight.shape[1], 1)
    return [slice(start, start + step) for start in range(0, len(weight), step)]
