"""What must agree between the manifests, the image, the code and the manual. Kubernetes checks none of it."""

import re
import shlex
import tomllib

import pytest
import ray

from gpt2_serve import __version__
from gpt2_serve.cluster.options import COMMON, DRAIN_S
from gpt2_serve.settings import Settings
from tests.k8s.manifests import (
    ALERTS,
    COMPONENTS,
    K8S,
    OVERLAYS,
    container_of,
    kustomize,
    needs_kubectl,
    render,
)
from tests.loopback import ROOT

DOCKERFILE = (K8S / "Dockerfile").read_text().replace("\\\n", "")
AUTOSCALER_METRIC_PORT = 44217  # Ray's default
MANUAL = (ROOT / "docs/operations.md").read_text()


@pytest.fixture(params=[pytest.param(overlay, marks=needs_kubectl) for overlay in OVERLAYS])
def installation(request):
    return render(request.param, COMPONENTS)


def values_of(key, tree):
    """Every value under that key, however deep."""
    if isinstance(tree, dict):
        return ([tree[key]] if key in tree else []) + values_of(key, list(tree.values()))
    return [value for item in tree for value in values_of(key, item)] if isinstance(tree, list) else []


def pod_labels(installation):
    """By group or by store. KubeRay adds the group's label."""
    labels = {
        name: group["template"]["metadata"]["labels"] | {"ray.io/group": name}
        for name, group in installation.groups.items()
    }
    for store in installation.all("StatefulSet"):
        labels[store["metadata"]["name"]] = store["spec"]["template"]["metadata"]["labels"]
    return labels


def selects(selector, labels):
    return selector["matchLabels"].items() <= labels.items()


def test_the_image_installs_the_pinned_versions_from_all_that_the_wheel_needs():
    installs = re.findall(r"pip install [^&\n]+", DOCKERFILE)
    assert all("--constraint /src/constraints.txt" in install for install in installs)
    assert shlex.split(installs[-1])[-1] == "/src[postgres]"
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert "postgres" in project["project"]["optional-dependencies"]
    copied = {name for line in re.findall(r"^COPY (.+) \S+$", DOCKERFILE, re.M) for name in line.split()}
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    assert copied == {*packages, project["project"]["readme"], "LICENSE", "pyproject.toml", "constraints.txt"}
    rules = (ROOT / ".dockerignore").read_text().splitlines()
    assert "*" in rules
    assert {rule[1:] for rule in rules if rule.startswith("!")} == copied


def test_the_image_finds_a_driver_that_is_only_mounted_and_claims_no_card():
    variables = dict(re.findall(r"(\w+)=(\S+)", " ".join(re.findall(r"^ENV .+", DOCKERFILE, re.M))))
    assert "/usr/local/nvidia/lib64" in variables["LD_LIBRARY_PATH"].split(":")
    assert "compute" in variables["NVIDIA_DRIVER_CAPABILITIES"].split(",")
    assert "NVIDIA_VISIBLE_DEVICES" not in variables


def test_every_pod_has_probes_that_need_no_program_in_the_image(installation):
    for group in installation.groups.values():  # KubeRay's own would run wget
        assert all("httpGet" in container_of(group)[probe] for probe in ("livenessProbe", "readinessProbe"))


def test_versions_agree(installation):
    assert installation.cluster["rayVersion"] == ray.__version__
    assert f"ray=={ray.__version__}" in (ROOT / "constraints.txt").read_text().splitlines()
    (image,) = set(values_of("image", installation.cluster))
    assert image.removesuffix("-cpu") == f"gpt2-serve:{__version__}"
    assert image in MANUAL


def test_pods_run_as_the_images_user_and_keep_models_where_it_looks(installation):
    user, home = re.search(r"^USER (\S+)", DOCKERFILE, re.M)[1], re.search(r"HF_HOME=(\S+)", DOCKERFILE)[1]
    for group in installation.groups.values():
        pod = group["template"]["spec"]
        assert "{runAsUser}:{runAsGroup}".format(**pod["securityContext"]) == user
        assert pod["enableServiceLinks"] is False
    for group in installation.workers.values():
        assert claim_at(installation, group, home) == ("gpt2-serve-models", False)


def claim_at(installation, group, path):
    """Returns the claim that a group's pods have at a path, and whether it is read-only."""
    (mount,) = (each for each in container_of(group)["volumeMounts"] if each["mountPath"] == path)
    (volume,) = (each for each in group["template"]["spec"]["volumes"] if each["name"] == mount["name"])
    claim = installation.named("PersistentVolumeClaim", volume["persistentVolumeClaim"]["claimName"])
    return claim["metadata"]["name"], mount.get("readOnly", False)


def test_every_pod_reads_the_same_model_dir(installation):
    for name, group in installation.groups.items():
        folder = installation.environment(name, {})["GPT2_SERVE_MODEL_DIR"]
        assert claim_at(installation, group, folder) == ("gpt2-serve-model-dir", True)


def test_a_pod_outlives_its_replicas_drain_and_their_replacements_start(installation):
    assert installation.service["rayClusterDeletionDelaySeconds"] > DRAIN_S
    for name, group in installation.workers.items():
        drain = int(installation.environment(name, {})["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        grace = group["template"]["spec"]["terminationGracePeriodSeconds"]
        assert DRAIN_S + Settings().call_timeout_s <= drain < grace


def test_a_silent_node_is_given_up_before_a_replica_that_waits_for_it_is_killed(installation):
    check_s = int(installation.environment("headgroup", {})["RAY_health_check_timeout_ms"]) / 1000
    given_up_s = 5 * (3 + check_s)  # Ray's default count and period
    assert given_up_s < 2 * COMMON["health_check_timeout_s"]  # the third silence kills
    for group in installation.groups:
        environment = installation.environment(group, {})
        waits = [int(environment[f"RAY_grpc_client_keepalive_{part}_ms"]) for part in ("time", "timeout")]
        assert sum(waits) / 1000 <= given_up_s


def test_a_new_head_has_minutes_to_take_over_replicas_before_it_kills_them(installation):
    assert int(installation.environment("headgroup", {})["RAY_SERVE_SLOW_STARTUP_WARNING_S"]) >= 120


def test_secrets_are_references_to_keys_that_the_manual_creates(installation):
    assert not installation.all("Secret")
    references = [
        *values_of("secretKeyRef", installation.objects),
        *values_of("credentials", installation.objects),
    ]
    assert {reference["name"] for reference in references} == {
        installation.cluster["authOptions"]["secretName"]
    }
    required = {reference["key"] for reference in references if not reference.get("optional")}
    assert required == set(re.findall(r"--from-literal=(\w+)=", MANUAL))


def test_ray_and_the_manual_name_the_stores_services(installation):
    addresses, labels = [], pod_labels(installation)
    for service in installation.all("Service"):
        name = service["metadata"]["name"]
        assert service["spec"]["selector"] == labels[name]
        addresses += [f"{name}:{port['port']}" for port in service["spec"]["ports"]]
    assert sorted(addresses) == [
        re.search(r"database_url=\S+@(\S+)/", MANUAL)[1],
        installation.cluster["gcsFaultToleranceOptions"]["redisAddress"],
    ]


def test_prometheus_scrapes_every_ray_pod_as_the_job_that_the_alerts_name(installation):
    monitor = installation.named("PodMonitor", "gpt2-serve")["spec"]
    endpoint, autoscaler = monitor["podMetricsEndpoints"]
    assert autoscaler["authorization"] == endpoint["authorization"]
    assert endpoint["authorization"]["credentials"]["key"] == "auth_token"  # where KubeRay reads Ray's
    scraped = {
        name: labels
        for name, labels in pod_labels(installation).items()
        if selects(monitor["selector"], labels)
    }
    assert set(scraped) == set(installation.groups)
    assert {labels[monitor["jobLabel"]] for labels in scraped.values()} == set(
        re.findall(r'job="(.+?)"', str(ALERTS))
    )
    for group in installation.groups.values():
        assert {"name": endpoint["port"], "containerPort": 8080} in container_of(group)["ports"]
    port = {"name": autoscaler["port"], "containerPort": AUTOSCALER_METRIC_PORT}
    assert port in container_of(installation.groups["headgroup"])["ports"]
    assert set(re.findall(r'endpoint!?="(.+?)"', str(ALERTS))) == {autoscaler["port"]}


def test_the_network_admits_each_client_to_its_own_port_alone(installation):
    pods = pod_labels(installation)

    def admits(rule, client, same_namespace):
        return "from" not in rule or any(
            selects(peer["podSelector"], client) and (same_namespace or peer.get("namespaceSelector") == {})
            for peer in rule["from"]
        )

    def open_ports(pod, client, same_namespace=False):
        policies = [policy["spec"] for policy in installation.all("NetworkPolicy")]
        (policy,) = (policy for policy in policies if selects(policy["podSelector"], pods[pod]))
        rules = [rule for rule in policy["ingress"] if admits(rule, client, same_namespace)]
        return {port["port"] for rule in rules for port in rule.get("ports", [{"port": "all"}])}

    api = installation.serve_config["http_options"]["port"]
    for group in installation.groups:
        assert {"name": "serve", "containerPort": api} in container_of(installation.groups[group])["ports"]
        assert open_ports(group, {}, same_namespace=True) == open_ports(group, pods["light"]) == {api}
        assert open_ports(group, {"app.kubernetes.io/component": "kuberay-operator"}) == {api, 8265}
        assert open_ports(group, {"app.kubernetes.io/name": "prometheus"}) == {
            api,
            8080,
            AUTOSCALER_METRIC_PORT,
        }
        assert "all" in open_ports(group, pods["light"], same_namespace=True)
    for store, client, port in (("redis", "headgroup", 6379), ("postgres", "light", 5432)):
        assert open_ports(f"gpt2-serve-{store}", pods[client], same_namespace=True) == {port}
        assert open_ports(f"gpt2-serve-{store}", {}, same_namespace=True) == set()


@needs_kubectl
def test_the_examples_image_and_settings_reach_every_pod_and_a_new_setting_upgrades():
    example = kustomize(K8S / "example")
    assert set(values_of("image", example.cluster)) == {f"registry.example/gpt2-serve:{__version__}"}
    for group in example.groups:
        environment = example.environment(group, {})
        assert (environment["GPT2_SERVE_MAX_REPLICAS"], environment["GPT2_SERVE_DEVICE"]) == ("4", "cuda")
    assert values_of("configMapRef", example.cluster) != values_of("configMapRef", render("gpu").cluster)


@needs_kubectl
def test_the_example_needs_no_storage_that_a_cluster_may_lack():
    assert "ReadWriteMany" not in str(values_of("accessModes", kustomize(K8S / "example").objects))


def test_the_manual_waits_for_the_pods_of_a_deleted_service_until_they_are_killed(installation):
    grace = max(values_of("terminationGracePeriodSeconds", installation.cluster))
    following = re.findall(r"^kubectl delete rayservice .*\n(.*)", MANUAL, re.M)
    assert following
    for line in following:
        wait = re.fullmatch(r"kubectl wait --for=delete pod -l app=(\S+) --timeout=(\d+)m", line)
        assert wait, line
        assert 60 * int(wait[2]) > grace
        selected = {name for name, labels in pod_labels(installation).items() if labels["app"] == wait[1]}
        assert selected == set(installation.groups)


def test_the_manual_explains_every_alert():
    assert set(re.findall(r"`(Gpt2Serve\w+)`", MANUAL)) == set(values_of("alert", ALERTS))
