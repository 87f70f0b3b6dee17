"""What speculation gains or costs on each workload.

Two engines, one with it and one without, take turns step by step, so the machine's drift falls on both alike.
"""

import time
from dataclasses import replace

from benchmarks.bare_engine import on_cpu, steps
from gpt2_serve.engine.engine import Counters, Engine
from tests import workloads
from tests.workloads import Workload


def race(engines: list[Engine], workload: Workload) -> list[float]:
    """Returns each engine's seconds. The one that is behind takes the next step."""
    running = {engine: steps(engine, workload) for engine in engines}
    seconds, texts = dict.fromkeys(engines, 0.0), {}
    for engine in engines:
        engine.counters = Counters()
    while running:
        engine = min(running, key=lambda engine: engine.counters.tokens)
        start = time.perf_counter()
        sequences = next(running[engine], None)
        seconds[engine] += time.perf_counter() - start
        if sequences is None:
            del running[engine]
        else:
            texts[engine] = [sequence.tokens for sequence in sequences]
    if texts[engines[0]] != texts[engines[1]]:
        raise SystemExit(f"speculation changed the text of {workload.name}")
    return list(seconds.values())


def compare(model: str, tokens: list[int], rounds: int) -> None:
    solo, four = workloads.solo(tokens), workloads.batch(tokens, 4)
    loads = [
        solo,
        workloads.sampled(solo),
        replace(solo, name="solo, at temperature 1.5", temperature=1.5),
        workloads.sampled(workloads.late(tokens)),
        workloads.sampled(workloads.batch(tokens, 2)),
        four,
        workloads.sampled(four),
        workloads.batch(tokens, 8),
        workloads.sampled(workloads.batch(tokens, 8)),
        workloads.batch(tokens, 32),
        workloads.crowd(tokens),
    ]
    print("\n| Speculation | Precision | Speed with it | Drafted | Accepted |\n|---|---|---|---|---|")
    for precision in ("int16", "int8"):
        engines = [on_cpu(model, precision, speculation) for speculation in (False, True)]
        race(engines, workloads.batch(tokens, 32))  # touches the cache's memory
        for workload in loads:
            found = [race(engines, workload) for _ in range(rounds if workload.new_tokens < 1000 else 1)]
            without, with_it = map(sum, zip(*found, strict=True))
            counters = engines[1].counters
            cells = workload.name, precision, f"{without / with_it:.2f}x", counters.drafted, counters.accepted
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
