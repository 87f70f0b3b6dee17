"""Says where a configured model's files and its tokenizer are."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpt2_serve.errors import StartupError, quote
from gpt2_serve.models import model_files
from gpt2_serve.models.outlines import outline, read_pickle, weight_shapes
from gpt2_serve.models.saved_model import CHARACTERS, VOCABULARY_FILES, SavedModel, find_model
from gpt2_serve.models.weight_files import ignoring_damage

if TYPE_CHECKING:  # it needs pydantic, and `scripts/check-gpu` runs this without
    from gpt2_serve.settings import Settings

GPT2_TOKENIZER, NEOX_TOKENIZER = "openai-community/gpt2", "EleutherAI/gpt-neox-20b"
GPT2_SIZES = range(50_257, 51_200 + 1)  # its vocabulary, padded at most to a multiple of 1,024
END_OF_TEXT = "<|endoftext|>"
SETTINGS_FILES = ("tokenizer_config.json", "added_tokens.json")


def saved_model(settings: "Settings") -> SavedModel:
    return find_model(settings.model, settings.revision, settings.base_model, settings.base_revision)


def tokenizer_source(settings: "Settings", model: SavedModel | None = None) -> tuple[str, str | None]:
    """Returns where the model's tokenizer is, and at which revision. `model` saves finding it again."""
    if settings.tokenizer:
        return settings.tokenizer, settings.tokenizer_revision
    return _own_tokenizer(model or saved_model(settings)) or (GPT2_TOKENIZER, settings.tokenizer_revision)


def _own_tokenizer(model: SavedModel) -> tuple[str, str | None] | None:
    """Returns the tokenizer that was saved with a model, or None if the model means GPT-2's."""
    own = model.home, model.commit
    if (
        model.commit
        and not model.base
        and "model_type" in model_files.read_json(model.folder / "config.json")
    ):
        return own
    model.fetch([*VOCABULARY_FILES, *SETTINGS_FILES, CHARACTERS])
    if model.base:
        return own if any(map(model.has, VOCABULARY_FILES)) else _adapters_tokenizer(model, model.base)
    files = set(filter(model.has, (*VOCABULARY_FILES, *SETTINGS_FILES)))
    if files - {"vocab.txt"}:  # which alone may be any list of words
        return own
    config = model_files.read_json(model.folder / "config.json")
    if config and "block_size" not in config and not model.loose_names:
        return own if files else _characters_or_own(model, config.get("vocab_size"))
    if model.commit and model.has(CHARACTERS):  # its weights take long to download
        return _characters_or_own(model, config.get("vocab_size"))
    shapes = {name: shape for path in model.weights for name, shape in weight_shapes(path).items()}

    def shape_of(ending: str) -> tuple[int, ...]:
        return next((shape for name, shape in shapes.items() if name.endswith(ending)), ())

    size, qkv = (
        next(iter(shape_of("wte.weight") or shape_of("lm_head.weight")), None),
        shape_of("c_attn.weight"),
    )
    if size and len(qkv) == 2 and qkv[0] == 3 * qkv[1]:
        return _nanogpt_tokenizer(model, size)
    if files:
        return own
    if shape_of("blocks.0.attn.slopes") and (not model.has(CHARACTERS) or size in GPT2_SIZES):
        raise StartupError(
            f"model {model.source!r} has no tokenizer beside it: ZeRO-transformer's models use GPT-NeoX's, "
            f"as in --tokenizer {NEOX_TOKENIZER}"
        )
    return _characters_or_own(model, size)


def _characters_or_own(model: SavedModel, size: Any) -> tuple[str, str | None] | None:
    if not model.has(CHARACTERS):
        return model.home, model.commit  # loading it says what is missing
    path = model.folder / CHARACTERS
    return None if size in GPT2_SIZES and _characters_in(path) != size else (str(path), None)


def _nanogpt_tokenizer(model: SavedModel, size: int) -> tuple[str, str | None] | None:
    """Chooses as nanoGPT's sample.py does: the dataset's characters, or else GPT-2's tokens."""
    training = outline(model.weights[0]).get("config")
    dataset = training.get("dataset") if isinstance(training, dict) else None
    within = Path("data", dataset if isinstance(dataset, str) else "DATASET", CHARACTERS)
    above = (model.folder, *model.folder.absolute().parents, *model.weights[0].resolve().parents)
    places = (model.folder / CHARACTERS, *(() if model.commit else (folder / within for folder in above)))
    found = [path for path in places if os.path.isfile(path)]
    for path in found:
        if _characters_in(path) == size:
            return str(path), None
    if model.has("vocab.txt") and not found:
        return model.home, model.commit
    if size in GPT2_SIZES:
        return None
    if found:
        return str(found[0]), None  # opening the model says why it does not fit
    remedy = f"put its {CHARACTERS} beside it, or name that, as in --tokenizer {within}"
    raise StartupError(
        f"model {model.source!r} has {size} tokens, so its vocabulary is not GPT-2's: "
        + (remedy if size < GPT2_SIZES.start else "name its tokenizer with --tokenizer")
    )


def _characters_in(path: Path) -> int | None:
    with ignoring_damage(path):
        return int(max(read_pickle(path)["stoi"].values())) + 1
    return None


def _adapters_tokenizer(adapter: SavedModel, base: SavedModel) -> tuple[str, str | None] | None:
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
    model.fetch([*VOCABULARY_FILES, *SETTINGS_FILES])
    known = _named_tokens(model) | model_files.read_json(model.folder / "vocab.json").keys()
    if model.has("vocab.txt"):
        known.update((model.folder / "vocab.txt").read_text("utf-8-sig", errors="replace").split())
    whole = model_files.read_json(model.folder / "tokenizer.json")
    with suppress(KeyError, TypeError):  # loading it says what is wrong
        known.update(_token_texts([whole.get("added_tokens"), list(whole["model"]["vocab"])]))
    return known


def _named_tokens(model: SavedModel) -> set[str]:
    """Returns the added and special tokens in a tokenizer's settings."""
    config, added = (model_files.read_json(model.folder / name) for name in SETTINGS_FILES)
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


def may_use_gpt2_tokenizer(model: SavedModel) -> bool:
    if model.commit:  # only its weights could say for sure
        config = model_files.read_json(model.folder / "config.json")
        return model.folder.is_dir() and (not config or "block_size" in config)
    return _own_tokenizer(model) is None


def is_encoder(source: str, revision: str | None = None) -> bool:
    """Returns whether a model is one to embed with: not a GPT-2, or one that sentence-transformers wraps."""
    source = os.path.expanduser(source)
    if os.path.isfile(source):
        return False
    folder = model_files.fetch(source, revision, ["config.json", "modules.json"])
    kind = model_files.read_json(folder / "config.json").get("model_type", "gpt2")
    return kind != "gpt2" or (folder / "modules.json").is_file()
