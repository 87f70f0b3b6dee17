"""tests/jobs/durability.py at a small size, on PostgreSQL. tests/clusters has it on SQLite, under Ray."""

import contextlib
import sys

import psutil
import pytest

from tests.databases import empty_database
from tests.jobs import durability
from tests.loopback import ROOT
from tests.servers import running

PROMPTS, MAX_TOKENS = 60, 150
PLAIN_SERVER = [sys.executable, "-m", "tests.jobs.plain_server"]


@contextlib.contextmanager
def small_queue(kind, folder):
    with empty_database(kind, folder) as url, pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPT2_SERVE_DATABASE_URL", url)
        patch.setenv("GPT2_SERVE_JOB_BATCH_SIZE", "2")  # or the tiny model would leave no backlog
        patch.setenv("GPT2_SERVE_JOB_LEASE_S", "3")
        yield


def check_exactly_once(outcome):
    assert min(outcome.unfinished_at_kills) > 0
    assert len(set(outcome.accepted)) == PROMPTS
    assert sorted(outcome.accepted) == sorted(outcome.done) == sorted(outcome.results_written)
    assert outcome.wrong_texts == 0


def test_every_accepted_prompt_finishes_exactly_once(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    with small_queue("postgresql", tmp_path):
        with running(str(tiny_folder), PLAIN_SERVER) as (url, pid):
            crashed = durability.crash(url, psutil.Process(pid), PROMPTS, MAX_TOKENS, psutil.Process.children)
        with running(str(tiny_folder), PLAIN_SERVER) as (url, _):
            check_exactly_once(durability.recover(url, crashed))
