"""Answers the chats that /forward takes for text generation, through the chat flow."""

import asyncio

from gpt2_serve.core.caller import Caller
from gpt2_serve.core.flows.chat import ChatRequest, Message
from gpt2_serve.core.flows.flows import Flows
from gpt2_serve.core.flows.forward import Prompting, texts_of
from gpt2_serve.core.flows.validation import CompletionRequest
from gpt2_serve.errors import ContextLengthExceeded, check_limit
from gpt2_serve.sampling_params import SamplingParams


async def answer_chats(
    chats: list[list[Message]], params: SamplingParams, flows: Flows, caller: Caller, prompting: Prompting
) -> list[list[str]]:
    """Gives each chat's `n` replies. All are checked before any is generated."""
    settings, info = flows.settings, await flows.generator.info()
    what = "The number of chats times max(num_return_sequences, num_beams)"
    check_limit(what, len(chats) * params.num_rows, settings.max_choices, "inputs")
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
    check_limit("The number of tokens to compute", computed, settings.max_computed_tokens, "inputs")

    replies = [asyncio.create_task(texts_of(completion, params, flows)) for completion in completions]
    try:
        return await asyncio.gather(*replies)
    finally:
        for reply in replies:
            reply.cancel()
