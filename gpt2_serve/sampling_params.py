"""Declares each sampling option once, with its default, bounds and help.

The HTTP fields, the command line's flags, `LLM`'s keywords and the kernels' columns follow from these
declarations by name. A new filter needs one here, and its arithmetic in each set of kernels.
"""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

INT_MAX = 2**31 - 1

LogitBias = tuple[tuple[int, float], ...]  # (id, bias), in the order of ids
StopStrings = tuple[str, ...]
TokenIds = tuple[int, ...]
Phrases = tuple[TokenIds, ...]
EarlyStopping = bool | Literal["never"]
LogprobsMode = Literal["raw_logprobs", "processed_logprobs"]


class Constraint(NamedTuple):
    """What the generated text must match."""

    kind: Literal["choice", "regex", "json", "grammar"]
    source: str  # choices and schemas are in JSON
    param: str  # the field that it came in, for errors


def _option(
    default: Any,
    help: str,
    *,
    alias: str | None = None,
    is_filter: bool = False,
    has_flag: bool = True,
    **bounds: float,
) -> Any:
    """Declares an option that users may set. `bounds` are pydantic's: ge, le and lt."""
    metadata = {"help": help, "bounds": bounds, "alias": alias, "is_filter": is_filter, "has_flag": has_flag}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class SamplingParams:
    """How a request's prompts are continued. Its repr is part of the cache key."""

    temperature: float = _option(1.0, "0 always picks the likeliest token.", ge=0)
    do_sample: bool | None = _option(None, "False is greedy, whatever the temperature.")
    top_k: int = _option(
        0, "Keep this many likeliest tokens. 0 and -1 keep all.", is_filter=True, ge=-1, le=INT_MAX
    )
    top_p: float = _option(
        1.0, "Keep the fewest tokens that hold this probability.", is_filter=True, ge=0, le=1
    )
    min_p: float = _option(
        0.0, "Keep tokens this likely, relative to the likeliest.", is_filter=True, ge=0, le=1
    )
    typical_p: float = _option(
        1.0, "Keep the most typical tokens that hold this probability.", is_filter=True, ge=0, le=1
    )
    repetition_penalty: float = _option(1.0, "As in transformers; counts the prompt.", ge=0.001, le=1000)
    presence_penalty: float = _option(0.0, "Taken from the logit of a generated token.", ge=-2, le=2)
    frequency_penalty: float = _option(0.0, "The same, for each time it was generated.", ge=-2, le=2)
    logit_bias: LogitBias = _option((), "Added to logits, by token id: -100 to 100.")
    seed: int | None = _option(None, "Makes sampled text repeatable. -1 is random.", ge=-(2**63), lt=2**64)

    no_repeat_ngram_size: int = _option(
        0, "No run of this many tokens appears twice; counts the prompt.", ge=0, le=INT_MAX
    )
    bad_words_ids: Phrases = _option((), "Runs of token ids that are never completed.")
    suppress_tokens: TokenIds = _option((), "Token ids that are never generated.")
    allowed_token_ids: TokenIds = _option((), "Only these token ids are generated.")

    num_beams: int = _option(1, "Above 1, a beam search, which does not sample.", ge=1, le=INT_MAX)
    length_penalty: float = _option(
        1.0, "A finished beam's score is divided by its length to this power.", ge=-50, le=50
    )
    early_stopping: EarlyStopping = _option(False, "When a beam search ends: true, false or never.")

    max_tokens: int = _option(16, "The most tokens to generate.", alias="max_new_tokens", ge=0, le=INT_MAX)
    min_tokens: int = _option(
        0, "Tokens to generate before anything may stop.", alias="min_new_tokens", ge=0, le=INT_MAX
    )
    max_length: int | None = _option(None, "As max_tokens, but counts the prompt.", ge=1, le=INT_MAX)
    min_length: int = _option(0, "As min_tokens, but counts the prompt.", ge=0, le=INT_MAX)
    stop: StopStrings = _option((), "The text ends just before the first of these.")
    stop_token_ids: TokenIds = _option((), "The text also ends just before these token ids.")
    eos_token_id: TokenIds = _option((), "Token ids that take the end-of-text token's place.")
    pad_token_id: int | None = _option(None, "Only checked: nothing is padded.", ge=0, le=INT_MAX)
    ignore_eos: bool = _option(False, "Go on past the end-of-text token.")
    include_stop_str_in_output: bool = _option(False, "End the text with what stopped it.")
    skip_special_tokens: bool = _option(False, "Leave generated special tokens out of the text.")

    n: int = _option(1, "Choices for each prompt.", alias="num_return_sequences", ge=1, le=INT_MAX)
    best_of: int | None = _option(None, "Generate this many, and return the best n.", ge=1, le=INT_MAX)
    add_special_tokens: bool = _option(True, "Add any tokens that the tokenizer puts before a prompt.")
    truncate_prompt_tokens: int | None = _option(
        None, "Keep this many tokens from the prompt's end. -1 keeps what fits.", ge=-1, le=INT_MAX
    )
    logprobs: int | None = _option(
        None, "Report each token's log-probability, and this many top ones.", has_flag=False, ge=0, le=INT_MAX
    )
    prompt_logprobs: int | None = _option(
        None, "The same for the prompt's tokens, with their ranks.", has_flag=False, ge=0, le=INT_MAX
    )
    logprobs_mode: LogprobsMode = _option(
        "raw_logprobs", "processed_logprobs follow the temperature, penalties and filters.", has_flag=False
    )

    # Only a dialect sets these.
    constraint: Constraint | None = None
    best_first: bool = False  # order the choices by log-probability even if none is dropped

    @property
    def greedy(self) -> bool:
        """Whether the seed makes no difference."""
        return (
            self.temperature == 0
            or self.top_k == 1
            or self.top_p == 0
            or self.do_sample is False
            or self.num_beams > 1
        )

    @property
    def filtered(self) -> bool:
        """Whether any filter is on."""
        return any(max(getattr(self, name), 0) != OPTIONS[name].default for name in FILTERS)

    @property
    def num_candidates(self) -> int:
        """The texts that are generated for each prompt."""
        return self.best_of or self.n

    @property
    def num_rows(self) -> int:
        """The rows of the batch that each prompt takes."""
        return max(self.num_candidates, self.num_beams)

    @property
    def ranked(self) -> bool:
        return self.best_first or self.num_candidates > self.n

    @property
    def reports_logprobs(self) -> bool:
        return self.logprobs is not None or self.prompt_logprobs is not None

    @property
    def reports_processed(self) -> bool:
        return self.logprobs is not None and self.logprobs_mode == "processed_logprobs"

    def most_tokens(self, num_prompt: int) -> int:
        """Returns how many tokens may follow a prompt, under both limits."""
        return min(self.max_tokens, self.max_length - num_prompt) if self.max_length else self.max_tokens

    def fewest_tokens(self, num_prompt: int) -> int:
        return max(self.min_tokens, self.min_length - num_prompt)

    def changed(self, **values: Any) -> "SamplingParams":
        """Returns a copy with other values. `dataclasses.replace` takes several times as long."""
        copy = object.__new__(SamplingParams)
        vars(copy).update(vars(self), **values)
        return copy


class Option(NamedTuple):
    type: Any
    default: Any
    help: str
    bounds: dict[str, Any]
    alias: str | None  # its name in transformers
    is_filter: bool  # it drops unlikely tokens, and so is a column of the kernels' input
    has_flag: bool


OPTIONS = {f.name: Option(f.type, f.default, **f.metadata) for f in fields(SamplingParams) if f.metadata}
FILTERS = tuple(name for name, option in OPTIONS.items() if option.is_filter)
ALIASES = {option.alias: name for name, option in OPTIONS.items() if option.alias}
