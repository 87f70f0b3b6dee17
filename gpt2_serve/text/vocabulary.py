"""Loads a tokenizer as transformers would, with the `tokenizers` library alone."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from gpt2_serve import model_files
from gpt2_serve.errors import StartupError
from gpt2_serve.messages import Encoded
from gpt2_serve.text.encoding import Piece, TextEncoder

# Queued work is stored under a digest of these, in this order, so the list must never change.
FILES = [
    "tokenizer.json",
    "vocab.json",
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
]
END_OF_TEXT = "<|endoftext|>"
GPT2_END_OF_TEXT_ID = 50256


@dataclass(frozen=True)
class Vocabulary:
    """Configured once and never changed, so that any number of threads can share it."""

    tokenizer: Tokenizer
    encoder: TextEncoder
    named_tokens: dict[str, str | None]  # by role
    files: tuple[Path, ...]

    @cached_property
    def size(self) -> int:
        return int(max(self.tokenizer.get_vocab().values())) + 1

    @property
    def eos_id(self) -> int | None:
        return self._id_of("eos_token")

    @property
    def bos_id(self) -> int | None:
        return self._id_of("bos_token")

    @property
    def special_ids(self) -> frozenset[int]:
        return frozenset(i for i, token in self.tokenizer.get_added_tokens_decoder().items() if token.special)

    def encode(self, text: str, keep: int) -> Encoded:
        """Counts a prompt's tokens, and returns the last `keep` of them."""
        return Encoded.end_of(self.encoder.join(self.encoder.encode([Piece(text, 0, False)]), True), keep)

    def _id_of(self, role: str) -> int | None:
        token = self.named_tokens[role]
        return None if token is None else self.tokenizer.token_to_id(token)

    def end_of_text_ids(self, model_folder: Path, vocab_size: int) -> list[int]:
        """The ids that end a document, for the model or the tokenizer. The first also starts one."""
        ids: list[Any] = []
        for name in ("config.json", "generation_config.json"):
            named = model_files.read_json(model_folder / name).get("eos_token_id")
            ids += named if isinstance(named, list) else [named]
        # A model trained on a new tokenizer often keeps GPT2Config's default, which is then a plain word.
        if GPT2_END_OF_TEXT_ID not in self.tokenizer.get_added_tokens_decoder():
            ids = [token for token in ids if token != GPT2_END_OF_TEXT_ID]
        return list(
            dict.fromkeys(i for i in [*ids, self.eos_id] if isinstance(i, int) and 0 <= i < vocab_size)
        )


def load_vocabulary(source: str, revision: str | None = None) -> Vocabulary:
    folder = model_files.fetch(source, revision, FILES, role="tokenizer")
    files = tuple(folder / name for name in FILES if (folder / name).is_file())
    names = {path.name for path in files}
    if "tokenizer.json" not in names and not {"vocab.json", "merges.txt"} <= names:
        raise StartupError(
            f"{source!r} has no tokenizer (tokenizer.json, or vocab.json and merges.txt): save one beside "
            "the model with tokenizer.save_pretrained(), or name one, as in --tokenizer openai-community/gpt2"
        )
    config = model_files.read_json(folder / "tokenizer_config.json")
    config |= model_files.read_json(folder / "special_tokens_map.json")
    try:
        tokenizer = _read_whole(folder) if "tokenizer.json" in names else _read_parts(folder, config)
        _configure(tokenizer, config)
        encoder = TextEncoder(tokenizer)
    except StartupError:
        raise
    except Exception as error:  # the library raises nothing more specific
        raise StartupError(f"the tokenizer in {folder} cannot be read: {error}") from error
    default = END_OF_TEXT if tokenizer.token_to_id(END_OF_TEXT) is not None else None
    named = {role: _text_of(config.get(role)) or default for role in ("bos_token", "eos_token", "unk_token")}
    return Vocabulary(tokenizer, encoder, named | {"pad_token": _text_of(config.get("pad_token"))}, files)


def _read_text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig")


def _read_whole(folder: Path) -> Tokenizer:
    tokenizer: Tokenizer = Tokenizer.from_str(_read_text(folder / "tokenizer.json"))
    return tokenizer


def _read_parts(folder: Path, config: dict[str, Any]) -> Tokenizer:
    lines = _read_text(folder / "merges.txt").split("\n")
    pairs = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    vocab = model_files.read_json(folder / "vocab.json")
    tokenizer = Tokenizer(models.BPE(vocab, [(left, right) for left, right in pairs]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    if config.get("add_bos_token"):
        bos = _text_of(config.get("bos_token")) or END_OF_TEXT
        added = model_files.read_json(folder / "added_tokens.json")
        tokenizer.post_processor = processors.TemplateProcessing(
            single=["bos", "$A"],
            special_tokens=[{"id": "bos", "ids": [(vocab | added)[bos]], "tokens": [bos]}],
        )
    added_tokens = {
        i: {"content": text} for text, i in model_files.read_json(folder / "added_tokens.json").items()
    }
    added_tokens |= {int(i): token for i, token in config.get("added_tokens_decoder", {}).items()}
    for expected, token in sorted(added_tokens.items()):
        tokenizer.add_tokens([AddedToken(**token)])
        if tokenizer.token_to_id(token["content"]) != expected:
            raise StartupError(
                f"the tokenizer in {folder} has a gap in its ids before added token {expected}"
            )
    return tokenizer


def _configure(tokenizer: Tokenizer, config: dict[str, Any]) -> None:
    tokenizer.no_truncation()  # training scripts save theirs into tokenizer.json
    tokenizer.no_padding()
    if isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel) and "add_prefix_space" in config:
        tokenizer.pre_tokenizer.add_prefix_space = bool(config["add_prefix_space"])
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    specials = [END_OF_TEXT, *(token for role, token in config.items() if role.endswith("_token"))]
    for name in ("additional_special_tokens", "extra_special_tokens"):
        more = config.get(name) or []
        specials += more.values() if isinstance(more, dict) else more
    for text in map(_text_of, specials):
        if text and text not in added and tokenizer.token_to_id(text) is not None:
            tokenizer.add_special_tokens([text])


def _text_of(token: Any) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None
