"""Opens one model, and names what it computes with a fingerprint.

`open_model` reads all but a whole model's weights, so that most faults show before any memory is needed.
"""

import uuid
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from gpt2_serve.engine.adapter import Adapter
from gpt2_serve.engine.batch import NOISE_GROUP
from gpt2_serve.engine.engine import Engine
from gpt2_serve.engine.sizing import usable_vocabulary
from gpt2_serve.errors import StartupError
from gpt2_serve.messages import ChatTemplate, Generation, ModelInfo, ScoreQuery, StatesQuery
from gpt2_serve.models.bases import KnownBases
from gpt2_serve.models.checkpoint import Checkpoint, open_adapter, read_checkpoint
from gpt2_serve.models.config import read_defaults
from gpt2_serve.models.file_versions import FileVersions, digest, file_digests
from gpt2_serve.models.fingerprint import fingerprint
from gpt2_serve.models.formats.lora import AdapterWeights, LoraConfig, LowRankAdapter
from gpt2_serve.models.memo import Memo
from gpt2_serve.models.model_files import commit_of, is_on_hub
from gpt2_serve.models.saved_model import SavedModel
from gpt2_serve.models.spec import Location, ModelSpec, Pins, weight_pins
from gpt2_serve.models.weights import Weights
from gpt2_serve.services.generator.outputs import GrammarFor, PooledText, RunsAs, ScoringWindow, choices_of
from gpt2_serve.services.generator.stream import Stream
from gpt2_serve.text.chat_files import load_chat_template
from gpt2_serve.text.token_bytes import TokenBytes
from gpt2_serve.text.vocabulary import Vocabulary, load_vocabulary, local_files

# The first two convert and run the tokenizer. The others make a chat's prompt and a grammar's masks.
LIBRARIES = ("transformers", "tokenizers", "jinja2", "llguidance")


@dataclass(frozen=True)
class OpenedTokenizer:
    vocabulary: Vocabulary
    tokens: TokenBytes
    template: ChatTemplate
    pins: Pins


class OpenedAdapter(NamedTuple):
    """An adapter that shares its base."""

    source: str
    config: LoraConfig
    factors: AdapterWeights | None  # until they have been stored
    targets: frozenset[int]
    file_digests: tuple[bytes, ...]
    generation_json: dict[str, Any] | None  # in place of its base's

    @classmethod
    def read(cls, adapter: LowRankAdapter, base: Weights) -> "OpenedAdapter":
        factors, digests = adapter.read(base.checkpoint.config), file_digests(adapter.files, adapter.versions)
        targets = frozenset(factors.factors)
        return cls(adapter.source, adapter.config, factors, targets, digests, adapter.generation_json)


class OpenedModel(NamedTuple):
    weights: Weights  # of an adapter's base
    adapter: OpenedAdapter | None
    tokenizer: OpenedTokenizer
    pins: Pins
    applies_generation_config: bool
    stamp: str = ""  # of its local files, where that is needed

    @property
    def checkpoint(self) -> Checkpoint:
        return self.weights.checkpoint

    @property
    def vocabulary(self) -> Vocabulary:
        return self.tokenizer.vocabulary

    @property
    def template(self) -> ChatTemplate:
        return self.tokenizer.template

    @property
    def generation_json(self) -> dict[str, Any]:
        own = self.adapter.generation_json if self.adapter else None
        return self.checkpoint.generation_json if own is None else own

    def digest(self) -> str:
        """Hashes the weights and the tokenizer. Queued work is stored under it, so it must never change."""
        parts = self.weights.file_digests(), *([self.adapter.file_digests] if self.adapter else [])
        if not all(parts):  # hashing weights in memory would take longer than loading them
            return uuid.uuid4().hex
        return digest((), [each for part in (*parts, self.vocabulary.file_digests) for each in part])

    def without_factors(self) -> "OpenedModel":
        return self._replace(adapter=self.adapter and self.adapter._replace(factors=None))


@dataclass(frozen=True)
class Known:
    """What models that are open have read already, for those to come."""

    bases: KnownBases = field(default_factory=KnownBases)
    tokenizers: Memo[OpenedTokenizer] = field(default_factory=Memo)  # by the state of their files
    tokens: Memo[TokenBytes] = field(default_factory=Memo)  # by their tokenizer's digest


class LoadedModel(NamedTuple):
    """A model as a request runs it. It makes the request's stream."""

    name: str
    engine: Engine
    adapter: Adapter | None
    info: ModelInfo
    opened: OpenedModel

    @property
    def vocabulary(self) -> Vocabulary:
        return self.opened.vocabulary

    def open(self, generation: Generation, incremental: bool, grammar: GrammarFor | None = None) -> Stream:
        """Makes a request's stream. Nothing runs until it is admitted, and it must always be closed."""
        tokens = self.opened.tokenizer.tokens
        choices = choices_of(generation, self.info, tokens, grammar, self._runs_as(generation.cache_salt))
        return Stream(self.engine, choices, incremental, accepted=bool(generation.delivered))

    def open_scoring(self, scoring: ScoreQuery) -> tuple[Stream, list[ScoringWindow]]:
        """As `open`. When the stream has ended, the windows hold their scores."""
        word_starts, runs_as = self.engine.scorer.word_starts, self._runs_as(scoring.cache_salt)
        windows = [ScoringWindow(i, scoring, word_starts, runs_as) for i in range(len(scoring.windows))]
        return Stream(self.engine, windows, incremental=False, accepted=scoring.accepted), windows

    def open_states(self, query: StatesQuery) -> tuple[Stream, list[PooledText]]:
        """As `open`. When the stream has ended, the texts hold their hidden states."""
        texts = [PooledText(i, query, self._runs_as(query.cache_salt)) for i in range(len(query.texts))]
        return Stream(self.engine, texts, incremental=False, accepted=query.accepted), texts

    def _runs_as(self, cache_salt: str) -> RunsAs:
        """Names that share an engine share no prefix. A name has no comma."""
        return RunsAs(self.adapter, f"{self.name},{cache_salt}")


def open_model(
    spec: ModelSpec, tokenizer: OpenedTokenizer | None = None, known: Known | None = None
) -> OpenedModel:
    """Downloads the model's files if need be, and checks them. A `tokenizer` takes the place of its own."""
    known = known or Known()
    with spec.model.versions.unchanged():
        # A hub model's weights take long to download, so a fault in its tokenizer must show before that.
        tokenizer = tokenizer or (_own_tokenizer(spec, known) if spec.model.commit else None)
        weights, adapter = open_weights(spec.model, spec.max_model_len, known.bases)
        tokenizer = tokenizer or _own_tokenizer(spec, known)
    vocabulary, size = tokenizer.vocabulary, weights.checkpoint.config.vocab_size
    # Any run's meta.pkl may lie near a checkpoint, so only one that is named may leave ids as padding.
    fits = vocabulary.size <= size if spec.tokenizer_is_named else vocabulary.size == size
    if vocabulary.files[0].suffix == ".pkl" and not fits:
        raise StartupError(
            f"{vocabulary.files[0]} has {vocabulary.size} characters, but model {spec.model.source!r} has "
            f"{size}: name the meta.pkl that it was trained with, with --tokenizer"
        )
    pins = tokenizer.pins | weight_pins(spec.model)
    return OpenedModel(weights, adapter, tokenizer, pins, spec.applies_generation_config)


def open_weights(
    model: SavedModel, max_model_len: int | None, bases: KnownBases
) -> tuple[Weights, OpenedAdapter | None]:
    """Opens a whole model, an adapter that is merged into its base, or a base with one that shares it."""
    if model.base and (adapter := open_adapter(model)):
        base = bases.weights(model.base, max_model_len)
        return base, OpenedAdapter.read(adapter, base)
    weights = Weights(read_checkpoint(model, max_model_len), is_merged=bool(model.base))
    if not model.base:
        bases.note_weights(model, max_model_len, weights)
    return weights, None


def _own_tokenizer(spec: ModelSpec, known: Known) -> OpenedTokenizer:
    spec.model.versions.note(local_files(spec.tokenizer.name))
    return open_tokenizer(spec.tokenizer, spec.chat_template, known)


def open_tokenizer(location: Location, chat_template: str | None, known: Known) -> OpenedTokenizer:
    source, revision = location
    files = [*local_files(source), *([Path(chat_template)] if chat_template else [])]

    def read() -> OpenedTokenizer:
        vocabulary = load_vocabulary(source, revision)
        template = load_chat_template(chat_template, source, vocabulary)
        commit = commit_of(source, vocabulary.files[0].parent) if is_on_hub(source) else None
        tokens = known.tokens.get(vocabulary.digest, lambda: TokenBytes(vocabulary.tokenizer))
        return OpenedTokenizer(
            vocabulary, tokens, template, {"tokenizer": source, "tokenizer_revision": commit}
        )

    key = location, chat_template, FileVersions(files).state()
    return known.tokenizers.get(key, read, lambda opened: not opened.template.failure)


def describe(opened: OpenedModel) -> ModelInfo:
    """Describes a model from its files. All that depends on how it runs is left blank."""
    checkpoint, vocabulary, template = opened.checkpoint, opened.vocabulary, opened.template
    model_digest = opened.digest()
    config, configs = checkpoint.config, (checkpoint.config_json, opened.generation_json)
    vocab_size = usable_vocabulary(config, vocabulary.size)
    end_ids = vocabulary.end_of_text_ids(configs, vocab_size)
    defaults, unapplied = read_defaults(
        opened.generation_json, opened.applies_generation_config, vocab_size, config.n_positions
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
        base=(opened.pins.get("base_model") or checkpoint.source) if opened.adapter else None,
    )


def describe_running(opened: OpenedModel, info: ModelInfo, engine: Engine) -> ModelInfo:
    """Completes what `describe` gave, as this engine runs the model."""
    checkpoint, vocabulary, template = opened.checkpoint, opened.vocabulary, opened.template
    kernels = engine.kernels
    # All that can change a result, and no name or path. The cause of a template's failure may hold either.
    identity = (
        (info.model_digest, vocabulary.digest, astuple(checkpoint.config)),
        (info.start_id, info.bos_id, sorted(info.stop_ids), info.defaults),
        template._asdict() | {"failure": bool(template.failure)},
        (kernels.precision, kernels.name, kernels.platform(), kernels.batch_invariant),
        ("gumbel-max", NOISE_GROUP),
        *(["unmerged"] if opened.adapter else []),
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
