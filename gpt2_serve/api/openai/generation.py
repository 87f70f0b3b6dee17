"""The fields that completions and chat share: the sampling options, under all of their names."""

from collections.abc import Iterator
from typing import Any, ClassVar

from pydantic import Field, field_validator

from gpt2_serve.api import constraints
from gpt2_serve.api.body import Body
from gpt2_serve.api.sampling_fields import SamplingFields, sampling_params
from gpt2_serve.core.flows.validation import CompletionRequest
from gpt2_serve.core.json_slices import MANY_KEYS, Path
from gpt2_serve.errors import InvalidRequest, check_limit, refuse
from gpt2_serve.sampling_params import ALIASES, INT_MAX, Constraint
from gpt2_serve.settings import Settings

_NOT_NEEDED = "Leave it out: it is not needed here."


class StreamOptions(Body):
    include_usage: bool = Field(
        default=False, description="End with a chunk that has the usage and no choices."
    )
    continuous_usage_stats: bool = Field(default=False, description="Put the usage so far in every chunk.")
    include_obfuscation: bool = Field(default=False, description="It changes nothing: no chunk is padded.")


class GenerationBody(SamplingFields):
    aliases: ClassVar[dict[str, str]] = ALIASES
    overridable: ClassVar[frozenset[str]] = frozenset()  # options whose alias wins, where others disagree
    instead: ClassVar[dict[str, str]] = {
        **dict.fromkeys(("attention_mask", "use_cache", "return_dict_in_generate"), _NOT_NEEDED),
        **dict.fromkeys(("output_scores", "output_logits"), "Use logprobs."),
        **dict.fromkeys(("stop_strings", "stop_sequences", "stopping_criteria"), "Use stop."),
        **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "top_h"), "Use min_p, top_p or typical_p."),
        **dict.fromkeys(("num_beam_groups", "diversity_penalty"), "Use num_beams, or sample with n."),
        **dict.fromkeys(("force_words_ids", "prefix_allowed_tokens_fn"), "Use structured_outputs."),
        "penalty_alpha": "There is no contrastive search. Use no_repeat_ngram_size or repetition_penalty.",
        "sequence_bias": "Use logit_bias or bad_words_ids.",
        "bad_words": "Use bad_words_ids.",
        "begin_suppress_tokens": "Use suppress_tokens or min_tokens.",
        "bos_token_id": "Leave it out: an empty prompt starts from the model's start token.",
        "streamer": "Use stream.",
        "beam_width": "Use num_beams.",
        "repeat_penalty": "Use repetition_penalty.",
        "n_predict": "Use max_tokens.",
        "grammar": "Use structured_outputs.",
        "json_schema": "Use structured_outputs or response_format.",
        "guided_decoding_backend": _NOT_NEEDED,
    }

    model: str | None = Field(None, description="A served name, or its last part.")
    max_new_tokens: int | None = Field(None, ge=0, le=INT_MAX, description="As max_tokens.")
    min_new_tokens: int | None = Field(None, ge=0, le=INT_MAX, description="The same as min_tokens.")
    num_return_sequences: int | None = Field(None, ge=1, le=INT_MAX, description="The same as n.")
    use_beam_search: bool | None = Field(None, description="A beam search with best_of, or else n, beams.")
    return_token_ids: bool = Field(False, description="Give each choice its token_ids and prompt_token_ids.")
    response_format: constraints.ResponseFormat | None = Field(
        None, description="Constrains the text to a json_object or a json_schema."
    )
    structured_outputs: constraints.StructuredOutputs | None = Field(
        None, description="Constrains the text to one of a choice, a regex, a json schema or a grammar."
    )
    guided_choice: constraints.Choices | None = Field(None, description="As in structured_outputs.")
    guided_regex: str | None = Field(None, description="As in structured_outputs.")
    guided_json: constraints.Schema = Field(None, description="As in structured_outputs.")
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
    def sift(cls, path: Path, members: Any) -> Any:
        match path:
            case ("response_format", "json_schema", "name" | "description" | "strict", *_):
                members.clear()
        return members

    @classmethod
    def check_counts(cls, fields: dict[str, Any], settings: Settings) -> None:
        if isinstance(biases := fields.get("logit_bias"), dict) and len(biases) > MANY_KEYS:
            check_limit(
                "The number of logit_bias entries", len(biases), settings.max_logit_bias, "logit_bias"
            )

    def completion_request(
        self, prompts: tuple[str | tuple[int, ...], ...], echo: bool = False, **options: Any
    ) -> CompletionRequest:
        """`options` are those that a dialect has worked out for itself."""
        sent, faults = self.model_fields_set, []
        sent_as = {name: name for name in sent - self.overridable}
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
        if self.response_format and (constraint := constraints.response_format(self.response_format)):
            yield constraint
        if self.structured_outputs:
            yield constraints.structured_outputs(self.structured_outputs)
        for kind in constraints.KINDS:
            if (value := getattr(self, name := f"guided_{kind}")) is not None:
                yield constraints.constraint_of(kind, value, name)


def _disagreement(first: str, value: object, second: str, other: object) -> InvalidRequest:
    return InvalidRequest(f"{first} ({value}) and {second} ({other}) disagree. Send one of them.", first)
