"""The actor of `--ray`, called as Ray Data calls it, with no cluster."""

import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock, patch

from gpt2_serve.cluster import shards


def test_shards_that_arrive_together_share_one_stage(monkeypatch):
    monkeypatch.setattr(shards, "actor_settings", dict)
    make_stage = Mock(side_effect=lambda _: time.sleep(0.2) or str.upper)
    with patch("threading.Thread"):  # its heartbeat would outlive the test
        actor = shards.ShardActor(make_stage, Mock())
    assert not make_stage.called
    with ThreadPoolExecutor(shards.SHARDS_AT_ONCE) as pool:
        blocks = list(pool.map(actor, [shards._packed(0, "a"), shards._packed(1, "b")]))
    assert list(map(shards._unpacked, blocks)) == [(0, "A"), (1, "B")]
    assert make_stage.call_count == 1
