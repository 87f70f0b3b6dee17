"""A model or a tokenizer in memory gives what it would once saved, and is left as it was."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch
import transformers
from peft import IA3Config, LoraConfig, PromptTuningConfig, get_peft_model
from torch.multiprocessing.reductions import StorageWeakRef

from gpt2_serve import LLM, StartupError
from gpt2_serve.core.requests import ChatBody
from gpt2_serve.models.bases import KnownBases
from gpt2_serve.models.config import EMBEDDING, HEAD, shapes
from gpt2_serve.models.in_memory import read_in_memory
from gpt2_serve.models.saved_model import find_model
from gpt2_serve.services.generator.load import open_weights
from tests.checkpoints.runtimes import (
    IDS,
    OPTIONS,
    adapted,
    complete,
    letters,
    oracle_scores,
    save,
    scores,
    small,
    swap,
    train,
)
from tests.checkpoints.test_lora import OPTIONS as ADAPTERS
from tests.checkpoints.test_lora import save_adapter
from tests.models import open_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft.*")


def bits(checkpoint):
    """Returns each weight that the engine reads, with a tied head's under its own name too."""
    return {
        name: checkpoint.view(name if name in checkpoint.readers else EMBEDDING, *shape).tobytes()
        for name, shape in shapes(checkpoint.config)
    }


def read(given, config=None):
    return read_in_memory(given, config, None)[0].checkpoint


class WithValueHead(torch.nn.Module):
    """As TRL's, which also leaves an adapted model out of its state dict."""

    def __init__(self, model):
        super().__init__()
        self.pretrained_model = model
        self.v_head = torch.nn.ModuleDict({"summary": torch.nn.Linear(12, 1)})

    def state_dict(self):
        return self.v_head.state_dict()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("tied", [True, False])
def test_a_module_or_its_state_dict_is_read_as_its_saved_files_are(dtype, tied, tmp_path):
    model = small(tie_word_embeddings=tied).to(dtype)
    model.save_pretrained(tmp_path)
    saved = open_checkpoint(str(tmp_path))
    state = model.state_dict()
    for found in (read(model), read(state, model.config), read(state, model.config.to_dict())):
        assert (bits(found), found.config) == (bits(saved), saved.config)
        assert found.readers.keys() == saved.readers.keys()
    assert (read(model).config_json, read(model).generation_json) == (
        saved.config_json,
        saved.generation_json,
    )


def test_wrappers_are_seen_through():
    for model in (small(), adapted(small())):
        parallel = torch.nn.DataParallel(WithValueHead(torch.compile(model, backend="eager")))
        assert bits(read(parallel)) == bits(read(model))


def test_a_head_that_is_not_the_embedding_is_kept_though_the_config_ties_them():
    model = small()
    model.lm_head.weight = torch.nn.Parameter(torch.randn(20, 12))
    assert bits(read(model))[HEAD] == model.lm_head.weight.detach().numpy().tobytes()


def test_float32_is_not_copied_and_cannot_be_written():
    model = small()
    view, weight = read(model).view(EMBEDDING, 20, 12), model.transformer.wte.weight
    assert view.ctypes.data == weight.data_ptr()
    assert not view.flags.writeable
    assert weight.untyped_storage().resizable()


@pytest.mark.parametrize("name", ADAPTERS)
def test_a_peft_model_is_read_as_its_saved_adapter_is(name, base, tmp_path):
    model = save_adapter(base, tmp_path, **ADAPTERS[name])
    before = copy.deepcopy(model.state_dict())
    weights, adapter = read_in_memory(model, None, None)
    saved, saved_adapter = open_weights(find_model(str(tmp_path)), None, KnownBases())
    assert bits(weights.checkpoint) == bits(saved.checkpoint)
    factors = adapter and adapter.read(saved.checkpoint.config).factors
    np.testing.assert_equal(factors, saved_adapter and saved_adapter.factors.factors)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_peft_model_gives_what_it_would_compute_now(started):
    runtime, seen = started(small(), tokenizer=letters()), []

    def check(model):
        swap(runtime, model)
        seen.append(oracle_scores(model))
        assert scores(runtime) == pytest.approx(seen[-1], abs=1e-4)

    model = adapted(small(), "first", modules_to_save=["ln_f"], trainable_token_indices=IDS[:2])
    check(model)
    model.add_adapter("second", LoraConfig(r=2, target_modules=["c_fc", "c_attn"], use_dora=True))
    model.set_adapter("second")
    check(train(model).eval())
    with model.disable_adapter():
        check(model)
    model.set_adapter("first")
    model.transformer.h[0].attn.c_attn.set_scale("first", 3)
    check(model)
    assert len(set(map(tuple, seen))) == 4
    model.merge_adapter()
    check(model)

    check(adapted(small(), init_lora_weights="pissa"))
    other = train(get_peft_model(small(), IA3Config(task_type="CAUSAL_LM")))
    other.merge_adapter()
    check(other)
    within = small()
    within.add_adapter(LoraConfig(r=2, init_lora_weights=False))
    check(within.eval())


def several_active():
    model = adapted(small())
    model.add_adapter("other", LoraConfig(r=2))
    model.base_model.set_adapter(["default", "other"])
    return model


def merged_and_disabled():
    model = adapted(small())
    model.merge_adapter()
    model.base_model.disable_adapter_layers()
    return model


def with_weight(value):
    model = small()
    model.transformer.ln_f.weight = torch.nn.Parameter(value, requires_grad=False)
    return model


def with_own_layer():
    model = small()
    model.extra = torch.nn.Linear(1, 1)
    return model


BERT = {"vocab_size": 4, "hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
REFUSED = {
    "several active adapters, 'default' and 'other'": several_active,
    "unmerge_adapter": merged_and_disabled,
    "IA3.*merge_adapter": lambda: get_peft_model(small(), IA3Config(task_type="CAUSAL_LM")),
    "virtual tokens": lambda: get_peft_model(
        small(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    ),
    "pass the PEFT model itself": lambda: adapted(small()).state_dict(),
    "pass config=": lambda: small().state_dict(),
    "'model', and no tensors": lambda: {"model": small().state_dict()},
    "meta device": lambda: small().to("meta"),
    "sharded": lambda: with_weight(torch.empty(0)),
    "int8, not floating point": lambda: with_weight(torch.ones(12, dtype=torch.int8)),
    "extra.bias": with_own_layer,
    "model_type 'bert'": lambda: transformers.BertModel(transformers.BertConfig(**BERT)),
    "not a language model": lambda: transformers.GPT2ForSequenceClassification(small().config),
    "holds no transformers model": lambda: torch.nn.Linear(1, 1),
    "a model is a path": lambda: 124,
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_honoured_is_refused_by_name(message):
    with pytest.raises(StartupError, match=message):
        LLM(REFUSED[message](), tokenizer=letters(), **OPTIONS)


def test_settings_that_do_not_go_with_the_model_are_refused(base):
    for message, model, settings in (
        ("config is for a state dict", base[1], {"config": {}}),
        ("config is for a state dict", base[0], {"config": {}}),
        ("revision is for a saved model", base[0], {"revision": "main"}),
        ("a tokenizer is a path", base[0], {"tokenizer": 1}),
        (r"add_model\(name, model\)", base[1], {"models": {"other": base[0]}}),
        (r"add_model\(name, model\)", base[1], {"models": {"other": base[0].state_dict()}}),
    ):
        with pytest.raises(StartupError, match=message):
            LLM(model, **settings)


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_a_module_serves_its_saved_bits_and_is_let_go(kernels, started, tmp_path):
    expected = scores(started(save(small(), tmp_path), kernels=kernels))
    first, second = small().train(), small().train()
    runtime = started(first, tokenizer=letters(), kernels=kernels)
    train(first)
    assert scores(runtime) == expected
    swap(runtime, second)
    train(second)
    assert scores(runtime) == expected
    assert first.training
    assert second.training

    modules = [weakref.ref(first), weakref.ref(second)]
    storages = [
        StorageWeakRef(each.untyped_storage()) for each in (*first.parameters(), *second.parameters())
    ]
    del first, second
    gc.collect()
    assert not any(each() for each in modules)
    assert all(each.expired() for each in storages)


def test_a_state_dict_may_hold_numpy_arrays():
    model = small()
    arrays = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    assert bits(read(arrays, model.config)) == bits(read(model))


def test_a_tokenizer_brings_its_tokens_and_template_but_not_its_padding(started, tmp_path):
    tokenizer, model = letters(), small(vocab_size=23)
    tokenizer.add_special_tokens({"eos_token": "<end>", "pad_token": "<pad>"})
    tokenizer.add_tokens(["<user>"])
    tokenizer.chat_template = "{% for m in messages %}<user>{{ m.content }}{{ eos_token }}{% endfor %}"
    messages = [{"role": "user", "content": "a cab"}]
    expected = tokenizer.apply_chat_template(messages)["input_ids"]
    model.save_pretrained(tmp_path)
    for source, length in ((model, 3), (tmp_path, 12)):
        tokenizer("a fed cab", padding="max_length", truncation=True, max_length=length)
        runtime = started(source, tokenizer=tokenizer)
        body = ChatBody.of(messages=messages, max_tokens=1, return_token_ids=True)
        assert runtime.complete(body).result().results[0].prompt_token_ids == expected
        assert tokenizer.eos_token_id in runtime.run(runtime.flows().load).stop_ids
        assert tokenizer.backend_tokenizer.truncation["max_length"] == length


def test_with_no_tokenizer_it_is_that_of_the_origin_or_else_gpt2s(started, tmp_path):
    def prompt_ids(model, prompt):
        return complete(started(model), prompt=prompt, return_token_ids=True).results[0].prompt_token_ids

    loaded = transformers.GPT2LMHeadModel.from_pretrained(save(small(), tmp_path / "letters"))
    assert prompt_ids(loaded, "ab") == prompt_ids(adapted(loaded), "ab") == [2, 3]
    for size in (10, 21):
        loaded.resize_token_embeddings(size)
        with pytest.raises(StartupError, match=rf"has {size} tokens, but the tokenizer of .* has 20"):
            LLM(loaded)
    with pytest.raises(StartupError, match="not be GPT-2's: pass the one"):
        LLM(small())

    model = small(vocab_size=50257)
    model.config.name_or_path = str(tmp_path)
    assert prompt_ids(model, "Hello") == [15496]
    model.config.name_or_path = str(tmp_path / "gone")
    with pytest.raises(StartupError, match=r"does not exist.*tokenizer="):
        LLM(model)


def test_an_encoder_is_pointed_to_its_setting(tmp_path):
    transformers.BertModel(transformers.BertConfig(**BERT)).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=r"is an encoder.* embedding_model="):
        LLM(tmp_path)
