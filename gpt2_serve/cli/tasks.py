"""What a command asks the server, and which fields of its reply it keeps. For `score`, see score_task.py."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpt2_serve.cli.errors import Misuse, Refusal
from gpt2_serve.core.joining import Joiner

Fields = dict[str, Any]

ROWS_PER_REQUEST = 16  # of completions

# Limits on these fields are on what they ask of a text, so a shorter text may pass.
_SIZED_BY_THE_TEXT = ("detail", "top", "pooling")


class Cloze(NamedTuple):
    context: str
    target: str


Item = str | list[str] | Cloze  # one text as it is sent


def _with_separator(cloze: Cloze, joiner: Joiner) -> Cloze:
    """GPT-2's tokens begin with their space, so what is between the two goes to the target."""
    context, target = cloze.context.rstrip(" "), cloze.target
    if not context or context[-1].isspace():
        return Cloze(cloze.context if context else "", target)
    between = cloze.context[len(context) :]
    if not between and not target[0].isspace():
        (_, end), (start, _) = joiner.spans([*context.split(), target])[-2:]
        between = joiner.separator if start > end else ""
    return Cloze(context, between + target)


@dataclass(frozen=True)
class Task:
    path: str
    key: str  # of the body's list of texts
    options: dict[str, Any]
    fields: tuple[str, ...]
    texts_per_request: int
    read: Callable[[Any], list[list[Fields]]]  # a reply, as the rows for each text
    cloze: Joiner | None = None  # how a target follows its context
    rows_per_text: int = 1  # in a generator's batch

    @property
    def takes_words(self) -> bool:
        """Whether each row of input is one word of a text."""
        return self.key == "words" and not self.cloze

    def body(self, items: Sequence[Any]) -> dict[str, Any]:
        if not self.cloze:
            return self.options | {self.key: items}
        if self.key == "words":
            pairs = ((context.rstrip(" "), target.lstrip(" ")) for context, target in items)
            return self.options | {
                "words": [[context, target] if context else [target] for context, target in pairs]
            }
        joined = [_with_separator(item, self.cloze) for item in items]
        return self.options | {
            "context": [pair.context for pair in joined],
            "input": [pair.target for pair in joined],
        }

    def blames_an_option(self, refusal: Refusal) -> bool:
        """Whether the refusal of one text would be that of every text."""
        if refusal.code == "limit_exceeded" and refusal.param in _SIZED_BY_THE_TEXT:
            return False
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
    return Task(
        "/v1/completions",
        "prompt",
        options,
        fields,
        max(ROWS_PER_REQUEST // rows, 1),
        read,
        rows_per_text=rows,
    )


def chat(options: dict[str, Any]) -> Task:
    if options.get("n", 1) > 1:
        raise Misuse("--chat goes on from one reply, and so does not go with -n. --best-of picks one.")

    def read(reply: Any) -> list[list[Fields]]:
        return [[{"completion": reply["choices"][0]["message"]["content"]}]]

    return Task("/v1/chat/completions", "messages", options, ("completion",), 1, read)


def embedding(options: dict[str, Any]) -> Task:
    def read(reply: Any) -> list[list[Fields]]:
        return [[{"embedding": _floats(vector)}] for vector in reply["vectors"]]

    texts = 1 if options["pooling"] == "none" else 32  # a vector for each token is megabytes a text
    return Task("/embed", "inputs", given(options), ("embedding",), texts, read)


def _floats(vector: list[Any]) -> list[Any]:
    """With no pooling, there is a vector for each token."""
    return list(map(_floats if vector and isinstance(vector[0], list) else float, vector))


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The server's defaults stand for the rest."""
    return {name: value for name, value in options.items() if value is not None and value != []}
