"""`LLM`: generates, scores and embeds in the caller's process, through the server's own flows."""

import asyncio
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Literal, Self, TypeVar, cast, overload

from gpt2_serve.core import inputs as read
from gpt2_serve.core.embed import Floats
from gpt2_serve.core.recipe import Recipe
from gpt2_serve.core.registry import Flows
from gpt2_serve.core.runtime import CLOSED, Runtime, pieces_of
from gpt2_serve.errors import InvalidRequest, Unavailable
from gpt2_serve.library import changes, texts
from gpt2_serve.library.call import Call
from gpt2_serve.library.calls import Calls
from gpt2_serve.library.completions import Completions
from gpt2_serve.results import ChatChoice, Choice, TextScore

Result = TypeVar("Result")
Message = Mapping[str, Any]
Conversations = Iterable[Message] | Iterable[Iterable[Message]]
# A text or its token ids, any number of those, or a tokenizer's batch.
Texts = str | Iterable[str] | Sequence[int] | Iterable[Sequence[int]] | Mapping[str, Any]

_QUIET: dict[str, Any] = {"progress": False}  # async calls come many at a time


class LLM:
    """A GPT-2 in this process, with the same results as the server's, to the last bit.

    It starts no Ray and opens no port. Threads may share one, and their work is batched together.

        with LLM("openai-community/gpt2") as llm:
            print(llm.generate("Once upon a time,", max_tokens=20, temperature=0)[0].text)
    """

    def __init__(self, model: Any = None, **settings: Any) -> None:
        """Loads a model: a hub id, a path, a transformers or PEFT module, or a state dict with `config`.

        Any setting may be a keyword, and wins over its variable. `tokenizer` may be one of transformers'.
        """
        self.__setstate__(None)
        self._open(Runtime({"model": model, **settings}))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        settings = self._own.settings if self._own else cast(Recipe, self._recipe).settings()
        return f"LLM({settings.model!r}, precision={settings.precision!r})"

    def __getstate__(self) -> Recipe:
        """It is pickled as its settings, and the copy loads the model at its first call."""
        return self._own.recipe() if self._own else cast(Recipe, self._recipe)

    def __setstate__(self, recipe: Recipe | None) -> None:
        self._own: Runtime | None = None
        self._recipe, self._is_closed, self._pid = recipe, False, 0
        self._opening: dict[int, threading.Lock] = {}  # by process, since a fork may copy one that is held

    def close(self) -> None:
        """Ends any calls in progress, and frees the threads and the memory."""
        self._is_closed = True
        if self._own and self._pid == os.getpid():
            self._own.close()
            self._calls.close()

    @property
    def models(self) -> list[str]:
        """The names that `model=` takes, with the default model's first."""
        return list(self._runtime.models.catalog.names)

    def add_model(self, name: str, source: Any, **options: Any) -> None:
        """Loads a model under a name, or replaces the one that has it. `source` is anything that `LLM` takes.

        `options` are those of an entry of `models`, such as `precision` and `tokenizer`, and `config`. Calls
        in progress finish on the old version. If it fails, that goes on serving.
        """
        changes.add_model(self._runtime, name, source, options)

    def remove_model(self, name: str) -> None:
        """Stops serving a name. Its memory is freed once its running requests have ended."""
        changes.remove_model(self._runtime, name)

    def load_weights(self, weights: Any, *, model: str | None = None, config: Any = None) -> None:
        """Replaces a model's weights with those of a module, a state dict or a saved model of the same shape.

        It waits for the calls in progress, which finish on the old weights. If it fails, those go on serving.
        Of an adapter whose base is here already, only the adapter is moved.
        """
        runtime = self._runtime
        with (
            self._calls.swapping() as drain,
            changes.staged_weights(runtime, weights, model, config) as commit,
        ):
            drain()
            commit()

    def generate(self, prompt: Texts = "", *, progress: bool = True, **options: Any) -> list[Choice]:
        """Continues one prompt or any number, each a text or token ids. Returns `n` choices each, in order.

        `options` are the fields of POST /v1/completions, such as `max_tokens` (16), `temperature` (1),
        `top_p`, `seed`, `stop`, `n` and `logprobs`. Each may be a list, with a value for each prompt. There
        are also transformers' `attention_mask`, `logits_processor` and `prefix_allowed_tokens_fn`.
        """
        with self._call() as call:
            return Completions(call, read.prompts(*_with_mask(prompt, options)), options).run(progress)

    def chat(self, messages: Conversations, *, progress: bool = True, **options: Any) -> list[ChatChoice]:
        """Replies to one conversation or any number, each a list of messages. Returns `n` choices each.

        `options` are the fields of POST /v1/chat/completions, and may be lists as in `generate`.
        """
        with self._call() as call:
            replies = Completions(call, read.conversations(messages), options, is_chat=True).run(progress)
        return cast(list[ChatChoice], replies)

    def stream(self, prompt: Texts = "", **options: Any) -> Generator[str, None, None]:
        """Continues one prompt, and yields the text as it is made. Closing the iterator stops the work.

        `options` are those of `generate`, but for those that need more than one text, such as `n`,
        `num_beams` and `logprobs`.
        """
        return pieces_of(partial(self._start_stream, prompt, options))

    def score(
        self,
        input: Texts | None = None,
        *,
        words: Iterable[str] | Iterable[Iterable[str]] | None = None,
        context: Texts | None = None,
        detail: Literal["none", "tokens", "words"] | None = None,
        progress: bool = True,
        **options: Any,
    ) -> list[TextScore]:
        """Says how likely one text is, or each of any number. A text may have any length, and may be ids.

        `words` stands in for `input`, with texts that are already cut into words. `context` is conditioned on
        and not scored: one for all, or one each. `options` are the other fields of POST /score, such as
        `bos`, `temperature`, `layer`, `top` and `truncate`.
        """
        with self._call() as call:
            given, mask = _with_mask(input, options)
            return texts.score(call, given, mask, words, context, options | {"detail": detail}, progress)

    @overload
    def embed(
        self, inputs: Texts = ..., *, pooling: Literal["none"], progress: bool = True, **options: Any
    ) -> list[Floats]: ...

    @overload
    def embed(self, inputs: Texts = ..., *, progress: bool = True, **options: Any) -> Floats: ...

    def embed(
        self, inputs: Texts | None = None, *, progress: bool = True, **options: Any
    ) -> Floats | list[Floats]:
        """Returns an array with a row for each text. Or with `pooling="none"`, an array for each text.

        `options` are the fields of POST /embed: `model`, `layer`, `pooling`, `normalize`, `truncate` and
        `truncation_direction`. A `layer`, or a `model` that names a GPT-2, gives that GPT-2's hidden states.
        Otherwise the first call loads the setting `embedding_model`.
        """
        with self._call() as call:
            return texts.embed(call, *_with_mask(inputs, options), options, progress)

    @overload
    def logits(
        self, inputs: Texts = ..., *, positions: Literal["all"], progress: bool = True, **options: Any
    ) -> list[Floats]: ...

    @overload
    def logits(self, inputs: Texts = ..., *, progress: bool = True, **options: Any) -> Floats: ...

    def logits(
        self, inputs: Texts | None = None, *, progress: bool = True, **options: Any
    ) -> Floats | list[Floats]:
        """Returns the logits of each input's next token. With `positions="all"`, an array for each input.

        The other options are `model`, and `truncate`, which keeps the end of an input that is too long.
        """
        with self._call() as call:
            return texts.logits(call, *_with_mask(inputs, options), options, progress)

    def tokenize(
        self, texts: str | Iterable[str], *, model: str | None = None, add_special_tokens: bool = True
    ) -> list[list[int]]:
        """Returns the token ids of one text, or of each of any number."""
        runtime, given = self._runtime, list(read.texts(texts, "texts"))
        found = runtime.run(
            runtime.models.run,
            model,
            lambda flows: flows.tokenizer.tokenize(given, add_special_tokens, False),
        )
        return [tokens.ids.tolist() for tokens in found]

    def detokenize(
        self, ids: Texts, *, model: str | None = None, skip_special_tokens: bool = False
    ) -> list[str]:
        """Returns the text of one list of token ids, or of each of any number."""
        runtime, given = self._runtime, list(read.id_lists(ids, "ids"))

        async def each(flows: Flows) -> list[str]:
            return [await flows.tokenizer.decode(list(one), skip_special_tokens, "ids") for one in given]

        return runtime.run(runtime.models.run, model, each)

    async def agenerate(self, prompt: Texts = "", **options: Any) -> list[Choice]:
        """As `generate`. Cancelling it stops the work, as with all the async methods."""
        return await self._in_thread(partial(self.generate, prompt, **_QUIET | options))

    async def achat(self, messages: Conversations, **options: Any) -> list[ChatChoice]:
        return await self._in_thread(partial(self.chat, messages, **_QUIET | options))

    async def ascore(self, input: Texts | None = None, **options: Any) -> list[TextScore]:
        return await self._in_thread(partial(self.score, input, **_QUIET | options))

    async def aembed(self, inputs: Texts | None = None, **options: Any) -> Any:
        return await self._in_thread(partial(self.embed, inputs, **_QUIET | options))

    async def alogits(self, inputs: Texts | None = None, **options: Any) -> Any:
        return await self._in_thread(partial(self.logits, inputs, **_QUIET | options))

    async def astream(self, prompt: Texts = "", **options: Any) -> AsyncGenerator[str, None]:
        made: asyncio.Queue[str] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def put(piece: str) -> None:
            with suppress(RuntimeError):  # the loop has closed, so nobody is reading
                loop.call_soon_threadsafe(made.put_nowait, piece)

        work = await self._in_thread(partial(self._start_stream, prompt, options, put))
        try:
            while piece := await made.get():
                yield piece
            work.result()
        finally:
            work.cancel()

    @property
    def _runtime(self) -> Runtime:
        """This process's. A copy that was unpickled or forked opens its own."""
        if self._is_closed:
            raise Unavailable(CLOSED)
        if self._pid != os.getpid():
            with self._opening.setdefault(os.getpid(), threading.Lock()):
                if self._pid != os.getpid():
                    self._open(Runtime.from_recipe(self.__getstate__()))
        return cast(Runtime, self._own)

    def _open(self, runtime: Runtime) -> None:
        weakref.finalize(self, runtime.begin_closing)
        try:
            runtime.flows()
        except BaseException:
            runtime.close()
            raise
        self._own, self._calls, self._pid = runtime, Calls(), os.getpid()

    @contextmanager
    def _call(self) -> Iterator[Call]:
        call = Call(self._runtime)
        with self._calls.running():
            try:
                yield call
            finally:
                call.end()

    async def _in_thread(self, call: Callable[[], Result]) -> Result:
        if self._is_closed or self._pid != os.getpid():
            await asyncio.to_thread(lambda: self._runtime)
        return await self._calls.in_thread(call)

    def _start_stream(
        self, prompt: Texts, options: dict[str, Any], put: Callable[[str], object]
    ) -> Future[None]:
        with self._call() as call:
            work = Completions(call, read.prompts(*_with_mask(prompt, options)), options).stream(put)
            call.prolong(work)
            self._calls.prolong(work)
        return work


def _with_mask(given: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    """Returns the inputs and their mask, which it takes out of the options, as in `generate(**batch)`."""
    if "input_ids" in options:
        if not (given is None or (isinstance(given, str) and not given)):
            raise InvalidRequest(
                "input_ids stands in for the first argument. Give only one of them.", "input_ids"
            )
        given = options.pop("input_ids")
    return given, options.pop("attention_mask", None)
