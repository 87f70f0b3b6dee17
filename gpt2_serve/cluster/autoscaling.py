"""The generator's autoscaling policy. Serve's controller imports it, and runs it at every turn."""

from typing import Any

from ray.serve.autoscaling_policy import replica_queue_length_autoscaling_policy
from ray.serve.config import AutoscalingContext

BATCHES = "batches"  # the metric: the work that a generator holds


def generator_policy(context: AutoscalingContext) -> tuple[float, dict[str, Any]]:
    """Asks for a generator for each batch of work, or for as many as the number of calls needs.

    The calls cover what no engine holds yet, as when there is no replica. Serve adds bounds and delays.
    """
    for_calls, state = replica_queue_length_autoscaling_policy(context)
    for_work = sum((context.aggregated_metrics or {}).get(BATCHES, {}).values())
    return max(for_calls, for_work), state
