"""The commands that send work, or look at a server. Each imports late, so that --help is quick."""

from dataclasses import replace
from typing import Annotated, Any

import typer

from gpt2_serve.cli.backend import Target
from gpt2_serve.cli.constraint_flags import Choices, Grammar, JsonSchema, Regex, constraint_body
from gpt2_serve.cli.errors import Misuse
from gpt2_serve.cli.options import (
    DEFAULT_URL,
    ApiKey,
    BaseModel,
    ChatTemplate,
    Column,
    Concurrency,
    Device,
    Direction,
    Encoding,
    File,
    FileColumn,
    Files,
    Form,
    GenerationConfig,
    Local,
    MaxModelLen,
    ModelName,
    OutputForm,
    OutputPath,
    Overwrite,
    Pooling,
    Precision,
    Ray,
    Resume,
    Sheet,
    Text,
    Tokenizer,
    Url,
)
from gpt2_serve.cli.sampling_flags import DEFAULT_MAX_TOKENS, sampling_body, with_sampling_flags
from gpt2_serve.cli.terminal import FAILED, exit_status, tell


@with_sampling_flags
def generate(
    context: typer.Context,
    prompt: Text = None,
    interactive: Annotated[
        bool, typer.Option("--interactive", "-i", help="Ask for one prompt after another.")
    ] = False,
    choices: Choices = None,
    regex: Regex = None,
    json_schema: JsonSchema = None,
    grammar: Grammar = None,
    chat: Annotated[bool, typer.Option("--chat", help="Hold a conversation, a line a message.")] = False,
    system: Annotated[str | None, typer.Option(help="The system message of --chat.")] = None,
    file: File = None,
    column: Column = None,
    sheet: Sheet = None,
    file_column: FileColumn = None,
    input_format: Form = None,
    encoding: Encoding = None,
    output: OutputPath = None,
    output_format: OutputForm = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    concurrency: Concurrency = None,
    local: Local = False,
    ray: Ray = None,
    model: ModelName = None,
    tokenizer: Tokenizer = None,
    base_model: BaseModel = None,
    max_model_len: MaxModelLen = None,
    device: Device = None,
    precision: Precision = None,
    chat_template: ChatTemplate = None,
    generation_config: GenerationConfig = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    **flags: Any,
) -> None:
    """Continue a prompt, or each row of a file, or hold a conversation."""
    from gpt2_serve.cli import run, single, tasks

    files = Files(
        file or (),
        column,
        sheet,
        file_column,
        input_format,
        encoding,
        output,
        output_format,
        resume,
        overwrite,
        concurrency,
    )
    settings: dict[str, Any] = {"model": model, "tokenizer": tokenizer, "base_model": base_model}
    settings |= {"max_model_len": max_model_len, "device": device, "precision": precision}
    settings |= {"chat_template": chat_template, "generation_config": generation_config}
    target = Target(context, local, model, url, api_key, settings, ray)
    with exit_status(abandon_threads=local):
        options = sampling_body(flags) | constraint_body(choices, regex, json_schema, grammar) | target.fields
        if (chat or interactive) and (files.as_rows or files.reading or resume or overwrite or ray):
            mode = "--chat" if chat else "--interactive"
            raise Misuse(f"{mode} does not go with --file, --output or the options for them.")
        if chat:
            with target.open() as backend:
                single.chat(backend, tasks.chat(options), prompt, system)
            return
        if system is not None or chat_template:
            raise Misuse(f"{'--chat-template' if chat_template else '--system'} needs --chat.")
        if "max_length" not in options and generation_config != "model":
            options.setdefault("max_tokens", DEFAULT_MAX_TOKENS)
        task = tasks.generation(options)
        if interactive:
            with target.open() as backend:
                single.prompt_by_prompt(backend, task, prompt)
        else:
            run.run(target, task, prompt, files, single.show_completion, needs_text=False)


def score(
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
    file: File = None,
    column: Column = None,
    sheet: Sheet = None,
    file_column: FileColumn = None,
    input_format: Form = None,
    encoding: Encoding = None,
    output: OutputPath = None,
    output_format: OutputForm = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    concurrency: Concurrency = None,
    local: Local = False,
    ray: Ray = None,
    model: ModelName = None,
    tokenizer: Tokenizer = None,
    base_model: BaseModel = None,
    max_model_len: MaxModelLen = None,
    device: Device = None,
    precision: Precision = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Say how likely a text is, or each row of a file."""
    from gpt2_serve.cli import run, score_task, single

    files = Files(
        file or (),
        column,
        sheet,
        file_column,
        input_format,
        encoding,
        output,
        output_format,
        resume,
        overwrite,
        concurrency,
    )
    files = replace(files, group_by=group_by or (), order_by=order_by or (), context_column=context_column)
    files = replace(files, allow_gaps=allow_gaps)
    options: dict[str, Any] = {
        "bos": bos,
        "stride": stride,
        "truncate": truncate,
        "top": top,
        "separator": separator,
    }
    options |= {"attach_punctuation": attach_punctuation or None, "bow_correction": bow_correction or None}
    settings: dict[str, Any] = {"model": model, "tokenizer": tokenizer, "base_model": base_model}
    settings |= {"max_model_len": max_model_len, "device": device, "precision": precision}
    target = Target(context, local, model, url, api_key, settings, ray)
    with exit_status(abandon_threads=local):
        files.check(text)
        task = score_task.scoring(options | target.fields, words, tokens, files)
        if (precision or "").strip().lower() == "int8" and "surprisal_bits" in task.fields:
            tell(
                "note: In int8, one word's surprisal can be off by a bit or more. The default is far closer."
            )
        run.run(target, task, text, files, single.show_score)


def embed(
    context: typer.Context,
    text: Text = None,
    layer: Annotated[
        int | None, typer.Option(help="Give a GPT-2's hidden states, at this layer.", show_default="the last")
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
    file: File = None,
    column: Column = None,
    sheet: Sheet = None,
    file_column: FileColumn = None,
    input_format: Form = None,
    encoding: Encoding = None,
    output: OutputPath = None,
    output_format: OutputForm = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    concurrency: Concurrency = None,
    local: Local = False,
    ray: Ray = None,
    model: ModelName = None,
    tokenizer: Tokenizer = None,
    base_model: BaseModel = None,
    max_model_len: MaxModelLen = None,
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda or cuda:N.", show_default="cpu; auto for a GPT-2 or --ray")
    ] = None,
    precision: Precision = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Give the vector of a text, or of each row of a file."""
    from gpt2_serve.cli import embed_target, run, single, tasks

    files = Files(
        file or (),
        column,
        sheet,
        file_column,
        input_format,
        encoding,
        output,
        output_format,
        resume,
        overwrite,
        concurrency,
    )
    options: dict[str, Any] = {"layer": layer, "pooling": pooling, "normalize": normalize}
    options |= {"truncate": truncate or None, "truncation_direction": truncation_direction}
    settings: dict[str, Any] = {"model": model, "tokenizer": tokenizer, "base_model": base_model}
    settings |= {"max_model_len": max_model_len, "device": device, "precision": precision}
    target = Target(context, local, model, url, api_key, settings, ray)
    with exit_status(abandon_threads=local):
        if truncation_direction and not truncate:
            raise Misuse("--truncation-direction needs --truncate.")
        if local or ray is not None:
            target, options = embed_target.choose_model(target, options)
        run.run(target, tasks.embedding(options | target.fields), text, files, single.show_embedding)


def status(url: Url = DEFAULT_URL, api_key: ApiKey = None) -> None:
    """Show a server's models, device, kernels and backlog."""
    from gpt2_serve.cli.client import Server
    from gpt2_serve.cli.status import show_status

    with exit_status(), Server(url, api_key) as server:
        if not show_status(server):
            raise SystemExit(FAILED)
