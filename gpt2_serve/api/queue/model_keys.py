"""Names the GPT-2s that queued work was accepted for, and finds them among those that are served now.

Work is stored under a key: "generator:", and then for each model the digest of its files. On a server of
several, "=" and any name that was asked for follow, and commas part the models of a batch's lines.
A digest is not the fingerprint, since the next release, or another device, may finish the work.
"""

import contextlib
import math
import time
from collections.abc import Iterable

from gpt2_serve.core.registry import Flows, Registry
from gpt2_serve.errors import ModelNotFound, ModelUnavailable, check_limit, quote
from gpt2_serve.jobs.records import NotServed
from gpt2_serve.messages import ModelInfo
from gpt2_serve.services.single_flight import SingleFlight

KIND = "generator:"
DEFAULT = ""  # the name of work that names no model, or that a server of one model accepted
MAX_BATCH_MODELS = 16  # so that a key fits in the database's index
# A model that has not been loaded is opened to be hashed, so its digest is kept for a while.
NAMED_LIFETIME_S, OTHER_LIFETIME_S = 60, 3600


async def key_for(models: Registry, asked: Iterable[str | None]) -> str:
    """Returns the key for requests that name these models. A name that is not served fails when it runs."""
    chosen: dict[str, Flows] = {}
    for name in asked:
        with contextlib.suppress(ModelNotFound):
            flows = models.resolve(name)
            chosen[name if name and models.settings.models else DEFAULT] = flows
    check_limit("The number of models in the file", len(chosen), MAX_BATCH_MODELS, "input_file_id")
    parts = []
    for name, flows in sorted((chosen or {DEFAULT: models.default}).items()):
        digest = (await flows.generator.describe()).model_digest
        parts.append(f"{digest}={name}" if name else digest)
    return KIND + ",".join(parts)


def digests_in(key: str) -> dict[str, str]:
    """Returns each model's digest, by the name that it was accepted under."""
    parts = (part.partition("=") for part in key.removeprefix(KIND).split(","))
    return {name: digest for digest, _, name in parts}


class ModelFinder:
    def __init__(self, models: Registry) -> None:
        self._models = models
        self._digests: dict[str, tuple[float, str | None]] = {}  # by name, each with when it was found
        self._hashing: SingleFlight[ModelInfo] = SingleFlight()

    async def find(self, name: str, digest: str) -> Flows | None:
        """Returns the model of that name if it has those files, or else any that has, or else None.

        One that has the name, but cannot be loaded, is a last resort: the work then fails with the cause.
        """
        broken = None
        with contextlib.suppress(ModelNotFound):
            named = self._models.resolve(name or None)
            found = await self._digest_of(named, NAMED_LIFETIME_S)
            if found == digest:
                return named
            broken = None if found else named
        for other in map(self._models.resolve, self._models.settings.model_names):
            if await self._digest_of(other, OTHER_LIFETIME_S) == digest:
                return other
        return broken

    async def for_request(self, key: str, asked: str | None, is_line: bool) -> tuple[Flows | None, str]:
        """Returns the model for one request, and the digest that it must have."""
        digests = digests_in(key)
        name = (asked if asked and asked in digests else DEFAULT) if is_line else next(iter(digests))
        unknown = ModelNotFound(f"The model {quote(asked)} was not served when the batch was made.", "model")
        if name not in digests:
            raise unknown
        flows = await self.find(name, digests[name])
        if flows and name == DEFAULT and self._models.resolve(asked) not in (flows, self._models.default):
            raise unknown
        return flows, digests[name]

    def absence(self, name: str) -> NotServed:
        """Says why `find` has found nothing."""
        try:
            self._models.resolve(name or None)
        except ModelNotFound:
            return NotServed(f"The model {quote(name)} has been removed")
        return NotServed(f"The model {quote(name)} has changed" if name else "The default model has changed")

    def forget(self, flows: Flows) -> None:
        self._digests.pop(flows.name, None)

    async def _digest_of(self, flows: Flows, lifetime_s: float) -> str | None:
        """Returns None for a model that cannot be opened."""
        if flows is self._models.default:  # which has been loaded
            return (await flows.generator.describe()).model_digest
        found_at, digest = self._digests.get(flows.name, (-math.inf, None))
        if time.monotonic() > found_at + (lifetime_s if digest else NAMED_LIFETIME_S):
            digest = None
            with contextlib.suppress(ModelUnavailable):
                digest = (await self._hashing.run(flows.name, flows.generator.describe)).model_digest
            self._digests[flows.name] = time.monotonic(), digest
        return digest
