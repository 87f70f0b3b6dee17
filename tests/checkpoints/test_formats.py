"""nanoGPT's and ZeRO-transformer's files, and bare state dicts, load as they are or are refused in a line."""

import argparse
import collections
import json
import pickle
import re
import shutil
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import GPT2DoubleHeadsModel, GPT2ForSequenceClassification, GPT2Model

from gpt2_serve.errors import StartupError
from gpt2_serve.models.checkpoint import MAX_ALIBI_CONTEXT
from gpt2_serve.models.config import ModelConfig
from gpt2_serve.models.spec import resolve, tokenizer_source
from gpt2_serve.models.state_dict import saved_dict
from gpt2_serve.models.weight_files import read_index, read_tensor, view_of
from gpt2_serve.services.generator.load import open_model
from gpt2_serve.settings import Settings
from tests.checkpoints import saved
from tests.checkpoints.saved import IDS, assert_computes
from tests.models import open_checkpoint, oracle_logits


def refusal(source, **options):
    with pytest.raises(StartupError) as caught:
        open_checkpoint(str(source), **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def tokenizer_of(source):
    return tokenizer_source(Settings(model=str(source)))[0]


@pytest.mark.parametrize(("bias", "prefix"), [(False, "_orig_mod."), (True, "")])
def test_nanogpt_loads_by_file_and_by_folder(bias, prefix, tmp_path):
    state = saved.nanogpt_state(bias=bias)
    path = saved.save_nanogpt(state | {"transformer.h.0.attn.bias": torch.ones(1, 1, 4, 4)}, tmp_path, prefix)
    assert_computes(saved.nanogpt_logits(state), path)
    checkpoint = open_checkpoint(str(tmp_path))
    assert checkpoint.files == (path,)
    expected = {"model_type": "gpt2", "n_positions": saved.CONTEXT, "activation_function": "gelu"}
    assert checkpoint.config_json.items() >= expected.items()
    assert "/home" not in json.dumps(checkpoint.config_json)


def test_nanogpts_bare_weights_load_beside_their_model_args(tmp_path):
    state = saved.nanogpt_state()
    torch.save(state, tmp_path / "final.pt")
    assert "nothing gives its n_head" in refusal(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(saved.nanogpt_args(state)))
    assert_computes(saved.nanogpt_logits(state), tmp_path)


def test_a_fork_of_nanogpt_with_other_layers_is_refused(tmp_path):
    state = saved.nanogpt_state() | {"transformer.h.0.mlp.gate.weight": torch.ones(2, 2)}
    assert "'h.0.mlp.gate.weight', which no nanoGPT" in refusal(saved.save_nanogpt(state, tmp_path))


def test_a_checkpoint_that_training_writes_over_is_not_read_further(tmp_path):
    path = saved.save_nanogpt(saved.nanogpt_state(), tmp_path)
    checkpoint = open_checkpoint(str(path))
    path.write_bytes(b"")
    with pytest.raises(StartupError, match="has changed since it was opened"):
        checkpoint.tensor("ln_f.weight", saved.WIDTH)


def test_nanogpts_vocabulary_is_its_datasets_or_else_gpt2s(tmp_path):
    assert tokenizer_of(saved.save_nanogpt(saved.nanogpt_state(50304), tmp_path)) == "openai-community/gpt2"
    path = saved.save_nanogpt(saved.nanogpt_state(), tmp_path / "out" / "run")
    with pytest.raises(StartupError, match=r"has 20 tokens.*--tokenizer data/plays/meta\.pkl"):
        tokenizer_of(path)
    for meta in (tmp_path / "data" / "plays" / "meta.pkl", path.with_name("meta.pkl")):
        meta.parent.mkdir(parents=True, exist_ok=True)
        meta.touch()
        assert tokenizer_of(path) == tokenizer_of(path.parent) == str(meta)


@pytest.mark.parametrize("bias", [True, False])
def test_zero_transformer_loads_and_its_context_can_be_extended(bias, tmp_path):
    state, path = saved.zero_state(bias=bias), tmp_path / "1_3b.pth"
    torch.save(state, path)
    assert open_checkpoint(str(path)).config.n_positions == saved.CONTEXT
    assert_computes(saved.zero_logits(state, 4 * IDS), path, 4 * IDS, max_model_len=40)
    assert f"limit of {MAX_ALIBI_CONTEXT}" in refusal(path, max_model_len=MAX_ALIBI_CONTEXT + 1)
    with pytest.raises(StartupError, match="--tokenizer EleutherAI/gpt-neox-20b"):
        tokenizer_of(path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"blocks.1.attn.slopes": torch.ones(3)}, "the same in every block"),
        ({"wpe.weight": torch.ones(16, 12)}, "'wpe.weight', which no ZeRO-transformer"),
        ({"blocks.1.attn.key.bias": None}, "named blocks.1.attn.key.bias"),
    ],
)
def test_another_model_with_alibi_is_refused(changes, cause, tmp_path):
    torch.save(saved.zero_state() | changes, tmp_path / "model.pth")
    assert cause in refusal(tmp_path)


def test_max_model_len_only_shortens_a_table_of_positions(base):
    model, folder = base
    assert_computes(oracle_logits(model, IDS), folder, max_model_len=len(IDS))
    assert open_checkpoint(str(folder), max_model_len=10).config_json["n_positions"] == 10
    assert "has only 16 positions" in refusal(folder, max_model_len=17)


def recompressed(state, path):
    torch.save(state, path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


BARE = {
    "epoch[3].pt": torch.save,
    "old.pth": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "compressed.bin": recompressed,
    "tutorial.pt": lambda state, path: torch.save({"epoch": 3, "model_state_dict": state}, path),
    "lightning.ckpt": lambda state, path: torch.save(
        {"state_dict": {f"model.{name}": tensor for name, tensor in state.items()}}, path
    ),
    "best.safetensors": lambda state, path: save_file({k: v.clone() for k, v in state.items()}, path),
}


@pytest.mark.parametrize("name", BARE)
def test_a_state_dict_loads_beside_its_config(name, base, tmp_path):
    model, folder = base
    BARE[name](model.state_dict(), tmp_path / name)
    assert "has no config.json" in refusal(tmp_path)
    shutil.copy(folder / "config.json", tmp_path)
    (tmp_path / "training_args.bin").touch()
    for source in (tmp_path, tmp_path / name):
        assert_computes(oracle_logits(model, IDS), source)
    assert tokenizer_of(tmp_path / name) == str(tmp_path)


def test_one_shard_stands_for_all(base, tmp_path):
    base[0].save_pretrained(tmp_path, max_shard_size="5KB")
    files = open_checkpoint(str(tmp_path)).files
    assert len(files) > 1
    assert open_checkpoint(str(files[1])).files == files


@pytest.mark.parametrize("kind", [GPT2Model, GPT2DoubleHeadsModel])
def test_a_model_that_holds_a_language_model_loads(kind, base, tmp_path):
    kind.from_pretrained(base[1]).save_pretrained(tmp_path)
    assert_computes(oracle_logits(base[0], IDS), tmp_path)


def test_a_classifier_is_known_by_its_head_too(base, tmp_path):
    model = GPT2ForSequenceClassification.from_pretrained(base[1])
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_text(json.dumps(model.config.to_dict() | {"architectures": None}))
    assert "--task text-classification" in refusal(tmp_path)


def content(data):
    return lambda _, path: path.write_bytes(data)


def archive(model, path):
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("model/config.json", "{}")


NOT_MODELS = {
    "it is empty": content(b""),
    "Git LFS pointer": content(b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n"),
    "HTML page": content(b"\n<!DOCTYPE html><title>Sign in</title>"),
    "GGUF": content(b"GGUF\3\0\0\0"),
    "TensorFlow": content(b"\x89HDF\r\n\x1a\n"),
    "cut short": content(b"PK\3\4" + bytes(99)),
    "not a pickle that torch.save() writes": content(pickle.dumps({"stoi": {"a": 0}}, 4)),
    "unpack it": archive,
    "GPT2LMHeadModel, and no code from a file is run": torch.save,
    "it pickles transformers.models.gpt2": lambda model, path: torch.save(
        {"model": model, "loss": torch.ones(1)}, path
    ),
    "several state dicts (['net'], ['ema'])": lambda model, path: torch.save(
        dict.fromkeys(("net", "ema"), model.state_dict()), path
    ),
    "holds a Tensor": lambda _, path: torch.save(torch.ones(2), path),
    "holds 'state', and no weights": lambda _, path: torch.save({"state": {}}, path),
    "is not a GPT-2 (its weights begin 'fc.weight')": lambda _, path: torch.save(
        {"fc.weight": torch.ones(2)}, path
    ),
    "'lm_head.bias', which no GPT-2 has": lambda model, path: torch.save(
        model.state_dict() | {"lm_head.bias": torch.ones(20)}, path
    ),
}


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize("cause", NOT_MODELS)
def test_a_file_that_cannot_load_gets_one_line(cause, base, tmp_path):
    shutil.copy(base[1] / "config.json", tmp_path)
    NOT_MODELS[cause](base[0], tmp_path / "model.pt")
    assert cause in refusal(tmp_path / "model.pt")


def test_a_look_into_a_pickle_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"model": Payload(), "model_args": {"n_head": 2}}, tmp_path / "ckpt.pt")
    assert saved_dict(tmp_path / "ckpt.pt")["model_args"] == {"n_head": 2}
    assert "more than plain tensors" in refusal(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_opening_finds_missing_weights_and_a_missing_tokenizer(base, tmp_path):
    shutil.copytree(base[1], tmp_path, dirs_exist_ok=True)
    with pytest.raises(StartupError, match="has no tokenizer"):
        open_model(resolve(Settings(model=str(tmp_path))))
    (tmp_path / "config.json").write_text(json.dumps(base[0].config.to_dict() | {"n_layer": 3}))
    with pytest.raises(StartupError, match=r"no weight named h\.2"):
        open_model(resolve(Settings(model=str(tmp_path))))


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(("protocol", "dtype"), [(2, torch.float32), (4, torch.bfloat16)])
def test_metadata_beside_the_weights_is_ignored_and_never_run(zipped, protocol, dtype, base, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    state = {name: tensor.to(dtype) for name, tensor in base[0].state_dict().items()}
    state["transformer.wpe.weight"] = torch.nn.Parameter(torch.randn(13, 20).to(dtype)[1:, 2:18].T)
    metadata = {
        "loss": torch.tensor(1.0),
        "numpy": (np.mean([1.0]), np.random.RandomState(0).get_state(), np.random.default_rng(0)),
        "args": argparse.Namespace(out=tmp_path, config=ModelConfig(), payload=Payload()),
        "history": collections.defaultdict(list, recent=collections.deque([1, 2])),
    }
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": zipped}
    torch.save(metadata | {"net": state}, tmp_path / "last.pt", **options)
    shutil.copy(base[1] / "config.json", tmp_path)
    readers = open_checkpoint(str(tmp_path)).readers
    for name, tensor in state.items():
        assert readers[name.removeprefix("transformer.")]().tolist() == tensor.tolist()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float64"])
def test_a_pickles_rarer_tensors_have_the_values_that_pytorch_gives_them(zipped, dtype, base, tmp_path):
    state = {name: tensor.to(getattr(torch, dtype)) for name, tensor in base[0].state_dict().items()}
    state["transformer.wpe.weight"] = torch.randn(13, 20).to(getattr(torch, dtype))[1:, 2:18].T
    state["transformer.wte.weight"].note = "an attribute"
    content = {"model": state, "spectrum": torch.ones(3, dtype=torch.complex64)}
    torch.save(content, tmp_path / "last.pt", _use_new_zipfile_serialization=zipped)
    shutil.copy(base[1] / "config.json", tmp_path)
    readers = open_checkpoint(str(tmp_path)).readers
    for name, tensor in state.items():
        assert readers[name.removeprefix("transformer.")]().tolist() == tensor.float().tolist()


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"])
def test_every_float8_has_the_value_that_pytorch_gives_it(dtype, tmp_path):
    values = torch.arange(256, dtype=torch.uint8).view(getattr(torch, dtype))
    torch.save(values, path := tmp_path / "values.pt")
    index = read_index(path)
    np.testing.assert_array_equal(
        read_tensor(path, index, view_of(index.saved)), values.float().numpy(), strict=True
    )


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize("name", ["transformer.wpe.weight", "transformer.h.0.gate"])
@pytest.mark.parametrize(
    "change", [torch.Tensor.to_sparse, torch.Tensor._neg_view, lambda tensor: tensor.as_subclass(Subclass)]
)
def test_a_tensor_that_is_more_than_its_stored_values_is_refused(name, change, base, tmp_path):
    torch.save(base[0].state_dict() | {name: change(torch.ones(16, 12))}, tmp_path / "last.pt")
    shutil.copy(base[1] / "config.json", tmp_path)
    assert "more than plain tensors" in refusal(tmp_path)


@pytest.mark.parametrize("dropped", ["ln|norm", "attn|mlp", "key|c_fc|ln_f"])
def test_each_kind_of_layer_may_lack_its_biases(dropped, tmp_path):
    def without(state):
        return {name: each for name, each in state.items() if not re.search(f"({dropped}).*bias", name)}

    nano, zero = without(saved.nanogpt_state(bias=True)), without(saved.zero_state())
    torch.save(zero, tmp_path / "zero.pth")
    assert_computes(saved.nanogpt_logits(nano), saved.save_nanogpt(nano, tmp_path))
    assert_computes(saved.zero_logits(zero), tmp_path / "zero.pth")


def test_nanogpts_tokenizer_goes_by_the_size_of_its_embedding(tmp_path):
    meta, state = tmp_path / "meta.pkl", saved.nanogpt_state(50304)
    with pytest.raises(StartupError, match=r"has 100288 tokens.*name its tokenizer"):
        tokenizer_of(saved.save_nanogpt(saved.nanogpt_state(100288), tmp_path))
    meta.write_bytes(pickle.dumps({"stoi": {"a": 0, "b": 1}}))
    legacy = saved.save_nanogpt(state, tmp_path, _use_new_zipfile_serialization=False)
    (tmp_path / "config.json").write_text(json.dumps(saved.nanogpt_args(state)))
    save_file({name: each.clone() for name, each in state.items()}, tmp_path / "model.safetensors")
    assert tokenizer_of(legacy) == tokenizer_of(tmp_path) == "openai-community/gpt2"
    (tmp_path / "vocab.txt").touch()
    assert tokenizer_of(saved.save_nanogpt(saved.nanogpt_state(2), tmp_path)) == str(meta)


def test_nested_zero_transformer_weights_are_advised_neoxs_tokenizer(tmp_path):
    torch.save({"state_dict": saved.zero_state()}, tmp_path / "model.pth")
    with pytest.raises(StartupError, match="gpt-neox-20b"):
        tokenizer_of(tmp_path)


def test_a_language_model_in_one_shard_may_have_another_head(base, tmp_path):
    state = load_file(base[1] / "model.safetensors") | {"classifier.weight": torch.ones(2, 12)}
    save_file(state, tmp_path / (shard := "model-00001-of-00001.safetensors"))
    index, config = {"weight_map": dict.fromkeys(state, shard)}, base[0].config.to_dict()
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": ["MyGPT2"]}))
    assert_computes(oracle_logits(base[0], IDS), tmp_path)
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"architectures": ["GPT2ForQuestionAnswering"]})
    )
    assert "cannot be served" in refusal(tmp_path)


def test_a_link_takes_the_config_beside_its_target(base, tmp_path):
    (tmp_path / "best.pt").symlink_to(base[1] / "model.safetensors")
    assert_computes(oracle_logits(base[0], IDS), tmp_path / "best.pt")


def test_a_trainers_folder_is_told_what_to_name(base, tmp_path):
    (tmp_path / "poems").mkdir()
    (tmp_path / "poems" / "adapter_config.json").write_text("{}")
    assert f"such as {tmp_path / 'poems'}" in refusal(tmp_path)
    shutil.copy(base[1] / "config.json", tmp_path)
    (tmp_path / "checkpoint-10").mkdir()
    assert f"such as {tmp_path / 'checkpoint-10'}" in refusal(tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    torch.save({"base_model.model.h.0.lora_A.weight": torch.ones(1)}, tmp_path / "pytorch_model.bin")
    assert "writes adapter_model.safetensors" in refusal(tmp_path / "pytorch_model.bin")
