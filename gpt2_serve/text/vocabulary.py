"""Loads a tokenizer: finds its files, builds it once in a process, and names its special tokens."""

import io
import json
import os
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models

from gpt2_serve.errors import StartupError
from gpt2_serve.machine.home import cache_folder
from gpt2_serve.messages import Encoded
from gpt2_serve.models import model_files
from gpt2_serve.models.file_versions import content_digest
from gpt2_serve.models.pickles import unpickle
from gpt2_serve.models.saved_model import CHARACTERS
from gpt2_serve.models.weight_files import raise_if_out_of_memory
from gpt2_serve.text.conversion import BYTES_CLASS, GPT2_CLASS, SENTENCEPIECE_FILES, converted, digest_of
from gpt2_serve.text.encoding import Piece, TextEncoder
from gpt2_serve.text.token_bytes import is_byte_level

SETTINGS_FILES = ["tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"]
# Queued work is stored under a digest of these, in this order, so the list must never change.
FILES = ["tokenizer.json", "vocab.json", "merges.txt", *SETTINGS_FILES]
# These count only where there is no tokenizer among the former.
OTHER_VOCABULARIES = [*SENTENCEPIECE_FILES, "vocab.txt"]
TEMPLATE_FILE = "chat_template.jinja"
BY_SUFFIX = {
    ".json": "tokenizer.json",
    ".txt": "vocab.txt",
    ".model": "spiece.model",
    ".pkl": CHARACTERS,
}
WHAT_LOADS = "tokenizer.json, vocab.json and merges.txt, vocab.txt, a SentencePiece .model, or meta.pkl"

Files = dict[str, Path]  # by the name that transformers gives each

GPT2_END_OF_TEXT_ID = 50256

# Chinese and Japanese, with their punctuation and full-width forms. Korean is written with spaces.
UNSPACED = r"[\p{Han}\x{3001}-\x{312F}\x{31F0}-\x{31FF}\x{FE10}-\x{FE1F}\x{FE30}-\x{FE6F}\x{FF01}-\x{FF9F}]"
NO_SUCH_TOKEN = "<|no unknown token|>"


class NoTokenizerStartupError(StartupError):
    """The source could be read, and has none. The name ends as `HubStartupError` explains."""


class SharedTokenizer:
    """What identical files have in common. GPT-2's takes about 40 MB."""

    tokenizer: Tokenizer
    encoder: TextEncoder
    named_tokens: dict[str, str | None]

    def __init__(self, digest: str) -> None:
        self.digest = digest
        self._building, self.is_built = threading.Lock(), False

    @cached_property
    def size(self) -> int:
        return int(max(self.tokenizer.get_vocab().values())) + 1

    def build_once(self, contents: dict[str, bytes]) -> None:
        with self._building:
            if not self.is_built:
                self._build(contents)
                self.is_built = True

    def _build(self, contents: dict[str, bytes]) -> None:
        if CHARACTERS in contents:
            self.tokenizer, class_name = read_characters(contents[CHARACTERS]), None
            named = dict.fromkeys(("bos_token", "eos_token", "unk_token", "pad_token"))
        else:
            result = converted(contents, cache_folder() / "tokenizers")
            self.tokenizer = Tokenizer.from_str(result["tokenizer"])
            named, class_name = result["named_tokens"], result["class"]
        _repair(self.tokenizer)
        self.encoder = TextEncoder(self.tokenizer)
        # BERT's tokenizer names neither, but puts [CLS] before every text and [SEP] after it.
        for role, ids in (("bos_token", self.encoder.opening), ("eos_token", self.encoder.closing)):
            if named[role] is None and ids:
                named[role] = self.tokenizer.id_to_token(ids[0])
        self.named_tokens = named
        # Under the digest of their files alone, these two kinds have given other ids. Results must not mix.
        has_class = "merges.txt" in contents and "tokenizer.json" not in contents and class_name != GPT2_CLASS
        has_bytes = (
            self.tokenizer.token_to_id("Ġ") is not None and self.tokenizer.token_to_id("a</w>") is None
        )
        if (has_class and has_bytes) or (self.encoder.closing and is_byte_level(self.tokenizer)):
            self.digest = digest_of([self.digest.encode(), b"2"])


_in_use: weakref.WeakValueDictionary[str, SharedTokenizer] = weakref.WeakValueDictionary()
_looking_up = threading.Lock()


def _after_fork() -> None:
    """Forgets what the parent's other threads were doing, since they will never finish it here."""
    global _looking_up
    _looking_up = threading.Lock()
    for key in [key for key, shared in _in_use.items() if not shared.is_built]:
        del _in_use[key]
    # If this variable asks for it, the library waits for its pool of threads, which is gone too.
    if "TOKENIZERS_PARALLELISM" in os.environ:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"


os.register_at_fork(after_in_child=_after_fork)


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer with its named tokens. It never changes, so any number of threads can share it."""

    shared: SharedTokenizer
    files: tuple[Path, ...]  # those that decide the tokens
    file_digests: tuple[bytes, ...]  # as they were read, since they may be gone by now

    @property
    def tokenizer(self) -> Tokenizer:
        return self.shared.tokenizer

    @property
    def encoder(self) -> TextEncoder:
        return self.shared.encoder

    @property
    def named_tokens(self) -> dict[str, str | None]:
        """The special tokens, by role."""
        return dict(self.shared.named_tokens)

    @property
    def digest(self) -> str:
        """Of the files as they were when they were read."""
        return self.shared.digest

    @property
    def size(self) -> int:
        return self.shared.size

    @property
    def eos_id(self) -> int | None:
        return self._id_of("eos_token")

    @property
    def bos_id(self) -> int | None:
        return self._id_of("bos_token")

    @property
    def special_ids(self) -> frozenset[int]:
        return frozenset(i for i, token in self.tokenizer.get_added_tokens_decoder().items() if token.special)

    def encode(self, text: str, keep: int, special: bool = True) -> Encoded:
        """Counts a prompt's tokens, and returns the last `keep` of them."""
        return Encoded.end_of(self.encoder.join(self.encoder.encode([Piece(text, 0, False)]), special), keep)

    def _id_of(self, role: str) -> int | None:
        token = self.named_tokens[role]
        return None if token is None else self.tokenizer.token_to_id(token)

    def end_of_text_ids(self, configs: Sequence[dict[str, Any]], vocab_size: int) -> list[int]:
        """Returns the ids that end a document. `configs` are the model's config and generation config."""
        return self._named_ids(configs, "eos_token_id", self.eos_id, vocab_size)

    def start_id(self, configs: Sequence[dict[str, Any]], vocab_size: int) -> int | None:
        """Returns the id that an empty prompt stands for: a start token, or else an end-of-text token."""
        starts = self._named_ids(configs[::-1], "bos_token_id", self.bos_id, vocab_size)
        # A fine-tune may name its own start token in just one place, and keep GPT-2's in the others.
        own = [token for token in starts if token != GPT2_END_OF_TEXT_ID]
        return next(iter(own or starts or self.end_of_text_ids(configs, vocab_size)), None)

    def _named_ids(
        self, configs: Sequence[dict[str, Any]], key: str, own: int | None, vocab_size: int
    ) -> list[int]:
        """Returns the ids that the model's files have under a key, and then the tokenizer's own."""
        ids: list[Any] = []
        for config in configs:
            named = config.get(key)
            ids += named if isinstance(named, list) else [named]
        # A model trained on a new tokenizer often keeps GPT2Config's default, which is then a plain word.
        # In GPT-NeoX's it is an added token, but a run of spaces.
        added = self.tokenizer.get_added_tokens_decoder().get(GPT2_END_OF_TEXT_ID)
        if added is None or added.content.isspace():
            ids = [token for token in ids if token != GPT2_END_OF_TEXT_ID]
        return list(dict.fromkeys(i for i in [*ids, own] if isinstance(i, int) and 0 <= i < vocab_size))


def load_vocabulary(source: str, revision: str | None = None) -> Vocabulary:
    """Loads the tokenizer of a folder, a file or a hub id, without importing transformers or torch."""
    files = _find_files(source, revision)
    try:
        contents = {name: path.read_bytes() for name, path in files.items()}
        digests = tuple(map(content_digest, contents.values()))
        return Vocabulary(_shared_tokenizer(_deciding(files, contents)), tuple(files.values()), digests)
    except Exception as error:  # the library raises nothing more specific
        place = source if Path(source).is_file() else next(iter(files.values())).parent
        raise_if_out_of_memory(f"the tokenizer in {place}", error)
        raise StartupError(f"the tokenizer in {place} cannot be read: {error}") from error


def _shared_tokenizer(contents: dict[str, bytes]) -> SharedTokenizer:
    """Returns the tokenizer of these files. A thread waits only for another that builds the same one."""
    key = digest_of([repr(list(contents)).encode(), *contents.values()])
    with _looking_up:
        shared = _in_use.setdefault(key, SharedTokenizer(key))
    shared.build_once(contents)
    return shared


def built_tokenizer(digest: str) -> SharedTokenizer | None:
    """Returns the tokenizer with this digest, if anything in this process holds it."""
    with _looking_up:
        return next((each for each in _in_use.values() if each.is_built and each.digest == digest), None)


def _find_files(source: str, revision: str | None) -> Files:
    """Returns the files that decide the tokens."""
    if Path(source).is_file():
        return _with_file(Path(source))
    folder = model_files.fetch(source, revision, FILES, role="tokenizer")
    files = _present(folder, FILES)
    if "tokenizer.json" in files or {"vocab.json", "merges.txt"} <= files.keys():
        return files

    others = [*OTHER_VOCABULARIES, CHARACTERS, "config.json", *SETTINGS_FILES]
    folder = model_files.fetch(source, model_files.commit_of(source, folder), others, role="tokenizer")
    if vocabularies := _present(folder, OTHER_VOCABULARIES):
        return vocabularies | _settings(folder)
    if characters := _present(folder, [CHARACTERS]):
        return characters
    named = _class_in(folder / "tokenizer_config.json") or _class_in(folder / "config.json")
    if named == BYTES_CLASS:
        return _settings(folder)
    raise NoTokenizerStartupError(
        f"{source!r} has no tokenizer ({WHAT_LOADS}){f' for its {named}' if named else ''}: save one beside "
        "the model with tokenizer.save_pretrained(), or name one, as in --tokenizer openai-community/gpt2"
    )


def local_files(source: str) -> list[Path]:
    """Returns each place that a tokenizer in a folder or a file may be read from. A hub id has none."""
    if not os.path.exists(source):
        return []
    names = *FILES, *OTHER_VOCABULARIES, CHARACTERS, TEMPLATE_FILE, "config.json"
    path = Path(source)
    return [path, *map(path.with_name, names)] if path.is_file() else [path / name for name in names]


def _deciding(files: Files, contents: dict[str, bytes]) -> dict[str, bytes]:
    """Returns the files' contents. Of the model's config.json, only what chooses a tokenizer is kept."""
    if "config.json" in files:
        config = model_files.read_json(files["config.json"])
        chosen = {key: config.get(key) for key in ("tokenizer_class", "model_type")}
        return contents | {"config.json": json.dumps(chosen).encode()}
    return contents


def _with_file(path: Path) -> Files:
    """Returns a file, with the settings beside it if it has the name that transformers gives it."""
    if path.name == "tokenizer.json":
        return _present(path.parent, FILES)
    if path.name in ("vocab.json", "merges.txt"):
        if len(pair := _present(path.parent, ["vocab.json", "merges.txt"])) < 2:
            raise StartupError(f"tokenizer {str(path)!r} needs both vocab.json and merges.txt in its folder")
        return pair | _present(path.parent, SETTINGS_FILES)
    if path.name in OTHER_VOCABULARIES:
        return {path.name: path} | _settings(path.parent)
    if path.suffix.lower() not in BY_SUFFIX or path.name in (*SETTINGS_FILES, "config.json"):
        raise StartupError(f"{str(path)!r} is not a tokenizer: name a folder, or {WHAT_LOADS}")
    return {BY_SUFFIX[path.suffix.lower()]: path}


def _settings(folder: Path) -> Files:
    """Returns the tokenizer's settings, and the model's config if the class is left to that."""
    is_named = _class_in(folder / "tokenizer_config.json")
    return _present(folder, SETTINGS_FILES if is_named else [*SETTINGS_FILES, "config.json"])


def _class_in(config: Path) -> str | None:
    return model_files.read_json(config).get("tokenizer_class")


def _present(folder: Path, names: list[str]) -> Files:
    return {name: folder / name for name in names if (folder / name).is_file()}


def read_characters(data: bytes) -> Tokenizer:
    """Reads nanoGPT's meta.pkl, a vocabulary of single characters. Raises ValueError for anything else."""
    try:
        meta = unpickle(io.BytesIO(data), plain=True)
    except Exception as error:  # a damaged pickle can raise anything
        raise ValueError(f"it is not nanoGPT's meta.pkl: {error}") from error
    ids = meta.get("stoi") if isinstance(meta, dict) else None
    if not isinstance(ids, dict) or not ids:
        raise ValueError("it has no stoi. For GPT-2's vocabulary, use --tokenizer openai-community/gpt2")
    if not all(isinstance(key, str) and len(key) == 1 and type(i) is int for key, i in ids.items()):
        raise ValueError("its stoi must map single characters to ids")
    if len(set(ids.values())) < len(ids) or min(ids.values()) < 0:
        raise ValueError("its stoi must give each character an id of its own, from 0")
    return Tokenizer(models.BPE(ids, merges=[]))


def _repair(tokenizer: Tokenizer) -> None:
    """Fits a tokenizer to generation, where its own steps would lose characters or garble the text."""
    model, splits = tokenizer.model, _kinds_of_split(tokenizer)
    if isinstance(model, models.BPE) and model.unk_token is None and "ByteLevel" not in splits:
        model.unk_token = NO_SUCH_TOKEN  # so a character that it lacks is an error, and is not dropped
    if tokenizer.decoder is None:
        tokenizer.decoder = _decoder_for(tokenizer, splits)
    if isinstance(tokenizer.decoder, decoders.WordPiece):
        # WordPiece keeps no spaces, and its decoder puts one before every Chinese character.
        closing_up = decoders.Replace(Regex(f"(?<={UNSPACED}) | (?={UNSPACED})"), "")
        tokenizer.decoder = decoders.Sequence([tokenizer.decoder, decoders.Fuse(), closing_up])


def _kinds_of_split(tokenizer: Tokenizer) -> set[str]:
    """Returns the types of the steps that come before the model."""
    kinds: set[str] = set()
    for step in filter(lambda step: step is not None, (tokenizer.normalizer, tokenizer.pre_tokenizer)):
        json.loads(step.__getstate__(), object_hook=lambda each: kinds.add(each.get("type", "")))
    return kinds


def _decoder_for(tokenizer: Tokenizer, splits: set[str]) -> decoders.Decoder:
    """Returns the decoder that undoes a tokenizer's steps. One that was trained by hand often has none."""
    model = tokenizer.model
    if "ByteLevel" in splits:
        return decoders.ByteLevel()
    if "Metaspace" in splits:
        return decoders.Metaspace()
    if prefix := getattr(model, "continuing_subword_prefix", None):
        return decoders.WordPiece(prefix)
    if suffix := getattr(model, "end_of_word_suffix", None):
        return decoders.BPEDecoder(suffix)
    if isinstance(model, models.WordLevel) and splits & {"Whitespace", "WhitespaceSplit", "BertPreTokenizer"}:
        return decoders.WordPiece(cleanup=False)
    return decoders.Fuse()
