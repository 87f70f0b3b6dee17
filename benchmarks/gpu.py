"""Tokens/s on a GPU, against transformers' `generate`: eager, and compiled with a static cache.

It uses random weights of GPT-2 small's shapes, so it needs no network.
"""

import argparse
import copy
import math
import statistics
import sys
import timeit
from dataclasses import replace
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks import contenders, workloads
from benchmarks.oracle import check, checkpoint_of
from gpt2_serve.engine.load import load_engine
from gpt2_serve.engine.sizing import EngineOptions

OURS, EAGER = "gpt2-serve", "transformers, eager"


def timed(
    oracle: Any, name: str, generate: contenders.Contender, workload: workloads.Workload, rounds: int
) -> float:
    torch.compiler.reset()  # or a new batch size would get slower code, made for any size
    generate(workload)
    check(oracle, name, replace(workload, requests=workload.requests[:4]), generate(workload)[:4])
    # Each call ends with a copy to the host, which waits for the device.
    return statistics.median(
        timeit.repeat(lambda: generate(workload), "gc.enable()", number=1, repeat=rounds)
    )


def compare(oracle: Any, device: str, sizes: list[int], rounds: int) -> None:
    engine = load_engine(
        checkpoint_of(oracle),
        EngineOptions(
            device,
            max_running_rows=max(sizes),
            kv_cache_bytes=2 << 30,
            prefix_cache_bytes=0,
            speculation=False,
        ),
    )
    print(
        f"{engine.kernels.name} kernels, {'with' if engine.graphs else 'no'} CUDA graphs",
        *engine.warnings,
        sep="\n",
    )
    peer = copy.deepcopy(oracle).to(device, torch.float32 if device == "cpu" else torch.float16)
    entrants = {
        OURS: contenders.ours(engine),
        EAGER: contenders.transformers(peer),
        # On a GPU, `generate` compiles the step when its cache is static.
        "transformers, compiled": contenders.transformers(copy.deepcopy(peer), cache_implementation="static"),
    }
    tokens = torch.randint(oracle.config.vocab_size, (32 * max(sizes),)).tolist()
    print(f"\n| Tokens/s | {' | '.join(entrants)} | against eager | ms a step |")
    print("|---" * (len(entrants) + 3) + "|")
    for size in sizes:
        workload = workloads.batch(tokens, size)
        seconds = {}
        for name, generate in entrants.items():
            try:
                seconds[name] = timed(oracle, name, generate, workload, rounds)
            except Exception as error:  # a peer that does not compile here must not cost the other figures
                if name == OURS:
                    raise
                print(f"{name} failed on {workload.name}: {error}", file=sys.stderr)
                seconds[name] = math.nan
        speeds = " | ".join(f"{workload.new_tokens / value:,.0f}" for value in seconds.values())
        step_ms = 1000 * seconds[OURS] * size / workload.new_tokens
        print(
            f"| {workload.name} | {speeds} | {seconds[EAGER] / seconds[OURS]:.1f}x | {step_ms:.2f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="the median counts")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit(f"PyTorch {torch.__version__} finds no CUDA device")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    torch.manual_seed(0)
    compare(GPT2LMHeadModel(GPT2Config()).eval(), "cuda", [1, 4, 32, 256], args.rounds)


if __name__ == "__main__":
    main()
