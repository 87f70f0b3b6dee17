"""The chat flow: renders as many of the latest turns as fit, and completes that prompt."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, replace

from gpt2_serve.core.caller import Caller
from gpt2_serve.core.flows.chat_prompt import encode_chat
from gpt2_serve.core.flows.complete import Completion, CompletionFlow
from gpt2_serve.core.flows.defaults import with_defaults
from gpt2_serve.core.flows.validation import CompletionRequest
from gpt2_serve.errors import ContextLengthExceeded, ModelUnavailable, check_limit
from gpt2_serve.messages import Chunk, Encoded, ModelInfo, Update
from gpt2_serve.services.interface import GeneratorService, TokenizerService
from gpt2_serve.settings import Settings
from gpt2_serve.text import chat_template

Message = dict[str, str]  # a role and its content, and perhaps a name

LEAST_ROOM = 64  # with no length given, turns are dropped until a reply of this many tokens fits
CHARACTERS_PER_TOKEN = 4  # about, in English. It only guides the search for what fits


@dataclass(frozen=True)
class ChatRequest:
    messages: tuple[Message, ...]
    completion: CompletionRequest  # all but its prompt


class ChatFlow:
    def __init__(
        self,
        settings: Settings,
        tokenizer: TokenizerService,
        generator: GeneratorService,
        complete: CompletionFlow,
    ) -> None:
        self._settings = settings
        self._tokenizer = tokenizer
        self._generator = generator
        self._complete = complete

    async def start(self, chat: ChatRequest, caller: Caller) -> Completion:
        """As `CompletionFlow.start`."""
        check_limit("The number of messages", len(chat.messages), self._settings.max_messages, "messages")
        num_top = chat.completion.params.logprobs or 0
        check_limit("top_logprobs", num_top, self._settings.max_logprobs, "top_logprobs")
        info = await self._generator.info()
        request = with_defaults(chat.completion, info)
        prompt, dropped = await self._prompt(chat.messages, request, info)
        # A grammar ends its own text, and says how that begins.
        in_transcript = info.chat_template.source is None and not request.params.constraint
        turn_ends = chat_template.NEXT_SPEAKER if in_transcript else ()
        completion = await self._complete.start(
            replace(request, prompts=(prompt,), turn_ends=turn_ends), caller
        )
        updates = _without_first_space(completion.updates) if in_transcript else completion.updates
        return replace(completion, updates=updates, dropped_messages=dropped)

    async def _prompt(
        self, messages: tuple[Message, ...], request: CompletionRequest, info: ModelInfo
    ) -> tuple[tuple[int, ...], int]:
        """Returns the prompt's ids, and the number of messages that were dropped."""
        params = request.params
        if failure := info.chat_template.failure:
            raise ModelUnavailable(f"The chat template is missing, since {failure}")
        # A conversation is cut only before a user's turn, since templates may insist on starting with one.
        turns = [i for i, message in enumerate(messages) if message["role"] != "system"]
        cuts = [0, *(i for i in turns[1:] if messages[i]["role"] == "user")]
        if params.truncate_prompt_tokens:
            cuts = [0]
        encoded: dict[int, Encoded] = {}

        def kept(cut: int) -> list[Message]:
            return [each for i, each in enumerate(messages) if i >= cuts[cut] or each["role"] == "system"]

        async def count(cut: int) -> int:
            if cut not in encoded:
                encoded[cut] = await encode_chat(self._tokenizer, kept(cut), params, info)
            return encoded[cut].count

        room, flexible = _room(request, info.context), request.shrinks_to_fit or params.max_length
        is_short = sum(len(each["content"]) for each in messages) <= CHARACTERS_PER_TOKEN * info.context
        cut = 0 if is_short and await count(0) <= room else await _first_within(count, len(cuts), room)
        length, least_reply = await count(cut), 1 if flexible else params.max_tokens
        if length + least_reply > info.context and not params.truncate_prompt_tokens:
            asked = "" if flexible else f", and max_tokens is {least_reply}"
            raise ContextLengthExceeded(
                f"The model's context is {info.context} tokens, but the last turn and any system messages "
                f"take {length}{asked}.",
                "messages" if length >= info.context else "max_tokens",
            )
        return encoded[cut].as_prompt(), len(messages) - len(kept(cut))


def _room(request: CompletionRequest, context: int) -> int:
    """Returns the most tokens that the prompt should have, if turns can be dropped."""
    params = request.params
    if not request.shrinks_to_fit and not params.max_length:
        return context - params.max_tokens
    longest = min(params.max_length or context, context)
    return longest - max(min(LEAST_ROOM, longest // 4, params.max_tokens), params.min_tokens)


async def _first_within(count: Callable[[int], Awaitable[int]], num_cuts: int, room: int) -> int:
    """Returns the first cut whose count is within the room, or else the last cut.

    It goes back from the end in doubling strides, and then bisects. So a long history is never rendered.
    """
    too_long, best, stride = -1, num_cuts - 1, 1
    while best - too_long > 1:
        tried = max(best - stride, 0) if too_long < 0 else (too_long + best) // 2
        if await count(tried) <= room:
            best, stride = tried, 2 * stride
        else:
            too_long = tried
    return best


async def _without_first_space(updates: AsyncGenerator[Update, None]) -> AsyncGenerator[Update, None]:
    """Drops the space after "Assistant:" from the start of each choice."""
    dropped: dict[int, bool] = {}  # for each choice that has begun

    def trimmed(chunk: Chunk) -> Chunk:
        if chunk.text and chunk.index not in dropped:
            dropped[chunk.index] = chunk.text.startswith(" ")
            chunk = replace(chunk, text=chunk.text.removeprefix(" "))
        if chunk.logprobs and dropped.get(chunk.index):
            entries = (entry._replace(offset=max(entry.offset - 1, 0)) for entry in chunk.logprobs)
            chunk = replace(chunk, logprobs=tuple(entries))
        return chunk

    async with aclosing(updates):
        async for update in updates:
            yield replace(update, chunks=tuple(map(trimmed, update.chunks)))
