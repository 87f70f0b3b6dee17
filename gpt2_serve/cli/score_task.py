"""What `score` asks the server, and the rows that it makes of a reply: one for each text, word or token."""

import math
from bisect import bisect_right
from collections.abc import Callable
from typing import Any

from gpt2_serve.cli.errors import Misuse
from gpt2_serve.cli.options import Files
from gpt2_serve.cli.tasks import Fields, Task, given
from gpt2_serve.core.joining import Joiner

TEXT_SCORES = ("num_tokens", "logprob", "mean_nll", "perplexity")
WORD_SCORES = ("num_tokens", "logprob", "surprisal_bits")
TOKEN_SCORES = (
    "token_index",
    "token",
    "token_id",
    "logprob",
    "surprisal_bits",
    "rank",
    "entropy",
    "variance",
)


def scoring(options: dict[str, Any], words: bool, tokens: bool, files: Files) -> Task:
    options = given(options)
    grouped, cloze, tokens = bool(files.group_by), bool(files.context_column), tokens or "top" in options
    _check(options, words, tokens, grouped, cloze)
    key = "words" if grouped else "input"
    joiner = Joiner(options.get("separator", " "), "attach_punctuation" in options)
    rows_of: Callable[[Any], list[Fields]]
    fields: tuple[str, ...]
    if tokens:
        rows_of, fields = (
            _tokens_by_word if grouped else _tokens,
            TOKEN_SCORES + ("top",) * ("top" in options),
        )
    elif words or grouped:
        rows_of, fields = _words, WORD_SCORES if grouped else ("word_index", "word", *WORD_SCORES)
    elif cloze:
        rows_of, fields = _target, WORD_SCORES
    else:
        rows_of, fields = _text, TEXT_SCORES
    by_word = grouped or words or "bow_correction" in options
    if by_word or tokens or (cloze and options.get("bos") is False):
        options["detail"] = "words" if by_word else "tokens"
    if grouped and not tokens and (joiner.attach_punctuation or not joiner.separator.startswith(" ")):
        fields += ("shares_token",)
    if cloze and "bow_correction" in options:
        # The correction takes from the target the chance that the context's last word has ended.
        key, rows_of = "words", _last_word
    elif cloze:
        options = {name: value for name, value in options.items() if name not in Joiner._fields}

    def read(reply: Any) -> list[list[Fields]]:
        return list(map(rows_of, reply["results"]))

    return Task("/score", key, options, fields, 32, read, joiner if cloze else None)


def _check(options: dict[str, Any], words: bool, tokens: bool, grouped: bool, cloze: bool) -> None:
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


def _text(result: Any) -> list[Fields]:
    return [{name: result[name] for name in TEXT_SCORES}]


def _target(result: Any) -> list[Fields]:
    """With no start token and no context, the first token has no score, and so neither has the target."""
    whole = all(token["logprob"] is not None for token in result.get("tokens") or ())
    logprob = result["logprob"] if result["num_tokens"] and whole else None
    return [{"num_tokens": result["num_tokens"], "logprob": logprob, "surprisal_bits": _bits(logprob)}]


def _words(result: Any) -> list[Fields]:
    return [word | {"word_index": index, "word": word["text"]} for index, word in enumerate(result["words"])]


def _last_word(result: Any) -> list[Fields]:
    return _words(result)[-1:]


def _tokens(result: Any) -> list[Fields]:
    return [
        token
        | {
            "token_index": index,
            "token": token["text"],
            "token_id": token["id"],
            "surprisal_bits": _bits(token["logprob"]),
        }
        for index, token in enumerate(result["tokens"])
    ]


def _tokens_by_word(result: Any) -> list[Fields]:
    """A token belongs to the first word that ends after it starts. A word with none keeps an empty row."""
    ends = [word["end"] for word in result["words"]]
    rows = [
        row | {"word_index": min(bisect_right(ends, row["start"]), len(ends) - 1)} for row in _tokens(result)
    ]
    return rows + [
        {"word_index": index} for index in set(range(len(ends))) - {row["word_index"] for row in rows}
    ]


def _bits(logprob: float | None) -> float | None:
    return None if logprob is None else -logprob / math.log(2)
