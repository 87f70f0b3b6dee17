"""Tracks one sequence: a prompt, the tokens generated after it, and its place in the KV cache.

It also holds what the sequence asked for besides tokens: log-probabilities and hidden states.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from gpt2_serve.engine.adapter import Adapter
from gpt2_serve.engine.batch import BLOCK_SIZE, Floats, Ints, blocks_for
from gpt2_serve.engine.processors import LogitsProcessor, MaskWork
from gpt2_serve.errors import InvalidRequest
from gpt2_serve.machine.shortage import shortage
from gpt2_serve.messages import LogitsCallback
from gpt2_serve.results import FinishReason
from gpt2_serve.sampling_params import SamplingParams

# The columns of a ScoreTable. From TOP on come pairs of an id and its log-probability, the likeliest first.
# float32 holds ids and ranks exactly.
LOGPROB, RANK, ENTROPY, WORD_START, VARIANCE, TOP = range(6)

_NO_ROWS = np.empty((0, TOP), np.float32)


class PositionScores(NamedTuple):
    """One token's log-probability, and the top log-probabilities at its position."""

    logprob: float
    top: tuple[tuple[int, float], ...]  # (id, log-probability), most likely first
    rank: int = 0  # from here on, only for a `detailed` sequence
    entropy: float = 0.0
    word_start: float = 0.0  # the log-probability of all the tokens that begin a word
    variance: float = 0.0


class ScoreTable(Mapping[int, PositionScores]):
    """Maps consecutive positions to their scores. An object is made only for a position that is looked up."""

    __slots__ = ("_array", "_count", "_detailed", "_end", "_first", "_num_top")

    def __init__(self, end: int, num_top: int, detailed: bool) -> None:
        """No position from `end` on will be scored."""
        self._end, self._num_top, self._detailed = end, num_top, detailed
        self._array: Floats = _NO_ROWS
        self._first = self._count = 0

    @property
    def rows(self) -> Floats:
        return self._array[: self._count]

    def write(self, position: int, rows: Floats) -> None:
        """Stores the scores from `position` on. The rows may have more top tokens than this table keeps."""
        if not self._count:
            width = min(TOP + 2 * self._num_top, rows.shape[1])
            self._array, self._first = np.empty((self._end - position, width), np.float32), position
        start = position - self._first
        self._count = start + len(rows)
        self._array[start : self._count] = rows[:, : self._array.shape[1]]

    def clear(self) -> None:
        self._array, self._first, self._count = _NO_ROWS, 0, 0

    def __getitem__(self, position: int) -> PositionScores:
        if not 0 <= position - self._first < self._count:
            raise KeyError(position)
        row = self._array[position - self._first].tolist()
        top = tuple(zip(map(int, row[TOP::2]), row[TOP + 1 :: 2], strict=True))
        if self._detailed:
            return PositionScores(
                row[LOGPROB], top, int(row[RANK]), row[ENTROPY], row[WORD_START], row[VARIANCE]
            )
        return PositionScores(row[LOGPROB], top)

    def __iter__(self) -> Iterator[int]:
        return iter(range(self._first, self._first + self._count))

    def __len__(self) -> int:
        return self._count


@dataclass(eq=False, slots=True)
class HiddenStates:
    """Some layers' states for a prompt's positions from `first` up to `end`, or its LOGITS there.

    Layers are numbered as transformers' `hidden_states` are: 0 is the embeddings, i is the output of the i-th
    layer, and the last has also been through the final norm.
    """

    layers: tuple[int, ...]
    first: int
    end: int
    rows: Floats = field(init=False, default_factory=lambda: np.empty((0, 0, 0), np.float32))  # [L, T, D]

    def write(self, layer: int, position: int, rows: Floats) -> None:
        """Stores a layer's states from `position` on. A step that is run again writes the same ones."""
        if not len(self.rows):  # only now, so that a sequence that waits holds no memory
            self.rows = np.empty((len(self.layers), self.end - self.first, rows.shape[1]), np.float32)
        start = position - self.first
        self.rows[self.layers.index(layer), start : start + len(rows)] = rows


class Priority(IntEnum):
    """A request's scheduling priority, from the most urgent to the least."""

    LIVE = 0
    SCORING = 1
    QUEUED = 2


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    tokens: list[int]  # the prompt, then what is generated
    max_tokens: int
    sampling: SamplingParams = field(default_factory=SamplingParams)
    seed: int = 0
    choice: int = 0
    stop_ids: frozenset[int] = frozenset()
    min_tokens: int = 0
    logprobs: int | None = None  # None scores no token; k scores each, with k top log-probabilities
    score_prompt: bool = False
    first_scored: int = 1  # the position from which a prompt is scored
    following: list[int] = field(default_factory=list)  # each is only scored, as the token after the prompt
    score_temperature: float = 1.0  # of its prompt's scores
    score_layer: int | None = None  # whose states the head reads for them, if not the last's
    detailed: bool = False
    hidden_states: HiddenStates | None = None  # of its prompt, to be filled
    priority: Priority = Priority.LIVE
    cache_salt: str = ""  # goes into its block hashes, so that tenants share no prefix
    adapter: Adapter | None = None
    processors: tuple[LogitsProcessor, ...] = ()
    mask_work: MaskWork | None = None  # its request's, if a processor may be slow
    callback: LogitsCallback | None = None
    search: "BeamGroup | None" = None  # the beam search of which it is a result or a beam

    num_prompt: int = field(init=False)
    max_length: int = field(init=False)
    num_reusable: int = field(init=False)  # prompt tokens that may come from the prefix cache
    num_computed: int = 0  # tokens whose keys and values are in the cache, or are being computed
    ticket: int = 0  # its request's order in the queue when it started
    pick: int = 0  # its index among the tokens that its latest step picked
    num_reused: int = 0  # prompt tokens that came from the prefix cache
    blocks: list[int] = field(default_factory=list)  # its block table
    block_hashes: list[bytes] = field(default_factory=list)  # of its reusable tokens
    draft: list[int] = field(default_factory=list)  # guesses at its next tokens, for the coming step to check
    may_draft: bool = True
    num_drafted: int = 0
    num_accepted: int = 0  # of those drafted
    in_callback: bool = False  # its callback has its logits, and it joins no step until they come back
    next_mask: tuple[int, Ints | Exception] | None = None  # a position, and its mask or why it has none
    # Set while the engine's thread works for this request alone, so a stuck engine can blame the request.
    holds_engine: bool = False
    scores: ScoreTable = field(init=False)  # by the position of the token scored
    finish_reason: FinishReason | None = None
    error: str | None = None
    refusal: Exception | None = None  # the error, if the request itself or its callback is at fault

    def __post_init__(self) -> None:
        self.num_prompt = len(self.tokens)
        self.max_length = self.num_prompt + self.max_tokens
        self.num_reusable = (
            min(self.first_scored, self.num_prompt) if self.score_prompt else self.num_prompt
        ) - 1
        if self.hidden_states:
            self.num_reusable = min(self.num_reusable, self.hidden_states.first)
        self.scores = ScoreTable(self.max_length + len(self.following), self.logprobs or 0, self.detailed)

    @property
    def generated(self) -> list[int]:
        return self.tokens[self.num_prompt :]

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - self.num_prompt

    @property
    def decoding(self) -> bool:
        """Whether all that is left to compute is its last generated token."""
        return self.num_prompt <= self.num_computed == len(self.tokens) - 1

    @property
    def done(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    @property
    def leader(self) -> "Sequence":
        """Itself, or the leader of its beam search, which is cancelled or fails for all the beams."""
        return self.search.leader if self.search else self

    @property
    def is_scheduled(self) -> bool:
        """Whether it goes to the scheduler, which takes only the leader of a beam search."""
        return self is self.leader

    @property
    def num_rows(self) -> int:
        """The rows that it takes in a decode step."""
        return self.search.width if self.search else 1

    @property
    def num_blocks(self) -> int:
        """The blocks that it reserves."""
        return self.search.num_blocks if self.search else blocks_for(self.max_length)

    def fail(self, error: Exception) -> None:
        self.error = shortage(error) or f"{type(error).__name__}: {error}"
        self.refusal = error if isinstance(error, InvalidRequest) else None

    def stop_at(self, length: int) -> None:
        """Ends the sequence with its first `length` tokens."""
        del self.tokens[length:]
        self.num_computed = min(self.num_computed, length - 1)
        self.finish_reason = "stop"


class BeamGroup:
    """The sequences of one beam search, which are scheduled together. `BeamSearch` adds its rules."""

    def __init__(self, leader: Sequence) -> None:
        self.leader = leader  # it reads the prompt, and holds the blocks that the beams may come to need
        self.width = leader.sampling.num_beams
        self.beams: dict[Sequence, float] = {leader: 0.0}  # with their scores

    @property
    def num_blocks(self) -> int:
        """The most blocks that it needs: the prompt's once, and the rest for each beam."""
        leader = self.leader
        own = blocks_for(leader.max_length) - leader.num_prompt // BLOCK_SIZE
        return blocks_for(leader.num_prompt) + self.width * own

    def uncomputed(self) -> list[Sequence]:
        return [beam for beam in self.beams if beam.num_computed < len(beam.tokens)]
