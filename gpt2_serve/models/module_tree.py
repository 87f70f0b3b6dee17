"""Finds the tensors that a PyTorch module would compute with now, through its wrappers and PEFT's layers.

Layers are told by their attributes, so PEFT need not be installed.
"""

import json
from collections.abc import Mapping
from typing import Any

from gpt2_serve.errors import StartupError, quote
from gpt2_serve.models.config import quantized
from gpt2_serve.models.formats.lora import LoraConfig
from gpt2_serve.models.state_dict import unwrapped


def transformers_model_in(module: Any) -> Any:
    """Returns the outermost transformers model. Wrappers pass its attributes on, so classes decide."""
    for each in module.modules():
        if any(kind.__name__ == "PreTrainedModel" for kind in type(each).__mro__):
            return each
    raise StartupError(
        f"a {type(module).__name__} holds no transformers model: "
        "if it has GPT-2's weights under transformers' names, pass its state dict, with config="
    )


class ActiveAdapter(LoraConfig):
    """An adapter's config, with each layer's own rank and scale, which a program may have changed."""

    merge_first = "call merge_adapter() first, and unmerge_adapter() afterwards"

    def __init__(self, name: str, config: Any) -> None:
        # Whatever the initialization did to the base's weights, they are read as they are now.
        super().__init__(f"adapter {name!r}", options_of(config) | {"init_lora_weights": True})
        self.name, self.trains_biases = name, self._raw.get("bias", "none") != "none"
        self._ranks: dict[str, int] = {}
        self._scales: dict[str, float] = {}
        self._rows: dict[str, list[int]] = {}

    def note(self, module: str, layer: Any) -> None:
        """Copies what a layer has now, so that the layer need not be kept."""
        if self.name in getattr(layer, "r", ()):
            self._ranks[module] = int(layer.r[self.name])
            self._scales[module] = float(layer.scaling[self.name])
        if self.name in getattr(layer, "token_indices", ()):
            self._rows[module] = list(layer.token_indices[self.name])

    def rank(self, module: str) -> int:
        return self._ranks.get(unwrapped(module)) or super().rank(module)

    def scale(self, module: str) -> float:
        scale = self._scales.get(unwrapped(module))
        return super().scale(module) if scale is None else scale

    def token_indices(self, module: str) -> list[int] | None:
        return self._rows.get(unwrapped(module))


def options_of(config: Any) -> dict[str, Any]:
    """Returns a PEFT config, or a dict of one, as it would be read back from its file."""
    options = dict(config) if isinstance(config, Mapping) else config.to_dict()
    return dict(json.loads(json.dumps(options, default=_plain)))


def _plain(value: Any) -> object:
    return sorted(value) if isinstance(value, set) else str(value)


class ModuleTree:
    """Holds a module's weights by name, and what an adapter that is active and not merged changes in them."""

    def __init__(self, source: str, root: Any, model: Any) -> None:
        """`model` is the transformers model within `root`."""
        self.weights: dict[str, Any] = {}
        self.changes: dict[str, Any] = {}  # under the names of an adapter's file
        self.adapter: ActiveAdapter | None = None
        self.has_merged = False  # whether PEFT has added an adapter to `weights`
        self._source, self._model = source, model
        self._configs: dict[str, Any] = {}
        self._has_copies = False
        self._visit(root, "")

    @property
    def adapts_embedding_or_head(self) -> bool:
        return any(unwrapped(name).startswith(("wte.", "lm_head.")) for name in self.changes)

    @property
    def trains_its_base(self) -> bool:
        """Whether the adapter's file would hold some of `weights` too, and so be merged."""
        return self._has_copies or bool(self.adapter and self.adapter.trains_biases)

    def _visit(self, module: Any, prefix: str) -> None:
        own, children = vars(module), module._modules  # `named_children` lists a shared layer only once
        prefix = "model." if module is self._model else prefix
        self._configs |= own.get("peft_config") or own.get("_peft_config") or {}
        if type(module).__module__.startswith("torch.ao."):
            raise quantized(f"model {self._source!r} has a {module._get_name()} of torch.ao's")
        if "prompt_encoder" in children:
            ActiveAdapter(module.active_adapter, module.active_peft_config)  # which refuses it by name
        if "token_adapter" in children:
            self._visit(module.token_adapter, prefix)
        elif "original_module" in children and "modules_to_save" in children:
            copies, active = module.modules_to_save, module.active_adapters
            is_copied = active and not module.disable_adapters and all(name in copies for name in active)
            self._has_copies |= bool(is_copied)
            self._visit(copies[active[0]] if is_copied else module.original_module, prefix)
        elif "base_layer" in children:
            self._visit(module.base_layer, prefix)
            self._add_changes(module, prefix.removesuffix("."))
        else:
            self.weights |= dict(module.named_parameters(prefix[:-1], recurse=False, remove_duplicate=False))
            for name, child in children.items():
                if child is not None:
                    self._visit(child, f"{prefix}{name}.")

    def _add_changes(self, layer: Any, module: str) -> None:
        if layer.merged and layer.disable_adapters:  # its next forward pass would change the weights
            raise StartupError(
                f"model {self._source!r} has an adapter that is both merged and disabled: "
                "call unmerge_adapter() first"
            )
        self.has_merged |= bool(layer.merged)
        if layer.merged or layer.disable_adapters:
            return
        for name in layer.active_adapters:
            holders = ((part, getattr(layer, part)) for part in layer.adapter_layer_names)
            parts = {part: holder[name] for part, holder in holders if name in holder}
            if not parts:
                continue
            self._adapter_named(name).note(unwrapped(module), layer)
            if name in getattr(layer, "lora_magnitude_vector", ()):
                parts["lora_magnitude_vector"] = layer.lora_magnitude_vector[name]
            for part, held in parts.items():
                key = f"{module}.{'token_adapter.' if part == 'trainable_tokens_delta' else ''}{part}"
                self.changes |= {key: held} if hasattr(held, "shape") else dict(held.named_parameters(key))

    def _adapter_named(self, name: str) -> ActiveAdapter:
        if name not in self._configs:
            raise StartupError(f"adapter {name!r} has no config here: pass the whole PEFT model")
        self.adapter = self.adapter or ActiveAdapter(name, self._configs[name])
        if name != self.adapter.name:
            raise StartupError(
                f"model {self._source!r} has several active adapters, {quote(self.adapter.name)} and "
                f"{quote(name)}: choose one with set_adapter(), or call merge_adapter() first"
            )
        return self.adapter
