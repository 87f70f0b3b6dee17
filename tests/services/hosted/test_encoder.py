"""The encoder against sentence-transformers and transformers."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from transformers import AutoModel, AutoTokenizer

from gpt2_serve.errors import ContextLengthExceeded, StartupError
from gpt2_serve.flows.embed import PoolingConfig
from gpt2_serve.services.hosted.encoder import Encoder
from tests.services.hosted.encoders import BERT, MINILM, TEXTS, embed, save_tiny_encoder

LONG = "Every word of this long text is another token or two. " * 30


@pytest.fixture(scope="module")
def minilm():
    return Encoder(MINILM)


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
    encoder = Encoder(BERT)
    batch = AutoTokenizer.from_pretrained(BERT)(TEXTS[:5], padding=True, return_tensors="pt")
    with torch.inference_mode():
        output = AutoModel.from_pretrained(BERT)(**batch)
    mask = batch.attention_mask[..., None]
    mean = (output.last_hidden_state * mask).sum(1) / mask.sum(1)
    for recipe, expected in [
        (None, output.pooler_output),
        (PoolingConfig(("cls",), False, False), output.last_hidden_state[:, 0]),
        (PoolingConfig(("mean",), False, True), torch.nn.functional.normalize(mean)),
    ]:
        np.testing.assert_allclose(embed(encoder, TEXTS[:5], recipe), expected, atol=2e-5)


def test_a_text_may_fill_the_model_and_one_token_more_is_refused(minilm):
    assert embed(minilm, ["a " * 254]).shape == (1, 384)
    with pytest.raises(ContextLengthExceeded, match=r"reads 256 tokens, but inputs\[1\] has 257"):
        embed(minilm, ["fine", "a " * 255])


@pytest.mark.parametrize("model_type", [None, "bert", "mpnet", "deberta-v2"])
def test_a_vector_has_the_same_bits_alone_and_in_any_batch(model_type, minilm, tmp_path):
    encoder = Encoder(save_tiny_encoder(tmp_path, model_type)) if model_type else minilm
    recipes = [PoolingConfig(("mean",), False, True)] + [
        PoolingConfig(("pooler",), False, False)
    ] * encoder.info.has_pooler
    choose = random.Random(0)
    words = ["red", "fox", "ran", "over", "seven", "hills"]
    texts = [" ".join(choose.choices(words, k=choose.choice([0, 1, 2, 5, 11, 31]))) for _ in range(24)]
    for recipe in recipes:
        alone = np.concatenate([embed(encoder, [text], recipe) for text in texts])
        assert np.array_equal(embed(encoder, texts, recipe), alone)
    assert encoder.batches or model_type  # odd sizes may have to run one text at a time


@pytest.mark.parametrize(
    ("modules", "options"),
    [
        (lambda: [Pooling(39, Pooling.POOLING_MODES)], {}),
        (lambda: [Pooling(39, "cls"), Dense(39, 20), Dense(20, 7, False, None), Normalize()], {}),
        (lambda: [Pooling(39)], {"prompts": {"query": "query: "}, "default_prompt_name": "query"}),
    ],
    ids=["every pooling", "dense layers", "a default prompt"],
)
def test_sentence_transformers_modules_are_honoured(modules, options, tiny, tmp_path):
    folder = save_sentence_model(tmp_path, tiny, *modules(), **options)
    expected = SentenceTransformer(folder, device="cpu").encode([*TEXTS, LONG])
    encoder = Encoder(folder)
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
    np.testing.assert_allclose(embed(Encoder(str(tmp_path)), TEXTS, truncate=True), expected, atol=2e-5)


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("1_Pooling/config.json", {"include_prompt": False}, "include_prompt"),
        ("2_Dense/config.json", {"activation_function": "their_code.Tanh"}, "their_code.Tanh"),
        ("2_Dense/config.json", {"use_residual": True}, "use_residual"),
        ("sentence_bert_config.json", {"query_length": 8}, "query_length"),
        ("config_sentence_transformers.json", {"truncate_dim": 8}, "truncate_dim"),
        ("config.json", {"num_hidden_layers": 3}, "encoder.layer.2.* would be random"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(file, changes, named, tiny, tmp_path):
    prompts = {"prompts": {"query": "query: "}, "default_prompt_name": "query"}
    folder = save_sentence_model(tmp_path, tiny, Pooling(39), Dense(39, 8), **prompts)
    edit(tmp_path / file, **changes)
    with pytest.raises(StartupError, match=named):
        Encoder(folder)


def test_a_module_of_another_kind_is_refused_by_name(tiny, tmp_path):
    listing = Path(save_sentence_model(tmp_path, tiny, Pooling(39), Normalize()), "modules.json")
    listing.write_text(listing.read_text().replace('.Normalize"', '.LayerNorm"'))
    with pytest.raises(StartupError, match="LayerNorm"):
        Encoder(str(tmp_path))


def test_a_checkpoints_own_code_is_never_run(tmp_path):
    save_tiny_encoder(tmp_path)
    (tmp_path / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "theirs.Config", "AutoModel": "theirs.Model"}
    edit(tmp_path / "config.json", model_type="theirs", auto_map=classes)
    with pytest.raises(ValueError, match="custom code"):
        Encoder(str(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_a_folder_with_no_tokenizer_is_refused(tmp_path):
    save_tiny_encoder(tmp_path)
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(StartupError, match="has no tokenizer"):
        Encoder(str(tmp_path))


def test_missing_pooler_weights_are_noticed_and_other_weights_change_the_fingerprint(tiny, tmp_path):
    whole, bare = Encoder(tiny).info, Encoder(save_tiny_encoder(tmp_path, add_pooling_layer=False)).info
    assert (whole.has_pooler, bare.has_pooler) == (True, False)
    assert Encoder(tiny).info.fingerprint == whole.fingerprint != bare.fingerprint


def test_robertas_offset_positions_are_not_counted_as_room(tmp_path):
    encoder = Encoder(save_tiny_encoder(tmp_path, "roberta"))
    assert encoder.info.max_tokens == 62
    assert np.isfinite(embed(encoder, [LONG], truncate=True)).all()
