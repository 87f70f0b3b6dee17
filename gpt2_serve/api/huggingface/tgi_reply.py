"""Encodes a completion in the shapes of Text Generation Inference."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from gpt2_serve.api.huggingface.tgi_request import Parameters
from gpt2_serve.api.sse import event
from gpt2_serve.core.complete import Completion
from gpt2_serve.messages import Chunk, ModelInfo, TokenLogprob, Update


class TgiEncoder:
    """Encodes one completion, whose first update has arrived. `prefix` is the prompt, if it is returned."""

    def __init__(
        self, completion: Completion, first: Update, info: ModelInfo, given: Parameters, prefix: str
    ) -> None:
        self._completion = completion
        self._first = first
        self._info = info
        self._given = given
        self._prefix = prefix
        self._seed = completion.prompts[0].seed if completion.request.params.do_sample else None

    def lazy(self) -> dict[str, Any]:
        """Returns the whole reply, with an iterator that makes the other candidates."""
        if not self._given.detailed:
            return {"generated_text": self._prefix + self._first.chunks[0].text}
        best, others = self._sequence(self._first.chunks[0]), self._first.chunks[1:]
        text = best.pop("generated_text")
        return {
            "generated_text": text,
            "details": best | ({"best_of_sequences": map(self._sequence, others)} if others else {}),
        }

    async def events(self) -> AsyncGenerator[bytes, None]:
        """One event for each token."""
        text, count = self._prefix, 0
        async with aclosing(self._completion.updates) as updates:
            update: Update | None = self._first
            while update:
                (chunk,) = update.chunks
                events = [self._event(count + i, entry) for i, entry in enumerate(chunk.logprobs, 1)]
                text, count = text + chunk.text, count + chunk.num_tokens
                if chunk.finish_reason:
                    details = self._ending(chunk, count) | {"input_length": self._completion.prompt_tokens}
                    events[-1] |= {
                        "generated_text": text,
                        "details": details if self._given.details else None,
                    }
                yield b"".join(map(event, events))
                update = await anext(updates, None)

    def _event(self, index: int, entry: TokenLogprob) -> dict[str, Any]:
        top = {"top_tokens": self._top(entry)} if self._given.top_n_tokens else {}
        return {
            "index": index,
            "token": self._generated(entry),
            **top,
            "generated_text": None,
            "details": None,
        }

    def _sequence(self, chunk: Chunk) -> dict[str, Any]:
        prompt, generated = chunk.logprobs[: -chunk.num_tokens], chunk.logprobs[-chunk.num_tokens :]
        return {
            "generated_text": self._prefix + "".join(entry.text for entry in generated),
            **self._ending(chunk, chunk.num_tokens),
            "prefill": [{"id": entry.id, "text": entry.text, "logprob": entry.logprob} for entry in prompt],
            "tokens": list(map(self._generated, generated)),
            **({"top_tokens": list(map(self._top, generated))} if self._given.top_n_tokens else {}),
        }

    def _ending(self, chunk: Chunk, count: int) -> dict[str, Any]:
        stopped_by = "eos_token" if chunk.ids[-1] in self._info.stop_ids else "stop_sequence"
        reason = stopped_by if chunk.finish_reason == "stop" else "length"
        return {"finish_reason": reason, "generated_tokens": count, "seed": self._seed}

    def _generated(self, entry: TokenLogprob) -> dict[str, Any]:
        return self._token(
            entry.id, entry.token if entry.id in self._info.special_ids else entry.text, entry.logprob
        )

    def _top(self, entry: TokenLogprob) -> list[dict[str, Any]]:
        return [self._token(*other) for other in entry.top]

    def _token(self, token: int, text: str, logprob: float | None) -> dict[str, Any]:
        return {"id": token, "text": text, "logprob": logprob, "special": token in self._info.special_ids}
