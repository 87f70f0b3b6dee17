"""Follows one sequence, and turns its new tokens into text and log-probabilities."""

from gpt2_serve.engine.sequence import Priority, Sequence
from gpt2_serve.messages import Chunk, Generation, TokenLogprob
from gpt2_serve.text.decoder import IncrementalDecoder
from gpt2_serve.text.stops import StopMatcher
from gpt2_serve.text.token_bytes import TokenBytes


class Choice:
    def __init__(
        self, index: int, generation: Generation, stop_ids: frozenset[int], tokens: TokenBytes
    ) -> None:
        self._index = index
        self._params = params = generation.params
        self._tokens = tokens
        self._decoder = IncrementalDecoder()
        self._stops = StopMatcher(params.stop, params.keep_stop)
        prompt = generation.prompts[index // params.num_candidates]
        delivered = generation.delivered[index] if generation.delivered else ()
        self._num_read = 0 if prompt.echo else len(prompt.ids)
        self._num_delivered = len(prompt.ids) + len(delivered) if delivered else 0
        self.sequence = Sequence(
            list(prompt.ids),
            params.max_tokens,
            params,
            prompt.seed,
            choice=index % params.num_candidates,
            stop_ids=frozenset() if params.ignore_eos else stop_ids,
            min_tokens=params.min_tokens,
            logprobs=params.logprobs or 0 if params.ranked else params.logprobs,
            score_prompt=prompt.echo and params.logprobs is not None and not delivered,
            priority=Priority.QUEUED if generation.background else Priority.LIVE,
            cache_salt=generation.cache_salt,
        )
        self.sequence.tokens += delivered or ()
        if not params.max_tokens and not self.sequence.score_prompt:
            self.sequence.finish_reason = "length"  # there is nothing to compute

    def advance(self) -> list[Chunk]:
        """Call after each step that held the sequence. Ends the sequence if a stop string appears.

        Each new token gets a chunk of its own, so nothing shows how many a step made.
        """
        sequence = self.sequence
        known = max(sequence.num_prompt, self._num_delivered, self._num_read)
        if len(sequence.tokens) == known and not sequence.done:
            return []  # such as part-way through its prompt
        # What another replica has delivered is read again, which leaves the same bytes and text held back.
        for position in range(self._num_read, self._num_delivered):
            self._read(position)
        self._num_read = max(self._num_read, self._num_delivered)
        chunks = [self._chunk(min(known + 1, len(sequence.tokens)))]
        while self._num_read < len(sequence.tokens):
            chunks.append(self._chunk(self._num_read + 1))
        sequence.scores.clear()
        return chunks

    def _chunk(self, end: int) -> Chunk:
        """Reads the tokens before position `end`. After a stop string, the sequence loses the rest."""
        sequence, positions = self.sequence, range(self._num_read, end)
        self._num_read = end
        pieces = [self._read(position) for position in positions]
        if self._stops.stopped:
            sequence.stop_at(end)
        generated = range(max(positions.start, sequence.num_prompt), end)
        wanted = zip(positions, pieces, strict=True) if self._params.logprobs is not None else ()
        return Chunk(
            self._index,
            "".join(text for _, text in pieces),
            tuple(sequence.tokens[generated.start : end]),
            tuple(self._entry(position, *piece) for position, piece in wanted),
            sum(sequence.scores[position].logprob for position in generated) if self._params.ranked else 0.0,
            sequence.finish_reason if end == len(sequence.tokens) else None,
        )

    def _read(self, position: int) -> tuple[int, str]:
        """Returns a token's offset, and the text that it releases."""
        sequence, token = self.sequence, self.sequence.tokens[position]
        generated = position >= sequence.num_prompt
        may_stop = position - sequence.num_prompt >= sequence.min_tokens
        offset, text = self._decoder.push(
            b"" if generated and token in sequence.stop_ids else self._tokens[token]
        )
        text = self._stops.push(text, may_stop) if generated else text
        if sequence.done and position == len(sequence.tokens) - 1 and not self._stops.stopped:
            text += self._stops.push(self._decoder.flush(), may_stop) + self._stops.flush()
        return offset, text

    def _entry(self, position: int, offset: int, text: str) -> TokenLogprob:
        token = self.sequence.tokens[position]
        name = self._tokens.name(token)
        if position == 0:
            return TokenLogprob(token, name, text, offset, None, ())
        score = self.sequence.scores[position]
        top = tuple((other, self._tokens.name(other), logprob) for other, logprob in score.top)
        return TokenLogprob(token, name, text, offset, score.logprob, top)
