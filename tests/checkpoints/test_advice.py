"""What does not load is named for what it is, and each piece of advice leads to the right logits."""

import copy
import shutil
import subprocess

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from torch.distributed import checkpoint as distributed
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from transformers import GPT2ForSequenceClassification, PreTrainedTokenizerFast

from gpt2_serve.errors import StartupError
from gpt2_serve.models.formats.lora import MERGEABLE
from gpt2_serve.services.hosted.runner import TokenizedInput
from gpt2_serve.services.hosted.tasks import PIPELINES
from tests.checkpoints.saved import IDS, assert_computes
from tests.checkpoints.test_formats import refusal
from tests.checkpoints.test_lora import save_adapter
from tests.models import oracle_logits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MERGE = "merge_and_unload()"


def tuned(base, kind, model=None, **options):
    torch.manual_seed(0)
    model = model or copy.deepcopy(base[0])
    model.name_or_path = model.config.name_or_path = str(base[1])
    config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind](**{"task_type": "CAUSAL_LM"} | options)
    return nudged(peft.get_peft_model(model, config))


@torch.no_grad()
def nudged(model):
    for parameter in filter(lambda each: each.requires_grad, model.parameters()):
        parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


NEEDS = {
    "ADALORA": {"total_step": 5},
    "FOURIERFT": {"n_frequency": 9},
    "WAVEFT": {"n_frequency": 9},
    "VBLORA": {"vector_length": 4},
    "TRAINABLE_TOKENS": {"token_indices": [1, 3]},
    **{kind: {"r": 2} for kind in ("DEFT", "GRALORA", "RANDLORA")},
}


@pytest.mark.parametrize(
    ("kind", "options"),
    [*((kind, NEEDS.get(kind, {})) for kind in MERGEABLE), ("LORA", {"init_lora_weights": "pissa", "r": 2})],
    ids=str,
)
def test_an_adapter_that_peft_can_merge_is_told_to(kind, options, base, tmp_path):
    model = tuned(base, kind, **options)
    model.save_pretrained(tmp_path / "adapter")
    assert MERGE in refusal(tmp_path / "adapter")
    expected = oracle_logits(model, IDS)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_computes(expected, tmp_path / "merged")


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("PROMPT_TUNING", {"num_virtual_tokens": 4}, "virtual tokens"),
        ("PREFIX_TUNING", {"num_virtual_tokens": 4}, "virtual tokens"),
        ("P_TUNING", {"num_virtual_tokens": 4, "encoder_hidden_size": 4}, "virtual tokens"),
        ("SHADOW", {}, "'SHADOW'"),
        ("LORA", {"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
    ],
    ids=str,
)
def test_an_adapter_that_peft_cannot_merge_is_not_told_to(kind, options, cause, base, tmp_path):
    model = tuned(base, kind, **options)
    model.save_pretrained(tmp_path)
    assert cause in (message := refusal(tmp_path))
    assert MERGE not in message
    with pytest.raises((AttributeError, NotImplementedError)):
        model.merge_and_unload()


def test_an_adapter_that_changed_its_base_loads_once_converted(base, tmp_path):
    model = copy.deepcopy(base[0])
    model.name_or_path = str(base[1])
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights="pissa"))
    model.save_pretrained(tmp_path / "first")
    assert "path_initial_model_for_weight_conversion" in refusal(tmp_path / "first")
    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained(first := str(tmp_path / "first"))
    expected = oracle_logits(nudged(model), IDS)
    model.save_pretrained(tmp_path / "last", path_initial_model_for_weight_conversion=first)
    assert_computes(expected, tmp_path / "last")


def test_a_classifiers_adapter_is_served_by_the_pipeline_once_merged(base, tmp_path):
    task = "text-classification"
    model = tuned(base, "LORA", GPT2ForSequenceClassification.from_pretrained(base[1]), task_type="SEQ_CLS")
    model.save_pretrained(tmp_path / "adapter")
    assert MERGE in refusal(tmp_path / "adapter")
    with pytest.raises(StartupError, match="merge_and_unload"):
        PIPELINES[task](task, str(tmp_path / "adapter"), None)
    expected = oracle_logits(model, IDS)
    model.merge_and_unload().save_pretrained(tmp_path)
    letters = Tokenizer(models.BPE({letter: i for i, letter in enumerate("abcdefghij")}, []))
    PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(tmp_path)
    pipeline = PIPELINES[task](task, str(tmp_path), None)
    call, text = pipeline.prepare({"top_k": 1, "function_to_apply": "none"}), "dbebfjcgfd"
    rows = [TokenizedInput(0, row.num_tokens, row) for row in pipeline.rows(text, 0, call)]
    (best,) = pipeline.result(pipeline.run(rows), 0, call)
    pipeline.close()
    assert best["score"] == pytest.approx(expected.max().item(), abs=1e-4)


def test_a_peft_models_own_state_dict_loads_once_saved_as_an_adapter(base, tmp_path):
    model = save_adapter(base, tmp_path)
    expected = oracle_logits(model, IDS)
    (tmp_path / "adapter_model.safetensors").unlink()
    torch.save(model.state_dict(), path := tmp_path / "pytorch_model.bin")
    shutil.copy(base[1] / "config.json", tmp_path)
    assert "load_state_dict()" in refusal(path)
    nudged(model).load_state_dict(torch.load(path))
    model.save_pretrained(tmp_path)
    assert_computes(expected, named := refusal(path).partition("name the adapter's file, ")[2])
    assert named in refusal(tmp_path)


def test_a_pickled_module_loads_once_its_weights_are_saved_alone(base, tmp_path):
    torch.save(base[0], path := tmp_path / "model.pt")
    assert "torch.save(model.state_dict())" in refusal(path)
    torch.save(base[0].state_dict(), path)
    assert "model.config.save_pretrained()" in refusal(path)
    base[0].config.save_pretrained(tmp_path)
    assert_computes(oracle_logits(base[0], IDS), path)


def test_an_archive_loads_once_unpacked(base, tmp_path):
    for form in ("zip", "gztar", "tar"):
        path = shutil.make_archive(str(tmp_path / "model"), form, base[1])
        assert "unpack it" in refusal(path)
        shutil.unpack_archive(path, tmp_path / form, **({} if form == "zip" else {"filter": "data"}))
        assert_computes(oracle_logits(base[0], IDS), tmp_path / form)


def test_a_distributed_checkpoint_loads_once_joined(base, tmp_path):
    distributed.save({"app": {"model": base[0].state_dict()}}, checkpoint_id=tmp_path, no_dist=True)
    base[0].config.save_pretrained(tmp_path)
    assert "dcp_to_torch_save" in refusal(tmp_path)
    dcp_to_torch_save(tmp_path, tmp_path / "model.pt")
    assert_computes(oracle_logits(base[0], IDS), tmp_path)


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="it needs Git LFS")
def test_a_clone_without_git_lfs_loads_once_pulled(base, tmp_path, monkeypatch):
    for scope in ("GLOBAL", "SYSTEM"):
        monkeypatch.setenv(f"GIT_CONFIG_{scope}", str(tmp_path / scope))
    origin, clone = shutil.copytree(base[1], tmp_path / "origin"), tmp_path / "clone"
    publish = (
        "git init && git lfs install --local && git lfs track '*.safetensors' && git add . && "
        f"git -c user.name=a -c user.email=a@example.com commit -m a && git clone file://{origin} {clone}"
    )
    subprocess.run(publish, shell=True, cwd=origin, check=True)
    subprocess.run(refusal(clone).partition("in its folder, run ")[2], shell=True, cwd=clone, check=True)
    assert_computes(oracle_logits(base[0], IDS), clone)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("tf_model.h5", "TensorFlow"),
        ("model.ckpt.index", "TensorFlow"),
        ("flax_model.msgpack", "Flax"),
        ("model.onnx", "ONNX"),
        ("model.gguf", "GGUF"),
    ],
)
def test_another_frameworks_file_is_named(name, kind, base, tmp_path):
    shutil.copy(base[1] / "config.json", tmp_path)
    (tmp_path / name).write_bytes(b"\x80" + bytes(99))
    for message in map(refusal, (tmp_path, tmp_path / name)):
        assert kind in message
        assert "what loads is" in message


def test_weights_with_scales_are_named_as_quantized(base, tmp_path):
    state, name = load_file(base[1] / "model.safetensors"), "transformer.h.0.mlp.c_fc.weight"
    state |= {name: (100 * state[name]).to(torch.float8_e4m3fn), f"{name}_scale": torch.tensor(0.01)}
    save_file(state, tmp_path / "model.safetensors")
    shutil.copy(base[1] / "config.json", tmp_path)
    assert "is quantized" in refusal(tmp_path)
