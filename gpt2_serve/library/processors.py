"""Runs transformers' logits processors, and its `prefix_allowed_tokens_fn`, on one sequence at a time."""

import copy
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import copy_context
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from gpt2_serve.core.embed import Floats
from gpt2_serve.core.inputs import Unpadded
from gpt2_serve.errors import InvalidRequest, quote

OPTIONS = ("logits_processor", "prefix_allowed_tokens_fn")
_FOLLOWING_ONE_TEXT = (
    "SynthIDTextWatermarkLogitsProcessor",
    "UnbatchedClassifierFreeGuidanceLogitsProcessor",
)

Step = Callable[[Any, Any], Any]  # from ids and scores to scores

# By the id of a processor. Calls may share one, and few are thread-safe: the watermark reseeds one generator.
_LOCKS: WeakValueDictionary[int, Any] = WeakValueDictionary()
_MAKING_LOCKS = threading.Lock()


class Processors:
    """The processors that a call gives to a prompt."""

    def __init__(self, logits_processor: Any = None, prefix_allowed_tokens_fn: Any = None) -> None:
        given = (
            [logits_processor]
            if callable(logits_processor) and not isinstance(logits_processor, list)
            else logits_processor
        )
        if given is not None and not (isinstance(given, list | tuple) and all(map(callable, given))):
            raise InvalidRequest(
                f"{OPTIONS[0]} should be a list of functions, but is {quote(given)}.", OPTIONS[0]
            )
        self._own, self._allowed = list(given or ()), prefix_allowed_tokens_fn
        if not (self._allowed is None or callable(self._allowed)):
            raise InvalidRequest(
                f"{OPTIONS[1]} should be a function, but is {quote(self._allowed)}.", OPTIONS[1]
            )

    def __bool__(self) -> bool:
        return bool(self._own) or self._allowed is not None

    def check(self, num_beams: int) -> None:
        for name in (type(each).__name__ for each in self._own if num_beams > 1):
            if name in _FOLLOWING_ONE_TEXT:
                raise InvalidRequest(
                    f"{name} follows one text, and so does not go with num_beams.", OPTIONS[0]
                )

    def callback(
        self, call: object, index: int, prompt: object, device: str, is_alone: bool, has_beams: bool
    ) -> "Callback":
        """Makes one sequence's. A processor may keep state, so each of several sequences gets a copy."""
        from transformers import PrefixConstrainedLogitsProcessor

        def constraint(allowed: Any) -> tuple[Step, AbstractContextManager[object]]:
            constrain = PrefixConstrainedLogitsProcessor(lambda _, ids: allowed(index, ids), 1)
            # Where every allowed token is banned, that class lifts the bans. One beam of several just ends.
            for_a_beam = lambda ids, scores: scores.where(scores.isneginf(), constrain(ids, scores))  # noqa: E731
            return for_a_beam if has_beams else constrain, _lock_of(allowed)

        steps = [] if self._allowed is None else [constraint(self._allowed)]
        for each in self._own:
            if type(each) is PrefixConstrainedLogitsProcessor:  # which would take every row for the first
                steps.append(constraint(each._prefix_allowed_tokens_fn))
            else:
                steps.append((each if is_alone else _copy(each), _lock_of(each)))
        return Callback(call, steps, prompt.padded if isinstance(prompt, Unpadded) else None, device)


class Callback:
    """The engine's `LogitsCallback`."""

    def __init__(
        self,
        call: object,
        steps: list[tuple[Step, AbstractContextManager[object]]],
        padded: list[int] | None,
        device: str,
    ) -> None:
        """As in transformers, the processors see a prompt with any padding that it came with."""
        self.call, self._steps, self._padded, self._device = call, steps, padded, device
        self._context = copy_context()  # so that a processor's own calls count as within this one

    def __call__(self, tokens: list[int], num_prompt: int, logits: Floats) -> Floats:
        ids = tokens if self._padded is None else self._padded + tokens[num_prompt:]
        return self._context.copy().run(self._process, ids, logits)

    def _process(self, tokens: list[int], logits: Floats) -> Floats:
        import torch

        ids, scores = (
            torch.tensor([tokens], device=self._device),
            torch.from_numpy(logits[None]).to(self._device),
        )
        with torch.no_grad():
            for process, lock in self._steps:
                with lock:
                    scores = process(ids, scores)
                if not isinstance(scores, torch.Tensor) or scores.shape != (1, len(logits)):
                    found = list(scores.shape) if isinstance(scores, torch.Tensor) else quote(scores)
                    raise InvalidRequest(
                        f"A logits processor must return a tensor of shape [1, {len(logits)}], for the one "
                        f"sequence that it is given, but {quote(process)} returned {found}.",
                        OPTIONS[0],
                    )
        return np.asarray(scores[0].detach().float().cpu())


def _copy(processor: Step) -> Step:
    """Makes a shallow copy. The dicts of transformers' own hold state too. A user's may be a record."""
    own = copy.copy(processor)
    if type(own).__module__.startswith("transformers."):
        vars(own).update({name: each.copy() for name, each in vars(own).items() if isinstance(each, dict)})
    return own


def _lock_of(processor: object) -> AbstractContextManager[object]:
    owner = getattr(processor, "__self__", processor)  # a bound method is a new object at each mention
    with _MAKING_LOCKS:
        lock: AbstractContextManager[object] = _LOCKS.setdefault(id(owner), threading.RLock())
    return lock
