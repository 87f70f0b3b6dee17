"""Unpickles a file without importing or calling anything that it names. No other code here reads a pickle."""

import pickle
import pickletools
from collections import OrderedDict
from collections.abc import Mapping
from typing import IO, Any


class Stub:
    """Stands in for every class and function that a pickle names, and for what they return."""

    name = ""
    arguments: tuple[Any, ...] = ()
    fields: Mapping[Any, Any] = {}  # an object's attributes

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __call__(self, *arguments: Any) -> "Stub":
        return self

    def __setstate__(self, state: Any) -> None:
        self.fields = state if isinstance(state, dict) else {}

    def _ignore(self, *arguments: Any) -> None:
        pass

    __setitem__ = append = extend = add = _ignore

    def __repr__(self) -> str:
        return f"<{self.name}>"


def unpickle(file: IO[bytes], storages: dict[str, Any] | None = None, plain: bool = False) -> Any:
    """Reads one pickle, with a `Stub` for each object. With `plain`, an object is an error.

    `storages` receives PyTorch's reference to each storage, by its key.
    """
    _check_memo(file)
    return _Unpickler(file, {} if storages is None else storages, plain).load()


def _check_memo(file: IO[bytes]) -> None:
    """Reads ahead through one pickle. Python would fill a table up to its highest index: as much as 64 GB."""
    start = file.tell()
    for count, (opcode, index, _) in enumerate(pickletools.genops(file)):
        if opcode.name in ("PUT", "LONG_BINPUT") and isinstance(index, int) and index > count:
            raise pickle.UnpicklingError(f"it numbers an object {index}, but has made at most {count}")
    file.seek(start)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], storages: dict[str, Any], plain: bool) -> None:
        super().__init__(file, encoding="latin1")
        self._storages, self._plain = storages, plain

    def find_class(self, module: str, name: str) -> Any:
        if self._plain:
            raise ValueError(f"it refers to {module}.{name}, but may hold only plain data")
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        # A class of its own each time, since a pickle can set attributes on what it is given.
        return type("Stub", (Stub,), {"name": f"{module}.{name}"})

    def persistent_load(self, saved_id: Any) -> Any:
        if saved_id[0] == "module":  # the older format saves a module's class with its source
            return saved_id[1]
        self._storages[saved_id[2]] = saved_id
        return saved_id
