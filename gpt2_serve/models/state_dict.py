"""Finds a model's weights among all that a trainer saved, and gives them the model's own names."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpt2_serve.errors import StartupError, quote
from gpt2_serve.models.config import HEAD, ModelConfig, Shape, shapes
from gpt2_serve.models.file_versions import FileVersions
from gpt2_serve.models.pickles import Stub
from gpt2_serve.models.weight_files import (
    WHAT_LOADS,
    View,
    damaged,
    ignoring_damage,
    is_other_data,
    raise_if_out_of_memory,
    read_index,
    read_tensor,
    summary_of,
    view_of,
)

_NESTS = ("model", "state_dict", "model_state_dict", "model_state", "module")  # where trainers put weights
_DEEPEST_NEST, _MOST_NESTS = 4, 10_000  # a pickle's dictionaries can hold one another without end
_OF_A_MODEL = re.compile(r"c_attn|wte\.|lm_head|lora_")

# Of DataParallel, Opacus, torch.compile, Lightning and FSDP, which may wrap a model or any of its parts.
_WRAPPER = (
    r"(?:module|_module|_orig_mod|_forward_module|_original_module"
    r"|_fsdp_wrapped_module|_fpw_module|_checkpoint_wrapped_module)\."
)
_WRAPPERS = re.compile(rf"^(?:{_WRAPPER}|model\.|transformer\.)+|(?<=\.){_WRAPPER}")
# A tensor that each model has once, in GPT-2's names or ZeRO-transformer's. Its prefix is that of the body.
_LANDMARK = re.compile(
    rf"(|.*\.)(?:h\.0\.(?:{_WRAPPER})*ln_1\.(?:{_WRAPPER})*weight|blocks\.0\.(?:{_WRAPPER})*attn\.slopes)"
)


@dataclass(frozen=True)
class LazyTensor:
    """A tensor whose shape is known. Each call reads a new copy of it, or a view that is read-only."""

    shape: Shape
    read: Callable[[], np.ndarray]

    def __call__(self) -> np.ndarray:
        return self.read()

    def transposed(self) -> "LazyTensor":
        return LazyTensor(self.shape[::-1], lambda: self.read().T)


class StateDict(NamedTuple):
    """A file's tensors, and what it says of the model that they belong to."""

    tensors: dict[str, LazyTensor]
    model_args: dict[str, Any] | None = None  # nanoGPT's
    config: Mapping[str, Any] = {}  # the fields of what was saved under that name
    config_class: str = ""  # its class, unless it was a dictionary
    modules: tuple[str, ...] = ()  # all that the model had, where the state dict lists them


@dataclass(frozen=True)
class ModelWeights:
    """What every format is read into: a config, and the weights in transformers' names and layout."""

    config: ModelConfig
    tensors: dict[str, LazyTensor]
    config_json: dict[str, Any]

    def check(self, source: str) -> None:
        """Raises unless each weight that the model reads is there, in its shape."""
        for name, shape in shapes(self.config):
            if name in self.tensors:
                check_shape(source, name, self.tensors[name].shape, shape)
            elif name != HEAD or not self.config.tie_word_embeddings:
                raise missing_weight(source, name)


def read_state_dict(files: Sequence[Path], versions: FileVersions) -> StateDict:
    """Gathers the tensors of a file, or of its shards, under the names that they were saved with."""
    tensors: dict[str, LazyTensor] = {}
    for path in files:
        with _reading(path, versions):
            found = _read_file(path, versions)
        tensors |= found.tensors
    return found._replace(tensors=tensors)


def _read_file(path: Path, versions: FileVersions) -> StateDict:
    index = read_index(path)
    saved = index.saved
    _refuse_object(path, saved)
    if not isinstance(saved, dict):
        kind = "Tensor" if view_of(saved) else type(saved).__name__
        raise StartupError(f"{path} holds a {kind}, and no state dict: {WHAT_LOADS}")
    state = _weights_in(path, saved)
    read = _reading(path, versions)(partial(read_tensor, path, index))  # which guards each call
    tensors = {
        str(name): LazyTensor(view.shape, partial(read, view))
        for name, value in state.items()
        if (view := view_of(value))
    }
    for name, value in state.items():
        # Other objects are metadata, and are ignored.
        if not tensors or _is_tensor(value) or name == "model" or str(name).endswith((".weight", ".bias")):
            _refuse_object(path, value)
    if not tensors:
        keys = ", ".join(repr(key)[:40] for key in list(saved)[:6]) or "nothing"
        raise StartupError(f"{path} holds {keys}, and no weights: {WHAT_LOADS}")
    config = saved.get("config")
    return StateDict(
        tensors,
        dict(_fields(saved.get("model_args"))),
        _fields(config),
        str(config.name) if isinstance(config, Stub) else "",
        tuple(map(str, getattr(state, "_metadata", None) or ())),
    )


@contextmanager
def _reading(path: Path, versions: FileVersions) -> Iterator[None]:
    """Raises if the file has changed by the end of a read, and else names the cause of any failure."""
    try:
        with versions.unchanged([path]):
            yield
    except StartupError:
        raise
    except Exception as error:  # each format has errors of its own
        raise_if_out_of_memory(path, error)
        if isinstance(error, ImportError | OSError):
            raise StartupError(f"{path} cannot be read ({summary_of(error)})") from error
        raise damaged(path, summary_of(error)) from error


def _weights_in(path: Path, saved: dict[Any, Any]) -> dict[Any, Any]:
    """Returns the weights among what a trainer saved: under a usual key, or else the nearest to the top."""

    def has_weights(state: Any) -> bool:
        return isinstance(state, dict) and any("." in str(k) and _is_tensor(v) for k, v in state.items())

    level = {"": saved}  # by the keys that lead to each
    for _ in range(_DEEPEST_NEST):
        usual = (next(filter(has_weights, map(each.get, _NESTS)), None) or each for each in level.values())
        found = {keys: each for keys, each in zip(level, usual, strict=True) if has_weights(each)}
        if len(found) > 1:
            listed = ", ".join(found)[:80]
            raise StartupError(f"{path} holds several state dicts ({listed}): save the one to serve alone")
        if found:
            return found.popitem()[1]
        inner = (
            (f"{keys}[{quote(key)}]", value)
            for keys, each in level.items()
            for key, value in each.items()
            if isinstance(value, dict)
        )
        level = dict(islice(inner, _MOST_NESTS))
    return saved


def _is_tensor(value: Any) -> bool:
    """Says whether a saved value is a tensor of any kind, even one that cannot be read."""
    if isinstance(value, Stub):
        return bool(re.match(r"torch\._\w+\._rebuild_", str(value.name)))
    return isinstance(value, View)


def _fields(value: Any) -> Mapping[str, Any]:
    return value.fields if isinstance(value, Stub) else value if isinstance(value, dict) else {}


def _refuse_object(path: Path, value: Any) -> None:
    if isinstance(value, Stub) and not view_of(value):
        name = " ".join(str(value.name)[:100].split())
        raise StartupError(
            f"{path} holds more than plain tensors: it pickles {name}, and no code from a file is run. "
            "Save the weights alone, with save_pretrained() or torch.save(model.state_dict())"
        )


def saved_dict(path: Path) -> dict[Any, Any]:
    """Returns the dictionary in `FileIndex.saved`, or an empty one if the file is damaged."""
    with ignoring_damage(path):
        if isinstance(saved := read_index(path).saved, dict):
            return saved
    return {}


def weight_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """Returns each weight's shape by its saved name, or none if the file is damaged."""
    with ignoring_damage(path):
        state = _weights_in(path, saved_dict(path))
        return {str(name): view.shape for name, value in state.items() if (view := view_of(value))}
    return {}


def has_nanogpt_layout(qkv: Shape) -> bool:
    """Says whether the matrices are [out, in], from the shape of the query, key and value matrix."""
    return len(qkv) == 2 and qkv[0] == 3 * qkv[1]


def may_hold_model(path: Path) -> bool:
    """Says whether a file holds a model's weights, or cannot be told from one that does."""
    with ignoring_damage(path):
        if is_other_data(path):
            return False
        saved = read_index(path).saved
        saved = saved if isinstance(saved, dict) else {"": saved}
        if any(isinstance(each, Stub) and "_modules" in each.fields for each in saved.values()):
            return True  # a whole nn.Module
        return any(_OF_A_MODEL.search(str(name)) for name in _weights_in(path, saved))
    return True


def unwrapped(name: str) -> str:
    """Removes the parts of a name that well-known wrappers add."""
    return _WRAPPERS.sub("", name)


def without_prefix(
    source: str, saved: dict[str, LazyTensor], is_pretrained: bool
) -> tuple[dict[str, LazyTensor], bool]:
    """Returns the tensors under the model's own names, and whether a trainer's own module wrapped it."""
    prefixes = sorted(found[1] for name in saved if (found := _LANDMARK.fullmatch(name)))
    if len(prefixes) > 1:
        if not (is_pretrained and "transformer." in prefixes):  # the one that transformers reads
            raise StartupError(
                f"model {source!r} holds {len(prefixes)} models, under the prefixes {quote(prefixes)}: "
                "save the weights of the one to serve without the others"
            )
        prefixes = ["transformer."]
    prefix = unwrapped(prefixes[0]) if prefixes else ""
    # The head is beside the body, so it may share only the start of the body's prefix.
    starts = [prefix[: dot.end()] for dot in re.finditer(r"^|\.", prefix)][::-1]
    names: dict[str, str] = {}
    for name in saved:
        own = unwrapped(name)
        own = own.removeprefix(next(filter(own.startswith, starts)))
        if (first := names.setdefault(own, name)) != name:
            raise StartupError(
                f"model {source!r} holds both {quote(first)} and {quote(name)}, and either may be its "
                f"{quote(own)}: save the weights without the other"
            )
    has_own_wrapper = bool(prefix) or any("model" in each.split(".") for each in prefixes)
    return {own: saved[name] for own, name in names.items()}, has_own_wrapper


def refuse_unknown(source: str, names: Collection[str], kind: str) -> None:
    """Raises if there are any such tensors, since the model would compute something else without them."""
    if names:
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        raise StartupError(f"model {source!r} holds {min(names)!r}{more}, which no {kind} has")


def missing_weight(source: str, name: str) -> StartupError:
    return StartupError(f"model {source!r} has no weight named {name}")


def check_shape(source: str, name: str, found: Shape, expected: Shape) -> None:
    if found != expected:
        raise StartupError(
            f"model {source!r}: {name} has shape {list(found)}, but its config implies {list(expected)}"
        )
