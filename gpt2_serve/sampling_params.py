"""Declares each sampling option once, with its default, bounds and help.

The HTTP fields, the command line's flags, `LLM`'s keywords and the kernels' columns follow from these
declarations by name. A new filter needs one here, and its arithmetic in each set of kernels.
"""

from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

INT_MAX = 2**31 - 1

LogitBias = tuple[tuple[int, float], ...]  # (id, bias), in the order of ids
StopStrings = tuple[str, ...]


def _option(
    default: Any, help: str, *, is_filter: bool = False, has_flag: bool = True, **bounds: float
) -> Any:
    """Declares an option that users may set. `bounds` are pydantic's: ge, le and lt."""
    return field(
        default=default,
        metadata={"help": help, "bounds": bounds, "is_filter": is_filter, "has_flag": has_flag},
    )


@dataclass(frozen=True)
class SamplingParams:
    """How a request's prompts are continued. Its repr is part of the cache key."""

    temperature: float = _option(1.0, "0 always picks the likeliest token.", ge=0)
    top_k: int = _option(
        0, "Keep this many likeliest tokens. 0 and -1 keep all.", is_filter=True, ge=-1, le=INT_MAX
    )
    top_p: float = _option(
        1.0, "Keep the fewest tokens that hold this probability.", is_filter=True, ge=0, le=1
    )
    min_p: float = _option(
        0.0, "Keep tokens this likely, relative to the likeliest.", is_filter=True, ge=0, le=1
    )
    repetition_penalty: float = _option(1.0, "As in transformers; counts the prompt.", ge=0.001, le=1000)
    presence_penalty: float = _option(0.0, "Taken from the logit of a generated token.", ge=-2, le=2)
    frequency_penalty: float = _option(0.0, "The same, for each time it was generated.", ge=-2, le=2)
    logit_bias: LogitBias = _option((), "Added to logits, by token id: -100 to 100.")
    seed: int | None = _option(None, "Makes sampled text repeatable.", ge=-(2**63), lt=2**64)

    max_tokens: int = _option(16, "The most tokens to generate.", ge=0, le=INT_MAX)
    min_tokens: int = _option(0, "Tokens to generate before anything may stop.", ge=0, le=INT_MAX)
    stop: StopStrings = _option((), "The text ends just before the first of these.")
    ignore_eos: bool = _option(False, "Go on past the end-of-text token.")

    n: int = _option(1, "Choices for each prompt.", ge=1, le=INT_MAX)
    best_of: int | None = _option(None, "Generate this many, and return the best n.", ge=1, le=INT_MAX)
    truncate_prompt_tokens: int | None = _option(
        None, "Keep this many tokens from the prompt's end. -1 keeps what fits.", ge=-1, le=INT_MAX
    )
    logprobs: int | None = _option(
        None, "Report each token's log-probability, and this many top ones.", has_flag=False, ge=0, le=INT_MAX
    )

    # Only a dialect sets these.
    keep_stop: bool = False  # the text ends with the stop string, not before it
    best_first: bool = False  # order the choices by log-probability even if none is dropped

    @property
    def greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1 or self.top_p == 0

    @property
    def filtered(self) -> bool:
        """Whether any filter is on."""
        return any(max(getattr(self, name), 0) != OPTIONS[name].default for name in FILTERS)

    @property
    def num_candidates(self) -> int:
        """The sequences that are generated for each prompt."""
        return self.best_of or self.n

    @property
    def ranked(self) -> bool:
        return self.best_first or self.num_candidates > self.n


class Option(NamedTuple):
    type: Any
    default: Any
    help: str
    bounds: dict[str, Any]
    is_filter: bool  # it drops unlikely tokens, and so is a column of the kernels' input
    has_flag: bool


OPTIONS = {f.name: Option(f.type, f.default, **f.metadata) for f in fields(SamplingParams) if f.metadata}
FILTERS = tuple(name for name, option in OPTIONS.items() if option.is_filter)
