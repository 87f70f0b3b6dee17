"""Does slow work for the event loop, on a thread that nothing waits for, since a download may never end."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

Result = TypeVar("Result")


def in_background(work: Callable[[], Result]) -> asyncio.Future[Result]:
    """Starts the work. Cancelling the future does not stop it."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[Result] = loop.create_future()

    def settle(give: Callable[[Any], None], outcome: object) -> None:
        if not future.cancelled():
            give(outcome)

    def report(give: Callable[[Any], None], outcome: object) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(settle, give, outcome)

    def run() -> None:
        try:
            report(future.set_result, work())
        except Exception as error:
            report(future.set_exception, error)

    try:
        threading.Thread(target=run, name="models", daemon=True).start()
    except RuntimeError as error:  # the system has no more threads
        future.set_exception(error)
    return future
