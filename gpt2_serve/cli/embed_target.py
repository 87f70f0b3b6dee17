"""Decides whether `embed`, with no server, loads an embedding model or a GPT-2."""

from dataclasses import replace
from typing import Any

from gpt2_serve.cli.backend import Target
from gpt2_serve.cli.errors import Misuse, as_failures
from gpt2_serve.cli.terminal import hide_download_bars


def choose_model(target: Target, options: dict[str, Any]) -> tuple[Target, dict[str, Any]]:
    """Returns the target with the settings for that model, and the request's options that choose it."""
    from gpt2_serve.models.sources import is_encoder

    flags, model = dict(target.settings), target.model
    for_gpt2 = [
        name for name, value in flags.items() if value is not None and name not in ("model", "device")
    ]
    choosing = ["layer"] * (options["layer"] is not None)
    choosing += [f"pooling {options['pooling']}"] * (options["pooling"] in ("last", "none"))
    for_gpt2 += choosing
    hide_download_bars()
    with as_failures():
        encodes = is_encoder(model) if model else not choosing
    if not encodes:
        return target, options | {"layer": -1 if options["layer"] is None else options["layer"]}
    if for_gpt2:
        advice = f"{model} is an embedding model" if model else "neither --model nor --layer chooses one"
        raise Misuse(f"--{for_gpt2[0].replace('_', '-')} is for a GPT-2, and {advice}.")
    settings = {"embedding_model": model, "device": flags["device"]}
    if flags["device"]:
        settings["gpus_per_embedder"] = flags["device"].strip().lower() not in ("auto", "cpu", "-1")
    return replace(target, settings=settings), options
