"""tests/clusters/test_start.py has a partial `autoscaling_config` on a real controller."""

import pytest
from ray.serve.config import AutoscalingConfig

from deployments.controller import completed
from gpt2_serve.cluster.options import scaling


@pytest.mark.parametrize(
    ("built", "given", "bounds"),
    [
        (scaling(2, 8, 16), {"target_ongoing_requests": 64}, (2, 2, 8)),
        (scaling(0, 8, 16) | {"initial_replicas": 0}, {"upscale_delay_s": 1}, (0, 0, 8)),
        (scaling(2, 8, 16), {"max_replicas": 1}, (1, 1, 1)),
        (scaling(1, 2, 16), {"min_replicas": 4}, (4, None, 4)),
        (scaling(2, 4, 16), {"initial_replicas": 1}, (1, 1, 4)),
        (scaling(1, 2, 16), {"initial_replicas": 3}, (1, 3, 3)),
        (scaling(1, 2, 16), {"min_replicas": 0, "max_replicas": 5}, (0, None, 5)),
    ],
)
def test_what_a_config_leaves_out_is_the_builders_and_yields_to_what_it_names(built, given, bounds):
    merged = AutoscalingConfig(**completed(given, AutoscalingConfig(**built).model_dump())).model_dump()
    assert (merged["min_replicas"], merged["initial_replicas"], merged["max_replicas"]) == bounds
    assert merged["downscale_delay_s"] == built["downscale_delay_s"]
    assert given.items() <= merged.items()
