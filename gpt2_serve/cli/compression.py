"""The kinds of compression that a file may have, as it is read or written."""

# ruff: noqa: SIM115  (the callers close what is opened here)

import bz2
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable
from pathlib import PurePath
from typing import IO, Any, NamedTuple

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

# What reading a file that is cut short or damaged raises.
DAMAGED = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError)


class Compression(NamedTuple):
    signature: bytes  # a pattern for the file's start
    read: Callable[[IO[bytes]], Any]
    write: Callable[[IO[bytes]], Any]


_LONG_WINDOWS: Any = {zstd.DecompressionParameter.window_log_max: 31}  # as `zstd --long=31` writes

BY_ENDING = {
    # With no name or time in the header, the same rows give the same bytes.
    ".gz": Compression(rb"\x1f\x8b", gzip.open, lambda file: gzip.GzipFile("", "wb", 6, file, mtime=0)),
    ".zst": Compression(
        rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd starts with a frame to be skipped
        lambda file: zstd.open(file, options=_LONG_WINDOWS),
        lambda file: zstd.open(file, "wb"),
    ),
    ".bz2": Compression(rb"BZh[1-9]1AY&SY", bz2.open, lambda file: bz2.open(file, "wb")),
    ".xz": Compression(rb"\xfd7zXZ\0", lzma.open, lambda file: lzma.open(file, "wb")),
}
_SPELLINGS = {".gzip": ".gz", ".zstd": ".zst"}


def endings(name: str) -> tuple[str, str]:
    """Returns the endings that name a file's format and its compression. Either may be empty."""
    path = PurePath(name.lower())
    last = _SPELLINGS.get(path.suffix, path.suffix)
    return (PurePath(path.stem).suffix, last) if last in BY_ENDING else (last, "")


def decompressed(file: io.BufferedReader) -> IO[bytes]:
    """Reads a file through the compression that its first bytes show."""
    found = next((each for each in BY_ENDING.values() if re.match(each.signature, file.peek(10))), None)
    return found.read(file) if found else file
