"""Keeps a cell of CSV from running as a formula in a spreadsheet, in a way that can be undone."""

import re

_FORMULA = re.compile(r"[\t\r]|[\s\0]*[-=+@＝＋－＠]")
_HARMLESS = re.compile(r" *([-+][\d.,]+([eE][-+]?\d+)?%?|-+) *")  # a signed number, or a dash


def needs_guard(text: str) -> bool:
    """A text that already looks guarded gets one more apostrophe, so that it comes back with its own."""
    bare = text.lstrip("'")
    return bool(_FORMULA.match(bare)) and not _HARMLESS.fullmatch(bare)


def unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and needs_guard(cell) else cell
