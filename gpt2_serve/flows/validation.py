"""Checks a completion request against the limits and the model, and fixes its seeds."""

import random
from dataclasses import dataclass, replace

from gpt2_serve.errors import ContextLengthExceeded, InvalidRequest
from gpt2_serve.flows.checks import check_ids, check_limit
from gpt2_serve.flows.services import TokenizerService
from gpt2_serve.messages import Encoded, Generation, ModelInfo, Prompt
from gpt2_serve.sampling_params import SamplingParams
from gpt2_serve.settings import Settings


@dataclass(frozen=True)
class CompletionRequest:
    """What a dialect decodes: values in their ranges, but not yet checked against the model."""

    prompts: tuple[str | tuple[int, ...], ...]
    params: SamplingParams
    echo: bool = False
    stream: bool = False

    @property
    def repeatable(self) -> bool:
        return self.params.seed is not None or self.params.greedy or not self.params.max_tokens


async def validate(
    request: CompletionRequest,
    info: ModelInfo,
    settings: Settings,
    tokenizer: TokenizerService,
    entropy: int | None,
) -> Generation:
    params = request.params
    _check_params(request, settings)
    check_ids([token for token, _ in params.logit_bias], info.vocab_size, "logit_bias")

    texts = [prompt for prompt in request.prompts if isinstance(prompt, str) and prompt]
    from_text = iter(await tokenizer.encode(texts, info.context) if texts else ())
    prompts = []
    draw = random.SystemRandom() if entropy is None else random.Random(entropy)
    for given in request.prompts:
        if isinstance(given, str):
            encoded = next(from_text) if given else Encoded(0, ())
        else:
            encoded = Encoded(len(given), given)
        prompts.append(_prompt(encoded, request, info, draw))

    # Requests that must give the same text get the same cache key. Greedy candidates would all be the same.
    candidates = params.n if params.greedy else params.num_candidates
    params = replace(
        params, best_of=candidates, top_k=max(params.top_k, 0), seed=None, truncate_prompt_tokens=None
    )
    if params.logprobs is not None:
        tokens = sum(params.max_tokens + len(prompt.ids) * prompt.echo for prompt in prompts)
        entries = tokens * params.num_candidates * (params.logprobs + 1)
        check_limit(
            "The number of log-probabilities to compute", entries, settings.max_logprob_entries, "logprobs"
        )
    return Generation(tuple(prompts), params)


def _check_params(request: CompletionRequest, settings: Settings) -> None:
    params = request.params
    if params.num_candidates < params.n:
        raise InvalidRequest(f"best_of ({params.num_candidates}) must be at least n ({params.n}).", "best_of")
    if params.num_candidates > params.n and request.stream:
        raise InvalidRequest(
            "best_of above n cannot be streamed: the best is known only at the end.", "best_of"
        )
    if params.min_tokens > params.max_tokens:
        raise InvalidRequest(
            f"min_tokens ({params.min_tokens}) must be at most max_tokens ({params.max_tokens}).",
            "min_tokens",
        )
    rows = len(request.prompts) * params.num_candidates
    most_rows_from = "best_of" if params.num_candidates > params.n else "n" if params.n > 1 else "prompt"
    check_limit("The number of prompts times max(n, best_of)", rows, settings.max_choices, most_rows_from)
    check_limit("The number of stop strings", len(params.stop), settings.max_stop_strings, "stop")
    check_limit(
        "A stop string's length", max(map(len, params.stop), default=0), settings.max_stop_length, "stop"
    )
    check_limit("logprobs", params.logprobs or 0, settings.max_logprobs, "logprobs")
    biases = len(params.logit_bias)
    check_limit("The number of logit_bias entries", biases, settings.max_logit_bias, "logit_bias")


def _prompt(encoded: Encoded, request: CompletionRequest, info: ModelInfo, draw: random.Random) -> Prompt:
    max_tokens = request.params.max_tokens
    check_ids(encoded.ids, info.vocab_size, "prompt")
    count = max(encoded.count, 1)
    if request.params.truncate_prompt_tokens == -1:
        count = min(count, max(info.context - max_tokens, 1))
    elif request.params.truncate_prompt_tokens:
        count = min(count, request.params.truncate_prompt_tokens)
    if count + max_tokens > info.context:
        raise ContextLengthExceeded(
            f"The model's context is {info.context} tokens, but the prompt has {count} and max_tokens is "
            f"{max_tokens}, which makes {count + max_tokens}. Shorten one, or set truncate_prompt_tokens.",
            "prompt" if count >= info.context else "max_tokens",
        )

    # With no seed given, each prompt draws its own: a prompt sent twice in a list is sampled twice.
    # It may be reported, and a JavaScript number holds 53 bits.
    seed = draw.getrandbits(53) if not request.repeatable else request.params.seed or 0
    if request.params.greedy:
        seed = 0
    if encoded.ids:
        return Prompt(encoded.ids[-count:], seed, request.echo)
    if info.start_id is None:
        raise InvalidRequest(
            "The prompt is empty, and this model has no end-of-text token to start from.", "prompt"
        )
    return Prompt((info.start_id,), seed)  # the client sent no such token, so it is not echoed
