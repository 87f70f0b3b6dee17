"""Lays out a plan as the arrays of one step, and names what a step gives back."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpt2_serve.engine.batch import Batch, Floats, Ints, blocks_for
from gpt2_serve.engine.hidden_states import Tap, tap_for
from gpt2_serve.engine.row_table import RowTable
from gpt2_serve.engine.scheduler import Plan
from gpt2_serve.engine.scoring import Span, prompt_span
from gpt2_serve.engine.sequence import Sequence


class Step(NamedTuple):
    plan: Plan
    sequences: list[Sequence]  # of the plan
    batch: Batch
    picking: list[Sequence]  # those that gain a token
    rows: Ints  # that pick: one for each of those, and one more for each token of a draft
    scored: list[Span]  # prompt tokens
    ending: list[Sequence]  # those that end with their prompt
    has_drafts: bool
    scores_picks: bool  # some that gain a token need log-probabilities, as beams do
    has_beams: bool
    taps: list[Tap]  # rows whose hidden states are wanted


class Computed(NamedTuple):
    """A step's results. The device may still be working on them, and the next step overwrites the logits."""

    wait: Callable[[], Ints]  # returns a token for each row that picks
    logits: Any  # of the rows that pick
    logits_of: Callable[[Ints], Any]  # computes those of rows that predict prompt tokens
    # Scores such rows' tokens without storing their logits, where the kernels can.
    logprobs_of: Callable[[Ints, Ints], Floats] | None = None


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
        if sequence.score_prompt and (span := prompt_span(sequence, count, row)).tokens:
            scored.append(span)
        if sequence.hidden_states and len((tap := tap_for(sequence.hidden_states, first, count, row)).rows):
            taps.append(tap)
        if first + count == len(known) and sequence.max_tokens:
            picking.append(sequence)
            rows += range(row + count - 1, len(tokens))
            has_drafts |= bool(sequence.draft)
        elif first + count == len(known):
            ending.append(sequence)
    blocks = tables.gather(sequences)
    batch = Batch(_ints(tokens), _ints(positions), _ints(starts), blocks)
    read = [sequence for sequence in picking if sequence.logprobs is not None or sequence.search]
    has_beams = any(sequence.search for sequence in read)
    return Step(
        plan, sequences, batch, picking, _ints(rows), scored, ending, has_drafts, bool(read), has_beams, taps
    )


def _ints(values: list[int]) -> Ints:
    return np.fromiter(values, np.int32, len(values))
