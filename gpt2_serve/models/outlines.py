"""Says what a file of weights holds, without PyTorch and without reading its tensors."""

import json
import math
import operator
import pickle
import pickletools
import re
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Mapping
from itertools import accumulate, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from gpt2_serve.errors import StartupError, quote
from gpt2_serve.models.weight_files import (
    LEGACY_MAGIC,
    check_weight_file,
    damaged,
    ignoring_damage,
    is_other_data,
)

_NESTS = ("model", "state_dict", "model_state_dict", "model_state", "module")  # where trainers put weights
_DEEPEST_NEST, _MOST_NESTS = 4, 10_000  # a pickle's dictionaries can hold one another without end
_OF_A_MODEL = re.compile(r"c_attn|wte\.|lm_head|lora_")
_LOCAL_HEADER = struct.Struct("<26x2H")  # of a zip's member. It ends with the lengths of two more fields
_LLM_C_HEADER = struct.Struct("<4x7I992x")
_LLM_C_STORAGES = {3: "torch.FloatStorage", 5: "torch.BFloat16Storage"}  # by the format's version
STORAGE_DTYPES = {  # as NumPy names them; the digit is the bytes of an item
    f"torch.{kind}Storage": dtype
    for kind, dtype in {
        **{"Float": "<f4", "Half": "<f2", "Double": "<f8", "BFloat16": "<u2", "Bool": "b1"},
        **{"Byte": "u1", "Char": "i1", "Short": "<i2", "Int": "<i4", "Long": "<i8"},
    }.items()
}
_SAFETENSORS_STORAGES = dict(
    zip(("F32", "F16", "F64", "BF16", "BOOL", "U8", "I8", "I16", "I32", "I64"), STORAGE_DTYPES, strict=True)
)
_LONGEST_HEADER = 1 << 27


class Inert:
    """Stands in for every class and function that a pickle names, and for what they return."""

    name = ""
    arguments: tuple[Any, ...] = ()
    fields: Mapping[Any, Any] = {}  # an object's attributes

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __call__(self, *arguments: Any) -> "Inert":
        return self

    def __setstate__(self, state: Any) -> None:
        self.fields = state if isinstance(state, dict) else {}

    def _ignore(self, *arguments: Any) -> None:
        pass

    __setitem__ = append = extend = add = _ignore

    def __repr__(self) -> str:
        return f"<{self.name}>"


class View(NamedTuple):
    """Where a tensor lies in its storage. All counts are of items."""

    kind: str  # the storage's class
    key: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Outline(NamedTuple):
    saved: Any  # what `torch.save` was given, with stand-ins for all but plain values
    places: dict[str, tuple[str | None, int, int]]  # each storage's compressed member, its start and its end


def outline(path: Path) -> dict[Any, Any]:
    """Returns the dictionary that was saved, with stand-ins for all but its plain values."""
    with ignoring_damage(path):
        if isinstance(saved := read_outline(path).saved, dict):
            return saved
    return {}


def weight_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """Returns each weight's shape by its saved name, or none if the file is damaged."""
    with ignoring_damage(path):
        state = weights_in(path, outline(path), view_of)
        return {str(name): view.shape for name, value in state.items() if (view := view_of(value))}
    return {}


def may_hold_model(path: Path) -> bool:
    """Says whether a file holds a model's weights, or cannot be told from one that does."""
    with ignoring_damage(path):
        if is_other_data(path):
            return False
        saved = read_outline(path).saved
        saved = saved if isinstance(saved, dict) else {"": saved}
        if any(isinstance(each, Inert) and "_modules" in each.fields for each in saved.values()):
            return True  # a whole nn.Module
        return any(_OF_A_MODEL.search(str(name)) for name in weights_in(path, saved, is_tensor))
    return True


def weights_in(path: Path, saved: dict[Any, Any], is_tensor: Callable[[Any], object]) -> dict[Any, Any]:
    """Returns the weights among what a trainer saved: under a usual key, or else the nearest to the top."""

    def has_weights(state: Any) -> bool:
        return isinstance(state, dict) and any("." in str(k) and is_tensor(v) for k, v in state.items())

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


def is_tensor(value: Any) -> bool:
    """Says whether a stand-in is for a tensor of any kind."""
    return isinstance(value, View) or (isinstance(value, Inert) and str(value.name).startswith("torch._"))


def view_of(value: Any) -> View | None:
    """Returns the plain tensor or parameter that a stand-in is for, if it is for one."""
    if not isinstance(value, Inert):
        return value if isinstance(value, View) else None
    if value.name in ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state"):
        return view_of(value.arguments[0])
    # A seventh argument holds flags that change the values.
    if value.name != "torch._utils._rebuild_tensor_v2" or any(value.arguments[6:]):
        return None
    (_, kind, key, *_), offset, shape, strides = value.arguments[:4]
    return View(kind.name, key, offset, _sizes(shape), _sizes(strides))


def _sizes(values: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, values))


def read_pickle(path: Path) -> Any:
    """Unpickles a plain file, with stand-ins for all but plain values."""
    with path.open("rb") as file:
        return _OutlineUnpickler(file, {}).load()


def read_outline(path: Path) -> Outline:
    """Reads a file of weights, but for its tensors. Nothing that it names is imported or called."""
    places: dict[str, tuple[str | None, int, int]] = {}
    if (form := check_weight_file(path)) == "llm.c":
        return _llm_c_outline(path)
    if form == "safetensors":
        return _safetensors_outline(path)
    if form == "zip":
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            members = {each.filename.partition("/")[2]: each for each in archive.infolist()}
            if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
                raise ValueError("it is not little-endian")
            for name, member in members.items():
                places[name.removeprefix("data/")] = _place_of(member, file)
            with archive.open(members["data.pkl"]) as pickled:
                return Outline(_OutlineUnpickler(pickled, {}).load(), places)
    with path.open("rb") as file:
        storages: dict[str, Any] = {}
        if _OutlineUnpickler(file, storages).load() != LEGACY_MAGIC:
            raise ValueError("it is not PyTorch's")
        _version, _system, saved, keys = (_OutlineUnpickler(file, storages).load() for _ in range(4))
        end = file.tell()
    for key in keys:
        _, kind, _, _, count, *_ = storages[key]
        start = end + 8  # after its count
        end = start + count * int(STORAGE_DTYPES[kind.name][-1])
        places[key] = None, start, end
    if end > path.stat().st_size:
        raise ValueError("it is cut short")
    return Outline(saved, places)


def _safetensors_outline(path: Path) -> Outline:
    """Reads the header. The library would map the file to do so, even where it is told not to."""
    with path.open("rb") as file:
        header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _LONGEST_HEADER)))
        first = file.tell()
    header.pop("__metadata__", None)
    found, last = Outline({}, {}), first
    for name, each in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        kind, shape = _SAFETENSORS_STORAGES.get(each["dtype"], "other"), _sizes(each["shape"])
        start, end = (first + offset for offset in _sizes(each["data_offsets"]))
        fits = kind == "other" or end - start == math.prod(shape) * int(STORAGE_DTYPES[kind][-1])
        if start != last or not fits:
            raise ValueError(f"its header misplaces {quote(name)}")
        found.saved[name] = View(kind, name, 0, shape, _strides(shape))
        found.places[name], last = (None, start, end), end
    if last != path.stat().st_size:
        raise ValueError("its size is not what its header implies")
    return found


def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(accumulate(shape[:0:-1], operator.mul, initial=1))[::-1][: len(shape)]


def _llm_c_outline(path: Path) -> Outline:
    """Describes llm.c's file as nanoGPT would save it. After its header come the weights, kind by kind."""
    with path.open("rb") as file:
        version, context, tokens, layers, heads, width, rows = _LLM_C_HEADER.unpack(
            file.read(_LLM_C_HEADER.size)
        )
    if version not in _LLM_C_STORAGES:
        raise StartupError(f"{path} is an llm.c file of version {version}, and only versions 3 and 5 load")
    storage, size = _LLM_C_STORAGES[version], path.stat().st_size
    items = (rows + context + 2 + layers * (12 * width + 13)) * width
    if not width or tokens > rows or size != _LLM_C_HEADER.size + items * int(STORAGE_DTYPES[storage][-1]):
        raise damaged(path, "its size is not what its llm.c header implies")
    block: dict[str, tuple[int, ...]] = {
        "ln_1": (width,),
        "attn.c_attn": (3 * width, width),
        "attn.c_proj": (width, width),
    }
    block |= {"ln_2": (width,), "mlp.c_fc": (4 * width, width), "mlp.c_proj": (width, 4 * width)}
    shapes: dict[str, tuple[int, ...]] = {"wte.weight": (rows, width), "wpe.weight": (context, width)}
    for module, shape in block.items():
        for part, own in (("weight", shape), ("bias", shape[:1])):
            shapes |= {f"h.{layer}.{module}.{part}": own for layer in range(layers)}
    shapes |= {"ln_f.weight": (width,), "ln_f.bias": (width,)}
    views, offset = {}, 0
    for name, shape in shapes.items():
        views[name] = View(storage, "", offset, shape, _strides(shape))
        offset += math.prod(shape)
    views["wte.weight"] = views["wte.weight"]._replace(
        shape=(tokens, width)
    )  # llm.c never scores the padding
    model_args = {"n_layer": layers, "n_head": heads, "activation_function": "gelu_new"}
    return Outline({"model": views, "model_args": model_args}, {"": (None, _LLM_C_HEADER.size, size)})


def _place_of(member: zipfile.ZipInfo, file: IO[bytes]) -> tuple[str | None, int, int]:
    """Finds a member's bytes in the file itself, unless they are compressed."""
    if member.compress_type != zipfile.ZIP_STORED:
        return member.filename, 0, member.file_size
    file.seek(member.header_offset)
    start = (
        member.header_offset + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
    )
    return None, start, start + member.file_size


def check_memo(file: IO[bytes]) -> None:
    """Reads ahead through one pickle. Python would fill a table up to its highest index: as much as 64 GB."""
    start = file.tell()
    for count, (opcode, index, _) in enumerate(pickletools.genops(file)):
        if opcode.name in ("PUT", "LONG_BINPUT") and isinstance(index, int) and index > count:
            raise pickle.UnpicklingError(f"it numbers an object {index}, but has made at most {count}")
    file.seek(start)


class _OutlineUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], storages: dict[str, Any]) -> None:
        super().__init__(file, encoding="latin1")
        self._file, self._storages = file, storages

    def load(self) -> Any:
        check_memo(self._file)
        return super().load()

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        # A class of its own each time, since a pickle can set attributes on what it is given.
        return type("Inert", (Inert,), {"name": f"{module}.{name}"})

    def persistent_load(self, saved_id: Any) -> Any:
        if saved_id[0] == "module":  # the older format saves a module's class with its source
            return saved_id[1]
        self._storages[saved_id[2]] = saved_id
        return saved_id
