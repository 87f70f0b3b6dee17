"""Declares the `parameters` that /forward allows for each task of the Pipeline, by transformers' names."""

from string import Formatter
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationInfo,
    field_validator,
    model_validator,
)

from gpt2_serve.core.fields import Body
from gpt2_serve.sampling_params import INT_MAX

MAX_LABELS = 1000  # in candidate_labels or ignore_labels
MAX_TARGETS = 10_000
MAX_LABEL_LENGTH = 1000  # in characters: of a label, a target, a template or a delimiter

Count = Annotated[int, Field(ge=1, le=INT_MAX)]


def _one_of(*choices: str | bool, meaning: dict[str | bool, str | bool] | None = None) -> Any:
    """Validates a choice, and replaces any that has a simpler name."""

    def check(value: Any) -> Any:
        if not isinstance(value, str | bool) or value not in choices:
            names = (repr(each).lower() for each in choices)
            raise ValueError(f"should be one of {', '.join(names)}")
        return (meaning or {}).get(value, value)

    return PlainValidator(check, json_schema_input_type=Literal[choices])


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _labels(most: int, least: int = 1) -> Any:
    """Validates a list of short texts. A text alone is a list of one."""

    def check(value: Any) -> list[str]:
        labels = [value] if isinstance(value, str) else value
        if not isinstance(labels, list) or not all(isinstance(label, str) for label in labels):
            raise ValueError("should be a text, or a list of texts")
        if not least <= len(labels) <= most:
            raise ValueError(f"should have {least} to {most} entries, and not {len(labels)}")
        if any(len(label) > MAX_LABEL_LENGTH for label in labels):
            raise ValueError(f"should have at most {MAX_LABEL_LENGTH} characters in each entry")
        return labels

    return PlainValidator(check, json_schema_input_type=str | list[str])


def _split_at_commas(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _template(template: str) -> str:
    """The pipeline calls `str.format`, whose other fields could read attributes or fill the memory."""
    try:
        fields = [parts[1:] for parts in Formatter().parse(template) if parts[1] is not None]
    except ValueError:
        fields = []
    if fields not in ([("", "", None)], [("0", "", None)]):
        raise ValueError("should have one {} for the label, and any other brace doubled")
    return template


_UNCUT: dict[str | bool, str | bool] = {"do_not_truncate": False}
TruncationOption = Annotated[
    Any, _one_of(True, False, "longest_first", "only_first", "only_second", "do_not_truncate", meaning=_UNCUT)
]
Padding = Annotated[
    Any,
    _one_of(True, False, "longest", "do_not_pad", meaning={"do_not_pad": False}),
    Field(exclude=True, description="It changes nothing: each text's result is its own."),
]


class Parameters(Body):
    field_advice: ClassVar[dict[str, str]] = {"num_workers": "Leave it out: the server has its own threads."}

    batch_size: Count | None = Field(
        None, exclude=True, description="It changes nothing: the server batches."
    )


class TokenizerOptions(Body):
    padding: Padding = False
    truncation: TruncationOption = Field(False, description="Cut a long text, where it would be refused.")
    max_length: Count | None = Field(None, description="Cut a text to this many tokens.")
    add_special_tokens: bool = True

    @model_validator(mode="before")
    @classmethod
    def _cut_by_length(cls, fields: Any) -> Any:
        """In transformers, `max_length` alone turns truncation on."""
        if not isinstance(fields, dict) or fields.get("truncation") is not None or fields.get("padding"):
            return fields
        return fields if fields.get("max_length") is None else fields | {"truncation": True}

    @field_validator("max_length")
    @classmethod
    def _has_an_effect(cls, length: int, info: ValidationInfo) -> int:
        if info.data.get("truncation") is False:
            raise ValueError("should go with truncation set to true, or be left out")
        return length


class TextClassificationParameters(TokenizerOptions, Parameters):
    field_advice: ClassVar[dict[str, str]] = Parameters.field_advice | {
        "return_all_scores": "Set top_k to null. The labels then come in order of score, and not of id."
    }

    top_k: Count | None = Field(None, description="Give a list of this many labels. Null gives all.")
    function_to_apply: Annotated[Literal["sigmoid", "softmax", "none"] | None, BeforeValidator(_lower)] = (
        Field(None, description="'none' gives raw scores, such as a reward model's.")
    )

    @model_validator(mode="before")
    @classmethod
    def _null_is_all(cls, fields: Any) -> Any:
        asks_for_all = isinstance(fields, dict) and fields.get("top_k", 1) is None
        return fields | {"top_k": INT_MAX} if asks_for_all else fields


class TokenClassificationParameters(Parameters):
    field_advice: ClassVar[dict[str, str]] = Parameters.field_advice | {
        "grouped_entities": "Set aggregation_strategy to 'simple'.",
        "ignore_subwords": "Set aggregation_strategy to 'first'.",
        **dict.fromkeys(("truncation", "max_length"), "Use stride to read a long text."),
        "offset_mapping": "Leave it out: the tokenizer gives the offsets.",
    }

    aggregation_strategy: Annotated[
        Literal["none", "simple", "first", "average", "max"] | None, BeforeValidator(_lower)
    ] = Field(None, description="How tokens are joined into entities.")
    ignore_labels: Annotated[Any, _labels(MAX_LABELS, least=0)] = Field(None, description="['O'] by default.")
    stride: int | None = Field(
        None, ge=0, le=INT_MAX, description="Read a long text in windows that overlap by this many tokens."
    )
    is_split_into_words: bool = Field(False, description="Each input is a list of words.")
    delimiter: str | None = Field(
        None, max_length=MAX_LABEL_LENGTH, description="What lies between those words: a space by default."
    )

    @field_validator("stride")
    @classmethod
    def _aggregates(cls, stride: int, info: ValidationInfo) -> int:
        if info.data.get("aggregation_strategy") == "none":
            raise ValueError("should go with an aggregation_strategy other than 'none'")
        return stride

    @field_validator("delimiter")
    @classmethod
    def _joins_words(cls, delimiter: str, info: ValidationInfo) -> str:
        if info.data.get("is_split_into_words") is False:
            raise ValueError("should go with is_split_into_words, or be left out")
        return delimiter


class ZeroShotClassificationParameters(Parameters):
    field_advice: ClassVar[dict[str, str]] = Parameters.field_advice | {
        "multi_class": "Use multi_label.",
        "labels": "Use candidate_labels.",
    }

    candidate_labels: Annotated[list[str], _labels(MAX_LABELS), BeforeValidator(_split_at_commas)] = Field(
        description="A list, or a text with commas between them."
    )
    hypothesis_template: Annotated[str, Field(max_length=MAX_LABEL_LENGTH), AfterValidator(_template)] = (
        "This example is {}."
    )
    multi_label: bool = Field(False, description="Score each label on its own.")
    truncation: Annotated[Any, _one_of(True, False, "only_first", "do_not_truncate", meaning=_UNCUT)] = Field(
        False, description="Cut a long text, where it would be refused."
    )


class FillMaskParameters(Parameters):
    field_advice: ClassVar[dict[str, str]] = Parameters.field_advice | dict.fromkeys(
        TokenizerOptions.model_fields, "Put it in tokenizer_kwargs."
    )

    top_k: Count = Field(5, description="The number of guesses for each mask.")
    targets: Annotated[Any, _labels(MAX_TARGETS)] = Field(None, description="Guess only among these tokens.")
    tokenizer_kwargs: TokenizerOptions | None = None


class FeatureExtractionParameters(Parameters):
    field_advice: ClassVar[dict[str, str]] = (
        Parameters.field_advice
        | dict.fromkeys(TokenizerOptions.model_fields, "Put it in tokenize_kwargs.")
        | {"return_tensors": "Leave it out: JSON has lists alone."}
    )

    tokenize_kwargs: TokenizerOptions | None = None
    truncation: TruncationOption = Field(False, description="Cut a long text, where it would be refused.")

    @field_validator("truncation")
    @classmethod
    def _agrees(cls, truncation: Any, info: ValidationInfo) -> Any:
        inner = info.data.get("tokenize_kwargs")
        if inner and "truncation" in inner.model_fields_set and inner.truncation != truncation:
            raise ValueError("should agree with tokenize_kwargs, or be left out")
        return truncation


class TableQuestionAnsweringParameters(Parameters):
    field_advice: ClassVar[dict[str, str]] = Parameters.field_advice | dict.fromkeys(
        ("table", "query"), "Put it in inputs."
    )

    sequential: bool = Field(False, description="Each query follows on from the last one's answer.")
    padding: Padding = True
    truncation: Annotated[
        Any, _one_of(True, False, "drop_rows_to_fit", "do_not_truncate", meaning=_UNCUT)
    ] = Field(False, description="Cut a large table, where it would be refused.")


PARAMETERS: dict[str, type[Parameters]] = {
    "text-classification": TextClassificationParameters,
    "token-classification": TokenClassificationParameters,
    "zero-shot-classification": ZeroShotClassificationParameters,
    "fill-mask": FillMaskParameters,
    "feature-extraction": FeatureExtractionParameters,
    "table-question-answering": TableQuestionAnsweringParameters,
}
