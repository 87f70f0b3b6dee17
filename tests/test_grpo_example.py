"""The GRPO example learns. It has a process of its own, since a trainer changes global state."""

import os
import re
import subprocess
import sys

from tests.loopback import ROOT


def test_the_reward_rises(tmp_path):
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}
    one_core = {"OMP_NUM_THREADS": "1", "GPT2_SERVE_THREADS": "1", "GPT2_SERVE_DEVICE": "cpu"}
    run = subprocess.run(
        [sys.executable, ROOT / "examples/grpo.py"],
        env=os.environ | quiet | one_core,
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    first, last = map(float, re.findall(r"\d\.\d+", run.stdout.splitlines()[-1]))
    assert first < 0.45
    assert last > 0.75
