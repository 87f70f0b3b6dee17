"""Opens each of a pool's models from its settings. What they have in common is read once."""

import os
from typing import TYPE_CHECKING

from gpt2_serve.models.model_dir import wait_until_written
from gpt2_serve.models.spec import resolve
from gpt2_serve.models.stamps import Stamps
from gpt2_serve.models.weight_files import check_filled
from gpt2_serve.services.generator.load import Known, OpenedModel, open_model

if TYPE_CHECKING:  # it needs pydantic, and `scripts/check-gpu` runs this without
    from gpt2_serve.settings import Settings


class Sources:
    def __init__(self, stamps: Stamps | None = None) -> None:
        """With `stamps`, it notes the version of the local files that each model is opened from."""
        self._stamps, self.known = stamps, Known()

    def open(self, name: str, settings: "Settings") -> OpenedModel:
        """Any thread may call it."""
        if is_watched := os.path.dirname(settings.model) == settings.model_dir:
            wait_until_written(settings.model)
        stamp = ""
        if self._stamps:
            self._stamps.check(name, stamp := Stamps.of_model(settings))
        opened = open_model(spec := resolve(settings, self.known.bases), known=self.known)
        for path in spec.model.weights if is_watched else ():
            check_filled(path)
        return opened._replace(stamp=stamp)

    def forget(self, name: str) -> None:
        """Lets a name mean other files than it did when it was pickled."""
        if self._stamps:
            self._stamps.forget(name)
