"""The real application over the real services, in this process."""

import httpx

from gpt2_serve.api.app import build_app
from gpt2_serve.services.local import local_flows
from gpt2_serve.services.pipeline import Pipeline


def app_of(settings, generator):
    return build_app(local_flows(settings, generator), Pipeline(settings), None)


def client_of(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://server")
