"""The classes for `map_batches`. Each tries its options as it starts, so a later refusal is a row's fault."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
from more_itertools import chunked

from gpt2_serve.api.score import ScoreBody
from gpt2_serve.core.in_process.inputs import body_of
from gpt2_serve.corpus.cell_text import Failed, checked_text
from gpt2_serve.data.actor_llm import ActorLLM, split_keywords
from gpt2_serve.data.batches import Batch, read_column, with_columns
from gpt2_serve.data.columns import field_column, vector_column
from gpt2_serve.data.rows import checked_seed, paired, run_rows
from gpt2_serve.errors import InvalidRequest
from gpt2_serve.models.sources import is_encoder
from gpt2_serve.results import Choice, TextScore

Model = str | os.PathLike[str] | None

TEXT_COLUMNS = ("text", "prompt")
PROMPTS_AT_ONCE = 512  # twice what a GPU runs, so that a sequence that ends is replaced at the next step


class Generate:
    """Continues each row's text. Adds `completion`, `finish_reason` and `error`.

    With `n` above 1 there is a row for each `choice`. `seed_column` gives each row a seed of its own. The
    other keywords are settings, and the options of `LLM.generate`.
    """

    def __init__(
        self,
        model: Model = None,
        *,
        column: str | None = None,
        seed_column: str | None = None,
        **keywords: Any,
    ) -> None:
        settings, self._options = split_keywords({"model": model, **keywords})
        if seed_column is not None and "seed" in self._options:
            raise InvalidRequest("Give either seed or seed_column.", "seed_column")
        if "prompt_logprobs" in self._options:
            raise InvalidRequest("prompt_logprobs has no column. Use Score, with detail.", "prompt_logprobs")
        self._column, self._seed_column = column, seed_column
        self._llm = ActorLLM(settings)
        request = self._llm.check_generation(self._options)
        self._n = request.params.n
        self._fields = {"completion": "text", "finish_reason": "finish_reason"}  # of Choice, by column
        if request.params.logprobs is not None:
            self._fields["logprobs"] = "logprobs"
        if request.return_token_ids:
            self._fields |= {name: name for name in ("token_ids", "prompt_token_ids")}

    def __call__(self, batch: Batch) -> Batch:
        texts = _texts(batch, self._column)
        if self._seed_column is None:
            results = run_rows(self._generate, texts, 16, PROMPTS_AT_ONCE // 16)
        else:
            seeds = [checked_seed(seed) for seed in read_column(batch, [self._seed_column], "seed_column")]
            results = run_rows(self._generate_seeded, paired(texts, seeds), 1, PROMPTS_AT_ONCE)
        each = [[result] if isinstance(result, Failed) else result for result in results]
        rows = [row for row, choices in enumerate(each) for _ in choices]
        choices, errors = _split([choice for choices in each for choice in choices])
        columns = {name: field_column(choices, Choice, field) for name, field in self._fields.items()}
        if self._n > 1:
            numbers = [choice and choice.index % self._n for choice in choices]
            columns = {"choice": pa.array(numbers, pa.int64()), **columns}
        return with_columns(batch, rows, columns | {"error": errors})

    def _generate(self, texts: list[str], **seed: int) -> list[list[Choice]]:
        return list(chunked(self._llm.generate(texts, progress=False, **self._options, **seed), self._n))

    def _generate_seeded(self, rows: list[tuple[str, int]]) -> list[list[Choice]]:
        ((text, seed),) = rows
        return self._generate([text], seed=seed)


class Score:
    """Scores each row's text. Adds `num_tokens`, `logprob`, `mean_nll`, `perplexity` and `error`.

    `detail` adds the lists `tokens`, or `tokens` and `words`. `context_column` holds what each text is
    conditioned on. The other keywords are settings, and the options of `LLM.score`.
    """

    def __init__(
        self,
        model: Model = None,
        *,
        column: str | None = None,
        context_column: str | None = None,
        **keywords: Any,
    ) -> None:
        settings, self._options = split_keywords({"model": model, **keywords})
        if "context" in self._options and (
            context_column is not None or not isinstance(self._options["context"], str)
        ):
            raise InvalidRequest("Give either context, as one text for all, or context_column.", "context")
        self._column, self._context_column = column, context_column
        self._llm = ActorLLM(settings)
        self._score([""])
        level = body_of(ScoreBody, self._options).level
        unasked = {"none": ("tokens", "words"), "tokens": ("words",)}.get(level, ())
        self._fields = [field.name for field in dataclasses.fields(TextScore) if field.name not in unasked]

    def __call__(self, batch: Batch) -> Batch:
        rows = _texts(batch, self._column)
        if self._context_column is None:
            results = run_rows(self._score, rows, 1024, 2)
        else:
            cells = read_column(batch, [self._context_column], "context_column")
            contexts = [checked_text(cell, "The context", required=False) for cell in cells]
            results = run_rows(self._score_in_context, paired(rows, contexts), 1024, 2)
        scores, errors = _split(results)
        columns = {name: field_column(scores, TextScore, name) for name in self._fields}
        return with_columns(batch, range(len(rows)), columns | {"error": errors})

    def _score(self, texts: Sequence[str], **context: Any) -> list[TextScore]:
        return self._llm.score(texts, progress=False, **self._options, **context)

    def _score_in_context(self, rows: list[tuple[str, str]]) -> list[TextScore]:
        texts, contexts = zip(*rows, strict=True)
        return self._score(texts, context=contexts)


class Embed:
    """Embeds each row's text. Adds `embedding` and `error`.

    `model` is an encoder, or a GPT-2 for its hidden states. The other keywords are settings, and the options
    of `LLM.embed`.
    """

    def __init__(self, model: Model = None, *, column: str | None = None, **keywords: Any) -> None:
        settings, self._options = split_keywords(keywords)
        if model is not None:
            settings[
                "embedding_model" if is_encoder(os.fspath(model), settings.get("revision")) else "model"
            ] = model
        if "revision" in settings and "model" not in settings:
            raise InvalidRequest("revision is for a GPT-2, and not for an encoder.", "revision")
        self._column = column
        self._llm = ActorLLM(settings)
        if "model" in settings:
            self._options["model"] = self._llm.model_name
        self._ndim = 2 if self._options.get("pooling") == "none" else 1
        try:
            self._embed(["a"])
        except InvalidRequest as error:
            if error.param not in (None, "inputs"):  # a vocabulary of characters may lack this one
                raise

    def __call__(self, batch: Batch) -> Batch:
        # Texts that are too long are common, and a small call wastes little when it is halved.
        vectors, errors = _split(run_rows(self._embed, _texts(batch, self._column), 32, 16))
        columns = {"embedding": vector_column(vectors, self._ndim), "error": errors}
        return with_columns(batch, range(len(vectors)), columns)

    def _embed(self, texts: list[str]) -> list[Any]:
        return list(self._llm.embed(texts, progress=False, **self._options))


def _texts(batch: Batch, column: str | None) -> list[str | Failed]:
    names = TEXT_COLUMNS if column is None else [column]
    return [checked_text(cell) for cell in read_column(batch, names, "column")]


def _split(results: Sequence[Any]) -> tuple[list[Any], pa.Array]:
    """Returns the results, with None for each that failed, and the column of errors."""
    errors = [result.reason if isinstance(result, Failed) else None for result in results]
    return [None if isinstance(result, Failed) else result for result in results], pa.array(
        errors, pa.string()
    )
