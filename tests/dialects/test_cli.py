"""The command line against the real application."""

import functools
import json
import math

import pytest
import torch

from tests.cli.running import csv_rows, failure, invoke, json_rows

WORDS = ["The", "old", "man", "the", "boat."]


@pytest.fixture
def cli(origin):
    return functools.partial(invoke, origin)


def test_a_streamed_completion_is_the_apis(cli, complete):
    options = {"max_tokens": 12, "seed": 7, "temperature": 0.8, "top_k": 40, "repetition_penalty": 1.2}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    expected = complete("Once upon a time,", **options).choices[0].text + "\n"
    assert cli("generate", "Once upon a time,", *flags).stdout == expected
    assert cli("generate", "-i", *flags, stdin="Once upon a time,\n" * 2).stdout == expected * 2


@pytest.mark.tiny
def test_every_sampling_option_is_one_that_the_server_takes(cli):
    flags = (
        "--max-tokens 3 --min-tokens 3 --top-p 0.9 --min-p 0.01 --presence-penalty 0.1 --stop \\n "
        "--frequency-penalty 0.1 --logit-bias 3797=100 --ignore-eos -n 2 --best-of 3 "
        "--truncate-prompt-tokens -1"
    )
    rows = json_rows(cli("generate", "A", "--format", "jsonl", *flags.split()).stdout)
    assert [(row["choice"], row["completion"]) for row in rows] == [(0, " cat cat cat"), (1, " cat cat cat")]


def test_a_file_keeps_its_order_and_a_bad_row_fails_alone(cli, complete):
    prompts = [f"{number} plus" for number in range(40)]
    texts = [*prompts[:5], " a" * 1100, "a\ud800", *prompts[5:]]
    lines = "".join(json.dumps({"id": number, "prompt": text}) + "\n" for number, text in enumerate(texts))
    result = cli("generate", "-f", "-", "--temperature", 0, "--max-tokens", 2, stdin=lines)
    rows = json_rows(result.stdout)
    assert result.exit_code == 3
    assert [row["id"] for row in rows] == list(range(42))
    assert "context is 1024" in rows.pop(5)["error"]
    assert "surrogate" in rows.pop(5)["error"]
    assert [row["completion"] for row in rows] == [c.text for c in complete(prompts, max_tokens=2).choices]


@pytest.mark.tiny
@pytest.mark.parametrize(
    ("arguments", "name"),
    [("generate --top-p 2", "top_p"), ("generate -n 999", "256"), ("score --stride 0", "stride")],
)
def test_a_bad_option_is_one_error_and_not_one_a_row(cli, arguments, name):
    assert name in failure(cli(*arguments.split(), "-f", "-", stdin="One.\nTwo.\n"))


def test_scores_agree_with_transformers_by_text_by_word_and_by_group(cli, gpt2_oracle):
    ids = torch.tensor([50256, 464, 1468, 582, 262, 8848, 13])
    with torch.no_grad():
        logprobs = gpt2_oracle(ids[None]).logits[0, :-1].log_softmax(-1)[range(6), ids[1:]].tolist()
    bits = pytest.approx([-value / math.log(2) for value in (*logprobs[:4], sum(logprobs[4:]))], abs=0.05)

    (whole,) = json_rows(cli("score", " ".join(WORDS), "--format", "jsonl").stdout)
    assert whole["perplexity"] == pytest.approx(math.exp(-sum(logprobs) / 6), rel=0.01)

    rows = json_rows(cli("score", "-f", "-", "--words", stdin=" ".join(WORDS)).stdout)
    assert [row["word"] for row in rows] == WORDS
    assert [row["surprisal_bits"] for row in rows] == bits

    table = "item;word\n1;Hello\n" + "".join(f"2;{word}\n" for word in WORDS)
    rows = csv_rows(cli("score", "-f", "-", "--group-by", "item", stdin=table).stdout)
    assert [float(row["surprisal_bits"]) for row in rows[1:]] == bits

    rows = csv_rows(
        cli("score", "-f", "-", "--group-by=item", "--no-bos", "--bow-correction", stdin=table).stdout
    )
    assert [bool(row["surprisal_bits"]) for row in rows] == [False, False, True, True, True, True]


@pytest.mark.tiny
def test_embeddings_are_the_apis(cli, http):
    texts = ["A cat.", "word " * 600, "A dog."]
    expected = http.post("/embed", json={"inputs": texts, "truncate": True}).json()
    rows = json_rows(cli("embed", "-f", "-", stdin="\n".join(texts)).stdout)
    assert [row["embedding"] is None for row in rows] == [False, True, False]
    rows = json_rows(cli("embed", "-f", "-", "--truncate", stdin="\n".join(texts)).stdout)
    assert [row["embedding"] for row in rows] == [pytest.approx(vector, abs=1e-5) for vector in expected]


@pytest.mark.tiny
def test_status(cli, http):
    result = cli("status")
    lines = dict(line.split(None, 1) for line in result.stdout.splitlines())
    assert result.exit_code == 0
    assert (lines["model"], lines["device"]) == ("openai-community/gpt2", "cpu")
    assert lines["kernels"] == http.get("/health").json()["kernels"]
    assert lines["context"] == "1,024 tokens"
    assert lines["backlog"].endswith(" running")


@pytest.mark.parametrize(
    ("words", "options", "expected"),
    [
        (
            "dog,3 old,2 outside.,5 slept,4 The,1",
            ["--order-by", "zone"],
            [-6.7893, -7.6963, -8.1672, -8.7237, -3.2781],
        ),
        ("She,1 fed,2 the,3 cat,4 .,5", ["--attach-punctuation"], [-2.6068]),
        ("今天,1 很好,2", ["--separator", ""], [-15.3342]),
    ],
)
def test_words_are_ordered_and_joined_as_transformers_scores_them(cli, words, options, expected):
    table = "word,zone,item\n" + "".join(f"{row},1\n" for row in words.split())
    rows = csv_rows(cli("score", "-f", "-", "--group-by", "item", *options, stdin=table).stdout)
    assert [float(row["logprob"]) for row in rows][-len(expected) :] == pytest.approx(expected, abs=0.01)


@pytest.mark.tiny
@pytest.mark.parametrize("options", [[], ["--bow-correction"], ["--attach-punctuation"], ["--top", 2]])
def test_a_cloze_target_scores_as_the_same_word_of_a_text_does(cli, options):
    words = ["Antelopes", "graze", "."]
    cloze = "before,target\n" + "".join(f"{' '.join(words[:i])},{word}\n" for i, word in enumerate(words))
    grouped = "item,word\n" + "".join(f"1,{word}\n" for word in words)
    ours, theirs = (
        [
            (row.get("target") or row["word"], row["logprob"], row.get("top"))
            for row in csv_rows(result.stdout)
        ]
        for result in (
            cli("score", "-f", "-", "--context-column", "before", *options, stdin=cloze),
            cli("score", "-f", "-", "--group-by", "item", *options, stdin=grouped),
        )
    )
    assert ours == theirs
    assert len(ours) > 3 if "--top" in options else len(ours) == 3


@pytest.mark.tiny
def test_tokens_are_shown_and_a_text_is_cut(cli):
    header, *rows = cli("score", "The old man", "--top", 2, "--truncate", 2).stdout.splitlines()
    assert header.split()[-4:] == ["rank", "entropy", "variance", "top"]
    assert [row[:6] for row in rows] == ['"The" ', '" old"']
    table = "item,word\n1,The\n1,old\n1,man\n"
    result = cli("score", "-f", "-", "--group-by", "item", "--tokens", "--truncate", 2, stdin=table)
    assert [(row["word"], row["token"]) for row in csv_rows(result.stdout)] == [
        ("The", "The"),
        ("old", " old"),
        ("man", ""),
    ]
