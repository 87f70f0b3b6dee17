"""Runs one of transformers' text pipelines, with its inputs checked first and its results as plain JSON.

The pipeline's own `preprocess` and `postprocess` run with each request's parameters. The forward pass between
them takes none, so rows of any requests can share it.
"""

import copy
import inspect
import json
import math
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers.pipelines import check_task

from gpt2_serve.errors import ContextLengthExceeded, InvalidRequest, ServeError, quote
from gpt2_serve.messages import Input
from gpt2_serve.models.file_versions import FileVersions
from gpt2_serve.services.hosted import pretrained
from gpt2_serve.services.hosted.runner import TokenizedInput
from gpt2_serve.services.hosted.torch_state import one_thread, quiet_loading

Features = dict[str, Any]  # what `preprocess` gives for one row: tensors of [1, tokens], and notes


@dataclass(frozen=True)
class Call:
    """One request's parameters, as the pipeline's three steps take them."""

    preprocess: dict[str, Any]
    forward: dict[str, Any]
    postprocess: dict[str, Any]
    cut_to: int | None = None  # the tokens that a longer input keeps. With None, it is refused
    hypotheses: tuple[int, ...] = ()  # the tokens that each candidate label adds to a text


class Cost(NamedTuple):
    entries: int  # about how many values an input's result holds
    rows: int = 1


class Row(NamedTuple):
    """A row of a forward pass: an input, one of its windows, or an input with one candidate label."""

    input_index: int
    num_tokens: int
    features: Features
    call: Call


class TaskPipeline:
    """What the tasks share. `run` is for the model's thread, and any thread may call the other steps."""

    needs_pooler = True
    how_to_fit = ""  # the advice for an input that is too long

    def __init__(self, task: str, source: str, revision: str | None, on_gpu: bool | str = False) -> None:
        folder, files = pretrained.fetch_model(source, revision)
        with quiet_loading(), FileVersions(files).unchanged():
            model, report = check_task(task)[1]["pt"][0].from_pretrained(
                folder, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
            for tensor in (*model.parameters(), *model.buffers()):
                tensor.data = tensor.data.clone()  # they are mapped from their file, and would change with it
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        pretrained.check_weights(source, model, report["missing_keys"], self.needs_pooler)
        self._task, self._model = task, model
        self._max_tokens = tokenizer.model_max_length = pretrained.max_input_tokens(model, tokenizer)
        tokenizer.padding_side = "right"  # on the left, it would move every token's position
        self._counter = self._set_up_tokenizer(source, tokenizer)
        self._long_inputs = pretrained.LongInputs(self._counter)

        self._placement = pretrained.ModelDevice(model, self._counter, on_gpu)
        self.chunk_tokens, self.max_padding = self._placement.chunk_tokens, self._placement.max_padding
        # A decoder finds each row's last token by the padding id, and with none takes one row at a time.
        self._pad_id = getattr(model.config, "pad_token_id", None)
        self.can_batch = self._placement.can_batch and self._pad_id is not None
        self._options = (
            {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
        )
        with quiet_loading():
            self._original = transformers.pipeline(
                task, model=model, tokenizer=tokenizer, device=self._placement.device
            )
        self._copies = threading.local()
        self.config: dict[str, Any] = json.loads(model.config.to_json_string(use_diff=False))
        self.config.pop("_name_or_path", None)  # a path on the server

    def _set_up_tokenizer(self, source: str, tokenizer: Any) -> Any:
        """Checks that the tokenizer suits the task. Returns a copy with which any thread may count tokens."""
        return pretrained.thread_safe_tokenizer(source, tokenizer)

    @property
    def _pipeline(self) -> Any:
        """The calling thread's own copy, since each call of a tokenizer changes its settings."""
        if not hasattr(self._copies, "pipeline"):
            pipeline = copy.copy(self._original)
            pipeline.tokenizer = copy.deepcopy(pipeline.tokenizer)
            self._copies.pipeline = pipeline
        return self._copies.pipeline

    def prepare(self, parameters: Mapping[str, Any]) -> Call:
        """Checks a request's parameters against the model, and shares them out among the steps."""
        return Call(*self._original._sanitize_parameters(**copy.deepcopy(dict(parameters))))

    def measure(self, given: Any, index: int, call: Call) -> TokenizedInput:
        """Counts an input's tokens, and refuses one that is too long. The content is its `Cost`."""
        raise NotImplementedError

    def check_length(self, given: Input, index: int, call: Call) -> None:
        """Refuses a text that is far too long, before it is measured."""
        if call.cut_to or call.preprocess.get("tokenizer_params"):  # it is cut, or read in windows
            return
        for text in given.values() if isinstance(given, dict) else [given]:
            if isinstance(text, str) and (fewest := self._long_inputs.fewest_tokens(text, self._max_tokens)):
                self._kept(fewest, given, index, call)

    def _kept(self, count: int, given: Input, index: int, call: Call) -> int:
        """Returns how many of an input's tokens the model will read."""
        kept = min(count, call.cut_to or count)
        if kept > self._max_tokens:
            fix = f"Lower max_length to {self._max_tokens}." if call.cut_to else self.how_to_fit
            raise ContextLengthExceeded(
                f"The model reads {self._max_tokens} tokens, but inputs[{index}] has {kept}: "
                f"{quote(given)}. {fix}",
                "inputs",
            )
        if not kept:
            raise InvalidRequest(f"inputs[{index}] has no tokens.", "inputs")
        return kept

    def rows(self, given: Input, index: int, call: Call) -> list[Row]:
        """Tokenizes an input that has been measured."""
        with self._blaming(index):
            found = self._preprocess(given, call)
        for features in found:  # a tokenizer may leave a text uncut, and on a GPU that would break the device
            self._kept(features["input_ids"].shape[1], given, index, Call({}, {}, {}))
        return [Row(index, features["input_ids"].numel(), features, call) for features in found]

    def _preprocess(self, given: Any, call: Call) -> list[Features]:
        return [dict(self._pipeline.preprocess(given, **call.preprocess))]

    @one_thread()
    @torch.no_grad()
    def run(self, inputs: list[TokenizedInput]) -> list[Any]:
        """Runs rows in one forward pass."""
        rows: list[Row] = [item.content for item in inputs]
        batch = {
            name: pad_sequence(
                [row.features[name][0] for row in rows],
                batch_first=True,
                padding_value=(self._pad_id or 0) if name == "input_ids" else 0,
            ).to(self._placement.device)
            for name in self._original.tokenizer.model_input_names
            if name in rows[0].features
        }
        values = self._model(**batch, **self._options)[0].cpu()
        is_padded = values.ndim == 3 and any(row.num_tokens != rows[0].num_tokens for row in rows)
        return [
            self._output(row, values[None, i, : row.num_tokens] if is_padded else values[None, i])
            for i, row in enumerate(rows)
        ]

    def _output(self, row: Row, values: torch.Tensor) -> Any:
        """Returns what is kept of a row's logits or states, until its request's other rows have run."""
        return plain(self._pipeline.postprocess(row.features | {"logits": values}, **row.call.postprocess))

    def result(self, outputs: list[Any], index: int, call: Call) -> Any:
        """Returns an input's result, from the outputs of its rows."""
        return outputs[0]

    @contextmanager
    def _blaming(self, index: int) -> Iterator[None]:
        try:
            yield
        except ServeError:
            raise
        except Exception as error:  # transformers raises every kind
            raise self._failed(index, error) from None

    def failure(self, item: TokenizedInput, error: Exception) -> ServeError:
        return self._failed(item.content.input_index, error)

    def _failed(self, index: int, error: Exception) -> ServeError:
        return InvalidRequest(
            f"The {self._task} pipeline failed on inputs[{index}]: "
            f"{type(error).__name__}: {quote(str(error))}.",
            "inputs",
        )

    def close(self) -> None:
        self._placement.close()


class ManyRowPipeline(TaskPipeline):
    """A task whose input may take several rows, which need not share a forward pass."""

    def _set_up_tokenizer(self, source: str, tokenizer: Any) -> Any:
        counter = super()._set_up_tokenizer(source, tokenizer)
        if tokenizer.pad_token is None:  # these pipelines ask for one, but the model never sees it
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
        return counter

    def _preprocess(self, given: Any, call: Call) -> list[Features]:
        """Takes the padding off a last window: a mask would change its neighbours' last bits."""
        rows = []
        for features in self._pipeline.preprocess(given, **copy.deepcopy(call.preprocess)):
            length = int(features["attention_mask"].sum()) if "attention_mask" in features else None
            rows.append({k: v[:, :length] if torch.is_tensor(v) else v for k, v in features.items()})
        return rows

    def _output(self, row: Row, values: torch.Tensor) -> Any:
        return row.features | {"logits": values.clone()}

    def result(self, outputs: list[Any], index: int, call: Call) -> Any:
        with self._blaming(index):
            return plain(self._pipeline.postprocess(outputs, **call.postprocess))


def plain(value: Any) -> Any:
    """Replaces NumPy's values by Python's, and refuses those that JSON cannot hold."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, np.generic | np.ndarray):
        return plain(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        raise FloatingPointError("a score is not finite")
    return value
