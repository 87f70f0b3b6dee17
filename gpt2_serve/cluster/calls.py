"""Calls between deployments. Each has a deadline, and Ray's failures become this package's errors."""

import asyncio
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from gpt2_serve.cluster.ray_compat import actor_call_handle
from gpt2_serve.errors import Overloaded, ReplicaLost, ServeError, TimedOut, Unavailable

logger = logging.getLogger("ray.serve")

Handle = DeploymentHandle[Any]


def returning_errors(method: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    """Makes a deployment's method return a ServeError, since Ray would log a raised one as a crash."""

    @functools.wraps(method)
    async def call(*arguments: Any) -> Any:
        try:
            return await method(*arguments)
        except ServeError as error:
            return error

    return call


@asynccontextmanager
async def calling(handle: Handle, deadline_s: float) -> AsyncIterator[None]:
    name = handle.deployment_name.lower()
    try:
        async with asyncio.timeout(deadline_s):
            yield
    except TimeoutError:
        raise TimedOut(f"The {name} did not answer within {deadline_s:g} seconds.") from None
    except BackPressureError:
        raise Overloaded(f"The server is busy: the {name}'s queue is full. Try again shortly.") from None
    except RayActorError:
        raise ReplicaLost(f"A replica of the {name} died. Try again shortly.") from None
    except DeploymentUnavailableError:
        raise Unavailable(f"The {name} is not available. Try again shortly.") from None


class Method:
    """Calls one method of another deployment, and raises any ServeError that it returns.

    Only a method that is safe to repeat may have `retries`, for when its replica dies. `allow_grpc` makes the
    calls cheaper on a local cluster, but Serve then repeats one whose replica dies until its deadline.
    """

    def __init__(
        self, handle: Handle, name: str, deadline_s: float, retries: int = 0, allow_grpc: bool = False
    ) -> None:
        self._handle = handle.options(method_name=name) if allow_grpc else actor_call_handle(handle, name)
        self._deadline_s = deadline_s
        self._retries = retries

    async def __call__(self, *arguments: Any) -> Any:
        for _ in range(self._retries):
            try:
                return await self._once(arguments)
            except ReplicaLost:
                logger.warning(f"A call is retried, since its {self._handle.deployment_name} replica died")
        return await self._once(arguments)

    async def _once(self, arguments: tuple[Any, ...]) -> Any:
        async with calling(self._handle, self._deadline_s):
            response: Any = self._handle.remote(*arguments)
            try:
                result = await response
            except asyncio.CancelledError:
                response.cancel()
                raise
        if isinstance(result, ServeError):
            raise result
        return result
