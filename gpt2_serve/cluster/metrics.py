"""What the generator reports to Prometheus. Ray's exporter puts `ray_` before each name."""

import collections
import time
from typing import TYPE_CHECKING, Any

from ray.serve.metrics import Counter, Gauge, Histogram

if TYPE_CHECKING:
    from gpt2_serve.services.generator.model_pool import ModelPool
    from gpt2_serve.services.generator.served import ModelFigures
    from gpt2_serve.services.generator.stream import Stream

FIRST_TOKEN_S = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60]
TOKEN_S = [0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5]
ROWS: list[float] = [1, 2, 4, 8, 16, 32, 64, 128, 256, 512]
# Ray never forgets a counter's series, so only so many models are labelled by name.
MOST_LABELS = 64
OTHERS = "(others, summed)"  # no model's name has a comma
OTHERS_A_REPORT = 256  # the rest keep their last figures until their turn

Totals = collections.Counter[tuple[Counter, str, str]]  # by metric, model's label and any event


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
        self._labelled = {pool.default_name}
        self._turns: list[str] = []
        self._last: dict[str, ModelFigures] = {}  # by name
        self._held_bytes: collections.Counter[str] = collections.Counter()  # by label
        self._num_waiting: collections.Counter[str] = collections.Counter()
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
            labels = {"model": self._label(model)}
            self._first_token.observe(stream.first_chunk_at - stream.opened, labels)
            if (later := max(output.sequence.num_generated for output in stream.outputs) - 1) > 0:
                self._token.observe((time.monotonic() - stream.first_chunk_at) / later, labels)

    def report(self) -> None:
        """Sends the figures. Call it every few seconds: Ray forgets a gauge that is not set again."""
        pool, thread = self._pool, self._pool.thread
        for _ in range(len(thread.step_rows)):
            self._batch_rows.observe(thread.step_rows.popleft())
        self._report_models()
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

    def _report_models(self) -> None:
        """Adds what has changed to each label's figures. The gauges of a removed model go to zero."""
        self._turns = self._turns or list({*self._pool.names, *self._last} - self._labelled)
        names = {*self._labelled, *self._turns[-OTHERS_A_REPORT:]}
        del self._turns[-OTHERS_A_REPORT:]
        figures = self._pool.figures(names)
        counts = Totals()
        for name in names & (figures.keys() | self._last.keys()):
            label, now, last = self._label(name), figures.get(name), self._last.pop(name, None)
            for sign, each in ((1, now), (-1, last)):
                self._held_bytes[label] += sign * each.held_bytes if each else 0
                self._num_waiting[label] += sign * each.waiting if each else 0
            if now:
                self._last[name] = now._replace(events=now.events.copy())
                counts.update(self._totals(label, now) - self._totals(label, last))
        for (counter, label, event), count in counts.items():
            counter.inc(count, {"model": label} | ({"event": event} if event else {}))
        for label, held_bytes in self._held_bytes.items():
            self._memory.set(held_bytes, {"model": label})
            self._waiters.set(self._num_waiting[label], {"model": label})

    def _totals(self, label: str, figures: "ModelFigures | None") -> Totals:
        totals = Totals()
        if figures:
            totals.update({(self._events, label, event): total for event, total in figures.events.items()})
            for field, counter in self._of_engine.items():
                totals[counter, label, ""] = getattr(figures.counters, field)
        return totals

    def _label(self, name: str) -> str:
        """Ray refuses a tag that is not ASCII."""
        if len(self._labelled) < MOST_LABELS:
            self._labelled.add(name)
        return name.encode("ascii", "backslashreplace").decode() if name in self._labelled else OTHERS
