"""The command line. Each command imports what it needs when it runs, so that --help is quick."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from gpt2_serve import __version__
from gpt2_serve.cli import commands
from gpt2_serve.cli.flags import LoadingFlags, PromptingFlags, given_flags, with_groups
from gpt2_serve.errors import StartupError


class Commands(TyperGroup):
    """Points to `start` from `serve`, which is its name in transformers and vLLM."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] == "serve":
            ctx.fail("No such command 'serve'. Use start, as in: gpt2-serve start --model gpt2")
        return super().resolve_command(ctx, args)


# Plain help, since rich takes longer to load than all the rest, and cuts long option names.
app = typer.Typer(
    cls=Commands,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


# People repeat these to ask for both. Any other keeps its last value, as a wrapper script needs.
ONE_AT_A_TIME = ("model", "column", "context_column", "sheet", "layer", "output")


class Command(TyperCommand):
    """Lets `--ray` go without a value, and refuses a second value where Typer would keep only the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        valued = {
            name: each for each in self.params if not getattr(each, "is_flag", True) for name in each.opts
        }
        given: dict[str | None, str] = {}
        args, index = list(args), 0
        while index < len(args) and args[index] != "--":
            following = args[index + 1] if index + 1 < len(args) else None
            if args[index] == "--ray" and (following is None or following.startswith("-")):
                args[index] = "--ray=local"
            name, equals, value = args[index].partition("=")
            index += 1
            if option := valued.get(name):
                if not equals:
                    value, index = following or "", index + 1
                if (
                    option.name in ONE_AT_A_TIME
                    and not option.multiple
                    and given.setdefault(option.name, value) != value
                ):
                    ctx.fail(f"{name} is given twice, and takes one value. Run the command once for each.")
        return super().parse_args(ctx, args)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"gpt2-serve {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """A fast server for GPT-2 models."""


def start(
    *,
    model: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]SOURCE",
            help="A hub id, a folder or a file. Repeatable: the first is the default.",
            show_default="openai-community/gpt2",
        ),
    ] = None,
    model_dir: Annotated[
        str | None,
        typer.Option(metavar="FOLDER", help="Also serve each model in it, as they come, change and go."),
    ] = None,
    loading: LoadingFlags,
    prompting: PromptingFlags,
    embedding_model: Annotated[
        str | None,
        typer.Option(help="A hub id or a folder.", show_default="sentence-transformers/all-MiniLM-L6-v2"),
    ] = None,
    task: Annotated[
        str | None, typer.Option(help="The transformers task of /forward.", show_default="text-generation")
    ] = None,
    pipeline_model: Annotated[
        str | None,
        typer.Option(help="The model of /forward: a hub id or a folder.", show_default="the task's"),
    ] = None,
    host: Annotated[
        str | None, typer.Option(help="The address to listen on.", show_default="127.0.0.1")
    ] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="The port.", show_default="8000")] = None,
    workers: Annotated[
        int | None, typer.Option(help="Ingress replicas to keep running.", show_default="1")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(help="A Serve config to run, such as serve_config.yaml.")
    ] = None,
) -> None:
    """Serve models on this machine until interrupted. Other settings come from GPT2_SERVE_* variables."""
    from gpt2_serve.cli.start import model_settings, run

    flags = given_flags(loading, prompting)
    flags |= {
        "model_dir": model_dir,
        "embedding_model": embedding_model,
        "task": task,
        "pipeline_model": pipeline_model,
        "workers": workers,
    }
    try:
        given = {name: str(value) for name, value in flags.items() if value is not None}
        raise typer.Exit(run(config, given | model_settings(model or []), host, port))
    except StartupError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None


for command in (start, commands.generate, commands.score, commands.embed, commands.status):
    app.command(cls=Command)(with_groups(command))
