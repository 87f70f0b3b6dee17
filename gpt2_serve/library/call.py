"""One call of `LLM`, whose many requests to a model all run on the version that the first of them found."""

from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

from gpt2_serve.core.registry import Flows
from gpt2_serve.core.runtime import Runtime
from gpt2_serve.errors import ModelChanged
from gpt2_serve.library.calls import followed
from gpt2_serve.services.generator.model_pool import ModelPool


class Call:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._flows: dict[str | None, Flows] = {}  # by the name that was asked for, and by its own
        self._held = ExitStack()  # which belongs to the loop
        self._has_asked = False

    def flows(self, model: str | None) -> Flows:
        """Loads the model if need be. The default changes only between calls, so it need not be held."""
        if model not in self._flows:
            runtime = self.runtime
            if model is None or model in runtime.settings.names:
                self._flows[model] = runtime.flows()
            else:
                self._has_asked = True
                work = followed(runtime.submit(self._hold, runtime.pool, model))
                try:
                    work.result()
                finally:
                    work.cancel()
        return self._flows[model]

    def end(self) -> None:
        if self._has_asked:
            self.runtime.call_soon(self._held.close)

    def prolong(self, work: Future[Any]) -> None:
        """Keeps the versions until this work ends too."""
        held, self._held = self._held, ExitStack()
        work.add_done_callback(lambda _: self.runtime.call_soon(held.close))

    async def _hold(self, pool: ModelPool, model: str) -> None:
        async def hold(flows: Flows) -> Flows:
            if flows.name not in self._flows:
                with ExitStack() as held:
                    version = await pool.hold(flows.name)
                    held.callback(pool.bases.let_go, version)
                    held.enter_context(version.in_call())
                    if await flows.generator.info() is not version.info:
                        raise ModelChanged(f"The model {flows.name} keeps changing. Try again.")
                    self._held.push(held.pop_all())
            return self._flows.setdefault(flows.name, flows)

        self._flows[model] = await self.runtime.models.run(model, hold)
