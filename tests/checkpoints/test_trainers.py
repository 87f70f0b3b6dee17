"""Weights load under any name and prefix, among whatever else a trainer saved, but not beside a rival."""

import argparse
import json
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.checkpoints import saved
from tests.checkpoints.saved import IDS, assert_computes
from tests.checkpoints.test_formats import refusal
from tests.models import oracle_logits, tiny_model


@pytest.fixture
def folder(base, tmp_path):
    shutil.copy(base[1] / "config.json", tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def other():
    return tiny_model(seed=1, vocab_size=20, n_embd=12, n_positions=16)


def under(prefix, state):
    return {prefix + name: tensor.clone() for name, tensor in state.items()}


def save_shards(base, folder, index):
    shutil.copy(base[1] / "config.json", folder)
    state = under("", base[0].state_dict())
    files = [f"part {i}.safetensors" if index else f"poems-0000{i}-of-00003.safetensors" for i in (1, 2, 3)]
    where = {name: files[min(i, 2)] for i, name in enumerate(state)}
    for file in files:
        save_file({name: state[name] for name in state if where[name] == file}, folder / file)
    if index:
        (folder / index).write_text(json.dumps({"weight_map": where}))
    return [folder / file for file in files]


RENAMES = {
    "Lightning": lambda name: f"poet.{name}",
    "nested": lambda name: f"module.task.net._orig_mod.gpt.{name}",
    "a body beside its own head": lambda name: name.replace("transformer.", "backbone."),
    "compiled blocks": lambda name: re.sub(r"(h\.\d\.)", r"\1_orig_mod.", name),
    "FSDP": lambda name: (
        "_fsdp_wrapped_module."
        + re.sub(r"(h\.\d\.)", r"\1_fsdp_wrapped_module._checkpoint_wrapped_module.", name)
    ),
}


@pytest.mark.parametrize("wrapper", RENAMES)
@pytest.mark.parametrize("file", ["last.ckpt", "pytorch_model.bin"])
def test_any_prefix_is_removed_from_the_body_and_the_head(wrapper, file, tmp_path):
    model = tiny_model(vocab_size=20, n_embd=12, n_positions=16, tie_word_embeddings=False)
    model.config.save_pretrained(tmp_path)
    state = {RENAMES[wrapper](name): tensor for name, tensor in model.state_dict().items()}
    torch.save({"state_dict": state}, tmp_path / file)
    assert_computes(oracle_logits(model, IDS), tmp_path)


def test_other_formats_may_have_any_prefix_too(tmp_path):
    nano, zero = saved.nanogpt_state(), saved.zero_state()
    assert_computes(saved.nanogpt_logits(nano), saved.save_nanogpt(nano, tmp_path, "poet."))
    torch.save(under("poet.", zero), tmp_path / "zero.pth")
    assert_computes(saved.zero_logits(zero), tmp_path / "zero.pth")


@pytest.mark.parametrize(
    ("name", "cause"), [("head.weight", "'head.weight', which no GPT-2"), ("lm_head.weight", "both")]
)
@pytest.mark.parametrize("prefix", ["poet.", "model."])
def test_a_wrappers_own_weights_are_never_dropped(prefix, name, cause, base, folder):
    state = under(prefix, base[0].state_dict()) | {name: torch.ones(20, 12)}
    save_file(state, folder / "model.safetensors")
    assert cause in refusal(folder)


@pytest.mark.parametrize("prefixes", [("student.", "teacher."), ("model.", "module."), ("", "ema.")])
def test_two_models_in_a_file_are_named_with_how_to_choose(prefixes, base, other, folder):
    state = under(prefixes[0], base[0].state_dict()) | under(prefixes[1], other.state_dict())
    torch.save(state, folder / "last.ckpt")
    message = refusal(folder)
    assert all(f"'{prefix}transformer.'" in message for prefix in prefixes)
    assert "without the other" in message
    torch.save({k: v for k, v in state.items() if not k.startswith(prefixes[1])}, folder / "last.ckpt")
    assert_computes(oracle_logits(base[0], IDS), folder)


def test_a_teacher_that_save_pretrained_wrote_is_ignored_as_in_transformers(base, other, folder):
    state = under("", base[0].state_dict()) | under("teacher.", other.state_dict())
    save_file(state, folder / "model.safetensors")
    assert_computes(oracle_logits(base[0], IDS), folder)


def test_the_weights_may_lie_deep_in_what_was_saved(base, folder):
    torch.save({"model": {"name": "gpt2"}, "app": {"net": base[0].state_dict()}}, folder / "last.pth.tar")
    assert_computes(oracle_logits(base[0], IDS), folder)


@pytest.mark.parametrize("name", ["poems.pt", "optimizer_and_model.bin", "ema.ckpt", "model.pkl", "best"])
def test_a_trainers_other_files_are_passed_over(name, base, other, folder):
    torch.save(base[0].state_dict(), folder / name)
    moments = {"state": {key: {"exp_avg": each} for key, each in other.named_parameters()}}
    leavings = {
        **dict.fromkeys(("optimizer.pt", "adam.pt"), moments),
        **dict.fromkeys(("training_args.bin", "args.bin"), argparse.Namespace(lr=1)),
        **dict.fromkeys(("scheduler.pt", "rng_state.pth", "losses.pt"), torch.ones(3)),
        "critic.pth": torch.nn.Sequential(torch.nn.Linear(2, 2)).state_dict(),
    }
    for file, content in leavings.items():
        torch.save(content, folder / file)
    np.arange(99, dtype=np.uint16).tofile(folder / "tokens.bin")
    (folder / "corpus.index.json").write_text("[0, 512]")
    other.save_pretrained(folder / "checkpoint-500")
    if name == "poems.pt":
        torch.save(other.state_dict(), folder / "poems_ema.pt")
        assert_computes(oracle_logits(other, IDS), folder / "poems_ema.pt")
    assert_computes(oracle_logits(base[0], IDS), folder)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_file_is_told_by_its_bytes_and_not_by_its_ending(zipped, base, folder):
    torch.save(base[0].state_dict(), folder / "model.h5", _use_new_zipfile_serialization=zipped)
    assert_computes(oracle_logits(base[0], IDS), folder)


@pytest.mark.parametrize("second", ["whole", "cut short", "pickled module", "pointer"])
def test_of_two_files_one_must_be_named(second, base, other, folder):
    torch.save(base[0].state_dict(), folder / "best.pt")
    torch.save(other if second == "pickled module" else other.state_dict(), last := folder / "last.pt")
    contents = {
        "cut short": last.read_bytes()[:999],
        "pointer": b"version https://git-lfs.github.com/spec/v1",
    }
    last.write_bytes(contents.get(second, last.read_bytes()))
    message = refusal(folder)
    assert "(best.pt, last.pt)" in message
    assert_computes(oracle_logits(base[0], IDS), message.partition("such as ")[2])


@pytest.mark.parametrize("index", [None, "poems.safetensors.index.json", "model.safetensors.index.fp16.json"])
def test_shards_of_any_name_are_one_model(index, base, tmp_path):
    files = save_shards(base, tmp_path, index)
    for source in (tmp_path, files[1]):
        assert_computes(oracle_logits(base[0], IDS), source)
    files[0].unlink()
    assert (f"{files[0]} cannot be read" if index else "only 2 of the 3 shards") in refusal(tmp_path)


def test_numbered_epochs_are_no_shards(base, other, folder):
    for epoch, model in enumerate((base[0], other), 1):
        torch.save(model.state_dict(), folder / f"epoch-{epoch}-of-2.pt")
    assert "2 files of weights" in refusal(folder)
    assert_computes(oracle_logits(base[0], IDS), folder / "epoch-1-of-2.pt")
