"""Turns a conversation into the ids that transformers' `apply_chat_template` gives.

Where a tokenizer sets `sanitize_control_tokens`, each control token in a message is put between two marks.
The rendered prompt is split at the marks, and what was between them takes the ids of plain text.
"""

import asyncio
import re

from gpt2_serve.errors import InvalidRequest, quote
from gpt2_serve.messages import ChatTemplate, ControlTokens, Encoded, ModelInfo
from gpt2_serve.sampling_params import SamplingParams
from gpt2_serve.services.interface import TokenizerService
from gpt2_serve.services.token_counts import AtLeast, encode_prompts
from gpt2_serve.text import chat_template

OPEN, CLOSE = "\U000f0000", "\U000f0001"  # transformers' marks, which it too removes from a message


async def encode_chat(
    tokenizer: TokenizerService, messages: list[dict[str, str]], params: SamplingParams, info: ModelInfo
) -> Encoded:
    """Renders and encodes the messages. The result is as `encode_prompts` gives."""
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
