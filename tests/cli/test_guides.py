"""The guides' commands and code, as they are written, on GPT-2."""

import math
import re
import shlex
import subprocess
from pathlib import Path

import pandas as pd
import pytest
import torch
from transformers import AutoTokenizer

from tests.cli.running import invoke
from tests.conftest import GPT2

GUIDES = Path(__file__).parents[2] / "docs/guides.md"


@pytest.fixture
def follow(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GPT2_SERVE_THREADS", "1")

    def follow(heading):
        (section,) = [part for part in GUIDES.read_text().split("\n## ") if part.startswith(heading)]
        for language, code in re.findall(r"```(\w+)\n(.*?)```", section, re.S):
            if language == "python":
                exec(code, {})
                continue
            for part in re.split(r"^(gpt2-serve .*)", code, flags=re.M):
                if part.startswith("gpt2-serve "):
                    result = invoke("", *shlex.split(part)[1:])
                    assert result.exit_code == 0, result.stderr
                else:
                    subprocess.run(["bash", "-ec", part], check=True)

    return follow


@pytest.fixture(scope="module")
def predictions(gpt2_oracle):
    """Gives a text's ids, and the log-probabilities before each of them and after the last."""
    tokenizer = AutoTokenizer.from_pretrained(GPT2)

    @torch.inference_mode()
    def predictions(text):
        ids = tokenizer.encode(text)
        return ids, gpt2_oracle(torch.tensor([[50256, *ids]])).logits[0].log_softmax(-1)

    return predictions


def test_filtering_a_corpus(follow, predictions):
    follow("Filtering a corpus")
    kept = pd.read_parquet("kept")
    assert kept["id"].tolist() == [1, 3, 4]
    ids, logprobs = predictions(kept["text"][0])
    assert kept["mean_nll"][0] == pytest.approx(-logprobs[range(len(ids)), ids].mean().item(), abs=0.01)


def test_a_reading_time_study(follow, predictions):
    follow("Surprisal for a reading-time study")
    bits = pd.read_csv("surprisal.csv")["surprisal_bits"].tolist()
    assert bits[:5] == bits[:4:-1]
    ids, logprobs = predictions("The old man the boat.")
    names = AutoTokenizer.from_pretrained(GPT2).convert_ids_to_tokens(range(50257))
    starts_a_word = logprobs[:, [name.startswith("Ġ") for name in names]].logsumexp(-1)
    corrected = logprobs[3, ids[3]] - starts_a_word[3] + starts_a_word[4]
    assert bits[3] == pytest.approx(-corrected.item() / math.log(2), abs=0.02)

    ids, logprobs = predictions("She takes her coffee with cream and sugar")
    last, first = logprobs[-2], pd.read_json("tokens.jsonl", lines=True).iloc[0]
    assert pd.read_csv("targets.csv")["logprob"][0] == pytest.approx(last[ids[-1]].item(), abs=0.01)
    assert (first["token"], first["rank"]) == (" sugar", (last >= last[ids[-1]]).sum())
    assert first["entropy"] == pytest.approx(-(last.exp() * last).sum().item(), abs=0.01)
    assert [each["id"] for each in first["top"]] == last.topk(3).indices.tolist()
