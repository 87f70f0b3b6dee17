"""The chat flow: renders as many of the latest turns as fit, and completes that prompt."""

import asyncio
import re
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, replace

from gpt2_serve.core.complete import Completion, CompletionFlow
from gpt2_serve.core.validation import CompletionRequest, with_defaults
from gpt2_serve.errors import ContextLengthExceeded, InvalidRequest, ModelUnavailable, check_setting, quote
from gpt2_serve.messages import Caller, ChatTemplate, Chunk, ControlTokens, Encoded, ModelInfo, Update
from gpt2_serve.sampling_params import SamplingParams
from gpt2_serve.services.interface import GeneratorService, TokenizerService
from gpt2_serve.services.token_counts import AtLeast, encode_prompts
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
        check_setting(
            "The number of messages", len(chat.messages), self._settings, "max_messages", "messages"
        )
        num_top = chat.completion.params.logprobs or 0
        check_setting("top_logprobs", num_top, self._settings, "max_logprobs", "top_logprobs")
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


OPEN, CLOSE = "\U000f0000", "\U000f0001"  # transformers' marks, which it too removes from a message


async def encode_chat(
    tokenizer: TokenizerService, messages: list[dict[str, str]], params: SamplingParams, info: ModelInfo
) -> Encoded:
    """Returns the ids that transformers' `apply_chat_template` gives, in the form of `encode_prompts`.

    Where a tokenizer sets `sanitize_control_tokens`, each control token in a message is put between marks.
    The rendered prompt is split at the marks, and what was between them takes the ids of plain text.
    """
    control, special = info.chat_template.control_tokens, params.add_special_tokens
    parts = await asyncio.to_thread(_render, info.chat_template, messages)
    if not control or len(parts) == 1:
        may_cut = bool(params.truncate_prompt_tokens)
        return (await encode_prompts(tokenizer, parts, info.context, special, may_cut))[0]
    if special and control.encloses:
        raise InvalidRequest(
            "add_special_tokens cannot be used while a message spells out a control token: leave it false.",
            "add_special_tokens",
        )
    return await _encode_parts(tokenizer, parts, control, info.context)


def _render(template: ChatTemplate, messages: list[dict[str, str]]) -> list[str]:
    """Returns the prompt's texts, and between each two a marked token, or "" for a mark that is alone."""
    source = chat_template.TRANSCRIPT if template.source is None else template.source
    if not template.control_tokens:
        return [chat_template.render(source, template.tokens, messages)]
    as_text = template.control_tokens.as_text
    token = "|".join(map(re.escape, sorted(as_text, key=len, reverse=True))) or "(?!)"

    def marked(text: str) -> str:
        return re.sub(token, rf"{OPEN}\g<0>{CLOSE}", text.replace(OPEN, "").replace(CLOSE, ""))

    messages = [{key: marked(value) for key, value in message.items()} for message in messages]
    prompt = chat_template.render(source, template.tokens, messages)
    parts = [part or "" for part in re.split(f"{OPEN}({token}){CLOSE}|[{OPEN}{CLOSE}]", prompt)]
    if lacking := [part for part in parts[1::2] if part and not as_text[part]]:
        raise InvalidRequest(
            f"A message holds {quote(lacking[0])}, a control token that cannot be read as plain text, as "
            "this model's sanitize_control_tokens asks. Remove it.",
            "messages",
        )
    return parts


async def _encode_parts(
    tokenizer: TokenizerService, parts: list[str], control: ControlTokens, context: int
) -> Encoded:
    """Encodes the parts from the last, and no further once they overflow the context."""
    ids: tuple[int, ...] = ()
    count = 0
    for index in reversed(range(len(parts))):
        if count > context:
            return Encoded(AtLeast(count), ids[-context:])
        if not (part := parts[index]):
            continue
        if index % 2:
            found = Encoded(len(control.as_text[part]), control.as_text[part])
        else:
            found = await _encode_text(tokenizer, part, control.newline if index else (), context)
        ids, count = found.ids + ids, found.count + count
    return Encoded(count, ids[-context:])


async def _encode_text(
    tokenizer: TokenizerService, text: str, newline: tuple[int, ...], context: int
) -> Encoded:
    """Encodes a text as it is after a newline, where SentencePiece adds no space, unless the two merge."""
    if lead := len(newline):
        (led,) = await tokenizer.encode(["\n" + text], context + lead, False)
        if led.count == len(led.ids) and led.ids[:lead] == newline:
            return Encoded(led.count - lead, led.ids[lead:])
    return (await tokenizer.encode([text], context, False))[0]
