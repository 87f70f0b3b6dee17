"""Joins the services in one process."""

from gpt2_serve.flows.flows import Flows
from gpt2_serve.services.cache import Cache
from gpt2_serve.services.embedder import Embedder
from gpt2_serve.services.generator.generator import Generator
from gpt2_serve.services.tokenizer import Tokenizer
from gpt2_serve.settings import Settings


def local_flows(settings: Settings, generator: Generator) -> Flows:
    """Returns the flows over a loaded generator, with new services for the rest."""
    return Flows(
        settings, Tokenizer(generator.thread.vocabulary), generator, Cache(settings), Embedder(settings)
    )
