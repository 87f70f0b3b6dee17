"""Long texts are cut, counted from below and encoded there, and keep their tokens."""

import asyncio
import random
import string

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2_serve.messages import Truncation
from gpt2_serve.services import tokenizer as service
from gpt2_serve.services.interface import WhichTokenizer, fixed
from gpt2_serve.settings import load_settings
from gpt2_serve.text import encoding
from gpt2_serve.text.encoding import Piece
from gpt2_serve.text.vocabulary import load_vocabulary
from tests.prose import PROSE
from tests.text import kinds

PARTS = [*"aeqQrstvl'1.-猫é🙂 \t\xa0\u0301", "<|endoftext|>", "'re", "aaaa", "--------", "ing"]
RUNS = {
    "letters": string.ascii_letters,
    "digits": string.digits,
    "Chinese": kinds.CHINESE[:2] + kinds.CHINESE[3:5],
    "one letter": "a",
    "dashes": "-",
    "spaces": " ",
    "emoji": "🙂",
}


def run_of(name, length):
    return "".join(random.Random(0).choices(RUNS[name], k=length))


def count(vocabulary, text):
    return len(vocabulary.tokenizer.encode(text, add_special_tokens=False))


@pytest.fixture
def tokenizer(gpt2_vocabulary):
    tokenizers = service.Tokenizers(load_settings({}), gpt2_vocabulary)
    yield tokenizers.of(fixed(WhichTokenizer(None)))
    tokenizers.close()


def test_text_with_no_spaces_is_cut_only_where_no_token_changes(gpt2_vocabulary, monkeypatch):
    monkeypatch.setattr(encoding, "WINDOW", 4)
    encoder = gpt2_vocabulary.encoder
    assert len(list(encoder.cut(run_of("Chinese", 100), 5))) > 10

    @settings(max_examples=200)
    @given(st.lists(st.sampled_from(PARTS), min_size=5, max_size=30).map("".join), st.integers(1, 4))
    def check(text, size):
        tokens = encoder.join(encoder.encode(list(encoder.cut(text, size, True))), False, True)
        whole = gpt2_vocabulary.tokenizer.encode(text)
        assert (tokens.ids.tolist(), list(map(tuple, tokens.spans.tolist()))) == (whole.ids, whole.offsets)

    check()


@pytest.mark.parametrize("name", [*RUNS, "prose"])
def test_gpt2s_fewest_tokens_are_near_the_count_and_never_above_it(gpt2_vocabulary, monkeypatch, name):
    monkeypatch.setattr(encoding, "BYTES_WINDOW", 4001)
    text = PROSE * 3 if name == "prose" else run_of(name, 12_000)
    exact = count(gpt2_vocabulary, text)
    assert exact / 3 < gpt2_vocabulary.encoder.fewest_tokens(text, 10**9) <= exact


@pytest.mark.parametrize("save_kind", [kinds.save_chinese, kinds.save_japanese, kinds.save_characters])
def test_other_kinds_have_fewest_tokens_too_and_are_the_same_in_a_subprocess(
    tmp_path, monkeypatch, save_kind
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path.parent / "cache"))
    save_kind(tmp_path)
    vocabulary = load_vocabulary(str(tmp_path))
    encoder, text = vocabulary.encoder, PROSE * 5
    assert 100 < encoder.fewest_tokens(text, 100) <= count(vocabulary, text)
    for run in ("a", " ", "猫", "é", "a" * 101 + " "):  # of which a whole run may be one token, or none
        long = run * (20_000 // len(run))
        assert encoder.fewest_tokens(long, 10**9) <= count(vocabulary, long)
    pieces = [Piece(PROSE, 0, True), Piece("a🙂", 0, True)]
    for there, here in zip(
        asyncio.run(encoding.encode_in_subprocess(encoder, pieces)), encoder.encode(pieces), strict=True
    ):
        assert (there.ids.tolist(), there.spans.tolist()) == (here.ids.tolist(), here.spans.tolist())


def test_only_the_end_of_a_long_prompt_is_read(tokenizer, gpt2_vocabulary):
    text = PROSE * 60
    ids = gpt2_vocabulary.tokenizer.encode(text).ids
    long, short = asyncio.run(tokenizer.encode([text, "a b"], 3000))
    assert (list(long.ids), f"{short.count}") == (ids[-3000:], "2")
    assert 3000 < long.count < len(ids) / 2
    assert f"{long.count}".startswith("at least ")
    (end,) = asyncio.run(tokenizer.tokenize([text], True, False, (), Truncation(3000, keep_end=True)))
    assert end.ids.tolist() == ids[-3000:]


def test_a_text_that_cannot_be_cut_stops_when_it_is_cancelled(tokenizer):
    def children():
        return [each for each in psutil.Process().children() if each not in before]

    async def abandon():
        call = asyncio.create_task(tokenizer.encode(["a" * 2_000_000], 10))
        while not children():
            assert not call.done()
            await asyncio.sleep(0.01)
        (child,) = children()
        call.cancel()
        await asyncio.wait([call])
        return child

    before = psutil.Process().children()
    assert not asyncio.run(abandon()).is_running()


def test_a_batch_is_measured_in_characters(gpt2_vocabulary):
    full, tiny = (
        service.PiecesToEncode(gpt2_vocabulary.encoder, [Piece("a" * n, 0, False)])
        for n in (service.CHUNK_CHARACTERS, 1)
    )
    assert service.batch_size([full] * 2) <= service.BATCH_CHARACTERS < service.batch_size([full] * 3)
    assert service.batch_size([tiny] * 64) <= service.BATCH_CHARACTERS < service.batch_size([tiny] * 65)
