"""Calls between deployments. Each has a deadline, and Ray's failures become this package's errors."""

import asyncio
import functools
import inspect
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from gpt2_serve.cluster.ray_compat import actor_call_handle
from gpt2_serve.errors import Overloaded, ReplicaLost, ServeError, TimedOut, Unavailable

logger = logging.getLogger("ray.serve")

Handle = DeploymentHandle[Any]
Deployment = TypeVar("Deployment")


def returning_errors(method: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    """Makes a deployment's method return a ServeError, since Ray would log a raised one as a crash."""

    @functools.wraps(method)
    async def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return await method(*arguments, **keywords)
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
    calls cheaper on a local cluster, but Serve may then repeat one by itself, if its replica dies.
    """

    def __init__(
        self, handle: Handle, name: str, deadline_s: float, retries: int = 0, allow_grpc: bool = False
    ) -> None:
        self._handle = handle.options(method_name=name) if allow_grpc else actor_call_handle(handle, name)
        self._deadline_s = deadline_s
        self._retries = retries

    async def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        for _ in range(self._retries):
            try:
                return await self._once(arguments, keywords)
            except ReplicaLost:
                logger.warning(f"A call is retried, since its {self._handle.deployment_name} replica died")
        return await self._once(arguments, keywords)

    async def _once(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        async with calling(self._handle, self._deadline_s):
            response: Any = self._handle.remote(*arguments, **keywords)
            try:
                result = await response
            except asyncio.CancelledError:
                response.cancel()
                raise
        if isinstance(result, ServeError):
            raise result
        return result


class RemoteService:
    """Stands in for a service that is in another deployment. Cast it to the service's protocol.

    `connect` takes a method's name, and returns the function that calls it.
    """

    def __init__(self, connect: Callable[[str], Callable[..., Awaitable[Any]]]) -> None:
        self._connect = functools.cache(connect)

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._connect(name)


def forwarding(protocol: type) -> Callable[[type[Deployment]], type[Deployment]]:
    """Gives a deployment a protocol's coroutine methods, which call what its own `service` returns.

    Each call's first argument is for `service`, and says which model's is wanted.
    """

    def forward(name: str) -> Callable[..., Awaitable[Any]]:
        async def call(self: Any, which: Any = None, *arguments: Any, **keywords: Any) -> Any:
            return await getattr(await self.service(which), name)(*arguments, **keywords)

        call.__name__ = name
        return returning_errors(call)

    def extend(deployment: type[Deployment]) -> type[Deployment]:
        for name, _ in inspect.getmembers(protocol, inspect.iscoroutinefunction):
            setattr(deployment, name, forward(name))
        return deployment

    return extend
