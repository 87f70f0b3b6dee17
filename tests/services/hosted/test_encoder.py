"""The encoder against sentence-transformers and transformers."""

import asyncio
import json
import pickle
import random
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import sentence_transformers
import torch
from huggingface_hub import constants
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import (
    Dense,
    Dropout,
    LayerNorm,
    Normalize,
    Pooling,
    Transformer,
)
from transformers import AutoModel, AutoTokenizer

from gpt2_serve.errors import ContextLengthExceeded, ModelUnavailable, StartupError
from gpt2_serve.messages import PoolingConfig
from gpt2_serve.services.embedder import Embedder
from gpt2_serve.services.hosted import pretrained
from gpt2_serve.services.hosted.encoder import SentenceEncoder
from gpt2_serve.settings import Settings
from tests.services.hosted.encoders import BERT, MINILM, TEXTS, embed, save_tiny_encoder

LONG = "Every word of this long text is another token or two. " * 30


@pytest.fixture(scope="module")
def minilm():
    return SentenceEncoder(MINILM)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny_encoder(tmp_path_factory.mktemp("tiny"))


def save_sentence_model(folder, encoder, *modules, **options):
    SentenceTransformer(modules=[Transformer(encoder), *modules], device="cpu", **options).save(
        str(folder), create_model_card=False
    )
    return str(folder)


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_the_default_model_gives_what_sentence_transformers_gives(minilm):
    expected = SentenceTransformer(MINILM, device="cpu").encode([*TEXTS, LONG])
    np.testing.assert_allclose(embed(minilm, [*TEXTS, LONG], truncate=True), expected, atol=1e-6)
    assert (minilm.info.dimensions, minilm.info.max_tokens) == (384, 256)


def test_bert_gives_its_pooler_output_or_the_pooling_asked_for():
    encoder = SentenceEncoder(BERT)
    batch = AutoTokenizer.from_pretrained(BERT)(TEXTS[:5], padding=True, return_tensors="pt")
    with torch.inference_mode():
        output = AutoModel.from_pretrained(BERT)(**batch)
    mask = batch.attention_mask[..., None]
    mean = (output.last_hidden_state * mask).sum(1) / mask.sum(1)
    for pooling, expected in [
        (None, output.pooler_output),
        (PoolingConfig(("cls",), False, False), output.last_hidden_state[:, 0]),
        (PoolingConfig(("mean",), False, True), torch.nn.functional.normalize(mean)),
    ]:
        np.testing.assert_allclose(embed(encoder, TEXTS[:5], pooling), expected, atol=2e-5)


def test_a_text_may_fill_the_model_and_one_token_more_is_refused(minilm):
    assert embed(minilm, ["a " * 254]).shape == (1, 384)
    with pytest.raises(ContextLengthExceeded, match=r"reads 256 tokens, but inputs\[1\] has 257"):
        embed(minilm, ["fine", "a " * 255])


@pytest.mark.parametrize(
    ("model_type", "width", "batched"),
    [
        (None, 384, True),
        ("bert", 48, True),
        ("bert", 39, False),
        ("mpnet", 39, False),
        ("deberta-v2", 48, False),
    ],
)
def test_a_vector_has_the_same_bits_alone_and_in_any_batch(model_type, width, batched, minilm, tmp_path):
    encoder = SentenceEncoder(save_tiny_encoder(tmp_path, model_type, width=width)) if model_type else minilm
    poolings = [PoolingConfig(("mean",), False, True)] + [
        PoolingConfig(("pooler",), False, False)
    ] * encoder.info.has_pooler
    choose = random.Random(0)
    words = ["red", "fox", "ran", "over", "seven", "hills"]
    texts = [" ".join(choose.choices(words, k=choose.choice([0, 1, 2, 5, 11, 31]))) for _ in range(24)]
    for pooling in poolings:
        alone = np.concatenate([embed(encoder, [text], pooling) for text in texts])
        with patch.object(encoder, "run", wraps=encoder.run) as run:
            assert np.array_equal(embed(encoder, texts, pooling), alone)
        assert run.call_count == (len({len(text.split()) for text in texts}) if batched else len(texts))


@pytest.mark.parametrize("model_type", [*pretrained.PADDED_TYPES, "convbert"])
def test_on_a_gpu_texts_are_padded_only_where_that_changes_no_vector(model_type, tmp_path, monkeypatch):
    monkeypatch.setitem(pretrained.MAX_PADDING, "cpu", pretrained.MAX_PADDING["cuda"])
    monkeypatch.setattr(pretrained, "use_fixed_order", lambda module, threads: None)
    encoder = SentenceEncoder(save_tiny_encoder(tmp_path, model_type, width=48))
    encoder.can_batch = True
    pooling = PoolingConfig(("mean",), False, False)
    alone = np.concatenate([embed(encoder, [text], pooling) for text in TEXTS])
    with patch.object(encoder, "run", wraps=encoder.run) as run:
        np.testing.assert_allclose(embed(encoder, TEXTS, pooling), alone, atol=2e-5)
    assert (run.call_count == 1) == (model_type != "convbert")


@pytest.mark.parametrize(
    ("modules", "options"),
    [
        (lambda: [Pooling(39, Pooling.POOLING_MODES)], {}),
        (lambda: [Pooling(39, "cls"), Dense(39, 20), Dense(20, 7, False, None), Normalize()], {}),
        (lambda: [Pooling(39)], {"prompts": {"query": "query: "}, "default_prompt_name": "query"}),
        (lambda: [Pooling(39), Normalize(), Dropout(0.5), LayerNorm(39)], {}),
    ],
    ids=["every pooling", "dense layers", "a default prompt", "other layers"],
)
def test_sentence_transformers_modules_are_honoured(modules, options, tiny, tmp_path):
    folder = save_sentence_model(tmp_path, tiny, *modules(), **options)
    expected = SentenceTransformer(folder, device="cpu").encode([*TEXTS, LONG])
    encoder = SentenceEncoder(folder)
    np.testing.assert_allclose(embed(encoder, [*TEXTS, LONG], truncate=True), expected, atol=2e-5)
    assert encoder.info.dimensions == expected.shape[1]


def test_the_oldest_layout_is_honoured_with_its_length_and_lower_casing(tmp_path):
    save_tiny_encoder(tmp_path / "0_BERT", tokenizer={"do_lower_case": False, "truncation_side": "left"})
    edit(tmp_path / "0_BERT/tokenizer_config.json", truncation_side="left")
    (tmp_path / "0_BERT/sentence_bert_config.json").write_text('{"max_seq_length": 9, "do_lower_case": true}')
    (tmp_path / "1").mkdir()
    flags = {
        "word_embedding_dimension": 39,
        "pooling_mode_mean_tokens": True,
        "pooling_mode_max_tokens": True,
    }
    (tmp_path / "1/config.json").write_text(json.dumps(flags))
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (path, kind) in enumerate([("0_BERT", "Transformer"), ("1", "Pooling")])
    ]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    expected = SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(
        embed(SentenceEncoder(str(tmp_path)), TEXTS, truncate=True), expected, atol=2e-5
    )


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    prompts = {"prompts": {"query": "query: "}, "default_prompt_name": "query"}
    modules = Pooling(39), Dense(39, 39), Normalize()
    return save_sentence_model(tmp_path_factory.mktemp("saved"), tiny, *modules, **prompts)


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("1_Pooling/config.json", {"include_prompt": False}),
        ("2_Dense/config.json", {"use_residual": True, "activation_function": "torch.nn.GELU"}),
        ("sentence_bert_config.json", {"query_length": 8}),
        ("config_sentence_transformers.json", {"truncate_dim": 8}),
    ],
    ids=str,
)
def test_the_modules_options_are_honoured(file, changes, folder):
    edit(folder / file, **changes)
    oracle, encoder = SentenceTransformer(str(folder), device="cpu"), SentenceEncoder(str(folder))
    expected = oracle.encode(TEXTS)
    np.testing.assert_allclose(embed(encoder, TEXTS), expected, atol=2e-5)
    assert encoder.info.dimensions == expected.shape[1]
    unit = embed(encoder, TEXTS, replace(encoder.info.pooling, normalize=True))
    np.testing.assert_allclose(unit, oracle.encode(TEXTS, normalize_embeddings=True), atol=2e-5)


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        ("2_Dense/config.json", {"activation_function": "their_code.Tanh"}, "their_code.Tanh"),
        ("sentence_bert_config.json", {"model_args": {"weights_only": False}}, "model_args"),
        ("sentence_bert_config.json", {"tokenizer_name_or_path": "../other"}, "tokenizer_name_or_path"),
        ("config.json", {"num_hidden_layers": 3}, "encoder.layer.2.* would be random"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(file, changes, named, folder):
    edit(folder / file, **changes)
    with pytest.raises(StartupError, match=named):
        SentenceEncoder(str(folder))


def test_an_unknown_pooling_mode_is_refused_by_name(folder):
    edit(folder / "1_Pooling/config.json", pooling_mode="median")
    with pytest.raises(ValueError, match="median"):
        SentenceEncoder(str(folder))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"type": "sentence_transformers.models.LSTM"}, "LSTM"),
        ({"type": "theirs.Dense"}, "theirs.Dense"),
        ({"type": "Dense"}, "only sentence-transformers' own"),
        ({"path": "../model/2_Dense"}, "outside the model's folder"),
        ({"path": "/2_Dense"}, "outside the model's folder"),
    ],
)
def test_a_module_of_another_kind_or_from_elsewhere_is_refused(changes, named, folder):
    modules = json.loads((folder / "modules.json").read_text())
    modules[2] |= changes
    (folder / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(StartupError, match=named):
        SentenceEncoder(str(folder))


def test_a_pickle_that_holds_more_than_weights_is_not_run(folder):
    class Call:
        def __reduce__(self):
            return open, (str(folder / "ran"), "w")

    (folder / "2_Dense/model.safetensors").unlink()
    torch.save(Call(), folder / "2_Dense/pytorch_model.bin")
    with pytest.raises(pickle.UnpicklingError):
        SentenceEncoder(str(folder))
    assert not (folder / "ran").exists()


def test_a_device_that_is_not_there_is_refused(tiny):
    with pytest.raises(StartupError, match=r"was given a GPU \(cuda:99\)"):
        SentenceEncoder(tiny, "cuda:99")


def test_a_checkpoints_own_code_is_never_run(tmp_path):
    save_tiny_encoder(tmp_path)
    (tmp_path / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "theirs.Config", "AutoModel": "theirs.Model"}
    edit(tmp_path / "config.json", model_type="theirs", auto_map=classes)
    with pytest.raises(ValueError, match="custom code"):
        SentenceEncoder(str(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_a_folder_with_no_tokenizer_is_refused(tmp_path):
    save_tiny_encoder(tmp_path)
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(StartupError, match="has no tokenizer"):
        SentenceEncoder(str(tmp_path))


def test_missing_pooler_weights_are_noticed_and_other_weights_change_the_fingerprint(tiny, tmp_path):
    whole, bare = (
        SentenceEncoder(tiny).info,
        SentenceEncoder(save_tiny_encoder(tmp_path, add_pooling_layer=False)).info,
    )
    assert (whole.has_pooler, bare.has_pooler) == (True, False)
    assert SentenceEncoder(tiny).info.fingerprint == whole.fingerprint != bare.fingerprint


def test_the_fingerprint_follows_what_changes_a_vector_and_not_the_folder(tiny, tmp_path, monkeypatch):
    def fingerprint():
        return SentenceEncoder(str(folder)).info.fingerprint

    folder = shutil.copytree(tiny, tmp_path / "copy")
    found = [fingerprint()]
    assert found == [SentenceEncoder(tiny).info.fingerprint]
    (folder / "special.json").write_text('{"cls_token": "[MASK]"}')
    found.append(fingerprint())
    (folder / "special.json").rename(folder / "special_tokens_map.json")
    found.append(fingerprint())
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "another")
    found.append(fingerprint())
    assert len(set(found)) == len(found)


def test_weights_that_are_overwritten_never_give_vectors_under_the_old_fingerprint(tmp_path, monkeypatch):
    def overwrite(seed):
        shutil.copyfile(Path(others[seed], "model.safetensors"), tmp_path / "model.safetensors")

    others = [save_tiny_encoder(tmp_path / str(seed), seed=seed) for seed in (0, 1)]
    encoder = SentenceEncoder(save_tiny_encoder(tmp_path))
    before = embed(encoder, TEXTS[:1])
    overwrite(1)
    assert np.array_equal(embed(encoder, TEXTS[:1]), before)

    load = sentence_transformers.SentenceTransformer
    monkeypatch.setattr(
        sentence_transformers, load.__name__, lambda *a, **k: (load(*a, **k), overwrite(0))[0]
    )
    with pytest.raises(StartupError, match="changed while they were read"):
        SentenceEncoder(str(tmp_path))


def test_the_revision_is_asked_for(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with (
        closing(Embedder(Settings(embedding_revision="v0"))) as embedder,
        pytest.raises(ModelUnavailable, match="at revision 'v0'"),
    ):
        asyncio.run(embedder.info())


def test_robertas_offset_positions_are_not_counted_as_room(tmp_path):
    encoder = SentenceEncoder(save_tiny_encoder(tmp_path, "roberta"))
    assert encoder.info.max_tokens == 62
    assert np.isfinite(embed(encoder, [LONG], truncate=True)).all()
