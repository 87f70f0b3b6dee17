"""Decides how many actors a bulk run has, and what each reserves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpt2_serve.errors import StartupError

Nodes = Sequence[Mapping[str, float]]  # each node's resources

LEAST_USE = 0.95  # of the cores. Past this, fewer and larger actors are better: each holds the weights


@dataclass(frozen=True)
class ActorPool:
    size: int
    num_cpus: int
    num_gpus: int


def plan_pool(device: str, nodes: Nodes, free: Nodes, most_threads: int) -> ActorPool:
    """Returns an actor for each GPU, or else the largest equal actors that fill the nodes' cores.

    They are sized for the cores that are `free`, so that some can start beside other jobs. The rest start as
    those jobs end.
    """
    if device not in ("auto", "cpu", "cuda"):
        raise StartupError(f"device is {device}, but Ray chooses the GPUs: use auto, cpu or cuda")
    gpus = sum(int(min(node.get("GPU", 0), node.get("CPU", 0))) for node in nodes)
    if device != "cpu" and gpus:
        return ActorPool(gpus, 1, 1)
    if device == "cuda":
        raise StartupError("device is cuda, but Ray finds no node with a GPU and a core")
    if not _fitting(nodes, 1):
        raise StartupError("Ray finds no node with a core: add a worker to the cluster")
    room = free if _fitting(free, 1) else nodes
    enough = LEAST_USE * _fitting(room, 1)
    threads = max(count for count in range(1, most_threads + 1) if count * _fitting(room, count) >= enough)
    return ActorPool(_fitting(nodes, threads), threads, 0)


def _fitting(nodes: Nodes, threads: int) -> int:
    return sum(int(node.get("CPU", 0)) // threads for node in nodes)
