"""`gpt2-serve start` as a process: a start that fails, and one that follows a SIGKILL to the last server."""

import os
import shutil
import stat
import subprocess
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import pytest

from benchmarks import durability
from benchmarks.servers import running
from tests.cli.test_start import START, refusal
from tests.jobs.test_durability import MAX_TOKENS, PROMPTS, check_exactly_once, small_queue
from tests.loopback import ROOT, free_port


def test_scripts_serve_exits_with_one_line_when_a_replica_cannot_load_the_model(tmp_path, tiny_folder):
    shutil.copytree(tiny_folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    line = refusal(command=[ROOT / "scripts/serve"], GPT2_SERVE_MODEL=str(tmp_path))
    assert "model.safetensors is damaged" in line


@dataclass
class Restarted:
    server: subprocess.Popen
    url: str
    state: Path
    outcome: durability.Outcome


@pytest.fixture(scope="module")
def restarted(tmp_path_factory, tiny_folder):
    """A server that has finished the queue of one that lost its Jobs replica, and then was killed."""
    state, port = tmp_path_factory.mktemp("state"), free_port()
    arguments = ["--model", tiny_folder.name, "--precision", "float32", "--device", "-1", "--workers", "2"]
    with small_queue("sqlite", state):
        with running(str(tiny_folder), precision="float32") as (url, pid):
            crashed = durability.crash(url, psutil.Process(pid), PROMPTS, MAX_TOKENS)
        environment = os.environ | {"GPT2_SERVE_PRECISION": "float16", "XDG_STATE_HOME": str(state)}
        # So that the texts that the queue's are compared with are computed anew.
        environment |= {"GPT2_SERVE_CACHE_BYTES": "0", "GPT2_SERVE_PREFIX_CACHE_BYTES": "0"}
        with subprocess.Popen(
            [*START, *arguments, "--port", str(port)],
            cwd=tiny_folder.parent,
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        ) as server:
            try:
                assert any(line.startswith(f"Ready at http://127.0.0.1:{port}") for line in server.stdout)
                url = f"http://127.0.0.1:{port}"
                yield Restarted(server, url, state, durability.recover(url, crashed))
            finally:
                if server.poll() is None:
                    server.terminate()
                    server.communicate()


def test_every_accepted_prompt_finishes_exactly_once(restarted):
    check_exactly_once(restarted.outcome)


def test_it_serves_a_folder_keeps_ray_on_loopback_and_stops_cleanly(restarted):
    server, url = restarted.server, restarted.url
    assert httpx.get(f"{url}/health").json()["precision"] == "float32"
    assert httpx.post(f"{url}/v1/completions", json={"model": "tiny"}).json()["model"] == "tiny"
    processes = psutil.Process(server.pid).children(recursive=True)
    titles = {process: " ".join(process.cmdline()) for process in processes}
    assert sum(":Ingress" in title for title in titles.values()) == 2
    exposed = [
        titles[process]
        for process in processes
        for found in process.net_connections("tcp")
        if found.status == "LISTEN" and "127.0.0.1" not in found.laddr.ip
    ]
    assert all("ServeReplica" in title for title in exposed)  # their gRPC ports need the token

    server.terminate()
    server.communicate()
    assert server.returncode == 0
    assert psutil.wait_procs(processes, timeout=30)[1] == []
    home = restarted.state / "gpt2-serve/ray-home"
    assert stat.S_IMODE(home.stat().st_mode) == 0o700
    assert (home / ".ray/auth_token").is_file()
