"""Changes an `LLM`'s models: adds one, removes one, or gives one new weights.

All reading is done on the caller's thread, and whatever can fail does so while the old version serves.
"""

import asyncio
import os
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

from gpt2_serve.core.runtime import Runtime, local_settings
from gpt2_serve.errors import InvalidRequest, ModelUnavailable, StartupError, quote
from gpt2_serve.machine.shortage import naming_shortages
from gpt2_serve.models.model_files import IN_MEMORY
from gpt2_serve.services.generator.given import objects_in, open_given, open_replacement
from gpt2_serve.services.generator.model_pool import ModelPool
from gpt2_serve.services.generator.residency import Use
from gpt2_serve.services.generator.version import Version
from gpt2_serve.settings import ModelEntry

Result = TypeVar("Result")

LEAVING_POLL_S = 0.001  # while a swap waits for cancelled requests to leave
REVISIONS = ("revision", "base_revision", "tokenizer_revision")


@naming_shortages()
def add_model(runtime: Runtime, name: str, source: Any, options: Mapping[str, Any]) -> None:
    """Returns once the name is served. `options` are those of an entry of `models`, and `config`."""
    pool, catalog, keywords = runtime.pool, runtime.services.catalog, {**options, "model": source}
    objects = objects_in(keywords)
    entry = _entry(runtime, name, keywords | dict.fromkeys(objects, IN_MEMORY))
    settings = runtime.settings.for_entry(name, entry)
    model, tokenizer = objects.get("model"), objects.get("tokenizer")
    opened = open_given(settings, model, tokenizer, options.get("config"), pool.sources.known)
    entry = entry.model_copy(update={key: opened.pins[key] for key in REVISIONS if opened.pins.get(key)})

    async def serve() -> None:
        await pool.bases.check(version)
        catalog.add(name, entry)
        pool.sources.forget(name)
        pool.serve(version)

    version = pool.bases.version_of(name, settings, opened)
    version.is_given, version.can_be_replaced = bool(objects), True
    try:
        _run(runtime, serve)
    finally:
        opened.weights.forget_memory()
        runtime.call_soon(pool.bases.let_go, version)


def remove_model(runtime: Runtime, name: str) -> None:
    catalog = runtime.services.catalog

    async def remove() -> None:
        if (served := catalog.served_name(name)) in runtime.settings.names:
            raise InvalidRequest(f"{quote(name)} is the default model, which cannot be removed.", "model")
        if catalog.is_watched(served):
            raise InvalidRequest(f"{quote(name)} is in model_dir: remove it from that folder.", "model")
        catalog.remove(served)

    runtime.run(remove)


@contextmanager
def staged_weights(
    runtime: Runtime, weights: Any, model: str | None = None, config: Any = None
) -> Iterator[Callable[[], None]]:
    """Stages a module, a state dict or a saved model, and gives the call that makes `model` serve it.

    Calls may go on while it stages, but none may be in progress at the commit. With no commit, or after a
    StartupError, the old weights go on serving. They are written over only if no other model has them.
    """
    flows, pool = runtime.flows(model), runtime.pool
    held = ExitStack()  # which is closed on the loop
    with ExitStack() as stack:
        stack.callback(runtime.call_soon, held.close)
        with naming_shortages():
            old = _run(runtime, _hold_loaded, pool, flows.name, held)
            opened = open_replacement(old.opened, weights, config, flows.settings, pool.sources.known)
            stack.callback(opened.weights.forget_memory)
            in_place = stack.enter_context(pool.bases.taking(old, opened))
            new = in_place or pool.bases.version_of(flows.name, flows.settings, opened)
            new.is_given = True
            held.callback(pool.bases.let_go, new)
            if in_place:
                swap = stack.enter_context(old.base.staging(opened.weights))
                new.describe_running()
                commit = partial(_swap, pool, old, new, swap, held)
            else:
                _run(runtime, pool.bases.check, new)
                commit = partial(_serve, pool, old, new)
            opened.weights.forget_memory()
        yield partial(_run, runtime, commit)


async def _hold_loaded(pool: ModelPool, name: str, held: ExitStack) -> Version:
    """Returns a name's version, whose engine is not closed until `held` is."""
    version = await pool.hold(name, loaded=True)
    held.callback(pool.bases.let_go, version)
    held.enter_context(version.base.holding())
    return version


def _check_current(pool: ModelPool, old: Version) -> None:
    if pool.served(old.name).version is not old:
        raise StartupError(f"{quote(old.name)} was replaced or removed while its new weights were loading")


async def _serve(pool: ModelPool, old: Version, new: Version) -> None:
    _check_current(pool, old)
    pool.serve(new)


async def _swap(
    pool: ModelPool, old: Version, new: Version, swap: Callable[[], None], held: ExitStack
) -> None:
    while True:
        await pool.bases.enter(old, Use())
        try:
            _check_current(pool, old)
            # Only `held`, this and its name have it, and no request can start before the next await.
            if old.holders == 3:
                swap()
                pool.serve(new)
                held.close()
                return
        finally:
            pool.bases.leave(old, Use())
        await asyncio.sleep(LEAVING_POLL_S)


def _run(runtime: Runtime, work: Callable[..., Coroutine[Any, Any, Result]], *arguments: Any) -> Result:
    try:
        return runtime.run(work, *arguments)
    except ModelUnavailable as error:
        raise StartupError(str(error)) from None


def _entry(runtime: Runtime, name: str, keywords: Mapping[str, Any]) -> ModelEntry:
    """Checks a name and its options as the setting `models` does."""
    if not isinstance(name, str):
        raise InvalidRequest(f"A model's name is a string, not {quote(name)}.", "model")
    if name in (names := runtime.settings.names):
        raise StartupError(f"{quote(name)} is the default model: call load_weights to change it")
    paths = {key: os.fspath(each) for key, each in keywords.items() if isinstance(each, os.PathLike)}
    entry = {key: each for key, each in {**keywords, **paths}.items() if key != "config"}
    return local_settings({"served_model_name": names, "models": {name: entry}}).models[name]
