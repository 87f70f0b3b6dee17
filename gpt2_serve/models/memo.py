"""Lets threads share what is slow to make, for as long as anything holds it."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

Value = TypeVar("Value")


class Memo(Generic[Value]):
    def __init__(self, kept: int = 0) -> None:
        """It holds so many of the latest values itself."""
        self._values: WeakValueDictionary[Hashable, Value] = WeakValueDictionary()
        self._making: WeakValueDictionary[Hashable, threading.Lock] = WeakValueDictionary()
        self._latest: deque[Value] = deque(maxlen=kept)
        self._looking_up = threading.Lock()

    def get(
        self, key: Hashable, make: Callable[[], Value], is_good: Callable[[Value], bool] = lambda _: True
    ) -> Value:
        """A thread waits only for another that makes the same value. A failure is not remembered."""
        with self._looking_up:
            making = self._making.setdefault(key, threading.Lock())
        with making:
            value = self._values.get(key)
            if value is None or not is_good(value):
                self.put(key, value := make())
            return value

    def put(self, key: Hashable, value: Value) -> None:
        self._values[key] = value
        self._latest.append(value)
