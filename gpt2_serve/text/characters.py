"""Reads nanoGPT's meta.pkl, a vocabulary of single characters, and runs no code from it."""

import io
import pickle
from typing import NoReturn

from tokenizers import Tokenizer, models

from gpt2_serve.models.outlines import check_memo


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise ValueError(f"it refers to {module}.{name}, but may hold only plain data")


def read_characters(data: bytes) -> Tokenizer:
    """Returns the tokenizer. Raises ValueError if the data is not such a vocabulary."""
    try:
        check_memo(file := io.BytesIO(data))
        meta = _PlainData(file).load()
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
