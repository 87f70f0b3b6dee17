"""transformers' options give the tokens of its `generate`."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import GPT2LMHeadModel

from gpt2_serve import LLM, InvalidRequest, StartupError
from tests.generation.conftest import END, PAD, SIZE, START, TINY
from tests.loopback import ROOT
from tests.models import oracle_generate, random_ids


@pytest.fixture(scope="module", params=["auto", "reference"])
def any_llm(request, llm, folder):
    if request.param == "auto":
        yield llm
    else:
        with LLM(folder, kernels="reference", **TINY) as reference:
            yield reference


def tokens_of(llm, prompt, **options):
    return [choice.token_ids for choice in llm.generate(prompt, return_token_ids=True, **options)]


@settings(max_examples=70)
@given(
    data=st.data(), beams=st.sampled_from([1, 1, 2, 3, 5]), new=st.integers(1, 36), seed=st.integers(0, 99)
)
def test_any_combination_of_options(any_llm, oracle, data, beams, new, seed):
    prompt = random_ids(data.draw(st.sampled_from([1, 5, 15, 16, 17, 33])), seed, 12)
    # Only tokens that the model would say make a ban or a stop matter.
    (said,) = tokens_of(any_llm, prompt, max_tokens=20, temperature=0, ignore_eos=True)
    some, least = st.lists(st.sampled_from(said), min_size=1, max_size=4, unique=True), st.integers(0, new)
    phrase = st.builds(
        lambda at, size: (prompt[-1:] + said)[at : at + size], st.integers(0, 9), st.integers(1, 3)
    )
    options = data.draw(
        st.fixed_dictionaries(
            {"do_sample": st.just(False), "num_beams": st.just(beams)},
            optional={
                "eos_token_id": some | st.sampled_from(said) | st.just(list(range(0, SIZE, 9))),
                "pad_token_id": st.just(PAD),
                "no_repeat_ngram_size": st.integers(0, 4),
                "bad_words_ids": st.lists(phrase, min_size=1, max_size=4),
                "suppress_tokens": some,
                "repetition_penalty": st.sampled_from([0.8, 1.3]),
                "length_penalty": st.sampled_from([-1.0, 0.0, 0.6, 2.0] if beams > 1 else [1.0]),
                "early_stopping": st.sampled_from([True, False, "never"] if beams > 1 else [False]),
                "num_return_sequences": st.integers(1, beams),
            },
        )
    )
    options |= data.draw(st.sampled_from([{"max_new_tokens": new}, {"max_length": len(prompt) + new}]))
    options |= data.draw(
        st.just({})
        | least.map(lambda count: {"min_new_tokens": count})
        | least.map(lambda count: {"min_length": len(prompt) + count})
    )
    assert tokens_of(any_llm, prompt, **options) == oracle_generate(oracle, prompt, **options)


def test_beams_end_at_a_stop_string_as_they_do_in_transformers(llm, oracle, tokenizer):
    letters = tokenizer.encode("abcdef")
    others = [token for token in range(SIZE) if token not in letters]
    options = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 30, "suppress_tokens": others}
    for seed in range(4):
        prompt = random_ids(9, seed, 12)
        stop = llm.generate(prompt, **options)[0].text[6:8]
        choices = llm.generate(prompt, stop=stop, return_token_ids=True, **options)
        expected = oracle_generate(oracle, prompt, stop_strings=stop, tokenizer=tokenizer, **options)
        assert [choice.token_ids for choice in choices] == [[t for t in ids if t != PAD] for ids in expected]
        assert [choice.text for choice in choices] == [
            tokenizer.decode(ids).split(stop)[0] for ids in expected
        ]


def test_beams_report_the_log_probabilities_of_their_own_tokens(llm):
    options = {"logprobs": 2, "echo": True}
    for choice in llm.generate(
        "Hello", num_beams=3, n=3, repetition_penalty=1.3, return_token_ids=True, **options
    ):
        (scored,) = llm.generate(choice.prompt_token_ids + choice.token_ids, max_tokens=0, **options)
        assert choice.logprobs == scored.logprobs


def test_max_length_counts_each_prompt(llm):
    choices = llm.generate(["a", "abc"], max_length=6, min_length=6, return_token_ids=True)
    assert [len(choice.token_ids) for choice in choices] == [5, 3]


def test_an_empty_prompt_starts_from_the_models_own_start_token(llm, oracle):
    (choice,) = llm.generate("", temperature=0, max_tokens=5, return_token_ids=True)
    assert choice.prompt_token_ids + choice.token_ids == oracle.generate(max_new_tokens=5)[0].tolist()
    assert choice.prompt_token_ids == [START]


@pytest.mark.parametrize(
    "file",
    [
        {"max_new_tokens": 9, "max_length": 3, "no_repeat_ngram_size": 1, "suppress_tokens": [7]},
        {"max_length": 21, "min_length": 15, "num_beams": 3, "length_penalty": 2, "eos_token_id": [END, 3]},
    ],
)
def test_the_checkpoints_defaults_apply_when_asked_for_and_are_named_otherwise(variant, file):
    folder, prompt = variant({"generation_config.json": file}), [1, 2, 3]
    oracle = GPT2LMHeadModel.from_pretrained(folder).eval()
    with LLM(folder, generation_config="model", **TINY) as llm:
        assert tokens_of(llm, prompt) == oracle_generate(oracle, prompt)
        assert tokens_of(llm, prompt, max_tokens=4) == oracle_generate(oracle, prompt, max_new_tokens=4)
        assert tokens_of(llm, prompt, temperature=2, seed=1) != tokens_of(llm, prompt, temperature=2, seed=2)
    with pytest.warns(RuntimeWarning, match="not applied: 'max_.*generation_config: model") as caught:
        LLM(folder, **TINY).close()
    assert all(name in str(caught[0].message) for name in file if name != "eos_token_id")


def test_config_json_gives_the_defaults_only_where_there_is_no_generation_config(variant, llm):
    options = {"max_length": 21, "no_repeat_ngram_size": 1, "repetition_penalty": 1.3}
    unused = {"task_specific_params": {"text-generation": {"do_sample": True}}, "top_p": 1.0}
    unasked = {"do_sample": False, "top_k": 50}
    folder, prompt = variant({"config.json": unasked | options | unused}), [1, 2, 3]
    with LLM(folder, generation_config="model", **TINY) as tuned:
        assert tokens_of(tuned, prompt, max_tokens=17) == tokens_of(llm, prompt, max_tokens=17, temperature=0)
    (folder / "generation_config.json").unlink()
    with LLM(folder, generation_config="model", **TINY) as tuned:
        assert tokens_of(tuned, prompt) == oracle_generate(GPT2LMHeadModel.from_pretrained(folder), prompt)
    named = "not applied: 'max_length', 'no_repeat_ngram_size', 'repetition_penalty'. The setting"
    with pytest.warns(RuntimeWarning, match=named):
        LLM(folder, **TINY).close()


def test_a_checkpoint_that_samples_has_transformers_top_k_and_yields_to_a_request(variant, llm):
    folder = variant({"generation_config.json": {"do_sample": True, "temperature": 3, "eta_cutoff": 0.1}})
    with pytest.warns(RuntimeWarning, match="'eta_cutoff'. They are not supported"):
        tuned = LLM(folder, generation_config="model", **TINY)
    with tuned:
        assert tokens_of(tuned, "a", seed=1) == tokens_of(llm, "a", seed=1, temperature=3, top_k=50)
        for options in ({"temperature": 0}, {"do_sample": False}, {"num_beams": 2}):
            assert tokens_of(tuned, "a", **options) == tokens_of(llm, "a", **options)


@pytest.mark.parametrize(
    "length", [{"max_length": 5000}, {"max_new_tokens": 5000}, {"max_length": 30}], ids=str
)
def test_the_checkpoints_defaults_give_way_to_the_context_a_chat_and_a_constraint(variant, length):
    folder = variant({"generation_config.json": length | {"min_length": 20, "no_repeat_ngram_size": 1}})
    with LLM(folder, generation_config="model", **TINY) as llm:
        assert llm.generate("a", guided_choice=["aaa"])[0].text == "aaa"
        assert llm.chat([{"role": "user", "content": "x" * 40}], guided_choice=["aaa"])[0].text == "aaa"


def test_a_bad_default_stops_the_start(variant):
    with pytest.raises(StartupError, match="sets top_p to 7"):
        LLM(variant({"generation_config.json": {"top_p": 7}}), generation_config="model", **TINY)


def test_beams_that_cannot_fit_the_kv_cache_are_refused(folder):
    with LLM(folder, kv_cache_bytes="1MB", **TINY) as llm:
        with pytest.raises(InvalidRequest, match="kv_cache_bytes"):
            llm.generate("a", num_beams=20, max_tokens=300)
        assert llm.generate("a", num_beams=20, max_tokens=3)


def test_the_manuals_two_scripts_print_the_same(capsys):
    printed = []
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs/generation.md").read_text(), re.S):
        exec(example, {})
        printed.append(capsys.readouterr().out)
    theirs, ours, watermarked = printed
    assert watermarked.strip()
    assert ours == theirs
    assert ours.count("I enjoy walking") == 2
