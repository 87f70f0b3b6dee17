"""Decides what a generator replica reserves, and how many replicas the cluster fits."""

import math
from dataclasses import dataclass

from gpt2_serve.errors import StartupError
from gpt2_serve.settings import Settings

MOST_THREADS = 16  # a step of GPT-2 is too short to share among more: a larger machine gets more replicas


@dataclass(frozen=True)
class Placement:
    num_cpus: int
    num_gpus: float
    max_replicas: int
    on_gpu: bool


def place_generator(settings: Settings, nodes: list[dict[str, float]], can_grow: bool) -> Placement:
    """`nodes` holds each node's resources. A cluster that can grow is trusted to add what is missing."""
    cores = [int(node.get("CPU", 0)) for node in nodes]
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    if settings.device == "cpu" or (settings.device == "auto" and not gpus):
        largest = max(*cores, 1)
        threads = settings.threads or largest // math.ceil(largest / MOST_THREADS)
        num_cpus, num_gpus, fits = threads, 0.0, sum(count // threads for count in cores)
        lacking = f"threads is {threads}, but the largest node has {max(cores)} cores"
    elif settings.device in ("auto", "cuda"):
        num_cpus, num_gpus = 1, settings.gpus_per_replica
        per_gpu = int(1 / num_gpus + 1e-6)  # a replica cannot straddle two cards
        fits = sum(int(min(node.get("GPU", 0) * per_gpu, node.get("CPU", 0))) for node in nodes)
        lacking = f"device is {settings.device}, but Ray finds no node with a GPU and a core"
    else:
        # Ray cannot be asked for one card in particular, so the replica reserves none, and sees them all.
        fits = int(int(settings.device.partition(":")[2]) < gpus)
        num_cpus, num_gpus, can_grow = 1, 0.0, False
        lacking = f"device is {settings.device}, but Ray finds {gpus} GPUs"

    on_gpu = num_gpus > 0 or settings.device.startswith("cuda")
    if can_grow:
        return Placement(
            num_cpus, num_gpus, settings.max_replicas or max(fits, settings.min_replicas, 1), on_gpu
        )
    if not fits:
        raise StartupError(lacking)
    if settings.min_replicas > fits:
        raise StartupError(
            f"min_replicas is {settings.min_replicas}, but the cluster fits {fits} "
            + (
                "(each takes a core and its share of a GPU)"
                if on_gpu
                else f"with {num_cpus} threads each: set threads lower"
            )
        )
    return Placement(num_cpus, num_gpus, min(settings.max_replicas or fits, fits), on_gpu)
