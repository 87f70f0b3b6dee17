"""Freezing changes the whole process, so it is tried in another."""

import subprocess
import sys

SCRIPT = """
import gc
from gpt2_serve.machine import heap

loaded = [[] for _ in range(100_000)]
heap.freeze()
full = []
gc.callbacks.append(lambda phase, info: phase == "start" and info["generation"] == 2 and full.append(1))
serving = [[] for _ in range(200_000)]
print(len(full))
del serving
heap.collect_if_frozen()
print(len(full), len(gc.get_objects()) < 1000)
"""


def test_a_full_collection_waits_until_the_process_is_idle_and_skips_what_was_loaded():
    printed = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True)
    assert printed.stdout.split() == ["0", "1", "True"]
