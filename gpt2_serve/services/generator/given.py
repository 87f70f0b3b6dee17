"""Opens what a program gives in the place of settings: a module, a state dict, a tokenizer or new weights."""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from gpt2_serve.errors import StartupError, quote
from gpt2_serve.models.bases import KnownBases
from gpt2_serve.models.checkpoint import Checkpoint
from gpt2_serve.models.in_memory import (
    NEW_LLM,
    is_adapter_alone,
    origin_of,
    read_adapter_state,
    read_in_memory,
)
from gpt2_serve.models.model_files import IN_MEMORY
from gpt2_serve.models.saved_model import SavedModel, find_model, locate
from gpt2_serve.models.spec import GPT2_SIZES, GPT2_TOKENIZER, Location, resolve, weight_pins
from gpt2_serve.models.stamps import Stamps
from gpt2_serve.models.weights import Weights
from gpt2_serve.services.generator.load import (
    Known,
    OpenedAdapter,
    OpenedModel,
    OpenedTokenizer,
    open_model,
    open_tokenizer,
    open_weights,
)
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


def open_given(settings: Settings, model: Any, tokenizer: Any, config: Any, known: Known) -> OpenedModel:
    """Opens a model from its settings, but for the weights or the tokenizer, where those are objects."""
    if model is None:
        stamp, own = (
            Stamps.of_model(settings),
            None if tokenizer is None else _open_object(tokenizer, settings, known),
        )
        return open_model(resolve(settings, known.bases), own, known)._replace(stamp=stamp)
    weights, adapter = _open_in_memory(model, config, settings)
    weights.checksum()  # by which an adapter finds it later
    if tokenizer is not None:
        found = _open_object(tokenizer, settings, known)
    elif settings.tokenizer:
        named = Location(settings.tokenizer, settings.tokenizer_revision)
        found = open_tokenizer(named, settings.chat_template, known)
    else:
        found = _tokenizer_for(weights.checkpoint, origin_of(model, config), settings, known)
    pins, applies = found.pins | {"model": IN_MEMORY}, settings.generation_config == "model"
    return OpenedModel(weights, adapter, found, pins, applies)


def open_replacement(
    served: OpenedModel, given: Any, config: Any, settings: Settings, known: Known
) -> OpenedModel:
    """Returns the served model with other weights, or refuses those that its engine cannot run."""
    pins, stamp = served.pins | {"model": IN_MEMORY}, ""
    adapter: OpenedAdapter | None
    if is_adapter_alone(given):
        weights, adapter = served.weights, _open_adapter_state(given, config, served)
    elif not isinstance(given, str | os.PathLike):
        weights, adapter = _open_in_memory(given, config, settings, served)
    elif config is not None:
        raise StartupError(ONLY_WITH_STATE_DICT)
    else:
        model = _find_replacement(absolute(os.fspath(given)), settings, known.bases)
        weights, adapter = open_weights(model, settings.max_model_len, known.bases)
        pins = served.pins | weight_pins(model)
        stamp = Stamps.of_model(settings.model_copy(update=pins))
        model.versions.check()  # so the stamp is that of what is read
    _check_shape(served.checkpoint, weights.checkpoint)
    return served._replace(weights=weights, adapter=adapter, pins=pins, stamp=stamp)


def _open_in_memory(
    given: Any, config: Any, settings: Settings, served: OpenedModel | None = None
) -> tuple[Weights, OpenedAdapter | None]:
    like = served and replace(served.checkpoint, generation_json=served.generation_json)
    weights, adapter = read_in_memory(given, config, settings.max_model_len, like)
    if not adapter:
        return weights, None
    opened = OpenedAdapter.read(adapter, weights)
    weights.checksum()  # by which the next adapter finds it, if it has not been trained
    return weights, opened


def _open_adapter_state(state: Mapping[Any, Any], config: Any, served: OpenedModel) -> OpenedAdapter:
    """Opens an adapter for the served base. With no config, it must be laid out as the served one is."""
    if served.weights.is_merged:
        raise StartupError("the served adapter is merged into its base: pass the PEFT model itself")
    old = served.adapter
    adapter = OpenedAdapter.read(read_adapter_state(state, config, old and old.config), served.weights)
    if config is None and old and adapter.targets != old.targets:
        raise StartupError(
            f"the state dict adapts {len(adapter.targets)} matrices, which are not the {len(old.targets)} of "
            "the served adapter: pass its LoraConfig too, as config="
        )
    return adapter._replace(generation_json=old and old.generation_json)


def _check_shape(served: Checkpoint, checkpoint: Checkpoint) -> None:
    old, new = asdict(served.config), asdict(checkpoint.config)
    old["n_inner"], new["n_inner"] = served.config.inner_dim, checkpoint.config.inner_dim
    del old["tie_word_embeddings"]  # an engine always keeps the head apart
    if name := next((name for name in old if old[name] != new[name]), None):
        raise StartupError(
            f"model {checkpoint.source!r} has {name} {quote(new[name])}, "
            f"but the served model has {quote(old[name])}: {NEW_LLM}"
        )


def _find_replacement(source: str, settings: Settings, bases: KnownBases) -> SavedModel:
    """A base that the settings name is that of every later adapter too."""
    try:
        if settings.base_model and locate(source, None).is_adapter:
            return find_model(source, None, settings.base_model, settings.base_revision, bases.locate)
        return find_model(source, locate_base=bases.locate)
    except StartupError as error:
        if "--base-model" not in error.message:
            raise
        raise StartupError(
            f"{error}. load_weights has no such option: pass it the PEFT model itself"
        ) from None


def _open_object(tokenizer: Any, settings: Settings, known: Known) -> OpenedTokenizer:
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
        opened = open_tokenizer(Location(folder), settings.chat_template, known)
    return replace(opened, pins={"tokenizer": IN_MEMORY})


def _tokenizer_for(checkpoint: Checkpoint, origin: str, settings: Settings, known: Known) -> OpenedTokenizer:
    """Returns the tokenizer of the folder or hub model that weights came from, or else GPT-2's."""
    size, remedy = checkpoint.config.vocab_size, "pass the one that it was trained with, as tokenizer="
    model = f"model {checkpoint.source!r}"
    if origin:
        try:
            own = open_tokenizer(Location(origin, settings.tokenizer_revision), settings.chat_template, known)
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
    return open_tokenizer(
        Location(GPT2_TOKENIZER, settings.tokenizer_revision), settings.chat_template, known
    )
