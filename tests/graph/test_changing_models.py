"""Models that change on a real cluster, by `model_dir` and by a new config, with no restart."""

import copy

import psutil
import pytest

from gpt2_serve.cluster import local
from tests.loopback import wait_for
from tests.models import oracle_greedy
from tests.several_models.conftest import publish, save_adapter

NAME = "café"  # Ray refuses a metric's tag that is not ASCII
PROMPT = [15496, 995]
BODY = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def adapters(tiny_folder, tmp_path_factory):
    """Two folders, each with the ids that PEFT generates."""
    folders = [tmp_path_factory.mktemp("adapter") for _ in range(2)]
    ids = [
        oracle_greedy(save_adapter(tiny_folder, each, seed), PROMPT, 8) for seed, each in enumerate(folders)
    ]
    assert ids[0] != ids[1]
    return list(zip(map(str, folders), ids, strict=True))


def ask(http, name):
    reply = http.post("/v1/completions", json=BODY | {"model": name})
    return reply.json()["choices"][0]["token_ids"] if reply.is_success else reply.status_code


def queued(http, name):
    location = (
        http.post("/add_prompt", json={"text": "Hello", "model": name}).raise_for_status().headers["Location"]
    )
    return http.get(location, params={"wait": 60}).json()["status"]


def replica_pids():
    """Leaves out the deployments that scale to zero."""
    titles = {
        process.pid: " ".join(process.cmdline()) for process in psutil.Process().children(recursive=True)
    }
    kinds = (":Ingress", ":Generator", ":Tokenizer", ":Cache", ":Jobs")
    return {pid for pid, title in titles.items() if any(kind in title for kind in kinds)}


def test_every_deployment_follows_model_dir(graph, http, adapters):
    link = graph.model_dir / NAME
    for folder, ids in adapters:
        publish(link, folder)
        wait_for(lambda ids=ids: ask(http, NAME) == ids)
        assert (
            http.post("/tokenize", json={"model": NAME, "prompt": "Hello world"}).json()["tokens"] == PROMPT
        )
        assert queued(http, NAME) == "done"
    link.unlink()
    wait_for(lambda: ask(http, NAME) == 404)


def test_a_config_with_other_models_restarts_no_replica(graph, http, adapters):
    def deploy(args=(), user_config=None):
        config = copy.deepcopy(graph.config)
        application = config["applications"][0]
        application["args"].update(args)
        if user_config:
            application["deployments"] = [
                {"name": name, "user_config": user_config} for name in ("Ingress", "Generator", "Jobs")
            ]
        local.deploy(config, graph.logs)

    (first, first_ids), (second, second_ids) = adapters
    pids = replica_pids()
    assert len(pids) >= 5
    deploy({"models": {"poems": first}})
    wait_for(lambda: ask(http, "poems") == first_ids)
    assert queued(http, "poems") == "done"
    deploy(user_config={"models": {"poems": {"model": second}}})  # which needs no patch
    wait_for(lambda: ask(http, "poems") == second_ids)
    deploy()
    wait_for(lambda: ask(http, "poems") == 404)
    assert replica_pids() == pids
