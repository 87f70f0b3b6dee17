"""Checkpoints as people save them are loaded, or refused with the cause."""

import json
import pathlib

import pytest
import torch
from safetensors.torch import save_file, save_model

from gpt2_serve.engine.kernels.reference import ReferenceKernels
from gpt2_serve.engine.model import Model
from gpt2_serve.errors import StartupError
from tests.models import all_logits, open_checkpoint, oracle_logits, random_ids, tiny_model


@pytest.fixture(scope="module")
def oracle():
    return tiny_model()


def load(folder):
    return Model(open_checkpoint(str(folder)), ReferenceKernels(torch.device("cpu"), "float32"))


def weights(oracle, prefix=""):
    return {prefix + name: tensor.clone() for name, tensor in oracle.transformer.state_dict().items()}


def edit_config(folder, encoding="utf-8", **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config), encoding=encoding)


def save_bin_shards(oracle, folder):
    state = weights(oracle, "transformer.")
    names = {name: f"pytorch_model-0000{i % 2}.bin" for i, name in enumerate(state)}
    for shard in set(names.values()):
        torch.save({name: state[name] for name in state if names[name] == shard}, folder / shard)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": names}))


SAVES = {
    "shards": lambda oracle, folder: oracle.save_pretrained(folder, max_shard_size="50KB"),
    "no prefix": lambda oracle, folder: save_file(weights(oracle), folder / "model.safetensors"),
    "bin": lambda oracle, folder: torch.save(oracle.state_dict(), folder / "pytorch_model.bin"),
    "bin shards": save_bin_shards,
    "old bin, with masks": lambda oracle, folder: torch.save(
        weights(oracle) | {"h.0.attn.bias": torch.ones(1, 1, 9, 9, dtype=torch.uint8)},
        folder / "pytorch_model.bin",
        _use_new_zipfile_serialization=False,
    ),
    "compiled": lambda oracle, folder: save_file(
        weights(oracle, "_orig_mod.transformer."), folder / "model.safetensors"
    ),
    "Opacus": lambda oracle, folder: save_file(
        weights(oracle, "_module.transformer."), folder / "model.safetensors"
    ),
    "compiled and distributed": lambda oracle, folder: save_file(
        weights(oracle, "_orig_mod.module.transformer."), folder / "model.safetensors"
    ),
    "only the head of a tied pair": lambda oracle, folder: save_model(oracle, folder / "model.safetensors"),
    "bfloat16": lambda oracle, folder: oracle.bfloat16().save_pretrained(folder),
    "float16": lambda oracle, folder: oracle.half().save_pretrained(folder),
    "float8": lambda oracle, folder: save_file(
        weights(oracle.to(torch.float8_e4m3fn)), folder / "model.safetensors"
    ),
    "float64": lambda oracle, folder: oracle.double().save_pretrained(folder),
    "bfloat16 bin": lambda oracle, folder: torch.save(
        oracle.bfloat16().state_dict(), folder / "pytorch_model.bin"
    ),
    "bin of parameters": lambda oracle, folder: torch.save(
        dict(oracle.named_parameters()), folder / "pytorch_model.bin"
    ),
    "bin of tensors with attributes": lambda oracle, folder: torch.save(
        {name: setattr(each, "note", 1) or each for name, each in weights(oracle).items()},
        folder / "pytorch_model.bin",
    ),
    "UTF-16 config": lambda oracle, folder: (oracle.save_pretrained(folder), edit_config(folder, "utf-16")),
}


@pytest.mark.parametrize("how", SAVES)
def test_every_way_of_saving_loads_the_same_model(how, tmp_path):
    oracle = tiny_model()
    oracle.config.save_pretrained(tmp_path)
    SAVES[how](oracle, tmp_path)
    ids = random_ids(9)
    torch.testing.assert_close(
        all_logits(load(tmp_path), ids), oracle_logits(oracle.float(), ids), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"add_cross_attention": True}, "add_cross_attention"),
        ({"model_type": "llama"}, "model_type 'llama'"),
        ({"activation_function": "prelu"}, "activation_function to 'prelu'"),
        ({"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "own code is never run"),
        ({"architectures": ["GPT2ForSequenceClassification"]}, "--task text-classification"),
        ({"architectures": ["GPT2ForTokenClassification"]}, "--task token-classification"),
        ({"n_head": 4}, "no multiple of n_head"),
        ({"n_layer": "two"}, "n_layer to 'two'"),
        ({"n_layer": 3}, "no weight named h.2.ln_1.weight"),
        ({"vocab_size": 200}, r"wte.weight has shape \[203, 57\], but its config implies \[200, 57\]"),
        ({"tie_word_embeddings": False}, "no weight named lm_head.weight"),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name(oracle, tmp_path, changes, cause):
    oracle.save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(StartupError, match=cause):
        load(tmp_path)


@pytest.mark.parametrize(
    ("files", "remedy"),
    [
        ([], "no config.json"),
        (["adapter_config.json"], "names no base model: give one with --base-model"),
        (
            ["a.pt", "b.pth", "optimizer.pt"],
            r"2 files of weights \(a.pt, b.pth\): to choose one, name its file",
        ),
        (["tf_model.h5"], "tf_model.h5 is a TensorFlow file"),
        (["checkpoint-500/config.json", "checkpoint-1000/config.json"], "such as .*checkpoint-1000"),
    ],
)
def test_a_folder_with_no_model_gets_the_remedy(tmp_path, files, remedy):
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    with pytest.raises(StartupError, match=remedy):
        load(tmp_path)


def test_missing_damaged_and_diverged_weights_are_named(oracle, tmp_path):
    with pytest.raises(StartupError, match="does not exist"):
        load(tmp_path / "nowhere")
    oracle.config.save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=r"no model\.safetensors"):
        load(tmp_path)
    (tmp_path / "model.safetensors").write_text("version 1: a Git LFS pointer")
    with pytest.raises(StartupError, match=r"model\.safetensors is damaged"):
        load(tmp_path)
    save_file(weights(oracle) | {"ln_f.bias": torch.full((57,), torch.nan)}, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=r"ln_f\.bias holds NaN"):
        load(tmp_path)


@pytest.mark.parametrize("how", ["no prefix", "bin"])
def test_a_checkpoint_loads_twice_and_its_files_are_left_as_they_were(how, oracle, tmp_path):
    """Loading folds the head in place, and a GPU loads a checkpoint once for each set of kernels."""
    oracle.config.save_pretrained(tmp_path)
    SAVES[how](oracle, tmp_path)
    checkpoint = open_checkpoint(str(tmp_path))
    contents = checkpoint.files[0].read_bytes()
    first, second = (Model(checkpoint, ReferenceKernels("cpu", "float32")) for _ in range(2))
    assert torch.equal(all_logits(first, [1, 2]), all_logits(second, [1, 2]))
    assert checkpoint.files[0].read_bytes() == contents


@pytest.mark.parametrize("how", ["no prefix", "bin"])
@pytest.mark.parametrize("length", [0, 7, 100, -1])
def test_a_file_that_is_cut_short_is_named(how, length, oracle, tmp_path):
    oracle.config.save_pretrained(tmp_path)
    SAVES[how](oracle, tmp_path)
    (path,) = open_checkpoint(str(tmp_path)).files
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(StartupError, match=f"{path.name} is damaged"):
        load(tmp_path)


def test_a_file_that_is_damaged_after_it_was_opened_is_named(oracle, tmp_path):
    oracle.save_pretrained(tmp_path)
    checkpoint = open_checkpoint(str(tmp_path))
    checkpoint.files[0].write_bytes(b"")
    with pytest.raises(StartupError, match=r"model\.safetensors has changed since it was opened"):
        checkpoint.tensor("ln_f.bias", 57)


@pytest.mark.parametrize(
    ("bias", "cause"),
    [
        (torch.ones(57, dtype=torch.int8), "is int8, not floating point"),
        (torch.full((57,), 1e300, dtype=torch.float64), "holds NaN or infinity"),
        (torch.full((57,), -torch.inf, dtype=torch.bfloat16), "holds NaN or infinity"),
    ],
    ids=["int8", "beyond float32", "infinite"],
)
def test_a_weight_that_float32_cannot_stand_for_is_named(oracle, tmp_path, bias, cause):
    oracle.config.save_pretrained(tmp_path)
    save_file(weights(oracle) | {"ln_f.bias": bias}, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=f"ln_f.bias {cause}"):
        load(tmp_path)


def test_a_pickle_that_would_run_code_is_refused(oracle, tmp_path):
    class Payload:
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "ran",)

    oracle.config.save_pretrained(tmp_path)
    torch.save({"wte.weight": Payload()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(StartupError, match="more than plain tensors"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()
