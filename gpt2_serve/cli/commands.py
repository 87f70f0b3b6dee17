"""The commands that send work, or look at a server. Each imports late, so that --help is quick."""

from dataclasses import replace
from enum import StrEnum
from typing import Annotated, Any

import typer

from gpt2_serve.cli.flags import (
    BackendFlags,
    ConstraintFlags,
    FileFlags,
    LoadingFlags,
    PromptingFlags,
    ServerFlags,
    given_flags,
)
from gpt2_serve.cli.sampling_flags import DEFAULT_MAX_TOKENS, SamplingFlags, sampling_options
from gpt2_serve.cli.terminal import FAILED, exit_status
from gpt2_serve.corpus.notices import Misuse, tell
from gpt2_serve.errors import quote

Text = Annotated[str | None, typer.Argument(help="Read from standard input if it is left out.")]
Ids = Annotated[
    bool, typer.Option("--ids", help="Read each text as token ids: 464 3807, 464,3807 or [464, 3807].")
]


class LogprobsMode(StrEnum):
    raw_logprobs = "raw_logprobs"
    processed_logprobs = "processed_logprobs"


class Pooling(StrEnum):
    pooler = "pooler"
    cls = "cls"
    mean = "mean"
    last = "last"
    none = "none"


class Direction(StrEnum):
    left = "left"
    right = "right"


def generate(
    *,
    context: typer.Context,
    prompt: Text = None,
    interactive: Annotated[
        bool, typer.Option("--interactive", "-i", help="Ask for one prompt after another.")
    ] = False,
    sampling: SamplingFlags,
    logprobs: Annotated[
        bool, typer.Option("--logprobs", help="Give rows, with the tokens' ids and log-probabilities.")
    ] = False,
    logprobs_mode: Annotated[
        LogprobsMode | None,
        typer.Option(
            help="The second follows the temperature, penalties and filters. Implies --logprobs.",
            show_default="raw_logprobs",
        ),
    ] = None,
    constraint: ConstraintFlags,
    chat: Annotated[bool, typer.Option("--chat", help="Hold a conversation, a line a message.")] = False,
    system: Annotated[str | None, typer.Option(help="The system message of --chat.")] = None,
    ids: Ids = False,
    file_flags: FileFlags,
    backend: BackendFlags,
    loading: LoadingFlags,
    prompting: PromptingFlags,
    server: ServerFlags,
) -> None:
    """Continue a prompt, or each row of a file, or hold a conversation."""
    from gpt2_serve.cli import display
    from gpt2_serve.cli.dispatch import Dispatcher
    from gpt2_serve.corpus.tasks import GenerateTask

    with exit_status(abandon_threads=backend.local):
        files, logprobs = file_flags.options(ids=ids), logprobs or logprobs_mode is not None
        dispatcher = Dispatcher(context, backend, server, given_flags(loading, prompting))
        options = sampling_options(sampling) | constraint.options() | dispatcher.options
        if chat or interactive:
            mode = "--chat" if chat else "--interactive"
            if ids or logprobs:
                raise Misuse(f"{mode} does not go with {'--ids' if ids else '--logprobs'}.")
            if files.as_rows or files.reading or files.resume or files.overwrite or backend.ray:
                raise Misuse(f"{mode} does not go with --file, --output or the options for them.")
        if logprobs:
            kind = logprobs_mode or LogprobsMode.raw_logprobs
            options |= {"logprobs": 0, "logprobs_mode": kind.value, "return_token_ids": True}
            files = files if files.as_rows else replace(files, output_format="jsonl")
        if chat:
            if options.get("n", 1) > 1:
                raise Misuse(
                    "--chat goes on from one reply, and so does not go with -n. --best-of picks one."
                )
            with dispatcher.open_backend() as opened:
                display.chat(opened, GenerateTask(options), prompt, system)
            return
        if system is not None or prompting.chat_template:
            raise Misuse(f"{'--chat-template' if prompting.chat_template else '--system'} needs --chat.")
        if "max_length" not in options and prompting.generation_config != "model":
            options.setdefault("max_tokens", DEFAULT_MAX_TOKENS)
        if interactive:
            with dispatcher.open_backend() as opened:
                display.prompt_by_prompt(opened, GenerateTask(options), prompt)
        else:
            files.check(prompt)
            dispatcher.run(GenerateTask(options), prompt, files, display.show_completion, needs_text=False)


def score(
    *,
    context: typer.Context,
    text: Text = None,
    words: Annotated[bool, typer.Option("--words", help="Give each word's surprisal, a row a word.")] = False,
    tokens: Annotated[
        bool, typer.Option("--tokens", help="Give a row a token, with its rank and entropy.")
    ] = False,
    top: Annotated[
        int | None,
        typer.Option(min=1, max=100, help="Give each token's likeliest alternatives. Implies --tokens."),
    ] = None,
    context_column: Annotated[
        str | None,
        typer.Option(help="Score each text as a target that follows this column's, as in a cloze table."),
    ] = None,
    group_by: Annotated[
        list[str] | None,
        typer.Option(help="Read a file of one word a row as texts, told apart by this column. Repeatable."),
    ] = None,
    order_by: Annotated[
        list[str] | None, typer.Option(help="The column of each word's position in its text. Repeatable.")
    ] = None,
    allow_gaps: Annotated[
        bool,
        typer.Option("--allow-gaps", help="Score a text as it stands, though its positions skip or go back."),
    ] = False,
    separator: Annotated[str | None, typer.Option(help="What joins words.", show_default="a space")] = None,
    attach_punctuation: Annotated[
        bool,
        typer.Option(
            "--attach-punctuation", help="Join a row of punctuation to its word, with no separator."
        ),
    ] = False,
    bow_correction: Annotated[
        bool, typer.Option("--bow-correction", help="Count the space after a word toward that word.")
    ] = False,
    bos: Annotated[
        bool, typer.Option(help="Put the start token first, so that every word is scored.")
    ] = True,
    truncate: Annotated[
        int | None, typer.Option(min=1, help="Score only this many of a text's first tokens.")
    ] = None,
    stride: Annotated[
        int | None,
        typer.Option(help="Tokens between a long text's windows.", show_default="half the context"),
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(help="Divide the logits by this.", show_default="1")
    ] = None,
    layer: Annotated[
        int | None,
        typer.Option(help="Predict from this layer's states: the logit lens.", show_default="the last"),
    ] = None,
    ids: Ids = False,
    file_flags: FileFlags,
    backend: BackendFlags,
    loading: LoadingFlags,
    server: ServerFlags,
) -> None:
    """Say how likely a text is, or each row of a file."""
    from gpt2_serve.cli import display
    from gpt2_serve.cli.dispatch import Dispatcher
    from gpt2_serve.corpus.tasks import ScoreTask

    files = file_flags.options(
        group_by=group_by or (),
        order_by=order_by or (),
        context_column=context_column,
        allow_gaps=allow_gaps,
        ids=ids,
    )
    options: dict[str, Any] = {
        "bos": bos,
        "stride": stride,
        "truncate": truncate,
        "top": top,
        "temperature": temperature,
        "layer": layer,
        "separator": separator,
        "attach_punctuation": attach_punctuation or None,
        "bow_correction": bow_correction or None,
    }
    with exit_status(abandon_threads=backend.local):
        files.check(text)
        dispatcher = Dispatcher(context, backend, server, given_flags(loading))
        task = ScoreTask(options | dispatcher.options, words, tokens, files)
        if (loading.precision or "").strip().lower() == "int8" and "surprisal_bits" in task.fields:
            tell(
                "note: In int8, one word's surprisal can be off by a bit or more. The default is far closer."
            )
        dispatcher.run(task, text, files, display.show_score)


def embed(
    *,
    context: typer.Context,
    text: Text = None,
    layer: Annotated[
        list[str] | None,
        typer.Option(
            help="Give a GPT-2's hidden states, at one layer, several as in 0,6,12, or all. Repeatable.",
            show_default="the last",
        ),
    ] = None,
    pooling: Annotated[
        Pooling | None, typer.Option(help="How tokens become one vector.", show_default="the model's")
    ] = None,
    normalize: Annotated[
        bool | None, typer.Option(help="Scale vectors to length 1.", show_default="the model's")
    ] = None,
    truncate: Annotated[bool, typer.Option("--truncate", help="Cut a text that is too long.")] = False,
    truncation_direction: Annotated[
        Direction | None, typer.Option(case_sensitive=False, help="The side to cut.", show_default="right")
    ] = None,
    ids: Ids = False,
    file_flags: FileFlags,
    backend: BackendFlags,
    loading: LoadingFlags,
    server: ServerFlags,
) -> None:
    """Give the vector of a text, or of each row of a file."""
    from gpt2_serve.cli import display
    from gpt2_serve.cli.dispatch import Dispatcher
    from gpt2_serve.corpus.tasks import EmbedTask

    files = file_flags.options(ids=ids)
    options: dict[str, Any] = {
        "pooling": pooling and pooling.value,
        "normalize": normalize,
        "truncate": truncate or None,
        "truncation_direction": truncation_direction and truncation_direction.value,
    }
    with exit_status(abandon_threads=backend.local):
        options["layer"] = _layers(",".join(layer)) if layer else None
        if truncation_direction and not truncate:
            raise Misuse("--truncation-direction needs --truncate.")
        files.check(text)
        dispatcher = Dispatcher(context, backend, server, given_flags(loading))
        if not dispatcher.uses_server:
            options = dispatcher.choose_embedder(options)
        dispatcher.run(EmbedTask(options | dispatcher.options), text, files, display.show_embedding)


def _layers(given: str) -> int | list[int] | str:
    """One layer adds no axis, unless it is in brackets."""
    if given.strip().lower() == "all":
        return "all"
    try:
        first, *more = map(int, given.strip(" []").replace(",", " ").split())
    except ValueError:
        raise Misuse(
            f"--layer should be a number, several as in 0,6,12, or all, not {quote(given)}."
        ) from None
    return [first, *more] if more or "[" in given else first


def status(server: ServerFlags) -> None:
    """Show a server's models, device, kernels and backlog."""
    from gpt2_serve.cli.client import ServerBackend
    from gpt2_serve.cli.display import show_pairs

    with exit_status(), ServerBackend(server.url, server.api_key) as backend:
        lines = backend.status()
        show_pairs(lines)
        if lines["status"] != "ready":
            raise SystemExit(FAILED)
