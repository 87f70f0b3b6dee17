"""What a replica makes of a `user_config`. tests/graph/test_changing_models.py deploys one."""

import asyncio

import pytest

from gpt2_serve.cluster.replica_models import ReplicaModels, check_models, given_models
from gpt2_serve.errors import StartupError
from gpt2_serve.settings import load_settings

ARGS = {"served_model_name": "base", "models": {"poems": "someone/poems"}}
PINNED = {"served_model_name": "base", "models": {"poems": {"model": "someone/poems", "revision": "abc"}}}


def revisions_after(*user_configs):
    async def main():
        models = ReplicaModels(load_settings(PINNED), given_models(ARGS))
        for user_config in user_configs:
            models.reconfigure(user_config)
        return {name: models.catalog.get(name).entry.revision for name in models.catalog.names[1:]}

    return asyncio.run(main())


def test_an_entry_that_is_not_edited_keeps_the_builders_commit():
    assert revisions_after({"models": ARGS["models"] | {"new": "/new"}}) == {"poems": "abc", "new": None}
    assert revisions_after({"models": {"poems": "someone/else"}}) == {"poems": None}
    assert revisions_after({"models": {}}) == {}
    assert revisions_after({"models": {}}, {}) == {"poems": "abc"}


def test_the_environment_still_wins(monkeypatch):
    monkeypatch.setenv("GPT2_SERVE_MODELS", '{"own": "/own"}')
    assert revisions_after({"models": {"new": "/new"}}) == {"own": None}


@pytest.mark.parametrize("models", [{"a,b": "x"}, {"base": "x"}, {"a": {"modle": "x"}}, ["a"]])
def test_a_fault_is_refused_or_fails_a_start_but_leaves_a_running_replica_as_it_was(models):
    with pytest.raises(StartupError, match="models"):
        check_models(ARGS | {"models": models})
    with pytest.raises(StartupError, match="models"):
        revisions_after({"models": models})
    assert revisions_after({}, {"models": models}) == {"poems": "abc"}
