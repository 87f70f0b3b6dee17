"""`local.deploy` with a proxy that is slow to start, and that speaks HTTPS under a root path."""

import shutil
import ssl
import subprocess

import httpx
import pytest

from gpt2_serve.cluster import local
from tests.clusters.test_start import OTHER_APPLICATION
from tests.loopback import free_port
from tests.ray_private import giving_up_on_the_proxy_at_once


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
def test_it_returns_once_a_request_would_be_served(tmp_path, monkeypatch):
    (tmp_path / "greeting.py").write_text(OTHER_APPLICATION)
    monkeypatch.chdir(tmp_path)
    certify = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out certificate -subj /CN=localhost"
    subprocess.run(certify.split(), check=True, capture_output=True)
    port, key, certificate = free_port(), str(tmp_path / "key"), str(tmp_path / "certificate")
    http = {"host": "127.0.0.1", "port": port, "root_path": "/root"}
    config = {
        "http_options": http | {"ssl_keyfile": key, "ssl_certfile": certificate},
        "applications": [{"import_path": "greeting:app"}],
    }
    with local.local_cluster(num_cpus=1, include_dashboard=False) as logs, giving_up_on_the_proxy_at_once():
        local.deploy(config, logs)
        trusting = ssl.create_default_context(cafile=certificate)
        assert httpx.get(f"https://localhost:{port}/", verify=trusting, trust_env=False).text == "hello"
