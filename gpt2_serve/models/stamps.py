"""Tells one version of a local model from another by its files' sizes and times, without reading them."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from gpt2_serve.errors import StartupError
from gpt2_serve.models.fingerprint import fingerprint
from gpt2_serve.models.model_files import read_json
from gpt2_serve.models.saved_model import ADAPTER_CONFIG, WEIGHT_SUFFIXES

if TYPE_CHECKING:  # it needs pydantic, and `scripts/check-gpu` runs this without
    from gpt2_serve.settings import Settings

# The ends of the names of configs and tokenizers. A log or a table of results beside them does not count.
DESCRIPTIONS = (
    *("config.json", ".index.json", "modules.json", "tokenizer.json", "tokens.json", "tokens_map.json"),
    *("vocab.json", "vocab.txt", "merges.txt", ".model", "meta.pkl", ".jinja"),
)


class Stamps:
    """Keeps the stamp that each model had when it was loaded."""

    def __init__(self, expected: Mapping[str, str] | None = None) -> None:
        self._expected = dict(expected or {})
        self.noted: dict[str, str] = {}

    def note(self, name: str, stamp: str) -> None:
        self.check(name, stamp)
        self.noted[name] = stamp

    def check(self, name: str, stamp: str) -> None:
        if self._expected.get(name, stamp) != stamp:
            raise StartupError(f"the files of {name} have changed since this LLM was pickled: make a new one")

    def forget(self, name: str) -> None:
        self._expected.pop(name, None)

    @staticmethod
    def of_model(settings: "Settings") -> str:
        base = settings.base_model
        if not base and os.path.isabs(settings.model):
            path = Path(settings.model)
            base = named_base(path if path.is_dir() else path.parent)
        return stamp(settings.model, base, settings.tokenizer, settings.chat_template)


def named_base(folder: Path) -> str | None:
    """Returns the base that an adapter in this folder names, if any."""
    with suppress(StartupError):  # loading it says what is wrong
        base = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
        return base if isinstance(base, str) else None
    return None


def stamp(*sources: str | None) -> str:
    """Hashes the state of the sources that are absolute paths."""
    states = []
    for source in sources:
        for path in sorted(_files(Path(source))) if source and os.path.isabs(source) else ():
            with suppress(OSError):
                stat = path.stat()
                states.append((str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return fingerprint(states, ())


def _files(path: Path) -> Iterator[Path]:
    if path.is_dir():
        found = (*path.glob("*"), *path.glob("[0-9]_*/*"))  # sentence-transformers numbers its modules
        yield from (each for each in found if each.name.endswith((*DESCRIPTIONS, *WEIGHT_SUFFIXES)))
    else:
        yield path
        yield from (each for each in path.parent.glob("*") if each.name.endswith(DESCRIPTIONS))
