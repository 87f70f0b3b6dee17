"""Loads one model, in two steps.

`open_model` reads all but the weights, so that most faults show before any memory is needed. `load_model`
then builds a warm engine, and names what it computes with a fingerprint.
"""

import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, replace
from typing import TYPE_CHECKING, NamedTuple

from gpt2_serve.engine.batch import NOISE_GROUP
from gpt2_serve.engine.engine import Engine
from gpt2_serve.engine.load import load_engine
from gpt2_serve.engine.sizing import EngineOptions, usable_vocabulary
from gpt2_serve.errors import StartupError
from gpt2_serve.messages import ChatTemplate, Generation, ModelInfo, ScoreQuery, StatesQuery
from gpt2_serve.models.checkpoint import Checkpoint, read_checkpoint
from gpt2_serve.models.config import read_defaults
from gpt2_serve.models.file_versions import digest
from gpt2_serve.models.fingerprint import fingerprint
from gpt2_serve.models.model_files import commit_of, is_on_hub
from gpt2_serve.models.spec import Location, ModelSpec, Pins, weight_pins
from gpt2_serve.services.generator.outputs import GrammarFor, PooledText, ScoringWindow, choices_of
from gpt2_serve.services.generator.stream import Stream
from gpt2_serve.text.chat_files import load_chat_template
from gpt2_serve.text.token_bytes import TokenBytes
from gpt2_serve.text.vocabulary import Vocabulary, load_vocabulary, local_files

if TYPE_CHECKING:  # it needs Numba, and `scripts/check-gpu` runs this without
    from gpt2_serve.engine.kernels.cpu.weights import WeightStore

# The first two convert and run the tokenizer. The others make a chat's prompt and a grammar's masks.
LIBRARIES = ("transformers", "tokenizers", "jinja2", "llguidance")


class OpenedTokenizer(NamedTuple):
    vocabulary: Vocabulary
    template: ChatTemplate
    pins: Pins


class OpenedModel(NamedTuple):
    checkpoint: Checkpoint
    vocabulary: Vocabulary
    template: ChatTemplate
    pins: Pins
    applies_generation_config: bool

    def digest(self) -> str:
        """Hashes the weights and the tokenizer. Queued work is stored under it, so it must never change."""
        if not self.checkpoint.files:  # hashing weights in memory would take longer than loading them
            return uuid.uuid4().hex
        with self.checkpoint.versions.unchanged(self.checkpoint.files):
            return digest(self.checkpoint.files, self.vocabulary.file_digests)

    def without_memory(self) -> "OpenedModel":
        """Returns what can be kept: it refers to no weights in the user's memory."""
        checkpoint = self.checkpoint
        return self if checkpoint.files else self._replace(checkpoint=replace(checkpoint, readers={}))


class LoadedModel:
    """A warm engine with its description. It makes the streams of its requests."""

    def __init__(self, engine: Engine, info: ModelInfo, opened: OpenedModel, tokens: TokenBytes) -> None:
        self.engine, self.info, self.vocabulary = engine, info, opened.vocabulary
        self.opened = opened.without_memory()
        self._tokens = tokens

    @property
    def weights(self) -> "WeightStore | None":
        """The weights, if they can be swapped to disk, as only those of the CPU's own kernels can."""
        commands = getattr(self.engine.kernels, "commands", None)
        return commands.weights if commands else None

    def open(self, generation: Generation, incremental: bool, grammar: GrammarFor | None = None) -> Stream:
        """Makes a request's stream. Nothing runs until it is admitted, and it must always be closed."""
        choices = choices_of(generation, self.info, self._tokens, grammar)
        return Stream(self.engine, choices, incremental, accepted=bool(generation.delivered))

    def open_scoring(self, scoring: ScoreQuery) -> tuple[Stream, list[ScoringWindow]]:
        """As `open`. When the stream has ended, the windows hold their scores."""
        windows = [
            ScoringWindow(i, scoring, self.engine.scorer.word_starts) for i in range(len(scoring.windows))
        ]
        return Stream(self.engine, windows, incremental=False, accepted=scoring.accepted), windows

    def open_states(self, query: StatesQuery) -> tuple[Stream, list[PooledText]]:
        """As `open`. When the stream has ended, the texts hold their hidden states."""
        texts = [PooledText(i, query) for i in range(len(query.texts))]
        return Stream(self.engine, texts, incremental=False, accepted=query.accepted), texts

    def clear_cache(self) -> None:
        """Frees the KV cache of a model that has no request."""
        self.engine.scheduler.pool.clear()
        self.engine.release_memory()


def open_model(spec: ModelSpec, tokenizer: OpenedTokenizer | None = None) -> OpenedModel:
    """Downloads the model's files if need be, and checks them. A `tokenizer` takes the place of its own."""
    with spec.model.versions.unchanged():
        # A hub model's weights take long to download, so a fault in its tokenizer must show before that.
        tokenizer = tokenizer or (_own_tokenizer(spec) if spec.model.commit else None)
        checkpoint = read_checkpoint(spec.model, spec.max_model_len)
        vocabulary, template, pins = tokenizer or _own_tokenizer(spec)
    size = checkpoint.config.vocab_size
    # Any run's meta.pkl may lie near a checkpoint, so only one that is named may leave ids as padding.
    fits = vocabulary.size <= size if spec.tokenizer_is_named else vocabulary.size == size
    if vocabulary.files[0].suffix == ".pkl" and not fits:
        raise StartupError(
            f"{vocabulary.files[0]} has {vocabulary.size} characters, but model {checkpoint.source!r} has "
            f"{size}: name the meta.pkl that it was trained with, with --tokenizer"
        )
    pins = pins | weight_pins(spec.model)
    return OpenedModel(checkpoint, vocabulary, template, pins, spec.applies_generation_config)


def _own_tokenizer(spec: ModelSpec) -> OpenedTokenizer:
    spec.model.versions.note(local_files(spec.tokenizer.name))
    return open_tokenizer(spec.tokenizer, spec.chat_template)


def open_tokenizer(location: Location, chat_template: str | None) -> OpenedTokenizer:
    source, revision = location
    vocabulary = load_vocabulary(source, revision)
    template = load_chat_template(chat_template, source, vocabulary)
    commit = commit_of(source, vocabulary.files[0].parent) if is_on_hub(source) else None
    return OpenedTokenizer(vocabulary, template, {"tokenizer": source, "tokenizer_revision": commit})


def load_model(opened: OpenedModel, options: EngineOptions) -> LoadedModel:
    """Returns when the model is warm."""
    with ThreadPoolExecutor(1, "digest") as pool:  # weights that are new here are hashed as they load
        hashing = pool.submit(opened.digest)
        engine = load_engine(opened.checkpoint, options, opened.vocabulary.size)
    try:
        tokens = TokenBytes(opened.vocabulary.tokenizer)
        begins_word = [tokens.begins_word(token) for token in range(opened.checkpoint.config.vocab_size)]
        if any(begins_word):
            engine.scorer.word_starts[:] = begins_word
        return LoadedModel(engine, describe_running(opened, hashing.result(), engine), opened, tokens)
    except BaseException:
        engine.close()
        raise


def describe(opened: OpenedModel, model_digest: str) -> ModelInfo:
    """Describes a model from its files. All that depends on how it runs is left blank."""
    checkpoint, vocabulary, template, _, applies_generation_config = opened
    config, configs = checkpoint.config, (checkpoint.config_json, checkpoint.generation_json)
    vocab_size = usable_vocabulary(config, vocabulary.size)
    end_ids = vocabulary.end_of_text_ids(configs, vocab_size)
    defaults, unapplied = read_defaults(
        checkpoint.generation_json, applies_generation_config, vocab_size, config.n_positions
    )
    known_bos = vocabulary.bos_id is not None and vocabulary.bos_id < vocab_size
    chat = template._asdict() | {"failure": bool(template.failure)}
    version = (model_digest, vocabulary.digest, astuple(config), configs, defaults, chat)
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
        num_logits=config.vocab_size,
        version=fingerprint(version, ()),
    )


def describe_running(opened: OpenedModel, model_digest: str, engine: Engine) -> ModelInfo:
    """Describes a model as this engine runs it."""
    checkpoint, vocabulary, template, *_ = opened
    info, kernels = describe(opened, model_digest), engine.kernels
    # All that can change a result, and no name or path. The cause of a template's failure may hold either.
    identity = (
        (info.model_digest, vocabulary.digest, astuple(checkpoint.config)),
        (info.start_id, info.bos_id, sorted(info.stop_ids), info.defaults),
        template._asdict() | {"failure": bool(template.failure)},
        (kernels.precision, kernels.name, kernels.platform(), kernels.batch_invariant),
        ("gumbel-max", NOISE_GROUP),
    )
    return replace(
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
