"""Tells the format of a file of weights from its first bytes, and names what is no such file."""

import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpt2_serve.errors import StartupError, quote
from gpt2_serve.machine.shortage import shortage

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


def cause(error: Exception) -> str:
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
