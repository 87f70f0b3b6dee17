"""Describes a runtime so that another process can make an equal one, or else tell that it cannot."""

import json
from dataclasses import dataclass
from typing import Any, Self

from pydantic import ByteSize

from gpt2_serve.errors import StartupError
from gpt2_serve.models.catalog import Catalog
from gpt2_serve.models.model_files import IN_MEMORY
from gpt2_serve.models.stamps import Stamps, stamp
from gpt2_serve.services.generator.model_pool import ModelPool
from gpt2_serve.settings import SECRETS, ModelEntry, Settings

EMBEDDING_MODEL = "the embedding model"  # its name among the stamps


@dataclass(frozen=True)
class Recipe:
    """Holds the settings, with each hub model's commit, and the versions of the files that they name."""

    text: str  # JSON. The pickle of more than one object would depend on which of them are shared

    @classmethod
    def of(cls, pool: ModelPool, catalog: Catalog, stamps: Stamps) -> Self:
        """Takes no lock, so a forked child can describe its parent's pool."""
        versions, default = pool.versions(), pool.default_name
        if not (default in versions and (info := versions[default].info)):
            raise TypeError("This LLM cannot be pickled: its default model has failed to load again.")
        pins = {name: version.opened.pins for name, version in versions.items()}
        for name, own in pins.items():
            if part := next((key for key in ("model", "tokenizer") if own[key] == IN_MEMORY), None):
                what = "weights" if part == "model" else "tokenizer"
                whose = "its" if name == default else f"{name}'s"
                raise TypeError(
                    f"This LLM cannot be pickled, or used in another process: {whose} {what} came from "
                    "memory, and a pickle only names files. Call save_pretrained(), and pass the path."
                )
        # The others are named as they were given, so that it makes no difference whether they have loaded.
        # The copy follows model_dir for itself.
        given = {name for name, version in versions.items() if version.is_given}
        models = {
            name: listed.entry.model_copy(update=pins[name]) if name in given else listed.entry
            for name in catalog.names
            if (listed := catalog.get(name)) and (name in given or not catalog.is_watched(name))
        }
        changes = {**pins[default], "served_model_name": pool.settings.names, "models": models}
        settings = pool.settings.model_copy(update=changes)
        read = stamps.noted | {name: version.opened.stamp for name, version in versions.items()}
        noted = {name: read.get(name, now) for name, now in _stamps_now(settings).items()}
        values = dict(settings) | {"models": {name: dict(entry) for name, entry in models.items()}}
        public = {name: value for name, value in values.items() if name not in SECRETS}
        return cls(json.dumps({"settings": public, "fingerprint": info.fingerprint, "stamps": noted}))

    def settings(self) -> Settings:
        """They are not validated again, which would read the environment and the working directory."""
        values = self._part("settings")
        models = {
            name: ModelEntry.model_construct(**_typed(each)) for name, each in values.pop("models").items()
        }
        return Settings.model_construct(**_typed(values), models=models)

    def stamps(self) -> Stamps:
        """Returns stamps that refuse other versions of the files. It raises if any has changed already."""
        stamps = Stamps(self._part("stamps"))
        for name, now in _stamps_now(self.settings()).items():
            stamps.check(name, now)
        return stamps

    def check(self, fingerprint: str) -> None:
        """Raises unless the default model has loaded as it did where the recipe was made."""
        if fingerprint != self._part("fingerprint"):
            raise StartupError(
                f"model {self._part('settings')['model']!r} would not give the results of the LLM that was "
                "pickled: its files have changed since, or the device or a library's version is another. "
                "Make a new LLM"
            )

    def _part(self, name: str) -> Any:
        return json.loads(self.text)[name]


def _typed(values: dict[str, Any]) -> dict[str, Any]:
    """Restores the types that JSON lacks."""
    lists = {name: tuple(each) for name, each in values.items() if isinstance(each, list)}
    sizes = {name: each for name, each in values.items() if name.endswith("_bytes") and each is not None}
    return values | lists | {name: ByteSize(each) for name, each in sizes.items()}


def _stamps_now(settings: Settings) -> dict[str, str]:
    others = {name: Stamps.of_model(settings.for_model(name)) for name in settings.models}
    return others | {EMBEDDING_MODEL: stamp(settings.embedding_model)}
