"""Runs a call of `score`, `embed` or `logits`, whose texts go to the flows a batch at a time."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from more_itertools import constrained_batches

from gpt2_serve.core import inputs as read
from gpt2_serve.core.embed import Embedded, EmbedFlow, Floats, StatesRequest
from gpt2_serve.core.fields import Body
from gpt2_serve.core.requests import EmbedBody, ScoreBody
from gpt2_serve.corpus.rows import CHARACTERS_PER_TOKEN
from gpt2_serve.errors import InvalidRequest
from gpt2_serve.library.call import Call
from gpt2_serve.library.calls import in_batches
from gpt2_serve.messages import Caller, TextOrIds
from gpt2_serve.results import Answer, TextScore

# While one batch of texts runs, the others are tokenized, or have their results described.
TEXT_BATCHES = 3
SCORE_CHARACTERS_PER_STEP_TOKEN = 16  # so a batch is about four steps of the engine
LAST_TOKEN_CHARACTERS = 8  # of a candidate after a shared context, which may need no pass of its own
MOST_SCORED_TEXTS = 4096
EMBED_CHARACTERS, MOST_TEXTS = 100_000, 512


class LogitsOptions(Body):
    model: str | None = None
    positions: Literal["last", "all"] = "last"
    truncate: bool = False


def score(
    call: Call, given: Any, mask: Any, words: Any, context: Any, options: dict[str, Any], progress: bool
) -> list[TextScore]:
    stand_ins = {"input": None if given is None else "", "words": None if words is None else [""]}
    body = ScoreBody.of(**options | stand_ins)
    body.check()
    if words is not None and mask is not None:
        raise InvalidRequest("attention_mask is for token ids, and does not go with words.", "attention_mask")
    texts: read.Inputs[Any] = (
        read.texts_or_ids(given, "input", mask) if words is None else read.word_lists(words)
    )
    runtime, flows = call.runtime, call.flows(body.model)  # which refuses an unknown one, even for no texts
    characters = SCORE_CHARACTERS_PER_STEP_TOKEN * runtime.batch_limits.step_tokens
    most = CHARACTERS_PER_TOKEN * (body.truncate or 0)
    last_context: object = None

    def work_of(pair: tuple[Any, TextOrIds]) -> int:
        """What is cut off counts a little, since it is held in memory. A shared context is read once."""
        nonlocal last_context
        size, context = _characters(pair[0]), pair[1]
        if most:
            size = min(size, most + size // 100)
        if not context or context != last_context:
            last_context = context
            return size + _characters(context)
        return max(size - LAST_TOKEN_CHARACTERS, 1) + len(context) // 100

    def submit(_: int, batch: Sequence[tuple[Any, TextOrIds]]) -> Future[Answer[TextScore]]:
        scored, contexts = zip(*batch, strict=True)
        is_shared = contexts.count(contexts[0]) == len(contexts)
        update = {body.param: scored, "context": contexts[:1] if is_shared else contexts}
        return runtime.score(body.model_copy(update=update), flows)

    pairs = _with_contexts(texts, read.texts_or_ids("" if context is None else context, "context"))
    batches = constrained_batches(pairs, characters, MOST_SCORED_TEXTS, work_of, strict=False)
    with closing(in_batches(submit, batches, TEXT_BATCHES, texts, "text", progress)) as answers:
        return [result for answer in answers for result in answer.results]


def embed(
    call: Call, given: Any, mask: Any, options: dict[str, Any], progress: bool
) -> Floats | list[Floats]:
    runtime, body = call.runtime, EmbedBody.of(**options | {"inputs": ""})
    texts, flow = read.texts_or_ids(given, "inputs", mask), runtime.embed_flow(body, call.flows)

    def submit(first: int, batch: Sequence[TextOrIds]) -> Future[Answer[Floats]]:
        return runtime.embed(body.model_copy(update={"inputs": tuple(batch)}), first, flow)

    # Either loads the model.
    shape = (
        (runtime.run(flow.width),)
        if isinstance(flow, EmbedFlow)
        else runtime.run(flow.shape, body.decode_for_gpt2().layer)
    )
    return _arrays(submit, texts, None if body.pooling == "none" else shape, progress)


def logits(
    call: Call, given: Any, mask: Any, options: dict[str, Any], progress: bool
) -> Floats | list[Floats]:
    runtime, asked = call.runtime, LogitsOptions.of(**options)
    texts, flow = read.texts_or_ids(given, "inputs", mask), call.flows(asked.model).hidden_states
    is_last = asked.positions == "last"
    request = StatesRequest(
        (), "logits", "last" if is_last else "none", truncate=asked.truncate, keep_end=True
    )

    def submit(first: int, batch: Sequence[TextOrIds]) -> Future[Embedded[Floats]]:
        return runtime.submit(flow.run, replace(request, texts=tuple(batch), first_index=first), Caller())

    return _arrays(submit, texts, runtime.run(flow.shape, "logits") if is_last else None, progress)


def _arrays(
    submit: Callable[[int, Sequence[TextOrIds]], Future[Any]],
    texts: read.Inputs[TextOrIds],
    shape: tuple[int, ...] | None,
    progress: bool,
) -> Floats | list[Floats]:
    """Returns one array of all the texts' results. With no `shape` for those, an array for each."""
    batches = constrained_batches(texts, EMBED_CHARACTERS, MOST_TEXTS, _characters, strict=False)
    with closing(in_batches(submit, batches, TEXT_BATCHES, texts, "text", progress)) as answers:
        arrays = (
            array
            for answer in answers
            for array in (answer.texts if isinstance(answer, Embedded) else answer.results)
        )
        if shape is None:
            return list(_unshared(arrays))
        data = bytearray()
        for array in arrays:
            data += np.ascontiguousarray(array).data
            shape = array.shape
    return np.frombuffer(data, np.float32).reshape(-1, *shape)


def _unshared(arrays: Iterable[Floats]) -> Iterator[Floats]:
    """Copies the arrays that equal texts would otherwise share."""
    seen = set()
    for array in arrays:
        yield array.copy() if array.ctypes.data in seen else array
        seen.add(array.ctypes.data)


def _with_contexts(
    texts: read.Inputs[Any], contexts: read.Inputs[TextOrIds]
) -> Iterator[tuple[Any, TextOrIds]]:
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


def _characters(text: TextOrIds | list[str]) -> int:
    """Measures a text, its ids or its words."""
    if isinstance(text, str):
        return len(text)
    return CHARACTERS_PER_TOKEN * len(text) if isinstance(text, tuple) else sum(map(len, text))
