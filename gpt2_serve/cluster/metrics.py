"""What the generator reports to Prometheus. Ray's exporter puts `ray_` before each name."""

import time
from typing import TYPE_CHECKING, Any

from ray.serve.metrics import Counter, Gauge, Histogram

if TYPE_CHECKING:
    from gpt2_serve.services.generator.engine_thread import EngineThread
    from gpt2_serve.services.generator.stream import Stream

FIRST_TOKEN_S = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60]
TOKEN_S = [0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5]
ROWS: list[float] = [1, 2, 4, 8, 16, 32, 64, 128, 256, 512]


def tags(*names: str) -> Any:
    """Returns tag keys as a type that Ray accepts: its annotation allows only one key."""
    return names


class GeneratorMetrics:
    def __init__(self, thread: "EngineThread") -> None:
        self._thread = thread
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
            if (later := max(output.sequence.num_generated for output in stream.outputs) - 1) > 0:
                self._token.observe((time.monotonic() - stream.first_chunk_at) / later)

    def report(self) -> None:
        """Sends the figures. Call it every few seconds: Ray forgets a gauge that is not set again."""
        thread, info = self._thread, self._thread.info
        engine, scheduler = thread.engine, thread.engine.scheduler
        for _ in range(len(thread.step_rows)):
            self._batch_rows.observe(thread.step_rows.popleft())
        for name, counter in self._counters.items():
            if more := getattr(engine.counters, name) - self._counted[name]:
                counter.inc(more)
                self._counted[name] += more
        self._waiting.set(thread.waiting()[0])
        self._running.set(scheduler.num_running)
        free = scheduler.num_free_blocks
        self._cache.set(free * engine.block_bytes, {"state": "free"})
        self._cache.set((scheduler.num_blocks - free) * engine.block_bytes, {"state": "used"})
        graphs = str(info.cuda_graphs).lower()
        self._path.set(1, {"device": info.device, "kernels": info.kernels, "cuda_graphs": graphs})
