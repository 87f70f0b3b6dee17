"""Works out what a model's settings mean.

`pinned` runs once, where the application is built. It writes all that can never change into the settings:
each branch's commit, and whether a hub model has its own tokenizer. That names no path in a cache, so it
holds on any machine. `resolve` gives the `ModelSpec` that one load reads from. It runs where the files are,
and at each load, since a folder may have been saved over, or may not have existed at the start.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any, NamedTuple

from gpt2_serve.errors import StartupError, quote
from gpt2_serve.models import model_files
from gpt2_serve.models.bases import KnownBases
from gpt2_serve.models.checkpoint import check_configs
from gpt2_serve.models.pickles import unpickle
from gpt2_serve.models.saved_model import CHARACTERS, VOCABULARY_FILES, SavedModel, find_model, locate
from gpt2_serve.models.state_dict import has_nanogpt_layout, saved_dict, weight_shapes
from gpt2_serve.models.weight_files import ignoring_damage

if TYPE_CHECKING:  # it needs pydantic, and `scripts/check-gpu` runs this without
    from gpt2_serve.settings import Settings

GPT2_TOKENIZER, NEOX_TOKENIZER = "openai-community/gpt2", "EleutherAI/gpt-neox-20b"
GPT2_SIZES = range(50_257, 51_200 + 1)  # its vocabulary, padded at most to a multiple of 1,024
END_OF_TEXT = "<|endoftext|>"
ADDED_TOKEN_FILES = ("tokenizer_config.json", "added_tokens.json")
PINNING_THREADS = 16

Pins = dict[str, str | None]  # the settings that name exactly what a model was read from


class Location(NamedTuple):
    name: str  # a hub id or a path
    revision: str | None = None


@dataclass(frozen=True)
class ModelSpec:
    """All that decides what one load of a model reads."""

    model: SavedModel  # with its base, if it is an adapter
    max_model_len: int | None
    tokenizer: Location
    tokenizer_is_named: bool  # by the settings, and not found beside the model
    chat_template: str | None
    applies_generation_config: bool


def weight_pins(model: SavedModel) -> Pins:
    base = model.base
    return {
        "model": model.source,
        "revision": model.commit,
        "base_model": base.source if base else None,
        "base_revision": base.commit if base else None,
    }


def resolve(settings: "Settings", bases: KnownBases | None = None) -> ModelSpec:
    """Raises for any fault in the configs. It downloads weights only if nothing else shows the tokenizer."""
    model = _find(settings, bases)
    with model.versions.unchanged():
        check_configs(model)
        tokenizer = _named_tokenizer(settings) or _found_tokenizer(settings, model)
    return ModelSpec(
        model=model,
        max_model_len=settings.max_model_len,
        tokenizer=tokenizer,
        tokenizer_is_named=bool(settings.tokenizer),
        chat_template=settings.chat_template,
        applies_generation_config=settings.generation_config == "model",
    )


def tokenizer_source(settings: "Settings", bases: KnownBases | None = None) -> Location:
    """As `resolve(settings).tokenizer`, for a process that only tokenizes, and may lack the model."""
    if named := _named_tokenizer(settings):
        return named
    model = _find(settings, bases)
    return _found_tokenizer(settings, model)


def _find(settings: "Settings", bases: KnownBases | None) -> SavedModel:
    named = settings.model, settings.revision, settings.base_model, settings.base_revision
    model = find_model(*named, bases.locate if bases else None)
    if bases and not model.base:
        bases.note(model, settings.revision)
    return model


def is_encoder(source: str, revision: str | None = None) -> bool:
    """Returns whether a model is one to embed with: not a GPT-2, or one that sentence-transformers wraps."""
    source = os.path.expanduser(source)
    if os.path.isfile(source):
        return False
    folder = model_files.fetch(source, revision, ["config.json", "modules.json"])
    kind = model_files.read_json(folder / "config.json").get("model_type", "gpt2")
    return kind != "gpt2" or (folder / "modules.json").is_file()


def pinned(settings: "Settings", wait_for_hub: bool = False) -> "Settings":
    """Returns the settings with a commit for each hub revision, so that all replicas load the same files.

    What cannot be resolved at the first attempt is left for the first replica that loads it.
    With `wait_for_hub`, an outage that hides the default model's commits is first waited out.
    """
    commits = _Commits()
    if wait_for_hub:
        with suppress(StartupError):  # the replicas may have a copy
            model_files.waiting_for_hub(lambda: _pin_or_raise(settings, commits))
    with ThreadPoolExecutor(PINNING_THREADS, "pin") as pool:
        default, *others = pool.map(
            lambda name: _pins(settings.for_model(name), commits), settings.model_names
        )
    entries = zip(settings.models.items(), others, strict=True)
    models = {name: entry.model_copy(update=pins) for (name, entry), pins in entries}
    return settings.model_copy(update={**default, "models": models})


class _Commits:
    """Resolves each revision once, so that models with one base or tokenizer get the same commit."""

    def __init__(self) -> None:
        self._found: dict[Location, str | None] = {}
        self._locks: dict[Location, Lock] = {}
        self.outages: dict[Location, StartupError] = {}
        self.optional: set[Location] = set()  # pinned in case they are needed, so never waited for

    def of(self, name: str, revision: str | None) -> str | None:
        """Returns the commit, or None for a path or if the hub names none."""
        if not model_files.is_on_hub(name):
            return None
        from gpt2_serve.models import hub

        source = Location(name, revision)
        with self._locks.setdefault(source, Lock()):
            if source not in self._found:
                self._found[source] = None
                try:
                    with model_files.hub_errors(name, revision, "model"):
                        self._found[source] = hub.resolve(name, revision, retry=False)
                except StartupError as error:
                    if model_files.is_outage(error):
                        self.outages[source] = error
            return self._found[source]

    def forget_outages(self) -> None:
        while self.outages:
            del self._found[self.outages.popitem()[0]]


def _pin_or_raise(settings: "Settings", commits: _Commits) -> None:
    commits.forget_outages()
    _pins(settings, commits)
    for source, error in commits.outages.items():
        if source not in commits.optional:
            raise error


def _pins(settings: "Settings", commits: _Commits) -> dict[str, str]:
    """Returns what can be fixed for one model, by the name of its setting."""
    commit = commits.of(settings.model, settings.revision)
    pins = {"revision": commit}
    if settings.tokenizer:
        pins["tokenizer_revision"] = commits.of(settings.tokenizer, settings.tokenizer_revision)
    if settings.base_model and settings.base_revision:
        pins["base_revision"] = commits.of(settings.base_model, settings.base_revision)
    with suppress(Exception):  # loading the model says what is wrong
        model = _with_configs(settings, commit)
        if settings.base_model or model.is_adapter:
            pins["base_revision"] = commits.of(
                *model.base_source(settings.base_model, settings.base_revision)
            )
        elif not settings.tokenizer and _may_use_gpt2_tokenizer(model):
            commits.optional.add(Location(GPT2_TOKENIZER, settings.tokenizer_revision))
            pins["tokenizer_revision"] = commits.of(GPT2_TOKENIZER, settings.tokenizer_revision)
        elif not settings.tokenizer and _is_transformers_repository(model) and commit != settings.revision:
            model.fetch([CHARACTERS])
            if not model.has(CHARACTERS):  # which must fit the model exactly, unless the settings name it
                pins |= {"tokenizer": model.source, "tokenizer_revision": commit}
    return {name: value for name, value in pins.items() if value}


def _with_configs(settings: "Settings", commit: str | None) -> SavedModel:
    """Finds a model's configs. For a revision that was a commit already, only the cache is looked in."""
    if commit and commit == settings.revision:
        from gpt2_serve.models import hub

        return SavedModel(settings.model, hub.snapshot(settings.model, commit), commit)
    if not commit and model_files.is_on_hub(settings.model):
        raise StartupError(f"model {settings.model!r} has no known commit")
    return locate(settings.model, commit)


def _may_use_gpt2_tokenizer(model: SavedModel) -> bool:
    if model.commit:  # only its weights could say for sure
        config = model_files.read_json(model.folder / "config.json")
        return model.folder.is_dir() and (not config or "block_size" in config)
    return _own_tokenizer(model) is None


def _named_tokenizer(settings: "Settings") -> Location | None:
    return Location(settings.tokenizer, settings.tokenizer_revision) if settings.tokenizer else None


def _found_tokenizer(settings: "Settings", model: SavedModel) -> Location:
    return _own_tokenizer(model) or Location(GPT2_TOKENIZER, settings.tokenizer_revision)


def _is_transformers_repository(model: SavedModel) -> bool:
    """Says whether this is a whole hub model that transformers saved, which always has its own tokenizer."""
    if not model.commit or model.base:
        return False
    return "model_type" in model_files.read_json(model.folder / "config.json")


def _own_tokenizer(model: SavedModel) -> Location | None:
    """Returns the tokenizer that was saved with a model, or None if the model means GPT-2's."""
    own = Location(model.origin, model.commit)
    if _is_transformers_repository(model):
        return own
    model.fetch([*VOCABULARY_FILES, *ADDED_TOKEN_FILES, CHARACTERS])
    if model.base:
        return own if any(map(model.has, VOCABULARY_FILES)) else _adapters_tokenizer(model, model.base)
    files = set(filter(model.has, (*VOCABULARY_FILES, *ADDED_TOKEN_FILES)))
    if files - {"vocab.txt"}:  # which alone may be any list of words
        return own
    config = model_files.read_json(model.folder / "config.json")
    if config and "block_size" not in config and not model.candidate_names:
        return own if files else _characters_or_own(model, config.get("vocab_size"))
    if model.commit and model.has(CHARACTERS):  # its weights take long to download
        return _characters_or_own(model, config.get("vocab_size"))
    shapes = {name: shape for path in model.weights for name, shape in weight_shapes(path).items()}

    def shape_of(ending: str) -> tuple[int, ...]:
        return next((shape for name, shape in shapes.items() if name.endswith(ending)), ())

    embedding, qkv = shape_of("wte.weight") or shape_of("lm_head.weight"), shape_of("c_attn.weight")
    size = embedding[0] if embedding else None
    if size and has_nanogpt_layout(qkv):
        return _nanogpt_tokenizer(model, size)
    if files:
        return own
    if shape_of("blocks.0.attn.slopes") and (not model.has(CHARACTERS) or size in GPT2_SIZES):
        raise StartupError(
            f"model {model.source!r} has no tokenizer beside it: ZeRO-transformer's models use GPT-NeoX's, "
            f"as in --tokenizer {NEOX_TOKENIZER}"
        )
    return _characters_or_own(model, size)


def _characters_or_own(model: SavedModel, size: Any) -> Location | None:
    if not model.has(CHARACTERS):
        return Location(model.origin, model.commit)  # loading it says what is missing
    path = model.folder / CHARACTERS
    return None if size in GPT2_SIZES and _characters_in(path) != size else Location(str(path))


def _nanogpt_tokenizer(model: SavedModel, size: int) -> Location | None:
    """Chooses as nanoGPT's sample.py does: the dataset's characters, or else GPT-2's tokens."""
    training = saved_dict(model.weights[0]).get("config")
    dataset = training.get("dataset") if isinstance(training, dict) else None
    within = Path("data", dataset if isinstance(dataset, str) else "DATASET", CHARACTERS)
    above = (model.folder, *model.folder.absolute().parents, *model.weights[0].resolve().parents)
    places = (model.folder / CHARACTERS, *(() if model.commit else (folder / within for folder in above)))
    found = [path for path in places if os.path.isfile(path)]
    for path in found:
        if _characters_in(path) == size:
            return Location(str(path))
    if model.has("vocab.txt") and not found:
        return Location(model.origin, model.commit)
    if size in GPT2_SIZES:
        return None
    if found:
        return Location(str(found[0]))  # opening the model says why it does not fit
    remedy = f"put its {CHARACTERS} beside it, or name that, as in --tokenizer {within}"
    raise StartupError(
        f"model {model.source!r} has {size} tokens, so its vocabulary is not GPT-2's: "
        + (remedy if size < GPT2_SIZES.start else "name its tokenizer with --tokenizer")
    )


def _characters_in(path: Path) -> int | None:
    with ignoring_damage(path), path.open("rb") as file:
        return int(max(unpickle(file)["stoi"].values())) + 1
    return None


def _adapters_tokenizer(adapter: SavedModel, base: SavedModel) -> Location | None:
    """Returns the base's tokenizer for an adapter with no vocabulary, unless that would lose its tokens."""
    named = _named_tokens(adapter) - {END_OF_TEXT}
    if named and (lost := named - _known_tokens(base)):
        raise StartupError(
            f"adapter {adapter.source!r} adds tokens, such as {quote(min(lost))}, but has no vocabulary: "
            "save the tokenizer that it was trained with beside it, with tokenizer.save_pretrained()"
        )
    return _own_tokenizer(base)


def _known_tokens(model: SavedModel) -> set[str]:
    """Returns the tokens that a model's JSON and text files list."""
    model.fetch([*VOCABULARY_FILES, *ADDED_TOKEN_FILES])
    known = _named_tokens(model) | model_files.read_json(model.folder / "vocab.json").keys()
    if model.has("vocab.txt"):
        known.update((model.folder / "vocab.txt").read_text("utf-8-sig", errors="replace").split())
    whole = model_files.read_json(model.folder / "tokenizer.json")
    with suppress(KeyError, TypeError):  # loading it says what is wrong
        known.update(_token_texts([whole.get("added_tokens"), list(whole["model"]["vocab"])]))
    return known


def _named_tokens(model: SavedModel) -> set[str]:
    """Returns the added and special tokens in a tokenizer's settings."""
    config, added = (model_files.read_json(model.folder / name) for name in ADDED_TOKEN_FILES)
    keys = (key for key in config if key.endswith(("_token", "_special_tokens", "added_tokens_decoder")))
    return {*added, *_token_texts([config[key] for key in keys])}


def _token_texts(value: Any) -> list[str]:
    """Returns the tokens in part of a tokenizer's JSON."""
    values = [value]
    for each in values:  # which grows, since JSON can nest too deeply for recursion
        if isinstance(each, dict):
            values.append(each.get("content", list(each.values())))
        elif isinstance(each, list):
            values += each
    return [each for each in values if each and isinstance(each, str)]
