"""What the generator reports to Prometheus. Ray's exporter puts `ray_` before each name."""

import time
from typing import TYPE_CHECKING, Any

from ray.serve.metrics import Counter, Gauge, Histogram

if TYPE_CHECKING:
    from gpt2_serve.services.generator.model_pool import ModelPool
    from gpt2_serve.services.generator.stream import Stream

FIRST_TOKEN_S = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60]
TOKEN_S = [0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5]
ROWS: list[float] = [1, 2, 4, 8, 16, 32, 64, 128, 256, 512]


def tags(*names: str) -> Any:
    """Returns tag keys as a type that Ray accepts: its annotation allows only one key."""
    return names


class GeneratorMetrics:
    def __init__(self, pool: "ModelPool") -> None:
        self._pool, model = pool, tags("model")
        self._first_token = Histogram(
            "gpt2_serve_first_token_seconds",
            "From a live completion's arrival to its first token.",
            FIRST_TOKEN_S,
            model,
        )
        self._token = Histogram(
            "gpt2_serve_token_seconds", "A live completion's mean time per token.", TOKEN_S, model
        )
        self._batch_rows = Histogram("gpt2_serve_batch_rows", "Sequences in a step.", ROWS)
        self._of_engine = {
            "prompt_tokens": Counter(
                "gpt2_serve_prompt_tokens", "Tokens of prompts and scored texts.", model
            ),
            "generated": Counter("gpt2_serve_generated_tokens", "Tokens generated.", model),
            "drafted": Counter("gpt2_serve_drafted_tokens", "Tokens that speculation drafted.", model),
            "accepted": Counter("gpt2_serve_accepted_tokens", "Drafted tokens that were kept.", model),
        }
        self._events = Counter(
            "gpt2_serve_model_events", "A model's loads, evictions and failed loads.", tags("model", "event")
        )
        self._counted: dict[tuple[object, ...], int] = {}
        self._memory = Gauge("gpt2_serve_model_memory_bytes", "A model's weights in memory.", model)
        self._waiters = Gauge(
            "gpt2_serve_model_waiting_requests", "Requests that wait for it to load.", model
        )
        self._waiting = Gauge("gpt2_serve_waiting_rows", "Sequences that have not started.")
        self._running = Gauge("gpt2_serve_running_rows", "Sequences that hold cache blocks.")
        self._cache = Gauge("gpt2_serve_kv_cache_bytes", "Memory for keys and values.", tags("state"))
        self._path = Gauge(
            "gpt2_serve_kernel_path", "1 for the path in use.", tags("device", "kernels", "cuda_graphs")
        )

    def finished(self, model: str, stream: "Stream") -> None:
        if stream.first_chunk_at is not None:
            self._first_token.observe(stream.first_chunk_at - stream.opened, {"model": model})
            if (later := max(output.sequence.num_generated for output in stream.outputs) - 1) > 0:
                self._token.observe((time.monotonic() - stream.first_chunk_at) / later, {"model": model})

    def report(self) -> None:
        """Sends the figures. Call it every few seconds: Ray forgets a gauge that is not set again."""
        pool, thread = self._pool, self._pool.thread
        for _ in range(len(thread.step_rows)):
            self._batch_rows.observe(thread.step_rows.popleft())
        for name, figures in pool.figures().items():
            self._memory.set(figures.held_bytes, {"model": name})
            self._waiters.set(figures.waiting, {"model": name})
            for event, total in figures.events.items():
                self._count(self._events, total, model=name, event=event)
            for field, counter in self._of_engine.items():
                self._count(counter, getattr(figures.counters, field), model=name)
        engines = pool.engines()
        self._waiting.set(thread.waiting()[0])
        self._running.set(sum(engine.scheduler.num_running for engine in engines))
        free = sum(engine.scheduler.num_free_blocks * engine.block_bytes for engine in engines)
        whole = sum(engine.scheduler.num_blocks * engine.block_bytes for engine in engines)
        self._cache.set(free, {"state": "free"})
        self._cache.set(whole - free, {"state": "used"})
        info = pool.default_info
        graphs = str(info.cuda_graphs).lower()
        self._path.set(1, {"device": info.device, "kernels": info.kernels, "cuda_graphs": graphs})

    def _count(self, counter: Counter, total: int, **labels: str) -> None:
        key = counter, *labels.values()
        if (more := total - self._counted.get(key, 0)) > 0:
            counter.inc(more, labels)
            self._counted[key] = total
