"""Answers one text at a time, and lays out the result for a person."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from gpt2_serve.corpus.notices import Failure, Notes, printable, tell, write
from gpt2_serve.corpus.rows import Fields, InputRow, Text
from gpt2_serve.corpus.runner import REFUSALS
from gpt2_serve.corpus.tasks import Backend, Options, Task
from gpt2_serve.results import Answer, Result


def show_completion(backend: Backend, task: Task, prompt: Text) -> None:
    if task.options.get("n", 1) == 1:
        _show_text(backend, task.options | {"prompt": [prompt]}, prompt)
        return
    for number, choice in enumerate(_answer(backend, task, prompt), 1):  # streams would be interleaved
        write(f"--- {number} ---\n")
        _show_prompt(prompt)
        write(choice["completion"] + "\n")


def prompt_by_prompt(backend: Backend, task: Task, first: str | None) -> None:
    """Each line is a prompt of its own."""
    _each_line(task, first, "a prompt", partial(show_completion, backend, task))


def chat(backend: Backend, task: Task, first: str | None, system: str | None) -> None:
    """Each line is the user's next message. One that fails, or whose reply is stopped, is forgotten."""
    messages = [{"role": "system", "content": system}] if system else []
    notes = Notes()

    def on_dropped() -> None:
        notes.once("dropped", "The chat has outgrown the model's context, so its oldest turns are left out.")

    def answer(line: str) -> None:
        asked = {"role": "user", "content": line}
        reply = _show_text(backend, task.options | {"messages": [*messages, asked]}, "", on_dropped)
        messages.extend((asked, {"role": "assistant", "content": reply}))

    _each_line(task, first, "a message", answer)


def _show_text(
    backend: Backend, request: Options, prompt: Text, on_dropped: Callable[[], None] = lambda: None
) -> str:
    """Shows one choice as it is made, and returns its text."""
    shown: list[str] = []
    try:
        for piece in _pieces(backend, request, on_dropped):
            if not shown:
                _show_prompt(prompt)
            shown.append(piece)
            write(piece)
    finally:
        if shown:
            write("\n")
    return "".join(shown)


def _pieces(backend: Backend, request: Options, on_dropped: Callable[[], None]) -> Iterator[str]:
    """Streams the text if it can be. The best of several, or of beams, is known only at the end."""
    if request.get("best_of", 1) == 1 and request.get("num_beams", 1) == 1:
        try:
            yield from backend.stream(request, on_dropped)
            return
        except REFUSALS as refusal:
            if refusal.param != "num_beams":  # which a checkpoint's defaults may have set
                raise
    if "messages" not in request:
        yield _results(backend.complete(request))[0].text
        return
    (reply,) = _results(backend.chat(request))
    if reply.dropped_messages:
        on_dropped()
    yield reply.text


def _each_line(task: Task, first: str | None, what: str, answer: Callable[[str], None]) -> None:
    """Answers each line of standard input. Ctrl-C stops an answer, and at the prompt ends the session."""
    typed = sys.stdin.isatty()
    if typed:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives input() editing and history)
        tell(f"Type {what}. Ctrl-C stops a completion, and Ctrl-D leaves.")
    prompt = first or ""
    while True:
        try:
            if prompt.strip():
                answer(prompt)
        except REFUSALS as refusal:
            if not typed or task.blames_an_option(refusal):
                raise
            tell(f"error: {refusal}")
        except KeyboardInterrupt:
            if not typed:
                raise
        try:
            prompt = input("> " if typed and sys.stdout.isatty() else "")
        except UnicodeError:
            raise Failure(
                f"Standard input is not {sys.stdin.encoding}. --file reads other encodings."
            ) from None
        except EOFError:
            if typed:
                tell("")
            return


def show_score(backend: Backend, task: Task, text: Text) -> None:
    rows = _answer(backend, task, text)
    if "perplexity" in task.fields:
        show_pairs({name: _figure(value) for name, value in rows[0].items()})
        return
    names = [name for name in task.fields if name not in ("word_index", "token_index")]
    if "token" in names:  # in quotes, which show its spaces
        rows = [row | {"token": _quoted(row["token"])} for row in rows]
    _show_columns([names, *([_figure(row.get(name)) for name in names] for row in rows)])


def show_embedding(backend: Backend, task: Task, text: Text) -> None:
    write(json.dumps(_answer(backend, task, text)[0]["embedding"]) + "\n")


def show_pairs(pairs: dict[str, str]) -> None:
    width = max(map(len, pairs))
    write("".join(f"{name:{width}}  {value}\n" for name, value in pairs.items()))


def _answer(backend: Backend, task: Task, text: Text) -> list[Fields]:
    return task.rows(_results(task.submit(backend, [[InputRow(1, {}, text=text)]])))[0]


def _results(future: Future[Answer[Result]]) -> list[Result]:
    try:
        return future.result().results
    finally:
        future.cancel()  # after Ctrl-C


def _show_prompt(prompt: Text) -> None:
    """Dim, and only on a terminal: a pipe gets the completion alone."""
    if prompt and isinstance(prompt, str) and sys.stdout.isatty():
        sys.stdout.write(f"\x1b[2m{printable(prompt)}\x1b[0m")


def _quoted(token: str) -> str:
    return json.dumps(token, ensure_ascii=False)


def _figure(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(f"{_quoted(each['text'])} {each['logprob']:.2f}" for each in value)
    return "-" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)


def _show_columns(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *figures in rows:
        cells = [first.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]
        if rows[0][-1] == "top":
            cells[-1] = figures[-1]
        write("  ".join(cells) + "\n")
