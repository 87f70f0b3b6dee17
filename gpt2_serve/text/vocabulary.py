"""Loads a checkpoint's tokenizer, and finds its special tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from gpt2_serve.errors import StartupError
from gpt2_serve.messages import Encoded
from gpt2_serve.models.weight_files import raise_if_out_of_memory
from gpt2_serve.text.encoding import Piece, TextEncoder
from gpt2_serve.text.files import FILES as FILES
from gpt2_serve.text.files import find_files, read_files
from gpt2_serve.text.loading import SharedTokenizer, shared_tokenizer

GPT2_END_OF_TEXT_ID = 50256


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer with its named tokens. It never changes, so any number of threads can share it."""

    _shared: SharedTokenizer
    files: tuple[Path, ...]  # those that decide the tokens

    @property
    def tokenizer(self) -> Tokenizer:
        return self._shared.tokenizer

    @property
    def encoder(self) -> TextEncoder:
        return self._shared.encoder

    @property
    def named_tokens(self) -> dict[str, str | None]:
        """The special tokens, by role."""
        return dict(self._shared.named_tokens)

    @property
    def digest(self) -> str:
        """Of the files as they were when they were read."""
        return self._shared.digest

    @property
    def size(self) -> int:
        return self._shared.size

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
    files = find_files(source, revision)
    try:
        return Vocabulary(shared_tokenizer(read_files(files)), tuple(files.values()))
    except Exception as error:  # the library raises nothing more specific
        place = source if Path(source).is_file() else next(iter(files.values())).parent
        raise_if_out_of_memory(f"the tokenizer in {place}", error)
        raise StartupError(f"the tokenizer in {place} cannot be read: {error}") from error
