"""Finds the files that make up a tokenizer, in a folder, on the hub, or beside the one that is named."""

import json
import os
from pathlib import Path

from gpt2_serve.errors import StartupError
from gpt2_serve.models import model_files
from gpt2_serve.text.conversion import BYTES_CLASS, SENTENCEPIECE_FILES

SETTINGS_FILES = ["tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"]
# Queued work is stored under a digest of these, in this order, so the list must never change.
FILES = ["tokenizer.json", "vocab.json", "merges.txt", *SETTINGS_FILES]
# These count only where there is no tokenizer among the former.
OTHER_VOCABULARIES = [*SENTENCEPIECE_FILES, "vocab.txt"]
CHARACTERS_FILE = "meta.pkl"
TEMPLATE_FILE = "chat_template.jinja"
BY_SUFFIX = {
    ".json": "tokenizer.json",
    ".txt": "vocab.txt",
    ".model": "spiece.model",
    ".pkl": CHARACTERS_FILE,
}
WHAT_LOADS = "tokenizer.json, vocab.json and merges.txt, vocab.txt, a SentencePiece .model, or meta.pkl"

Files = dict[str, Path]  # by the name that transformers gives each


def find_files(source: str, revision: str | None) -> Files:
    """Returns the files that decide the tokens."""
    if Path(source).is_file():
        return _with_file(Path(source))
    folder = model_files.fetch(source, revision, FILES, role="tokenizer")
    files = _present(folder, FILES)
    if "tokenizer.json" in files or {"vocab.json", "merges.txt"} <= files.keys():
        return files

    others = [*OTHER_VOCABULARIES, CHARACTERS_FILE, "config.json", *SETTINGS_FILES]
    folder = model_files.fetch(source, model_files.commit_of(source, folder), others, role="tokenizer")
    if vocabularies := _present(folder, OTHER_VOCABULARIES):
        return vocabularies | _settings(folder)
    if characters := _present(folder, [CHARACTERS_FILE]):
        return characters
    named = _class_in(folder / "tokenizer_config.json") or _class_in(folder / "config.json")
    if named == BYTES_CLASS:
        return _settings(folder)
    raise StartupError(
        f"{source!r} has no tokenizer ({WHAT_LOADS}){f' for its {named}' if named else ''}: save one beside "
        "the model with tokenizer.save_pretrained(), or name one, as in --tokenizer openai-community/gpt2"
    )


def local_files(source: str) -> list[Path]:
    """Returns each place that a tokenizer in a folder or a file may be read from. A hub id has none."""
    if not os.path.exists(source):
        return []
    names = *FILES, *OTHER_VOCABULARIES, CHARACTERS_FILE, TEMPLATE_FILE, "config.json"
    path = Path(source)
    return [path, *map(path.with_name, names)] if path.is_file() else [path / name for name in names]


def read_files(files: Files) -> dict[str, bytes]:
    """Returns the files' contents. Of the model's config.json, only what chooses a tokenizer is kept."""
    contents = {name: path.read_bytes() for name, path in files.items()}
    if "config.json" in files:
        config = model_files.read_json(files["config.json"])
        chosen = {key: config.get(key) for key in ("tokenizer_class", "model_type")}
        contents["config.json"] = json.dumps(chosen).encode()
    return contents


def _with_file(path: Path) -> Files:
    """Returns a file, with the settings beside it if it has the name that transformers gives it."""
    if path.name == "tokenizer.json":
        return _present(path.parent, FILES)
    if path.name in ("vocab.json", "merges.txt"):
        if len(pair := _present(path.parent, ["vocab.json", "merges.txt"])) < 2:
            raise StartupError(f"tokenizer {str(path)!r} needs both vocab.json and merges.txt in its folder")
        return pair | _present(path.parent, SETTINGS_FILES)
    if path.name in OTHER_VOCABULARIES:
        return {path.name: path} | _settings(path.parent)
    if path.suffix.lower() not in BY_SUFFIX or path.name in (*SETTINGS_FILES, "config.json"):
        raise StartupError(f"{str(path)!r} is not a tokenizer: name a folder, or {WHAT_LOADS}")
    return {BY_SUFFIX[path.suffix.lower()]: path}


def _settings(folder: Path) -> Files:
    """Returns the tokenizer's settings, and the model's config if the class is left to that."""
    is_named = _class_in(folder / "tokenizer_config.json")
    return _present(folder, SETTINGS_FILES if is_named else [*SETTINGS_FILES, "config.json"])


def _class_in(config: Path) -> str | None:
    return model_files.read_json(config).get("tokenizer_class")


def _present(folder: Path, names: list[str]) -> Files:
    return {name: folder / name for name in names if (folder / name).is_file()}
