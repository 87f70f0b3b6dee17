"""Tokenizers other than GPT-2's load as AutoTokenizer or sentencepiece reads them, or are refused by name."""

import gc
import os
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor
from tokenizers import ByteLevelBPETokenizer, CharBPETokenizer, Tokenizer, models, pre_tokenizers, processors
from transformers import AutoTokenizer

from gpt2_serve.errors import InvalidRequest, StartupError
from gpt2_serve.text.chat_files import load_chat_template
from gpt2_serve.text.conversion import digest_of
from gpt2_serve.text.detokenizing import Spacing
from gpt2_serve.text.encoding import Piece
from gpt2_serve.text.token_bytes import TokenBytes
from gpt2_serve.text.vocabulary import load_vocabulary
from tests.prose import PROSE
from tests.text import kinds
from tests.text.kinds import write_json

TEXT = "A great  War,\nplaying at the Cafe\u0301 in 2008. 你好，世界。吾輩は猫である"
UNKNOWN = " 🙂x"


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


def ids_of(source, text=TEXT, special=False):
    return list(load_vocabulary(str(source)).encode(text, 9999, special).ids)


def save(folder, name, tokenizer_class):
    if name == "vocab.txt":
        kinds.save_chinese(folder)
    elif name:
        options = {"model_type": "bpe", "byte_fallback": True} if name == "tokenizer.model" else {}
        if tokenizer_class == "T5Tokenizer":
            options = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
        (folder / name).write_bytes(kinds.sentencepiece_model(**options))
    write_json(folder / "config.json", {"model_type": "gpt2", "tokenizer_class": tokenizer_class})


@pytest.mark.parametrize(
    ("name", "tokenizer_class"),
    [
        ("vocab.txt", "BertTokenizer"),
        ("vocab.txt", "BertJapaneseTokenizer"),
        ("spiece.model", "T5Tokenizer"),
        ("spiece.model", "GPTSw3Tokenizer"),
        ("tokenizer.model", "LlamaTokenizer"),
        ("sentencepiece.bpe.model", "XLMRobertaTokenizer"),
        (None, "ByT5Tokenizer"),
    ],
)
def test_the_class_in_the_models_config_encodes_as_in_transformers(tmp_path, name, tokenizer_class):
    save(tmp_path, name, tokenizer_class)
    oracle, vocabulary = AutoTokenizer.from_pretrained(tmp_path), load_vocabulary(str(tmp_path))
    assert ids_of(tmp_path, TEXT + UNKNOWN) == oracle.encode(TEXT + UNKNOWN, add_special_tokens=False)
    assert ids_of(tmp_path, special=True) + vocabulary.encoder.closing == oracle.encode(TEXT)
    assert [path.name for path in vocabulary.files] == [*filter(None, [name]), "config.json"]


@pytest.mark.parametrize("options", [{}, {"model_type": "bpe", "byte_fallback": True}], ids=str)
def test_rinnas_files_encode_as_in_sentencepiece_and_in_lower_case(tmp_path, options):
    kinds.save_japanese(tmp_path, **options)
    oracle = SentencePieceProcessor(model_proto=kinds.sentencepiece_model(**options))
    text = TEXT + UNKNOWN + "ｶﾞラス カ\u3099"
    assert ids_of(tmp_path, text, special=True) == oracle.encode(text.lower())
    vocabulary = load_vocabulary(str(tmp_path))
    assert (vocabulary.bos_id, vocabulary.eos_id, vocabulary.size) == (1, 2, len(oracle))
    tokens = TokenBytes(vocabulary.tokenizer)
    assert len(set(map(tokens.name, range(vocabulary.size)))) == vocabulary.size


def test_a_vocab_txt_with_no_class_is_berts_even_as_windows_saves_it(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(kinds.WORDPIECES), "utf-8-sig", newline="\r\n")
    write_json(tmp_path / "config.json", stale := {"model_type": "gpt2", "eos_token_id": 50256})
    vocabulary = load_vocabulary(str(tmp_path))
    expected = [kinds.WORDPIECES.index(piece) for piece in ("[CLS]", "play", "##ing", "你", "[UNK]")]
    assert ids_of(tmp_path, "Playing你🙂", True) == ids_of(tmp_path, "[CLS]playing你🙂", True) == expected
    assert (vocabulary.start_id([stale], 60000), vocabulary.end_of_text_ids([stale], 60000)) == (2, [3])
    tokens = TokenBytes(vocabulary.tokenizer)
    assert len(set(map(tokens.name, range(vocabulary.size)))) == vocabulary.size


def test_gpt_neoxs_runs_of_spaces_are_text_even_at_gpt2s_end_of_text_id(tmp_path):
    pieces = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces += map(str, range(10, 10 + 50254 - len(pieces)))
    trained = ByteLevelBPETokenizer(
        {piece: i for i, piece in enumerate(pieces)}, [], unicode_normalizer="nfc"
    )
    trained.add_tokens([" " * count for count in range(24, 1, -1)])
    trained.save(str(path := tmp_path / "20B_tokenizer.json"))
    vocabulary, text = load_vocabulary(str(path)), "e\u0301" + " " * 22 + "x  y\n\n z"
    assert vocabulary.end_of_text_ids([{"eos_token_id": 50256}], 50304) == [0]
    encoder = vocabulary.encoder
    tokens = encoder.join(encoder.encode(cut := list(encoder.cut(text, 1, True))), True, True)
    assert (tokens.ids.tolist(), len(cut)) == (trained.encode(text).ids, 4)
    assert (tokens.ids[2], tokens.spans[:3].tolist()) == (50256, [[0, 2], [0, 2], [2, 24]])
    assert TokenBytes(vocabulary.tokenizer).join(tokens.ids.tolist()).decode() == "é" + text[2:]


def byte_level(*special):
    pieces = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    return ByteLevelBPETokenizer({piece: i for i, piece in enumerate(pieces)}, [])


def digest_of_files(vocabulary):
    names = repr([path.name for path in vocabulary.files]).encode()
    return digest_of([names, *(path.read_bytes() for path in vocabulary.files)])


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "GPT2TokenizerFast", "RobertaTokenizer", "Qwen2Tokenizer"])
def test_a_byte_level_vocabulary_is_read_by_the_class_that_is_named(name, tmp_path):
    byte_level("<s>", "<pad>", "</s>", "<unk>", "<mask>", "<|endoftext|>").save_model(str(tmp_path))
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": name})
    oracle, vocabulary = AutoTokenizer.from_pretrained(tmp_path), load_vocabulary(str(tmp_path))
    assert ids_of(tmp_path, special=True) + vocabulary.encoder.closing == oracle.encode(TEXT)
    assert (vocabulary.digest == digest_of_files(vocabulary)) == name.startswith("GPT2")


def test_what_a_byte_level_tokenizer_puts_after_a_text_is_in_no_prompt(tmp_path):
    trained = byte_level(end := "<|endoftext|>")
    expected = trained.encode(TEXT).ids
    trained.post_processor = processors.TemplateProcessing(f"$A {end}", special_tokens=[(end, 0)])
    trained.save(str(tmp_path / "tokenizer.json"))
    vocabulary = load_vocabulary(str(tmp_path))
    assert (ids_of(tmp_path, special=True), vocabulary.encoder.closing) == (expected, [0])
    assert vocabulary.digest != digest_of_files(vocabulary)


def test_an_added_tokens_json_counts_beside_a_tokenizer_json(tmp_path, gpt2_vocabulary):
    (tmp_path / "tokenizer.json").symlink_to(gpt2_vocabulary.files[0])
    write_json(tmp_path / "added_tokens.json", {"<|user|>": 50257})
    assert ids_of(tmp_path, "<|user|>hi") == [50257, 5303]


def test_other_vocabularies_change_nothing_beside_a_tokenizer_json(tmp_path):
    trained = CharBPETokenizer()
    trained.train_from_iterator([PROSE], vocab_size=100, show_progress=False)
    trained.save(str(tmp_path / "tokenizer.json"))
    for save_kind in (kinds.save_chinese, kinds.save_japanese, kinds.save_characters):
        save_kind(tmp_path)
    write_json(tmp_path / "config.json", {})
    vocabulary = load_vocabulary(str(tmp_path))
    assert [path.name for path in vocabulary.files] == ["tokenizer.json", "tokenizer_config.json"]
    assert TokenBytes(vocabulary.tokenizer).join(ids_of(tmp_path, "a great war")) == b"a great war "


@pytest.mark.parametrize(
    ("save_kind", "name"),
    [
        (kinds.save_chinese, "vocab.txt"),
        (kinds.save_japanese, "spiece.model"),
        (kinds.save_characters, "meta.pkl"),
    ],
)
def test_a_file_loads_as_its_folder_does(tmp_path, save_kind, name):
    save_kind(tmp_path)
    vocabulary = load_vocabulary(source := str(tmp_path / name))
    assert vocabulary == load_vocabulary(str(tmp_path))
    assert load_chat_template(None, source, vocabulary).failure is None


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("meta.pkl", pickle.dumps({"stoi": os.getcwd}), "refers to .*getcwd"),
        ("meta.pkl", pickle.dumps({"vocab_size": 50257}), "no stoi"),
        ("meta.pkl", pickle.dumps({"stoi": {"the": 0}}), "single characters"),
        ("meta.pkl", b"", "not nanoGPT's meta.pkl"),
        ("spiece.model", b"version https://git-lfs", "not a SentencePiece model"),
        ("vocab.txt", b"a 10\nb 7\n", r"adds \[CLS\]"),
        ("encoder.json", b'{"a": 0}', "no `model`"),
        ("vocab.json", b"{}", "needs both"),
        ("model.bin", b"", "is not a tokenizer"),
    ],
)
def test_a_wrong_file_is_refused_with_what_was_found(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(StartupError, match=message):
        load_vocabulary(str(tmp_path / name))


@pytest.mark.parametrize(
    "config",
    [
        {"tokenizer_class": "BertJapaneseTokenizer", "word_tokenizer_type": "mecab"},
        {"tokenizer_class": "BertJapaneseTokenizer", "subword_tokenizer_type": "character"},
        {"tokenizer_class": "BertTokenizerLegacy", "never_split": ["e-mail"]},
        {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": ["own.OwnTokenizer", None]}},
    ],
    ids=str,
)
def test_a_class_that_cannot_be_converted_is_refused_by_name(tmp_path, config):
    kinds.save_chinese(tmp_path)
    write_json(tmp_path / "tokenizer_config.json", config)
    with pytest.raises(StartupError, match=f"its class, {config['tokenizer_class']}, "):
        load_vocabulary(str(tmp_path))


@pytest.mark.parametrize("has_words", [False, True])
def test_what_a_vocabulary_lacks_fails_only_its_own_text(tmp_path, has_words):
    ids = {"a": 0, "b": 1}
    tokenizer = Tokenizer(models.WordLevel(ids) if has_words else models.BPE(ids, []))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    encoder = load_vocabulary(str(tmp_path)).encoder
    good, bad = encoder.encode([Piece("a b", 0, True), Piece("a bc", 0, False)])
    assert encoder.join([good], True, True).ids.tolist() == [0, 1]
    with pytest.raises(InvalidRequest, match="no token for 'bc'" if has_words else r"'c' \(U\+0063\)"):
        encoder.join([good, bad], True)


def test_a_text_that_continues_another_gets_no_space_of_its_own(tmp_path):
    kinds.save_japanese(tmp_path)
    vocabulary = load_vocabulary(str(tmp_path))
    encoder, tokens = vocabulary.encoder, TokenBytes(vocabulary.tokenizer)
    for text, written in (("東京", "東京"), (" war", " war"), ("🙂猫", "<unk>猫"), ("", "")):
        ids, spans = encoder.join(
            encoder.encode(list(encoder.cut(text, 9, True, continues=True))), False, True
        )
        assert tokens.join(ids.tolist()).decode() == written
        assert "".join(text[start:end] for start, end in spans) == text


@pytest.mark.parametrize("save_kind", [kinds.save_chinese, kinds.save_japanese, kinds.save_characters])
def test_pieces_join_to_the_whole_and_are_written_as_they_are_decoded(tmp_path, save_kind):
    save_kind(tmp_path)
    vocabulary = load_vocabulary(str(tmp_path))
    encoder, tokenizer = vocabulary.encoder, vocabulary.tokenizer
    tokens, parts = TokenBytes(tokenizer), ["a", "ing", " ", "\n", ".", "A", "é", "猫"]
    if save_kind is not kinds.save_characters:
        parts += ["你", "。", "2008", "\u200b", "\u0301", "ｶﾞ", "ﬁ", "🙂", "[MASK]"]

    @settings(max_examples=60)
    @given(st.lists(st.sampled_from(parts), max_size=12).map("".join), st.integers(1, 4))
    def check(text, size):
        whole = encoder.join(encoder.encode([Piece(text, 0, True)]), False, True)
        cut = encoder.join(encoder.encode(list(encoder.cut(text, size, True))), False, True)
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        assert (cut.ids.tolist(), cut.spans.tolist()) == (ids, whole.spans.tolist())
        written = b"".join(map(Spacing(tokens, ()).write, encoder.opening + ids)).decode()
        assert written == tokenizer.decode(ids, skip_special_tokens=False)

    check()


def test_identical_tokenizers_are_one_object_until_nothing_uses_it(tmp_path):
    folders = [tmp_path / name for name in "abcd"]
    for folder in folders:
        folder.mkdir()
        (folder / "vocab.txt").write_text("\n".join([*kinds.WORDPIECES, "shared"]), "utf-8")
        write_json(folder / "config.json", {"model_type": "gpt2", "_name_or_path": folder.name})
    write_json(folders[-1] / "tokenizer_config.json", {"do_lower_case": False})
    gc.disable()  # so that it must go at once
    try:
        with ThreadPoolExecutor(4) as pool:
            loaded = list(pool.map(load_vocabulary, map(str, folders)))
        assert [each.tokenizer is loaded[0].tokenizer for each in loaded] == [True, True, True, False]
        assert [each.files[0].parent for each in loaded] == folders
        encoder = weakref.ref(loaded[0].encoder)
        del loaded
        assert encoder() is None
    finally:
        gc.enable()
