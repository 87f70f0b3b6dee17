"""Finds the tokens that a message may not forge, as transformers' `sanitize_control_tokens` does."""

import sys
from contextlib import suppress
from typing import Any

from tokenizers import Tokenizer

from gpt2_serve.errors import InvalidRequest
from gpt2_serve.messages import ControlTokens
from gpt2_serve.text.vocabulary import Vocabulary


def find_control_tokens(vocabulary: Vocabulary, template: str | None, listed: Any) -> ControlTokens:
    """They are the special tokens, and the added ones that are listed, or else that the template writes."""
    tokenizer, written = vocabulary.tokenizer, _literals(template)

    def is_named(text: str) -> bool:
        if isinstance(listed, list):
            return text in listed
        return not text.isspace() and any(text in literal for literal in written)

    newline: tuple[int, ...] = ()
    with suppress(InvalidRequest):  # a vocabulary may have none
        newline = vocabulary.encode("\n", sys.maxsize, special=False).ids
    as_text = {}
    for index, token in sorted(tokenizer.get_added_tokens_decoder().items()):
        if token.special or is_named(token.content):
            led = _plain_ids(tokenizer, "\n" + token.content)
            is_apart = newline and led[: len(newline)] == newline
            ids = led[len(newline) :] if is_apart else _plain_ids(tokenizer, token.content)
            as_text[token.content] = () if index in ids else ids
    return ControlTokens(as_text, newline, encloses=vocabulary.encode("", 1).count > 0)


def _literals(template: str | None) -> list[str]:
    from gpt2_serve.text.chat_template import literals  # only chat needs Jinja

    try:
        return literals(template or "")
    except Exception:  # rendering it says what is wrong
        return []


def _plain_ids(tokenizer: Tokenizer, text: str) -> tuple[int, ...]:
    """Encodes a text with none of the added tokens. One that the vocabulary cannot spell has no ids."""
    normalizer, splitter = tokenizer.normalizer, tokenizer.pre_tokenizer
    text = normalizer.normalize_str(text) if normalizer is not None else text
    words = [word for word, _ in splitter.pre_tokenize_str(text)] if splitter is not None else [text]
    try:
        return tuple(token.id for word in words for token in tokenizer.model.tokenize(word))
    except Exception:  # the library raises nothing more specific
        return ()
