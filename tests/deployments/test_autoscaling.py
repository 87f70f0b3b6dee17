"""The generator's policy, as the builder and a config leave it. tests/faults has a real cluster."""

from types import SimpleNamespace

import pytest
from ray.serve.config import AutoscalingConfig

from deployments.controller import completed
from gpt2_serve.cluster.autoscaling import BATCHES
from tests.deployments.test_app import deployments_on
from tests.ray_private import autoscaling_of


@pytest.fixture
def built(monkeypatch):
    return autoscaling_of(deployments_on({"CPU": 64}, monkeypatch, min_replicas=0)["Generator"])


def wanted(config, replicas, calls, batches):
    context = SimpleNamespace(
        config=config,
        current_num_replicas=replicas,
        target_num_replicas=replicas,
        total_num_requests=calls,
        aggregated_metrics={BATCHES: dict(enumerate(batches))} if batches else {},
        policy_state={},
    )
    return config.policy.get_policy()(context)[0]


@pytest.mark.parametrize(
    ("replicas", "calls", "batches", "expected"),
    [
        pytest.param(1, 8, [2], 2, id="a corpus"),
        pytest.param(2, 16, [2.5, 1.5], 4, id="a corpus on two"),
        pytest.param(2, 8, [2], 2, id="one has yet to report"),
        pytest.param(1, 48, [0.75], 3, id="many small requests"),
        pytest.param(1, 1, [1], 1, id="one large request"),
        pytest.param(3, 0, [0, 0, 0], 0, id="idle"),
        pytest.param(0, 0, [], 0, id="asleep"),
        pytest.param(0, 1, [], 1, id="woken"),
    ],
)
def test_it_asks_for_what_the_work_or_the_calls_need(built, replicas, calls, batches, expected):
    assert wanted(built, replicas, calls, batches) == expected


def test_a_config_keeps_the_policy_unless_it_names_another(built):
    def given(**options):
        return AutoscalingConfig(**completed(options, built.model_dump()))

    assert wanted(given(target_ongoing_requests=64), 1, 8, [2]) == 2
    assert wanted(given(target_ongoing_requests=64), 1, 192, [2]) == 3
    serves_own = {"policy_function": "ray.serve.autoscaling_policy:default_autoscaling_policy"}
    assert wanted(given(policy=serves_own), 1, 8, [2]) == 0.5
