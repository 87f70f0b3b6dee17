"""Remembers the bases that adapters name, so that a thousand adapters find and read theirs once."""

import os
from collections.abc import Hashable
from dataclasses import replace

from gpt2_serve.errors import StartupError
from gpt2_serve.models import model_files
from gpt2_serve.models.checkpoint import read_checkpoint
from gpt2_serve.models.file_versions import FileVersions
from gpt2_serve.models.memo import Memo
from gpt2_serve.models.saved_model import SavedModel, locate
from gpt2_serve.models.weights import Weights

KEPT_HUB_MODELS = 256


class KnownBases:
    """A branch on the hub keeps the commit that it first named. Local files are read again if they change."""

    def __init__(self) -> None:
        self._on_hub: Memo[SavedModel] = Memo(KEPT_HUB_MODELS)  # by commit, and by name and revision
        self._weights: Memo[Weights] = Memo()

    def locate(self, source: str, revision: str | None, role: str, versions: FileVersions) -> SavedModel:
        """As `saved_model.locate`. A commit is found under any of its repository's names."""
        if not model_files.is_on_hub(source):
            return locate(source, revision, role, versions)

        def by_commit() -> SavedModel:
            from gpt2_serve.models import hub

            with model_files.hub_errors(source, revision, role):
                commit = hub.resolve(source, revision)
            return self._on_hub.get(commit, lambda: locate(source, commit, role))

        return self._on_hub.get((source, revision), by_commit)

    def weights(self, base: SavedModel, max_model_len: int | None) -> Weights:
        def read() -> Weights:
            alone = replace(base, versions=FileVersions())  # of no adapter's files
            return Weights(read_checkpoint(alone, max_model_len))

        return self._weights.get(_key(base, max_model_len), read, _is_unchanged)

    def note(self, model: SavedModel, revision: str | None) -> None:
        """Takes a whole model that has been found, since adapters may name it."""
        for key in ((model.source, revision), model.commit) if model.commit else ():
            self._on_hub.get(key, lambda: model)

    def note_weights(self, model: SavedModel, max_model_len: int | None, weights: Weights) -> None:
        self._weights.put(_key(model, max_model_len), weights)


def _key(model: SavedModel, max_model_len: int | None) -> Hashable:
    files = model.commit or (os.path.realpath(model.folder), *(path.name for path in model.weights))
    return files, model.file and model.file.name, max_model_len


def _is_unchanged(weights: Weights) -> bool:
    try:
        weights.checkpoint.versions.check()
    except StartupError:
        return False
    return True
