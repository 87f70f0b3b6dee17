"""One of transformers' text pipelines, with its inputs checked first and its results made plain JSON."""

import json
import math
from typing import Any, NamedTuple

import numpy as np
import transformers
from transformers.pipelines import check_task

from gpt2_serve.errors import ContextLengthExceeded, InvalidRequest, ServeError, StartupError, quote
from gpt2_serve.flows.forward import Input
from gpt2_serve.services.hosted.pretrained import load_pretrained, most_tokens, place
from gpt2_serve.services.hosted.runner import Row


class Checked(NamedTuple):
    input: Input
    entries: int  # about how many values its result holds


class Task:
    def __init__(self, task: str, source: str | None, on_gpu: bool = False) -> None:
        _, about, _ = check_task(task)
        source, revision = (source, None) if source else about["default"]["model"]
        # Feature extraction returns the tokens' states, and so does not read the pooler.
        unused = "pooler." if task == "feature-extraction" else None
        pretrained = load_pretrained(source, revision, about["pt"][0], may_lack=unused)
        self._task, self._encoder = task, pretrained.encoder
        self._max_tokens = most_tokens(pretrained)
        self._mask, self._mask_id = pretrained.tokenizer.mask_token, pretrained.tokenizer.mask_token_id
        if task == "fill-mask" and self._mask is None:
            raise StartupError(f"the tokenizer of {source!r} has no mask token")

        runner = place(pretrained, on_gpu)
        self.turn_tokens = runner.turn_tokens
        self.batches = runner.batches and pretrained.tokenizer.pad_token is not None  # asked for, but unused
        self._pipeline = transformers.pipeline(
            task, model=pretrained.model, tokenizer=pretrained.tokenizer, device=runner.device
        )
        config = pretrained.model.config
        self._width: int = config.get_text_config().hidden_size
        self.config: dict[str, Any] = json.loads(config.to_json_string(use_diff=False))
        self.config.pop("_name_or_path", None)  # a path on the server

    def row(self, given: Input, place: int) -> Row:
        """Refuses what the pipeline would fail on, or cut without a word. Any thread may call this."""
        texts = (
            (given,) if isinstance(given, str) else (given["text"], *filter(None, [given.get("text_pair")]))
        )
        (encoding,) = self._encoder.encode_batch_fast([texts if len(texts) > 1 else texts[0]])
        count = len(encoding)
        if count > self._max_tokens:
            raise ContextLengthExceeded(
                f"The model reads {self._max_tokens} tokens, but inputs[{place}] has {count}: "
                f"{quote(given)}.",
                "inputs",
            )
        if not count:
            raise InvalidRequest(f"inputs[{place}] has no tokens.", "inputs")
        per_token = self._width if self._task == "feature-extraction" else 1
        if self._task == "fill-mask":  # each guess at each mask repeats the text
            per_token = encoding.ids.count(self._mask_id)
            if not per_token:
                raise InvalidRequest(
                    f"inputs[{place}] has no {self._mask} to fill: {quote(given)}.", "inputs"
                )
        entries = 1 if self._task == "text-classification" else count * per_token
        return Row(place, count, Checked(given, entries))

    def run(self, rows: list[Row]) -> list[Any]:
        results = self._pipeline([row.content.input for row in rows], batch_size=len(rows))
        if self._task == "feature-extraction":  # already lists of floats, and millions of them
            return list(results)
        return [_plain(results)] if self._task == "fill-mask" and len(rows) == 1 else _plain(results)

    def failure(self, row: Row, error: Exception) -> ServeError:
        return InvalidRequest(
            f"The {self._task} pipeline failed on inputs[{row.place}]: "
            f"{type(error).__name__}: {quote(str(error))}.",
            "inputs",
        )


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.generic | np.ndarray):
        return _plain(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        raise FloatingPointError("a score is not finite")
    return value
