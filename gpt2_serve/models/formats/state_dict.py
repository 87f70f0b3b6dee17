"""Reads the names and shapes in safetensors, PyTorch's and llm.c's files. Runs no code from them.

No file is mapped: a trainer writes over its checkpoint, and reading a mapped file past its end kills the
process. PyTorch takes seconds to import, so it reads only the unusual tensors that NumPy cannot.
"""

import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpt2_serve.errors import StartupError
from gpt2_serve.models.file_versions import FileVersions
from gpt2_serve.models.formats.base import Stored
from gpt2_serve.models.outlines import (
    STORAGE_DTYPES,
    Inert,
    Outline,
    View,
    is_tensor,
    read_outline,
    view_of,
    weights_in,
)
from gpt2_serve.models.saved_model import SavedModel
from gpt2_serve.models.weight_files import (
    WHAT_LOADS,
    cause,
    check_weight_file,
    damaged,
    ignoring_damage,
    raise_if_out_of_memory,
)

if TYPE_CHECKING:
    from torch import Tensor


class StateDict(NamedTuple):
    tensors: dict[str, Stored]
    model_args: dict[str, Any] | None = None  # nanoGPT's
    config: Mapping[str, Any] = {}  # the fields of what was saved under that name
    config_class: str = ""  # its class, unless it was a dictionary
    modules: tuple[str, ...] = ()  # all that the model had, where the state dict lists them


def read_state_dict(model: SavedModel) -> StateDict:
    """Gathers the tensors of a file, or of its shards, under the names that they were saved with."""
    tensors: dict[str, Stored] = {}
    for path in model.weights:
        with _reading(path, model.versions):
            read = {"safetensors": _safetensors, "llm.c": _llm_c}.get(check_weight_file(path), _pickled)
            found = read(path)
        guarded = _reading(path, model.versions)  # as a decorator, it guards each call
        tensors |= {name: Stored(each.shape, guarded(each.read)) for name, each in found.tensors.items()}
    return found._replace(tensors=tensors)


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
            raise StartupError(f"{path} cannot be read ({cause(error)})") from error
        if "weights_only" in str(error):  # PyTorch's own words advise turning its restricted unpickler off
            raise StartupError(
                f"{path} is damaged, or is not a pickle that torch.save() writes by default: {WHAT_LOADS}"
            ) from error
        raise damaged(path, cause(error)) from error


def _safetensors(path: Path) -> StateDict:
    outline = read_outline(path)

    @cache
    def by_torch() -> dict[str, "Tensor"]:
        from safetensors.torch import load

        return load(path.read_bytes())

    def stored(view: View) -> Stored | None:
        if view.kind in STORAGE_DTYPES:
            return _stored_view(path, outline, view)
        return Stored(view.shape, lambda: _to_numpy(by_torch()[view.key]))  # such as float8

    return _state_in(path, outline.saved, stored)


def _llm_c(path: Path) -> StateDict:
    outline = read_outline(path)
    return _state_in(path, outline.saved, partial(_stored_view, path, outline))


def _pickled(path: Path) -> StateDict:
    """Reads each tensor from its place in the file, so that an optimizer's state is never read."""
    outline = None
    with ignoring_damage(path):
        outline = read_outline(path)
    if outline and not _has_unusual_tensors(path, outline.saved):
        return _state_in(path, outline.saved, partial(_stored_view, path, outline))

    import torch

    def stored(value: Any) -> Stored | None:
        is_tensor = isinstance(value, torch.Tensor)
        return Stored(tuple(value.shape), partial(_to_numpy, value)) if is_tensor else None

    try:
        return _state_in(path, torch.load(path, map_location="cpu", weights_only=True), stored)
    except pickle.UnpicklingError:  # of any other object, and of pickle's later protocols
        if not outline:
            raise
    return _state_in(path, outline.saved, partial(_stored_view, path, outline))


def _has_unusual_tensors(path: Path, saved: Any) -> bool:
    """Says whether a weight is more than a view of a storage, as a tensor with attributes is."""
    state = weights_in(path, saved, is_tensor) if isinstance(saved, dict) else {}
    views = (view_of(value) for value in state.values() if is_tensor(value))
    return not all(view and view.kind in STORAGE_DTYPES for view in views)


def _state_in(path: Path, saved: Any, stored: Callable[[Any], Stored | None]) -> StateDict:
    """Finds the weights in what was saved. `stored` gives a reader for a value that is a tensor."""
    _refuse_objects(path, [saved])
    if not isinstance(saved, dict):
        kind = "Tensor" if stored(saved) else type(saved).__name__
        raise StartupError(f"{path} holds a {kind}, and no state dict: {WHAT_LOADS}")
    state = weights_in(path, saved, stored)
    tensors = {str(name): tensor for name, value in state.items() if (tensor := stored(value))}
    # An object in the place of the model, or of a weight, is not metadata.
    is_metadata = {name: not str(name).endswith((".weight", ".bias")) and name != "model" for name in state}
    _refuse_objects(path, [value for name, value in state.items() if not (tensors and is_metadata[name])])
    if not tensors:
        keys = ", ".join(repr(key)[:40] for key in list(saved)[:6]) or "nothing"
        raise StartupError(f"{path} holds {keys}, and no weights: {WHAT_LOADS}")
    config = saved.get("config")
    return StateDict(
        tensors,
        dict(_fields(saved.get("model_args"))),
        _fields(config),
        str(config.name) if isinstance(config, Inert) else "",
        tuple(map(str, getattr(state, "_metadata", None) or ())),
    )


def _fields(value: Any) -> Mapping[str, Any]:
    return value.fields if isinstance(value, Inert) else value if isinstance(value, dict) else {}


def _refuse_objects(path: Path, values: list[Any]) -> None:
    for value in values:
        if isinstance(value, Inert) and not view_of(value):
            name = " ".join(str(value.name)[:100].split())
            raise StartupError(
                f"{path} holds more than plain tensors: it pickles {name}, and no code from a file is run. "
                "Save the weights alone, with save_pretrained() or torch.save(model.state_dict())"
            )


def _stored_view(path: Path, outline: Outline, value: Any) -> Stored | None:
    view = view_of(value)
    return Stored(view.shape, partial(_read_view, path, outline, view)) if view else None


def _read_view(path: Path, outline: Outline, view: View) -> np.ndarray:
    """Reads one tensor's part of its storage. NumPy checks that the view lies within what was read."""
    dtype = np.dtype(STORAGE_DTYPES[view.kind])
    member, start, end = outline.places[view.key]
    strides = [stride * dtype.itemsize for stride in view.strides]
    size = dtype.itemsize + sum((n - 1) * stride for n, stride in zip(view.shape, strides, strict=True))
    first = start + view.offset * dtype.itemsize
    if not start <= first < first + size <= end:
        raise ValueError("it lies outside its storage")
    with ExitStack() as stack:
        source = stack.enter_context(zipfile.ZipFile(path)).open(member) if member else path.open("rb")
        file = stack.enter_context(source)
        file.seek(first)
        content = np.empty(size, np.uint8)
        if file.readinto(content) != size:  # type: ignore[attr-defined]
            raise ValueError("it is cut short")
    array = np.ndarray(view.shape, dtype, content, strides=strides)
    if view.kind == "torch.BFloat16Storage":
        return np.asarray(np.left_shift(array, 16, dtype=np.uint32)).view(np.float32)
    with np.errstate(over="ignore"):  # the caller names a weight that is not finite
        return array.astype(np.float32, copy=False) if dtype.kind == "f" else array


def _to_numpy(tensor: "Tensor") -> np.ndarray:
    return np.array((tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True), order="C")
