"""The middleware that runs in Serve's HTTP proxy."""

from starlette.middleware import Middleware

from gpt2_serve.cluster import ray_compat
from gpt2_serve.cluster.proxy_bodies import AttachSmallBodies, ConfirmReplies, PaceBodies
from gpt2_serve.cluster.proxy_limits import ApplyStallTimeout, DropOddSteeringHeaders, bound_request_heads


def middleware() -> list[Middleware]:
    """Returns the proxy's middleware. A Serve config names this function in the controller's environment."""
    bound_request_heads()
    # The last is outermost. None after ApplyStallTimeout may wrap `send`, by which that finds the socket.
    layers = [Middleware(ConfirmReplies), Middleware(ApplyStallTimeout), Middleware(PaceBodies)]
    if ray_compat.enabled():  # only a patched ingress reads an attached body
        layers.append(Middleware(AttachSmallBodies))
    return [*layers, Middleware(DropOddSteeringHeaders)]
