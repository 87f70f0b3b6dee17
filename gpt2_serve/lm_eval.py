"""`Backend`: an `LLM` as a model for lm-eval, in this process, with the scores of its `hf` backend."""

import logging
import math
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from more_itertools import constrained_batches, map_reduce

from gpt2_serve.core.inputs import Inputs
from gpt2_serve.errors import ContextLengthExceeded, InvalidRequest, check_ids, quote
from gpt2_serve.library.calls import in_batches
from gpt2_serve.llm import LLM
from gpt2_serve.messages import ModelInfo, ScoreQuery, Window, WindowScores
from gpt2_serve.models.config import TRANSFORMERS_TOP_K

try:
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import TemplateLM
    from lm_eval.models import utils as helpers
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] != "lm_eval":
        raise
    raise ModuleNotFoundError(
        "gpt2_serve.lm_eval needs lm-eval. Install it: pip install lm-eval", name="lm_eval"
    ) from None

logger = logging.getLogger(__name__)

BATCHES_IN_FLIGHT, STEPS_PER_BATCH = 3, 4

Pair = tuple[list[int], list[int]]  # the ids of a context, and of its continuation


class _Group(NamedTuple):
    """Pairs that differ only in their last token, and so share a pass."""

    window: Window
    indices: list[int]


class Backend(TemplateLM):  # type: ignore[misc]
    """Runs lm-eval's requests on an `LLM`, with the weights that it has at the time.

    For example: `lm_eval.simple_evaluate(model=Backend(llm), tasks=["lambada_openai"])`.
    """

    def __init__(self, llm: LLM, model: str | None = None, *, max_length: int | None = None) -> None:
        """`model` names one of the LLM's. `max_length` is the most tokens to read, by default its context."""
        super().__init__()
        self._llm, self._model = llm, model
        info = self._info()
        if max_length is not None and not 1 <= max_length <= info.context:
            raise InvalidRequest(
                f"max_length must be from 1 to {info.context}, but is {quote(max_length)}.", "max_length"
            )
        if info.bos_id is None:
            raise InvalidRequest("lm-eval needs a start or end token, and this model has neither.", "model")
        self.max_length, self._start_id = max_length or info.context, info.bos_id
        (self._start,) = llm.detokenize([info.bos_id], model=model)
        self._template = info.chat_template

    @property
    def eot_token_id(self) -> int:
        """The base class uses it only as the context of a text that has none."""
        return self._start_id

    @property
    def tokenizer_name(self) -> str:
        """Goes into the key of lm-eval's cache of rendered prompts."""
        return self._info().tokenizer_digest

    def get_model_info(self) -> dict[str, Any]:
        """Goes into the `config` of lm-eval's results."""
        info = self._info()
        return {"model_precision": info.precision, "model_fingerprint": info.fingerprint}

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self._template.source if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        if self._template.source is None:
            raise InvalidRequest(
                "This model has no chat template. Give LLM a chat_template, or leave apply_chat_template out."
            )
        (prompt,), _ = render_jinja_template(
            [chat_history],
            chat_template=self._template.source,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            **self._template.tokens,
        )
        return str(prompt)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self._start)
        return self._llm.tokenize(string, model=self._model, add_special_tokens=add_special_tokens)[0]

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str], list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        for (_, text), _, ids in requests:
            if not 1 <= len(ids) <= self.max_length:
                raise InvalidRequest(
                    f"A continuation must add 1 to {self.max_length} tokens to its context, "
                    f"but {quote(text)} adds {len(ids)}."
                )
        pairs = [(context or [self._start_id], continuation) for _, context, continuation in requests]
        _warn_of_cuts([sum(map(len, pair)) for pair in pairs], self.max_length + 1)
        answers = {}
        for index, logprob, is_greedy in self._score(pairs, True, not disable_tqdm):
            answers[index] = logprob, is_greedy
            self.cache_hook.add_partial("loglikelihood", requests[index][0], answers[index])
        return [answers[index] for index in range(len(requests))]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        owners, pairs = [], []
        for owner, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(ids, self._start_id, self.max_length, context_len=1):
                owners.append(owner)
                pairs.append(make_disjoint_window(window))
        parts: list[list[float]] = [[] for _ in requests]
        for index, logprob, _ in self._score(pairs, False, not disable_tqdm):
            parts[owners[index]].append(logprob)
        totals = list(map(math.fsum, parts))
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        answers = {}
        for indices in map_reduce(range(len(requests)), lambda i: repr(requests[i].args[1])).values():
            prompts = [requests[index].args[0] for index in indices]
            texts = self._generate(prompts, requests[indices[0]].args[1], not disable_tqdm)
            for index, text in zip(indices, texts, strict=True):
                answers[index] = text
                self.cache_hook.add_partial("generate_until", requests[index].args, text)
        return [answers[index] for index in range(len(requests))]

    def _info(self) -> ModelInfo:
        with self._llm._call() as call:
            return call.runtime.run(call.flows(self._model).load)

    def _score(self, pairs: list[Pair], ranked: bool, progress: bool) -> Iterator[tuple[int, float, bool]]:
        """Yields each pair's index, its log-probability and, if `ranked`, whether it is greedy. In any order.

        lm-eval's windows may have one token more than the model's context, since the last is only predicted.
        `LLM.score` would cut such a window in two, so these go straight to the generator.
        """
        groups, info = _grouped(pairs, self.max_length), self._info()
        check_ids([max(map(max, pair)) for pair in pairs], info.vocab_size, "requests")
        with self._llm._call() as call:
            runtime, generator = call.runtime, call.flows(self._model).generator

            def submit(_: int, batch: Sequence[_Group]) -> Future[WindowScores]:
                query = ScoreQuery(tuple(group.window for group in batch), ranked, version=info.version)
                return runtime.submit(generator.score, query)

            most = STEPS_PER_BATCH * runtime.batch_limits.step_tokens
            batches = constrained_batches(groups, most, get_len=lambda g: len(g.window.ids), strict=False)
            counted = Inputs(groups, "requests", lambda group: group)
            with closing(in_batches(submit, batches, BATCHES_IN_FLIGHT, counted, "pass", progress)) as found:
                scored = (scores for answer in found for scores in answer.windows)
                for (_, indices), scores in zip(groups, scored, strict=True):
                    logprobs, shared = scores.logprobs.tolist(), len(scores.logprobs) - len(indices)
                    is_top = (scores.ranks == 1).tolist() if ranked else [False] * len(logprobs)
                    total, all_top = math.fsum(logprobs[:shared]), all(is_top[:shared])
                    for last, index in enumerate(indices, shared):
                        yield index, total + logprobs[last], all_top and is_top[last]

    def _generate(self, prompts: list[str], asked: dict[str, Any], progress: bool) -> list[str]:
        options = dict(helpers.normalize_gen_kwargs(asked))
        stops = [stop for stop in options.pop("until") if stop]
        new_tokens = options.pop("max_gen_toks")
        if (room := self.max_length - new_tokens) < 1:
            raise ContextLengthExceeded(
                f"max_gen_toks is {new_tokens}, which leaves a prompt none of the {self.max_length} tokens.",
                "max_gen_toks",
            )
        defaults: dict[str, Any] = {} if "max_length" in options else {"max_tokens": new_tokens}
        if options["do_sample"]:
            defaults["top_k"] = self._info().defaults.get("top_k", TRANSFORMERS_TOP_K)
            defaults["seed"] = [random.getrandbits(63) for _ in prompts]  # which lm-eval has seeded
        encoded = [self.tok_encode(prompt) or [self._start_id] for prompt in prompts]
        _warn_of_cuts(list(map(len, encoded)), room)
        choices = self._llm.generate(
            [ids[-room:] for ids in encoded],
            model=self._model,
            progress=progress,
            **defaults | options | {"stop": stops, "return_token_ids": True},
        )
        # As in `hf`, a special token can be a stop, and the new tokens are decoded apart from the prompt.
        ids = [choice.token_ids or [] for choice in choices]
        texts = self._llm.detokenize(ids, model=self._model, skip_special_tokens=True)
        return [helpers.postprocess_generated_text(text, stops, None) for text in texts]


def _warn_of_cuts(lengths: list[int], most: int) -> None:
    if count := sum(length > most for length in lengths):
        logger.warning("%d of %d requests are cut from the left, to %d tokens.", count, len(lengths), most)


def _grouped(pairs: list[Pair], max_length: int) -> list[_Group]:
    """Cuts each pair from the left. The groups are sorted, so that a prefix is reused while it is cached."""

    def shared(index: int) -> tuple[bytes, int]:
        context, continuation = pairs[index]
        read = (context + continuation[:-1])[-max_length:]
        return np.array(read, np.int32).tobytes(), len(read) + 1 - len(continuation)

    groups = []
    for (read, first_scored), indices in sorted(map_reduce(range(len(pairs)), shared).items()):
        last, *rivals = (pairs[index][1][-1] for index in indices)
        ids = np.append(np.frombuffer(read, np.int32), np.int32(last))
        groups.append(_Group(Window(ids, first_scored, rivals=tuple(rivals)), indices))
    return groups
