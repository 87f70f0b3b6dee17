"""Works out what a model's source names: which files hold its weights, and which model an adapter is for."""

import glob
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from gpt2_serve.errors import StartupError, quote
from gpt2_serve.models import model_files
from gpt2_serve.models.file_versions import FileVersions
from gpt2_serve.models.state_dict import may_hold_model, weight_shapes
from gpt2_serve.models.weight_files import check_weight_file, other_format

CONFIG_FILES = ["config.json", "generation_config.json", "adapter_config.json"]
WEIGHT_FORMATS = (("model", ".safetensors"), ("pytorch_model", ".bin"))  # transformers' names, the best first
# In the adapter's own folder, the adapter would be applied again.
MERGE_FIRST = (
    "merge the adapter with merge_and_unload(), and save that in a new folder with save_pretrained()"
)

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pth.tar", ".pt.tar")
VOCABULARY_FILES = (
    *("tokenizer.json", "vocab.json", "vocab.txt"),
    *("spiece.model", "tokenizer.model", "sentencepiece.bpe.model"),
)
CHARACTERS = "meta.pkl"  # nanoGPT's character-level vocabulary

_PRETRAINED = [stem + suffix + end for stem, suffix in WEIGHT_FORMATS for end in ("", ".index.json")]
_INDEXES = "*.index*.json"
_SHARD = re.compile(r"(.*\D|)\d+-of-(\d{1,9})(\..+)")
TRAINER_STATE = re.compile(r"(training_args|train|val)\.bin|optimizer|optim[._-]|scheduler|scaler|rng_state")
_AVERAGE = re.compile(r"(?i)(?<![a-z])ema(?![a-z])")  # a moving average of the weights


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
        self._note(self.folder / name for name in (*CONFIG_FILES, *indexes))

    def _note(self, paths: Iterable[Path]) -> None:
        if not self.commit:  # whose files arrive one by one, and never change
            self.versions.note(paths)

    @property
    def origin(self) -> str:
        """The hub id or the folder, from which other files are fetched."""
        return self.source if self.commit else str(self.folder)

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def fetch(self, patterns: list[str]) -> None:
        model_files.fetch(self.origin, self.commit, patterns)

    @cached_property
    def is_adapter(self) -> bool:
        """Whether the source means an adapter. One that has a whole model too may."""
        if self.ignores_adapter or not self.has(ADAPTER_CONFIG):
            return False
        return not (self.file and self.has("config.json")) or self.file.name.startswith("adapter")

    @property
    def whole_name(self) -> str | None:
        """The weights of a whole model that `save_pretrained` has written here, if there is one."""
        names = self._names if self.has("config.json") else ()
        return next((name for name in _PRETRAINED if name in names), None)

    def base_source(self, base: str | None, revision: str | None) -> tuple[str, str | None]:
        """Returns an adapter's base and its revision, unless they are given."""
        if not (base or self.commit or self.file) and (whole := self.whole_name):
            adapter = self.weights[0]
            raise StartupError(
                f"model {self.source!r} holds an adapter, and a whole model that may include it already. "
                f"Name {self.folder / whole} for that model alone, or {adapter} for the adapter on the base "
                f"that it names, or give --base-model {self.folder} for the adapter on that model"
            )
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
    def candidate_names(self) -> list[str]:
        """The files that may hold the weights, unless those are under transformers' own names."""
        if self.file:
            return [] if self.file.name in _PRETRAINED else [self.file.name]
        if set(self._names) & set(_PRETRAINED) and not self.is_adapter:
            return []
        names = [name for name in self._names if name.lower().endswith(WEIGHT_SUFFIXES) and name[0] != "."]
        state = list(filter(TRAINER_STATE.match, names))
        others = [name for name in names if name not in state]
        averages = list(filter(_AVERAGE.search, others))
        trained = [name for name in others if name not in averages]
        if self.commit:  # a hub model's files are not here to look into
            return trained or averages
        unusual = (name for name in self._names if name[0] != "." and weight_shapes(self.folder / name))
        groups = (trained, averages, state, unusual)
        held = ([name for name in group if may_hold_model(self.folder / name)] for group in groups)
        return next(filter(None, held), others)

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
        """Whether the weights are named as `save_pretrained` names them, or an index lists them."""
        first = self.weights[0]
        return first.name in _PRETRAINED or any(first in files for files in self._indexes().values())

    @cached_property
    def _names(self) -> list[str]:
        return model_files.file_names(self.origin, self.commit)

    def _indexes(self) -> dict[Path, tuple[Path, ...]]:
        self._note(paths := sorted(self.folder.glob(_INDEXES)))
        indexes = {}
        for path in paths:
            try:
                indexes[path] = _shards_in(path)
            except StartupError:
                if path == self.file:  # any other may be an index of something else
                    raise
        return indexes

    def _with_shards(self, path: Path) -> tuple[Path, ...]:
        """Returns all the files of the model that a file is part of, by an index or by their numbers."""
        for index, files in self._indexes().items():
            if files and path in (index, *files):
                return files
        if not (own := _SHARD.fullmatch(path.name)):
            return (path,)
        numbered = filter(None, map(_SHARD.fullmatch, self._names))
        files = tuple(self.folder / each[0] for each in numbered if each.groups() == own.groups())
        if len(files) == 1 or weight_shapes(files[0]).keys() & weight_shapes(files[1]).keys():
            return (path,)  # as of epoch 2 of 9
        if len(files) < int(own[2]):
            raise StartupError(
                f"{self.origin} has only {len(files)} of the {int(own[2])} shards of {path.name}"
            )
        return files

    def _candidate_weights(self) -> tuple[Path, ...]:
        """Returns the files of the only model that is saved under names of its own."""
        models: list[tuple[Path, ...]] = []
        for path in (self.folder / name for name in self.candidate_names):
            if not any(path in files for files in models):
                models.append(self._with_shards(path))
        if len(models) != 1:
            raise self._no_single_file([files[0].name for files in models])
        return models[0]

    def _find_weights(self) -> tuple[Path, ...]:
        if self.file:
            return self._with_shards(self.file)
        if self.is_adapter:
            for name in ADAPTER_WEIGHTS:
                self.fetch([name])
                if self.has(name):
                    return (self.folder / name,)
            if other := self.whole_name:
                raise StartupError(f"{self._no_adapter()}. For the whole model, {self.how_to_name(other)}")
        elif files := pretrained_weights(self.origin, self.commit):
            return files
        if len(self.candidate_names) > 1:
            self.fetch([_INDEXES])
        self.fetch([glob.escape(path.name) for path in self._candidate_weights()])
        return self._candidate_weights()  # only now can a hub model's shards be told from its epochs

    def _no_adapter(self) -> str:
        return f"model {self.source!r} has an {ADAPTER_CONFIG}, but no {' or '.join(ADAPTER_WEIGHTS)}"

    def _no_single_file(self, names: list[str]) -> StartupError:
        model = f"model {self.source!r}"
        if names:
            listed = ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")
            remedy = f"to choose one, {self.how_to_name(names[0])}"
            return StartupError(f"{model} holds {len(names)} files of weights ({listed}): {remedy}")
        if below := _in_subfolder(self.source, self.folder):
            return below
        if self.is_adapter:
            return StartupError(self._no_adapter())
        if other := next(filter(other_format, self._names), None):
            return StartupError(f"{model} has no weights that load. {other} is {other_format(other)}")
        if not self.has("config.json"):
            return no_config(self.source, self.folder)
        return StartupError(f"{model} has no model.safetensors, pytorch_model.bin or other file of weights")


def find_model(
    source: str,
    revision: str | None = None,
    base: str | None = None,
    base_revision: str | None = None,
    locate_base: Callable[[str, str | None, str, FileVersions], SavedModel] | None = None,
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
        found = (locate_base or locate)(name, base_revision, "base model", model.versions)
    except StartupError as error:
        raise StartupError(f"{error}. Name the base of adapter {source!r} with --base-model") from error
    if found.is_adapter:
        whole = None if found.file else found.whole_name
        if not whole or os.path.realpath(found.origin) != os.path.realpath(model.origin):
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
    folder = model_files.fetch(source, revision, CONFIG_FILES, role)
    return SavedModel(source, folder, model_files.commit_of(source, folder), versions=versions)


def is_local_adapter(source: str) -> bool:
    """Says whether a source is a folder with an adapter's config. It reads nothing, and asks no hub."""
    return os.path.isfile(os.path.join(source, ADAPTER_CONFIG))


def _describes(folder: Path) -> bool:
    """Says whether a folder has a config or a tokenizer."""
    names = ("config.json", ADAPTER_CONFIG, *VOCABULARY_FILES, CHARACTERS)
    return any(os.path.isfile(folder / name) for name in names)


def _weights_for(path: Path) -> Path | None:
    """Returns the file itself, or for an adapter's config, the weights beside it."""
    if path.name != ADAPTER_CONFIG:
        return path
    return next(filter(Path.is_file, map(path.with_name, ADAPTER_WEIGHTS)), None)


def pretrained_weights(source: str, revision: str | None) -> tuple[Path, ...]:
    """Returns the weight files under transformers' names, in one format: a repository often holds several."""
    for stem, suffix in WEIGHT_FORMATS:
        whole, index = stem + suffix, f"{stem}{suffix}.index.json"
        folder = model_files.fetch(source, revision, [whole, index, f"{stem}-*{suffix}"])
        if (folder / whole).is_file():
            return (folder / whole,)
        if files := _shards_in(folder / index):
            if missing := [glob.escape(path.name) for path in files if not os.path.isfile(path)]:
                model_files.fetch(source, revision, missing)  # they may have any names
            return files
    return ()


def _shards_in(index: Path) -> tuple[Path, ...]:
    """Returns the files that an index names. A missing index names none."""
    names = model_files.read_json(index).get("weight_map") or {}
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise StartupError(f"{index} must map each weight to a file, in its weight_map")
    return tuple(index.parent / name for name in sorted(set(names.values())))


def no_config(source: str, folder: Path) -> StartupError:
    return _in_subfolder(source, folder) or StartupError(
        f"model {source!r} has no config.json: save the model with save_pretrained()"
    )


def _in_subfolder(source: str, folder: Path) -> StartupError | None:
    """Names the subfolder to serve, where a Trainer or PEFT has saved a model one level down."""
    checkpoints = sorted(folder.glob("checkpoint-*"), key=lambda path: (len(path.name), path.name))
    if checkpoints:
        return StartupError(
            f"model {source!r} holds only training checkpoints: "
            f"set the model to one of them, such as {checkpoints[-1]}"
        )
    if adapters := sorted(folder.glob("*/adapter_config.json")):
        return StartupError(
            f"model {source!r} holds only named adapters: "
            f"set the model to one of them, such as {adapters[0].parent}"
        )
    return None
