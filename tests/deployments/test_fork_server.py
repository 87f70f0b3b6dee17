"""The fork server and its launcher, with a script in the place of a Ray worker."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from gpt2_serve.cluster import fork_server
from tests.loopback import ROOT, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")

WORKER = """
import json, os, sys
forked = "fastapi" in sys.modules
import numpy
print(json.dumps({
    "forked": forked,
    "ray": "ray" in sys.modules,
    "arguments": sys.argv[1:],
    "variables": {name: os.environ.get(name) for name in ("RAY_A", "OWN", "OPENBLAS_NUM_THREADS")},
    "folder": os.getcwd(),
    "leads_its_group": os.getpgrp() == os.getpid(),
    "random": numpy.random.rand(),
}))
"""


@pytest.fixture(scope="module")
def variables(tmp_path_factory):
    fallback = tmp_path_factory.mktemp("ray") / "launcher.py"
    fallback.write_text("import json, sys; print(json.dumps({'fallback': sys.argv[1:]}))")
    with fork_server.running(str(fallback)) as variables:
        yield variables


@pytest.fixture
def launch(variables, tmp_path):
    worker = tmp_path / "worker.py"
    worker.write_text(WORKER)

    def launch(environment=None, **context):
        serialized = f"--serialized-runtime-env-context={json.dumps(context)}"
        arguments = [str(worker), "--port=1", serialized, "--language=PYTHON"]
        done = subprocess.run(
            [sys.executable, fork_server.__file__, *arguments],
            env=variables | (environment or {}),
            cwd=tmp_path,
            capture_output=True,
            timeout=120,
        )
        assert (done.returncode, done.stderr) == (0, b"")
        return json.loads(done.stdout), arguments

    return launch


def test_a_worker_has_its_launchers_arguments_environment_folder_and_streams(launch, tmp_path):
    first, _ = launch({"OWN": "1"}, env_vars={"RAY_A": "2"}, py_executable=sys.executable, command_prefix=[])
    second, _ = launch()
    assert first.pop("random") != second["random"]
    assert first == {
        "forked": True,
        "ray": False,
        "arguments": ["--port=1"],
        "variables": {"RAY_A": "2", "OWN": "1", "OPENBLAS_NUM_THREADS": None},
        "folder": str(tmp_path),
        "leads_its_group": True,
    }
    assert set(second["variables"].values()) == {None}


@pytest.mark.parametrize(
    "context",
    [
        {"py_executable": "/another/python"},
        {"command_prefix": ["cd", "/elsewhere", "&&"]},
        {"env_vars": {"LD_PRELOAD": "a.so"}},
        {"env_vars": {"RAY_A": "${HOME}"}},
    ],
)
def test_ray_starts_a_worker_that_a_fork_could_not_be(launch, context):
    shown, arguments = launch(**context)
    assert shown == {"fallback": arguments}


def test_ray_starts_the_workers_if_the_server_is_gone(launch, tmp_path):
    shown, arguments = launch({fork_server.SOCKET_VARIABLE: str(tmp_path / "gone")})
    assert shown == {"fallback": arguments}


def test_the_server_ends_when_its_parent_is_killed(tmp_path):
    code = "from gpt2_serve.cluster.fork_server import running\nwith running(''): print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", code],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=ROOT,
        env=os.environ | {"TMPDIR": str(tmp_path)},
    ) as parent:
        parent.stdout.readline()
        (server,) = psutil.Process(parent.pid).children()
        parent.kill()
    wait_for(lambda: not server.is_running() or server.status() == psutil.STATUS_ZOMBIE)
