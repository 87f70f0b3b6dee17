"""Finds the chat template that a server uses: the setting's, or else the tokenizer's own."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from gpt2_serve.errors import InvalidRequest, StartupError
from gpt2_serve.messages import ChatTemplate, ControlTokens
from gpt2_serve.models import model_files
from gpt2_serve.text.vocabulary import FILES, TEMPLATE_FILE, Vocabulary


def load_chat_template(setting: str | None, tokenizer: str, vocabulary: Vocabulary) -> ChatTemplate:
    """A setting's template must compile. A fault in the tokenizer's fails only chat, which may go unused."""
    folder = vocabulary.files[0].parent
    config, roles = (
        model_files.read_json(folder / name) if folder / name in vocabulary.files else {}
        for name in ("tokenizer_config.json", "special_tokens_map.json")
    )
    saved = roles | config
    named = {role: token for role, token in saved.items() if role.endswith("_token")}
    # GPT-2's own tokenizer class has defaults for the roles that the files leave out.
    has_defaults = str(config.get("tokenizer_class", "GPT2")).startswith("GPT2")
    for role, token in vocabulary.named_tokens.items():
        if token and (has_defaults or named.get(role) or role == "eos_token"):
            named[role] = token
    texts = {
        role: token.get("content") if isinstance(token, dict) else token for role, token in named.items()
    }
    tokens = {role: text for role, text in texts.items() if isinstance(text, str)}
    if not setting and not Path(tokenizer).is_file():
        commit = model_files.commit_of(tokenizer, folder)
        try:
            folder = model_files.fetch(tokenizer, commit, [*FILES, TEMPLATE_FILE], "tokenizer")
        except StartupError as error:  # such as offline, with a copy that was fetched without it
            return ChatTemplate(failure=str(error))
    source = _read_setting(setting) if setting else _own_template(folder, config)
    if not config.get("sanitize_control_tokens"):
        return ChatTemplate(source, tokens)
    listed = config.get("chat_control_tokens")
    return ChatTemplate(source, tokens, control_tokens=_control_tokens(vocabulary, source, listed))


def _own_template(folder: Path, config: dict[str, Any]) -> str | None:
    if (folder / TEMPLATE_FILE).is_file():
        return (folder / TEMPLATE_FILE).read_text("utf-8-sig", errors="replace")
    source = config.get("chat_template")
    if isinstance(source, list):  # several, by name
        defaults = (each for each in source if isinstance(each, dict) and each.get("name") == "default")
        source = next(defaults, {}).get("template")
    return source if isinstance(source, str) else None


def _read_setting(setting: str) -> str:
    """Returns the template that the setting `chat_template` names."""
    from jinja2 import TemplateSyntaxError  # which only chat needs

    from gpt2_serve.text.chat_template import DIALOGPT, compile_template

    if setting.lower() == "dialogpt":
        return DIALOGPT
    try:
        source = Path(setting).read_text("utf-8-sig")
        compile_template(source)
    except (OSError, UnicodeError) as error:
        raise StartupError(f"chat_template must be dialogpt, or a Jinja file in UTF-8: {error}") from None
    except TemplateSyntaxError as error:
        raise StartupError(f"chat_template {setting}, line {error.lineno}: {error.message}") from None
    except (SyntaxError, RecursionError) as error:  # Python's, from the code that Jinja makes
        raise StartupError(f"chat_template {setting} cannot be compiled: {error}") from None
    if "messages" not in source or source.lstrip().startswith('{"') or setting.lower().endswith(".json"):
        raise StartupError(f"chat_template {setting} must be a Jinja template that reads `messages`")
    return source


def _control_tokens(vocabulary: Vocabulary, template: str | None, listed: Any) -> ControlTokens:
    """Finds the tokens that a message may not forge, as transformers' `sanitize_control_tokens` does.

    They are the special tokens, and the added ones that are listed, or else that the template writes.
    """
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
