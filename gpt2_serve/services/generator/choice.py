"""Follows one sequence, and turns its new tokens into text and log-probabilities."""

from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.messages import Chunk, TokenLogprob
from gpt2_serve.text.detokenizing import IncrementalDecoder, Spacing, StopMatcher
from gpt2_serve.text.token_bytes import TokenBytes


class Choice:
    def __init__(
        self,
        index: int,
        sequence: Sequence,
        echo: bool,
        unwritten: frozenset[int],
        tokens: TokenBytes,
        spacing: Spacing | None = None,
    ) -> None:
        """The sequence holds any tokens that have been delivered. `unwritten` ids add no text.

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
        self._num_taken = len(sequence.tokens)  # the tokens before this are in no later chunk's ids
        self._num_delivered = self._num_taken if sequence.num_generated else 0
        self._texts: list[str] = []
        self._entries: list[TokenLogprob] = []
        # A stop string must end the sequence at once. Entries are many, so they are made a few at a time.
        self.reads_every_step = bool(params.stop) or params.logprobs is not None
        if not sequence.max_tokens and not sequence.score_prompt:
            sequence.finish_reason = "length"  # there is nothing to compute

    def advance(self) -> bool:
        """Reads the tokens that are new. Ends the sequence if a stop string appears."""
        sequence = self.sequence
        if len(sequence.tokens) == self._num_taken and not sequence.done:
            return False  # such as part-way through its prompt
        if self._num_read < self._num_delivered:
            # What another replica delivered is read again, which holds back the same bytes and text.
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
        # A grammar has matched each token's own bytes.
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
        top = tuple((other, self._tokens.name(other), logprob) for other, logprob in score.top[:num_top])
        return TokenLogprob(token, name, text, offset, score.logprob, top, score.rank)
