"""Every option, with its default and meaning. `GPT2_SERVE_<NAME>` wins over the application's `args`."""

import difflib
import ipaddress
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    PositiveInt,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, SettingsConfigDict

from gpt2_serve.errors import StartupError, quote
from gpt2_serve.machine.capacity import MOST_ROWS
from gpt2_serve.machine.home import expand_home

ENV_PREFIX = "GPT2_SERVE_"
SECRETS = ("api_keys", "database_url")  # never shown
# Variables that share the prefix: two of the command line, and the switch for the patches to Ray.
NOT_SETTINGS = ("url", "api_key", "ray_patches")

Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Name = Annotated[str, Field(min_length=1)]
Precision = Literal["auto", "int16", "int8", "float16", "float32"]
GenerationConfig = Literal["none", "model"]

# In a chat, these name no model: InferenceClient sends the first by default, and TGI's examples the second.
PLACEHOLDERS = ("dummy", "tgi")
MAX_MODELS = 10_000
MAX_NAME_BYTES = 100  # the queue keeps names in an index, whose entries are limited


def absolute(source: str) -> str:
    """Replicas may run in another folder, so paths are made absolute here."""
    source = expand_home(source)
    return os.path.abspath(source) if os.path.exists(source) or source.startswith(("./", "../")) else source


Source = Annotated[Name, AfterValidator(absolute)]  # a hub id or a path
Folder = Annotated[Name, AfterValidator(lambda path: os.path.abspath(expand_home(path)))]
Template = Annotated[Name, AfterValidator(lambda t: t if t.lower() == "dialogpt" else absolute(t))]


class ModelEntry(BaseModel):
    """One of `models`. Each field stands in for the setting of the same name."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    model: Source
    revision: Name | None = None
    tokenizer: Source | None = None
    tokenizer_revision: Name | None = None
    base_model: Source | None = None
    base_revision: Name | None = None
    max_model_len: PositiveInt | None = None
    chat_template: Template | None = None
    precision: Precision | None = None
    generation_config: GenerationConfig | None = None
    kv_cache_bytes: ByteSize | None = None
    prefix_cache_bytes: ByteSize | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_source(cls, entry: Any) -> Any:
        if isinstance(entry, str | os.PathLike):
            return {"model": os.fspath(entry)}
        given = (entry, *entry.values()) if isinstance(entry, Mapping) else (entry,)
        if any(hasattr(each, trait) for each in given for trait in ("state_dict", "shape", "get_vocab")):
            raise ValueError(
                "name a path or a hub id here: for a model in memory, call add_model(name, model)"
            )
        return entry


# A model that leaves these out takes the server's. The others describe the default model's files alone.
INHERITED = ("precision", "generation_config", "kv_cache_bytes", "prefix_cache_bytes")


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=ENV_PREFIX, env_ignore_empty=True, extra="forbid", frozen=True
    )

    # The default model
    model: Source = "openai-community/gpt2"
    revision: Name | None = None
    tokenizer: Source | None = None  # the model's own by default
    tokenizer_revision: Name | None = None
    base_model: Source | None = None  # of an adapter; the one in its config by default
    base_revision: Name | None = None
    max_model_len: PositiveInt | None = None  # the context; the checkpoint's by default
    served_model_name: Annotated[tuple[Name, ...], NoDecode] = ()
    device: str = "auto"
    precision: Precision = "auto"
    kernels: Literal["auto", "reference"] = "auto"
    cuda_graphs: bool = True
    overlap: bool = True
    speculation: bool = True  # drafts tokens ahead, and checks them in one step; it changes no result
    generation_config: GenerationConfig = "none"  # "model" takes defaults from the checkpoint's file
    chat_template: Template | None = None  # a Jinja file, or "dialogpt"; the tokenizer's own by default

    # The other GPT-2s, by name. Each loads at its first request.
    models: Annotated[dict[str, ModelEntry], NoDecode] = Field(default_factory=dict, max_length=MAX_MODELS)
    model_dir: Folder | None = None  # each folder or checkpoint file in it is a model, while it is there
    model_memory_bytes: Annotated[ByteSize, Field(gt=0)] | None = None  # of the weights in one generator

    # The embedder and the pipeline
    embedding_model: Source = "sentence-transformers/all-MiniLM-L6-v2"  # any BERT-family encoder
    embedding_revision: Name | None = None
    gpus_per_embedder: Annotated[float, Field(ge=0, le=1)] = 0
    task: Name = "text-generation"  # what /forward runs
    pipeline_model: Source | None = None  # transformers' own choice for the task by default
    gpus_per_pipeline: Annotated[float, Field(ge=0, le=1)] = 0

    # Access
    api_keys: Annotated[tuple[SecretStr, ...], NoDecode] = ()
    cors_origins: Annotated[tuple[Name, ...], NoDecode] = ()  # other sites whose pages may call the server
    allowed_hosts: Annotated[tuple[Name, ...], NoDecode] = ()  # names by which browsers may reach loopback

    # Faults
    call_timeout_s: Seconds = 120  # for a short call between deployments, or a replica's replacement
    work_timeout_s: Seconds = 3600  # for a call that loads or runs a model
    max_retries: Annotated[int, Field(ge=0)] = 2  # of a call whose replica died
    stuck_after_s: Seconds = 60  # a step that takes this long fails the generator's health check
    drain_timeout_s: Annotated[float, Field(ge=0, le=86_400)] = (
        30  # for open requests, when `start` is stopped
    )
    actor_wait_s: Seconds = 600  # how long `--ray` may have no actor

    # The durable queue
    database_url: SecretStr | None = None  # SQLite in the user's data folder by default
    job_batch_size: PositiveInt | None = None  # queued requests that one Jobs replica runs at once
    job_lease_s: Seconds = 30
    job_attempts: PositiveInt = 5
    job_retention_s: Seconds = 30 * 24 * 3600  # of finished work, and of files
    max_queued_requests: PositiveInt = 1_000_000
    max_stored_bytes: Annotated[ByteSize, Field(gt=0)] = ByteSize(10 * 10**9)
    max_file_bytes: Annotated[ByteSize, Field(gt=0)] = ByteSize(200 * 10**6)
    max_batch_requests: PositiveInt = 50_000
    max_output_bytes: Annotated[ByteSize, Field(gt=0)] = ByteSize(10**9)
    max_wait_s: Seconds = 60
    max_page_size: PositiveInt = 100

    # Replicas. None is "what the machine fits".
    threads: PositiveInt | None = None  # of each CPU generator
    gpus_per_replica: Annotated[float, Field(ge=0.01, le=1)] = 1  # of each GPU generator
    min_replicas: Annotated[int, Field(ge=0)] = 1  # generators
    max_replicas: PositiveInt | None = None
    workers: PositiveInt = 1  # ingress replicas that always run

    # One generator's batch. None is "what suits the device".
    max_running_rows: PositiveInt | None = None
    max_step_tokens: PositiveInt | None = None
    kv_cache_bytes: ByteSize | None = None
    prefix_cache_bytes: ByteSize | None = None  # of that, what is kept for later prompts; 0 shares nothing
    max_waiting_rows: PositiveInt = 1024
    max_waiting_tokens: PositiveInt = 500_000

    # The cache of finished results
    cache_bytes: ByteSize = ByteSize(256 << 20)  # 0 turns it off
    cache_ttl_s: Seconds | None = None

    # Limits on one request
    max_body_bytes: Annotated[ByteSize, Field(gt=0, le=1 << 30)] = ByteSize(8 << 20)
    max_json_depth: Annotated[int, Field(ge=3, le=128)] = 32
    max_choices: PositiveInt = 256
    max_texts: PositiveInt = 2048  # to score, embed or forward
    max_computed_tokens: PositiveInt = 2_000_000
    max_detailed_tokens: PositiveInt = 300_000
    max_logprob_entries: PositiveInt = 1_000_000
    max_hidden_values: PositiveInt = 16_000_000  # in a reply of a GPT-2's hidden states
    max_logprobs: PositiveInt = 20
    max_logit_bias: PositiveInt = 1024
    max_stop_strings: PositiveInt = 32
    max_stop_length: PositiveInt = 256
    max_stop_token_ids: PositiveInt = 256
    max_listed_tokens: PositiveInt = 300_000  # in each list of banned or allowed tokens
    max_beams: PositiveInt = 64
    max_messages: PositiveInt = 10_000  # of a chat
    max_grammar_bytes: Annotated[ByteSize, Field(gt=0)] = ByteSize(256 << 10)
    grammar_timeout_s: Seconds = 5  # of processor time, to compile one
    stall_timeout_s: Seconds = 30

    @field_validator("models", mode="before")
    @classmethod
    def _named_models(cls, models: Any) -> Any:
        return named_models(models)

    @field_validator("served_model_name", "api_keys", "cors_origins", "allowed_hosts", mode="before")
    @classmethod
    def _split_names(cls, names: Any) -> Any:
        if isinstance(names, str) and names.startswith('["'):  # JSON, in which a key may have a comma
            return json.loads(names)
        return [name.strip() for name in names.split(",")] if isinstance(names, str) else names

    @field_validator("api_keys")
    @classmethod
    def _fits_a_header(cls, keys: tuple[SecretStr, ...]) -> tuple[SecretStr, ...]:
        if not all(re.fullmatch(r"[!-~]+", key.get_secret_value()) for key in keys):
            raise ValueError("each key should be printable ASCII, with no spaces, and not empty")
        return keys

    @field_validator("cors_origins")
    @classmethod
    def _as_browsers_send_them(cls, origins: tuple[str, ...]) -> tuple[str, ...]:
        origins = tuple(origin.lower().removesuffix("/") for origin in origins)
        if not all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", origin) for origin in origins):
            raise ValueError("each should be *, or a scheme and a host, as in https://example.com")
        return origins

    @field_validator("allowed_hosts")
    @classmethod
    def _bare_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        names = tuple(name.lower().removesuffix(".") for name in names)
        if not all(re.fullmatch(r"\*|[a-z0-9_.-]+", name) for name in names):
            raise ValueError("each should be *, or a name with no scheme or port, as in gpt2.example.com")
        return names

    @field_validator("device", mode="before")
    @classmethod
    def _normal_device(cls, device: Any) -> str:
        name = str(device).strip().lower()
        name = "cpu" if name == "-1" else f"cuda:{name}" if name.isdecimal() else name
        if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", name):
            raise ValueError("should be auto, cpu, cuda, cuda:N, -1 or N")
        return name

    @model_validator(mode="after")
    def _ordered_replicas(self) -> Self:
        if self.max_replicas is not None and self.min_replicas > self.max_replicas:
            raise ValueError(
                f"min_replicas ({self.min_replicas}) is above max_replicas ({self.max_replicas})"
            )
        return self

    @model_validator(mode="after")
    def _distinct_names(self) -> Self:
        if taken := [name for name in self.models if name in self.names]:
            raise ValueError(f"{quote(taken[0])} names both the default model and one of models")
        return self

    def for_model(self, name: str) -> Self:
        """Returns the settings as they would be if this model were the default one."""
        return self if name in self.names else self.for_entry(name, self.models[name])

    def for_entry(self, name: str, entry: ModelEntry) -> Self:
        """As `for_model`, for one that need not be among `models`."""
        own = {key: value for key, value in entry if value is not None or key not in INHERITED}
        return self.model_copy(update=own | {"served_model_name": (name,), "models": {}})

    @property
    def has_other_models(self) -> bool:
        return bool(self.models or self.model_dir)

    @property
    def model_names(self) -> tuple[str, ...]:
        """One name for each GPT-2, the default first."""
        return self.names[0], *self.models

    @property
    def names(self) -> tuple[str, ...]:
        """What requests may call the model. Replies use the first."""
        return self.served_model_name or (name_of(self.model),)

    @property
    def embedding_name(self) -> str:
        return name_of(self.embedding_model)

    @property
    def max_in_flight(self) -> int:
        """Requests at one replica. A generator refuses work past its own limits well before this."""
        return 2 * (self.max_waiting_rows + (self.max_running_rows or MOST_ROWS))


def named_models(models: Any) -> dict[str, Any]:
    """Reads the setting `models` as far as its names, or raises ValueError."""
    try:
        models = json.loads(models) if isinstance(models, str) else models
    except (ValueError, RecursionError) as error:
        raise ValueError(f'should be JSON, as in {{"poems": "./poems"}} ({error})') from None
    if not isinstance(models, Mapping):
        raise ValueError("should map each name to a source, as in {poems: ./poems}")
    named = {str(name): entry for name, entry in models.items()}  # YAML reads 124 as a number
    for name in named:
        if fault := name_fault(name):
            raise ValueError(f"no model can be called {quote(name)}, since {fault}")
    return named


def name_fault(name: str) -> str | None:
    """Says why a model cannot have this name."""
    if not re.fullmatch(r"[^,\s]([^,]*[^,\s])?", name) or not name.isprintable():
        return "a name should have no comma or control character, and no space at either end"
    if name in PLACEHOLDERS:
        return "that name is what chat clients send for the default model"
    if len(name.encode()) > MAX_NAME_BYTES:
        return f"that name is longer than the limit of {MAX_NAME_BYTES} bytes"
    return None


def name_of(source: str) -> str:
    """Returns what requests call a model that was given no name: its hub id, or the end of its path."""
    return Path(source).name if source.startswith("/") else source


def load_settings(args: Mapping[str, Any], keywords: Mapping[str, Any] | None = None) -> Settings:
    """Validates the settings. `keywords` win over the environment, and that over the application's `args`."""
    keywords = keywords or {}
    for name in (*args, *keywords):
        if name not in Settings.model_fields:
            raise StartupError(f"unknown setting {quote(name)}{_suggestion(str(name))}")
    sources = args, EnvSettingsSource(Settings)(), keywords
    try:
        return Settings(
            **{name: value for given in sources for name, value in given.items() if value is not None}
        )
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].removeprefix("Value error, ")
        if not first["loc"]:
            raise StartupError(f"invalid settings: {problem}") from None
        given = "" if first["loc"][0] in SECRETS else f" = {quote(first['input'])}"
        if first["type"] == "extra_forbidden":
            problem = f"a model takes only {', '.join(ModelEntry.model_fields)}"
        name = ".".join(map(str, first["loc"] if first["loc"][0] == "models" else first["loc"][:1]))
        raise StartupError(f"invalid setting {name}{given}: {problem}") from None


def environment_warnings() -> list[str]:
    names = {key: key[len(ENV_PREFIX) :].lower() for key in os.environ if key.upper().startswith(ENV_PREFIX)}
    return [
        f"{key} names no setting and is ignored{_suggestion(name)}"
        for key, name in sorted(names.items())
        if name not in Settings.model_fields and name not in NOT_SETTINGS
    ]


def missing_model_warnings(settings: Settings) -> list[str]:
    """A model that loads on demand may still be training, so a missing one does not stop the start."""
    warnings = [
        f"the model {name} will fail until {entry.model} exists"
        for name, entry in settings.models.items()
        if entry.model.startswith("/") and not os.path.exists(entry.model)
    ]
    if settings.model_dir and not os.path.isdir(settings.model_dir):
        warnings.append(f"model_dir has no models until the folder {settings.model_dir} exists")
    return warnings


def exposure_warning(settings: Settings, host: str) -> str | None:
    try:
        loopback = ipaddress.ip_address(host).is_loopback
    except ValueError:
        loopback = host == "localhost"
    if loopback or settings.api_keys:
        return None
    return (
        f"listening on {host} with no api_keys: anyone who can reach it can use it. Set {ENV_PREFIX}API_KEYS"
    )


def _suggestion(name: str) -> str:
    close = difflib.get_close_matches(name.lower(), Settings.model_fields, n=1)
    return f" (did you mean {close[0]}?)" if close else ""
