"""What `generate`, `score` and `embed` each ask of a model, and the rows that they make of its results."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, ClassVar, NewType, Protocol

from more_itertools import chunked

from gpt2_serve.corpus.files import FileOptions
from gpt2_serve.corpus.notices import Misuse
from gpt2_serve.corpus.rows import Fields, InputRow, Passage, Text, words_of
from gpt2_serve.errors import InvalidRequest, ServeError
from gpt2_serve.results import Alternative, Answer, ChatChoice, Choice, TextScore

if TYPE_CHECKING:
    from gpt2_serve.core.joining import Joiner

Options = dict[str, Any]  # the fields of a request, by their names in the API
Float32 = NewType("Float32", float)

SEQUENCES_PER_REQUEST = 16  # of completions
TEXTS_PER_REQUEST = 32  # to score or embed

# Limits on these options are on what they ask of a text, so a shorter text may pass.
_SIZED_BY_THE_TEXT = ("detail", "top", "pooling")

_ROLLOUT_FIELDS = {"prompt_token_ids": list[int], "token_ids": list[int], "token_logprobs": list[float]}
_TEXT_FIELDS = {"num_tokens": int, "logprob": float, "mean_nll": float, "perplexity": float}
_WORD_FIELDS = {"num_tokens": int, "logprob": float, "surprisal_bits": float}
_TOKEN_FIELDS = {
    "token_index": int,
    "token": str,
    "token_id": int,
    "logprob": float,
    "surprisal_bits": float,
    "rank": int,
    "entropy": float,
    "variance": float,
}


class Backend(Protocol):
    """What answers requests: a server (cli/client.py), or a model in this process (local.py)."""

    def complete(self, request: Options) -> Future[Answer[Choice]]: ...

    def chat(self, request: Options) -> Future[Answer[ChatChoice]]: ...

    def score(self, request: Options) -> Future[Answer[TextScore]]: ...

    def embed(self, request: Options) -> Future[Answer[Any]]:
        """Each result is a vector, or one for each token, as a list or an array."""

    def stream(self, request: Options, on_dropped: Callable[[], None]) -> Iterator[str]:
        """Yields the pieces of one completion, or if the request has `messages`, of one reply.

        `on_dropped` is called first if the oldest messages did not fit.
        """

    def fingerprint(self, model: str | None, embeds: bool) -> str:
        """Loads a model if need be. With no name, it is the embedding model or the default GPT-2."""

    def batch_rows(self) -> int:
        """Returns how many sequences the generators take at once, as far as that is known."""


class Task(Protocol):
    route: ClassVar[str]  # names the task in a run's journal
    options: Options  # of every request
    fields: dict[str, Any]  # of each row of results, with their types
    texts_per_request: int
    sequences_per_text: int = 1  # in a generator's batch
    takes_words: bool = False  # whether each row of input is one word of a text
    cloze: "Joiner | None" = None  # how a target follows its context

    def submit(self, backend: Backend, passages: Sequence[Passage]) -> Future[Answer[Any]]:
        """A request that mixes texts with token ids is refused, and so is halved until they are apart."""

    def rows(self, results: list[Any]) -> list[list[Fields]]:
        """Returns the rows of results for each passage that was submitted."""

    def blames_an_option(self, refusal: ServeError) -> bool:
        """Returns whether the refusal of one text would be that of every text."""
        if refusal.code == "limit_exceeded" and refusal.param in _SIZED_BY_THE_TEXT:
            return False
        return refusal.code in ("invalid_request", "limit_exceeded") and refusal.param in self.options


class GenerateTask(Task):
    route = "/v1/completions"

    def __init__(self, options: Options) -> None:
        self.options = options
        self._n: int = options.get("n", 1)
        self.fields = {"completion": str, "finish_reason": str}
        if self._n > 1:
            self.fields = {"choice": int} | self.fields
        if "logprobs" in options:
            self.fields |= _ROLLOUT_FIELDS
        self.sequences_per_text = max(options.get("best_of") or self._n, options.get("num_beams", 1))
        self.texts_per_request = max(SEQUENCES_PER_REQUEST // self.sequences_per_text, 1)

    def submit(self, backend: Backend, passages: Sequence[Passage]) -> Future[Answer[Choice]]:
        return backend.complete(self.options | {"prompt": [row.text for (row,) in passages]})

    def rows(self, results: list[Choice]) -> list[list[Fields]]:
        rows = (
            {
                "choice": choice.index % self._n,
                "completion": choice.text,
                "finish_reason": choice.finish_reason,
                "prompt_token_ids": choice.prompt_token_ids,
                "token_ids": choice.token_ids,
                "token_logprobs": choice.logprobs and choice.logprobs.token_logprobs,
            }
            for choice in results
        )
        return list(chunked(rows, self._n))


class EmbedTask(Task):
    route = "/embed"

    def __init__(self, options: Options) -> None:
        self.options = given(options)
        by_token = self.options.get("pooling") == "none"
        self.fields = {"embedding": embedding_type(self.options.get("layer"), by_token)}
        self.texts_per_request = 1 if by_token else TEXTS_PER_REQUEST  # by token, a text takes megabytes

    def submit(self, backend: Backend, passages: Sequence[Passage]) -> Future[Answer[Any]]:
        return backend.embed(self.options | {"inputs": [row.text for (row,) in passages]})

    def rows(self, results: list[Any]) -> list[list[Fields]]:
        return [[{"embedding": each if isinstance(each, list) else each.tolist()}] for each in results]


class ScoreTask(Task):
    """Gives a row for each text, word or token, or for each target of a cloze table."""

    route = "/score"
    texts_per_request = TEXTS_PER_REQUEST

    def __init__(self, options: Options, words: bool, tokens: bool, files: FileOptions) -> None:
        options = given(options)
        grouped, cloze, tokens = bool(files.group_by), bool(files.context_column), tokens or "top" in options
        _check_scoring(options, words, tokens, grouped, cloze)
        if cloze and files.ids:
            for name in options.keys() & {"separator", "attach_punctuation", "bow_correction"}:
                raise Misuse(f"--{name.replace('_', '-')} is for texts, and --ids are joined as they are.")
        separator, attaches = options.get("separator", " "), "attach_punctuation" in options
        corrected = "bow_correction" in options
        self._rows_of: Callable[[TextScore], list[Fields]]
        if tokens:
            self._rows_of, self.fields = _tokens_by_word if grouped else _tokens, dict(_TOKEN_FIELDS)
            if "top" in options:
                self.fields["top"] = list[Alternative]
        elif grouped:
            self._rows_of, self.fields = _words, dict(_WORD_FIELDS)
            if attaches or not separator.startswith(" "):
                self.fields["shares_token"] = bool
        elif words:
            self._rows_of, self.fields = _words, {"word_index": int, "word": str} | _WORD_FIELDS
        elif cloze:
            self._rows_of, self.fields = _last_word if corrected else _target, dict(_WORD_FIELDS)
        else:
            self._rows_of, self.fields = _text, dict(_TEXT_FIELDS)
        if grouped or words or corrected:
            options["detail"] = "words"
        elif tokens or (cloze and options.get("bos") is False):
            options["detail"] = "tokens"
        if cloze:
            from gpt2_serve.core.joining import Joiner  # which loads NumPy

            self.cloze = Joiner(separator, attaches)
            if not corrected:  # a context and its target are then joined here
                options = {name: value for name, value in options.items() if name not in Joiner._fields}
        self.options, self.takes_words = options, grouped

    def submit(self, backend: Backend, passages: Sequence[Passage]) -> Future[Answer[TextScore]]:
        texts: Options
        if self.takes_words:
            texts = {"words": list(map(words_of, passages))}
        elif not self.cloze:
            texts = {"input": [row.text for (row,) in passages]}
        elif "bow_correction" in self.options:
            # The correction takes from the target the chance that the context's last word has ended.
            texts = {"words": [_two_words(row) for (row,) in passages]}
        else:
            pairs = [_with_separator(row.context, row.text, self.cloze) for (row,) in passages]
            texts = {"context": [context for context, _ in pairs], "input": [target for _, target in pairs]}
        return backend.score(self.options | texts)

    def rows(self, results: list[TextScore]) -> list[list[Fields]]:
        return list(map(self._rows_of, results))


def given(options: Options) -> Options:
    """Returns the options that were given. The defaults stand for the rest."""
    return {name: value for name, value in options.items() if value is not None and value != []}


def embedding_type(layer: object, by_token: bool) -> Any:
    """A list of layers, or `all`, adds an axis, and so does a vector for each token."""
    axes = (layer is not None and not isinstance(layer, int)) + by_token
    return (list[Float32], list[list[Float32]], list[list[list[Float32]]])[axes]


def _check_scoring(options: Options, words: bool, tokens: bool, grouped: bool, cloze: bool) -> None:
    if grouped and cloze:
        raise Misuse("--context-column does not go with --group-by, where the words before are the context.")
    if words and tokens:
        raise Misuse("--words gives a row a word, and --tokens or --top a row a token. Choose one.")
    if "bow_correction" in options:
        if tokens or not (words or grouped or cloze):
            advice = (
                "Leave out --tokens and --top" if tokens else "Add --words, --group-by or --context-column"
            )
            raise Misuse(f"--bow-correction changes only the scores of words. {advice}.")
        if options.get("separator", " ") != " ":
            raise Misuse("--bow-correction is about the space between words, and takes no other --separator.")
        if cloze and (words or "truncate" in options):
            raise Misuse("With --context-column, --bow-correction does not go with --words or --truncate.")
    for name in ("separator", "attach_punctuation"):
        if name in options and not (grouped or cloze):
            raise Misuse(
                f"--{name.replace('_', '-')} says how words are joined. Add --group-by or --context-column."
            )


def _two_words(row: InputRow) -> list[str]:
    if not (isinstance(row.context, str) and isinstance(row.text, str)):
        raise InvalidRequest("With --context-column, --bow-correction needs texts, and not token ids.")
    context, target = row.context.rstrip(" "), row.text.lstrip(" ")
    return [context, target] if context else [target]


def _with_separator(context: Text, target: Text, joiner: "Joiner") -> tuple[Text, Text]:
    """GPT-2's tokens begin with their space, so what is between the two goes to the target."""
    if not isinstance(target, str):
        return context or [], target
    if not isinstance(context, str):
        if context:
            raise InvalidRequest("The context is token ids, and so the target should be too.")
        return "", target
    trimmed = context.rstrip(" ")
    if not trimmed or trimmed[-1].isspace():
        return context if trimmed else "", target
    between = context[len(trimmed) :]
    if not between and not target[0].isspace():
        (_, end), (start, _) = joiner.spans([*trimmed.split(), target])[-2:]
        between = joiner.separator if start > end else ""
    return trimmed, between + target


def _text(score: TextScore) -> list[Fields]:
    return [{name: getattr(score, name) for name in _TEXT_FIELDS}]


def _target(score: TextScore) -> list[Fields]:
    """With no start token and no context, the first token has no score, and so neither has the target."""
    whole = all(token.logprob is not None for token in score.tokens)
    logprob = score.logprob if score.num_tokens and whole else None
    return [{"num_tokens": score.num_tokens, "logprob": logprob, "surprisal_bits": _bits(logprob)}]


def _words(score: TextScore) -> list[Fields]:
    return [
        {
            "word_index": index,
            "word": word.text,
            "num_tokens": word.num_tokens,
            "logprob": word.logprob,
            "surprisal_bits": word.surprisal_bits,
            "shares_token": word.shares_token,
        }
        for index, word in enumerate(score.words)
    ]


def _last_word(score: TextScore) -> list[Fields]:
    return _words(score)[-1:]


def _tokens(score: TextScore) -> list[Fields]:
    return [
        {
            "token_index": index,
            "token": token.text,
            "token_id": token.id,
            "logprob": token.logprob,
            "surprisal_bits": _bits(token.logprob),
            "rank": token.rank,
            "entropy": token.entropy,
            "variance": token.variance,
            "top": token.top
            and [{"id": each.id, "text": each.text, "logprob": each.logprob} for each in token.top],
        }
        for index, token in enumerate(score.tokens)
    ]


def _tokens_by_word(score: TextScore) -> list[Fields]:
    """A token belongs to the first word that ends after it starts. A word with none keeps an empty row."""
    ends = [word.end for word in score.words]
    owners = [min(bisect_right(ends, token.start), len(ends) - 1) for token in score.tokens]
    rows = [row | {"word_index": owner} for row, owner in zip(_tokens(score), owners, strict=True)]
    return rows + [{"word_index": index} for index in set(range(len(ends))) - set(owners)]


def _bits(logprob: float | None) -> float | None:
    return None if logprob is None else -logprob / math.log(2)
