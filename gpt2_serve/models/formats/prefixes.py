"""Removes what a trainer's wrappers put in the names of a model's weights."""

import re

from gpt2_serve.errors import StartupError, quote
from gpt2_serve.models.formats.base import Stored
from gpt2_serve.models.saved_model import SavedModel

# Of DataParallel, Opacus, torch.compile, Lightning and FSDP, which may wrap a model or any of its parts.
_WRAPPER = (
    r"(?:module|_module|_orig_mod|_forward_module|_original_module"
    r"|_fsdp_wrapped_module|_fpw_module|_checkpoint_wrapped_module)\."
)
_WRAPPERS = re.compile(rf"^(?:{_WRAPPER}|model\.|transformer\.)+|(?<=\.){_WRAPPER}")
# A tensor that each model has once, in GPT-2's names or ZeRO-transformer's. Its prefix is that of the body.
_LANDMARK = re.compile(
    rf"(|.*\.)(?:h\.0\.(?:{_WRAPPER})*ln_1\.(?:{_WRAPPER})*weight|blocks\.0\.(?:{_WRAPPER})*attn\.slopes)"
)


def unwrapped(name: str) -> str:
    """Removes the parts of a name that well-known wrappers add."""
    return _WRAPPERS.sub("", name)


def without_prefix(model: SavedModel, saved: dict[str, Stored]) -> tuple[dict[str, Stored], bool]:
    """Returns the tensors under the model's own names, and whether no wrapper may have added weights."""
    prefixes = sorted(found[1] for name in saved if (found := _LANDMARK.fullmatch(name)))
    if len(prefixes) > 1:
        if not (model.is_pretrained and "transformer." in prefixes):  # the one that transformers reads
            raise StartupError(
                f"model {model.source!r} holds {len(prefixes)} models, under the prefixes {quote(prefixes)}: "
                "save the weights of the one to serve without the others"
            )
        prefixes = ["transformer."]
    prefix = unwrapped(prefixes[0]) if prefixes else ""
    # The head is beside the body, so it may share only the start of the body's prefix.
    starts = [prefix[: dot.end()] for dot in re.finditer(r"^|\.", prefix)][::-1]
    names: dict[str, str] = {}
    for name in saved:
        own = unwrapped(name)
        own = own.removeprefix(next(filter(own.startswith, starts)))
        if (first := names.setdefault(own, name)) != name:
            raise StartupError(
                f"model {model.source!r} holds both {quote(first)} and {quote(name)}, and either may be its "
                f"{quote(own)}: save the weights without the other"
            )
    has_own_wrapper = prefix or any("model" in each.split(".") for each in prefixes)
    return {own: saved[name] for own, name in names.items()}, not has_own_wrapper
