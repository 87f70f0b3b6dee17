"""An adapter, shared or merged, computes what PEFT's model computed when it was saved."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from gpt2_serve.engine.kernels.cpu.kernels import CpuKernels
from gpt2_serve.engine.step import all_logits
from gpt2_serve.errors import StartupError
from gpt2_serve.models.checkpoint import open_adapter
from gpt2_serve.models.config import ModelConfig
from gpt2_serve.models.formats.lora import MAX_RANK, add_product
from gpt2_serve.models.saved_model import find_model
from gpt2_serve.models.spec import tokenizer_source
from gpt2_serve.services.hosted.pretrained import fetch_model
from gpt2_serve.settings import Settings
from tests.checkpoints.saved import IDS, assert_computes
from tests.models import engine_of, open_checkpoint, oracle_logits, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft.*")

EVERYTHING = ["c_attn", "c_proj", "c_fc", "wte", "wpe", "lm_head"]
OPTIONS = {
    "plain": {},
    "every matrix": {"target_modules": EVERYTHING},
    "rsLoRA": {"use_rslora": True},
    "patterns": {
        "target_modules": "all-linear",
        "rank_pattern": {"attn.c_proj": 5, r"^transformer\.h\.1\..*": 1},
        "alpha_pattern": {"c_fc": 1.5},
    },
    "highest shared rank": {"r": MAX_RANK},
    "one higher rank": {"rank_pattern": {r"h\.1\.attn\.c_attn": MAX_RANK + 1}},
    "DoRA of a layer": {"use_dora": True},
    "DoRA": {"target_modules": EVERYTHING, "use_dora": True},
    "embedding": {"target_modules": ["wte"]},
    "head": {"target_modules": ["lm_head"]},
    "tied head": {"target_modules": ["lm_head"], "ensure_weight_tying": True},
    "all biases": {"bias": "all", "modules_to_save": ["ln_f"]},
    "own biases": {"bias": "lora_only", "lora_bias": True},
    "saved embedding": {"modules_to_save": ["wte"]},
    "saved head and blocks": {"modules_to_save": ["lm_head", "mlp"]},
    "saved and tied": {"modules_to_save": ["lm_head"], "ensure_weight_tying": True},
    "tokens": {"trainable_token_indices": [5, 1]},
    "other tokens in the head": {"trainable_token_indices": {"wte": [1], "lm_head": [3, 4]}},
}
SHARED = ["plain", "rsLoRA", "patterns", "highest shared rank"]
ADDED_TOKENS = ["plain", "embedding", "head", "saved embedding", "saved head and blocks", "tokens"]


def save_adapter(base, folder, vocab_size=None, safe=True, **options):
    """Saves an adapter with random weights, and returns PEFT's model."""
    torch.manual_seed(0)
    model = copy.deepcopy(base[0])
    model.name_or_path = model.config.name_or_path = str(base[1])
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    model = get_peft_model(model, LoraConfig(**{"task_type": "CAUSAL_LM", "r": 3, "lora_alpha": 5} | options))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder, safe_serialization=safe)
    return model.eval()


@pytest.fixture(scope="module")
def plain(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    return oracle_logits(save_adapter(base, folder), IDS), folder


@pytest.fixture
def adapter(plain, tmp_path):
    return shutil.copytree(plain[1], tmp_path / "adapter")


def edit(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def read_shared(folder, **sizes):
    """Reads an adapter's factors with only a config for its base."""
    config = ModelConfig(**{"n_embd": 12, "n_head": 3, "n_layer": 2} | sizes)
    return open_adapter(find_model(str(folder))).read(config)


def rewrite(folder, change):
    path = folder / "adapter_model.safetensors"
    save_file(change(load_file(path)), path)


@pytest.mark.parametrize("name", OPTIONS)
def test_an_adapter_computes_what_peft_does(name, base, tmp_path):
    expected = oracle_logits(save_adapter(base, tmp_path, **OPTIONS[name]), IDS)
    assert_computes(expected, tmp_path)
    assert bool(open_adapter(find_model(str(tmp_path)))) == (name in SHARED)
    if name in SHARED:
        engine = engine_of(base[0], CpuKernels("float32"))
        found = all_logits(engine.model, IDS, adapter=engine.load_adapter(read_shared(tmp_path)))
        np.testing.assert_allclose(found, expected, atol=5e-5)


def test_a_shared_adapter_is_read_without_its_bases_weights(base, adapter, tmp_path):
    whole = shutil.copytree(base[1], tmp_path / "whole")
    (whole / "model.safetensors").unlink()
    (adapter / "generation_config.json").write_text('{"top_k": 3}')
    opened = open_adapter(find_model(str(adapter), None, str(whole)))
    assert opened.files == (adapter / "adapter_model.safetensors", adapter / "adapter_config.json")
    assert opened.generation_json == {"top_k": 3}
    assert list(opened.read(open_checkpoint(str(base[1])).config).factors) == [0, 4]


@pytest.mark.parametrize(
    ("change", "sizes", "cause"),
    [
        (lambda tensor: tensor.index_fill(0, torch.tensor(2), torch.nan), {}, "holds NaN or infinity"),
        (lambda tensor: tensor.double() * 1e300, {}, "holds NaN or infinity"),
        (lambda tensor: tensor.int(), {}, "is int32, not floating point"),
        (lambda tensor: tensor[:5], {}, r"it has shape \[5, 3\]"),
        (lambda tensor: tensor, {"n_layer": 1}, "which no LoRA adapter of this GPT-2 has"),
    ],
)
def test_a_factor_that_cannot_be_used_is_refused_by_name(adapter, change, sizes, cause):
    name = "base_model.model.transformer.h.1.attn.c_attn.lora_B.weight"
    rewrite(adapter, lambda saved: saved | {name: change(saved[name])})
    with pytest.raises(StartupError, match=rf"{adapter}.*transformer\.h\.1\.attn\.c_attn.* {cause}"):
        read_shared(adapter, **sizes)


def test_an_adapter_that_is_saved_again_as_it_loads_is_refused(base, adapter):
    opened = open_adapter(find_model(str(adapter)))
    edit(adapter, lora_alpha=100)
    with pytest.raises(StartupError, match=r"adapter_config\.json has changed since it was opened"):
        opened.read(open_checkpoint(str(base[1])).config)


@pytest.mark.parametrize("name", ADDED_TOKENS)
def test_an_adapter_brings_its_added_tokens(name, base, tmp_path):
    ids = [*IDS, 22, 20]
    assert_computes(oracle_logits(save_adapter(base, tmp_path, 23, **OPTIONS[name]), ids), tmp_path, ids)
    assert open_checkpoint(str(tmp_path)).config_json["vocab_size"] == 23
    assert open_adapter(find_model(str(tmp_path))) is None


def test_a_pickled_adapter_is_named_by_its_file(base, tmp_path):
    assert_computes(
        oracle_logits(save_adapter(base, tmp_path, safe=False), IDS), tmp_path / "adapter_model.bin"
    )


def test_the_files_are_all_that_decides_the_weights(base, adapter):
    own = adapter / "adapter_model.safetensors", adapter / "adapter_config.json"
    assert open_checkpoint(str(adapter)).files == (base[1] / "model.safetensors", *own)


def save_other_model(folder):
    """Saves a whole model that is not the base which the adapter names."""
    model = tiny_model(seed=1, vocab_size=20, n_embd=12, n_positions=16)
    model.save_pretrained(folder)
    return oracle_logits(model, IDS)


def test_an_adapter_beside_a_whole_model_is_refused_with_each_meaning(base, plain, adapter):
    alone = save_other_model(adapter)
    together = oracle_logits(AutoModelForCausalLM.from_pretrained(adapter), IDS)
    assert not torch.allclose(together, alone, atol=0.01)
    ways = (
        rf"Name {adapter}/model.safetensors .* {adapter}/adapter_model.safetensors .* --base-model {adapter} "
    )
    with pytest.raises(StartupError, match=ways):
        open_checkpoint(str(adapter))
    assert_computes(together, adapter, base_model=str(adapter))
    for name in ("model.safetensors", "config.json"):
        assert_computes(alone, adapter / name)
    assert_computes(plain[0], adapter / "adapter_model.safetensors")
    assert_computes(plain[0], adapter, base_model=str(base[1]))
    edit(adapter, base_model_name_or_path=str(adapter))
    assert_computes(together, adapter / "adapter_model.safetensors")


def test_an_adapter_beside_a_whole_model_is_never_dropped(plain, adapter):
    alone, whole = save_other_model(adapter), adapter / "model.safetensors"
    with pytest.raises(StartupError, match=r"is an adapter.*such as .*/model\.safetensors"):
        open_checkpoint(str(plain[1]), base_model=str(adapter))
    assert open_checkpoint(str(plain[1]), base_model=str(whole)).files[0] == whole
    with pytest.raises(StartupError, match="merge the adapter"):
        fetch_model(str(adapter), None)
    (adapter / "adapter_model.safetensors").unlink()
    with pytest.raises(StartupError, match=f"but no adapter_model.*such as {whole}"):
        open_checkpoint(str(adapter))
    assert_computes(alone, whole)


@pytest.mark.parametrize("named", [None, "./gpt2", "../gpt2", "/gone/gpt2"])
def test_a_base_that_cannot_be_found_can_be_given(named, base, plain, adapter):
    edit(adapter, base_model_name_or_path=named)
    with pytest.raises(StartupError, match="--base-model"):
        open_checkpoint(str(adapter))
    assert_computes(plain[0], adapter, base_model=str(base[1]))


def test_a_base_is_only_for_an_adapter(base, adapter):
    with pytest.raises(StartupError, match="is not a LoRA adapter"):
        open_checkpoint(str(base[1]), base_model=str(base[1]))
    with pytest.raises(StartupError, match="is an adapter"):
        open_checkpoint(str(adapter), base_model=str(adapter))


def test_an_adapter_has_its_own_tokenizer_or_else_its_bases(base, adapter):
    settings = Settings(model=str(adapter / "adapter_model.safetensors"))
    assert tokenizer_source(settings) == (str(base[1]), None)
    (adapter / "tokenizer.json").write_text("{}")
    assert tokenizer_source(settings) == (str(adapter), None)


def test_an_adapters_tokenizer_settings_give_way_to_the_base_unless_they_add_tokens(
    base, adapter, tmp_path_factory
):
    folder = shutil.copytree(base[1], tmp_path_factory.mktemp("whole"), dirs_exist_ok=True)
    (folder / "tokenizer.json").write_text('{"model": {"vocab": {"a": 0}}}')
    settings = Settings(model=str(adapter), base_model=str(folder))
    config = {"pad_token": "a", "add_bos_token": False, "added_tokens_decoder": {"0": {"content": "a"}}}
    (adapter / "tokenizer_config.json").write_text(json.dumps(config))
    assert tokenizer_source(settings)[0] == str(folder)
    (adapter / "added_tokens.json").write_text('{"<user>": 1}')
    with pytest.raises(StartupError, match="adds tokens, such as '<user>'"):
        tokenizer_source(settings)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"task_type": "QUESTION_ANS"}, "cannot be served"),
        ({"peft_type": "PREFIX_TUNING"}, "PREFIX_TUNING.*only LORA"),
        ({"task_type": "SEQ_CLS"}, "--task text-classification"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4.*changed the base"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"next_years_option": True}, "next_years_option"),
        ({"r": 0}, "at least 1"),
        ({"r": 4}, r"lora_A of transformer.h.0.attn.c_attn it has shape \[3, 12\].*\[4, 12\]"),
        ({"use_dora": True}, "lora_magnitude_vector of .* it has none"),
        ({"use_rslora": "no"}, "wrong type"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
    ],
    ids=str,
)
def test_an_option_that_is_not_honoured_is_refused_by_name(adapter, changes, cause):
    edit(adapter, **changes)
    with pytest.raises(StartupError, match=cause):
        open_checkpoint(str(adapter))
    if "use_dora" not in changes:
        with pytest.raises(StartupError, match=cause):
            read_shared(adapter)


@pytest.mark.parametrize("name", ["score.weight", "transformer.h.2.attn.c_attn.lora_A.weight", "wte.lora_E"])
def test_no_tensor_is_ignored(adapter, name):
    rewrite(adapter, lambda saved: saved | {f"base_model.model.{name}": torch.ones(3, 12)})
    with pytest.raises(StartupError, match=f"holds 'base_model.model.{name}'"):
        open_checkpoint(str(adapter))


@pytest.mark.parametrize("rank", [1, 8, 300])
def test_the_order_of_a_merges_sums_cannot_show(rank):
    random = np.random.default_rng(0)
    left, right = (
        (random.normal(size=shape) * 4.0 ** random.integers(-6, 1, shape)).astype("f")
        for shape in ((70, rank), (rank, 1000))
    )
    first, second = np.zeros((2, 70, 1000))  # float64, so that no rounding hides a difference
    order = random.permutation(rank)
    add_product(first, left, right, 1)
    add_product(second, left[:, order], right[order], 1)
    assert np.array_equal(first, second)
    np.testing.assert_allclose(first, left.astype("d") @ right, atol=2e-5)
