"""Targets for a model's files. Each input opens, or a `StartupError` names its fault.

An input is a file's path, and its content. The model's other files are sound. No hub is ever asked.
"""

import contextlib
import io
import pickle
import zipfile
from dataclasses import replace

import torch
from safetensors.torch import save

from gpt2_serve.errors import InvalidRequest, StartupError
from gpt2_serve.models.checkpoint import read_checkpoint
from gpt2_serve.models.config import ModelConfig, read_defaults, shapes
from gpt2_serve.models.saved_model import find_model
from gpt2_serve.models.spec import GPT2_TOKENIZER, _own_tokenizer
from gpt2_serve.sampling_params import SamplingParams
from gpt2_serve.text.chat_files import load_chat_template
from gpt2_serve.text.chat_template import TRANSCRIPT, render
from gpt2_serve.text.vocabulary import load_vocabulary
from tests.fuzz.targets import Target, as_bytes, lines

SIZES = {"vocab_size": 5, "n_positions": 4, "n_embd": 2, "n_layer": 1, "n_head": 1}
STATE = {name: torch.ones(shape) for name, shape in shapes(ModelConfig(**SIZES))}
LINEAR = {
    name: each.T.contiguous() if each.dim() == 2 and "c_" in name else each for name, each in STATE.items()
}
LORA = {
    "base_model.model.transformer.h.0.attn.c_attn.lora_A.weight": torch.ones(1, 2),
    "base_model.model.transformer.h.0.attn.c_attn.lora_B.weight": torch.ones(6, 1),
    "base_model.model.transformer.wte.token_adapter.trainable_tokens_delta": torch.ones(1, 2),
}
CONFIG = SIZES | {
    "model_type": "gpt2", "n_inner": 8, "activation_function": "gelu_fast", "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True, "tie_word_embeddings": True, "architectures": ["GPT2LMHeadModel"],
    "hidden_size": 2, "eos_token_id": 0,
}  # fmt: skip
ADAPTER = {
    "peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 1, "lora_alpha": 2, "use_rslora": True,
    "rank_pattern": {"c_fc": 2}, "alpha_pattern": {"h.0.*c_attn": 4}, "use_dora": False, "revision": "main",
    "modules_to_save": ["ln_f"], "trainable_token_indices": {"wte": [1]}, "init_lora_weights": True,
}  # fmt: skip
GENERATION = {
    "do_sample": True, "temperature": 0.7, "top_k": 3, "top_p": 0.9, "length_penalty": 2, "num_beams": 2,
    "bad_words_ids": [[1, 2]], "suppress_tokens": [1], "early_stopping": "never", "max_new_tokens": 2,
    "min_length": 1, "max_length": 3, "repetition_penalty": 1.1, "forced_eos_token_id": 0,
}  # fmt: skip
WEIGHTS = save(STATE)
FILES = {
    "whole/config.json": CONFIG,
    "whole/generation_config.json": GENERATION,
    "whole/model.safetensors": WEIGHTS,
    "adapter/adapter_config.json": ADAPTER,
    "adapter/adapter_model.safetensors": save(LORA),
    "adapter/tokenizer_config.json": {"eos_token": {"content": "<|endoftext|>"}, "added_tokens_decoder": {}},
    "shards/config.json": CONFIG,
    "shards/model.safetensors.index.json": {"weight_map": {"wte.weight": "a.safetensors"}},
    "shards/a.safetensors": WEIGHTS,
    "linear/config.json": {"n_layer": 1, "n_head": 1, "block_size": 4, "bias": True},
    "linear/weights.safetensors": save(LINEAR),
    "linear/meta.pkl": pickle.dumps({"stoi": {"a": 4}}),
}


def _replacing(folder, files, use):
    """Writes the files. Returns a check that calls `use` with a folder, while one of them is replaced."""
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(as_bytes(content))

    def check(data):
        name, _, content = data.partition(b"\n")
        if (name := name.decode("latin-1")) in files:
            (folder / name).write_bytes(content)
            try:
                use((folder / name).parent)
            finally:
                (folder / name).write_bytes(as_bytes(files[name]))

    return check


def _open(folder):
    base = str(folder.with_name("whole")) if folder.name == "adapter" else None  # never the file's own
    with contextlib.suppress(StartupError):
        _own_tokenizer(find_model(str(folder), base=base))
    with contextlib.suppress(StartupError):
        checkpoint = read_checkpoint(find_model(str(folder), base=base))
        for name, shape in shapes(config := checkpoint.config):
            checkpoint.tensor(name, *shape)
        float(config.layer_norm_epsilon)
        defaults, _ = read_defaults(checkpoint.generation_json, True, config.vocab_size, config.n_positions)
        hash(SamplingParams(**defaults))


@contextlib.contextmanager
def configs(folder):
    seeds = [lines(name, content) for name, content in FILES.items() if name.endswith(".json")]
    yield Target(_replacing(folder, FILES, _open), seeds)


@contextlib.contextmanager
def weights(folder):
    """A length or a checksum stops most changes, so `header` and `pickle` are put into a sound file."""

    def saved(**options):
        content = {"model": LINEAR, "model_args": SIZES, "config": {"dataset": "plays"}}
        torch.save(content, file := io.BytesIO(), **options)
        return file.getvalue()

    end = 8 + int.from_bytes(WEIGHTS[:8], "little")
    with zipfile.ZipFile(io.BytesIO(saved(pickle_protocol=4))) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    replacing = _replacing(folder, FILES | {"nano/ckpt.pt": b""}, _open)

    def check(data):
        kind, _, content = data.partition(b"\n")
        if kind == b"header":
            data = lines(
                "whole/model.safetensors", len(content).to_bytes(8, "little") + content + WEIGHTS[end:]
            )
        elif kind == b"pickle":
            with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
                for name, member in (members | {"archive/data.pkl": content}).items():
                    archive.writestr(name, member)
            data = lines("nano/ckpt.pt", file.getvalue())
        replacing(data)

    seeds = [lines(name, content) for name, content in FILES.items() if not name.endswith(".json")]
    seeds += [lines("header", WEIGHTS[8:end]), lines("pickle", members["archive/data.pkl"])]
    seeds += [lines("nano/ckpt.pt", saved(_use_new_zipfile_serialization=new)) for new in (True, False)]
    yield Target(check, seeds)


@contextlib.contextmanager
def chat_files(folder):
    """A template that opens must render a chat, or refuse it."""
    named = [{"name": "default", "template": "{{ messages | tojson }}{{ eos_token }}"}]
    files = {
        "a/tokenizer_config.json": {"chat_template": named, "tokenizer_class": "GPT2", "pad_token": "a"},
        "a/special_tokens_map.json": {"sep_token": {"content": "b"}},
        "b/chat_template.jinja": "{% generation %}{{ raise_exception('No.') }}{% endgeneration %}",
        "setting/chat.jinja": TRANSCRIPT,
    }
    gpt2 = load_vocabulary(GPT2_TOKENIZER)

    def use(place):
        setting = str(place / "chat.jinja") if place.name == "setting" else None
        with contextlib.suppress(StartupError, InvalidRequest):
            template = load_chat_template(setting, str(place), replace(gpt2, files=tuple(place.iterdir())))
            if template.source:
                render(template.source, template.tokens, [{"role": "user", "content": "Hi"}]).encode()

    yield Target(_replacing(folder, files, use), [lines(*each) for each in files.items()])
