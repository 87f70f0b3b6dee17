"""What every format is read into: a config, and a lazy reader for each weight."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gpt2_serve.engine.batch import Floats
from gpt2_serve.errors import StartupError
from gpt2_serve.models.config import ModelConfig
from gpt2_serve.models.file_versions import FileVersions
from gpt2_serve.models.weight_files import cause, raise_if_out_of_memory

Reader = Callable[[], ArrayLike]  # returns a new copy of one weight at each call
Shape = tuple[int, ...]

EMBEDDING, POSITIONS, HEAD = "wte.weight", "wpe.weight", "lm_head.weight"


@dataclass(frozen=True)
class Stored:
    """A reader whose shape is known before it reads."""

    shape: Shape
    read: Callable[[], np.ndarray]

    def __call__(self) -> np.ndarray:
        return self.read()

    def transposed(self) -> "Stored":
        return Stored(self.shape[::-1], lambda: self.read().T)


@dataclass(frozen=True)
class Checkpoint:
    source: str
    config: ModelConfig
    readers: dict[str, Reader]  # lazy, so that one tensor is in memory at a time
    files: tuple[Path, ...] = ()
    config_json: dict[str, Any] = field(default_factory=dict)  # as transformers would save it
    generation_json: dict[str, Any] = field(default_factory=dict)  # its options for generating
    versions: FileVersions = field(default_factory=FileVersions)  # of the files, as they were opened

    def tensor(self, name: str, *shape: int) -> Floats:
        """Returns a float32 copy of a weight, which must have the given shape."""
        if name not in self.readers:
            raise _missing(self.source, name)
        try:
            return self._as_float32(name, np.asarray(self.readers[name]()), shape)
        except StartupError:
            raise
        except Exception as error:  # as from merging an adapter that is not floating point
            raise_if_out_of_memory(f"model {self.source!r}", error)
            raise StartupError(f"model {self.source!r}: {name} cannot be read ({cause(error)})") from error

    def _as_float32(self, name: str, tensor: np.ndarray, shape: Shape) -> Floats:
        _check_shape(self.source, name, tensor.shape, shape)
        if tensor.dtype.kind != "f":
            raise StartupError(f"model {self.source!r}: {name} is {tensor.dtype}, not floating point")
        with np.errstate(over="ignore", invalid="ignore"):
            weight: Floats = np.require(tensor, np.float32, ["C", "W"])
            if not np.isfinite(weight.sum()):
                raise StartupError(f"model {self.source!r}: {name} holds NaN or infinity")
        return weight


@dataclass(frozen=True)
class Weights:
    """What a format's reader finds."""

    config: ModelConfig
    tensors: dict[str, Stored]
    config_json: dict[str, Any]

    def check(self, source: str) -> None:
        """Raises unless each weight that the model reads is there, in its shape."""
        for name, shape in shapes(self.config):
            if name in self.tensors:
                _check_shape(source, name, self.tensors[name].shape, shape)
            elif name != HEAD or not self.config.tie_word_embeddings:
                raise _missing(source, name)


def shapes(config: ModelConfig) -> Iterator[tuple[str, Shape]]:
    """Names each weight of a model, with its shape."""
    width, inner = config.n_embd, config.inner_dim
    layer: dict[str, Shape] = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, inner),
        "mlp.c_proj": (inner, width),
    }
    yield EMBEDDING, (config.vocab_size, width)
    if not config.alibi_slopes:
        yield POSITIONS, (config.n_positions, width)
    for index in range(config.n_layer):
        for module, shape in layer.items():
            yield f"h.{index}.{module}.weight", shape
            yield f"h.{index}.{module}.bias", shape[-1:]
    yield from (("ln_f.weight", (width,)), ("ln_f.bias", (width,)), (HEAD, (config.vocab_size, width)))


def refuse_unknown(source: str, names: Collection[str], kind: str) -> None:
    """Raises if there are any such tensors, since the model would compute something else without them."""
    if names:
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        raise StartupError(f"model {source!r} holds {min(names)!r}{more}, which no {kind} has")


def _missing(source: str, name: str) -> StartupError:
    return StartupError(f"model {source!r} has no weight named {name}")


def _check_shape(source: str, name: str, found: Shape, expected: Shape) -> None:
    if found != expected:
        raise StartupError(
            f"model {source!r}: {name} has shape {list(found)}, but its config implies {list(expected)}"
        )
