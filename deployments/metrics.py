"""What the generator reports to Prometheus. Ray's exporter puts `ray_` before each name."""

import time
from typing import TYPE_CHECKING, Any

from ray.serve.metrics import Counter, Gauge, Histogram

if TYPE_CHECKING:
    from gpt2_serve.worker.stream import Stream
    from gpt2_serve.worker.worker import Worker

FIRST_TOKEN_S = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60]
TOKEN_S = [0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5]
ROWS: list[float] = [1, 2, 4, 8, 16, 32, 64, 128, 256, 512]


def tags(*names: str) -> Any:
    """Ray's annotation allows only one."""
    return names


class GeneratorMetrics:
    def __init__(self, worker: "Worker") -> None:
        self._worker = worker
        self._first_token = Histogram(
            "gpt2_serve_first_token_seconds",
            "From a live completion's arrival to its first token.",
            FIRST_TOKEN_S,
        )
        self._token = Histogram(
            "gpt2_serve_token_seconds", "A live completion's mean time per token.", TOKEN_S
        )
        self._batch_rows = Histogram("gpt2_serve_batch_rows", "Sequences in a step.", ROWS)
        self._counters = {
            "prompt_tokens": Counter("gpt2_serve_prompt_tokens", "Tokens of prompts and scored texts."),
            "generated": Counter("gpt2_serve_generated_tokens", "Tokens generated."),
            "drafted": Counter("gpt2_serve_drafted_tokens", "Tokens that speculation drafted."),
            "accepted": Counter("gpt2_serve_accepted_tokens", "Drafted tokens that were kept."),
        }
        self._counted = dict.fromkeys(self._counters, 0)
        self._waiting = Gauge("gpt2_serve_waiting_rows", "Sequences that have not started.")
        self._running = Gauge("gpt2_serve_running_rows", "Sequences that hold cache blocks.")
        self._cache = Gauge("gpt2_serve_kv_cache_bytes", "Memory for keys and values.", tags("state"))
        self._path = Gauge(
            "gpt2_serve_kernel_path", "1 for the path in use.", tags("device", "kernels", "cuda_graphs")
        )

    def finished(self, stream: "Stream") -> None:
        if stream.first_chunk_at is not None:
            self._first_token.observe(stream.first_chunk_at - stream.opened)
            if (later := max(row.sequence.num_generated for row in stream.rows) - 1) > 0:
                self._token.observe((time.monotonic() - stream.first_chunk_at) / later)

    def report(self) -> None:
        """Call every few seconds: Ray forgets a gauge that is not set again."""
        worker, info = self._worker, self._worker.info
        engine, scheduler = worker.engine, worker.engine.scheduler
        for _ in range(len(worker.step_rows)):
            self._batch_rows.observe(worker.step_rows.popleft())
        for name, counter in self._counters.items():
            if more := getattr(engine.counters, name) - self._counted[name]:
                counter.inc(more)
                self._counted[name] += more
        self._waiting.set(worker.waiting()[0])
        self._running.set(scheduler.num_running)
        free = scheduler.num_free_blocks
        self._cache.set(free * engine.block_bytes, {"state": "free"})
        self._cache.set((scheduler.num_blocks - free) * engine.block_bytes, {"state": "used"})
        graphs = str(info.cuda_graphs).lower()
        self._path.set(1, {"device": info.device, "kernels": info.kernels, "cuda_graphs": graphs})
