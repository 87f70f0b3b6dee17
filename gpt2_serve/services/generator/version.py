"""One version of a served model: one reading of its files, on the base that runs it. It never changes."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from gpt2_serve.engine.adapter import Adapter
from gpt2_serve.engine.engine import Engine
from gpt2_serve.errors import ModelUnavailable
from gpt2_serve.messages import ModelInfo
from gpt2_serve.services.generator.adapter_file import SavedAdapter
from gpt2_serve.services.generator.base import Base
from gpt2_serve.services.generator.load import LoadedModel, OpenedModel, describe, describe_running


class Version:
    def __init__(self, name: str, opened: OpenedModel, base: Base, saved: SavedAdapter | None) -> None:
        self.name, self.opened, self.base = name, opened.without_factors(), base
        self.saved = saved  # its factors, if it is an adapter that shares its base
        self.adapter: Adapter | None = None  # while those are in memory
        self.is_given = False  # by a program, so that its settings do not say what it is
        self.can_be_replaced = False  # so its files may be half written at any time
        self.holders = 1  # whoever made it or its name, and each request
        self.calls = 0  # of those, the calls of `LLM` that are to end on it
        self.events: Counter[str] = Counter()  # its name's, once it has served
        self.described: ModelInfo | None = None  # from its files alone
        self.info: ModelInfo | None = None  # as it last ran
        self._base_loads = 0
        self._describing = threading.Lock()

    @property
    def keeps_its_weights(self) -> bool:
        """Whether it must outlast a change to its base's files. Any other version is then read again."""
        return self.is_given or self.can_be_replaced or self.saved is not None

    @property
    def is_described(self) -> bool:
        """Whether `info` is that of its base's present engine."""
        return self.info is not None and self._base_loads == self.base.loads

    @contextmanager
    def in_call(self) -> Iterator[None]:
        """Lets it go on answering, though it is replaced meanwhile."""
        self.calls += 1
        try:
            yield
        finally:
            self.calls -= 1

    def describe(self) -> ModelInfo:
        """It may block, to hash the weights."""
        with self._describing:
            self.described = self.described or describe(self.opened)
        return self.described

    def describe_running(self) -> ModelInfo:
        """Describes it as its base's engine runs it. It may block."""
        loads, engine = self.base.loads, self._engine
        self.info, self._base_loads = describe_running(self.opened, self.describe(), engine), loads
        return self.info

    def loaded(self) -> LoadedModel:
        """Returns what a request runs on. Its base, and any adapter, must be in memory."""
        if not self.info or (self.saved and not self.adapter):  # or its base would answer for it
            raise ModelUnavailable(f"The model {self.name} is not loaded.")
        return LoadedModel(self.name, self._engine, self.adapter, self.info, self.opened)

    def load_adapter(self) -> Adapter:
        assert self.saved
        return self._engine.load_adapter(self.saved.read())

    @property
    def _engine(self) -> Engine:
        if engine := self.base.engine:
            return engine
        raise ModelUnavailable(f"The model {self.name} is closed.")
