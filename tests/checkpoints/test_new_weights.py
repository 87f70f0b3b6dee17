"""A runtime that takes new weights answers as a fresh load of them does, whatever is cached or evicted."""

import errno
import shutil
from unittest.mock import Mock

import pytest
import torch

from gpt2_serve import ServeError, StartupError
from gpt2_serve.core.requests import CompletionBody
from gpt2_serve.engine.kernels.cpu.weights import WeightStore
from gpt2_serve.library.changes import staged_weights
from tests.checkpoints.runtimes import adapted, complete, letters, oracle_scores, save, scores, small, swap

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft.*")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Three saved models, by their seeds."""
    return [save(small(seed), tmp_path_factory.mktemp("model")) for seed in range(3)]


def assert_serves(runtime, seed, name=None):
    assert scores(runtime, name) == pytest.approx(oracle_scores(small(seed)), abs=1e-4)


@pytest.mark.parametrize("max_model_len", [None, 12])
def test_each_kind_of_weights_gives_a_fresh_loads_answers(max_model_len, folders, started):
    settings = {"precision": "auto", "cache_bytes": 1 << 20, "max_model_len": max_model_len}
    fresh = [started(folder, **settings) for folder in folders]
    runtime = started(folders[0], **settings)
    fingerprints = [complete(runtime).fingerprint]
    for seed, weights in ((1, small(1)), (2, small(2).state_dict()), (1, folders[1])):
        swap(runtime, weights)
        assert scores(runtime) == scores(fresh[seed])
        assert complete(runtime, logprobs=1).results == complete(fresh[seed], logprobs=1).results
        fingerprints.append(complete(runtime).fingerprint)
    assert len(set(fingerprints)) == 4
    assert fingerprints[-1] == complete(fresh[1]).fingerprint


def test_stop_ids_and_defaults_follow_the_weights(folders, started):
    def described():
        info = runtime.run(runtime.flows().load)
        return info.stop_ids, info.defaults.get("max_tokens")

    runtime, model = started(folders[0], generation_config="model"), small(1)
    model.generation_config.update(eos_token_id=5, max_new_tokens=3)
    swap(runtime, model)
    assert described() == ({0, 5}, 3)
    swap(runtime, model.state_dict())
    assert described() == ({0, 5}, 3)
    swap(runtime, model.state_dict(), config=small(eos_token_id=7).config)
    assert described() == ({7}, None)


def test_the_old_weights_serve_until_a_commit_and_after_a_failure(folders, started):
    runtime, broken = started(folders[0]), small(1)
    before = scores(runtime), complete(runtime)
    with staged_weights(runtime, small(1)):
        assert (scores(runtime), complete(runtime)) == before
    with torch.no_grad():
        broken.transformer.h[1].mlp.c_proj.weight[0, 0] = torch.nan
    for weights, message in (
        (broken, "h.1.mlp.c_proj.weight holds NaN"),
        (small(n_head=2), "has n_head 2, but the served model has 3: make a new LLM"),
        (small(n_positions=32), "n_positions 32.*new LLM"),
        (small(vocab_size=21).state_dict(), r"wte.weight has shape \[21, 12\].*new LLM"),
        (small(n_layer=3).state_dict(), "holds 'h.2.*new LLM"),
        (adapted(small()).state_dict(), "pass the PEFT model itself"),
        (folders[0] + "/none", "does not exist"),
    ):
        with pytest.raises(StartupError, match=message):
            swap(runtime, weights)
    assert (scores(runtime), complete(runtime)) == before


def test_a_commit_follows_a_request_that_was_just_cancelled(folders, started):
    runtime = started(folders[0])
    body = CompletionBody.of(prompt="a", n=2000, max_tokens=15, ignore_eos=True)
    for seed in (1, 2):
        with staged_weights(runtime, small(seed)) as commit:
            running = runtime.complete(body)
            scores(runtime)
            running.cancel()
            commit()
        assert_serves(runtime, seed)


def test_a_later_adapter_takes_the_base_in_the_settings(folders, started, tmp_path):
    first, second = adapted(small()), adapted(small(), r=2)
    runtime = started(save(first, tmp_path / "first"), base_model=folders[0])
    swap(runtime, save(second, tmp_path / "second"))
    assert scores(runtime) == pytest.approx(oracle_scores(second), abs=1e-4)
    swap(runtime, folders[1])
    assert_serves(runtime, 1)


@pytest.fixture
def one_at_a_time(started, monkeypatch):
    """Starts a runtime whose budget holds only one of its models."""
    monkeypatch.setattr("gpt2_serve.services.generator.bases.default_model_memory", lambda *_: 1)
    return started


@pytest.mark.parametrize("kernels", ["auto", "reference", "full disk"])
def test_an_eviction_never_brings_the_old_weights_back(
    kernels, folders, one_at_a_time, monkeypatch, tmp_path
):
    if kernels == "full disk":
        monkeypatch.setattr(WeightStore, "swap_out", Mock(side_effect=OSError(errno.ENOSPC, "full")))
    own = shutil.copytree(folders[1], tmp_path / "own")
    settings = {"tokenizer": letters(), "kernels": kernels.replace("full disk", "auto")}
    runtime = one_at_a_time(small(0), models={"a": own, "b": folders[2]}, **settings)
    swap(runtime, small(3), "a")  # which has never loaded
    shutil.rmtree(own)
    for name, seed in ((None, 0), ("a", 3), ("b", 2)):
        assert_serves(runtime, seed, name)

    with staged_weights(runtime, folders[0], "b") as commit:
        assert_serves(runtime, 3, "a")  # which evicts it
        commit()
    swap(runtime, small(4), "a")
    for name, seed in 2 * (("b", 0), ("a", 4), (None, 0)):
        assert_serves(runtime, seed, name)
    assert runtime._pool.stats()["evictions"] >= 10


def test_weights_that_a_swap_file_has_lost_are_not_replaced(folders, one_at_a_time, monkeypatch):
    runtime = one_at_a_time(folders[0], models={"a": folders[1]})
    swap(runtime, small(2))
    scores(runtime, "a")
    monkeypatch.setattr(WeightStore, "swap_in", Mock(side_effect=OSError("cut short")))
    monkeypatch.setattr("gpt2_serve.services.generator.served.RETRY_AFTER_S", 0)
    for message in ("cut short", "came from memory, and have been lost"):
        with pytest.raises(ServeError, match=message):
            scores(runtime)
