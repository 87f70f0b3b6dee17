"""What generate, score and embed ask the server, and which fields of its reply they keep."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gpt2_serve.cli.errors import Misuse, Refusal

Fields = dict[str, Any]

TEXT_SCORES = ("num_tokens", "logprob", "mean_nll", "perplexity")
WORD_SCORES = ("num_tokens", "logprob", "surprisal_bits")


@dataclass(frozen=True)
class Task:
    path: str
    key: str  # of the body's list of texts
    options: dict[str, Any]
    fields: tuple[str, ...]
    texts_per_request: int
    read: Callable[[Any], list[list[Fields]]]  # a reply, as the rows for each text

    @property
    def takes_words(self) -> bool:
        return self.key == "words"

    def body(self, texts: Sequence[str | list[str] | dict[str, str]]) -> dict[str, Any]:
        return self.options | {self.key: texts}

    def blames_an_option(self, refusal: Refusal) -> bool:
        """Whether the refusal of one text would be that of every text."""
        return refusal.code in ("invalid_request", "limit_exceeded") and refusal.param in self.options


def generation(options: dict[str, Any]) -> Task:
    n = options.get("n", 1)

    def read(reply: Any) -> list[list[Fields]]:
        rows = [
            {
                "choice": choice["index"] % n,
                "completion": choice["text"],
                "finish_reason": choice["finish_reason"],
            }
            for choice in sorted(reply["choices"], key=lambda choice: choice["index"])
        ]
        return [rows[start : start + n] for start in range(0, len(rows), n)]

    fields = ("choice", "completion", "finish_reason")[n == 1 :]
    rows = max(options.get("best_of", n), options.get("num_beams", 1))
    return Task("/v1/completions", "prompt", options, fields, max(16 // rows, 1), read)


def chat(options: dict[str, Any]) -> Task:
    if options.get("n", 1) > 1:
        raise Misuse("--chat goes on from one reply, and so does not go with -n. --best-of picks one.")

    def read(reply: Any) -> list[list[Fields]]:
        return [[{"completion": reply["choices"][0]["message"]["content"]}]]

    return Task("/v1/chat/completions", "messages", options, ("completion",), 1, read)


def scoring(options: dict[str, Any], words: bool, grouped: bool) -> Task:
    if options["bow_correction"] and not (words or grouped):
        raise Misuse("--bow-correction changes only the scores of words. Add --words or --group-by.")
    by_word = words or grouped

    def read(reply: Any) -> list[list[Fields]]:
        if not by_word:
            return [[_pick(result, TEXT_SCORES)] for result in reply["results"]]
        return [
            [
                {"word_index": index, "word": word["text"], **_pick(word, WORD_SCORES)}
                for index, word in enumerate(result["words"])
            ]
            for result in reply["results"]
        ]

    fields = WORD_SCORES if grouped else ("word_index", "word", *WORD_SCORES) if words else TEXT_SCORES
    options = _given(options | {"detail": "words" if by_word else None})
    return Task("/score", "words" if grouped else "input", options, fields, 32, read)


def embedding(options: dict[str, Any]) -> Task:
    def read(reply: Any) -> list[list[Fields]]:
        return [[{"embedding": [float(value) for value in vector]}] for vector in reply]

    return Task("/embed", "inputs", _given(options), ("embedding",), 32, read)


def _given(options: dict[str, Any]) -> dict[str, Any]:
    """The server's defaults stand for the rest."""
    return {name: value for name, value in options.items() if value is not None and value != []}


def _pick(result: Any, names: Sequence[str]) -> Fields:
    return {name: result[name] for name in names}
