"""Reads safetensors, PyTorch's and llm.c's files: first an index of the tensors, and then one at a time.

It says what a file is if it is none of those. No file is mapped: a trainer writes over its checkpoint, and
reading a mapped file past its end kills the process. PyTorch is not needed, and takes seconds to import.
"""

import json
import math
import operator
import pickle
import struct
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from gpt2_serve.errors import StartupError, quote
from gpt2_serve.machine.shortage import shortage
from gpt2_serve.models.pickles import Stub, unpickle

WHAT_LOADS = (
    "what loads is a GPT-2 saved by save_pretrained(), a state dict beside its config.json, "
    "a PEFT LoRA adapter, or a checkpoint of nanoGPT, llm.c or ZeRO-transformer"
)
LEGACY_MAGIC = 0x1950A86A20F9469CFC6C  # begins PyTorch's format from before it used zip
_LLM_C = (20240326).to_bytes(4, "little")
_DOWNLOAD = "download the file itself"
_UNPACK = "unpack it, and name the model inside"
_OTHER_SUFFIXES = {
    ".distcp": (
        "part of a distributed checkpoint",
        "join its folder into one .pt file with PyTorch's dcp_to_torch_save()",
    ),
    ".gguf": ("a GGUF file", WHAT_LOADS),
    ".ggml": ("a GGML file", WHAT_LOADS),
    ".h5": ("a TensorFlow file (HDF5)", WHAT_LOADS),
    ".onnx": ("an ONNX file", WHAT_LOADS),
    ".msgpack": ("a Flax file", WHAT_LOADS),
    ".tflite": ("a TensorFlow Lite file", WHAT_LOADS),
    ".ot": ("a file of rust-bert's", WHAT_LOADS),
    ".npz": ("an archive of NumPy's", WHAT_LOADS),
    **dict.fromkeys(
        (".index", ".meta", ".data-00000-of-00001"), ("part of a TensorFlow checkpoint", WHAT_LOADS)
    ),
}
_SIGNATURES = {
    b"version https://git-lfs": (
        "a Git LFS pointer",
        "in its folder, run git lfs install --local && git lfs pull",
    ),
    b"<!doctype": ("an HTML page", _DOWNLOAD),
    b"<html": ("an HTML page", _DOWNLOAD),
    b"<?xml": ("an XML page", _DOWNLOAD),
    b"gguf": _OTHER_SUFFIXES[".gguf"],
    b"lmgg": _OTHER_SUFFIXES[".ggml"],
    b"\x89hdf": _OTHER_SUFFIXES[".h5"],
    b"\x1f\x8b": ("a gzip archive", _UNPACK),
}

# By PyTorch's name for each type: its storage's class, its name in safetensors, and what NumPy reads it as.
_TYPES = {
    "float32": ("torch.FloatStorage", "F32", "<f4"),
    "float16": ("torch.HalfStorage", "F16", "<f2"),
    "float64": ("torch.DoubleStorage", "F64", "<f8"),
    "bfloat16": ("torch.BFloat16Storage", "BF16", "<u2"),
    "float8_e4m3fn": (None, "F8_E4M3", "u1"),
    "float8_e4m3fnuz": (None, "F8_E4M3FNUZ", "u1"),
    "float8_e5m2": (None, "F8_E5M2", "u1"),
    "float8_e5m2fnuz": (None, "F8_E5M2FNUZ", "u1"),
    "complex64": ("torch.ComplexFloatStorage", "C64", "<c8"),
    "complex128": ("torch.ComplexDoubleStorage", None, "<c16"),
    "bool": ("torch.BoolStorage", "BOOL", "b1"),
    "uint8": ("torch.ByteStorage", "U8", "u1"),
    "int8": ("torch.CharStorage", "I8", "i1"),
    "int16": ("torch.ShortStorage", "I16", "<i2"),
    "int32": ("torch.IntStorage", "I32", "<i4"),
    "int64": ("torch.LongStorage", "I64", "<i8"),
}
_NUMPY_TYPES = {name: np.dtype(code) for name, (_, _, code) in _TYPES.items()}
_STORAGE_TYPES = {storage: name for name, (storage, _, _) in _TYPES.items() if storage}
_STORAGE_TYPES["torch.storage.UntypedStorage"] = "uint8"
_SAFETENSORS_TYPES = {theirs: name for name, (_, theirs, _) in _TYPES.items() if theirs}
_LLM_C_TYPES = {3: "float32", 5: "bfloat16"}  # by the format's version
_LLM_C_HEADER = struct.Struct("<4x7I992x")
_LOCAL_HEADER = struct.Struct("<26x2H")  # of a zip's member. It ends with the lengths of two more fields
_LONGEST_HEADER = 1 << 27
_ZERO_TAIL, _ZEROS_IN_ROW = 512, 16  # bytes at the end of a file and of a row. Fewer may be zero by chance


class View(NamedTuple):
    """Where a tensor lies in its storage. All counts are of items."""

    dtype: str
    storage: str  # its key
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Place(NamedTuple):
    """Where a storage lies, in bytes."""

    start: int
    end: int
    member: str | None = None  # of the zip archive, if it is compressed. Or else it lies in the file itself


class FileIndex(NamedTuple):
    saved: Any  # what was saved, with a `View` or a `Stub` for all but plain values
    places: dict[str, Place]  # by the key of each storage


def read_index(path: Path) -> FileIndex:
    """Reads all of a file but its tensors."""
    read = {
        "safetensors": _safetensors_index,
        "zip": _zip_index,
        "pickle": _legacy_index,
        "llm.c": _llm_c_index,
    }
    return read[check_weight_file(path)](path)


def view_of(value: Any) -> View | None:
    """Returns the tensor that a value of `FileIndex.saved` stands for, if it is a plain one."""
    if not isinstance(value, Stub):
        return value if isinstance(value, View) else None
    function, arguments = str(value.name), value.arguments
    match function.removeprefix("torch._utils."):
        case (
            "_rebuild_parameter" | "_rebuild_parameter_with_state" | "_rebuild_device_tensor_from_cpu_tensor"
        ):
            return view_of(arguments[0])
        case "torch._tensor._rebuild_from_type_v2":  # a tensor that has attributes
            rebuild, kind, own_arguments, _ = arguments
            is_plain = kind.name in ("torch.Tensor", "torch.nn.parameter.Parameter")
            return view_of(rebuild(*own_arguments)) if is_plain else None
        case "_rebuild_tensor_v2":
            storage_class = arguments[0][1].name
            dtype, flags = _STORAGE_TYPES.get(storage_class, storage_class), arguments[6:]
        case "_rebuild_tensor_v3":  # of a type that has no storage class
            dtype, flags = arguments[6].name.removeprefix("torch."), arguments[7:]
        case _:
            return None
    if any(flags):  # they negate or conjugate the values
        return None
    (_, _, key, *_), offset, shape, strides = arguments[:4]
    return View(dtype, key, offset, _sizes(shape), _sizes(strides))


def read_tensor(path: Path, index: FileIndex, view: View) -> np.ndarray:
    """Reads one tensor, as float32 if it is floating point. An optimizer's state beside it is never read."""
    if view.dtype not in _NUMPY_TYPES:
        raise StartupError(f"{path} holds a weight of type {quote(view.dtype)}, which is not supported")
    dtype, (start, end, member) = _NUMPY_TYPES[view.dtype], index.places[view.storage]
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
    array = np.ndarray(view.shape, dtype, content, strides=strides)  # which checks that it fits
    if view.dtype == "bfloat16":
        return np.asarray(np.left_shift(array, 16, dtype=np.uint32)).view(np.float32)
    if view.dtype.startswith("float8"):
        return np.asarray(_float8_values(view.dtype)[array])
    with np.errstate(over="ignore"):  # the caller names a weight that is not finite
        return array.astype(np.float32, copy=False) if dtype.kind == "f" else array


def _float8_values(dtype: str) -> np.ndarray:
    """Returns the float32 that each byte stands for, since NumPy has no such types."""
    mantissa_bits = 3 if "e4m3" in dtype else 2
    bias = 2 ** (6 - mantissa_bits) - (0 if dtype.endswith("fnuz") else 1)
    exponents, mantissas = np.divmod(np.arange(128), 2**mantissa_bits)
    mantissas[exponents > 0] += 2**mantissa_bits  # the leading 1, which subnormal numbers lack
    magnitudes = np.ldexp(mantissas, np.maximum(exponents, 1) - bias - mantissa_bits)
    if dtype == "float8_e4m3fn":
        magnitudes[-1] = np.nan
    elif dtype == "float8_e5m2":
        magnitudes[-4:] = np.inf, np.nan, np.nan, np.nan
    values = np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
    if dtype.endswith("fnuz"):  # which has NaN in the place of -0
        values[128] = np.nan
    return values


def _safetensors_index(path: Path) -> FileIndex:
    """Reads the header. The library would map the file to do so, even where it is told not to."""
    with path.open("rb") as file:
        header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _LONGEST_HEADER)))
        first = file.tell()
    header.pop("__metadata__", None)
    index, last = FileIndex({}, {}), first
    for name, each in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        dtype, shape = _SAFETENSORS_TYPES.get(each["dtype"], each["dtype"]), _sizes(each["shape"])
        start, end = (first + offset for offset in _sizes(each["data_offsets"]))
        fits = dtype not in _NUMPY_TYPES or end - start == math.prod(shape) * _NUMPY_TYPES[dtype].itemsize
        if start != last or not fits:
            raise ValueError(f"its header misplaces {quote(name)}")
        index.saved[name] = View(dtype, name, 0, shape, _strides(shape))
        index.places[name], last = Place(start, end), end
    if last != path.stat().st_size:
        raise ValueError("its size is not what its header implies")
    return index


def _zip_index(path: Path) -> FileIndex:
    """Reads what `torch.save` writes: an archive of one pickle, and of each storage that it refers to."""
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        members = {each.filename.partition("/")[2]: each for each in archive.infolist()}
        if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
            raise StartupError(
                f"{path} was saved on a big-endian machine: load it here with PyTorch, and save it again"
            )
        places = {name.removeprefix("data/"): _place_of(member, file) for name, member in members.items()}
        with archive.open(members["data.pkl"]) as pickled:
            return FileIndex(unpickle(pickled), places)


def _place_of(member: zipfile.ZipInfo, file: IO[bytes]) -> Place:
    if member.compress_type != zipfile.ZIP_STORED:
        return Place(0, member.file_size, member.filename)
    file.seek(member.header_offset)
    lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    start = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
    return Place(start, start + member.file_size)


def _legacy_index(path: Path) -> FileIndex:
    """Reads PyTorch's format from before it used zip: five pickles, and then each storage after its count."""
    storages: dict[str, Any] = {}
    with path.open("rb") as file:
        if unpickle(file) != LEGACY_MAGIC:
            raise StartupError(
                f"{path} is damaged, or is not a pickle that torch.save() writes: {WHAT_LOADS}"
            )
        _version, _system, saved, keys = (unpickle(file, storages) for _ in range(4))
        end = file.tell()
    places = {}
    for key in keys:
        _, storage_class, _, _, count, *_ = storages[key]
        if storage_class.name not in _STORAGE_TYPES:
            raise StartupError(f"{path} holds a {quote(storage_class.name)}, which is not supported")
        start = end + 8
        end = start + count * _NUMPY_TYPES[_STORAGE_TYPES[storage_class.name]].itemsize
        places[key] = Place(start, end)
    if end > path.stat().st_size:
        raise ValueError("it is cut short")
    return FileIndex(saved, places)


def _llm_c_index(path: Path) -> FileIndex:
    """Describes llm.c's file as nanoGPT would save it. After its header come the weights, kind by kind."""
    with path.open("rb") as file:
        version, context, tokens, layers, heads, width, rows = _LLM_C_HEADER.unpack(
            file.read(_LLM_C_HEADER.size)
        )
    if version not in _LLM_C_TYPES:
        raise StartupError(f"{path} is an llm.c file of version {version}, and only versions 3 and 5 load")
    dtype, size = _LLM_C_TYPES[version], path.stat().st_size
    items = (rows + context + 2 + layers * (12 * width + 13)) * width
    if not width or tokens > rows or size != _LLM_C_HEADER.size + items * _NUMPY_TYPES[dtype].itemsize:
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
        views[name] = View(dtype, "", offset, shape, _strides(shape))
        offset += math.prod(shape)
    # llm.c never scores the padding.
    views["wte.weight"] = views["wte.weight"]._replace(shape=(tokens, width))
    model_args = {"n_layer": layers, "n_head": heads, "activation_function": "gelu_new"}
    return FileIndex({"model": views, "model_args": model_args}, {"": Place(_LLM_C_HEADER.size, size)})


def _sizes(values: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, values))


def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(accumulate(shape[:0:-1], operator.mul, initial=1))[::-1][: len(shape)]


def check_weight_file(path: Path) -> str:
    """Returns "safetensors", "llm.c", or for PyTorch's formats "zip" or "pickle". Raises for any other."""
    head = _head(path)
    kind = _kind(head)
    if kind == "zip":
        _check_archive(path)
    if kind and (kind != "pickle" or LEGACY_MAGIC.to_bytes(10, "little") in head):
        return kind
    for signature, (found, remedy) in _SIGNATURES.items():
        if head.lstrip().lower().startswith(signature):
            raise StartupError(f"{path} is {found}: {remedy}")
    if other := other_format(path.name):
        raise StartupError(f"{path} is {other}")
    if head[257:262] == b"ustar":
        raise StartupError(f"{path} is a tar archive: {_UNPACK}")
    if kind:  # told by only one byte
        return kind
    if not head:
        raise damaged(path, "it is empty")
    raise StartupError(f"{path} is damaged, or is no file of weights (it begins {head[:16]!r}): {WHAT_LOADS}")


def check_filled(path: Path) -> None:
    """Raises for a safetensors file that a copy has given its full length, and has not filled.

    Such a file ends in zeros. A whole one may too, but only in padding rows, vectors or an untrained lora_B.
    """
    if check_weight_file(path) != "safetensors":
        return
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _ZERO_TAIL, 0))
        if any(file.read()):
            return
        index = _safetensors_index(path)
        for name, (start, end, _) in reversed(index.places.items()):
            file.seek(start)
            filled, shape = len(file.read(end - start).rstrip(b"\0")), index.saved[name].shape
            is_matrix = len(shape) == 2 and end > start and "lora_B" not in name
            if is_matrix and (not filled or -filled % ((end - start) // shape[0]) >= _ZEROS_IN_ROW):
                raise damaged(
                    path, f"it has only zeros from within {quote(name)} on, as an unfinished copy does"
                )
            if filled:
                return


def other_format(name: str) -> str | None:
    """Says what a file is and what to do with it, if its name is that of a format that does not load."""
    found = _OTHER_SUFFIXES.get(Path(name).suffix.lower())
    return ": ".join(found) if found else None


def is_other_data(path: Path) -> bool:
    """Says whether a file is neither weights that load, nor what a failed download leaves in their place."""
    head = _head(path)
    return bool(head) and not _kind(head) and not head.lstrip().startswith((b"version https", b"<"))


def _head(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(512)
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}") from error
    except ValueError as error:  # an index can name anything
        raise StartupError(f"{quote(str(path))} is not a name that a file can have") from error


def _kind(head: bytes) -> str | None:
    if head[4:9] == b"\0\0\0\0{":  # after the length of its header
        return "safetensors"
    if head.startswith(_LLM_C):
        return "llm.c"
    if head.startswith(b"PK\3\4"):
        return "zip"
    return "pickle" if head.startswith(pickle.PROTO) and len(head) > 16 else None


def damaged(path: Path, cause: str) -> StartupError:
    return StartupError(f"{path} is damaged ({cause}): download or save it again")


def summary_of(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:120]}"


def raise_if_out_of_memory(reading: Path | str, error: BaseException) -> None:
    """Keeps a lack of memory from being taken for damage."""
    if found := shortage(error):
        raise StartupError(f"{reading} cannot be read: {found}") from error


@contextmanager
def ignoring_damage(path: Path) -> Iterator[None]:
    """Guards a first look at a file, since loading it will say what is wrong."""
    try:
        yield
    except Exception as error:  # each format has errors of its own
        raise_if_out_of_memory(path, error)


def _check_archive(path: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name.partition("/")[2] for name in archive.namelist()]
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError, MemoryError) as error:
        raise_if_out_of_memory(path, error)
        raise damaged(path, "it is a zip archive that is cut short or corrupt") from error
    if "constants.pkl" in names:
        raise StartupError(f"{path} is a TorchScript program, which is never run: {WHAT_LOADS}")
    if "data.pkl" not in names:
        raise StartupError(f"{path} is a zip archive, and not one of PyTorch's: {_UNPACK}")
