from contextlib import ExitStack, closing

import pytest

from tests.checkpoints.runtimes import start
from tests.models import tiny_model


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A tiny model as `save_pretrained` writes it, and its folder. Neither may be changed."""
    model, folder = tiny_model(vocab_size=20, n_embd=12, n_positions=16), tmp_path_factory.mktemp("base")
    model.save_pretrained(folder)
    return model, folder


@pytest.fixture
def started():
    """Starts runtimes, and closes them after the test."""
    with ExitStack() as stack:
        yield lambda model, **settings: stack.enter_context(closing(start(model, **settings)))
