"""The real application over the real services, in this process."""

import asyncio
import contextlib
import socket
import threading

import httpx
import uvicorn

from gpt2_serve.api.app import build_app
from gpt2_serve.api.queue.executors import EmbedderExecutor, GeneratorExecutor
from gpt2_serve.core.runtime import LocalServices
from gpt2_serve.jobs.queue import Queue
from gpt2_serve.jobs.store.database import Database
from gpt2_serve.jobs.store.location import database_url
from gpt2_serve.services.generator.generator import Generator
from gpt2_serve.services.pipeline import Pipeline


def app_of(settings, pool, generator=None):
    """Serves the pool's default model, under the name that the settings give it."""
    models = LocalServices(settings).registry(pool, lambda _: generator or Generator(pool))
    return build_app(models, Pipeline(settings), None)


def client_of(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://server")


def cancelled_by_a_hang_up(app):
    """Cancels a request whose client leaves before its reply has ended, as Serve's proxy does."""

    async def run(scope, receive, send):
        messages, replied = asyncio.Queue(1), asyncio.Event()

        async def send_and_note(message):
            if message["type"] == "http.response.body" and not message.get("more_body"):
                replied.set()
            await send(message)

        async def listen():
            while (message := await receive())["type"] != "http.disconnect":
                await messages.put(message)
            if not replied.is_set():
                request.cancel()

        request = asyncio.create_task(app(scope, messages.get, send_and_note))
        listener = asyncio.create_task(listen())
        await asyncio.wait([request])
        listener.cancel()
        if not request.cancelled():
            request.result()

    return run


@contextlib.contextmanager
def serving(app, queue, listener=None, catalog=None):
    """Runs an application and its queue on loopback, in a thread. Yields the URL."""
    server = uvicorn.Server(
        uvicorn.Config(cancelled_by_a_hang_up(app), log_config=None, lifespan="off", timeout_keep_alive=600)
    )
    listener = listener or socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def serve():
        queue.start()
        watching = catalog and asyncio.create_task(catalog.watch())
        await server.serve([listener])
        if watching:
            watching.cancel()
        await queue.stop()

    thread = threading.Thread(target=lambda: asyncio.run(serve()))
    thread.start()
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join()


@contextlib.contextmanager
def serving_models(models, listener=None):
    """Serves every route over the models, with a real queue. Yields the URL."""
    settings = models.settings
    database = Database(database_url(settings), settings)
    queue = Queue(database, [GeneratorExecutor(models), EmbedderExecutor(models)])
    with serving(build_app(models, Pipeline(settings), queue), queue, listener, models.catalog) as url:
        yield url
    database.engine.dispose()
