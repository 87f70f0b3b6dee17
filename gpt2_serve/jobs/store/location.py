"""Turns the `database_url` setting into the URL that is opened. No message here shows the setting."""

import importlib.util
import os

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from gpt2_serve.errors import StartupError
from gpt2_serve.machine.home import expand_home, xdg_folder
from gpt2_serve.settings import Settings

POSTGRESQL_SCHEMES = ("postgresql", "postgres", "postgresql+psycopg")


def database_url(settings: Settings) -> URL:
    if settings.database_url is None:
        return URL.create("sqlite", database=str(xdg_folder("XDG_DATA_HOME") / "gpt2-serve/queue.db"))
    given = settings.database_url.get_secret_value().strip()
    try:
        url = make_url(given)
    except (ArgumentError, ValueError):
        raise _invalid("should be sqlite:///PATH or postgresql://USER:PASSWORD@HOST/DATABASE") from None
    if url.drivername == "sqlite":
        return _sqlite(url)
    if url.drivername not in POSTGRESQL_SCHEMES:
        raise _invalid("should start with sqlite:// or postgresql://")
    if given.count("@") > 1:  # the rest of the password would be taken for the host, and logged
        raise _invalid("should have %40 in place of an @ in its user name or password")
    if not importlib.util.find_spec("psycopg"):
        raise _invalid(
            "names PostgreSQL, which needs the postgres extra: in a clone, pip install '.[postgres]'"
        )
    return url.set(drivername="postgresql+psycopg")


def _sqlite(url: URL) -> URL:
    path = url.database
    if not path or path == ":memory:" or url.host or url.query:
        raise _invalid("should name a file and no more, as sqlite:////var/lib/gpt2-serve/queue.db does")
    return url.set(database=os.path.abspath(expand_home(path)))


def _invalid(problem: str) -> StartupError:
    return StartupError(f"invalid setting database_url: {problem}")
