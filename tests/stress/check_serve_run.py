"""Ray's own `serve run serve_config.yaml`. tests/conftest.py keeps its cluster to loopback."""

import contextlib
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import yaml

from gpt2_serve.cli.serve_config import read_serve_config
from gpt2_serve.cluster.options import USE_GRPC
from tests.loopback import ROOT, free_port, wait_for
from tests.started import Server


def test_replicas_use_grpc_and_ctrl_c_lets_a_stream_finish(tmp_path):
    port, config = free_port(), tmp_path / "config.yaml"
    config.write_text(yaml.safe_dump(read_serve_config(ROOT / "serve_config.yaml", None, port)))
    http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)

    def is_healthy():
        with contextlib.suppress(httpx.TransportError):
            return http.get("/health").status_code == 200

    def hear_ctrl_c():  # which a shell's background jobs ignore
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    command = [Path(sys.executable).with_name("serve"), "run", config]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with http, subprocess.Popen(command, cwd=ROOT, preexec_fn=hear_ctrl_c, **quiet) as process:
        server = Server(process, port)
        server.http = http
        try:
            wait_for(is_healthy, seconds=400)
            assert server.processes(":Ingress")[0].environ()[USE_GRPC] == "1"
            with server.stream(max_tokens=400) as events:
                process.send_signal(signal.SIGINT)
                assert list(events)[-1] == "[DONE]"
            assert process.wait(120) == 0
            wait_for(lambda: not server.left_behind())
        finally:
            process.kill()
