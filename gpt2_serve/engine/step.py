"""One step of the model: packs the scheduler's plan into arrays, and runs the layers on them.

`pack` makes a `Step`. `EagerRunner`, or on a GPU a CUDA graph, turns it into a `Computed`.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpt2_serve.engine.adapter import Adapter
from gpt2_serve.engine.batch import Batch, Floats, Ints, SamplingBatch, blocks_for
from gpt2_serve.engine.kernels.interface import ScoringHead
from gpt2_serve.engine.model import Model
from gpt2_serve.engine.scheduler import Plan
from gpt2_serve.engine.scoring import SCORE_SLICE, LogitsOf, Span, prompt_spans, rows_of
from gpt2_serve.engine.sequence import HiddenStates, Sequence
from gpt2_serve.messages import LOGITS


class RowTable(dict[Sequence, int]):
    """Keeps a row of an array for each running sequence, from step to step. It is written on first use."""

    def __init__(self, width: int, dtype: DTypeLike, row_of: Callable[[Sequence], Collection[float]]) -> None:
        """A row that is shorter than `width` is padded with zeros."""
        self._array = np.zeros((1, width), dtype)
        self._row_of = row_of
        self._free = [0]

    def gather(self, sequences: list[Sequence]) -> NDArray[Any]:
        """Returns a new array of these sequences' rows."""
        rows = np.fromiter(map(self.__getitem__, sequences), np.intp, len(sequences))
        return self._array.take(rows, axis=0)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self:
            self._free.append(self.pop(sequence))

    def __missing__(self, sequence: Sequence) -> int:
        values = self._row_of(sequence)
        if not self._free:
            self._free += range(len(self._array), 2 * len(self._array))
            self._array = np.concatenate([self._array, self._array])
        row = self[sequence] = self._free.pop()
        self._array[row] = 0
        self._array[row, : len(values)] = values
        return row


class Tap(NamedTuple):
    """Consecutive rows of a step whose states a sequence wants."""

    states: HiddenStates
    position: int  # of the first
    rows: Ints


def _tap_for(states: HiddenStates, position: int, count: int, first_row: int) -> Tap:
    """Finds the wanted rows among `count` that start at `position` of a prompt. There may be none."""
    skipped = max(states.first - position, 0)
    return Tap(states, position + skipped, np.arange(first_row + skipped, first_row + count, dtype=np.int32))


class Step(NamedTuple):
    """A plan, packed. A row *picks* if a new token is sampled from its logits."""

    plan: Plan
    sequences: list[Sequence]  # of the plan
    batch: Batch
    picking: list[Sequence]  # those that get a new token
    rows: Ints  # the rows that pick: one for each picking sequence, and one for each drafted token
    scored: list[Span]  # the prompt tokens to score
    ending: list[Sequence]  # those that generate nothing, and whose prompts end in this step
    has_drafts: bool
    scores_picks: bool  # a picking sequence needs its logits again, as a beam or a callback does
    has_beams: bool
    has_callbacks: bool
    taps: list[Tap]  # rows whose hidden states are wanted
    lenses: set[int]  # earlier layers whose states the head reads, to score a prompt

    def first_picks(self) -> Iterator[tuple[int, Sequence]]:
        """Yields each picking sequence, after the index of its first pick. Its draft's picks follow that."""
        row = 0
        for sequence in self.picking:
            yield row, sequence
            row += 1 + len(sequence.draft)


class Computed(NamedTuple):
    """A step's results. The device may still be working on them, and the next step overwrites the logits."""

    wait: Callable[[], Ints]  # returns a token for each row that picks
    logits: Any  # of the rows that pick
    logits_of: Callable[[Ints], Any]  # computes the logits of rows that predict prompt tokens
    # Scores such rows' tokens without storing their logits, where the kernels can.
    logprobs_of: Callable[[Ints, Ints], Floats] | None = None
    lenses: Mapping[int | None, LogitsOf] = {}  # as `logits_of`, from the states of earlier layers


def block_tables(context: int) -> RowTable:
    """Returns a table for the blocks of running sequences, which they keep from start to end."""
    width = blocks_for(context)  # a beam search's leader holds more, for its beams
    return RowTable(width, np.int32, lambda sequence: sequence.blocks[:width])


def pack(plan: Plan, tables: RowTable) -> Step:
    """Packs a plan's tokens and drafts flat. A token that is still on the device goes as `~pick`."""
    sequences = [sequence for sequence, _ in plan]
    # The oldest come first, so most of a step is a run of sequences that only decode. It is packed in bulk.
    tokens: list[int] = []
    for sequence in sequences:
        unread = len(sequence.tokens) - sequence.num_computed
        if not unread:
            tokens.append(~sequence.pick)
        elif unread == 1 and sequence.num_computed >= sequence.num_prompt and not sequence.draft:
            tokens.append(sequence.tokens[-1])
        else:
            break
    picking = sequences[: len(tokens)]
    positions = [sequence.num_computed for sequence in picking]
    starts, rows = list(range(len(tokens) + 1)), list(range(len(tokens)))
    scored, taps, ending, has_drafts = [], [], [], False
    for sequence, count in plan[len(tokens) :]:
        first, known, row = sequence.num_computed, sequence.tokens, len(tokens)
        if first == len(known):
            known = [*known, ~sequence.pick]
        tokens += known[first : first + count] + sequence.draft
        positions += range(first, first + count + len(sequence.draft))
        starts.append(len(tokens))
        if sequence.score_prompt:
            scored += prompt_spans(sequence, count, row)
        if sequence.hidden_states and len((tap := _tap_for(sequence.hidden_states, first, count, row)).rows):
            taps.append(tap)
        if first + count == len(known) and sequence.max_tokens:
            picking.append(sequence)
            rows += range(row + count - 1, len(tokens))
            has_drafts |= bool(sequence.draft)
        elif first + count == len(known):
            ending.append(sequence)
    blocks = tables.gather(sequences)
    batch = Batch(_ints(tokens), _ints(positions), _ints(starts), blocks, adapters_of(sequences))
    read = [s for s in picking if s.logprobs is not None or s.search or s.callback]
    needs = has_drafts, bool(read), any(s.search for s in read), any(s.callback for s in read)
    lenses = {layer for span in scored if (layer := span.sequence.score_layer) is not None}
    return Step(plan, sequences, batch, picking, _ints(rows), scored, ending, *needs, taps, lenses)


def adapters_of(sequences: list[Sequence]) -> tuple[Adapter | None, ...]:
    adapters = [sequence.adapter for sequence in sequences]
    return tuple(adapters) if any(adapters) else ()


def _ints(values: list[int]) -> Ints:
    return np.fromiter(values, np.int32, len(values))


class _StateCollector:
    """Sets a step's tapped rows aside as the layers run, and reads them once all have been launched."""

    def __init__(self, model: Model[Any, Any, Any], step: Step) -> None:
        self._model, self._step = model, step
        self._taps: dict[int, list[Tap]] = {}
        for tap in step.taps:
            for layer in tap.states.layers:
                self._taps.setdefault(layer, []).append(tap)
        self._taken: dict[int, Any] = {}
        self.lenses: dict[int | None, LogitsOf] = {}
        # The last layer must not skip these.
        self.final_rows = np.union1d(self._rows(len(model.layers)), self._rows(LOGITS))

    def before_layer(self, layer: int, x: Any) -> None:
        take = self._model.kernels.take
        if layer in self._taps:
            self._taken[layer] = take(x, self._rows(layer))
        if layer in self._step.lenses:  # a copy, since the layer may write over its input
            every_row = np.arange(len(self._step.batch.tokens), dtype=np.int32)
            self.lenses[layer] = partial(self._model.logits, take(x, every_row))

    def finish(self, hidden: Any, outputs: Ints) -> None:
        """Gives each sequence its states. `hidden` is what the last layer gave, for the rows `outputs`."""
        model, kernels, last = self._model, self._model.kernels, len(self._model.layers)
        for layer, taps in self._taps.items():
            rows = np.searchsorted(outputs, self._rows(layer)).astype(np.int32)
            if layer == LOGITS:
                parts = (
                    model.logits(hidden, rows[i : i + SCORE_SLICE]) for i in range(0, len(rows), SCORE_SLICE)
                )
                _share_out(taps, layer, (kernels.read(part)[:, : model.config.vocab_size] for part in parts))
            else:
                taken = (
                    model.final_norm(kernels.take(hidden, rows)) if layer == last else self._taken.pop(layer)
                )
                _share_out(taps, layer, iter([kernels.read(taken)[:, : model.config.n_embd]]))

    def _rows(self, layer: int) -> Ints:
        return np.concatenate([np.empty(0, np.int32), *(tap.rows for tap in self._taps.get(layer, ()))])


def _share_out(taps: list[Tap], layer: int, parts: Iterator[Floats]) -> None:
    """Gives each tap its rows of one layer, which come in parts of any size."""
    left = np.empty((0, 0), np.float32)
    for states, position, rows in taps:
        end = position + len(rows)
        while position < end:
            own, left = np.split(left if len(left) else next(parts), [end - position])
            states.write(layer, position, own)
            position += len(own)


class EagerRunner:
    """Computes a step by calling each layer in turn: always on a CPU, and on a GPU where no graph fits it."""

    def __init__(self, model: Model[Any, Any, Any], caches: list[Any], vocab_size: int) -> None:
        self._model, self._caches, self._vocab_size = model, caches, vocab_size
        self._forward = model.kernels.replayed(partial(model.forward, caches=caches))
        self._scoring_head = model.head if isinstance(model.head, ScoringHead) else None

    def logits(self, batch: Batch) -> Any:
        return self._model.head(self._forward(self._model.kernels.prepare(batch)))

    def run(self, step: Step, sampling: SamplingBatch, after_layer: Callable[[], None] | None) -> Computed:
        """Runs the model, and picks the tokens. The last layer skips the rows that nobody reads."""
        model, kernels = self._model, self._model.kernels
        outputs = np.union1d(step.rows, rows_of(step.scored)) if step.scored else step.rows
        collector = _StateCollector(model, step) if step.taps or step.lenses else None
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
        lenses = collector.lenses if collector else {}
        return Computed(
            lambda: tokens, logits, logits_of, logprobs_of if self._scoring_head else None, lenses
        )


def all_logits(
    model: Model[Any, Any, Any], tokens: list[int], cuts: Iterable[int] = (), adapter: Adapter | None = None
) -> Floats:
    """Runs a model with no scheduler, for checks. Returns the logits [len(tokens), V] after each token.

    A new step starts at each of the `cuts`.
    """
    kernels, num_blocks = model.kernels, blocks_for(len(tokens))
    caches = [kernels.cache(model.config, num_blocks) for _ in model.layers]
    blocks = list(reversed(range(num_blocks)))
    parts = []
    for start, end in itertools.pairwise(sorted({0, *cuts, len(tokens)})):
        sequence = Sequence(tokens, 0, adapter=adapter, num_computed=start, blocks=blocks)
        batch = pack([(sequence, end - start)], block_tables(len(tokens))).batch
        hidden = model.forward(kernels.prepare(batch), caches)
        parts.append(kernels.read(model.logits(hidden, np.arange(end - start, dtype=np.int32))))
    return (np.concatenate(parts) if len(parts) > 1 else parts[0])[:, : model.config.vocab_size]
