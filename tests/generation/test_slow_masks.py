"""A grammar that is slow to follow holds up no other request, and no clock chooses its text."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpt2_serve import LLM
from gpt2_serve.engine import masker, processors
from gpt2_serve.errors import LimitExceeded
from gpt2_serve.services.generator.grammars import GrammarProcessor

WORDS = {"guided_regex": "( [a-z]{1,6}){4,30}", "max_tokens": 12, "seed": 1}
LONGEST_TOKEN = 35496


@pytest.fixture(scope="module")
def llm(tiny_folder):
    with LLM(tiny_folder, device="cpu", threads=1) as llm:
        yield llm


def texts(llm, **options):
    return [completion.text for completion in llm.generate("a", progress=False, **options)]


@pytest.mark.parametrize("options", [{"n": 48}, {"num_beams": 4}])
def test_others_go_on_while_a_mask_is_being_made_and_every_text_is_the_same(llm, monkeypatch, options):
    others = [{"seed": 2}, {"guided_choice": [" yes", " no"], "seed": 2}]
    expected = [texts(llm, **each) for each in (WORDS | options, *others)]
    apply, began, go_on = GrammarProcessor.apply, threading.Event(), threading.Event()

    def held(self, tokens, mask):
        if self.option == "guided_regex" and len(tokens) == 3:
            began.set()
            go_on.wait()
        apply(self, tokens, mask)

    monkeypatch.setattr(GrammarProcessor, "apply", held)
    with ThreadPoolExecutor() as pool:
        try:
            slow = pool.submit(texts, llm, **WORDS | options)
            assert began.wait(60)
            assert [pool.submit(texts, llm, **each).result(60) for each in others] == expected[1:]
            assert not slow.done()
        finally:
            go_on.set()
        assert slow.result() == expected[0]


def test_a_quick_grammar_waits_behind_no_crowd_of_slow_ones(llm, monkeypatch):
    apply, began, go_on = GrammarProcessor.apply, threading.Semaphore(0), threading.Event()

    def held(self, tokens, mask):
        if self.option == "guided_regex":
            began.release()
            go_on.wait()
        apply(self, tokens, mask)

    monkeypatch.setattr(GrammarProcessor, "apply", held)
    with ThreadPoolExecutor(21) as pool:
        try:
            for seed in range(20):
                pool.submit(texts, llm, **WORDS | {"seed": seed})
                assert began.acquire(timeout=30)
            assert pool.submit(texts, llm, guided_choice=[" yes"]).result(60) == [" yes"]
        finally:
            go_on.set()


@pytest.mark.parametrize("options", [{"n": 5}, {"num_beams": 4, "n": 2}])
def test_masks_that_miss_their_steps_change_no_text(llm, monkeypatch, options):
    expected = texts(llm, **WORDS | options)
    monkeypatch.setattr(masker, "MASK_WAIT_S", 0)
    assert texts(llm, **WORDS | options) == expected
    monkeypatch.setattr(masker, "SLOW_S", -1)
    assert texts(llm, **WORDS | options) == expected


@pytest.mark.parametrize("options", [{"n": 48}, {"num_beams": 8}])
def test_the_time_limit_is_the_whole_requests_and_no_mask_is_made_past_it(llm, monkeypatch, options):
    """By this clock, a mask takes a third of the spare time."""
    ticks, made, apply = itertools.count(step=processors.SPARE_SECONDS / 3), [], GrammarProcessor.apply
    monkeypatch.setattr(masker, "time", type("Clock", (), {"thread_time": lambda: next(ticks)}))
    monkeypatch.setattr(GrammarProcessor, "apply", lambda *given: made.append(apply(*given)))
    with pytest.raises(LimitExceeded, match="guided_regex takes too long to follow"):
        texts(llm, **WORDS | options)
    assert len(made) == 4


@pytest.mark.parametrize("options", [{"n": 48}, {"num_beams": 3, "logit_bias": {LONGEST_TOKEN: 30}}])
def test_an_ambiguous_grammar_fails_the_whole_request_under_its_own_cause(llm, options):
    grammar = "start: a\na: a a | a a a | a a a a | a a a a a | /./"
    with pytest.raises(LimitExceeded, match="guided_grammar"):
        texts(llm, guided_grammar=grammar, max_tokens=4, **{"logit_bias": {LONGEST_TOKEN: 100}} | options)
