import pytest

from gpt2_serve.cluster.placement import Placement, place_generator
from gpt2_serve.errors import StartupError
from gpt2_serve.settings import load_settings


@pytest.mark.parametrize(
    ("args", "nodes", "expected"),
    [
        ({}, [{"CPU": 1}], Placement(1, 0, 1, False)),
        ({}, [{"CPU": 2}], Placement(2, 0, 1, False)),
        ({"max_replicas": 9}, [{"CPU": 2}], Placement(2, 0, 1, False)),
        ({"threads": 1}, [{"CPU": 2}], Placement(1, 0, 2, False)),
        ({}, [{"CPU": 24}], Placement(12, 0, 2, False)),
        ({}, [{}, {"CPU": 8}, {"CPU": 8}, {"CPU": 4}], Placement(8, 0, 2, False)),
        ({}, [{"CPU": 8, "GPU": 2}], Placement(1, 1, 2, True)),
        ({"gpus_per_replica": 0.3}, [{"CPU": 8, "GPU": 2}], Placement(1, 0.3, 6, True)),
        ({"gpus_per_replica": 0.1}, [{"CPU": 8, "GPU": 1}], Placement(1, 0.1, 8, True)),
        ({"device": "cpu"}, [{"CPU": 8, "GPU": 2}], Placement(8, 0, 1, False)),
        ({"device": "cuda:1"}, [{"CPU": 8, "GPU": 2}], Placement(1, 0, 1, True)),
    ],
    ids=str,
)
def test_it_uses_what_there_is_and_asks_for_no_more(args, nodes, expected):
    assert place_generator(load_settings(args), nodes, can_grow=False) == expected


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ({"device": "cuda"}, "no node with a GPU"),
        ({"device": 0}, "finds 0 GPUs"),
        ({"threads": 3}, "has 2 cores"),
        ({"min_replicas": 2}, "set threads lower"),
    ],
)
def test_what_could_never_be_scheduled_stops_the_start(args, words):
    with pytest.raises(StartupError, match=words):
        place_generator(load_settings(args), [{"CPU": 2}], can_grow=False)


def test_a_cluster_that_can_grow_need_not_have_its_workers_yet():
    settings = load_settings({"device": "cuda", "max_replicas": 4})
    assert place_generator(settings, [{}], can_grow=True) == Placement(1, 1, 4, True)
