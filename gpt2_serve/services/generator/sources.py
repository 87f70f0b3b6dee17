"""Knows where each of a pool's models comes from: its settings, unless it was given other weights."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from gpt2_serve.errors import StartupError
from gpt2_serve.models.spec import resolve
from gpt2_serve.models.stamps import Stamps
from gpt2_serve.services.generator.load import OpenedModel, open_model

if TYPE_CHECKING:  # it needs pydantic, and `scripts/check-gpu` runs this without
    from gpt2_serve.settings import Settings


class Sources:
    def __init__(self, stamps: Stamps | None = None) -> None:
        """With `stamps`, it notes the version of the local files that each model is opened from."""
        self._stamps = stamps
        self._given: dict[str, OpenedModel] = {}
        self._held: Counter[str] = Counter()

    def open(self, name: str, settings: "Settings") -> OpenedModel:
        if opened := self._given.get(name):
            if not opened.checkpoint.readers:
                raise StartupError("its weights came from memory, and have been lost: make a new LLM")
            opened.checkpoint.versions.check(opened.checkpoint.files)
            return opened
        if self._stamps:
            self._stamps.note(name, self._stamps.of_model(settings))
        return open_model(resolve(settings))

    def give(self, name: str, opened: OpenedModel, stamp: str = "") -> None:
        """Makes every later load read these weights, and never those that the settings name."""
        self._given[name] = opened
        if self._stamps:
            self._stamps.noted[name] = stamp

    def is_given(self, name: str) -> bool:
        return name in self._given

    def must_stay(self, name: str) -> bool:
        """Says whether a model has new weights, or is about to. Their files, if any, may be saved over."""
        return bool(self._held[name]) or name in self._given

    @contextmanager
    def holding(self, name: str) -> Iterator[None]:
        self._held[name] += 1
        try:
            yield
        finally:
            self._held[name] -= 1
