"""Binds the graph: Ingress -> Tokenizer, Generator, Cache, Embedder, Pipeline, Jobs."""

import logging
from typing import Any

import ray
from ray import serve

from deployments.cache import Cache
from deployments.embedder import Embedder
from deployments.generator import Batching, Generator
from deployments.ingress import Ingress
from deployments.jobs import bind_jobs
from deployments.pipeline import Pipeline
from deployments.tokenizer import Tokenizer
from gpt2_serve.cluster.autoscaling import generator_policy
from gpt2_serve.cluster.on_demand import from_zero
from gpt2_serve.cluster.options import COMMON, DRAIN_S, SEE_ALL_GPUS, actor_options, on_kuberay, scaling
from gpt2_serve.cluster.placement import Placement, place_generator
from gpt2_serve.cluster.replica_models import given_models
from gpt2_serve.cluster.secret_settings import refuse_secrets, without_secrets
from gpt2_serve.cluster.shared_commits import sharing_commits
from gpt2_serve.models.spec import pinned
from gpt2_serve.services.hosted.task_names import task_of
from gpt2_serve.settings import Settings, environment_warnings, load_settings, missing_model_warnings

logger = logging.getLogger("ray.serve")


def build(args: dict[str, Any]) -> serve.Application:
    """The application builder: `args` are the settings."""
    refuse_secrets(args)
    asked = load_settings(args)
    with_secrets = pinned(asked, wait_for_hub=True)
    settings, withheld = without_secrets(with_secrets)
    given = given_models(args)
    for warning in (*environment_warnings(), *missing_model_warnings(settings)):
        logger.warning(warning)
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    light_replicas = max(2, int(sum(node.get("CPU", 0) for node in nodes)) // 4)
    in_flight, can_grow = settings.max_in_flight, on_kuberay()
    several_nodes = can_grow or len(nodes) > 1
    same_commits = sharing_commits(asked, settings, several_nodes)

    tokenizer = serve.deployment(
        same_commits(Tokenizer),
        **COMMON,
        ray_actor_options=actor_options(),
        max_ongoing_requests=512,
        max_queued_requests=in_flight,
        autoscaling_config=scaling(1, light_replicas, target=16),
    )
    cache = serve.deployment(
        Cache,
        **COMMON,
        health_check_period_s=2,
        ray_actor_options=actor_options(),
        max_ongoing_requests=512,
        max_queued_requests=in_flight,
    )
    ingress = serve.deployment(
        same_commits(Ingress),
        **COMMON,
        user_config={},
        ray_actor_options=actor_options(),
        max_ongoing_requests=2 * in_flight,  # above its own limit, so that the rest get a 429 and do not wait
        autoscaling_config=scaling(settings.workers, max(settings.workers, light_replicas), target=128),
        graceful_shutdown_timeout_s=DRAIN_S,
    )
    generator = _generator(same_commits(Generator), settings, place_generator(settings, nodes, can_grow))
    backends = {
        "tokenizer": tokenizer.bind(settings),
        "generator": generator.bind(settings, given),
        "cache": cache.bind(settings),
        "embedder": from_zero(same_commits(Embedder), settings, light_replicas, "gpus_per_embedder"),
    }
    jobs = bind_jobs(with_secrets, given, backends, several_nodes)
    task_of(settings)  # a task that cannot be run stops the start
    pipeline = from_zero(same_commits(Pipeline), settings, light_replicas, "gpus_per_pipeline")
    return ingress.bind(settings, withheld, given, backends, pipeline, jobs)


def _generator(kind: type, settings: Settings, placement: Placement) -> serve.Deployment:
    options = actor_options(placement.num_cpus, placement.num_gpus)
    if placement.on_gpu and not placement.num_gpus:
        options["runtime_env"]["env_vars"] |= SEE_ALL_GPUS
    by_calls = scaling(settings.min_replicas, placement.max_replicas, target=128 if placement.on_gpu else 16)
    return serve.deployment(
        kind,
        **COMMON,
        ray_actor_options=options,
        user_config=Batching().model_dump(),
        max_ongoing_requests=settings.max_in_flight,
        max_queued_requests=settings.max_in_flight,
        autoscaling_config=by_calls | {"policy": {"policy_function": generator_policy}},
        graceful_shutdown_timeout_s=DRAIN_S,
        health_check_period_s=2,
        max_constructor_retry_count=3,
    )
