"""Computes a step by calling each layer in turn. It is the way of every CPU, and of a GPU with no graphs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpt2_serve.engine.batch import Floats, Ints, SamplingBatch
from gpt2_serve.engine.hidden_states import Collector
from gpt2_serve.engine.kernels.interface import ScoringHead
from gpt2_serve.engine.model import Model
from gpt2_serve.engine.scoring import rows_of
from gpt2_serve.engine.step import Computed, Step


class EagerRunner:
    def __init__(self, model: Model[Any, Any, Any], caches: list[Any], vocab_size: int) -> None:
        self._model, self._caches, self._vocab_size = model, caches, vocab_size
        self._forward = model.kernels.replayed(partial(model.forward, caches=caches))
        self._scoring_head = model.head if isinstance(model.head, ScoringHead) else None

    def run(self, step: Step, sampling: SamplingBatch, after_layer: Callable[[], None] | None) -> Computed:
        """Runs the model, and picks the tokens. The last layer skips the rows that nobody reads."""
        model, kernels = self._model, self._model.kernels
        outputs = np.union1d(step.rows, rows_of(step.scored)) if step.scored else step.rows
        collector = Collector(model, step.taps) if step.taps else None
        if collector:
            outputs = np.union1d(outputs, collector.final_rows)
        only = outputs if len(outputs) < len(step.batch.tokens) else None
        prepared = kernels.prepare(step.batch)
        if collector:
            hidden = model.forward(prepared, self._caches, only, after_layer, collector.before_layer)
            collector.finish(hidden, outputs)
        elif only is None and not after_layer:
            hidden = self._forward(prepared)
        else:
            hidden = model.forward(prepared, self._caches, only, after_layer)

        def among_outputs(rows: Ints) -> Ints:
            return np.searchsorted(outputs, rows).astype(np.int32)

        def logits_of(rows: Ints) -> Any:
            return model.logits(hidden, among_outputs(rows))

        def logprobs_of(rows: Ints, tokens: Ints) -> Floats:
            assert self._scoring_head
            return self._scoring_head.logprobs(kernels.take(hidden, among_outputs(rows)), tokens)

        if len(step.rows):
            logits = logits_of(step.rows) if step.scored or collector else model.head(hidden)
            tokens = kernels.sample(logits, sampling, self._vocab_size)
        else:
            kernels.finish()
            logits, tokens = None, np.empty(0, np.int32)
        return Computed(lambda: tokens, logits, logits_of, logprobs_of if self._scoring_head else None)
