"""Says, for each task that reads texts, which parameters suit the model and what an input costs."""

import importlib.util
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gpt2_serve.errors import ContextLengthExceeded, InvalidRequest, StartupError, over_limit, quote, refuse
from gpt2_serve.services.hosted.runner import TokenizedInput
from gpt2_serve.services.hosted.task import Call, Cost, Features, ManyRowPipeline, Row, TaskPipeline, plain
from gpt2_serve.services.hosted.torch_state import one_thread

DEFAULT_GUESSES = 5  # of fill-mask
LONGEST_TOKEN = 16  # characters, on average over any natural text


class _OneRowPipeline(TaskPipeline):
    """A task that passes a request's options to its tokenizer."""

    def _length_faults(self, options: Mapping[str, Any]) -> list[InvalidRequest]:
        added = self._counter.num_special_tokens_to_add(False) * options.get("add_special_tokens", True)
        if options.get("max_length", math.inf) > added:
            return []
        message = f"max_length ({options['max_length']}) must be above the {added} special tokens of a text."
        return [InvalidRequest(message, "max_length")]

    def _with_cut(self, call: Call, options: Mapping[str, Any]) -> Call:
        cut_to = options.get("max_length", self._max_tokens) if options.get("truncation") else None
        return replace(call, cut_to=cut_to)

    def _ids(self, text: str | tuple[str, str], options: Mapping[str, Any]) -> list[int]:
        special = options.get("add_special_tokens", True)
        return list(self._counter.encode_batch_fast([text], add_special_tokens=special)[0].ids)


class TextClassification(_OneRowPipeline):
    how_to_fit = "Set truncation to cut it."

    def prepare(self, parameters: Mapping[str, Any]) -> Call:
        refuse(self._length_faults(parameters))
        return self._with_cut(super().prepare(parameters), parameters)

    def measure(self, given: Any, index: int, call: Call) -> TokenizedInput:
        text = given if isinstance(given, str) else given["text"]
        if not isinstance(given, str) and given.get("text_pair"):
            text = text, given["text_pair"]
            if call.cut_to and call.cut_to <= (added := self._counter.num_special_tokens_to_add(True)):
                raise InvalidRequest(
                    f"max_length ({call.cut_to}) must be above the {added} special tokens of a pair.",
                    "max_length",
                )
        count = self._kept(len(self._ids(text, call.preprocess)), given, index, call)
        labels = min(call.postprocess.get("top_k", 1), self._model.config.num_labels)
        return TokenizedInput(index, count, Cost(labels))


class FeatureExtraction(_OneRowPipeline):
    needs_pooler = False  # it returns the tokens' states
    how_to_fit = "Set truncation to cut it."

    def prepare(self, parameters: Mapping[str, Any]) -> Call:
        options = dict(parameters.get("tokenize_kwargs", {}))
        if "truncation" in parameters:
            options["truncation"] = parameters["truncation"]
        refuse(self._length_faults(options))
        return self._with_cut(Call(options, {}, {}), options)

    def measure(self, given: Any, index: int, call: Call) -> TokenizedInput:
        count = self._kept(len(self._ids(given, call.preprocess)), given, index, call)
        return TokenizedInput(index, count, Cost(count * self._model.config.get_text_config().hidden_size))

    def _output(self, row: Row, values: torch.Tensor) -> Any:
        return values.tolist()


class FillMask(_OneRowPipeline):
    how_to_fit = "Set truncation in tokenizer_kwargs to cut it."

    def _set_up_tokenizer(self, source: str, tokenizer: Any) -> Any:
        if tokenizer.mask_token is None:
            raise StartupError(f"the tokenizer of {source!r} has no mask token")
        self._mask, self._mask_id = tokenizer.mask_token, tokenizer.mask_token_id
        return super()._set_up_tokenizer(source, tokenizer)

    def prepare(self, parameters: Mapping[str, Any]) -> Call:
        """Finds the targets' ids here, since the pipeline would log the users' texts."""
        options, top_k = parameters.get("tokenizer_kwargs", {}), parameters.get("top_k", DEFAULT_GUESSES)
        ids = {target: self._first_id(target) for target in parameters.get("targets", ())}
        faults = self._length_faults(options) + [
            InvalidRequest(f"targets has {quote(target)}, which has no tokens.", "targets")
            for target, found in ids.items()
            if found is None
        ]
        postprocess: dict[str, Any] = {"top_k": top_k}
        if ids:
            targets = list(set(ids.values()))
            postprocess = {"top_k": min(top_k, len(targets)), "target_ids": np.array(targets)}
        elif fault := over_limit("top_k", top_k, self._model.config.get_text_config().vocab_size, "top_k"):
            faults.append(fault)
        refuse(faults)
        return self._with_cut(Call({"tokenizer_kwargs": options}, {}, postprocess), options)

    def _first_id(self, target: str) -> int | None:
        found: int | None = self._counter.token_to_id(target)
        return next(iter(self._ids(target, {"add_special_tokens": False})), None) if found is None else found

    def measure(self, given: Any, index: int, call: Call) -> TokenizedInput:
        ids = self._ids(given, call.preprocess["tokenizer_kwargs"])
        count, masks = self._kept(len(ids), given, index, call), ids.count(self._mask_id)
        if not masks:
            raise InvalidRequest(f"inputs[{index}] has no {self._mask} to fill: {quote(given)}.", "inputs")
        # Each guess at each mask repeats the text. The default's five count as one.
        repeats = min(masks, count) * (1 + max(call.postprocess["top_k"] - DEFAULT_GUESSES, 0))
        return TokenizedInput(index, count, Cost(count * repeats))


class TokenClassification(ManyRowPipeline):
    how_to_fit = "Set stride to read it in windows."

    def prepare(self, parameters: Mapping[str, Any]) -> Call:
        room = self._max_tokens - self._counter.num_special_tokens_to_add(False)
        if fault := over_limit("stride", parameters.get("stride", 0), room - 1, "stride"):
            raise fault
        return super().prepare(parameters)

    def measure(self, given: Any, index: int, call: Call) -> TokenizedInput:
        count = len(self._counter.encode_batch_fast([given], is_pretokenized=isinstance(given, list))[0])
        windowing = call.preprocess.get("tokenizer_params")
        if windowing is None or count <= self._max_tokens:
            return TokenizedInput(index, self._kept(count, given, index, call), Cost(count))
        repeated = self._counter.num_special_tokens_to_add(False) + windowing["stride"]
        later_windows = math.ceil((count - self._max_tokens) / (self._max_tokens - repeated))
        count += later_windows * repeated
        return TokenizedInput(index, count, Cost(count, 1 + later_windows))


class ZeroShotClassification(ManyRowPipeline):
    how_to_fit = "That counts the longest hypothesis. Set truncation to cut the text."

    def prepare(self, parameters: Mapping[str, Any]) -> Call:
        template = parameters.get("hypothesis_template", "This example is {}.")
        labels, added = parameters["candidate_labels"], self._counter.num_special_tokens_to_add(True)
        encoded = self._counter.encode_batch_fast(
            list(map(template.format, labels)), add_special_tokens=False
        )
        lengths = tuple(len(hypothesis) + added for hypothesis in encoded)
        if (longest := max(lengths)) >= self._max_tokens:
            raise ContextLengthExceeded(
                f"The model reads {self._max_tokens} tokens, but hypothesis_template takes {longest} with "
                f"candidate_labels[{lengths.index(longest)}], which leaves none for a text.",
                "candidate_labels",
            )
        cut_to = self._max_tokens if parameters.get("truncation") else None
        return replace(super().prepare(parameters), cut_to=cut_to, hypotheses=lengths)

    def measure(self, given: Any, index: int, call: Call) -> TokenizedInput:
        """Counts a long text whole even if it is cut, since it is tokenized again for each label."""
        if not given:
            raise InvalidRequest(f"inputs[{index}] is empty.", "inputs")
        count = len(self._counter.encode_batch_fast([given], add_special_tokens=False)[0])
        self._kept(count + max(call.hypotheses), given, index, call)
        labels = len(call.hypotheses)
        # A text of spaces has no tokens, but takes as long to tokenize.
        work = max(count, len(given) // LONGEST_TOKEN)
        return TokenizedInput(index, work * labels + sum(call.hypotheses), Cost(2 * labels, labels))


class TableQuestionAnswering(TaskPipeline):
    """Answers questions about tables with TAPAS. A table and all its queries are one forward pass."""

    how_to_fit = "Set truncation to cut its cells and drop its last rows."

    def __init__(self, task: str, source: str, revision: str | None, on_gpu: bool | str = False) -> None:
        if importlib.util.find_spec("pandas") is None:
            raise StartupError("transformers reads tables with pandas: pip install pandas")
        super().__init__(task, source, revision, on_gpu)
        self.can_batch = False

    def _set_up_tokenizer(self, source: str, tokenizer: Any) -> None:
        """TAPAS has no fast tokenizer, so each thread counts with its own."""

    def prepare(self, parameters: Mapping[str, Any]) -> Call:
        cuts = bool(parameters.get("truncation"))
        call = super().prepare(
            {**parameters, "truncation": "drop_rows_to_fit" if cuts else "do_not_truncate"}
        )
        return replace(call, cut_to=self._max_tokens if cuts else None)

    def measure(self, given: Any, index: int, call: Call) -> TokenizedInput:
        """Counts a large table whole even if it is cut, since all of it is read for each query."""
        tokenize, table = self._pipeline.tokenizer.tokenize, self._parsed(given)["table"]
        count = sum(len(tokenize(cell)) for cell in (*table.columns, *table.to_numpy().flat))
        queries = [given["query"]] if isinstance(given["query"], str) else given["query"]
        count += 2 + max(len(tokenize(query)) for query in queries)
        self._kept(count, given, index, call)
        return TokenizedInput(index, count * len(queries), Cost(table.size * len(queries)))

    def _parsed(self, given: Any) -> Any:
        """Returns a copy of an input, with a DataFrame as its table."""
        return self._original._args_parser(dict(given))[0]

    def _preprocess(self, given: Any, call: Call) -> list[Features]:
        (features,) = super()._preprocess(self._parsed(given), call)
        sizes = self._model.config.type_vocab_sizes
        if (features["token_type_ids"] >= torch.tensor(sizes)).any():  # which would break a GPU
            raise InvalidRequest(
                f"The model numbers at most {sizes[1] - 1} columns and {sizes[2] - 1} rows, "
                "but a table in inputs has more.",
                "inputs",
            )
        return [features]

    @one_thread()
    def run(self, inputs: list[TokenizedInput]) -> list[Any]:
        (row,) = (item.content for item in inputs)
        outputs = self._pipeline.forward(dict(row.features), **row.call.forward)
        return [plain(self._pipeline.postprocess(outputs))]


PIPELINES: dict[str, type[TaskPipeline]] = {
    "text-classification": TextClassification,
    "token-classification": TokenClassification,
    "zero-shot-classification": ZeroShotClassification,
    "fill-mask": FillMask,
    "feature-extraction": FeatureExtraction,
    "table-question-answering": TableQuestionAnswering,
}
