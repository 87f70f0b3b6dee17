"""Converts a checkpoint's tokenizer files, with transformers, to one definition that `tokenizers` loads.

This file also runs as a script, in a child process, so it imports nothing from the package.
"""

import json
import pickle
import sys
import tempfile
from pathlib import Path
from typing import Any

END_OF_TEXT = "<|endoftext|>"


def convert(files: dict[str, bytes]) -> bytes:
    """Returns a line of JSON with the `tokenizer` and its `named_tokens`, or with an `error`."""
    try:
        result = _convert(files)
    except Exception as error:  # the libraries raise nothing more specific
        result = {"error": str(error).strip().partition("\n")[0] or type(error).__name__}
    return json.dumps(result).encode()


def _convert(files: dict[str, bytes]) -> dict[str, Any]:
    parsed = _parse(files)
    config, saved = parsed.setdefault("tokenizer_config.json", {}), parsed.get("tokenizer.json")
    listed = parsed.get("added_tokens.json", {}) | {
        token["content"]: int(index) for index, token in config.get("added_tokens_decoder", {}).items()
    }
    # A model's own class keeps only the vocabulary of a tokenizer.json, and would put GPT-2's steps in the
    # place of its normalizer, pre-tokenizer and decoder. The generic class keeps the whole file.
    config["tokenizer_class"] = "GPT2Tokenizer" if saved is None else "TokenizersBackend"
    for option in ("auto_map", "fast_tokenizer_files"):  # they name files that are not among these
        config.pop(option, None)
    if saved is not None:
        saved |= {"truncation": None, "padding": None}  # training scripts save theirs
        if (saved.get("pre_tokenizer") or {}).get("type") == "ByteLevel" and "add_prefix_space" in config:
            saved["pre_tokenizer"]["add_prefix_space"] = bool(config["add_prefix_space"])
        listed |= {token["content"]: token["id"] for token in saved.setdefault("added_tokens", [])}

    loaded = _load(parsed)
    backend = loaded.backend_tokenizer
    for text, index in listed.items():
        if saved is None and backend.token_to_id(text) != index:
            raise ValueError(f"it has a gap in its ids before added token {index}")

    def known(text: str) -> bool:
        """transformers gives a new id to a named token that the files lack. The model never learnt it."""
        return text in listed or backend.model.token_to_id(text) is not None

    if unknown := [text for text in backend.encode("").tokens if not known(text) and saved is None]:
        raise ValueError(f"it adds {unknown[0]} to every text, but has no such token")
    default = END_OF_TEXT if known(END_OF_TEXT) else None
    if default and default not in loaded.get_added_vocab():
        backend.add_special_tokens([default])
    definition = json.loads(backend.to_str())
    definition["added_tokens"] = [token for token in definition["added_tokens"] if known(token["content"])]

    named = {}
    for role in ("bos_token", "eos_token", "unk_token"):
        token = getattr(loaded, role)
        named[role] = default if token in (None, "", END_OF_TEXT) else token
    return {"tokenizer": json.dumps(definition), "named_tokens": named | {"pad_token": loaded.pad_token}}


def _parse(files: dict[str, bytes]) -> dict[str, Any]:
    """Parses the files that will be used. They may have a byte order mark, and Windows' line ends."""
    parsed: dict[str, Any] = {}
    for name, data in files.items():
        if "tokenizer.json" in files and name in ("vocab.json", "merges.txt"):
            continue
        try:
            if name == "merges.txt":
                parsed[name] = [line.decode("utf-8-sig") for line in data.splitlines() if line]
            elif not isinstance(parsed.setdefault(name, json.loads(data)), dict):
                raise ValueError("it must hold a JSON object")
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error
    return parsed


def _load(parsed: dict[str, Any]) -> Any:
    """Loads a copy of the files in plain UTF-8, so that nothing else in their folder changes the result."""
    from transformers import AutoTokenizer, PreTrainedConfig

    with tempfile.TemporaryDirectory(prefix="gpt2-serve-tokenizer-") as folder:
        for name, content in parsed.items():
            text = "\n".join(content) if name == "merges.txt" else json.dumps(content)
            Path(folder, name).write_bytes(text.encode())
        return AutoTokenizer.from_pretrained(
            folder, config=PreTrainedConfig(), trust_remote_code=False, local_files_only=True
        )


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers starts seconds sooner without it
    sys.stdout.buffer.write(b"\n" + convert(pickle.load(sys.stdin.buffer)))
