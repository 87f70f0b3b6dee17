"""POST /score on the real GPT-2, against transformers and minicons."""

import math
import runpy
import sys

import pytest
import torch
from minicons.scorer import IncrementalLMScorer
from transformers import AutoTokenizer

from tests.conftest import GPT2
from tests.loopback import ROOT
from tests.prose import PROSE

SENTENCES = [
    "The horse raced past the barn fell.",
    "Zoë's naïve café-owner said: 🙂 unbelievably, 12,345 times!",
]
NO_STORE = {"Cache-Control": "no-store"}


@pytest.fixture
def score(http):
    return lambda **body: (
        http.post("/score", json=body, headers=NO_STORE).raise_for_status().json()["results"]
    )


@pytest.fixture(scope="module")
def minicons(gpt2_oracle):
    return IncrementalLMScorer(gpt2_oracle, tokenizer=AutoTokenizer.from_pretrained(GPT2))


@torch.inference_mode()
def log_softmax(oracle, ids):
    return oracle(torch.tensor([ids])).logits[0, :-1].double().log_softmax(dim=1)


def test_a_mixed_batch_is_within_a_thousandth_of_transformers_and_the_same_alone(
    score, gpt2_oracle, gpt2_vocabulary
):
    texts = [*PROSE.split("\n\n")[:2], "Hi", *SENTENCES]
    results = score(input=texts)
    for text, result in zip(texts, results, strict=True):
        ids = [50256, *gpt2_vocabulary.encode(text, 9999).ids]
        nll = -log_softmax(gpt2_oracle, ids)[range(len(ids) - 1), ids[1:]].mean().item()
        assert result["num_tokens"] == len(ids) - 1
        assert result["mean_nll"] == pytest.approx(nll, rel=1e-3)
        assert result["perplexity"] == pytest.approx(math.exp(nll), rel=1e-3)
    assert [score(input=text)[0] for text in texts[2:]] == results[2:]


def test_a_tokens_rank_and_entropy_are_transformers(score, gpt2_oracle):
    (result,) = score(input=" Rome, the capital of Italy", context="I flew to", detail="tokens")
    ids = [token["id"] for token in result["tokens"]]
    table = log_softmax(gpt2_oracle, [50256, 40, 13112, 284, *ids])[3:]
    for token, row in zip(result["tokens"], table, strict=True):
        assert token["logprob"] == pytest.approx(row[token["id"]].item(), abs=5e-3)
        assert token["entropy"] == pytest.approx(-(row.exp() * row).sum().item(), abs=5e-3)
        assert ((row - row[token["id"]]).abs() < 1e-3).sum() == 1  # a near tie could fall either way
        assert token["rank"] == (row > row[token["id"]]).sum().item() + 1


@pytest.mark.parametrize(
    ("body", "logprob"),
    [
        ({"words": ["She", "fed", "the", "cat", "."], "attach_punctuation": True}, -2.6068),
        ({"words": ["She", "fed", "the", "cat", "."]}, -7.535),
        ({"words": ["今天", "很好"], "separator": ""}, -15.3342),
    ],
)
def test_a_word_with_no_space_before_it_has_transformers_score(score, body, logprob):
    last = score(**body)[0]["words"][-1]
    assert (last["logprob"], last["shares_token"]) == (pytest.approx(logprob, abs=0.01), False)


def test_the_example_gives_fast_detectgpts_statistic(
    origin, gpt2_oracle, gpt2_vocabulary, monkeypatch, capsys
):
    monkeypatch.setenv("GPT2_SERVE_URL", origin)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(sys, "argv", ["example", "Hi", *SENTENCES])
    runpy.run_path(str(ROOT / "examples/fast_detectgpt.py"), run_name="__main__")
    lone, *found = (float(line.split("\t")[0]) for line in capsys.readouterr().out.splitlines())
    assert math.isnan(lone)
    for text, statistic in zip(SENTENCES, found, strict=True):
        ids = gpt2_vocabulary.encode(text, 9999).ids
        table = log_softmax(gpt2_oracle, ids)
        means = (table.exp() * table).sum(dim=1)
        variances = (table.exp() * table**2).sum(dim=1) - means**2
        expected = (table[range(len(table)), ids[1:]].sum() - means.sum()) / variances.sum().sqrt()
        assert statistic == pytest.approx(expected.item(), abs=5e-3)


@pytest.mark.parametrize("corrected", [False, True])
def test_word_surprisals_are_minicons(score, minicons, corrected):
    options = {"bos_token": True, "surprisal": True, "base_two": True, "bow_correction": corrected}
    expected = minicons.word_score_tokenized(SENTENCES, str.split, **options)
    running = score(input=SENTENCES, detail="words", bow_correction=corrected)
    assert score(words=[sentence.split() for sentence in SENTENCES], bow_correction=corrected) == running
    running += score(
        context="She knew that", input=" the old man the boat", detail="words", bow_correction=corrected
    )
    expected += minicons.conditional_word_score_tokenized(
        "She knew that", "the old man the boat", str.split, **options
    )
    for result, words in zip(running, expected, strict=True):
        assert [word["text"] for word in result["words"]] == [text for text, _ in words]
        assert [word["surprisal_bits"] for word in result["words"]] == pytest.approx(
            [b for _, b in words], abs=0.02
        )
