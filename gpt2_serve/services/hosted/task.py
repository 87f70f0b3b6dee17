"""Runs one of transformers' text pipelines, with its inputs checked first and its results as plain JSON."""

import json
import math
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from transformers.pipelines import check_task

from gpt2_serve.errors import ContextLengthExceeded, InvalidRequest, ServeError, StartupError, quote
from gpt2_serve.flows.forward import Input
from gpt2_serve.services.hosted import pretrained
from gpt2_serve.services.hosted.runner import TokenizedInput
from gpt2_serve.services.hosted.torch_state import one_thread, quiet_loading


class PipelineInput(NamedTuple):
    input: Input
    entries: int  # about how many values its result holds


class TaskPipeline:
    def __init__(self, task: str, source: str | None, on_gpu: bool | str = False) -> None:
        _, about, _ = check_task(task)
        source, revision = (source, None) if source else about["default"]["model"]
        folder, _ = pretrained.fetch_model(source, revision)
        with quiet_loading():
            model, report = about["pt"][0].from_pretrained(
                folder, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        # Feature extraction returns the tokens' states, and so does not read the pooler.
        pretrained.check_weights(source, model, report["missing_keys"], task != "feature-extraction")
        self._task, self._tokenizer = task, pretrained.thread_safe_tokenizer(source, tokenizer)
        self._max_tokens = pretrained.max_input_tokens(model, tokenizer)
        self._mask, self._mask_id = tokenizer.mask_token, tokenizer.mask_token_id
        if task == "fill-mask" and self._mask is None:
            raise StartupError(f"the tokenizer of {source!r} has no mask token")

        self._placement = pretrained.Placement(model, self._tokenizer, on_gpu)
        self.chunk_tokens = self._placement.chunk_tokens
        # A pipeline asks for a padding token before it batches, even texts of one length.
        self.can_batch = self._placement.can_batch and tokenizer.pad_token is not None
        # Padding on the left would move every token's position.
        self.max_padding = self._placement.max_padding if tokenizer.padding_side == "right" else 0
        with quiet_loading():
            self._pipeline = transformers.pipeline(
                task, model=model, tokenizer=tokenizer, device=self._placement.device
            )
        config = model.config
        self._width: int = config.get_text_config().hidden_size
        self.config: dict[str, Any] = json.loads(config.to_json_string(use_diff=False))
        self.config.pop("_name_or_path", None)  # a path on the server

    def tokenize(self, given: Input, index: int) -> TokenizedInput:
        """Counts an input's tokens, and refuses what would fail or be truncated. Any thread may call it."""
        texts = (
            (given,) if isinstance(given, str) else (given["text"], *filter(None, [given.get("text_pair")]))
        )
        (encoding,) = self._tokenizer.encode_batch_fast([texts if len(texts) > 1 else texts[0]])
        count = len(encoding)
        if count > self._max_tokens:
            raise ContextLengthExceeded(
                f"The model reads {self._max_tokens} tokens, but inputs[{index}] has {count}: "
                f"{quote(given)}.",
                "inputs",
            )
        if not count:
            raise InvalidRequest(f"inputs[{index}] has no tokens.", "inputs")
        per_token = self._width if self._task == "feature-extraction" else 1
        if self._task == "fill-mask":  # each guess at each mask repeats the text
            per_token = encoding.ids.count(self._mask_id)
            if not per_token:
                raise InvalidRequest(
                    f"inputs[{index}] has no {self._mask} to fill: {quote(given)}.", "inputs"
                )
        entries = 1 if self._task == "text-classification" else count * per_token
        return TokenizedInput(index, count, PipelineInput(given, entries))

    @one_thread()
    def run(self, inputs: list[TokenizedInput]) -> list[Any]:
        """Runs inputs in one forward pass."""
        results = self._pipeline([item.content.input for item in inputs], batch_size=len(inputs))
        if self._task == "feature-extraction":  # already lists of floats, and millions of them
            if not self.max_padding:  # some other kinds of model give one vector a text
                return list(results)
            return [[states[: item.num_tokens]] for (states,), item in zip(results, inputs, strict=True)]
        return [_plain(results)] if self._task == "fill-mask" and len(inputs) == 1 else _plain(results)

    def failure(self, item: TokenizedInput, error: Exception) -> ServeError:
        return InvalidRequest(
            f"The {self._task} pipeline failed on inputs[{item.index}]: "
            f"{type(error).__name__}: {quote(str(error))}.",
            "inputs",
        )

    def close(self) -> None:
        self._placement.close()


def _plain(value: Any) -> Any:
    """Replaces NumPy's values by Python's, and refuses those that JSON cannot hold."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.generic | np.ndarray):
        return _plain(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        raise FloatingPointError("a score is not finite")
    return value
