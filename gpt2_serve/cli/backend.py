"""Chooses what answers a command's requests: a server, or with `--local` this process."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import typer

from gpt2_serve.cli.errors import Misuse

T = TypeVar("T")
Watch = Callable[[Any], None]  # it is shown a reply, or an event of a stream, before its text is


class Backend(Protocol):
    def post(self, path: str, body: dict[str, Any], read: Callable[[Any], T], patience_s: float = 0) -> T:
        """Sends a body to a route, and returns what `read` makes of the reply.

        The reply has a `system_fingerprint`. That of /embed has its `vectors` beside it.
        """

    def fingerprint(self, model: str | None, embeds: bool, patience_s: float = 0) -> str:
        """Loads a model if need be. With no name, it is the embedding model or the default GPT-2."""

    def stream(self, path: str, body: dict[str, Any], watch: Watch) -> Iterator[str]:
        """Yields the pieces of one completion, or of one chat reply."""

    def batch_rows(self) -> int:
        """Returns how many sequences the generators take at once, as far as that is known."""


@dataclass(frozen=True)
class Target:
    """The options that say where a command runs."""

    context: typer.Context
    local: bool
    model: str | None
    url: str
    api_key: str | None
    settings: dict[str, Any]  # that the flags give to `--local` or `--ray`
    ray: str | None  # the cluster's address, or "local"

    @property
    def fields(self) -> dict[str, str]:
        """What each request to a server says of the model."""
        return {} if self.local or self.ray is not None or self.model is None else {"model": self.model}

    def check(self) -> None:
        if self.local and self.ray is not None:
            raise Misuse("--local runs in this process, and --ray on Ray. Choose one.")
        if self.local or self.ray is not None:
            self._refuse(
                ("url", "api_key"),
                f"is for a server, and does not go with {'--local' if self.local else '--ray'}.",
            )
        else:
            names = tuple(name for name in self.settings if name != "model")
            self._refuse(names, "needs --local or --ray. A server has its own.")

    def open(self) -> AbstractContextManager[Backend]:
        self.check()
        if self.local:
            from gpt2_serve.cli.local import LocalBackend

            return LocalBackend(self.settings)

        from gpt2_serve.cli.client import Server

        return Server(self.url, self.api_key)

    def _refuse(self, names: tuple[str, ...], reason: str) -> None:
        for name in names:
            source = self.context.get_parameter_source(name)
            if source is not None and source.name == "COMMANDLINE":
                raise Misuse(f"--{name.replace('_', '-')} {reason}")
