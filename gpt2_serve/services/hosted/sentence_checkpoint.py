"""Downloads a checkpoint for sentence-transformers, and checks its files before the library acts on them."""

import json
import re
from pathlib import Path

from gpt2_serve.errors import StartupError, quote
from gpt2_serve.models.model_files import commit_of, fetch, read_json
from gpt2_serve.services.hosted.pretrained import SMALL_FILES, fetch_model

AFTER_POOLING = ("Dense", "LayerNorm", "Dropout", "Normalize")
# The Transformer module's options that may have any value. Others name a tokenizer elsewhere, or go straight
# to from_pretrained, where they could ask for code from the hub or for unsafe unpickling.
FREE_OPTIONS = ("max_seq_length", "do_lower_case", "unpad_inputs", "query_length", "document_length")
DEFAULT_OPTIONS = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
}


def fetch_checkpoint(source: str, revision: str | None = None) -> tuple[Path, list[Path]]:
    """Returns the folder to load, and every file that can change a vector."""
    folder = fetch(source, revision, SMALL_FILES)
    commit = commit_of(source, folder)
    modules = _read_modules(folder) if (folder / "modules.json").is_file() else [("Transformer", "")]
    subfolders = [path for _, path in modules if path]
    if subfolders:  # the weights at the root are fetched below, in one format
        fetch(source, commit, [f"{path}/*" for path in subfolders])
    encoder_path = modules[0][1]
    encoder_folder, files = fetch_model(str(folder / encoder_path) if encoder_path else source, commit)

    for file in encoder_folder.glob("sentence_*_config.json"):
        for name, value in read_json(file).items():
            if value and name not in FREE_OPTIONS and value != DEFAULT_OPTIONS.get(name):
                raise StartupError(f"{file.name} sets {name} to {quote(value)}, which is not supported")
    for path in (path for kind, path in modules if kind == "Dense"):
        # The library would import anything under torch, and use Tanh in the place of anything else.
        name = read_json(folder / path / "config.json").get("activation_function", "torch.nn.Tanh")
        if not name.startswith("torch.nn."):
            raise StartupError(f"the activation_function {quote(name)} of {path} is not supported")

    files += sorted(file for path in subfolders for file in (folder / path).glob("*.*"))
    return folder, files + sorted(folder.glob("*.json"))


def _read_modules(folder: Path) -> list[tuple[str, str]]:
    """Returns the class name and the path of each module. Only the library's own classes are allowed."""
    modules = json.loads((folder / "modules.json").read_bytes())
    kinds = [module["type"] for module in modules]
    own = [re.fullmatch(r"sentence_transformers\.(?:\w+\.)*(\w+)", kind) for kind in kinds]
    names = [match[1] if match else "" for match in own]
    if names[:2] != ["Transformer", "Pooling"] or not set(names[2:]) <= set(AFTER_POOLING):
        listed = ", ".join(name or kind for name, kind in zip(names, kinds, strict=True))
        raise StartupError(
            f"modules.json lists {listed}, but only sentence-transformers' own Transformer, then its "
            f"Pooling, then any of {', '.join(AFTER_POOLING)} are supported"
        )
    paths = [module["path"] for module in modules]
    if any(Path(path).is_absolute() or ".." in Path(path).parts for path in paths):
        raise StartupError("modules.json names a path outside the model's folder")
    return list(zip(names, paths, strict=True))
