"""Reads the names and shapes in safetensors and in PyTorch's files. Runs no code from them.

PyTorch takes seconds to import, so it reads only what NumPy cannot: its pickles, and types such as bfloat16.
"""

import pickle
import re
import zipfile
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from safetensors import safe_open

from gpt2_serve.engine.checkpoints.base import Stored, cause
from gpt2_serve.errors import StartupError
from gpt2_serve.outlines import STORAGE_DTYPES, Inert, Outline, View, read_outline, view_of, weights_in
from gpt2_serve.weight_files import WHAT_LOADS, check_weight_file, damaged

if TYPE_CHECKING:
    from torch import Tensor

_NUMPY_DTYPES = ("F16", "F32", "F64")  # as safetensors names them
# Of DataParallel, Opacus, torch.compile, Lightning and the LM head, in any order.
_WRAPPERS = re.compile(r"^((module|_module|_orig_mod|_forward_module|model|transformer)\.)+")


class StateDict(NamedTuple):
    tensors: dict[str, Stored]
    model_args: dict[str, Any] | None = None  # nanoGPT's


def read_state_dict(files: Iterable[Path]) -> StateDict:
    """Gathers the tensors of a file, or of its shards, under the names that they were saved with."""
    tensors: dict[str, Stored] = {}
    model_args = None
    for path in files:
        kind = check_weight_file(path)
        try:
            found, model_args = _safetensors(path) if kind == "safetensors" else _pickled(path, kind == "zip")
        except StartupError:
            raise
        except Exception as error:  # each format has errors of its own
            raise _unreadable(path, error) from error
        tensors |= found
    return StateDict(tensors, model_args)


def unwrapped(name: str) -> str:
    """Removes the prefixes that wrappers of a model put before its weights' names."""
    return _WRAPPERS.sub("", name)


def _unreadable(path: Path, error: Exception) -> StartupError:
    # PyTorch's own words advise turning its restricted unpickler off.
    if "weights_only" in str(error):
        return StartupError(
            f"{path} is damaged, or is not a pickle that torch.save() writes by default: {WHAT_LOADS}"
        )
    return damaged(path, cause(error))


def _safetensors(path: Path) -> StateDict:
    with safe_open(path, framework="np") as file:
        names = file.keys()
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
    return StateDict({name: Stored(shapes[name], partial(_read_safetensor, path, name)) for name in names})


def _read_safetensor(path: Path, name: str) -> np.ndarray:
    """Reads one tensor. Mapping the file is slower, and holds the tensor in memory twice."""
    with safe_open(path, framework="np", backend="pread") as file:
        if file.get_slice(name).get_dtype() in _NUMPY_DTYPES:
            return np.asarray(file.get_tensor(name))
    with safe_open(path, framework="pt") as file:
        return _to_numpy(file.get_tensor(name))


def _pickled(path: Path, zipped: bool) -> StateDict:
    """Maps the file where its format allows, so that an optimizer's state is never read."""
    import torch

    mapped = zipped and _is_uncompressed(path)
    version = _version(path)
    outline = None
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError as refusal:  # of any other object, and of pickle's later protocols
        # PyTorch's own list of what is allowed is not extended, since the whole process shares it.
        try:
            outline = read_outline(path)
        except Exception:
            raise refusal from None
        saved = outline.saved

    def read(tensor: Any) -> np.ndarray:
        # A trainer writes over its checkpoint, and reading a mapped file past its end kills the process.
        if (mapped or outline) and _version(path) != version:
            raise OSError(f"{path.name} has changed since it was opened")
        return _read_view(path, outline, tensor) if outline else _to_numpy(tensor)

    def tensor_in(value: Any) -> "Tensor | View | None":
        return value if isinstance(value, torch.Tensor) else view_of(value)

    _refuse_objects(path, [saved])
    if not isinstance(saved, dict):
        raise StartupError(f"{path} holds a {type(saved).__name__}, and no state dict: {WHAT_LOADS}")
    state = weights_in(path, saved, lambda value: tensor_in(value) is not None)
    tensors = {
        str(name): Stored(tuple(tensor.shape), partial(read, tensor))
        for name, value in state.items()
        if (tensor := tensor_in(value)) is not None
    }
    # An object in the place of the model, or of a weight, is not metadata.
    is_metadata = {name: not str(name).endswith((".weight", ".bias")) and name != "model" for name in state}
    _refuse_objects(path, [value for name, value in state.items() if not (tensors and is_metadata[name])])
    if not tensors:
        keys = ", ".join(repr(key)[:40] for key in list(saved)[:6]) or "nothing"
        raise StartupError(f"{path} holds {keys}, and no weights: {WHAT_LOADS}")
    model_args = saved.get("model_args")
    return StateDict(tensors, model_args if isinstance(model_args, dict) else None)


def _refuse_objects(path: Path, values: list[Any]) -> None:
    for value in values:
        if isinstance(value, Inert) and not view_of(value):
            name = " ".join(str(value.name)[:100].split())
            raise StartupError(
                f"{path} holds more than plain tensors: it pickles {name}, and no code from a file is run. "
                "Save the weights alone, with save_pretrained() or torch.save(model.state_dict())"
            )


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
        array = np.ndarray(view.shape, dtype, file.read(size), strides=strides).copy()
    return (array.astype(np.uint32) << 16).view(np.float32) if view.kind == "torch.BFloat16Storage" else array


def _is_uncompressed(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return all(member.compress_type == zipfile.ZIP_STORED for member in archive.infolist())


def _version(path: Path) -> tuple[int, int]:
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns


def _to_numpy(tensor: "Tensor") -> np.ndarray:
    return np.array((tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True), order="C")
