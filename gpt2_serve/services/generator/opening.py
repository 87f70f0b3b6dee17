"""The earlier path of `prefetch`, until its last importer has moved."""

from gpt2_serve.models.spec import resolve
from gpt2_serve.services.generator import load
from gpt2_serve.settings import Settings


def prefetch(settings: Settings) -> None:
    load.open_model(resolve(settings))
