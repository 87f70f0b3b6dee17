"""Finds the chat template that a server uses: the setting's, or else the tokenizer's own."""

from pathlib import Path
from typing import Any

from gpt2_serve.errors import StartupError
from gpt2_serve.messages import ChatTemplate
from gpt2_serve.models import model_files
from gpt2_serve.text.control_tokens import find_control_tokens
from gpt2_serve.text.files import FILES, TEMPLATE_FILE
from gpt2_serve.text.vocabulary import Vocabulary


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
    source = read_setting(setting) if setting else _own_template(folder, config)
    if not config.get("sanitize_control_tokens"):
        return ChatTemplate(source, tokens)
    listed = config.get("chat_control_tokens")
    return ChatTemplate(source, tokens, control_tokens=find_control_tokens(vocabulary, source, listed))


def _own_template(folder: Path, config: dict[str, Any]) -> str | None:
    if (folder / TEMPLATE_FILE).is_file():
        return (folder / TEMPLATE_FILE).read_text("utf-8-sig", errors="replace")
    source = config.get("chat_template")
    if isinstance(source, list):  # several, by name
        defaults = (each for each in source if isinstance(each, dict) and each.get("name") == "default")
        source = next(defaults, {}).get("template")
    return source if isinstance(source, str) else None


def read_setting(setting: str) -> str:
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
