"""Windows, parts, words and limits, on a tiny model with a context of 256."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.testclient import TestClient
from transformers import GPT2LMHeadModel

from gpt2_serve.core import per_text
from gpt2_serve.services.generator.generator import Generator
from gpt2_serve.settings import load_settings
from gpt2_serve.text.encoding import TextEncoder
from tests.prose import PROSE
from tests.rig import app_of

BOS, CONTEXT = 50256, 256


class Recording(Generator):
    def __init__(self, pool):
        super().__init__(pool)
        self.scorings = []

    async def score(self, scoring):
        self.scorings.append(scoring)
        return await super().score(scoring)


@pytest.fixture(scope="module")
def generator(tiny_pool):
    return Recording(tiny_pool)


@pytest.fixture(scope="module")
def post(tiny_pool, generator):
    limits = load_settings({"max_texts": 300, "max_computed_tokens": 30_000, "max_detailed_tokens": 2_000})
    limits = limits.model_copy(update={"max_logprob_entries": 10_000})
    with TestClient(app_of(limits, tiny_pool, generator)) as client:
        yield lambda **body: client.post("/score", json=body)


@pytest.fixture(scope="module")
def oracle(tiny_folder):
    model = GPT2LMHeadModel.from_pretrained(tiny_folder).eval()

    @torch.inference_mode()
    def logprobs(ids, stride):
        found = {}
        for start in range(0, len(ids), stride):
            if len(found) == len(ids) - 1:
                break
            window = ids[start : start + CONTEXT]
            table = model(torch.tensor([window])).logits[0].log_softmax(dim=1)
            for i in range(1, len(window)):
                found.setdefault(start + i, table[i - 1, window[i]].item())
        return list(found.values())

    return logprobs


@pytest.mark.parametrize(
    ("length", "context", "stride", "bos"),
    [
        (255, 0, None, True),
        (256, 0, None, True),
        (256, 0, None, False),
        (600, 0, None, True),
        (600, 0, 255, False),
        (260, 0, 1, True),
        (40, 500, 100, True),
        (300, 3, 77, False),
    ],
)
def test_each_token_is_scored_once_in_the_first_window_that_holds_it(
    post, oracle, gpt2_vocabulary, length, context, stride, bos
):
    tokenizer = gpt2_vocabulary.tokenizer
    words = [i for i in tokenizer.encode(PROSE * 3).ids if tokenizer.id_to_token(i).startswith("Ġ")]
    before, ids = words[:context], words[context : context + length]
    body = {"input": tokenizer.decode(ids), "context": tokenizer.decode(before), "stride": stride, "bos": bos}
    (result,) = post(**body, detail="words", bow_correction=True).json()["results"]
    expected = oracle([BOS] * bos + before + ids, stride or CONTEXT // 2)[-length:]
    unscored = [None] * (length - len(expected))
    assert [token["logprob"] for token in result["tokens"]] == pytest.approx(unscored + expected, abs=1e-4)
    assert result["num_tokens"] == len(expected)
    assert result["perplexity"] == pytest.approx(math.exp(-sum(expected) / len(expected)), rel=1e-4)
    assert post(**body).json()["results"][0]["logprob"] == result["logprob"]


def test_a_large_request_reaches_the_generator_in_bounded_parts(post, generator, monkeypatch):
    monkeypatch.setattr(per_text, "PART_TOKENS", 500)
    generator.scorings.clear()
    texts = [PROSE * 3, *(f"text {i}" for i in range(40))]
    together = post(input=texts).json()["results"]
    sizes = [sum(len(window.ids) for window in part.windows) for part in generator.scorings]
    assert len(sizes) > 4
    assert max(sizes) < 500 + CONTEXT
    assert [part.accepted for part in generator.scorings] == [False] + [True] * (len(sizes) - 1)
    assert [post(input=text, stride=127).json()["results"][0] for text in texts[1:4]] == together[1:4]


def test_each_text_is_cached_on_its_own(post, generator):
    post(input=["one", "two"])
    generator.scorings.clear()
    reply = post(input=["two", "three", "one", "three"])
    assert (reply.headers["X-Cache"], [len(part.windows) for part in generator.scorings]) == ("MISS", [1])
    results = reply.json()["results"]
    assert results[1] == results[3] != results[0]
    assert post(input="three").headers["X-Cache"] == "HIT"
    for other in (
        {"bos": False},
        {"context": "a"},
        {"stride": 9},
        {"detail": "tokens"},
        {"top": 1},
        {"top": 2},
    ):
        assert post(input="three", **other).headers["X-Cache"] == "MISS"


TEXTS = st.text(
    st.sampled_from("ab .'\n\t\r\xa0\u3000\u2028\x1cé\u0301🙂日本") | st.characters(codec="utf-8")
)


@settings(max_examples=60)
@given(text=TEXTS)
def test_offsets_and_words_are_right_for_any_unicode(post, gpt2_vocabulary, text):
    (result,) = post(input=text, detail="words").json()["results"]
    tokens, words = result["tokens"], result["words"]
    assert [token["id"] for token in tokens] == list(gpt2_vocabulary.encode(text, 9999).ids)
    owners = [i for i, character in enumerate(text) for _ in character.encode()]
    read = 0
    for token in tokens:
        size = len(gpt2_vocabulary.tokenizer.id_to_token(token["id"]))  # a letter for each byte
        assert (token["start"], token["end"]) == (owners[read], owners[read + size - 1] + 1)
        read += size
    assert [text[word["start"] : word["end"]] for word in words] == text.split() == [w["text"] for w in words]
    inside = [token["logprob"] for token in tokens if token["start"] < len(text.rstrip())]
    assert sum(word["num_tokens"] for word in words) == len(inside)
    assert sum(word["logprob"] or 0 for word in words) == pytest.approx(sum(inside))


@settings(max_examples=40)
@given(words=st.lists(st.lists(TEXTS, max_size=6), min_size=1, max_size=3), corrected=st.booleans())
def test_exactly_one_entry_comes_back_for_each_word_sent(post, words, corrected):
    results = post(words=words, bow_correction=corrected).json()["results"]
    assert [[word["text"] for word in result["words"]] for result in results] == words


def test_with_nothing_to_score_the_values_are_null(post):
    empty, lone, pair = post(input=["", "a", "a b"], bos=False, detail="words").json()["results"]
    for result in (empty, lone):
        assert (result["num_tokens"], result["logprob"], result["mean_nll"], result["perplexity"]) == (
            0,
            0,
            None,
            None,
        )
    assert [pair["tokens"][0][name] for name in ("logprob", "rank", "entropy", "variance")] == [None] * 4
    assert [word["surprisal_bits"] for word in pair["words"]] == [
        None,
        pytest.approx(-pair["logprob"] / math.log(2)),
    ]


def test_alternatives_and_variances_are_transformers_in_every_window(post, tiny_folder, gpt2_vocabulary):
    body = {"input": PROSE[:1300], "context": "Once", "bos": False, "stride": 200}
    tokens = post(**body, top=7).json()["results"][0]["tokens"]
    ids = [*gpt2_vocabulary.encode("Once", 1).ids, *(token["id"] for token in tokens)]
    assert CONTEXT < len(ids) <= 200 + CONTEXT
    model = GPT2LMHeadModel.from_pretrained(tiny_folder).eval().requires_grad_(False)
    first, second = (model(torch.tensor([part])).logits[0, :-1] for part in (ids[:CONTEXT], ids[200:]))
    table = torch.cat([first, second[CONTEXT - 201 :]]).log_softmax(dim=1)
    found = torch.tensor([[other["logprob"] for other in token["top"]] for token in tokens])
    found_ids = torch.tensor([[other["id"] for other in token["top"]] for token in tokens])
    torch.testing.assert_close(found, table.topk(7).values, atol=1e-4, rtol=0)
    torch.testing.assert_close(found, table.gather(1, found_ids), atol=1e-4, rtol=0)
    for token, row in list(zip(tokens, table, strict=True))[::20]:
        p, row = row.double().softmax(dim=0), row.double()
        assert token["variance"] == pytest.approx((p @ row**2 - (p @ row) ** 2).item(), abs=1e-4)
        for other in token["top"]:
            text = gpt2_vocabulary.tokenizer.decode([other["id"]], skip_special_tokens=False)
            assert other["text"] == text or other["text"].startswith("bytes:")
    plain = post(**body, detail="tokens").json()["results"][0]["tokens"]
    assert plain == [token | {"top": None} for token in tokens]


def test_alternatives_are_the_same_in_a_crowd_from_the_cache_and_among_more(post):
    def tops(reply, index=0):
        return [token["top"] for token in reply.json()["results"][index]["tokens"]]

    text = "Tops of a text"
    alone, again = (post(input=text, top=3, bos=False) for _ in range(2))
    assert (again.headers["X-Cache"], again.content) == ("HIT", alone.content)
    among_more = tops(post(input=["", "a", PROSE[:200], text], top=100, bos=False), 3)
    assert tops(alone) == [None, *(top[:3] for top in among_more[1:])]
    assert len(among_more[1]) == 100
    assert tops(post(input="a b", top=0, bos=False)) == [None, []]


@settings(max_examples=40)
@given(text=TEXTS, count=st.integers(1, 9), corrected=st.booleans(), bos=st.booleans())
def test_a_truncated_text_has_the_whole_ones_first_tokens_and_whole_words(post, text, count, corrected, bos):
    body = {"input": text, "context": "a b c" * bos, "bos": bos, "bow_correction": corrected, "top": 1}
    whole = post(**body, detail="words").json()
    cut = post(**body, detail="words", truncate=count).json()
    (expected,), (found,) = whole["results"], cut["results"]
    dropped = expected["tokens"][count:]
    assert found["tokens"] == expected["tokens"][:count]
    assert found["words"] == [w for w in expected["words"] if not dropped or w["end"] <= dropped[0]["start"]]
    assert found["logprob"] == pytest.approx(sum(token["logprob"] or 0 for token in found["tokens"]))
    assert cut["usage"]["prompt_tokens"] == whole["usage"]["prompt_tokens"] - len(dropped)


def test_words_that_truncation_cuts_or_drops_have_null_values(post):
    words = ["The", "🙂", "cat"]  # the emoji's bytes are cut in two
    whole = post(words=words, separator="").json()["results"][0]["words"]
    found = post(words=words, separator="", truncate=2).json()["results"][0]["words"]
    assert found[0] == whole[0]
    assert [(w["text"], w["num_tokens"], w["logprob"], w["surprisal_bits"]) for w in found[1:]] == [
        ("🙂", 1, None, None),
        ("cat", 0, None, None),
    ]


def test_little_of_a_huge_text_is_tokenized_for_its_first_tokens(post, monkeypatch):
    encode, read = TextEncoder.encode, []
    monkeypatch.setattr(TextEncoder, "encode", lambda self, some: read.extend(some) or encode(self, some))
    texts = [PROSE * 1000, " unquestionably" * 100_000]
    results = post(input=texts, truncate=20, detail="words").json()["results"]
    assert [result["num_tokens"] for result in results] == [20, 20]
    assert sum(len(piece.text) for piece in read) < 1000


@pytest.mark.parametrize(
    ("body", "counts", "shared"),
    [
        ({"words": ["A", " c", "at", "", " sat"], "separator": ""}, [1, 1, 0, 0, 1], [0, 1, 1, 0, 0]),
        ({"words": ['"', "Go", ".", '"'], "attach_punctuation": True}, [1, 1, 1, 0], [0, 0, 1, 1]),
        ({"words": ["a", "b"], "separator": "\n"}, [1, 2], [0, 0]),
        ({"words": ["🙂", "🙂"], "separator": ""}, [2, 2], [0, 0]),
    ],
)
def test_a_token_of_two_words_counts_toward_the_first_and_marks_both(post, body, counts, shared):
    (result,) = post(**body).json()["results"]
    words = result["words"]
    assert [(w["num_tokens"], w["shares_token"]) for w in words] == list(zip(counts, shared, strict=True))
    assert [word["logprob"] is None for word in words] == [count == 0 for count in counts]
    assert sum(word["logprob"] or 0 for word in words) == pytest.approx(result["logprob"])


def test_attached_punctuation_takes_the_correction_of_the_word_that_it_ends(post):
    def logprobs(words, **options):
        return [word["logprob"] for word in post(words=words, **options).json()["results"][0]["words"]]

    apart = ["cat", ",", "(", "dog", ")"]
    cat, comma, *bracketed = logprobs(apart, attach_punctuation=True, bow_correction=True)
    assert [cat + comma, sum(bracketed)] == pytest.approx(logprobs(["cat,", "(dog)"], bow_correction=True))
    assert cat == logprobs(apart, attach_punctuation=True)[0]


@pytest.mark.parametrize(
    ("body", "param", "says"),
    [
        ({}, "input", "either input or words"),
        ({"input": "a", "words": [["a"]]}, "input", "either input or words"),
        ({"input": []}, "input", "non-empty list"),
        ({"input": [1.5]}, "input", "a text"),
        ({"words": [["a"], "b"]}, "words", "lists of words"),
        ({"input": ["a"] * 3, "context": ["b"] * 2}, "context", "there are 2 for 3"),
        ({"input": "a", "stride": 0}, "stride", "from 1 to 255"),
        ({"input": "a", "stride": 256}, "stride", "from 1 to 255"),
        ({"input": "a", "detail": "all"}, "detail", "'words'"),
        ({"input": "a", "bow_correction": True}, "bow_correction", "detail"),
        ({"input": "a", "top": 101}, "top", "100"),
        ({"input": "a", "top": 0, "detail": "none"}, "top", "detail"),
        ({"input": " a" * 100, "top": 100}, "top", "10100, and the limit is 10000"),
        ({"input": "a", "truncate": 0}, "truncate", "1"),
        ({"input": "a", "truncate": True}, "truncate", "integer"),
        ({"input": "a", "separator": "", "attach_punctuation": True}, "separator", "attach_punctuation says"),
        ({"words": ["a"], "separator": "", "bow_correction": True}, "bow_correction", "separator"),
        ({"words": ["a"] * 3000, "separator": "-" * 3000}, "separator", "9000000, and the limit is 8388608"),
        ({"input": ["a"] * 301}, "input", "301, and the limit is 300"),
        ({"input": " a" * 400, "stride": 1}, "input", "37376, and the limit is 30000"),
        ({"input": ["a"] * 200, "context": " a" * 200}, "input", "40400, and the limit is 30000"),
        ({"input": " a" * 2001, "detail": "tokens"}, "detail", "2001, and the limit is 2000"),
    ],
)
def test_bad_input_is_refused_by_name_before_any_work(post, generator, body, param, says):
    generator.scorings.clear()
    reply = post(**body)
    assert (reply.status_code, reply.json()["error"]["param"], generator.scorings) == (400, param, [])
    assert says in reply.json()["error"]["message"]
