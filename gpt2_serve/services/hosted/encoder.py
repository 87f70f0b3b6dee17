"""Turns texts into vectors, with the modules that sentence-transformers loads or with BERT's pooler.

The library's `encode` pads a batch and pools it whole, so a vector's last digits would depend on its
neighbours. Here the other modules run on one text at a time, and on the CPU no text is padded.
"""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import sentence_transformers
import torch
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling
from torch import Tensor, nn

from gpt2_serve.engine.torch_build import torch_platform
from gpt2_serve.errors import InternalError, InvalidRequest, ServeError, StartupError, quote, too_long
from gpt2_serve.machine.shortage import shortage
from gpt2_serve.messages import EmbedBatch, EmbedderInfo, Embedding, PoolingConfig
from gpt2_serve.models.file_versions import digest
from gpt2_serve.models.fingerprint import fingerprint
from gpt2_serve.models.model_files import commit_of, fetch, read_json
from gpt2_serve.services.hosted import pretrained
from gpt2_serve.services.hosted.runner import TokenizedInput
from gpt2_serve.services.hosted.torch_state import one_thread, quiet_loading
from gpt2_serve.services.token_counts import AtLeast

POOLER = PoolingConfig(("pooler",), dense=False, normalize=False)
VECTOR = "sentence_embedding"  # its key among the features that the modules pass along
LIBRARIES = ("sentence-transformers", "transformers", "tokenizers")

AFTER_POOLING = ("Dense", "LayerNorm", "Dropout", "Normalize")
# The Transformer module's options that may have any value. Others name a tokenizer elsewhere, or go straight
# to from_pretrained, where they could ask for code from the hub or for unsafe unpickling.
FREE_OPTIONS = ("max_seq_length", "do_lower_case", "unpad_inputs", "query_length", "document_length")
DEFAULT_OPTIONS = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
}


class EncoderInput(NamedTuple):
    ids: list[int]
    whole_tokens: int  # before truncation
    pooling: PoolingConfig


class SentenceEncoder:
    def __init__(
        self, source: str, on_gpu: bool | str = False, threads: int | None = None, revision: str | None = None
    ) -> None:
        folder, files = fetch_checkpoint(source, revision)
        contents = _digest(folder, files)
        with quiet_loading():
            loaded: Any = sentence_transformers.SentenceTransformer(
                str(folder),
                device="cpu",
                trust_remote_code=False,
                local_files_only=True,
                model_kwargs={"dtype": torch.float32},
            )
        for tensor in (*loaded.parameters(), *loaded.buffers()):
            tensor.data = tensor.data.clone()  # they are mapped from their file, and would change with it
        if _digest(*fetch_checkpoint(str(folder))) != contents:
            raise StartupError("its files changed while they were read: try again")
        self._model = loaded.transformers_model
        if self._model.config.is_encoder_decoder:
            raise StartupError(f"it is a {type(self._model).__name__}, and not an encoder alone")
        # sentence-transformers drops the report of missing weights, but transformers marks those it loaded.
        weights = self._model.named_parameters()
        missing = [name for name, weight in weights if not getattr(weight, "_is_hf_initialized", False)]
        pretrained.check_weights(source, self._model, missing, needs_pooler=False)
        has_pooler = getattr(self._model, "pooler", None) is not None and not missing

        self._set_up_tokenizer(source, loaded)
        own = self._set_up_pooling(loaded)
        default = own if (folder / "modules.json").is_file() else POOLER
        self._placement = pretrained.ModelDevice(
            self._model, self._tokenizer, on_gpu, self._head, threads=threads
        )
        self.can_batch, self.chunk_tokens = self._placement.can_batch, self._placement.chunk_tokens
        self.max_padding = self._placement.max_padding

        probe = EmbedBatch({0: pretrained.PROBE}, "", default if has_pooler else own, truncate=True)
        (sample,) = self.run([self.tokenize(probe, 0)])
        identity = contents, self._placement.kernels_name, torch_platform(str(self._placement.device))
        width = len(sample.vector) // 4
        self.info = EmbedderInfo(
            fingerprint(identity, LIBRARIES), default, width, self._max_tokens, has_pooler, contents
        )

    def _set_up_tokenizer(self, source: str, loaded: Any) -> None:
        self._tokenizer = pretrained.thread_safe_tokenizer(source, loaded.tokenizer)
        self._long_inputs = pretrained.LongInputs(self._tokenizer)
        self._max_tokens = pretrained.max_input_tokens(self._model, loaded.tokenizer)
        special = self._tokenizer.encode(pretrained.PROBE).special_tokens_mask
        self._num_opening, self._num_closing = special.index(0), special[::-1].index(0)
        self._truncates_left = loaded.tokenizer.truncation_side == "left"
        self._prompt: str = loaded.prompts.get(loaded.default_prompt_name) or ""
        self._prompt_length = 0  # in tokens, which pooling leaves out if the checkpoint says so
        if self._prompt and not loaded[1].include_prompt:
            self._prompt_length = loaded.preprocess([""], prompt=self._prompt)["prompt_length"]

    def _set_up_pooling(self, loaded: Any) -> PoolingConfig:
        """Splits the modules into the parts that a request can replace. Returns the checkpoint's choice."""
        _, pooling, *head = loaded
        modes = (pooling.pooling_mode,) if isinstance(pooling.pooling_mode, str) else pooling.pooling_mode
        self._poolings = {
            choice: Pooling(pooling.embedding_dimension, choice, pooling.include_prompt)
            for choice in (modes, ("cls",), ("mean",))
        }
        # truncate_dim shortens a vector after the last module, so it then no longer has length 1.
        self._truncate_dim: int | None = loaded.truncate_dim or None
        last = head[-1] if head and not self._truncate_dim else None
        normalizes = (
            isinstance(last, Normalize) and last.module_input_name == last.module_output_name == VECTOR
        )
        self._head = nn.Sequential(*head[: -1 if normalizes else None])
        return PoolingConfig(modes, dense=bool(len(self._head) or self._truncate_dim), normalize=normalizes)

    def tokenize(self, batch: EmbedBatch, index: int) -> TokenizedInput:
        """Tokenizes one of the batch's texts, and truncates or refuses a long one. Any thread may call it."""
        text, limit = batch.texts[index], self._max_tokens
        whole = self._prompt + text
        if not batch.truncate and (fewest := self._long_inputs.fewest_tokens(whole, limit)) > limit:
            raise too_long(batch.param, index, text, fewest, limit)
        keep_end = self._truncates_left if batch.keep_end is None else batch.keep_end
        read = self._long_inputs.enough_of(whole, limit, keep_end)
        (encoding,) = self._tokenizer.encode_batch_fast([read])  # `encode` keeps the GIL
        count = len(encoding) if len(read) == len(whole) else AtLeast(len(encoding))
        if count > limit and not batch.truncate:
            raise too_long(batch.param, index, text, count, limit)
        if not count:
            raise InvalidRequest(f"{batch.param}[{index}] has no tokens to embed.", batch.param)
        ids = encoding.ids
        if count > limit:
            kept = self._num_opening if keep_end else limit - self._num_closing
            ids = ids[:kept] + ids[count - limit + kept :]
        return TokenizedInput(index, len(ids), EncoderInput(ids, count, batch.pooling))

    @torch.inference_mode()
    @one_thread()
    def run(self, inputs: list[TokenizedInput]) -> list[Embedding]:
        """Embeds texts in one forward pass. Shorter ones are padded at the end."""
        texts: list[EncoderInput] = [item.content for item in inputs]
        device, longest = self._placement.device, max(len(text.ids) for text in texts)
        ids = torch.tensor([text.ids + [0] * (longest - len(text.ids)) for text in texts], device=device)
        lengths = torch.tensor([[len(text.ids)] for text in texts], device=device)
        mask = torch.arange(longest, device=device) < lengths
        output = self._model(input_ids=ids, attention_mask=mask.long())
        vectors = [self._pool(output, index, text) for index, text in enumerate(texts)]
        joined = torch.cat(vectors).cpu()
        if not joined.isfinite().all():
            raise FloatingPointError("a vector is not finite")
        return [
            Embedding(vector.numpy().astype("<f4").tobytes(), len(text.ids), text.whole_tokens)
            for vector, text in zip(joined.split([len(v) for v in vectors]), texts, strict=True)
        ]

    def _pool(self, output: Any, index: int, text: EncoderInput) -> Tensor:
        """Returns the vector of one text of the pass."""
        config = text.pooling
        vector: Tensor
        if config.modes == POOLER.modes:
            vector = output.pooler_output[index]
        else:
            states = output.last_hidden_state[index : index + 1, : len(text.ids)]  # [1, T, D]
            features = {"token_embeddings": states, "prompt_length": self._prompt_length}
            features = self._poolings[config.modes](features)
            if config.dense:
                vector = self._head(features)[VECTOR][0, : self._truncate_dim]
            else:
                vector = features[VECTOR][0]
        return nn.functional.normalize(vector, dim=0) if config.normalize else vector

    def failure(self, item: TokenizedInput, error: Exception) -> ServeError:
        cause = shortage(error) or type(error).__name__
        return InternalError(f"The embedding model failed on text {item.index}: {cause}.")

    def close(self) -> None:
        self._placement.close()


def _digest(folder: Path, files: list[Path]) -> str:
    """Hashes each file with its place. Queued work is stored under the result, so it must never change."""
    each = sorted((os.path.relpath(file, folder), digest([file])) for file in set(files))
    return hashlib.blake2b(ascii(each).encode(), digest_size=16).hexdigest()


def fetch_checkpoint(source: str, revision: str | None = None) -> tuple[Path, list[Path]]:
    """Downloads a checkpoint, and checks its files before sentence-transformers acts on them.

    Returns the folder to load, and every file that can change a vector.
    """
    folder = fetch(source, revision, pretrained.SMALL_FILES)
    commit = commit_of(source, folder)
    modules = _read_modules(folder) if (folder / "modules.json").is_file() else [("Transformer", "")]
    subfolders = [path for _, path in modules if path]
    if subfolders:  # the weights at the root are fetched below, in one format
        fetch(source, commit, [f"{path}/*" for path in subfolders])
    encoder_path = modules[0][1]
    encoder_folder, files = pretrained.fetch_model(
        str(folder / encoder_path) if encoder_path else source, commit
    )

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
