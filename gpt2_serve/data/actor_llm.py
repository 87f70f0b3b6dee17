"""Makes an actor's LLM from a constructor's keywords, and from the resources that Ray gave the actor."""

import weakref
from collections.abc import Mapping
from typing import Any

from gpt2_serve.cluster.actor_settings import actor_settings
from gpt2_serve.core.caller import Caller
from gpt2_serve.core.flows.validation import CompletionRequest
from gpt2_serve.core.in_process.runtime import Runtime, local_settings
from gpt2_serve.errors import InvalidRequest, StartupError
from gpt2_serve.llm import LLM
from gpt2_serve.settings import Settings

# Arguments of the LLM's methods that the batch stands in for.
INPUTS = ("prompt", "input", "inputs", "words")


class ActorLLM(LLM):
    """An LLM that loads its GPT-2 at the first use, since an actor that embeds may never need one."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._runtime = Runtime(local_settings(_within_resources(settings)))
        weakref.finalize(self, self._runtime.begin_closing)

    @property
    def model_name(self) -> str:
        return self._runtime.settings.names[0]

    def check_generation(self, options: dict[str, Any]) -> CompletionRequest:
        """Raises if no prompt could be continued with these options. It generates nothing."""
        flows, request = self._completion_request(options | {"prompt": [0]})  # the shortest
        return self._runtime.run(flows.complete.start, request, Caller()).request


def split_keywords(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the settings, and the rest, which are options. None stands for the default in both."""
    given = {name: value for name, value in keywords.items() if value is not None and name != "progress"}
    for name in given.keys() & INPUTS:
        raise InvalidRequest(f"{name} comes from the batch. Name its column with column.", name)
    settings = {name: given.pop(name) for name in list(given) if name in Settings.model_fields}
    return settings, given


def _within_resources(settings: Mapping[str, Any]) -> dict[str, Any]:
    implied = actor_settings()
    if not implied:
        return dict(settings)
    device = local_settings({"device": settings.get("device", "auto")}).device
    if device == "auto":
        return implied | dict(settings) | {"device": implied["device"]}
    if device == "cpu":
        return implied | {"gpus_per_embedder": 0} | dict(settings)
    if implied["device"] == "cpu":
        raise StartupError(
            f"device is {device}, but Ray gave this actor no GPU: pass num_gpus to map_batches"
        )
    return implied | dict(settings)
