"""Opens what a program gives in the place of settings: a module, a state dict, a tokenizer or new weights."""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from gpt2_serve.errors import StartupError, quote
from gpt2_serve.models.checkpoint import Checkpoint, read_checkpoint
from gpt2_serve.models.in_memory import NEW_LLM, origin_of, read_in_memory
from gpt2_serve.models.model_files import IN_MEMORY
from gpt2_serve.models.saved_model import SavedModel, find_model, locate
from gpt2_serve.models.spec import GPT2_SIZES, GPT2_TOKENIZER, Location, resolve, weight_pins
from gpt2_serve.services.generator.load import OpenedModel, OpenedTokenizer, open_model, open_tokenizer
from gpt2_serve.settings import Settings, absolute
from gpt2_serve.text.vocabulary import NoTokenizerStartupError

ONLY_WITH_STATE_DICT = "config is for a state dict: leave it out, since a saved model has its own"


def objects_in(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the model and the tokenizer, of those that are given as objects. Raises for any misuse."""
    given = {name: keywords.get(name) for name in ("model", "tokenizer")}
    objects = {name: each for name, each in given.items() if not isinstance(each, str | os.PathLike | None)}
    if "model" not in objects and keywords.get("config") is not None:
        raise StartupError(ONLY_WITH_STATE_DICT)
    for name in ("revision", "base_model", "base_revision"):
        if "model" in objects and keywords.get(name):
            raise StartupError(f"{name} is for a saved model: leave it out, since this one is in memory")
    return objects


def open_given(settings: Settings, model: Any, tokenizer: Any, config: Any) -> OpenedModel:
    """Opens the default model, of which the weights or the tokenizer are objects. The other may be None."""
    if model is None:
        return open_model(resolve(settings), _open_object(tokenizer, settings))
    checkpoint = read_in_memory(model, config, settings.max_model_len)
    if tokenizer is not None:
        found = _open_object(tokenizer, settings)
    elif settings.tokenizer:
        named = Location(settings.tokenizer, settings.tokenizer_revision)
        found = open_tokenizer(named, settings.chat_template)
    else:
        found = _tokenizer_for(checkpoint, origin_of(model, config), settings)
    pins, applies = found.pins | {"model": IN_MEMORY}, settings.generation_config == "model"
    return OpenedModel(checkpoint, found.vocabulary, found.template, pins, applies)


def open_replacement(served: OpenedModel, weights: Any, config: Any, settings: Settings) -> OpenedModel:
    """Returns the served model with other weights, or refuses those that its engine cannot run."""
    if not isinstance(weights, str | os.PathLike):
        checkpoint = read_in_memory(weights, config, settings.max_model_len, served.checkpoint)
        pins = served.pins | {"model": IN_MEMORY}
    elif config is not None:
        raise StartupError(ONLY_WITH_STATE_DICT)
    else:
        model = _find_replacement(absolute(os.fspath(weights)), settings)
        checkpoint, pins = read_checkpoint(model, settings.max_model_len), served.pins | weight_pins(model)
    old, new = asdict(served.checkpoint.config), asdict(checkpoint.config)
    old["n_inner"], new["n_inner"] = served.checkpoint.config.inner_dim, checkpoint.config.inner_dim
    del old["tie_word_embeddings"]  # an engine always keeps the head apart
    if name := next((name for name in old if old[name] != new[name]), None):
        raise StartupError(
            f"model {checkpoint.source!r} has {name} {quote(new[name])}, "
            f"but the served model has {quote(old[name])}: {NEW_LLM}"
        )
    return served._replace(checkpoint=checkpoint, pins=pins)


def _find_replacement(source: str, settings: Settings) -> SavedModel:
    """A base that the settings name is that of every later adapter too."""
    try:
        if settings.base_model and locate(source, None).is_adapter:
            return find_model(source, None, settings.base_model, settings.base_revision)
        return find_model(source)
    except StartupError as error:
        if "--base-model" not in error.message:
            raise
        raise StartupError(
            f"{error}. load_weights has no such option: pass it the PEFT model itself"
        ) from None


def _open_object(tokenizer: Any, settings: Settings) -> OpenedTokenizer:
    """Reads a tokenizer back from its own files, so that it is a copy, and is converted as any other is."""
    if not (hasattr(tokenizer, "save_pretrained") and hasattr(tokenizer, "get_vocab")):
        raise StartupError(
            f"a tokenizer is a path, a hub id or a transformers tokenizer, not a {type(tokenizer).__name__}"
        )
    with tempfile.TemporaryDirectory(prefix="gpt2-serve-tokenizer-") as folder:
        try:
            tokenizer.save_pretrained(folder)
        except Exception as error:  # the libraries raise nothing more specific
            raise StartupError(f"the tokenizer cannot be copied with save_pretrained(): {error}") from error
        opened = open_tokenizer(Location(folder), settings.chat_template)
    return opened._replace(pins={"tokenizer": IN_MEMORY})


def _tokenizer_for(checkpoint: Checkpoint, origin: str, settings: Settings) -> OpenedTokenizer:
    """Returns the tokenizer of the folder or hub model that weights came from, or else GPT-2's."""
    size, remedy = checkpoint.config.vocab_size, "pass the one that it was trained with, as tokenizer="
    model = f"model {checkpoint.source!r}"
    if origin:
        try:
            own = open_tokenizer(Location(origin, settings.tokenizer_revision), settings.chat_template)
        except NoTokenizerStartupError:
            pass
        except StartupError as error:
            raise StartupError(f"{error}. That is where {model} came from: {remedy}") from error
        else:
            if own.vocabulary.size == size:  # with more, it may have been given new tokens since
                return own
            raise StartupError(
                f"{model} has {size} tokens, but the tokenizer of {origin!r}, where it came from, has "
                f"{own.vocabulary.size}: {remedy}"
            )
    if size != GPT2_SIZES.start:
        raise StartupError(f"{model} has {size} tokens, so its tokenizer may not be GPT-2's: {remedy}")
    return open_tokenizer(Location(GPT2_TOKENIZER, settings.tokenizer_revision), settings.chat_template)
