"""Converts a checkpoint's tokenizer files, with transformers, to one definition that `tokenizers` loads.

Each is converted once, and kept on disk, so later loads need no transformers. This file also runs as a
script, in a child process, so it imports nothing from the package.
"""

import contextlib
import hashlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

END_OF_TEXT = "<|endoftext|>"
SENTENCEPIECE_FILES = ["spiece.model", "tokenizer.model", "sentencepiece.bpe.model"]
GENERIC_CLASS, GPT2_CLASS, BYTES_CLASS = "TokenizersBackend", "GPT2Tokenizer", "ByT5Tokenizer"
# A tokenizer that is rebuilt must give its class's ids for these, and for a sample of its own vocabulary.
PROBES = [
    "Hello, World! It's 3.14 (or so); don't e-mail me@example.com.",
    "  Déjà vu,\tnai\u0308ve\r\n\nStraße  x\u00a0y\u200bz ",
    "今天天气很好，我们去公园。吾輩は猫である。ｶﾞＡ１ 안녕하세요 Привет 🙂",
]
CHILD_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def converted(files: dict[str, bytes], cache: Path) -> dict[str, Any]:
    """Returns what `convert` gives for these files, parsed. Raises ValueError for its error."""
    entry = cache / _entry_name(files)
    cached = _read_entry(entry)
    line = cached or (convert if "transformers" in sys.modules else _convert_in_child)(files)
    result: dict[str, Any] = json.loads(line)
    if "error" in result:
        raise ValueError(result["error"])
    if not cached:
        _write_entry(entry, line)
    return result


def _entry_name(files: dict[str, bytes]) -> str:
    """Names the entry by a digest of all that can change the result."""
    names = repr([*files, version("transformers"), version("tokenizers")]).encode()
    return digest_of([names, Path(__file__).read_bytes(), *files.values()])


def digest_of(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()


def _read_entry(entry: Path) -> bytes | None:
    """Returns the entry's content, unless it is missing or fails the checksum on its first line."""
    try:
        checksum, _, line = entry.read_bytes().partition(b"\n")
    except OSError:
        return None
    return line if checksum == digest_of([line]).encode() else None


def _write_entry(entry: Path, line: bytes) -> None:
    """Writes the entry atomically, if the folder allows. Several replicas may start at once."""
    partial = entry.with_suffix(f".{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(digest_of([line]).encode() + b"\n" + line)
            partial.replace(entry)
        finally:
            partial.unlink(missing_ok=True)


def _convert_in_child(files: dict[str, bytes]) -> bytes:
    """Converts in another process, so that this one is spared the memory of transformers and torch."""
    # The child finds libraries where this process does, but for the current folder and the main script's,
    # where a user's tokenize.py or transformers.py would hide one. -P leaves out its own script's folder.
    users = {os.path.realpath(folder) for folder in (".", os.path.dirname(sys.argv[0]) if sys.argv else ".")}
    path = [folder for folder in map(os.path.realpath, sys.path) if folder not in users]
    child = subprocess.run(
        [sys.executable, "-P", __file__],
        input=pickle.dumps(files),
        capture_output=True,
        env=os.environ | CHILD_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(path)},
    )
    if child.returncode:
        cause = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ValueError(f"the process that converts it ended with status {child.returncode}: {cause}")
    return child.stdout.rpartition(b"\n")[2]  # a library may have printed before it


def convert(files: dict[str, bytes]) -> bytes:
    """Returns a line of JSON with the `tokenizer`, its `named_tokens` and `class`, or with an `error`."""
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
    config["tokenizer_class"] = _class_name(parsed) if saved is None else GENERIC_CLASS
    for option in ("auto_map", "fast_tokenizer_files"):  # they name files that are not among these
        config.pop(option, None)
    if saved is not None:
        saved |= {"truncation": None, "padding": None}  # training scripts save theirs
        if (saved.get("pre_tokenizer") or {}).get("type") == "ByteLevel" and "add_prefix_space" in config:
            saved["pre_tokenizer"]["add_prefix_space"] = bool(config["add_prefix_space"])
        listed |= {token["content"]: token["id"] for token in saved.setdefault("added_tokens", [])}

    loaded = _load(parsed)
    backend = _backend(loaded, parsed, listed) if saved is None else loaded.backend_tokenizer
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

    if saved is None and definition["model"]["type"] == "Unigram":  # some classes assume a place for it
        unknown_id = backend.model.token_to_id(loaded.unk_token or "")
        definition["model"] |= {} if unknown_id is None else {"unk_id": unknown_id}

    named = {}
    for role in ("bos_token", "eos_token", "unk_token"):
        token = getattr(loaded, role)
        named[role] = default if token in (None, "", END_OF_TEXT) else token
    named["pad_token"] = loaded.pad_token
    return {"tokenizer": json.dumps(definition), "named_tokens": named, "class": type(loaded).__name__}


def _parse(files: dict[str, bytes]) -> dict[str, Any]:
    """Parses the files that will be used. They may have a byte order mark, and Windows' line ends."""
    parsed: dict[str, Any] = {}
    for name, data in files.items():
        if "tokenizer.json" in files and name in ("vocab.json", "merges.txt"):
            continue
        try:
            if name in SENTENCEPIECE_FILES:
                parsed.setdefault("spiece.model", _checked_sentencepiece(data))
            elif name.endswith(".txt"):  # in vocab.txt an empty line has an id too
                lines = [line.decode("utf-8-sig") for line in data.splitlines()]
                parsed[name] = lines if name == "vocab.txt" else list(filter(None, lines))
            elif not isinstance(parsed.setdefault(name, json.loads(data)), dict):
                raise ValueError("it must hold a JSON object")
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error
    if "tokenizer.json" in parsed and not isinstance(parsed["tokenizer.json"].get("model"), dict):
        raise ValueError("it is JSON, but has no `model`, as a tokenizer.json does")
    return parsed


def _checked_sentencepiece(data: bytes) -> bytes:
    from sentencepiece import SentencePieceProcessor

    try:
        SentencePieceProcessor().LoadFromSerializedProto(data)
    except (RuntimeError, OSError):
        raise ValueError("it is not a SentencePiece model, or is damaged") from None
    return data


def _class_name(parsed: dict[str, Any]) -> str:
    """Returns the class that the files name, if it reads such files, and else the usual one for them."""
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES, tokenizer_class_from_name

    model = parsed.pop("config.json", {})
    name: str = (
        parsed["tokenizer_config.json"].get("tokenizer_class")
        or model.get("tokenizer_class")
        or TOKENIZER_MAPPING_NAMES.get(model.get("model_type"))
        or GENERIC_CLASS
    )
    found = tokenizer_class_from_name(name)
    if found is None and "merges.txt" not in parsed:
        raise ValueError(f"its class, {name}, is not part of transformers, and no code is run from a model")
    reads = set(getattr(found, "vocab_files_names", {}).values())
    if "merges.txt" in parsed:
        return name if "merges.txt" in reads else GPT2_CLASS
    if name == BYTES_CLASS or reads & parsed.keys():
        return name
    if "spiece.model" in parsed:
        return name if reads & {*SENTENCEPIECE_FILES} else GENERIC_CLASS
    return "BertTokenizer"


def _load(parsed: dict[str, Any]) -> Any:
    """Loads a copy of the files in plain UTF-8, so that nothing else in their folder changes the result."""
    from transformers import AutoTokenizer, PreTrainedConfig

    with tempfile.TemporaryDirectory(prefix="gpt2-serve-tokenizer-") as folder:
        for name, content in parsed.items():
            if isinstance(content, bytes):
                for each in SENTENCEPIECE_FILES:  # each class looks for one of these names
                    Path(folder, each).write_bytes(content)
            else:
                text = "\n".join(content) if isinstance(content, list) else json.dumps(content)
                Path(folder, name).write_bytes(text.encode())
        try:
            return AutoTokenizer.from_pretrained(
                folder, config=PreTrainedConfig(), trust_remote_code=False, local_files_only=True
            )
        except Exception as error:
            name = parsed["tokenizer_config.json"]["tokenizer_class"]
            if name == GENERIC_CLASS:
                raise
            if isinstance(error, ImportError):  # it needs a word splitter, such as MeCab or jieba
                raise _python_only(name) from error
            raise ValueError(f"its class, {name}, does not load: {str(error).strip()}") from error


def _backend(loaded: Any, parsed: dict[str, Any], listed: dict[str, int]) -> Any:
    """Returns the tokenizer of a class, or builds one where the class has none, or a wrong one."""
    name = type(loaded).__name__
    # T5Tokenizer assumes T5's own file: it ignores do_lower_case, byte fallback and the model's type.
    is_plain_sentencepiece = name in ("T5Tokenizer", GENERIC_CLASS) and "spiece.model" in parsed
    if loaded.is_fast and not is_plain_sentencepiece:
        return loaded.backend_tokenizer
    if "spiece.model" in parsed:
        backend = _sentencepiece(loaded, parsed)
    elif (
        hasattr(loaded, "wordpiece_tokenizer") or getattr(loaded, "subword_tokenizer_type", "") == "wordpiece"
    ):
        backend = _wordpiece(loaded, parsed["vocab.txt"])
    else:
        backend = _bytes(loaded) if name == BYTES_CLASS else None
    if backend:
        _add_tokens(backend, loaded, listed)
    if not backend or not (loaded.is_fast or _agree(backend, loaded)):
        raise _python_only(name)
    return backend


def _python_only(name: str) -> ValueError:
    return ValueError(
        f"its class, {name}, runs only in Python, and no conversion gives the same tokens. "
        "If there is a tokenizer.json that does, name it with --tokenizer"
    )


def _sentencepiece(loaded: Any, parsed: dict[str, Any]) -> Any:
    """Builds a tokenizer that follows the SentencePiece model's own settings."""
    from tokenizers import Regex, normalizers

    plain = {"tokenizer_config.json": {"tokenizer_class": GENERIC_CLASS}}
    backend = _load(plain | {"spiece.model": parsed["spiece.model"]}).backend_tokenizer
    steps: list[Any] = []
    if hasattr(loaded, "non_printing_characters_re"):  # GPT-SW3's
        steps += [
            normalizers.Replace(Regex(loaded.non_printing_characters_re.pattern), ""),
            *(normalizers.Replace(space, " ") for space in sorted(loaded.whitespaces) if space),
            normalizers.NFC(),
        ]
    elif parsed["tokenizer_config.json"].get("do_lower_case"):
        steps.append(normalizers.Lowercase())
    steps.append(backend.normalizer)
    # SentencePiece's NFKC composes a kana with its voicing mark, which the library's copy of it does not.
    if "é" in backend.normalizer.normalize_str("e\u0301"):
        steps.append(normalizers.NFC())
    backend.normalizer = normalizers.Sequence(steps)
    return backend


def _wordpiece(loaded: Any, lines: list[str]) -> Any:
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

    basic: Any = getattr(loaded, "basic_tokenizer", None) or getattr(loaded, "word_tokenizer", None)
    if not hasattr(basic, "tokenize_chinese_chars"):  # such as MeCab, which needs a dictionary
        return None
    backend = Tokenizer(
        models.WordPiece({line: i for i, line in enumerate(lines)}, unk_token=loaded.unk_token)
    )
    options = {"strip_accents": basic.strip_accents, "lowercase": basic.do_lower_case}
    cleaning = normalizers.BertNormalizer(handle_chinese_chars=basic.tokenize_chinese_chars, **options)
    backend.normalizer = normalizers.Sequence([normalizers.NFC(), cleaning])
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return backend


def _bytes(loaded: Any) -> Any:
    """Builds ByT5's tokenizer, which has three special tokens and then a token for each byte."""
    from tokenizers import Tokenizer, decoders, models

    ids = {loaded.convert_ids_to_tokens(i): i for i in range(loaded.offset)}
    ids |= {f"<0x{byte:02X}>": byte + loaded.offset for byte in range(256)}
    backend = Tokenizer(models.BPE(ids, merges=[], byte_fallback=True))
    backend.decoder = decoders.ByteFallback()
    return backend


def _add_tokens(backend: Any, loaded: Any, listed: dict[str, int]) -> None:
    """Gives a rebuilt tokenizer its class's added tokens, and those that the class puts round a text."""
    from tokenizers.processors import TemplateProcessing

    named = {*listed, *map(str, loaded.special_tokens_map.values())}
    for index, token in sorted(loaded.added_tokens_decoder.items()):
        if token.content in named or backend.token_to_id(token.content) is None:
            backend.add_tokens([token])
        if token.content.startswith("<extra_id_"):  # T5's and ByT5's are in no file, but count as vocabulary
            listed.setdefault(token.content, index)
    own, whole = loaded.encode("a", add_special_tokens=False), loaded.encode("a")
    start = next(i for i in range(len(whole) + 1) if whole[i : i + len(own)] == own)
    sides = [
        {"id": side, "ids": ids, "tokens": loaded.convert_ids_to_tokens(ids)}
        for side, ids in (("before", whole[:start]), ("after", whole[start + len(own) :]))
    ]
    backend.post_processor = TemplateProcessing("before $A after", special_tokens=sides)


def _agree(backend: Any, loaded: Any) -> bool:
    """Returns whether a rebuilt tokenizer gives its class's ids."""
    special = loaded.all_special_tokens
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    pieces = sorted(loaded.get_vocab().keys() - added)
    words = [piece.strip("#▁") for piece in pieces[:: len(pieces) // 500 + 1]]
    texts = [*PROBES, *(joiner.join(words[i::20]) for i in range(20) for joiner in ("", " ")), *special]
    bare = {"add_special_tokens": False}
    return all(backend.encode(text, **bare).ids == loaded.encode(text, **bare) for text in texts)


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers starts seconds sooner without it
    sys.stdout.buffer.write(b"\n" + convert(pickle.load(sys.stdin.buffer)))
