"""Tokens/s in process on the CPU: each precision against the fastest peer with weights as wide or wider."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from benchmarks.bare_engine import on_cpu, ours
from benchmarks.peers import Entrant, Setup
from tests import workloads
from tests.oracle import NEAR_TIE, NEAR_TIE_OF_PEERS, check, judge, near_tie_in
from tests.workloads import Workload

BITS = {"int16": 16, "int8": 8, "float16": 16, "float32": 32}
COMPARED = ("int16", "int8")


def compare(
    model: str, oracle: Any, tokens: list[int], peers: list[Entrant], rounds: int, sizes: list[int]
) -> dict[str, dict[str, float]]:
    """Prints and returns each entrant's tokens/s on each workload."""
    own: dict[tuple[str, bool], Entrant] = {}
    for precision, speculates in [*((p, False) for p in BITS), *((p, True) for p in COMPARED)]:
        name = f"gpt2-serve {precision}, speculating" if speculates else f"gpt2-serve {precision}"
        setup = Setup.of(ours(on_cpu(model, precision, speculates)))
        own[precision, speculates] = Entrant(name, BITS[precision], [setup], speculates)
    near_ties = {entrant: near_tie_in(precision) for (precision, _), entrant in own.items()}
    entrants = [*own.values(), *peers]
    first_choices: dict[Entrant, list[bool]] = {entrant: [] for entrant in entrants}
    speeds: dict[str, dict[Entrant, float]] = {}

    batches = (workloads.batch(tokens, size) for size in sizes)
    for workload in (*batches, workloads.prefill(tokens), workloads.solo(tokens)):
        chosen = {e: _fastest(e, workload) for e in entrants}
        for entrant, setup in chosen.items():
            outputs = setup.generate(workload)
            check(oracle, entrant.name, workload, outputs, near_ties.get(entrant, NEAR_TIE_OF_PEERS))
            first_choices[entrant] += judge(oracle, workload, outputs, NEAR_TIE)[0]
        times: dict[Entrant, list[float]] = {entrant: [] for entrant in chosen}
        for _ in range(rounds):
            for entrant, setup in chosen.items():
                time.sleep(0.3)  # the last entrant's threads spin for a while
                times[entrant].append(setup.seconds(workload))
        speeds[workload.name] = {e: workload.counted_tokens / statistics.median(t) for e, t in times.items()}
        print(workload.name, {e.name: [round(each, 2) for each in t] for e, t in times.items()}, flush=True)

    errors = {entrant: 1 - statistics.mean(found) for entrant, found in first_choices.items()}
    print(f"\n| Tokens/s | {' | '.join(speeds)} | Wrong tokens |\n{'|---' * (len(speeds) + 2)}|")
    for entrant in entrants:
        cells = (f"{row[entrant]:.0f}" for row in speeds.values())
        print(f"| {entrant.name} | {' | '.join(cells)} | {errors[entrant]:.1%} |")
    print("\n| Workload | Ours | The fastest peer | Ratio |\n|---|---|---|---|")
    for precision in COMPARED:
        fair = [peer for peer in peers if peer.bits >= BITS[precision]]
        plain = [peer for peer in fair if not peer.speculates]
        for (speculates, rivals), (name, row) in product(((False, plain), (True, fair)), speeds.items()):
            entrant = own[precision, speculates]
            rival = max(rivals, key=row.__getitem__)
            print(
                f"| {name} | {entrant.name} | {rival.name} | {row[entrant] / row[rival]:.2f}x |", flush=True
            )
    return {name: {entrant.name: speed for entrant, speed in row.items()} for name, row in speeds.items()}


def compare_stream(model: str, oracle: Any, tokens: list[int], peers: list[Entrant], rounds: int) -> None:
    """Prints the speed of one sampled sequence, against peers that sample too, and that are spared it."""
    greedy = workloads.solo(tokens)
    sampled = workloads.sampled(greedy)
    plain = [peer for peer in peers if peer.bits <= 16 and not peer.speculates]
    runs: dict[tuple[str, str], Callable[[], float]] = {}
    for peer, workload in product(plain, (sampled, greedy)):
        setup = _fastest(peer, workload)
        check(oracle, peer.name, workload, setup.generate(workload), NEAR_TIE_OF_PEERS)
        runs[peer.name, workload.name] = partial(setup.seconds, workload)
    for precision in COMPARED:
        setup = Setup.of(ours(engine := on_cpu(model, precision, speculation=True)))
        check(oracle, precision, sampled, setup.generate(sampled), near_tie_in(precision))
        runs[precision, sampled.name] = partial(setup.seconds, sampled)
        if draft := engine.self_draft:
            print(f"{precision}'s draft: {draft.copy.nbytes / 1e6:.0f} MB, {draft.copy.share:.2f} of it")
    found: dict[tuple[str, str], list[float]] = {key: [] for key in runs}
    for _, (key, run) in product(range(rounds), runs.items()):
        time.sleep(0.3)
        found[key].append(greedy.new_tokens / run())
    speeds = {key: statistics.median(each) for key, each in found.items()}
    print("\n| Tokens/s | Workload | Median | Rounds |\n|---|---|---|---|")
    for key, each in found.items():
        print(f"| {' | '.join(key)} | {speeds[key]:.0f} | {[round(speed) for speed in each]} |")
    print("\n| Ours, sampled | The fastest peer | Its workload | Ratio |\n|---|---|---|---|")
    for precision, workload in product(COMPARED, (sampled, greedy)):
        fair = ((peer.name, workload.name) for peer in plain if peer.bits >= BITS[precision])
        rival = max(fair, key=speeds.__getitem__)
        ratio = speeds[precision, sampled.name] / speeds[rival]
        print(f"| {precision} | {' | '.join(rival)} | {ratio:.2f}x |", flush=True)


def _fastest(entrant: Entrant, workload: Workload) -> Setup:
    if len(entrant.setups) == 1:
        return entrant.setups[0]
    short = replace(workload, requests=workload.requests[: max(workload.clients, 2)])
    # A short workload is tried twice, since a first run includes warming up.
    tries = 2 if short.new_tokens < 1000 else 1
    return min(entrant.setups, key=lambda setup: min(setup.seconds(short) for _ in range(tries)))
