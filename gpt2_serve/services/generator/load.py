"""Loads all that a generator needs, and names what it computes with a fingerprint."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, fields, replace
from typing import TYPE_CHECKING

from gpt2_serve.engine.engine import Engine
from gpt2_serve.engine.load import load_engine
from gpt2_serve.engine.sharing import SharedDevice
from gpt2_serve.engine.sizing import EngineOptions, usable_vocabulary
from gpt2_serve.messages import ModelInfo
from gpt2_serve.models.fingerprint import fingerprint
from gpt2_serve.models.generation_config import read_defaults
from gpt2_serve.services.generator.loaded_model import LoadedModel
from gpt2_serve.services.generator.opening import OpenedModel
from gpt2_serve.text.token_bytes import TokenBytes

if TYPE_CHECKING:  # it needs pydantic, and `scripts/check-gpu` runs this without
    from gpt2_serve.settings import Settings

# The first two convert and run the tokenizer. The others make a chat's prompt and a grammar's masks.
LIBRARIES = ("transformers", "tokenizers", "jinja2", "llguidance")


def load(
    settings: "Settings", opened: OpenedModel, fill_device: bool, shared: SharedDevice | None
) -> LoadedModel:
    """Returns when the model is warm."""
    options = replace(engine_options(settings), fill_device=fill_device, shared=shared)
    with ThreadPoolExecutor(1, "digest") as pool:  # weights that are new here are hashed as they load
        hashing = pool.submit(opened.digest)
        engine = load_engine(opened.checkpoint, options, opened.vocabulary.size)
    try:
        return _describe(opened, engine, outline(settings, opened, hashing.result()))
    except BaseException:
        engine.close()
        raise


def engine_options(settings: "Settings") -> EngineOptions:
    return EngineOptions(**settings.model_dump(include={field.name for field in fields(EngineOptions)}))


def outline(settings: "Settings", opened: OpenedModel, model_digest: str) -> ModelInfo:
    """Describes a model from its files. All that depends on how it runs is left blank."""
    checkpoint, vocabulary, template = opened
    config, configs = checkpoint.config, (checkpoint.config_json, checkpoint.generation_json)
    vocab_size = usable_vocabulary(config, vocabulary.size)
    end_ids = vocabulary.end_of_text_ids(configs, vocab_size)
    defaults, unapplied = read_defaults(
        checkpoint.generation_json, settings.generation_config == "model", vocab_size, config.n_positions
    )
    known_bos = vocabulary.bos_id is not None and vocabulary.bos_id < vocab_size
    return ModelInfo(
        fingerprint="",
        context=config.n_positions,
        vocab_size=vocab_size,
        start_id=vocabulary.start_id(configs, vocab_size),
        device="",
        kernels="",
        precision="",
        batch_invariant=True,
        warnings=tuple(unapplied),
        model_digest=model_digest,
        tokenizer_digest=vocabulary.digest,
        bos_id=vocabulary.bos_id if known_bos else next(iter(end_ids), None),
        stop_ids=frozenset(end_ids),
        special_ids=vocabulary.special_ids | frozenset(end_ids),
        config=checkpoint.config_json,
        defaults=defaults,
        chat_template=template,
        num_layers=config.n_layer,
        width=config.n_embd,
    )


def _describe(opened: OpenedModel, engine: Engine, info: ModelInfo) -> LoadedModel:
    checkpoint, vocabulary, template = opened
    kernels, tokens = engine.kernels, TokenBytes(vocabulary.tokenizer)
    begins_word = [tokens.begins_word(token) for token in range(checkpoint.config.vocab_size)]
    if any(begins_word):
        engine.scorer.word_starts[:] = begins_word
    # All that can change a result, and no name or path. The cause of a template's failure may hold either.
    identity = (
        (info.model_digest, vocabulary.digest, astuple(checkpoint.config)),
        (info.start_id, info.bos_id, sorted(info.stop_ids), info.defaults),
        template._asdict() | {"failure": bool(template.failure)},
        (kernels.precision, kernels.name, kernels.platform(), kernels.batch_invariant),
    )
    info = replace(
        info,
        fingerprint=fingerprint(identity, LIBRARIES),
        device=kernels.device,
        kernels=kernels.name,
        precision=kernels.precision,
        batch_invariant=kernels.batch_invariant,
        cuda_graphs=engine.graphs is not None,
        overlap=engine.overlap,
        warnings=(*engine.warnings, *info.warnings),
        max_rows=engine.scheduler.max_rows,
    )
    return LoadedModel(engine, info, vocabulary, tokens)
