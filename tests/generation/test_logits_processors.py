"""transformers' logits processors, and `prefix_allowed_tokens_fn`."""

import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf

from gpt2_serve import LLM, InvalidRequest, ServeError
from tests.generation.conftest import END, SIZE, TINY
from tests.loopback import wait_for
from tests.models import oracle_generate, random_ids

PROMPTS = [random_ids(length, length) for length in (6, 9, 20)]
GREEDY = {"max_new_tokens": 12, "do_sample": False}


def synth_id():
    return hf.SynthIDTextWatermarkLogitsProcessor(3, list(range(30)), 256, 0, 64, "cpu")  # which keeps state


def ids_of(llm, prompts, **options):
    return [choice.token_ids for choice in llm.generate(prompts, return_token_ids=True, **options)]


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: [hf.WatermarkLogitsProcessor(SIZE, "cpu", bias=3)], {}),
        (
            lambda: [hf.WatermarkLogitsProcessor(SIZE, "cpu", bias=3)],
            {"num_beams": 3, "repetition_penalty": 1.3},
        ),
        (
            lambda: [hf.WatermarkLogitsProcessor(SIZE, "cpu", seeding_scheme="selfhash")],
            {"repetition_penalty": 2.0},
        ),
        (lambda: [synth_id()], {}),
        (
            lambda: hf.LogitsProcessorList(
                [hf.SequenceBiasLogitsProcessor([[[9], 4.0], [[9, 9], -50.0]]), hf.TopKLogitsWarper(2)]
            ),
            {"no_repeat_ngram_size": 2},
        ),
        (
            lambda: [lambda ids, scores: scores.roll(ids.shape[1], dims=1)],
            {"suppress_tokens": list(range(100))},
        ),
    ],
)
def test_processors_give_transformers_tokens(llm, oracle, make, options):
    expected = [
        oracle_generate(oracle, ids, logits_processor=make(), **GREEDY, **options)[0] for ids in PROMPTS
    ]
    assert ids_of(llm, PROMPTS, logits_processor=make(), **GREEDY, **options) == expected
    assert ids_of(llm, PROMPTS, logits_processor=[make() for _ in PROMPTS], **GREEDY, **options) == expected
    assert expected != ids_of(llm, PROMPTS, **GREEDY, **options)


@pytest.mark.parametrize("num_beams", [1, 3])
def test_prefix_allowed_tokens_fn_sees_the_prompts_index_and_padding(llm, oracle, tokenizer, num_beams):
    batch = tokenizer(["Hi", "A longer one"], padding=True, padding_side="left", return_tensors="pt")

    def allowed(index, ids):
        return [10 * index + 3 * len(ids[12:]) + i for i in range(3)]

    options = {"prefix_allowed_tokens_fn": allowed, "num_beams": num_beams, **GREEDY}
    assert ids_of(llm, batch, **options) == oracle.generate(**batch, **options)[:, 12:].tolist()


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
def test_a_processor_that_changes_nothing_changes_no_bit(llm, mode):
    options = {"seed": 3, "n": 2, "top_p": 0.9, "temperature": 0.8, "presence_penalty": 1, "stop": "a"}
    options |= {"logprobs": 2, "logprobs_mode": mode, "echo": True, "min_tokens": 3}
    same = [lambda _, scores: scores]
    assert llm.generate(PROMPTS, logits_processor=same, **options) == llm.generate(PROMPTS, **options)
    assert "".join(llm.stream("a", seed=1, logits_processor=same)) == llm.generate("a", seed=1)[0].text


def test_results_with_processors_are_not_cached(folder):
    def force(token):
        return [lambda _, scores: torch.full_like(scores, -torch.inf).index_fill(1, torch.tensor(token), 0)]

    with LLM(folder, cache_bytes=10**6, **TINY) as llm:
        plain = ids_of(llm, "a", **GREEDY)
        assert [ids_of(llm, "a", logits_processor=force(t), **GREEDY) for t in (1, 2)] == [
            [[1] * 12],
            [[2] * 12],
        ]
        assert ids_of(llm, "a", **GREEDY) == plain


def test_calls_that_share_a_watermark_do_not_disturb_each_other(llm):
    options = {"logits_processor": [hf.WatermarkLogitsProcessor(SIZE, "cpu", bias=5)], "seed": 1}

    async def together():
        return await asyncio.gather(*(llm.agenerate(ids, **options) for ids in PROMPTS * 4))

    assert asyncio.run(together()) == [llm.generate(ids, **options) for ids in PROMPTS] * 4


class Planted(Exception):
    pass


@pytest.mark.parametrize("num_beams", [1, 2])
def test_a_processor_that_raises_fails_its_own_call_with_its_own_exception(llm, num_beams):
    error, expected = Planted("mine"), llm.generate(PROMPTS, seed=1, max_tokens=100)

    def fail(ids, scores):
        if ids.shape[1] == 12:
            raise error
        return scores

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(llm.generate, PROMPTS, seed=1, max_tokens=100)
        with pytest.raises(Planted) as raised:
            llm.generate(PROMPTS, logits_processor=[fail], num_beams=num_beams, seed=1)
        assert (raised.value, other.result()) == (error, expected)
    wait_for(lambda: llm._runtime._pool.default.engine.idle)


@pytest.mark.parametrize(
    ("processor", "kind", "message"),
    [
        (lambda _, scores: None, InvalidRequest, r"must return a tensor of shape \[1, 259\]"),
        (lambda _, scores: scores[0], InvalidRequest, r"returned \[259\]"),
        (lambda _, scores: scores * torch.nan, InvalidRequest, "not numbers"),
        (lambda _, scores: scores - torch.inf, InvalidRequest, "every token is banned, by logits_processor"),
        (lambda _, scores: sys.exit(), ServeError, "SystemExit"),
        ("watermark", InvalidRequest, "a list of functions"),
    ],
)
def test_a_processor_that_breaks_the_rules_is_named(llm, processor, kind, message):
    with pytest.raises(kind, match=message):
        llm.generate("a", logits_processor=[processor])
    assert llm.generate("a")


@pytest.mark.parametrize(("calls", "prompts", "n"), [(1, SIZE, 1), (1, 2, 100), (100, 1, 1)])
def test_processors_that_hang_hold_up_no_other_call(llm, calls, prompts, n):
    entered, release, many = threading.Event(), threading.Event(), [[token] for token in range(SIZE)]

    def hang(_, scores):
        entered.set()
        assert release.wait(60)
        return scores

    options, engine = {"seed": 1, "max_tokens": 2, "n": n}, llm._runtime._pool.default.engine
    with ThreadPoolExecutor(calls) as pool:
        held = [
            pool.submit(llm.generate, many[:prompts], logits_processor=hang, **options) for _ in range(calls)
        ]
        try:
            wait_for(lambda: entered.is_set() and engine.is_held)
            assert llm.generate(many[:3], n=3, max_tokens=300)
            assert llm.score(many)
            assert calls > 1 or llm.generate("a", logits_processor=[lambda _, scores: scores])
            assert not any(each.done() for each in held)
        finally:
            release.set()
        assert [each.result() for each in held] == [llm.generate(many[:prompts], **options)] * calls


def test_a_dead_beam_ends_and_a_prefix_processor_knows_its_prompt(llm, oracle):
    def allowed(index, ids):
        return [[1, 2], [3 + index if ids[-1] == 1 else 5], [6]][min(len(ids) - 2, 2)]

    ids, options = torch.tensor([[7, 8], [9, 9]]), {"num_beams": 2, "bad_words_ids": [[5]], **GREEDY}
    expected = oracle.generate(ids, prefix_allowed_tokens_fn=allowed, **options)[:, 2:].tolist()
    assert [row[:2] for row in expected] == [[1, 3], [1, 4]]
    assert ids_of(llm, ids, prefix_allowed_tokens_fn=allowed, **options) == expected
    assert (
        ids_of(llm, ids, logits_processor=hf.PrefixConstrainedLogitsProcessor(allowed, 2), **options)
        == expected
    )


def test_guidance_keeps_its_state_for_each_sequence_and_is_refused_with_beams(llm, oracle):
    def guidance():
        return [hf.UnbatchedClassifierFreeGuidanceLogitsProcessor(3.0, oracle)]

    expected = [oracle_generate(oracle, ids, logits_processor=guidance(), **GREEDY)[0] for ids in PROMPTS]
    assert ids_of(llm, PROMPTS, logits_processor=guidance(), **GREEDY) == expected
    with pytest.raises(InvalidRequest, match="does not go with num_beams"):
        llm.generate("a", logits_processor=guidance(), num_beams=2)


def test_a_processor_cannot_break_a_constraint(llm):
    options = {"guided_regex": "[0-9]{5}", "seed": 1}
    assert llm.generate("a", logits_processor=[lambda _, s: torch.zeros_like(s)], **options)[0].text.isdigit()
    with pytest.raises(InvalidRequest, match="banned, by logits_processor and guided_regex"):
        llm.generate("a", logits_processor=[hf.ForcedEOSTokenLogitsProcessor(4, END)], **options)
