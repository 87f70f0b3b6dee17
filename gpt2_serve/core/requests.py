"""The four requests that every way in makes: complete, chat, score and embed.

Each is a schema, whose fields are the JSON of a route and the keywords of `LLM`. It checks their form, and
the flow checks them against the limits and the model.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, cast

from pydantic import AfterValidator, Field, PlainValidator, field_validator

from gpt2_serve.core.chat import ChatRequest, Message
from gpt2_serve.core.embed import EmbedRequest, Layers, StatesRequest
from gpt2_serve.core.fields import (
    KINDS,
    MANY_KEYS,
    Body,
    Choices,
    ResponseFormat,
    SamplingFields,
    Schema,
    StructuredOutputs,
    TextsOrIds,
    constraint_of,
    read_response_format,
    read_structured_outputs,
    sampling_field,
    sampling_params,
)
from gpt2_serve.core.joining import Joiner
from gpt2_serve.core.validation import CompletionRequest
from gpt2_serve.errors import InvalidRequest, ModelNotFound, check_setting, quote, refuse, served_name
from gpt2_serve.messages import TextOrIds
from gpt2_serve.models.catalog import Catalog
from gpt2_serve.sampling_params import ALIASES, INT_MAX, Constraint
from gpt2_serve.settings import PLACEHOLDERS, Settings

_NOT_NEEDED = "Leave it out: it is not needed here."


class StreamOptions(Body):
    include_usage: bool = Field(
        default=False, description="End with a chunk that has the usage and no choices."
    )
    continuous_usage_stats: bool = Field(default=False, description="Put the usage so far in every chunk.")
    include_obfuscation: bool = Field(default=False, description="It changes nothing: no chunk is padded.")


class GenerationBody(SamplingFields):
    aliases: ClassVar[dict[str, str]] = ALIASES
    field_advice: ClassVar[dict[str, str]] = {
        "attention_mask": "Take the padding out of each prompt's ids, and then leave the mask out.",
        **dict.fromkeys(("use_cache", "return_dict_in_generate"), _NOT_NEEDED),
        "output_scores": 'Use logprobs, with a number, and logprobs_mode "processed_logprobs".',
        "output_logits": "Use logprobs, with a number, or in Python, LLM.logits.",
        "logits_processor": "Only LLM, in Python, runs one. Use logit_bias or structured_outputs.",
        **dict.fromkeys(
            ("stop_strings", "stop_sequences"),
            "Use stop, with include_stop_str_in_output to keep it in the text.",
        ),
        **dict.fromkeys(
            ("epsilon_cutoff", "eta_cutoff", "top_h"),
            "There is no such cut-off. The nearest are min_p, top_p and typical_p.",
        ),
        **dict.fromkeys(
            ("num_beam_groups", "diversity_penalty"),
            "There is no group beam search. For varied texts, sample in place of num_beams.",
        ),
        **dict.fromkeys(
            ("encoder_repetition_penalty", "encoder_no_repeat_ngram_size"),
            "No option counts the prompt alone. The one without encoder_ works against every repeat.",
        ),
        "stopping_criteria": "No function can end a text. The nearest is stop, which takes strings.",
        "prefix_allowed_tokens_fn": "Only LLM, in Python, runs one. Use structured_outputs.",
        "force_words_ids": "No word can be forced. The nearest is a regex in structured_outputs.",
        "penalty_alpha": "There is no contrastive search. Use no_repeat_ngram_size or repetition_penalty.",
        "sequence_bias": "Use logit_bias for single tokens. "
        "A longer run can only be banned, with bad_words_ids.",
        "bad_words": "Use bad_words_ids, with the ids of each word both with and without a space before it.",
        "begin_suppress_tokens": "To keep a text from ending at once, set min_new_tokens to 1. "
        "Other tokens can be banned only throughout, with suppress_tokens.",
        "bos_token_id": "Leave it out: an empty prompt starts from the model's start token. "
        "To start from another, send its id as a completion's prompt.",
        "streamer": "Use stream, or in Python, call llm.stream(prompt).",
        "beam_width": "Use num_beams.",
        "repeat_penalty": "Use repetition_penalty, which counts the whole text.",
        "n_predict": "Use max_tokens.",
        "grammar": 'Use structured_outputs, as {"grammar": ...}.',
        "json_schema": 'Use structured_outputs, as {"json": ...}.',
        "guided_decoding_backend": _NOT_NEEDED,
    }

    model: str | None = Field(None, description="A served name, or its last part.")
    max_new_tokens: int | None = Field(None, ge=0, le=INT_MAX, description="As max_tokens.")
    min_new_tokens: int | None = Field(None, ge=0, le=INT_MAX, description="The same as min_tokens.")
    num_return_sequences: int | None = Field(None, ge=1, le=INT_MAX, description="The same as n.")
    use_beam_search: bool | None = Field(None, description="A beam search with best_of, or else n, beams.")
    return_token_ids: bool = Field(False, description="Give each choice its token_ids and prompt_token_ids.")
    response_format: ResponseFormat | None = Field(
        None, description="Constrains the text to a json_object or a json_schema."
    )
    structured_outputs: StructuredOutputs | None = Field(
        None, description="Constrains the text to one of a choice, a regex, a json schema or a grammar."
    )
    guided_choice: Choices | None = Field(None, description="As in structured_outputs.")
    guided_regex: str | None = Field(None, description="As in structured_outputs.")
    guided_json: Schema = Field(None, description="As in structured_outputs.")
    guided_grammar: str | None = Field(None, description="As in structured_outputs.")
    stream: bool = Field(False, description="Reply with server-sent events.")
    stream_options: StreamOptions | None = None
    user: str | None = Field(None, description="An end user's id. It does not change the reply.")

    @field_validator("truncate_prompt_tokens")
    @classmethod
    def _keeps_something(cls, count: int) -> int:
        if count == 0:
            raise ValueError("should be positive, or -1")
        return count

    @classmethod
    def check_counts(cls, fields: dict[str, Any], settings: Settings) -> None:
        if isinstance(biases := fields.get("logit_bias"), dict) and len(biases) > MANY_KEYS:
            check_setting(
                "The number of logit_bias entries", len(biases), settings, "max_logit_bias", "logit_bias"
            )

    def completion_request(
        self, prompts: tuple[TextOrIds, ...], echo: bool = False, **options: Any
    ) -> CompletionRequest:
        """`options` are those that a dialect has worked out for itself."""
        sent, faults = self.model_fields_set, []
        sent_as = {name: name for name in sent}
        for alias in sorted(sent & self.aliases.keys()):
            name, value = self.aliases[alias], getattr(self, alias)
            other = sent_as.setdefault(name, alias)
            if value != getattr(self, other):
                faults.append(_disagreement(alias, value, other, getattr(self, other)))
            options[name] = value
        given = frozenset(sent | options.keys())
        if "max_length" in given and "max_tokens" not in given:
            options["max_tokens"] = INT_MAX
        params = sampling_params(self, **options)

        if self.use_beam_search is not None:
            if "num_beams" not in sent:
                width = params.num_candidates if self.use_beam_search else 1
                params = params.changed(num_beams=width)
                if self.use_beam_search and params.do_sample is None:  # one beam does not sample either
                    params = params.changed(do_sample=False)
                given |= {"num_beams"}
            elif self.use_beam_search != (params.num_beams > 1):
                faults.append(
                    _disagreement("use_beam_search", self.use_beam_search, "num_beams", params.num_beams)
                )
        if found := list(self._constraints()):
            params = params.changed(constraint=found[0])
            if len({each[:2] for each in found}) > 1:
                names = " and ".join(each.param for each in found)
                faults.append(InvalidRequest(f"{names} disagree. Send one of them.", found[0].param))
        usage = self.stream_options
        if usage and not self.stream and (usage.include_usage or usage.continuous_usage_stats):
            faults.append(InvalidRequest("stream_options needs stream to be true.", "stream_options"))
        refuse(faults)
        return CompletionRequest(
            prompts, params, echo, self.stream, given, return_token_ids=self.return_token_ids
        )

    def _constraints(self) -> Iterator[Constraint]:
        if self.response_format and (constraint := read_response_format(self.response_format)):
            yield constraint
        if self.structured_outputs:
            yield read_structured_outputs(self.structured_outputs)
        for kind in KINDS:
            if (value := getattr(self, name := f"guided_{kind}")) is not None:
                yield constraint_of(kind, value, name)


def _disagreement(first: str, value: object, second: str, other: object) -> InvalidRequest:
    return InvalidRequest(f"{first} ({value}) and {second} ({other}) disagree. Send one of them.", first)


def _none_empty(prompts: tuple[TextOrIds, ...]) -> tuple[TextOrIds, ...]:
    if () in prompts:
        raise ValueError("should have only non-empty lists of ids")
    return prompts


class CompletionBody(GenerationBody):
    field_advice: ClassVar[dict[str, str]] = GenerationBody.field_advice | {
        **dict.fromkeys(("input_ids", "inputs", "input", "text"), "Use prompt."),
        "messages": "Use prompt, or /v1/chat/completions, which in Python is llm.chat.",
        "max_completion_tokens": "Use max_tokens.",
        "top_logprobs": "Use logprobs, with a number.",
        "return_full_text": "Use echo.",
    }

    prompt: Annotated[TextsOrIds, AfterValidator(_none_empty)] = Field(
        default_factory=lambda: ("",),
        description="A text, texts, token ids, or lists of ids. Empty text starts a new document.",
    )
    echo: bool = Field(False, description="Start the text, and any log-probabilities, with the prompt.")
    suffix: str = Field("", description="Only the empty string: GPT-2 cannot fill a gap.")

    @field_validator("suffix")
    @classmethod
    def _empty(cls, suffix: str) -> str:
        if suffix:
            raise ValueError("should be empty, since GPT-2 cannot fill a gap in a text")
        return suffix

    def decode(self) -> CompletionRequest:
        return self.completion_request(self.prompt, self.echo)


DEFAULT_CHAT_TOKENS = 256
_NO_TOOLS = "GPT-2 cannot call tools. Use response_format for JSON"


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise ValueError("should be a text, or a list of text parts")
    for part in content:
        if part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise ValueError(
                f"should have only text parts, and no {quote(part.get('type'))}: GPT-2 reads text alone"
            )
    return "\n".join(part["text"] for part in content)


def _without_tools(value: Any) -> Any:
    if value not in ([], "none"):
        raise ValueError(f"should be left out ({_NO_TOOLS})")
    return value


NoTools = Annotated[Any, AfterValidator(_without_tools)]


class ChatMessage(Body):
    field_advice: ClassVar[dict[str, str]] = dict.fromkeys(("function_call", "tool_call_id"), f"{_NO_TOOLS}.")

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, PlainValidator(_text, json_schema_input_type=str | list[dict[str, str]])]
    name: str | None = Field(None, description="For a template that reads it.")
    # Clients send a reply back as they got it.
    tool_calls: NoTools = Field(None, description="Only an empty list.")
    annotations: list[Any] | None = Field(None, max_length=0, description="Only an empty list.")
    parsed: Any = Field(None, description="It changes nothing.")
    provider_specific_fields: Any = Field(None, description="It changes nothing.")

    @field_validator("role", mode="before")
    @classmethod
    def _no_tool(cls, role: Any) -> Any:
        if role in ("tool", "function"):
            raise ValueError(f"should be system, user or assistant ({_NO_TOOLS})")
        return role

    def decode(self) -> Message:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": self.content} | ({"name": self.name} if self.name else {})


class ChatBody(GenerationBody):
    aliases: ClassVar[dict[str, str]] = ALIASES | {"max_completion_tokens": "max_tokens"}
    field_advice: ClassVar[dict[str, str]] = GenerationBody.field_advice | {
        **dict.fromkeys(("functions", "function_call"), f"{_NO_TOOLS}."),
        **dict.fromkeys(("audio", "modalities"), "GPT-2 writes text alone."),
        "output_scores": "Set logprobs to true, top_logprobs to a number "
        'and logprobs_mode to "processed_logprobs".',
        "output_logits": "Set logprobs to true, and top_logprobs to a number.",
        "streamer": "Use stream, over HTTP.",
        "prompt": "Use messages, or /v1/completions.",
        "echo": "Use /v1/completions.",
        "system": "Use a message with the role system.",
        "chat_template": "It is a setting of the server.",
    }

    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    max_tokens: int = sampling_field(
        "max_tokens", default=DEFAULT_CHAT_TOKENS, description="The default shrinks to what fits."
    )
    max_completion_tokens: int | None = Field(None, ge=0, le=INT_MAX, description="The same as max_tokens.")
    logprobs: bool = Field(False, description="Report each token's log-probability.")
    top_logprobs: int | None = Field(None, ge=0, le=INT_MAX, description="And this many top ones.")
    skip_special_tokens: bool = sampling_field("skip_special_tokens", default=True)
    add_special_tokens: bool = sampling_field("add_special_tokens", default=False)
    tools: NoTools = Field(None, description="Only an empty list.")
    tool_choice: NoTools = Field(None, description="Only none.")
    parallel_tool_calls: bool | None = Field(None, description="It changes nothing.")
    store: Literal[False] = Field(False, description="Only false.")

    @field_validator("model")
    @classmethod
    def _no_placeholder(cls, name: str) -> str | None:
        return None if name in PLACEHOLDERS else name

    @classmethod
    def check_counts(cls, fields: dict[str, Any], settings: Settings) -> None:
        if isinstance(messages := fields.get("messages"), list):
            check_setting("The number of messages", len(messages), settings, "max_messages", "messages")
        super().check_counts(fields, settings)

    def decode(self) -> ChatRequest:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
        request = self.completion_request((), logprobs=(self.top_logprobs or 0) if self.logprobs else None)
        request = replace(request, shrinks_to_fit="max_tokens" not in request.given)
        return ChatRequest(tuple(message.decode() for message in self.messages), request)


MAX_TOP = 100


def _word_lists(value: Any) -> list[list[str]]:
    kinds = set(map(type, value)) if isinstance(value, list) else set()
    if kinds == {str}:
        return [value]
    if kinds == {list} and all(set(map(type, words)) <= {str} for words in value):
        return list(value)
    raise ValueError("should be a non-empty list of words, or of lists of words")


WordLists = Annotated[
    list[list[str]], PlainValidator(_word_lists, json_schema_input_type=list[str] | list[list[str]])
]


class ScoreBody(Body):
    model: str | None = Field(None, description="A served name, or its last part.")
    input: TextsOrIds | None = Field(
        None, description="A text, texts, token ids or lists of ids, of any length."
    )
    words: WordLists | None = Field(
        None, description="Instead of input: words, which are joined with the separator."
    )
    separator: str | None = Field(None, description="What goes between words. A space by default.")
    attach_punctuation: bool = Field(
        False, description="Put no separator before closing punctuation, or after opening punctuation."
    )
    context: TextsOrIds | None = Field(
        None, description="Conditioned on, and not scored: one for all, or one each."
    )
    bos: bool = Field(True, description="Put the start token first.")
    stride: int | None = Field(None, description="How far apart a long text's windows start.")
    detail: Literal["none", "tokens", "words"] | None = Field(
        None,
        description="Also score each token, or each token and word. `words` by default if they are sent.",
    )
    bow_correction: bool = Field(
        False, description="Count the start of the next word as the end of this one."
    )
    top: int | None = Field(
        None, ge=0, le=MAX_TOP, description="Give each token this many of the likeliest at its position."
    )
    truncate: int | None = Field(
        None, ge=1, le=2**31 - 1, description="Score only each text's first so many tokens."
    )
    temperature: float = Field(1.0, gt=0, description="The logits are divided by it.")
    layer: int | None = Field(
        None, description="Whose states go through the last norm and the head: the logit lens. As in /embed."
    )

    @property
    def level(self) -> str:
        return self.detail or ("words" if self.words else "none" if self.top is None else "tokens")

    @property
    def detailed(self) -> bool:
        return self.level != "none"

    @property
    def joiner(self) -> Joiner:
        return Joiner(" " if self.separator is None else self.separator, self.attach_punctuation)

    @property
    def param(self) -> str:
        """The field that holds the texts."""
        return "words" if self.words else "input"

    def check(self) -> None:
        """Refuses fields that do not go together."""
        if (self.input is None) == (self.words is None):
            raise InvalidRequest("Send either input or words.", "input")
        refuse(list(self._conflicts()))

    def _conflicts(self) -> Iterator[InvalidRequest]:
        if self.bow_correction and self.level != "words":
            yield InvalidRequest(
                'bow_correction changes only words: set detail to "words".', "bow_correction"
            )
        if self.bow_correction and self.joiner.separator != " ":
            yield InvalidRequest(
                "bow_correction moves the probability of the space between words, so separator must be a "
                "space. Leave one of them out.",
                "bow_correction",
            )
        if self.top is not None and self.level == "none":
            yield InvalidRequest('top describes tokens: leave detail out, or set it to "tokens".', "top")
        for name, given in (
            ("separator", self.separator is not None),
            ("attach_punctuation", self.attach_punctuation),
        ):
            if given and not self.words:
                yield InvalidRequest(f"{name} says how words are joined: send words in place of input.", name)


def _layers(value: Any) -> Layers:
    if type(value) is int or value == "all":
        return cast(Layers, value)
    if not isinstance(value, list) or set(map(type, value)) != {int}:
        raise ValueError("should be a layer's number, a non-empty list of them, or 'all'")
    return tuple(value)


class EmbedBody(Body):
    model: str | None = Field(
        None, description="The embedding model, or a GPT-2 for its hidden states. A name's last part will do."
    )
    inputs: TextsOrIds = Field(description="A text, or texts. A GPT-2 also takes token ids, or lists of ids.")
    layer: Annotated[
        Layers | None, PlainValidator(_layers, json_schema_input_type=int | list[int] | Literal["all"] | None)
    ] = Field(
        None,
        description="Of a GPT-2, numbered as transformers' `hidden_states`. The last by default. "
        "With a list, or `all`, each text's result gains an axis for the layer.",
    )
    pooling: Literal["pooler", "cls", "mean", "last", "none"] | None = Field(
        None,
        description="For the embedding model, `pooler`, `cls` or `mean`: by default, what the "
        "sentence-transformers files say, or else `pooler`. "
        "For a GPT-2, `mean` (the default), `last` or `none`.",
    )
    normalize: bool | None = Field(
        None, description="Scale to length 1. By default, what the same files say, or else false."
    )
    truncate: bool = Field(False, description="Cut a text that is too long, and do not refuse it.")
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = Field(
        None, description="The side that `truncate` cuts off."
    )

    def gpt2_name(self, catalog: Catalog) -> str | None:
        """Returns the name of the GPT-2 that is to answer, or None for the embedding model."""
        if self.model is None:
            return None if self.layer is None else catalog.settings.names[0]
        embedder = catalog.settings.embedding_name
        # A name that could be either's is the embedding model's, unless that could not answer.
        if self.layer is None and self.pooling not in ("last", "none"):
            with suppress(ModelNotFound):
                served_name(self.model, [embedder])
                return None
        with suppress(ModelNotFound):
            return catalog.served_name(self.model)
        served_name(self.model, (embedder, *catalog.names))  # which refuses all but the embedding model's
        return None

    def decode(self, settings: Settings) -> EmbedRequest:
        """Returns the request for the embedding model."""
        if self.model is not None:
            served_name(self.model, [settings.embedding_name])
        fix = f"needs a served GPT-2, and not the embedding model: set model to {quote(settings.names[0])}."
        if self.layer is not None:
            raise InvalidRequest(f"layer {fix}", "layer")
        if self.pooling in ("last", "none"):
            raise InvalidRequest(f'pooling "{self.pooling}" {fix}', "pooling")
        texts = tuple(text for text in self.inputs if isinstance(text, str))
        if len(texts) < len(self.inputs):
            raise InvalidRequest(f"A list of token ids in inputs {fix}", "inputs")
        return EmbedRequest(
            texts, "inputs", self.pooling, self.normalize, self.truncate, keep_end=self._keep_end
        )

    def decode_for_gpt2(self) -> StatesRequest:
        if self.pooling in ("pooler", "cls"):
            raise InvalidRequest(
                f'pooling "{self.pooling}" is for the embedding model. '
                'A GPT-2 takes "mean", "last" or "none".',
                "pooling",
            )
        return StatesRequest(
            self.inputs,
            -1 if self.layer is None else self.layer,
            self.pooling or "mean",
            bool(self.normalize),
            self.truncate,
            bool(self._keep_end),
        )

    @property
    def _keep_end(self) -> bool | None:
        return None if self.truncation_direction is None else self.truncation_direction.lower() == "left"
