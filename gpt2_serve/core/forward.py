"""The default task of /forward, text generation, which goes through the completion flow."""

import asyncio
from contextlib import aclosing
from dataclasses import dataclass

from more_itertools import chunked

from gpt2_serve.core.chat import ChatRequest, Message
from gpt2_serve.core.complete import Completion
from gpt2_serve.core.registry import Flows
from gpt2_serve.core.validation import CompletionRequest
from gpt2_serve.errors import ContextLengthExceeded, check_setting, over_setting, refuse
from gpt2_serve.messages import Caller, Chunk, Encoded
from gpt2_serve.sampling_params import INT_MAX, SamplingParams
from gpt2_serve.services.token_counts import encode_prompts
from gpt2_serve.settings import Settings


@dataclass(frozen=True)
class Prompting:
    """How the text-generation pipeline makes a prompt of each text."""

    prefix: str = ""
    keep_first: int | None = None  # tokens
    drop_start: bool = False  # of a prompt that leaves too little room
    shrinks_to_fit: bool = True  # max_tokens is only a default, and gives way to a long prompt


AS_GIVEN = Prompting()


async def continue_texts(
    texts: list[str], params: SamplingParams, flows: Flows, caller: Caller, prompting: Prompting = AS_GIVEN
) -> list[str]:
    """Gives each text's `n` continuations, text by text."""
    settings, context, n = flows.settings, (await flows.generator.info()).context, params.n
    _check_sizes(len(texts), params, prompting.prefix, settings)
    if prompting.prefix:
        params = await _not_counting(prompting.prefix, params, flows, context)
        texts = [prompting.prefix + text for text in texts]
    prompts = await _encode(texts, params, prompting, flows, context)

    by_room: dict[int, list[int]] = {}
    computed = 0
    for index, prompt in enumerate(prompts):
        room = _room(prompt, index, params, prompting, context)
        by_room.setdefault(params.max_tokens if params.max_length else room, []).append(index)
        computed += (prompt.count + room) * params.num_rows
    check_setting("The number of tokens to compute", computed, settings, "max_computed_tokens", "inputs")

    found: dict[int, list[str]] = {}
    for room, indices in by_room.items():
        for part in chunked(indices, max(settings.max_choices // params.num_rows, 1)):
            request = CompletionRequest(tuple(prompts[i].ids for i in part), params.changed(max_tokens=room))
            endings = await texts_of(await flows.complete.start(request, caller), params, flows)
            found |= zip(part, chunked(endings, n), strict=True)
    return [ending for index in range(len(texts)) for ending in found[index]]


async def texts_of(completion: Completion, params: SamplingParams, flows: Flows) -> list[str]:
    """Runs a completion. As in transformers, a stop string's last token is kept whole."""
    async with aclosing(completion.updates) as updates:
        chunks = (await anext(updates)).chunks
    keeps_stop = params.include_stop_str_in_output and params.stop
    return [
        chunk.text + await _after_stop(chunk, params, flows)
        if keeps_stop and chunk.finish_reason == "stop"
        else chunk.text
        for chunk in chunks
    ]


async def _after_stop(chunk: Chunk, params: SamplingParams, flows: Flows) -> str:
    """Returns what the last token has beyond the chunk's text."""
    alone = await flows.tokenizer.decode(list(chunk.ids), params.skip_special_tokens, "inputs")
    # Without its prompt, the first token may lose its space, or keep WordPiece's mark. A reply has no space.
    for whole in (alone, " " + alone, alone.removeprefix("##"), alone.removeprefix(" ")):
        if whole.startswith(chunk.text):
            return whole.removeprefix(chunk.text)
    return ""


def _check_sizes(num_texts: int, params: SamplingParams, prefix: str, settings: Settings) -> None:
    n = "num_return_sequences"
    faults = (
        over_setting(n, params.n, settings, "max_choices", n),
        over_setting(f"The number of texts times {n}", num_texts * params.n, settings, "max_texts", n),
        over_setting("num_beams", params.num_beams, settings, "max_beams", "num_beams"),
        over_setting(
            "The number of texts times the prefix's length",
            num_texts * len(prefix),
            settings,
            "max_body_bytes",
            "prefix",
        ),
    )
    refuse([fault for fault in faults if fault])


async def _not_counting(prefix: str, params: SamplingParams, flows: Flows, context: int) -> SamplingParams:
    """Adds the prefix's tokens to the lengths that count the prompt, as the pipeline does."""
    (encoded,) = await encode_prompts(flows.tokenizer, [prefix], context, False, may_cut=False)
    if params.max_length and params.max_tokens == INT_MAX:
        params = params.changed(max_length=params.max_length + encoded.count)
    if params.min_length and not params.min_tokens:
        params = params.changed(min_length=params.min_length + encoded.count)
    return params


async def _encode(
    texts: list[str], params: SamplingParams, prompting: Prompting, flows: Flows, context: int
) -> list[Encoded]:
    keep, special = context - params.max_tokens, params.add_special_tokens
    drops_start = prompting.drop_start and keep > 0
    if prompting.keep_first is None or (prompting.keep_first >= context and not drops_start):
        prompts = await encode_prompts(flows.tokenizer, texts, context, special, drops_start)
    else:
        whole = await flows.tokenizer.encode(texts, INT_MAX, special)
        starts = (encoded.ids[: prompting.keep_first] for encoded in whole)
        prompts = [Encoded(len(ids), ids[-context:]) for ids in starts]
    if drops_start:
        return [Encoded(min(prompt.count, keep), prompt.ids[-keep:]) for prompt in prompts]
    return prompts


def _room(prompt: Encoded, index: int, params: SamplingParams, prompting: Prompting, context: int) -> int:
    """Returns how many tokens may follow a prompt."""
    count = max(prompt.count, 1)
    left, wanted = context - count, params.most_tokens(count)
    has = f"The model's context is {context} tokens, but inputs[{index}] has {prompt.count}"
    if left < 1:
        raise ContextLengthExceeded(f"{has}, which leaves no room to continue it.", "inputs")
    if wanted > left and not prompting.shrinks_to_fit and not params.max_length:
        fix = (
            "Shorten one, or set handle_long_generation to 'hole'"
            if wanted < context
            else f"Lower it to {left}"
        )
        raise ContextLengthExceeded(f"{has} and max_new_tokens is {wanted}. {fix}.", "max_new_tokens")
    return max(min(wanted, left), 0)


async def answer_chats(
    chats: list[list[Message]], params: SamplingParams, flows: Flows, caller: Caller, prompting: Prompting
) -> list[list[str]]:
    """Gives each chat's `n` replies. All are checked before any is generated."""
    settings, info = flows.settings, await flows.generator.info()
    what = "The number of chats times max(num_return_sequences, num_beams)"
    check_setting(what, len(chats) * params.num_rows, settings, "max_choices", "inputs")
    if info.chat_template.source is None:  # or a transcript's reply would end with the next speaker
        params = params.changed(include_stop_str_in_output=False)
    request = CompletionRequest((), params, shrinks_to_fit=prompting.shrinks_to_fit)

    completions = []
    for index, chat in enumerate(chats):
        completion = await flows.chat.start(ChatRequest(tuple(chat), request), caller)
        if completion.dropped_messages and not prompting.drop_start:
            raise ContextLengthExceeded(
                f"The model's context is {info.context} tokens, and chat {index} leaves too few for a reply. "
                "Shorten it, or set handle_long_generation to 'hole' to drop its oldest turns.",
                "inputs",
            )
        completions.append(completion)
    lengths = (completion.prompt_tokens for completion in completions)
    computed = params.num_rows * sum(min(n + params.most_tokens(n), info.context) for n in lengths)
    check_setting("The number of tokens to compute", computed, settings, "max_computed_tokens", "inputs")

    replies = [asyncio.create_task(texts_of(completion, params, flows)) for completion in completions]
    try:
        return await asyncio.gather(*replies)
    finally:
        for reply in replies:
            reply.cancel()
