"""Checks that every flow makes."""

from collections.abc import Sequence

from gpt2_serve.errors import InvalidRequest, LimitExceeded, ModelNotFound, quote


def over_limit(what: str, value: int, limit: int, param: str) -> LimitExceeded | None:
    return LimitExceeded(f"{what} is {value}, and the limit is {limit:d}.", param) if value > limit else None


def check_limit(what: str, value: int, limit: int, param: str) -> None:
    if fault := over_limit(what, value, limit, param):
        raise fault


def bad_ids(ids: Sequence[int], vocab_size: int, param: str) -> InvalidRequest | None:
    for token in (min(ids), max(ids)) if ids else ():
        if not 0 <= token < vocab_size:
            return InvalidRequest(
                f"{param} holds token id {quote(token)}, but ids run from 0 to {vocab_size - 1}.", param
            )
    return None


def check_ids(ids: Sequence[int], vocab_size: int, param: str) -> None:
    if fault := bad_ids(ids, vocab_size, param):
        raise fault


def served_name(asked: str, names: Sequence[str]) -> str:
    for name in names:
        if asked in (name, name.rpartition("/")[2]):
            return name
    raise ModelNotFound(
        f"The model {quote(asked)} is not served here. Use {' or '.join(names)}, or name none.", "model"
    )
