"""Stands in for KubeRay's operator: starts the manifest's pods, and deploys its Serve config."""

import asyncio
import contextlib
import os
import secrets
import shlex
import time
from collections import Counter
from functools import partial
from pathlib import Path

import httpx

from gpt2_serve.cluster.local_node import LONG_START_TIMEOUTS
from gpt2_serve.cluster.private_home import NO_USAGE_REPORTS
from tests.k8s.cluster import kuberay
from tests.k8s.cluster.pods import HOME
from tests.k8s.manifests import container_of, render
from tests.loopback import ROOT

ATTEMPTS = 4
MODEL = "/run/model"
CACHE = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
THIS_MACHINE = {
    **NO_USAGE_REPORTS,
    "PYTHONPATH": str(ROOT),
    "RAY_TMPDIR": HOME,
    "XDG_CACHE_HOME": CACHE,
    "HF_HOME": os.environ.get("HF_HOME") or f"{CACHE}/huggingface",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # All the pods share its cores, with each other and with whatever else runs.
    "GPT2_SERVE_MODEL": MODEL,
    "GPT2_SERVE_THREADS": "1",
    "RAY_worker_niceness": "0",
    **LONG_START_TIMEOUTS,
}
# PostgreSQL will not run as root.
POSTGRES = """unshare --map-user=nobody sh -ec '
    echo $PGPASSWORD >password
    initdb --username gpt2_serve --pwfile password --auth scram-sha-256 --encoding UTF8 --no-locale data
    echo host all all samenet scram-sha-256 >>data/pg_hba.conf
    exec postgres -D data -h 0.0.0.0 -k ""'"""


async def until(condition, seconds, what):
    deadline = time.monotonic() + seconds
    while not await condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"error: waited {seconds} s for {what}")
        await asyncio.sleep(2)


class Service:
    def __init__(self, network, http):
        self.installation = render("cpu", ("stores",))
        self.secret = {name: secrets.token_hex() for name in ("api_keys", "auth_token", "redis_password")}
        self.workers = []  # those that are meant to be serving
        self.head = None
        self._network, self._http = network, http
        self._whole = None

    async def start(self):
        self._start_stores()
        self._save_model()
        await self.add_head()
        await until(lambda: self._dashboard("GET"), 400, "the head's dashboard")
        for group, spec in self.installation.workers.items():
            for _ in range(spec["replicas"]):
                await self.add_worker(group)
        await until(lambda: self._dashboard("PUT", self.installation.serve_config), 400, "Serve's start")
        await until(self._is_running, 900, "the application")
        self._whole = Counter(deployment for deployment, _ in (await self.replicas()).values())

    async def add_head(self):
        self.head = await self._add(kuberay.HEAD)

    async def add_worker(self, group):
        self.workers.append(await self._add(group))

    def probe(self, pod, kind):
        """Returns a probe of the manifest, and its URL."""
        container = container_of(self.installation.groups[pod.group])
        ports = {port["name"]: port["containerPort"] for port in container["ports"]}
        request = container[kind]["httpGet"]
        port = ports.get(request["port"], request["port"])
        return container[kind], f"http://{pod.address}:{port}{request['path']}"

    async def replicas(self):
        """Returns the deployment and the pod of each replica that runs on one of `workers`, by its id."""
        pods = {pod.address: pod for pod in self.workers}
        return {
            replica["replica_id"]: (name, pods[replica["node_ip"]])
            for name, deployment in (await self._application()).get("deployments", {}).items()
            for replica in deployment["replicas"]
            if replica["state"] == "RUNNING" and replica["node_ip"] in pods
        }

    async def lists(self, pod):
        """Whether Serve may still count on a replica in that pod."""
        deployments = (await self._application()).get("deployments", {}).values()
        replicas = [replica for deployment in deployments for replica in deployment["replicas"]]
        return not replicas or any(
            replica.get("node_ip") == pod.address and replica["state"] == "RUNNING" for replica in replicas
        )

    async def is_whole(self):
        """Whether each deployment has as many replicas as it had at first."""
        return Counter(deployment for deployment, _ in (await self.replicas()).values()) >= self._whole

    async def _is_running(self):
        application = await self._application()
        if application.get("status") == "DEPLOY_FAILED":
            raise SystemExit(f"error: the application did not start: {application}")
        return application.get("status") == "RUNNING"

    async def _application(self):
        reply = await self._dashboard("GET")
        return reply.json()["applications"].get("gpt2", {}) if reply else {}

    async def _dashboard(self, method, body=None):
        for pod in (self.head, *self.workers):
            if not pod.running:
                raise SystemExit(f"error: {pod.name} ended:\n{(pod.folder / 'output.log').read_text()}")
        url = f"http://{self.head.address}:{kuberay.DASHBOARD_PORT}/api/serve/applications/"
        token = {"Authorization": f"Bearer {self.secret['auth_token']}"}
        try:
            return (await self._http.request(method, url, json=body, headers=token)).raise_for_status()
        except httpx.HTTPError:
            return None

    async def _add(self, group):
        """Returns a live pod. On a busy machine, `ray start` may give up on its raylet."""
        for _ in range(ATTEMPTS):
            pod = self._start(group)
            await until(partial(self._has_settled, pod), 400, f"{pod.name} to start")
            if pod.running:
                return pod
            print(f"  {pod.name} ended as it started")
        raise SystemExit(f"error: {(pod.folder / 'output.log').read_text()}")

    async def _has_settled(self, pod):
        with contextlib.suppress(httpx.HTTPError):
            return (await self._http.get(self.probe(pod, "livenessProbe")[1])).is_success
        return not pod.running

    def _start(self, group):
        pod = self._network.add(group)
        if group == kuberay.HEAD:
            self._network.publish(kuberay.HEAD_SERVICE, pod.address)
        # As in the image. Without it, Ray asks the cloud providers' metadata addresses where it is running.
        (pod.folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        # Left to choose their ports, Ray's agents have only 15 s to start.
        flags = {"dashboard-agent-grpc-port": 52366, "runtime-env-agent-port": 52367}
        if group == "generator":
            flags["num-cpus"] = THIS_MACHINE["GPT2_SERVE_THREADS"]
        environment = kuberay.environment(self.installation, group, pod.name, self.secret)
        pod.start(kuberay.start_command(self.installation, group, **flags), environment | THIS_MACHINE)
        return pod

    def _save_model(self):
        from transformers import AutoTokenizer

        from tests.models import tiny_model

        tiny_model(vocab_size=50257, n_embd=12, n_positions=1024, eos_token_id=50256).save_pretrained(MODEL)
        name = self.installation.environment(kuberay.HEAD, {})["GPT2_SERVE_MODEL"]
        AutoTokenizer.from_pretrained(name).save_pretrained(MODEL)

    def _start_stores(self):
        redis, postgres = self._network.add("redis"), self._network.add("postgres")
        for pod in (redis, postgres):
            self._network.publish(f"gpt2-serve-{pod.group}", pod.address)
        values = {"/data": HOME, "$(REDISCLI_AUTH)": self.secret["redis_password"]}
        arguments = container_of(self.installation.named("StatefulSet", "gpt2-serve-redis")["spec"])["args"]
        redis.start(shlex.join(values.get(word, word) for word in arguments), {})
        password = secrets.token_hex()
        postgres.start(POSTGRES, {"PGPASSWORD": password})
        self.secret["database_url"] = f"postgresql://gpt2_serve:{password}@gpt2-serve-postgres:5432/postgres"
