"""`LLM`: generates, scores and embeds in the caller's process, through the server's own flows."""

import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self, TypeVar, cast, overload

import numpy as np
from more_itertools import chunked, constrained_batches, consume
from tqdm import tqdm

from gpt2_serve.core import inputs as read
from gpt2_serve.core.complete import Completion
from gpt2_serve.core.embed import Floats
from gpt2_serve.core.registry import Flows
from gpt2_serve.core.requests import ChatBody, CompletionBody, EmbedBody, GenerationBody, ScoreBody
from gpt2_serve.core.runtime import Runtime
from gpt2_serve.core.validation import CompletionRequest
from gpt2_serve.corpus.runner import run_batches
from gpt2_serve.errors import ContextLengthExceeded, InvalidRequest
from gpt2_serve.messages import Caller
from gpt2_serve.results import Answer, ChatChoice, Choice, TextScore

Message = Mapping[str, Any]
Item = TypeVar("Item")
Result = TypeVar("Result")

# Twice what the engine runs at once is in flight, so that a sequence that ends is replaced at the next step.
COMPLETION_BATCHES = 32
# While one batch of texts runs, the others are tokenized, or have their results described.
TEXT_BATCHES = 3
SCORE_CHARACTERS_PER_STEP_TOKEN = 16  # so a batch is about four steps of the engine
CHARACTERS_PER_TOKEN = 4  # in English
EMBED_CHARACTERS, MOST_TEXTS = 100_000, 512
BAR_DELAY_S = 2.0  # quicker work shows no bar


class LLM:
    """A GPT-2 in this process, with the same results as the server's, to the last bit.

    It starts no Ray and opens no port. Threads may share one, and their work is batched together.

        with LLM("openai-community/gpt2") as llm:
            print(llm.generate("Once upon a time,", max_tokens=20, temperature=0)[0].text)
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        """Loads a model, by hub id or path. Any setting may be a keyword, and wins over its variable."""
        self._runtime = Runtime({"model": model, **settings})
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

        async def complete(first: int, batch: Sequence[read.PromptInput]) -> list[Choice]:
            completion = await _start(flows, request, first, batch)
            return _numbered(await completion.answer(), first * params.n)

        # A prompt that cannot fit is found first, and not after hours of work on those before it.
        if (prompts.count or 0) > per_batch * in_flight:
            check = partial(self._runtime.submit, _start, flows, request)
            consume(run_batches(check, chunked(prompts, 256), 1))
        submit, batches = partial(self._runtime.submit, complete), chunked(prompts, per_batch)
        with closing(_in_batches(submit, batches, in_flight, prompts, "prompt", progress)) as results:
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
        body = ChatBody.of(**options | {"messages": [{"role": "user", "content": ""}]})
        flows = self._flows_for(body)
        request, conversations = body.decode(), read.conversations(messages)
        params, rows = request.completion.params, self._runtime.batch_limits.sequences

        async def reply(index: int, batch: Sequence[tuple[dict[str, str], ...]]) -> list[Choice]:
            try:
                completion = await flows.chat.start(replace(request, messages=batch[0]), Caller())
            except InvalidRequest as error:
                about_it = error.param == "messages" or isinstance(error, ContextLengthExceeded)
                if conversations.count == 1 or not about_it:
                    raise
                raise type(error)(f"messages[{index}]: {error}", error.param) from None
            return _numbered(await completion.answer(), index * params.n)

        submit, in_flight = partial(self._runtime.submit, reply), max(2 * rows // params.num_rows, 2)
        results = _in_batches(submit, zip(conversations), in_flight, conversations, "conversation", progress)
        with closing(results):
            return cast(list[ChatChoice], [choice for choices in results for choice in choices])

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
        body = ScoreBody.of(**options | given | {"detail": detail})
        body.check()
        texts: read.Inputs[Any] = read.texts(input, "input") if words is None else read.word_lists(words)
        self._runtime.flows(body.model)  # which refuses an unknown one, even for no texts
        characters = SCORE_CHARACTERS_PER_STEP_TOKEN * self._runtime.batch_limits.step_tokens

        def score(_: int, batch: Sequence[tuple[Any, str]]) -> Future[Answer[TextScore]]:
            scored, contexts = zip(*batch, strict=True)
            fields = {body.param: scored, "context": contexts[:1] if len(set(contexts)) == 1 else contexts}
            return self._runtime.score(body.model_copy(update=fields))

        pairs = _with_contexts(texts, read.texts("" if context is None else context, "context"))
        batches = constrained_batches(
            pairs, characters, MOST_TEXTS, partial(_characters, body.truncate), strict=False
        )
        with closing(_in_batches(score, batches, TEXT_BATCHES, texts, "text", progress)) as answers:
            return [result for answer in answers for result in answer.results]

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
        body = EmbedBody.of(**options | {"inputs": ""})
        texts, flow = read.texts(inputs, "inputs"), self._runtime.embed_flow(body)

        def embed(first: int, batch: Sequence[str]) -> Future[Answer[Floats]]:
            return self._runtime.embed(body.model_copy(update={"inputs": tuple(batch)}), first)

        batches = constrained_batches(texts, EMBED_CHARACTERS, MOST_TEXTS, strict=False)
        width = self._runtime.run(flow.width)  # which loads the model
        data = bytearray()
        with closing(_in_batches(embed, batches, TEXT_BATCHES, texts, "text", progress)) as answers:
            if body.pooling == "none":  # texts that are equal would otherwise share an array
                return [states.copy() for answer in answers for states in answer.results]
            for vectors, _ in answers:
                data += b"".join(vector.tobytes() for vector in vectors)
                width = len(vectors[0])
        return np.frombuffer(data, np.float32).reshape(-1, width)

    def _completion_request(self, options: dict[str, Any]) -> tuple[Flows, CompletionRequest]:
        body = CompletionBody.of(**options)
        return self._flows_for(body), body.decode()

    def _flows_for(self, body: GenerationBody) -> Flows:
        if body.stream:
            raise InvalidRequest("stream is a method here: call llm.stream(prompt).", "stream")
        return self._runtime.flows(body.model)

    def _keeping_open(self, pieces: Generator[str, None, None]) -> Generator[str, None, None]:
        """Yields the pieces that have text. It refers to this LLM, which is closed once nothing does."""
        with closing(pieces):
            yield from filter(None, pieces)


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # tqdm's monitor is a thread that would outlive the LLM


_Bar.set_lock(threading.RLock())  # tqdm's own lock would fix multiprocessing's start method


def _in_batches(
    submit: Callable[[int, Sequence[Item]], Future[Result]],
    batches: Iterable[Sequence[Item]],
    in_flight: int,
    inputs: read.Inputs[Any],
    unit: str,
    progress: bool,
) -> Generator[Result, None, None]:
    """As `run_batches`, with a progress bar that counts the inputs."""
    hidden: Any = {} if progress and sys.stderr else {"disable": True}  # otherwise TQDM_DISABLE decides
    with _Bar(total=inputs.expected, unit=unit, delay=BAR_DELAY_S, miniters=0, smoothing=0, **hidden) as bar:
        yield from run_batches(submit, batches, in_flight, bar.update)


async def _start(
    flows: Flows, request: CompletionRequest, first: int, batch: Sequence[read.PromptInput]
) -> Completion:
    """Validates a batch. If a prompt is at fault, the error gives its index among all the caller's."""
    try:
        return await flows.complete.start(replace(request, prompts=tuple(batch)), Caller())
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


def _numbered(answer: Answer[Choice], first: int) -> list[Choice]:
    """Numbers a batch's choices among all of the call's."""
    return [replace(choice, index=first + choice.index) for choice in answer.results]
