"""Another HOME, and none."""

import os
import pwd
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest

from gpt2_serve import StartupError
from gpt2_serve.cli.terminal import exit_status
from gpt2_serve.cluster.private_home import USERS_FILES, isolate
from gpt2_serve.jobs.store.location import database_url
from gpt2_serve.machine import home
from gpt2_serve.machine.home import cache_folder
from gpt2_serve.settings import load_settings

NO_ACCOUNT = """
import pwd, sys
pwd.getpwuid = {}.__getitem__
from gpt2_serve import LLM
print(LLM(sys.argv[1], kernels="reference").score("The cat")[0].num_tokens)
"""


@pytest.fixture(autouse=True)
def plain_environment(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with patch.dict(os.environ, TMPDIR=str(tmp_path)):
        for name in ("HOME", "HF_HOME", *home.XDG_FOLDERS, *USERS_FILES):
            os.environ.pop(name, None)
        yield


def test_rays_private_home_hides_none_of_the_users_files(tmp_path):
    for name in (".pgpass", ".pg_service.conf", ".postgresql/root.crt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    os.environ.update(HOME=str(tmp_path), HF_HOME="~/hub", PGSERVICEFILE="/etc/services.conf")
    assert isolate() == isolate() == Path.home() != tmp_path
    settings = load_settings({"model": "~/model", "database_url": "sqlite:///~/queue.db"})
    found = settings.model, database_url(settings).database, os.environ["HF_HOME"]
    assert found == tuple(f"{tmp_path}/{name}" for name in ("model", "queue.db", "hub"))
    assert {name: os.environ[name] for name in USERS_FILES if name in os.environ} == {
        "PGPASSFILE": f"{tmp_path}/.pgpass",
        "PGSERVICEFILE": "/etc/services.conf",
        "PGSSLROOTCERT": f"{tmp_path}/.postgresql/root.crt",
    }


def test_a_user_with_no_account_and_no_home_can_score(tiny_folder, tmp_path):
    assert subprocess.check_output([sys.executable, "-c", NO_ACCOUNT, tiny_folder]) == b"2\n"
    assert any(tmp_path.glob("gpt2-serve-*/.cache/gpt2-serve/tokenizers/*"))


def test_a_home_that_cannot_be_written_has_a_stand_in_for_all_but_the_queue(tmp_path, monkeypatch):
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    os.environ["HOME"] = os.devnull  # since root can write to any folder
    stand_in = tmp_path / f"gpt2-serve-{os.getuid()}"
    assert isolate().is_relative_to(stand_in)
    assert Path(os.environ["HF_HOME"]).is_relative_to(stand_in)
    assert database_url(load_settings({})).database.startswith(os.devnull)


def test_a_command_has_the_stand_in_before_it_asks_the_hub(tmp_path):
    os.environ["HOME"] = os.devnull
    with exit_status():
        assert cache_folder().is_relative_to(tmp_path)


def test_a_stand_in_that_others_can_write_is_refused(tmp_path):
    home.stand_in_home().chmod(0o777)
    with pytest.raises(StartupError, match="not this user's alone: set HOME"):
        home.stand_in_home()
