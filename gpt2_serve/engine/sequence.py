"""Tracks one sequence: a prompt, the tokens generated after it, and its place in the KV cache."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING

from gpt2_serve.engine.batch import Ints, blocks_for
from gpt2_serve.engine.hidden_states import HiddenStates
from gpt2_serve.engine.processors import LogitsProcessor, MaskWork
from gpt2_serve.engine.scores import ScoreTable
from gpt2_serve.errors import InvalidRequest
from gpt2_serve.machine.shortage import shortage
from gpt2_serve.messages import FinishReason
from gpt2_serve.sampling_params import SamplingParams

if TYPE_CHECKING:
    from gpt2_serve.engine.beam_search import BeamSearch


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
    following: list[int] = field(default_factory=list)  # at most one token after it: scored, and never read
    detailed: bool = False
    hidden_states: HiddenStates | None = None  # of its prompt, to be filled
    priority: Priority = Priority.LIVE
    cache_salt: str = ""  # goes into its block hashes, so that tenants share no prefix
    processors: tuple[LogitsProcessor, ...] = ()
    mask_work: MaskWork | None = None  # its request's, if a processor may be slow
    search: "BeamSearch | None" = None  # of which it is a result or a beam

    num_prompt: int = field(init=False)
    max_length: int = field(init=False)
    num_reusable: int = field(init=False)  # prompt tokens that may be reused: it needs nothing of their rows
    num_computed: int = 0  # tokens whose keys and values are in the cache, or are being computed
    ticket: int = 0  # the place that it had in the waiting queue: a later one's is higher
    pick: int = 0  # its place among the picks of its latest step
    num_reused: int = 0  # prompt tokens that came from the prefix cache
    blocks: list[int] = field(default_factory=list)  # its block table
    block_hashes: list[bytes] = field(default_factory=list)  # of its reusable tokens
    draft: list[int] = field(default_factory=list)  # guesses at its next tokens, for the coming step to check
    may_draft: bool = True
    next_mask: tuple[int, Ints | Exception] | None = None  # a position, and its mask or why it has none
    scores: ScoreTable = field(init=False)  # by the position of the token scored
    finish_reason: FinishReason | None = None
    error: str | None = None
    refusal: InvalidRequest | None = None  # the error, if the request itself is at fault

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
        """Whether the scheduler is given it. Of a beam search, it is given only the leader."""
        return self is self.leader

    @property
    def num_rows(self) -> int:
        """Its share of the batch."""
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
