"""`LLM`: generates, scores and embeds in the caller's process, through the server's own flows."""

import itertools
import os
import weakref
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self, overload

import numpy as np
from more_itertools import chunked, constrained_batches, consume
from numpy.typing import NDArray

from gpt2_serve.api.huggingface.embed import EmbedBody, answer_embed
from gpt2_serve.api.openai.chat_request import ChatBody
from gpt2_serve.api.openai.generation import GenerationBody
from gpt2_serve.api.openai.reply import encode_choice
from gpt2_serve.api.openai.request import CompletionBody
from gpt2_serve.api.score import ScoreBody, answer_score
from gpt2_serve.core.caller import Caller
from gpt2_serve.core.flows.complete import Completion
from gpt2_serve.core.flows.flows import Flows
from gpt2_serve.core.flows.validation import CompletionRequest
from gpt2_serve.core.in_process import inputs as read
from gpt2_serve.core.in_process.bulk import Progress, run_batches
from gpt2_serve.core.in_process.runtime import Runtime, local_settings
from gpt2_serve.errors import ContextLengthExceeded, InvalidRequest
from gpt2_serve.results import Alternative, ChatChoice, Choice, Logprobs, TextScore, TokenScore, WordScore

Message = Mapping[str, Any]
Floats = NDArray[np.float32]

# Twice what the engine runs at once is in flight, so that a sequence that ends is replaced at the next step.
COMPLETION_BATCHES = 32
# While one batch of texts runs, the others are tokenized, or have their results described.
TEXT_BATCHES = 3
SCORE_CHARACTERS_PER_STEP_TOKEN = 16  # so a batch is about four steps of the engine
CHARACTERS_PER_TOKEN = 4  # in English
EMBED_CHARACTERS, MOST_TEXTS = 100_000, 512


class LLM:
    """A GPT-2 in this process, with the same results as the server's, to the last bit.

    It starts no Ray and opens no port. Threads may share one, and their work is batched together.

        with LLM("openai-community/gpt2") as llm:
            print(llm.generate("Once upon a time,", max_tokens=20, temperature=0)[0].text)
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        """Loads a model, by hub id or path. Any setting may be a keyword, and wins over its variable."""
        self._runtime = Runtime(local_settings({"model": model, **settings}))
        weakref.finalize(self, self._runtime.begin_closing)
        try:
            self._runtime.flows()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        settings = self._runtime.settings
        return f"LLM({settings.model!r}, precision={settings.precision!r})"

    def close(self) -> None:
        """Ends any calls in progress, and frees the threads and the memory."""
        self._runtime.close()

    def generate(
        self,
        prompt: str | Iterable[str] | Sequence[int] | Iterable[Sequence[int]] = "",
        *,
        progress: bool = True,
        **options: Any,
    ) -> list[Choice]:
        """Continues one prompt or any number, each a text or token ids. Returns `n` choices each, in order.

        `options` are the fields of POST /v1/completions, such as `max_tokens` (16), `temperature` (1),
        `top_p`, `seed`, `stop`, `n` and `logprobs`.
        """
        (flows, request), prompts = self._completion_request(options), read.prompts(prompt)
        params, rows = request.params, self._runtime.batch_limits.sequences
        per_batch = max(2 * rows // (COMPLETION_BATCHES * params.num_rows), 1)
        in_flight = max(2 * rows // (per_batch * params.num_rows), 2)

        async def check(first: int, batch: tuple[read.Prompt, ...]) -> None:
            await _start(flows, request, first, batch)

        async def complete(first: int, batch: tuple[read.Prompt, ...]) -> list[Choice]:
            completion = await _start(flows, request, first, batch)
            return [Choice(**fields) for fields in await _choices(completion, first)]

        # A prompt that cannot fit is found first, and not after hours of work on those before it.
        if (prompts.count or 0) > per_batch * in_flight:
            unseen = Progress(None, "prompt", shown=False)
            consume(run_batches(self._runtime, check, map(tuple, chunked(prompts, 256)), 1, unseen))
        batches, bar = map(tuple, chunked(prompts, per_batch)), Progress(prompts.expected, "prompt", progress)
        with closing(run_batches(self._runtime, complete, batches, in_flight, bar)) as results:
            return [choice for choices in results for choice in choices]

    def chat(
        self,
        messages: Iterable[Message] | Iterable[Iterable[Message]],
        *,
        progress: bool = True,
        **options: Any,
    ) -> list[ChatChoice]:
        """Replies to one conversation or any number, each a list of messages. Returns `n` choices each.

        `options` are the fields of POST /v1/chat/completions.
        """
        body = read.body_of(ChatBody, options | {"messages": [{"role": "user", "content": ""}]})
        flows = self._flows_for(body)
        request, conversations = body.decode(), read.conversations(messages)
        rows = self._runtime.batch_limits.sequences

        async def reply(index: int, batch: tuple[tuple[dict[str, str], ...], ...]) -> list[ChatChoice]:
            try:
                completion = await flows.chat.start(replace(request, messages=batch[0]), Caller())
            except InvalidRequest as error:
                about_it = error.param == "messages" or isinstance(error, ContextLengthExceeded)
                if conversations.count == 1 or not about_it:
                    raise
                raise type(error)(f"messages[{index}]: {error}", error.param) from None
            choices = await _choices(completion, index)
            return [ChatChoice(**each, dropped_messages=completion.dropped_messages) for each in choices]

        in_flight = max(2 * rows // request.completion.params.num_rows, 2)
        bar = Progress(conversations.expected, "conversation", progress)
        with closing(run_batches(self._runtime, reply, zip(conversations), in_flight, bar)) as results:
            return [choice for choices in results for choice in choices]

    def stream(self, prompt: str | Sequence[int] = "", **options: Any) -> Generator[str, None, None]:
        """Continues one prompt, and yields the text as it is made. Closing the iterator stops the work.

        `options` are those of `generate`, but for those that need more than one text, such as `n`,
        `num_beams` and `logprobs`.
        """
        flows, request = self._completion_request(options)
        prompts = tuple(itertools.islice(read.prompts(prompt), 2))
        for name, wrong in (
            ("prompt", len(prompts) != 1),
            ("n", request.params.n > 1),
            ("logprobs", request.params.logprobs is not None),
            ("return_token_ids", request.return_token_ids),
        ):
            if wrong:
                raise InvalidRequest(
                    f"stream gives one prompt's one text. For this {name}, use generate.", name
                )
        request, start = replace(request, prompts=prompts, stream=True), flows.complete.start
        return self._keeping_open(self._runtime.pieces(self._runtime.run(start, request, Caller())))

    def score(
        self,
        input: str | Iterable[str] | None = None,
        *,
        words: Iterable[str] | Iterable[Iterable[str]] | None = None,
        context: str | Iterable[str] | None = None,
        detail: Literal["none", "tokens", "words"] | None = None,
        progress: bool = True,
        **options: Any,
    ) -> list[TextScore]:
        """Says how likely one text is, or each of any number. A text may have any length.

        `words` stands in for `input`, with texts that are already cut into words. `context` is conditioned on
        and not scored: one for all, or one each. `options` are the other fields of POST /score: `bos`,
        `stride`, `top`, `truncate`, `separator`, `attach_punctuation` and `bow_correction`.
        """
        given = {"input": None if input is None else "", "words": None if words is None else [""]}
        body = read.body_of(ScoreBody, options | given | {"detail": detail})
        param = body.decode().param
        texts: read.Inputs[Any] = read.texts(input, param) if words is None else read.word_lists(words)
        flows = self._runtime.flows(body.model)
        characters = SCORE_CHARACTERS_PER_STEP_TOKEN * self._runtime.batch_limits.step_tokens

        async def score(_: int, batch: tuple[tuple[Any, str], ...]) -> list[TextScore]:
            scored, contexts = zip(*batch, strict=True)
            fields = {param: scored, "context": contexts[:1] if len(set(contexts)) == 1 else contexts}
            reply = (await answer_score(body.model_copy(update=fields), flows, Caller()))[1]
            return [_text_score(result) for result in reply["results"]]

        pairs = _with_contexts(texts, read.texts("" if context is None else context, "context"))
        batches = constrained_batches(
            pairs, characters, MOST_TEXTS, partial(_characters, body.truncate), strict=False
        )
        bar = Progress(texts.expected, "text", progress)
        with closing(run_batches(self._runtime, score, batches, TEXT_BATCHES, bar)) as results:
            return [result for batch in results for result in batch]

    @overload
    def embed(
        self, inputs: str | Iterable[str], *, pooling: Literal["none"], progress: bool = True, **options: Any
    ) -> list[Floats]: ...

    @overload
    def embed(self, inputs: str | Iterable[str], *, progress: bool = True, **options: Any) -> Floats: ...

    def embed(
        self, inputs: str | Iterable[str], *, progress: bool = True, **options: Any
    ) -> Floats | list[Floats]:
        """Returns an array with a row for each text. Or with `pooling="none"`, an array for each text.

        `options` are the fields of POST /embed: `model`, `layer`, `pooling`, `normalize`, `truncate` and
        `truncation_direction`. A `layer`, or a `model` that names a GPT-2, gives that GPT-2's hidden states.
        Otherwise the first call loads the setting `embedding_model`.
        """
        body = read.body_of(EmbedBody, options | {"inputs": ""})
        texts, flow = read.texts(inputs, "inputs"), self._runtime.embed_flow(body)

        async def embed(first: int, batch: tuple[str, ...]) -> list[Floats]:
            asked = body.model_copy(update={"inputs": batch})
            return (await answer_embed(asked, flow, Caller(), first)).texts

        batches = constrained_batches(texts, EMBED_CHARACTERS, MOST_TEXTS, strict=False)
        width = self._runtime.run(flow.width)  # which loads the model
        data, bar = bytearray(), Progress(texts.expected, "text", progress)
        with closing(run_batches(self._runtime, embed, batches, TEXT_BATCHES, bar)) as results:
            if body.pooling == "none":  # texts that are equal would otherwise share an array
                return [states.copy() for batch in results for states in batch]
            for vectors in results:
                data += b"".join(vector.tobytes() for vector in vectors)
                width = len(vectors[0])
        return np.frombuffer(data, np.float32).reshape(-1, width)

    def _completion_request(self, options: dict[str, Any]) -> tuple[Flows, CompletionRequest]:
        body = read.body_of(CompletionBody, options)
        return self._flows_for(body), body.decode()

    def _flows_for(self, body: GenerationBody) -> Flows:
        if body.stream:
            raise InvalidRequest("stream is a method here: call llm.stream(prompt).", "stream")
        return self._runtime.flows(body.model)

    def _keeping_open(self, pieces: Generator[str, None, None]) -> Generator[str, None, None]:
        """Yields the pieces that have text. It refers to this LLM, which is closed once nothing does."""
        with closing(pieces):
            yield from filter(None, pieces)


async def _start(
    flows: Flows, request: CompletionRequest, first: int, batch: tuple[read.Prompt, ...]
) -> Completion:
    """Validates a batch. If a prompt is at fault, the error gives its index among all the caller's."""
    try:
        return await flows.complete.start(replace(request, prompts=batch), Caller())
    except InvalidRequest as error:
        if error.param != "prompt" and not isinstance(error, ContextLengthExceeded):
            raise
        refusal = error
    for index, prompt in enumerate(batch if len(batch) > 1 else (), first):
        await _start(flows, request, index, (prompt,))
    raise type(refusal)(f"prompt[{first}]: {refusal}", refusal.param)


def _with_contexts(texts: read.Inputs[Any], contexts: read.Inputs[str]) -> Iterator[tuple[Any, str]]:
    mismatch = InvalidRequest("context must be one text, or one for each text.", "context")
    if contexts.count == 1:
        yield from zip(texts, itertools.repeat(*contexts), strict=False)
        return
    if None not in (texts.count, contexts.count) and texts.count != contexts.count:
        raise mismatch
    for text, context in itertools.zip_longest(texts, contexts):
        if text is None or context is None:
            raise mismatch
        yield text, context


def _characters(truncate: int | None, pair: tuple[str | list[str], str]) -> int:
    """Estimates a text's work. What is cut off counts a little, since it is held in memory too."""
    text, context = pair
    size = len(text) if isinstance(text, str) else sum(map(len, text))
    return len(context) + (min(size, CHARACTERS_PER_TOKEN * truncate + size // 100) if truncate else size)


async def _choices(completion: Completion, first_prompt: int) -> list[dict[str, Any]]:
    """Runs a completion, and returns the fields of each Choice."""
    (update,) = [update async for update in completion.updates]
    choices: list[Any] = [encode_choice(chunk, completion) for chunk in update.chunks]
    for choice in choices:
        choice["index"] += first_prompt * completion.request.params.n
        choice["logprobs"] = choice["logprobs"] and Logprobs(**choice["logprobs"])
    return choices


def _text_score(result: dict[str, Any]) -> TextScore:
    for token in result.get("tokens", ()):
        token["top"] = token["top"] and [Alternative(**each) for each in token["top"]]
    tokens = [TokenScore(**token) for token in result.pop("tokens", ())]
    words = [WordScore(**word) for word in result.pop("words", ())]
    return TextScore(**result, tokens=tokens, words=words)
