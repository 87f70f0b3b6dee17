"""Finds that long texts have too many tokens, without encoding them whole."""

from collections.abc import Iterator, Sequence, Sized
from typing import TypeVar

from more_itertools import constrained_batches

from gpt2_serve.messages import Encoded
from gpt2_serve.services.interface import TokenizerService

LONG_TEXT = 100_000  # characters. Fewer take a tenth of a second, and are always counted exactly
MAX_CHARACTERS_PER_TOKEN = 256  # twice as many as GPT-2's longest token has

Text = TypeVar("Text", bound=Sized)


class AtLeast(int):
    """A count that was not finished. A message says so."""

    def __str__(self) -> str:
        return f"at least {int(self)}"

    def __format__(self, spec: str) -> str:
        return str(self)

    def __add__(self, other: int) -> "AtLeast":
        return AtLeast(int(self) + int(other))

    def __mul__(self, other: int) -> "AtLeast":
        return AtLeast(int(self) * int(other))

    __radd__, __rmul__ = __add__, __mul__


async def fewest_tokens(tokenizer: TokenizerService, text: str, limit: int) -> AtLeast:
    """Returns a lower bound on a text's token count. It stops counting above the limit."""
    if len(text) <= LONG_TEXT:
        return AtLeast(0)
    return AtLeast(
        await tokenizer.fewest_tokens(text[: max(MAX_CHARACTERS_PER_TOKEN * limit, LONG_TEXT)], limit)
    )


async def fewest_of_all(
    tokenizer: TokenizerService, texts: Sequence[str], limit: int
) -> tuple[list[AtLeast], AtLeast]:
    """As `fewest_tokens`, for each long text, and for all the others together."""
    long: list[AtLeast] = []
    for text in texts:
        if len(text) > LONG_TEXT and sum(long) <= limit:
            long.append(await fewest_tokens(tokenizer, text, limit))
    short = [text for text in texts if len(text) <= LONG_TEXT]
    return long, AtLeast(max(await fewest_tokens(tokenizer, "\n".join(short), limit) - len(short), 0))


def in_groups(texts: Sequence[Text]) -> Iterator[list[Text]]:
    """Shares texts out among calls, so that a refusal need not wait for them all. A long one goes alone."""
    return map(list, constrained_batches(texts, LONG_TEXT, strict=False))


async def encode_prompts(
    tokenizer: TokenizerService, texts: Sequence[str], context: int, special: bool, may_cut: bool
) -> list[Encoded]:
    """As the tokenizer's `encode`. A caller that may not cut a prompt must refuse one above the context.

    That one may have no ids, and those after it may be left out.
    """
    found: list[Encoded] = []
    for group in in_groups(texts):
        if not may_cut and (fewest := await fewest_tokens(tokenizer, group[0], context)) > context:
            return [*found, Encoded(fewest, ())]
        found += await tokenizer.encode(group, context, special)
        if not may_cut and any(prompt.count > context for prompt in found):
            break
    return found
