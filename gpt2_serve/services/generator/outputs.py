"""Turns a request into the engine's sequences, and their progress into results.

Each kind of request has its own `SequenceOutput`: completions, scores and hidden states.
"""

import hashlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from gpt2_serve.engine.adapter import Adapter
from gpt2_serve.engine.batch import BANNED, Floats
from gpt2_serve.engine.beam_search import BeamSearch
from gpt2_serve.engine.processors import LogitsProcessor, MaskWork, processors_for
from gpt2_serve.engine.sequence import (
    ENTROPY,
    LOGPROB,
    RANK,
    TOP,
    VARIANCE,
    WORD_START,
    HiddenStates,
    Priority,
    Sequence,
)
from gpt2_serve.messages import (
    Chunk,
    Generation,
    ModelInfo,
    Prompt,
    ScoreQuery,
    Scores,
    StatesQuery,
    TokenLogprob,
)
from gpt2_serve.sampling_params import SamplingParams
from gpt2_serve.text.detokenizing import IncrementalDecoder, Spacing, StopMatcher
from gpt2_serve.text.token_bytes import TokenBytes

GrammarFor = Callable[[int, frozenset[int]], LogitsProcessor]  # takes a prompt's length and the stop ids


class RunsAs(NamedTuple):
    """Sets a request's sequences apart from those of the other models and callers on its engine."""

    adapter: Adapter | None
    cache_salt: str


class ChoiceOutput:
    """Turns the new tokens of one choice of a completion into text and log-probabilities."""

    def __init__(
        self,
        index: int,
        sequence: Sequence,
        echo: bool,
        unwritten: frozenset[int],
        tokens: TokenBytes,
        spacing: Spacing | None = None,
    ) -> None:
        """A resumed sequence already holds the tokens that were delivered. `unwritten` ids add no text.

        `spacing` is for a vocabulary in which a token's space depends on what comes before it.
        """
        self.sequence = sequence
        self._index = index
        self._params = params = sequence.sampling
        self._unwritten = unwritten
        self._tokens = tokens
        self._spacing = spacing
        self._decoder = IncrementalDecoder()
        self._stops = StopMatcher(params.stop, params.include_stop_str_in_output)
        self._num_read = 0 if echo else sequence.num_prompt
        self._num_taken = len(sequence.tokens)  # the next chunk's ids start here
        self._num_delivered = self._num_taken if sequence.num_generated else 0
        self._texts: list[str] = []
        self._entries: list[TokenLogprob] = []
        # A stop string must end the sequence at once, and log-probabilities are too slow to format in bulk.
        self.reads_every_step = bool(params.stop) or params.logprobs is not None
        if not sequence.max_tokens and not sequence.score_prompt:
            sequence.finish_reason = "length"  # there is nothing to compute

    def advance(self) -> bool:
        """Reads the tokens that are new. Ends the sequence if a stop string appears."""
        sequence = self.sequence
        if len(sequence.tokens) == self._num_taken and not sequence.done:
            return False  # such as part-way through its prompt
        if self._num_read < self._num_delivered:
            # Replays what another replica delivered, so the decoder and the stop matcher have its state.
            self._read(self._num_delivered, scored=False)
            self._texts.clear()
        self._read(len(sequence.tokens), scored=self._params.logprobs is not None)
        return True

    def take(self) -> Chunk:
        """Returns what `advance` has read since the last chunk."""
        sequence, generated = self.sequence, range(self._num_taken, len(self.sequence.tokens))
        chunk = Chunk(
            self._index,
            "".join(self._texts),
            tuple(sequence.tokens[generated.start :]),
            tuple(self._entries),
            sum(sequence.scores[position].logprob for position in generated) if self._params.ranked else 0.0,
            sequence.finish_reason,
            self._prompt_entries() if sequence.finish_reason else (),
        )
        self._texts, self._entries, self._num_taken = [], [], generated.stop
        if sequence.finish_reason:
            sequence.scores.clear()
            sequence.processors, sequence.next_mask = (), None  # a grammar's state may be large
        return chunk

    def _read(self, end: int, scored: bool) -> None:
        """Reads the tokens before position `end`. After a stop string, the sequence loses the rest."""
        sequence, start = self.sequence, self._num_read
        self._num_read = end
        if not self.reads_every_step:
            if start < end:
                last = sequence.finish_reason is not None and end == len(sequence.tokens)
                self._texts.append(self._decoder.decode(self._bytes_between(start, end), final=last))
            return
        for position in range(start, end):
            offset, text = self._read_token(position)
            self._texts.append(text)
            if scored:
                self._entries.append(self._entry(position, offset, text, self._params.logprobs))
            if self._stops.stopped:
                sequence.stop_at(position + 1)
                return

    def _bytes_between(self, start: int, end: int) -> bytes:
        if self._spacing:
            return b"".join(map(self._bytes_at, range(start, end)))
        ids = self.sequence.tokens[start:end]
        if not self._unwritten.isdisjoint(ids):
            echoed = max(self.sequence.num_prompt - start, 0)
            ids[echoed:] = [token for token in ids[echoed:] if token not in self._unwritten]
        return self._tokens.join(ids)

    def _bytes_at(self, position: int) -> bytes:
        token, generated = self.sequence.tokens[position], position >= self.sequence.num_prompt
        if generated and token in self._unwritten:
            return b""
        # A grammar matched the token's own bytes, so its spacing must not be changed.
        if not self._spacing or (generated and self._params.constraint):
            return self._tokens[token]
        return self._spacing.write(token)

    def _read_token(self, position: int) -> tuple[int, str]:
        """Returns a token's offset, if it is wanted, and the text that it releases."""
        sequence = self.sequence
        generated = position >= sequence.num_prompt
        may_stop = position - sequence.num_prompt >= sequence.min_tokens
        data = self._bytes_at(position)
        offset, text = (
            (0, self._decoder.decode(data)) if self._params.logprobs is None else self._decoder.push(data)
        )
        text = self._stops.push(text, may_stop) if generated else text
        if sequence.finish_reason and position == len(sequence.tokens) - 1 and not self._stops.stopped:
            text += self._stops.push(self._decoder.flush(), may_stop) + self._stops.flush()
        return offset, text

    def _prompt_entries(self) -> tuple[TokenLogprob, ...]:
        if (num_top := self._params.prompt_logprobs) is None:
            return ()
        return tuple(self._entry(position, 0, "", num_top) for position in range(self.sequence.num_prompt))

    def _entry(self, position: int, offset: int, text: str, num_top: int | None) -> TokenLogprob:
        token = self.sequence.tokens[position]
        name = self._tokens.name(token)
        if position == 0:
            return TokenLogprob(token, name, text, offset, None, ())
        score = self.sequence.scores[position]
        top = tuple(
            (i, self._tokens.name(i), logprob) for i, logprob in score.top[:num_top] if logprob > BANNED / 2
        )
        return TokenLogprob(token, name, text, offset, score.logprob, top, score.rank)


def choices_of(
    generation: Generation,
    info: ModelInfo,
    tokens: TokenBytes,
    grammar_for: GrammarFor | None,
    runs_as: RunsAs,
) -> list[ChoiceOutput]:
    """Makes a request's unfinished choices, with their stop tokens, logits processors and beam searches."""
    params, choices = generation.params, []
    if params.stop and not tokens.is_byte_level:
        spellings = (each for stop in params.stop for each in tokens.spellings(stop))
        params = params.changed(stop=tuple(dict.fromkeys(spellings)))
    end_ids = frozenset(params.eos_token_id) or info.stop_ids
    stop_ids = frozenset(params.stop_token_ids) | (frozenset() if params.ignore_eos else end_ids)
    unwritten = _unwritten_ids(params, stop_ids, info.special_ids)
    shared = processors_for(params, end_ids, info.vocab_size)
    num_delivered = sum(len(ids or ()) for ids in generation.delivered or ())
    mask_work = MaskWork(params.constraint.param, num_masks=num_delivered) if params.constraint else None
    # Candidates are ranked by their log-probabilities, even if none are reported.
    scored = params.reports_logprobs or params.ranked
    num_top = max(params.logprobs or 0, params.prompt_logprobs or 0) if scored else None
    seeds = [0 if params.greedy else _noise_seed(prompt) for prompt in generation.prompts]
    for index in range(len(generation.prompts) * params.num_candidates):
        delivered = generation.delivered[index] if generation.delivered else ()
        if delivered is None:
            continue
        prompt = generation.prompts[index // params.num_candidates]
        length = len(prompt.ids)
        scores_prompt = params.prompt_logprobs is not None or (prompt.echo and params.logprobs is not None)
        sequence = Sequence(
            list(prompt.ids),
            params.most_tokens(length),
            params,
            seeds[index // params.num_candidates],
            choice=index % params.num_candidates,
            stop_ids=stop_ids,
            min_tokens=params.fewest_tokens(length),
            logprobs=num_top,
            score_prompt=scores_prompt and not delivered,
            detailed=params.prompt_logprobs is not None,
            priority=Priority.QUEUED if generation.background else Priority.LIVE,
            cache_salt=runs_as.cache_salt,
            adapter=runs_as.adapter,
            processors=(*shared, grammar_for(length, stop_ids)) if grammar_for else shared,
            mask_work=mask_work,
            callback=generation.callbacks[index // params.num_candidates]() if generation.callbacks else None,
            # A grammar's limits count its work so far, which drafts would make depend on the load.
            may_draft=not grammar_for and not generation.callbacks,
        )
        sequence.tokens += delivered
        spacing = None if tokens.is_byte_level else Spacing(tokens, () if prompt.echo else prompt.ids)
        choices.append(ChoiceOutput(index, sequence, prompt.echo, unwritten, tokens, spacing))

    if params.num_beams > 1:
        stops = tuple(stop.encode() for stop in params.stop)
        for first in range(0, len(choices), params.n):
            sequences = [choice.sequence for choice in choices[first : first + params.n]]
            prompt_ids = tuple(sequences[0].tokens[: sequences[0].num_prompt])
            has_stop = partial(_completes_a_stop, stops, unwritten, tokens, prompt_ids) if stops else None
            BeamSearch(sequences, has_stop)
    return choices


def _noise_seed(prompt: Prompt) -> int:
    """Mixes a prompt into its seed. With equal noise, different prompts would favour the same words."""
    text = b"%d " % prompt.seed + np.array(prompt.ids, "<i4").tobytes()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest())


def _unwritten_ids(
    params: SamplingParams, stop_ids: frozenset[int], special: frozenset[int]
) -> frozenset[int]:
    """Returns the ids that add no text when they are generated."""
    if params.constraint:  # the text must be the match alone
        unwritten = stop_ids
    elif params.include_stop_str_in_output:
        unwritten = frozenset()
    else:  # as in transformers, an ordinary token that is given as eos_token_id stays in the text
        unwritten = stop_ids - (frozenset(params.eos_token_id) - special)
    return unwritten | special if params.skip_special_tokens else unwritten


def _completes_a_stop(
    stops: tuple[bytes, ...],
    unwritten: frozenset[int],
    tokens: TokenBytes,
    prompt: tuple[int, ...],
    generated: list[int],
) -> bool:
    if generated[-1] in unwritten:
        return False
    written, longest = [token for token in generated if token not in unwritten], max(map(len, stops))
    if tokens.is_byte_level:
        text, last = tokens.join(written[-longest:]), tokens[generated[-1]]
    else:  # one token more is read, for the space of the next
        parts = list(map(Spacing(tokens, prompt).write, written[-longest - 1 :]))
        text, last = b"".join(parts), parts[-1]
    before = len(text) - len(last)
    return any(stop in text[max(before - len(stop) + 1, 0) :] for stop in stops)


class ScoringWindow:
    """Collects the scores of one window of a text."""

    reads_every_step = False

    def __init__(self, index: int, scoring: ScoreQuery, word_starts: Floats, runs_as: RunsAs) -> None:
        self._index = index
        self._window = window = scoring.windows[index]
        self._word_starts = word_starts
        self.scores = Scores(np.empty(0, np.float32))
        ids = window.ids.tolist()
        # The last token is only predicted, unless the position after it is wanted. Then 0 is a placeholder.
        read, following = (ids, [0]) if window.look_past_end else (ids[:-1], [ids[-1], *window.rivals])
        self.sequence = Sequence(
            read,
            max_tokens=0,
            priority=Priority.QUEUED if scoring.background else Priority.SCORING,
            cache_salt=runs_as.cache_salt,
            adapter=runs_as.adapter,
            logprobs=scoring.num_top,
            score_prompt=True,
            first_scored=window.first_scored,
            following=following,
            detailed=scoring.detailed,
            score_temperature=scoring.temperature,
            score_layer=scoring.layer,
        )

    def advance(self) -> bool:
        """Fills `scores` once the sequence has ended."""
        sequence, window = self.sequence, self._window
        if not sequence.done:
            return False
        scored = np.concatenate([window.ids[window.first_scored :], np.array(window.rivals, np.int32)])
        rows = sequence.scores.rows
        own = rows[: len(scored)]
        self.scores = Scores(own[:, LOGPROB].copy())
        if sequence.detailed:
            moved = rows[:, WORD_START].copy()
            moved[: len(scored)] *= self._word_starts[scored]
            self.scores = Scores(
                self.scores.logprobs,
                ranks=own[:, RANK].astype(np.int32),
                entropies=own[:, ENTROPY].copy(),
                boundaries=moved,
                variances=own[:, VARIANCE].copy(),
                top_ids=own[:, TOP::2].astype(np.int32),
                top_logprobs=own[:, TOP + 1 :: 2].copy(),
            )
        sequence.scores.clear()
        return True

    def take(self) -> Chunk:
        """Returns a chunk that only says that `scores` is ready."""
        return Chunk(self._index, finish_reason="length")


class PooledText:
    """Collects one text's hidden states, and pools them."""

    reads_every_step = False

    def __init__(self, index: int, query: StatesQuery, runs_as: RunsAs) -> None:
        self._index, self._pooling = index, query.pooling
        ids = query.texts[index].tolist()
        self._states = HiddenStates(query.layers, len(ids) - 1 if query.pooling == "last" else 0, len(ids))
        self.result: Floats = self._states.rows
        self.sequence = Sequence(
            ids,
            max_tokens=0,
            priority=Priority.QUEUED if query.background else Priority.SCORING,
            cache_salt=runs_as.cache_salt,
            adapter=runs_as.adapter,
            hidden_states=self._states,
        )

    def advance(self) -> bool:
        """Fills `result` once the sequence has ended."""
        if not self.sequence.done:
            return False
        rows, self._states.rows = self._states.rows, self.result
        if self._pooling == "mean":  # of whole texts, so no sum depends on how the prompt was cut into chunks
            self.result = rows.mean(axis=1, dtype=np.float64).astype(np.float32)
        else:
            self.result = rows if self._pooling == "none" else rows[:, 0]
        return True

    def take(self) -> Chunk:
        """Returns a chunk that only says that `result` is ready."""
        return Chunk(self._index, finish_reason="length")
