"""Works out what a model's source names: which files hold its weights, and which model an adapter is for."""

import fnmatch
import glob
import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from gpt2_serve import model_files
from gpt2_serve.errors import StartupError, quote
from gpt2_serve.file_versions import FileVersions
from gpt2_serve.weight_files import WHAT_LOADS, check_weight_file

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
VOCABULARY_FILES = (
    *("tokenizer.json", "vocab.json", "vocab.txt"),
    *("spiece.model", "tokenizer.model", "sentencepiece.bpe.model"),
)
CHARACTERS = "meta.pkl"  # nanoGPT's character-level vocabulary

_PRETRAINED = [
    stem + suffix + end for stem, suffix in model_files.WEIGHT_FORMATS for end in ("", ".index.json")
]
_TRAINER_STATE = ("training_args.bin", "optimizer*", "scheduler*", "scaler*", "rng_state*", ".*")
_OTHER_FORMATS = (".gguf", ".ggml", ".h5", ".msgpack", ".onnx", ".tflite", ".ot", ".index", ".npz")


@dataclass(frozen=True)
class SavedModel:
    """A folder, a file or one commit of a hub model. Only its configs are here until `weights` is read."""

    source: str  # as it was given
    folder: Path
    commit: str | None = None  # of a hub model
    file: Path | None = None  # the weights, if the source names them
    base: "SavedModel | None" = None  # of an adapter
    ignores_adapter: bool = False  # it means the whole model that lies beside one
    versions: FileVersions = field(default_factory=FileVersions, compare=False)  # its base's files too

    def __post_init__(self) -> None:
        indexes = (name for name in _PRETRAINED if name.endswith(".json"))
        self._note(self.folder / name for name in (*model_files.CONFIG_FILES, *indexes))

    def _note(self, paths: Iterable[Path]) -> None:
        if not self.commit:  # whose files arrive one by one, and never change
            self.versions.note(paths)

    @property
    def home(self) -> str:
        """The hub id or the folder, from which other files are fetched."""
        return self.source if self.commit else str(self.folder)

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def fetch(self, patterns: list[str]) -> None:
        model_files.fetch(self.home, self.commit, patterns)

    @cached_property
    def is_adapter(self) -> bool:
        """Whether the source means an adapter. As in transformers, so does one with a whole model too."""
        if self.ignores_adapter or not self.has(ADAPTER_CONFIG):
            return False
        return not (self.file and self.has("config.json")) or self.file.name.startswith("adapter")

    @property
    def whole_name(self) -> str | None:
        """The weights of a whole model that `save_pretrained` has written here, if there is one."""
        names = self._names if self.has("config.json") else ()
        return next((name for name in _PRETRAINED if name in names), None)

    def base_source(self, base: str | None, revision: str | None) -> tuple[str, str | None]:
        """Returns an adapter's base and its revision, unless given: as transformers chooses them."""
        if not (base or self.commit or self.file) and self.whole_name:
            return self.home, None
        config = model_files.read_json(self.folder / ADAPTER_CONFIG)
        named = config.get("base_model_name_or_path")
        if not revision and base in (None, named) and config.get("revision"):
            revision = str(config["revision"])
        if base:
            return base, revision
        if not named or not isinstance(named, str):
            raise StartupError(f"adapter {self.source!r} names no base model: give one with --base-model")
        if not os.path.isabs(named) and not model_files.is_on_hub(named):
            raise StartupError(
                f"adapter {self.source!r} names its base by a relative path, {quote(named)}: "
                "give the base's folder or hub id with --base-model"
            )
        return named, revision

    def how_to_name(self, name: str) -> str:
        """Tells a user how to choose one of the files."""
        if self.commit:
            return f"run hf download {self.source} --local-dir DIR, and name its file, such as DIR/{name}"
        return f"name its file, such as {self.folder / name}"

    @cached_property
    def loose_names(self) -> list[str]:
        """The files that may hold the weights, unless those are under transformers' own names."""
        if self.file:
            return [] if self.file.name in _PRETRAINED else [self.file.name]
        if set(self._names) & set(_PRETRAINED) and not self.is_adapter:
            return []
        return [
            name
            for name in self._names
            if name.lower().endswith(WEIGHT_SUFFIXES)
            and not any(fnmatch.fnmatch(name, pattern) for pattern in _TRAINER_STATE)
        ]

    @cached_property
    def weights(self) -> tuple[Path, ...]:
        """The files of weights, downloaded if need be. An adapter's leave out its base's."""
        files = self._find_weights()
        self._note(files)
        for path in files:
            check_weight_file(path)
        return files

    @property
    def is_pretrained(self) -> bool:
        """Whether the weights are shards, or are named as `save_pretrained` names them."""
        first = self.weights[0]
        if len(self.weights) > 1 or first.name in _PRETRAINED:
            return True
        indexes = (self.folder / name for name in _PRETRAINED if name.endswith(".json"))
        return any(first in model_files.shards(index) for index in indexes)

    @cached_property
    def _names(self) -> list[str]:
        return model_files.file_names(self.home, self.commit)

    def _find_weights(self) -> tuple[Path, ...]:
        if self.file:
            indexes = {path: model_files.shards(path) for path in self.folder.glob("*.index.json")}
            whole = (files for path, files in indexes.items() if self.file in (path, *files))
            return next(filter(None, whole), (self.file,))
        if self.is_adapter:
            for name in ADAPTER_WEIGHTS:
                self.fetch([name])
                if self.has(name):
                    return (self.folder / name,)
            if other := self.whole_name:
                raise StartupError(f"{self._no_adapter()}. For the whole model, {self.how_to_name(other)}")
        elif files := model_files.pretrained_weights(self.home, self.commit):
            return files
        if len(names := self.loose_names) != 1:
            raise self._no_single_file(names)
        self.fetch([glob.escape(names[0])])
        return (self.folder / names[0],)

    def _no_adapter(self) -> str:
        return f"model {self.source!r} has an {ADAPTER_CONFIG}, but no {' or '.join(ADAPTER_WEIGHTS)}"

    def _no_single_file(self, names: list[str]) -> StartupError:
        model = f"model {self.source!r}"
        if names:
            listed = ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")
            remedy = (
                "download one and name that file"
                if self.commit
                else f"name one, as in {self.folder / names[0]}"
            )
            return StartupError(f"{model} holds {len(names)} files of weights ({listed}): {remedy}")
        if below := model_files.in_subfolder(self.source, self.folder):
            return below
        if self.is_adapter:
            return StartupError(self._no_adapter())
        if others := [name for name in self._names if name.lower().endswith(_OTHER_FORMATS)]:
            return StartupError(f"{model} holds only {others[0]}, whose format is not read: {WHAT_LOADS}")
        if not self.has("config.json"):
            return model_files.no_config(self.source, self.folder)
        return StartupError(f"{model} has no model.safetensors, pytorch_model.bin or other file of weights")


def find_model(
    source: str, revision: str | None = None, base: str | None = None, base_revision: str | None = None
) -> SavedModel:
    """Finds a model, and an adapter's base. Each hub revision is resolved here, once."""
    model = locate(source, revision)
    if not model.is_adapter:
        if base:
            raise StartupError(
                f"base_model is set, but model {source!r} is not a LoRA adapter: "
                f"name an adapter's file, beside its {ADAPTER_CONFIG}, or leave out --base-model"
            )
        return model
    name, base_revision = model.base_source(base, base_revision)
    try:
        found = locate(name, base_revision, "base model", model.versions)
    except StartupError as error:
        raise StartupError(f"{error}. Name the base of adapter {source!r} with --base-model") from error
    if found.is_adapter:
        whole = None if found.file else found.whole_name
        if not whole or os.path.realpath(found.home) != os.path.realpath(model.home):
            raise StartupError(
                f"the base of adapter {source!r} is an adapter, {name!r}: name a whole model with "
                "--base-model" + (f". For the one beside it, {found.how_to_name(whole)}" if whole else "")
            )
        found = replace(found, ignores_adapter=True)
    return replace(model, base=found)


def locate(
    source: str, revision: str | None, role: str = "model", versions: FileVersions | None = None
) -> SavedModel:
    """Finds one source's folder, and downloads only its configs."""
    versions = versions or FileVersions()
    if os.path.isfile(source):
        path = Path(source).absolute()
        if path.is_symlink() and not _describes(path.parent) and _describes(path.resolve().parent):
            path = path.resolve()
        if path.name == "config.json":
            model = SavedModel(source, path.parent, versions=versions)
            return replace(model, ignores_adapter=bool(model.whole_name))
        return SavedModel(source, path.parent, file=_weights_for(path), versions=versions)
    folder = model_files.fetch(source, revision, model_files.CONFIG_FILES, role)
    return SavedModel(source, folder, model_files.commit_of(source, folder), versions=versions)


def _describes(folder: Path) -> bool:
    """Says whether a folder has a config or a tokenizer."""
    names = ("config.json", ADAPTER_CONFIG, *VOCABULARY_FILES, CHARACTERS)
    return any(os.path.isfile(folder / name) for name in names)


def _weights_for(path: Path) -> Path | None:
    """Returns the file itself, or for an adapter's config, the weights beside it."""
    if path.name != ADAPTER_CONFIG:
        return path
    return next(filter(Path.is_file, map(path.with_name, ADAPTER_WEIGHTS)), None)
