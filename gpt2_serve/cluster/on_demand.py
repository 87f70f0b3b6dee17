"""What the Embedder and the Pipeline share: scaling from zero, and calls that never wait without end."""

import time
from collections.abc import Awaitable, Callable
from typing import Any

import ray
from ray import serve

from gpt2_serve.cluster.calls import Handle, Method
from gpt2_serve.cluster.options import COMMON, DRAIN_S, actor_options, on_kuberay, scaling
from gpt2_serve.errors import ModelUnavailable, StartupError, Unavailable
from gpt2_serve.services.single_flight import SingleFlight
from gpt2_serve.settings import Settings

MAX_BATCH_SIZE = 64  # chunks of requests
MAX_ONGOING = 256  # requests in one replica
MAX_QUEUED = 256  # and those that wait for one, in each caller
AWAKE_S = 60  # well under the idle time after which the last replica stops


def has_gpu() -> bool:
    """Returns whether Ray gave this replica a share of a GPU."""
    return bool(ray.get_runtime_context().get_assigned_resources().get("GPU"))


def from_zero(kind: type, settings: Settings, most_replicas: int, gpu_setting: str) -> serve.Application:
    """Binds a deployment that scales from zero. The setting `gpu_setting` has its share of a GPU."""
    share: float = getattr(settings, gpu_setting)
    if share and not on_kuberay():
        most_replicas = min(most_replicas, _replicas_that_fit(settings, share, gpu_setting))
    return serve.deployment(
        kind,
        **COMMON,
        ray_actor_options=actor_options(num_gpus=share),
        max_ongoing_requests=MAX_ONGOING,
        max_queued_requests=MAX_QUEUED,
        autoscaling_config=scaling(0, most_replicas, target=32) | {"initial_replicas": 0},
        graceful_shutdown_timeout_s=DRAIN_S,
    ).bind(settings)


def _replicas_that_fit(settings: Settings, share: float, gpu_setting: str) -> int:
    gpus = sum(node["Resources"].get("GPU", 0) for node in ray.nodes() if node["Alive"])
    if not gpus:
        raise StartupError(f"{gpu_setting} is {share:g}, but Ray finds no GPU")
    on_gpu = settings.device in ("auto", "cuda")
    taken = settings.gpus_per_replica * max(settings.min_replicas, 1) if on_gpu else 0
    fits = int((gpus - taken) / share + 1e-6)
    if fits < 1:
        raise StartupError(
            f"{gpu_setting} is {share:g}, but the generator takes {taken:g} of {gpus:g} GPUs: "
            "set gpus_per_replica lower"
        )
    return fits


class OnDemandClient:
    """Calls a deployment that may have no replica. Each of its methods is safe to repeat.

    Loading and work may take `work_timeout_s`. A replica that cannot be placed should not take so long to
    notice, so after a silence one is first asked only to answer.
    """

    def __init__(self, handle: Handle, settings: Settings, name: str) -> None:
        self._handle = handle
        self._settings = settings
        self._name = name
        self._ping = Method(handle, "ping", settings.call_timeout_s, settings.max_retries)
        self._pings: SingleFlight[None] = SingleFlight()
        self._awake_until = 0.0

    def method(self, name: str) -> Callable[..., Awaitable[Any]]:
        method = Method(self._handle, name, self._settings.work_timeout_s, self._settings.max_retries)

        async def call(*arguments: Any) -> Any:
            if time.monotonic() > self._awake_until:
                await self._pings.run(None, self._wake)
            result = await method(*arguments)
            self._awake_until = time.monotonic() + AWAKE_S
            return result

        return call

    async def _wake(self) -> None:
        try:
            await self._ping()
        except Unavailable as error:
            raise ModelUnavailable(
                f"{self._name} has no replica, and the cluster may lack room for one. {error}"
            ) from None
