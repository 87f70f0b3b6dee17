"""Generates, scores and embeds text with GPT-2 models: through `LLM` in this process, or as a server.

The names in `__all__` are public, and so is `lm_eval.Backend`. Every other module is internal.
"""

import importlib
import sys

from gpt2_serve.errors import ContextLengthExceeded, InvalidRequest, ServeError, StartupError

if sys.platform == "win32":
    raise ImportError("gpt2-serve needs Linux or macOS. On Windows, install it under WSL.")

TYPE_CHECKING = False  # importing `typing` would take longer than all the rest
if TYPE_CHECKING:
    from gpt2_serve.llm import LLM
    from gpt2_serve.results import Alternative, ChatChoice, Choice, Logprobs, TextScore, TokenScore, WordScore

__version__ = "0.3.0"
__all__ = [
    "LLM",
    "Alternative",
    "ChatChoice",
    "Choice",
    "ContextLengthExceeded",
    "InvalidRequest",
    "Logprobs",
    "ServeError",
    "StartupError",
    "TextScore",
    "TokenScore",
    "WordScore",
]


def __getattr__(name: str) -> object:
    """Imports a public class, or the module `lm_eval`, when it is first used."""
    if name == "lm_eval":
        return importlib.import_module(".lm_eval", __name__)
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from gpt2_serve.machine.shortage import naming_shortages

    with naming_shortages():
        return getattr(importlib.import_module(".llm" if name == "LLM" else ".results", __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
