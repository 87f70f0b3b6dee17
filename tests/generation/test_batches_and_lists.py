"""A tokenizer's padded batch, and options with a value for each prompt."""

import dataclasses
import itertools

import numpy as np
import pandas as pd
import pytest
import torch

from gpt2_serve import LLM, InvalidRequest
from tests.generation.conftest import PAD, TINY, retrained

TEXTS = ["Hi", "The movie was really very", "é"]
GREEDY = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "return_token_ids": True}


def unnumbered(choices):
    return [dataclasses.replace(choice, index=0) for choice in choices]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", ["pt", "np", None])
def test_padding_is_not_read(llm, tokenizer, side, kind):
    batch = tokenizer(TEXTS, padding=True, padding_side=side, return_tensors=kind)
    expected = llm.generate(TEXTS, **GREEDY)
    assert llm.generate(batch.input_ids, attention_mask=batch.attention_mask, **GREEDY) == expected
    assert llm.generate(batch, **GREEDY) == llm.generate(**batch, **GREEDY) == expected
    first = {name: rows[0] for name, rows in batch.items()}
    assert "".join(llm.stream(**first, max_tokens=6, temperature=0, ignore_eos=True)) == expected[0].text
    assert llm.score(batch) == llm.score(**batch) == llm.score(TEXTS)
    assert llm.score(["a"] * 3, context=batch) == llm.score(["a"] * 3, context=TEXTS)
    assert np.array_equal(llm.logits(**batch), llm.logits(TEXTS))
    assert np.array_equal(llm.embed(batch, layer=range(3)), llm.embed(TEXTS, layer="all"))
    assert llm.detokenize(batch) == TEXTS


def test_a_mask_with_holes_gives_transformers_tokens(llm, oracle):
    ids, mask = torch.tensor([[PAD, 5, 6, PAD, 7], [1, 2, 3, 4, 5]]), torch.tensor([[0, 1, 1, 0, 1], [1] * 5])
    expected = oracle.generate(ids, attention_mask=mask, max_new_tokens=6, do_sample=False, eos_token_id=None)
    found = llm.generate(ids, attention_mask=mask.bool(), **GREEDY)
    assert [choice.token_ids for choice in found] == expected[:, 5:].tolist()


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([[1, 2], [3, 4]], {"attention_mask": [[1, 1]]}, "row 1 has None"),
        ([[1, 2]], {"attention_mask": [[1, 1, 0]]}, r"row 0 has \[1, 1, 0\] for \[1, 2\]"),
        ([[1, 2]], {"attention_mask": [[1, 2]]}, "a 0 or a 1"),
        ([[1, 2], [3, 4]], {"attention_mask": [[1, 1], [0, 0]]}, r"prompt\[1\] should be .* non-empty"),
        ("ab", {"attention_mask": [1, 1]}, "does not go with a text"),
        ("ab", {"input_ids": [1]}, "only one of them"),
        ({"input_ids": [[1]], "token_type_ids": [[0]]}, {}, "return_token_type_ids=False"),
        (TEXTS, {"seed": [1, 2]}, "seed should be one value, .* has 2 for 3"),
        (TEXTS, {"seed": itertools.count()}, "not an iterator"),
        (iter(TEXTS), {"seed": [1, 2]}, "has 2 for at least 3"),
        (iter(TEXTS), {"seed": [1, 2, 3, 4]}, "has 4 for 3"),
        (TEXTS, {"top_p": [1, 1, 2]}, r"prompt\[2\]: top_p should be"),
        (TEXTS, {"max_tokens": [1, 999, 1]}, r"prompt\[1\]: The model's context"),
        (TEXTS, {"model": [None, None, "other"]}, r"prompt\[2\]: The model 'other'"),
    ],
)
def test_a_mask_or_a_list_that_does_not_fit_is_refused(llm, prompt, options, message):
    with pytest.raises(InvalidRequest, match=message):
        llm.generate(prompt, **options)


@pytest.mark.parametrize(
    "lists",
    [
        {"seed": range(3), "max_new_tokens": np.array([2, 9, 4]), "n": torch.tensor([1, 3, 2])},
        {
            "temperature": pd.Series([0, 0.5, 2], index=[7, 8, 9]),
            "top_k": (0, None, 4),
            "logprobs": [None, 0, 2],
        },
        {"stop": [["a", "b"], None, "c"], "logit_bias": [{64: 9}, {}, {66: 9}]},
        {"allowed_token_ids": [[1, 2], [3], [4, 5]], "bad_words_ids": [[[1]], [], [[4, 4]]]},
        {"guided_choice": [["x", "y"], ["z"], None], "num_beams": [1, 1, 2], "bad_words_ids": [[], [], []]},
    ],
)
def test_each_prompt_gets_its_own_value(llm, lists):
    alone = [
        llm.generate(text, **{"seed": 5} | {name: list(values)[i] for name, values in lists.items()})
        for i, text in enumerate(TEXTS)
    ]
    for prompts in (TEXTS, iter(TEXTS)):
        found = llm.generate(prompts, **{"seed": 5} | lists)
        assert unnumbered(found) == unnumbered(choice for choices in alone for choice in choices)
        assert [choice.index for choice in found] == list(range(len(found)))


def test_an_option_that_is_a_list_by_nature_is_shared(llm):
    shared = {
        "seed": 1,
        "stop": ["a", "b", "c"],
        "allowed_token_ids": [64, 65, 70],
        "bad_words_ids": [[64], [1], [2]],
    }
    assert unnumbered(llm.generate(TEXTS, **shared)) == [llm.generate(text, **shared)[0] for text in TEXTS]


def test_a_repeated_prompt_differs_by_its_seed_and_its_model(folder, variant):
    retrained().save_pretrained(other := variant({}))
    with LLM(folder, served_model_name="a", models={"b": other}, **TINY) as llm:
        seeds, models = [1, 2, 1], ["a", "a", "b"]
        found = llm.generate(["Hi"] * 3, seed=seeds, model=models)
        assert unnumbered(found) == [
            llm.generate("Hi", seed=s, model=m)[0] for s, m in zip(seeds, models, strict=True)
        ]
        assert len({choice.text for choice in found}) == 3
        chats = llm.chat(
            [[{"role": "user", "content": "Hi"}]] * 3,
            seed=seeds,
            model=models,
            max_tokens=[4, 5, 6],
            return_token_ids=True,
        )
        assert [len(choice.token_ids) for choice in chats] == [4, 5, 6]
