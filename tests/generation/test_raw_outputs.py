"""Logits, layers, token ids and the sampling policy's log-probabilities, against transformers."""

import dataclasses

import numpy as np
import pytest
import torch

from gpt2_serve import LLM, InvalidRequest
from tests.generation.conftest import CONTEXT, SIZE, START
from tests.models import oracle_logits, oracle_states, random_ids

TEXTS = ["The cat sat.", "é🙂 hi", "a"]
PROCESSED = {"logprobs_mode": "processed_logprobs"}


def test_logits_are_transformers(llm, oracle):
    inputs = [*llm.tokenize(TEXTS), random_ids(CONTEXT, vocab_size=SIZE)]
    last, every = llm.logits(inputs), llm.logits(inputs, positions="all")
    assert (last.shape, last.dtype) == ((4, SIZE), np.float32)
    for ids, row, rows in zip(inputs, last, every, strict=True):
        assert np.allclose(rows, oracle_logits(oracle, ids), atol=1e-4)
        assert np.array_equal(row, rows[-1])
    assert np.array_equal(llm.logits(TEXTS), last[:3])
    assert np.array_equal(llm.logits(""), llm.logits([START]))
    assert llm.logits([]).shape == (0, SIZE)
    twice = llm.logits(["a", "a"], positions="all")
    assert not np.shares_memory(*twice)


@pytest.mark.parametrize("long", ["ab" * CONTEXT, [64, 65] * CONTEXT])
def test_logits_of_a_long_input_need_truncate_which_keeps_its_end(llm, long):
    with pytest.raises(InvalidRequest, match=r"inputs\[1\] has 800.*set truncate"):
        llm.logits(["a", long])
    assert np.array_equal(llm.logits([long], truncate=True), llm.logits([long[-CONTEXT:]]))


def test_several_layers_come_from_one_pass(llm, oracle, http):
    ids, counters = llm.tokenize(TEXTS[0])[0], llm._runtime._pool.default.engine.counters
    before = counters.tokens
    (states,) = llm.embed(ids, layer="all", pooling="none")
    assert counters.tokens - before == len(ids)
    assert np.allclose(states, oracle_states(oracle, ids), atol=1e-4)
    for options in ({}, {"pooling": "last", "normalize": True}):
        alone = np.stack([llm.embed(TEXTS, layer=layer, **options) for layer in (2, 0, 2)], axis=1)
        assert np.array_equal(llm.embed(TEXTS, layer=[-1, 0, 2], **options), alone)
    assert llm.embed([], layer=[1]).shape == (0, 1, 57)
    assert llm.embed("", layer="all", pooling="none")[0].shape == (3, 0, 57)
    reply = http.post("/embed", json={"inputs": [ids], "layer": "all", "pooling": "none"})
    assert np.array_equal(np.array(reply.json(), np.float32), [states])


@pytest.mark.parametrize(("layer", "temperature"), [(0, 1), (1, 2.5), (-2, 1), (2, 0.3)])
def test_scores_under_a_temperature_and_the_logit_lens(llm, oracle, http, layer, temperature):
    ids = llm.tokenize(TEXTS[0])[0]
    states = torch.from_numpy(oracle_states(oracle, [START, *ids])[layer][:-1])
    with torch.no_grad():
        logits = oracle.lm_head(states if layer == 2 else oracle.transformer.ln_f(states))
    table = (logits / temperature).log_softmax(dim=1)
    options = {"layer": layer, "temperature": temperature}
    (found,) = llm.score(TEXTS[0], top=1, **options)
    assert np.allclose([token.logprob for token in found.tokens], table[range(len(ids)), ids], atol=2e-4)
    assert np.allclose(
        [token.entropy for token in found.tokens], -(table.exp() * table).sum(dim=1), atol=2e-4
    )
    assert [token.top[0].id for token in found.tokens] == table.argmax(dim=1).tolist()
    plain, asked = (
        http.post("/score", json={"input": [ids], **each}).json()["results"][0] for each in ({}, options)
    )
    assert plain["logprob"] != asked["logprob"] == found.logprob


def test_ids_are_scored_as_they_are(llm):
    ids = llm.tokenize(TEXTS)
    assert llm.detokenize(ids) == TEXTS
    assert llm.score(ids) == llm.score(TEXTS) == llm.score([ids[0], TEXTS[1], np.array(ids[2])])
    options = {"detail": "words", "bow_correction": True, "truncate": 7}
    assert llm.score(ids[0], context=ids[1], **options) == llm.score(TEXTS[0], context=TEXTS[1], **options)
    broken = ids[1][:3]  # which ends inside a character, and so has no text
    assert [token.id for token in llm.score(broken, detail="tokens")[0].tokens] == broken
    assert llm.score([[]])[0].num_tokens == 0


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("/score", {"input": [[1, SIZE]]}, "input"),
        ("/score", {"input": [2**70]}, "input"),
        ("/score", {"input": "a", "context": [-1]}, "context"),
        ("/score", {"input": "a", "temperature": 0}, "temperature"),
        ("/score", {"input": "a", "layer": 3}, "layer"),
        ("/embed", {"inputs": [1, 2]}, "inputs"),
        ("/embed", {"inputs": [2**70], "layer": 1}, "inputs"),
        ("/embed", {"inputs": "a", "layer": []}, "layer"),
        ("/embed", {"inputs": "a", "layer": [0, 3]}, "layer"),
        ("/embed", {"inputs": "a", "layer": [0] * 4}, "layer"),
        ("/embed", {"inputs": "a", "layer": "logits"}, "layer"),
        ("/v1/completions", {"logprobs": 0, "num_beams": 2, **PROCESSED}, "logprobs_mode"),
    ],
)
def test_bad_ids_layers_and_temperatures_are_refused(http, route, body, param):
    reply = http.post(route, json=body)
    assert reply.status_code == 400
    assert param in reply.text


@pytest.mark.parametrize(
    "options", [{}, {"top": 2}, {"temperature": 2, "layer": 1}, {"bos": False, "detail": "words"}]
)
@pytest.mark.parametrize("context", ["", "Once upon a", "long " * 150])
def test_candidates_that_differ_in_their_last_token_keep_their_bits(llm, context, options):
    texts = [*"abcda", "xya", "xyb", "", "xz"]
    alone = [llm.score(text, context=context, **options)[0] for text in texts]
    assert llm.score(texts, context=context, **options) == alone


def test_one_token_candidates_take_one_pass(llm):
    counters = llm._runtime._pool.default.engine.counters
    before = counters.tokens
    found = llm.score([[token] for token in range(SIZE)], context="A new context", bos=False)
    assert counters.tokens - before == len("A new context")
    assert np.exp([each.logprob for each in found]).sum() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("precision", ["int16", "int8", "float16", "float32"])
def test_a_rollouts_logprobs_are_those_of_scoring_it_to_the_last_bit(folder, precision):
    prompts = [random_ids(length, length) for length in (1, 5, 40)] + [[7, 8] * 9]
    with LLM(folder, device="cpu", precision=precision) as llm:
        for temperature, mode, scored_at in (
            (1, {}, 1),
            (0.1, {}, 1),
            (1, PROCESSED, 1),
            (0.7, PROCESSED, 0.7),
        ):
            options = {"n": 3, "max_tokens": 30, "logprobs": 0, "return_token_ids": True, "seed": 1} | mode
            rollouts = llm.generate(prompts, temperature=temperature, **options)
            ids, contexts = [c.token_ids for c in rollouts], [c.prompt_token_ids for c in rollouts]
            scores = llm.score(ids, context=contexts, bos=False, detail="tokens", temperature=scored_at)
            for rollout, score in zip(rollouts, scores, strict=True):
                assert rollout.logprobs.token_logprobs == [token.logprob for token in score.tokens]
            totals = llm.score(ids, context=contexts, bos=False, temperature=scored_at)
            assert [each.logprob for each in totals] == [each.logprob for each in scores]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.7, "top_k": 3},
        {"top_k": 1},
        {"top_p": 0.6, "repetition_penalty": 1.5, "no_repeat_ngram_size": 1},
        {"typical_p": 0.5, "temperature": 2.0},
        {"min_p": 0.2, "suppress_tokens": [3, 4]},
    ],
)
def test_processed_logprobs_are_the_softmax_of_transformers_scores(llm, oracle, http, options):
    prompt, own = (
        random_ids(6),
        {"max_tokens": 5, "seed": 2, "logprobs": 5, "return_token_ids": True} | options,
    )
    (found,) = llm.generate(prompt, **own, **PROCESSED)
    assert found.token_ids == llm.generate(prompt, **own)[0].token_ids
    assert http.post("/v1/completions", json={"prompt": prompt} | own | PROCESSED).json()["choices"][0][
        "logprobs"
    ] == dataclasses.asdict(found.logprobs)
    for i, token in enumerate(found.token_ids):
        ids = torch.tensor([prompt + found.token_ids[:i]])
        asked = {"max_new_tokens": 1, "do_sample": True, "top_k": 0, "output_scores": True} | options
        table = oracle.generate(ids, return_dict_in_generate=True, **asked).scores[0][0].log_softmax(dim=0)
        assert found.logprobs.token_logprobs[i] == pytest.approx(table[token].item(), abs=1e-4)
        top = [value for value in table.topk(5).values.tolist() if value > -np.inf]
        assert sorted(found.logprobs.top_logprobs[i].values())[::-1][:5] == pytest.approx(top, abs=1e-4)
