"""The classes for `map_batches`. Each tries its options as it starts, so a later refusal is a row's fault."""

import dataclasses
import os
import re
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from itertools import zip_longest
from typing import Any

import pyarrow as pa
from more_itertools import chunked, flatten

from gpt2_serve.cluster.actor_resources import actor_settings
from gpt2_serve.core.requests import CompletionBody, EmbedBody, ScoreBody
from gpt2_serve.core.runtime import Runtime, local_settings
from gpt2_serve.corpus.columns import arrow_type, field_column
from gpt2_serve.corpus.rows import Failed, checked_input, mask_name
from gpt2_serve.corpus.runner import run_rows
from gpt2_serve.corpus.tasks import embedding_type
from gpt2_serve.data.batches import DataBatch, column_names, read_column, with_columns
from gpt2_serve.errors import InternalError, InvalidRequest, ServeError, StartupError
from gpt2_serve.messages import TextOrIds
from gpt2_serve.models.spec import is_encoder
from gpt2_serve.results import Answer, Choice, TextScore
from gpt2_serve.settings import Settings

IdOrPath = str | os.PathLike[str] | None

TEXT_COLUMNS = ("text", "prompt")
INPUTS = ("prompt", "input", "inputs", "words")  # the fields of a request that the batch stands in for
TEXTS_AT_ONCE = 1024  # to score or embed
PROMPTS_AT_ONCE = 512  # twice what a GPU runs, so that a sequence that ends is replaced at the next step


class Generate:
    """Continues each row's text. Adds `completion`, `finish_reason` and `error`.

    With `n` above 1 there is a row for each `choice`. `seed_column` gives each row a seed of its own. The
    other keywords are settings, and the options of `LLM.generate`.
    """

    def __init__(
        self,
        model: IdOrPath = None,
        *,
        column: str | None = None,
        seed_column: str | None = None,
        **keywords: Any,
    ) -> None:
        settings, self._options = _split_keywords({"model": model, **keywords})
        if seed_column is not None and "seed" in self._options:
            raise InvalidRequest("Give either seed or seed_column.", "seed_column")
        if "prompt_logprobs" in self._options:
            raise InvalidRequest("prompt_logprobs has no column. Use Score, with detail.", "prompt_logprobs")
        if self._options.get("stream"):
            raise InvalidRequest("stream has no column. Leave it out.", "stream")
        self._column, self._seed_column = column, seed_column
        self._runtime, self._body = _runtime_of(self, settings), CompletionBody.of(**self._options)
        # If the shortest prompt cannot be continued with these options, none can.
        request = self._runtime.start(self._body.model_copy(update={"prompt": ((0,),)})).request
        self._n = request.params.n
        self._fields = {"completion": "text", "finish_reason": "finish_reason"}  # of Choice, by column
        if request.params.logprobs is not None:
            self._fields["logprobs"] = "logprobs"
        if request.return_token_ids:
            self._fields |= {name: name for name in ("token_ids", "prompt_token_ids")}

    def __call__(self, batch: DataBatch) -> DataBatch:
        texts = _texts(batch, self._column)
        if self._seed_column is None:
            results = _run(self._generate, texts, 16, PROMPTS_AT_ONCE, self._by_prompt)
        else:
            seeds = [_checked_seed(seed) for seed in read_column(batch, [self._seed_column], "seed_column")]
            results = _run(self._generate_seeded, _paired(texts, seeds), 1, PROMPTS_AT_ONCE, self._by_prompt)
        each = [[result] if isinstance(result, Failed) else result for result in results]
        rows = [row for row, choices in enumerate(each) for _ in choices]
        choices, errors = _split([choice for choices in each for choice in choices])
        columns = {name: field_column(choices, Choice, field) for name, field in self._fields.items()}
        if self._n > 1:
            numbers = [choice and choice.index % self._n for choice in choices]
            columns = {"choice": pa.array(numbers, pa.int64()), **columns}
        return with_columns(batch, rows, columns | {"error": errors})

    def _generate(self, texts: Sequence[TextOrIds]) -> Future[Answer[Choice]]:
        return self._runtime.complete(self._body.model_copy(update={"prompt": tuple(texts)}))

    def _generate_seeded(self, rows: Sequence[tuple[TextOrIds, Any]]) -> Future[Answer[Choice]]:
        ((text, seed),) = rows
        body = CompletionBody.of(**self._options, seed=seed)
        return self._runtime.complete(body.model_copy(update={"prompt": (text,)}))

    def _by_prompt(self, choices: list[Choice]) -> Iterable[list[Choice]]:
        return chunked(choices, self._n)


class Score:
    """Scores each row's text. Adds `num_tokens`, `logprob`, `mean_nll`, `perplexity` and `error`.

    `detail` adds the lists `tokens`, or `tokens` and `words`. `context_column` holds what each text is
    conditioned on. The other keywords are settings, and the options of `LLM.score`.
    """

    def __init__(
        self,
        model: IdOrPath = None,
        *,
        column: str | None = None,
        context_column: str | None = None,
        **keywords: Any,
    ) -> None:
        settings, self._options = _split_keywords({"model": model, **keywords})
        if "context" in self._options and (
            context_column is not None or not isinstance(self._options["context"], str)
        ):
            raise InvalidRequest("Give either context, as one text for all, or context_column.", "context")
        self._column, self._context_column = column, context_column
        self._runtime, self._body = _runtime_of(self, settings), ScoreBody.of(**self._options, input="")
        self._score([""]).result()
        unasked = {"none": ("tokens", "words"), "tokens": ("words",)}.get(self._body.level, ())
        self._fields = [field.name for field in dataclasses.fields(TextScore) if field.name not in unasked]

    def __call__(self, batch: DataBatch) -> DataBatch:
        rows = _texts(batch, self._column)
        if self._context_column is None:
            results = _run(self._score, rows, 64, TEXTS_AT_ONCE)
        else:
            contexts = _texts(batch, self._context_column, is_context=True)
            results = _run(self._score_in_context, _paired(rows, contexts), 64, TEXTS_AT_ONCE)
        scores, errors = _split(results)
        columns = {name: field_column(scores, TextScore, name) for name in self._fields}
        return with_columns(batch, range(len(rows)), columns | {"error": errors})

    def _score(self, texts: Sequence[TextOrIds], **context: Any) -> Future[Answer[TextScore]]:
        return self._runtime.score(self._body.model_copy(update={"input": tuple(texts), **context}))

    def _score_in_context(self, rows: Sequence[tuple[TextOrIds, TextOrIds]]) -> Future[Answer[TextScore]]:
        texts, contexts = zip(*rows, strict=True)
        return self._score(texts, context=contexts)


class Embed:
    """Embeds each row's text. Adds `embedding` and `error`.

    `model` is an encoder, or a GPT-2 for its hidden states. The other keywords are settings, and the options
    of `LLM.embed`.
    """

    def __init__(self, model: IdOrPath = None, *, column: str | None = None, **keywords: Any) -> None:
        settings, self._options = _split_keywords(keywords)
        if model is not None:
            settings[
                "embedding_model" if is_encoder(os.fspath(model), settings.get("revision")) else "model"
            ] = model
        if "revision" in settings and "model" not in settings:
            raise InvalidRequest("revision is for a GPT-2, and not for an encoder.", "revision")
        self._column = column
        self._runtime = _runtime_of(self, settings)
        if "model" in settings:
            self._options["model"] = self._runtime.settings.names[0]
        self._body = EmbedBody.of(**self._options, inputs="")
        try:
            self._embed(["a"]).result()
        except InvalidRequest as error:
            if error.param not in (None, "inputs"):  # a vocabulary of characters may lack this one
                raise

    def __call__(self, batch: DataBatch) -> DataBatch:
        # Texts that are too long are common, and a small request wastes little when it is halved.
        vectors, errors = _split(_run(self._embed, _texts(batch, self._column), 32, TEXTS_AT_ONCE))
        kind = arrow_type(embedding_type(self._body.layer, self._body.pooling == "none"))
        column = pa.array(list(map(_as_lists, vectors)), kind)
        return with_columns(batch, range(len(vectors)), {"embedding": column, "error": errors})

    def _embed(self, texts: Sequence[TextOrIds]) -> Future[Answer[Any]]:
        return self._runtime.embed(self._body.model_copy(update={"inputs": tuple(texts)}))


def _as_lists(states: Any) -> Any:
    """Arrow converts only arrays of one axis."""
    return list(map(_as_lists, states)) if getattr(states, "ndim", 1) > 1 else states


def _split_keywords(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the settings, and the rest, which are options. None stands for the default in both."""
    given = {name: value for name, value in keywords.items() if value is not None and name != "progress"}
    for name in given.keys() & INPUTS:
        raise InvalidRequest(f"{name} comes from the batch. Name its column with column.", name)
    settings = {name: given.pop(name) for name in list(given) if name in Settings.model_fields}
    return settings, given


def _runtime_of(stage: object, settings: Mapping[str, Any]) -> Runtime:
    """Returns a runtime within the resources that Ray gave this actor, which ends when the stage does."""
    runtime = Runtime(_within_resources(settings))
    weakref.finalize(stage, runtime.begin_closing)
    return runtime


def _within_resources(settings: Mapping[str, Any]) -> dict[str, Any]:
    implied = actor_settings()
    if not implied:
        return dict(settings)
    device = local_settings({"device": settings.get("device", "auto")}).device
    if device == "auto":
        return implied | dict(settings) | {"device": implied["device"]}
    if device == "cpu":
        return implied | {"gpus_per_embedder": 0} | dict(settings)
    if implied["device"] == "cpu":
        raise StartupError(
            f"device is {device}, but Ray gave this actor no GPU: pass num_gpus to map_batches"
        )
    return implied | dict(settings)


def _run(
    submit: Callable[[Sequence[Any]], Future[Answer[Any]]],
    rows: Sequence[Any],
    rows_per_request: int,
    rows_at_once: int,
    by_row: Callable[[list[Any]], Iterable[Any]] = iter,
) -> list[Any]:
    """Returns each row's result, or its `Failed`."""
    batches = chunked((row for row in rows if not isinstance(row, Failed)), rows_per_request)
    in_flight = rows_at_once // rows_per_request
    with closing(
        run_rows(submit, batches, lambda _, answer: by_row(answer.results), _refused, lambda: in_flight)
    ) as found:
        results = flatten(found)
        return [row if isinstance(row, Failed) else next(results) for row in rows]


def _refused(_: Any, refusal: ServeError) -> list[Failed]:
    """Fails one row. The index in a message is the request's, and not the batch's."""
    if isinstance(refusal, InternalError):  # the actor may be at fault, and would write a dataset of nulls
        raise refusal
    return [Failed(re.sub(r"\binputs\[0\]", "the text", refusal.message, count=1))]


def _checked_seed(value: Any) -> Any:
    """Returns a row's seed, whose type and range its request checks."""
    if value is None:
        return Failed("The seed is null.")
    if isinstance(value, float) and value.is_integer():  # a null makes NumPy's integers floats
        if abs(value) >= 2**53:
            return Failed('The seed was rounded to a float. Use batch_format="pyarrow".')
        return int(value)
    return value


def _paired(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    """Returns each row's two cells, or the first of them that failed."""
    pairs = zip(first, second, strict=True)
    return [next((cell for cell in pair if isinstance(cell, Failed)), pair) for pair in pairs]


def _texts(batch: DataBatch, column: str | None, is_context: bool = False) -> list[TextOrIds | Failed]:
    what, option = ("The context", "context_column") if is_context else ("The text", "column")
    cells, masks = read_column(batch, TEXT_COLUMNS if column is None else [column], option), None
    if (name := mask_name(str(column))) and name in column_names(batch):
        masks = read_column(batch, [name], option)
    pairs = zip_longest(cells, masks or ())
    found = (checked_input(cell, what, not is_context, mask) for cell, mask in pairs)
    return [tuple(each) if isinstance(each, list) else each for each in found]


def _split(results: Sequence[Any]) -> tuple[list[Any], pa.Array]:
    """Returns the results, with None for each that failed, and the column of errors."""
    errors = [result.reason if isinstance(result, Failed) else None for result in results]
    return [None if isinstance(result, Failed) else result for result in results], pa.array(
        errors, pa.string()
    )
