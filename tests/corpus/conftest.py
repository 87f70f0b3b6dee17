"""Files are read and written through the command line, as a user does."""

from tests.cli.conftest import cli, save, server, tiny, tiny_score  # noqa: F401
