"""`gpt2-serve start` as a process: how it fails, restarts, rides out a frozen controller, and stops."""

import re
import secrets
import shutil
import signal
import sqlite3
import stat
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import grpc
import psutil
import pytest
import yaml

from gpt2_serve.cluster.options import IMPORT_PATH
from tests.cli.test_start import refusal
from tests.jobs import durability
from tests.jobs.test_durability import MAX_TOKENS, PROMPTS, check_exactly_once, small_queue
from tests.loopback import ROOT, files_with, free_port, wait_for
from tests.servers import running
from tests.started import Server, frozen, started, starting

DRAIN_S = 8
KEY, PASSWORD = f"with,{secrets.token_hex()}", secrets.token_hex()
OTHER_APPLICATION = """
from ray import serve

@serve.deployment(ray_actor_options={"num_cpus": 0})
def hello():
    return "hello"

app = hello.bind()
"""


def test_scripts_serve_exits_with_one_line_when_a_replica_cannot_load_the_model(tmp_path, tiny_folder):
    shutil.copytree(tiny_folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    line = refusal(command=[ROOT / "scripts/serve"], GPT2_SERVE_MODEL=str(tmp_path))
    assert "model.safetensors is damaged" in line


@dataclass
class Restarted:
    server: Server
    state: Path
    outcome: durability.Outcome


def a_users_project(folder, model):
    """Has modules named as ours and our libraries' are, and a config with a prefix and two applications."""
    for module in ("deployments/__init__.py", "gpt2_serve/__init__.py", "tokenizers.py"):
        (folder / module).parent.mkdir(exist_ok=True)
        (folder / module).write_text("raise SystemExit('the wrong module')")
    (folder / "greeting.py").write_text(OTHER_APPLICATION)
    shutil.copytree(model, folder / "tiny")
    ingress = {"name": "Ingress", "autoscaling_config": {"target_ongoing_requests": 64}}
    applications = [
        {"name": "gpt2", "route_prefix": "/gpt2", "import_path": IMPORT_PATH, "deployments": [ingress]},
        {"name": "other", "route_prefix": "/other", "import_path": "greeting:app"},
    ]
    (folder / "config.yaml").write_text(yaml.safe_dump({"applications": applications}))
    return folder


@pytest.fixture(scope="module")
def restarted(tmp_path_factory, tiny_folder):
    """A server that has finished the queue of one that lost its Jobs replica, and then was killed."""
    state = tmp_path_factory.mktemp("state")
    project = a_users_project(tmp_path_factory.mktemp("project"), tiny_folder)
    arguments = ["--model", "tiny", "--precision", "float32", "--device", "-1", "--workers", "2"]
    with small_queue("sqlite", state):
        with running(str(tiny_folder), precision="float32") as (url, pid):
            crashed = durability.crash(url, psutil.Process(pid), PROMPTS, MAX_TOKENS)
        variables = {"GPT2_SERVE_PRECISION": "float16", "XDG_STATE_HOME": str(state)}
        variables |= {"GPT2_SERVE_DRAIN_TIMEOUT_S": str(DRAIN_S), "RAY_AUTH_MODE": "disabled"}
        # So that the texts that the queue's are compared with are computed anew.
        variables |= {"GPT2_SERVE_CACHE_BYTES": "0", "GPT2_SERVE_PREFIX_CACHE_BYTES": "0"}
        with started(*arguments, "--config", "config.yaml", cwd=project, **variables) as server:
            yield Restarted(server, state, durability.recover(server.url, crashed))


def test_every_accepted_prompt_finishes_exactly_once(restarted):
    check_exactly_once(restarted.outcome)


def test_it_serves_under_a_prefix_from_a_folder_with_modules_of_the_same_names(restarted):
    server, origin = restarted.server, f"http://127.0.0.1:{restarted.server.port}"
    assert server.url == f"{origin}/gpt2"
    assert server.http.get("/health").json()["precision"] == "float32"
    assert server.http.post("/v1/completions", json={"model": "tiny"}).json()["model"] == "tiny"
    assert server.http.post(server.url, json={"inputs": "a"}).json()[0]["generated_text"].startswith("a")
    assert server.http.get(f"{origin}/other").text == "hello"


def test_a_partial_autoscaling_config_keeps_the_number_of_replicas(restarted):
    assert len(restarted.server.processes(":Ingress")) == 2


def test_ray_keeps_to_loopback_and_its_private_home(restarted):
    exposed = {
        process
        for process in restarted.server.processes()
        for found in process.net_connections("tcp")
        if found.status == "LISTEN" and "127.0.0.1" not in found.laddr.ip
    }
    assert exposed <= set(restarted.server.processes("ServeReplica"))  # their gRPC ports need the token
    home = restarted.state / "gpt2-serve/ray-home"
    assert stat.S_IMODE(home.stat().st_mode) == 0o700
    assert (home / ".ray/auth_token").is_file()


def test_the_replicas_ports_need_the_token_though_the_environment_turns_it_off(restarted):
    (replica,) = restarted.server.processes(":Tokenizer")
    ports = [found.laddr for found in replica.net_connections("tcp") if found.status == "LISTEN"]
    (port,) = [address.port for address in ports if "127.0.0.1" not in address.ip]
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.unary_unary("/ray.serve.ASGIService/HandleRequest").future(b"", timeout=120)
        assert call.code() == grpc.StatusCode.UNAUTHENTICATED


def test_a_download_keeps_to_its_readers_pace(restarted):
    http = restarted.server.http
    line = '{"custom_id": "%d", "method": "POST", "url": "/score", "body": {"input": "%s"}}\n'
    content = "".join(line % (i, "a" * (1 << 20)) for i in range(64)).encode()
    file = http.post("/v1/files", files={"file": content}, data={"purpose": "batch"}).json()["id"]
    processes = [*restarted.server.processes(":Ingress"), *restarted.server.processes("ProxyActor")]

    def memory():
        return sum(process.memory_info().rss for process in processes)

    with ExitStack() as downloads:
        before = memory()
        replies = [downloads.enter_context(http.stream("GET", f"/v1/files/{file}/content")) for _ in range(7)]
        fast, slow = replies[0].iter_raw(1 << 20), [reply.iter_raw(1 << 17) for reply in replies[1:]]
        begun = b"".join(parts[1] for parts in zip(fast, *slow, strict=False))
        assert memory() - before < 200 << 20  # the slow ones have 335 MiB left to read
        assert hash(begun + b"".join(slow[0])) == hash(content)  # which pytest would be slow to compare
    http.delete(f"/v1/files/{file}")


def test_health_is_true_with_the_controller_frozen_and_large_bodies_are_still_read(restarted):
    server = restarted.server
    large = b'{"prompt": "a", "max_tokens": 1%s}' % (b" " * 100_000)
    with frozen(*server.processes("ServeController")):
        with frozen(*server.processes(":Generator")):
            wait_for(lambda: server.http.head("/health").status_code == 503)
        wait_for(lambda: server.http.get("/health").status_code == 200)
        for _ in range(20):
            assert server.http.head("/health").status_code == 200
            assert server.http.post("/v1/completions", content=large).status_code == 200


def test_sigterm_refuses_new_work_lets_a_stream_finish_cuts_off_the_rest_and_leaves_nothing(restarted):
    server = restarted.server
    (generator,) = server.processes(":Generator")
    with server.stream(n=256) as long, server.stream(max_tokens=100) as short:
        with frozen(generator):
            server.process.terminate()
            wait_for(lambda: server.http.get("/v1/models/none").status_code == 503)
            refused = server.http.post("/v1/completions", json={})
        assert refused.json()["error"]["code"] == "shutting_down"
        assert list(short)[-1] == "[DONE]"
        with frozen(generator):
            assert list(long)[-1]["error"]["code"] == "shutting_down"
    assert server.ending() == (0, [])
    assert server.left_behind() == []


def test_that_clean_stop_left_the_queue_whole_in_its_one_file(restarted, tmp_path):
    restarted.server.process.terminate()  # if this test runs alone
    assert restarted.server.process.wait(120) == 0
    (database,) = restarted.state.glob("*.db")
    with closing(sqlite3.connect(shutil.copy(database, tmp_path))) as copy:
        finished = copy.execute("SELECT count(*) FROM queue_requests WHERE result IS NOT NULL").fetchone()
    assert finished == (PROMPTS,)
    assert list(restarted.state.glob("*.db-*")) == []


@pytest.fixture(scope="module")
def retried(tmp_path_factory, tiny_folder):
    """A server with secrets in its `args`, whose first driver was killed, and whose agent was slow."""
    config = tmp_path_factory.mktemp("config") / "config.yaml"
    args = {"api_keys": [KEY], "database_url": f"postgresql://nobody:{PASSWORD}@127.0.0.1:{free_port()}/none"}
    config.write_text(yaml.safe_dump({"applications": [{"import_path": IMPORT_PATH, "args": args}]}))
    with starting("--model", tiny_folder, "--config", config, GPT2_SERVE_DATABASE_URL="") as server:
        wait_for(lambda: server.processes("gpt2_serve.cluster.driver") and server.processes("/gcs_server"))
        server.processes("gpt2_serve.cluster.driver")[0].kill()
        assert any(line.startswith("Trying again") for line in server.process.stdout)
        with frozen(*wait_for(lambda: server.processes("dashboard/agent.py"), seconds=180)):  # or only slow
            wait_for(lambda: server.processes("ServeController"), seconds=180)
        server.wait_until_ready()
        yield server


def test_it_starts_ray_again_and_does_not_wait_for_its_agent(retried):
    assert "Trying again" not in retried.output


def test_secrets_in_args_work_and_ray_logs_neither(retried):
    def queue(key):
        return retried.http.get("/queue", headers={"Authorization": f"Bearer {key}"})

    assert "database is not available" in queue(KEY).text
    assert queue(KEY.partition(",")[0]).status_code == 401
    session = Path(re.search("Logs are in (.+)", retried.output)[1]).parents[1]
    assert files_with("Importing application", session)
    assert files_with(KEY, session) + files_with(PASSWORD, session) == []


def test_it_exits_in_one_line_if_ray_dies(retried):
    retried.processes("/gcs_server")[0].kill()
    status, (line,) = retried.ending()
    assert (status, line.partition(" (logs: ")[0]) == (1, "error: Ray's GCS has died")
    assert retried.left_behind() == []


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 0), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_signal_while_ray_starts_leaves_nothing(tiny_folder, number, status):
    with starting("--model", tiny_folder) as server:
        wait_for(lambda: server.processes("/gcs_server"))
        server.process.send_signal(number)
        assert server.ending() == (status, [])
        wait_for(lambda: not server.left_behind(), seconds=20)
