"""/health: whether this server can take a request."""

import asyncio
from contextlib import suppress

from fastapi import APIRouter
from fastapi.responses import JSONResponse

from gpt2_serve import __version__
from gpt2_serve.core.registry import Registry
from gpt2_serve.errors import ServeError

DEADLINE_S = 5.0


def health_routes(models: Registry) -> APIRouter:
    router = APIRouter(tags=["Server"])
    generator = models.generator(models.default_name)

    @router.head("/health", include_in_schema=False)
    @router.get(
        "/health", responses={503: {"description": "No generator is ready, or the server is stopping."}}
    )
    async def health() -> JSONResponse:
        """200 when a generator is ready.

        `batch_invariant` says whether a result has the same bits in any batch. `batch_rows` is how many
        sequences the running generators take at once, all together.
        """
        info = None
        with suppress(ServeError, TimeoutError):
            async with asyncio.timeout(DEADLINE_S):
                if replicas := await generator.num_replicas():
                    info = await generator.info()
        if not info:
            return JSONResponse({"status": "unavailable"}, 503)
        return JSONResponse(
            {
                "status": "ok",
                "model": models.default_name,
                "device": info.device,
                "kernels": info.kernels,
                "cuda_graphs": info.cuda_graphs,
                "overlap": info.overlap,
                "precision": info.precision,
                "batch_invariant": info.batch_invariant,
                "batch_rows": replicas * info.max_rows,
                "system_fingerprint": info.fingerprint,
                "version": __version__,
            }
        )

    return router
