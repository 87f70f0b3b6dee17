"""`gpt2_serve.lm_eval.Backend` answers as lm-eval's `hf` backend does."""

import json
import random
import sys

import pytest
from transformers import AutoTokenizer

import gpt2_serve
from gpt2_serve import LLM, ContextLengthExceeded, InvalidRequest
from tests.models import tiny_model
from tests.prose import PROSE

CONTEXT = 48
WORDS = PROSE.split()
LONG = " ".join(WORDS[:90])
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def model_of(seed):
    ends = {"bos_token_id": 50256, "eos_token_id": 50256}
    return tiny_model(seed, vocab_size=50257, n_embd=12, n_positions=CONTEXT, **ends)


def hf_of(model, tokenizer, **options):
    from lm_eval.models.huggingface import HFLM

    # With its cache of logits, it reads the wrong positions where two pairs cut one text differently.
    return HFLM(model, tokenizer=tokenizer, logits_cache=False, **options)


def ask(backend, kind, *arguments):
    from lm_eval.api.instance import Instance

    return getattr(backend, kind)([Instance(kind, {}, each, 0) for each in arguments])


def assert_same_likelihoods(ours, theirs, pairs):
    (sums, greedy), (their_sums, their_greedy) = (
        zip(*ask(backend, "loglikelihood", *pairs), strict=True) for backend in (ours, theirs)
    )
    assert sums == pytest.approx(their_sums, rel=2e-6)
    assert greedy == their_greedy
    return greedy


@pytest.fixture(scope="module")
def tokenizer(tiny_folder):
    return AutoTokenizer.from_pretrained(tiny_folder, chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def llm(tokenizer, tiny_folder):
    settings = {"device": "cpu", "precision": "float32", "threads": 1, "models": {"other": str(tiny_folder)}}
    with LLM(model_of(1), tokenizer=tokenizer, **settings) as llm:
        yield llm


@pytest.fixture(scope="module")
def ours(llm):
    return gpt2_serve.lm_eval.Backend(llm)


@pytest.fixture(scope="module")
def hf(tokenizer):
    return hf_of(model_of(1), tokenizer)


def test_likelihoods(ours, hf, caplog):
    contexts = ["", "Once upon a", "A space follows ", "<|endoftext|>Zoë", LONG]
    endings = [" A", " B", " B", " time there was", " time there is", " lait 🙂", "<|endoftext|>Hi"]
    pairs = [(context, ending) for ending in endings for context in contexts]
    # These fill the context, less a token, exactly, and with one and two more.
    pairs += [(" a" * (CONTEXT - 2 + more), " b c") for more in (-1, 0, 1, 2)]
    pairs += [("Hello", " a" * CONTEXT), ("One", " two three"), ("One two", " three")]
    assert_same_likelihoods(ours, hf, pairs)
    assert f"8 of {len(pairs)} requests are cut from the left" in caplog.text


def test_a_continuation_is_greedy_only_if_every_token_is(ours, hf):
    def greedy(prompt, count):
        return ask(hf, "generate_until", (prompt, {"max_gen_toks": count}))[0]

    prompt = "Once upon a"
    endings = [greedy(prompt, 2), greedy(prompt, 1) + " the", " the" + greedy(prompt + " the", 1)]
    assert assert_same_likelihoods(ours, hf, [(prompt, each) for each in endings]) == (True, False, False)


@pytest.mark.parametrize("max_length", [None, 20])
def test_rolling_likelihoods(llm, hf, max_length):
    ours = gpt2_serve.lm_eval.Backend(llm, max_length=max_length)
    theirs = hf_of(hf.model, hf.tokenizer, max_length=max_length)
    texts = [(text,) for text in ("Hi.", "", LONG, LONG, *(" a" * (CONTEXT + more) for more in (-1, 0, 1)))]
    expected = ask(theirs, "loglikelihood_rolling", *texts)
    assert ask(ours, "loglikelihood_rolling", *texts) == pytest.approx(expected, rel=2e-6)


def test_generation(ours, hf):
    free = {"max_gen_toks": 8, "repetition_penalty": 5.0}
    (text,) = ask(hf, "generate_until", ("Once upon a", free))
    options = [
        free,
        free | {"until": text[9:13]},
        free | {"until": ["never", text[14:20], text[15:17]]},
        free | {"until": [text[:1]]},
        {"max_new_tokens": 5, "do_sample": False, "temperature": 0.7},
        {"max_gen_toks": 4, "num_beams": 3, "until": ["never"]},
        {"max_gen_toks": 20, "max_length": 31},
    ]
    requests = [(prompt, each) for prompt in ("Once upon a", LONG) for each in options]
    found = ask(ours, "generate_until", *requests)
    assert found == ask(hf, "generate_until", *requests)
    assert len(found[0]) > len(found[2]) > len(found[1]) > len(found[3]) == 0


def test_the_end_token_ends_a_text_and_is_left_out(ours):
    request = "Once", {"max_gen_toks": 8, "logit_bias": {50256: 100}}
    assert ask(ours, "generate_until", request) == [""]


def test_samples_follow_lm_evals_seed_and_transformers_top_k(ours, llm):
    def sample():
        random.seed(0)
        return ask(ours, "generate_until", *[("Once", {"max_gen_toks": 1, "temperature": 1.0})] * 8)

    texts = sample()
    assert texts == sample()
    assert len(set(texts)) > 4
    assert set(texts) <= set(llm.detokenize(llm.logits("Once")[0].argsort()[-50:, None]))


@pytest.mark.parametrize("chat", [False, True])
def test_simple_evaluate(ours, hf, chat):
    from datasets import Dataset
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    rows = [{"text": " ".join(WORDS[i : i + 6]), "next": WORDS[i + 6 : i + 9]} for i in range(0, 40, 10)]
    fields = {
        "loglikelihood": {"doc_to_target": " {{next[0]}}"},
        "multiple_choice": {"doc_to_choice": "next", "doc_to_target": 0, "num_fewshot": 1},
        "loglikelihood_rolling": {"doc_to_target": "text"},
        "generate_until": {
            "doc_to_target": "{{next[0]}}",
            "gen_prefix": "Well,",
            "generation_kwargs": {"until": ["."], "max_gen_toks": 4},
        },
    }
    data = {"custom_dataset": lambda **_: {"test": Dataset.from_list(rows)}, "test_split": "test"}

    def evaluate(model):
        tasks = [
            {"task": kind, "output_type": kind, "doc_to_text": "text", **data, **own}
            for kind, own in fields.items()
        ]
        manager = TaskManager(include_defaults=False)
        return simple_evaluate(
            model, tasks=tasks, task_manager=manager, bootstrap_iters=0, apply_chat_template=chat
        )

    found, expected = evaluate(ours), evaluate(hf)
    for kind in fields:
        metrics = {
            name: pytest.approx(value, rel=1e-4) if isinstance(value, float) else value
            for name, value in expected["results"][kind].items()
        }
        assert found["results"][kind] == metrics
        samples = ([each["arguments"] for each in run["samples"][kind]] for run in (found, expected))
        assert next(samples) == next(samples)
    assert json.loads(json.dumps(found["config"]))["model_precision"] == "float32"


def test_each_answer_goes_to_lm_evals_cache(llm, tmp_path):
    from lm_eval.api.model import CachingLM, hash_args

    backend = gpt2_serve.lm_eval.Backend(llm)
    with CachingLM(backend, str(tmp_path / "cache.db")).dbdict as stored:
        for kind, request in {
            "loglikelihood": ("Once", " upon"),
            "loglikelihood_rolling": ("Once upon",),
            "generate_until": ("Once", {"max_gen_toks": 2}),
        }.items():
            assert ask(backend, kind, request) == [stored[hash_args(kind, request)]]


def test_it_follows_a_name_and_a_swap_of_weights(llm, ours, tokenizer, tiny_folder):
    other, pairs = gpt2_serve.lm_eval.Backend(llm, "other"), [(LONG, " time")]
    theirs = hf_of(str(tiny_folder), tokenizer, device="cpu")
    assert_same_likelihoods(other, theirs, pairs)
    request = LONG, {"max_gen_toks": 3}
    assert ask(other, "generate_until", request) == ask(theirs, "generate_until", request)
    with pytest.raises(InvalidRequest, match="no chat template"):
        other.apply_chat_template([{"role": "user", "content": "Hi"}])

    before = ours.get_model_info()
    llm.load_weights(model_of(2))
    try:
        assert_same_likelihoods(ours, hf_of(model_of(2), tokenizer), pairs)
        assert ours.get_model_info() != before
    finally:
        llm.load_weights(model_of(1))


def test_refusals(llm, ours):
    for continuation in ("", " a" * (CONTEXT + 1)):
        with pytest.raises(InvalidRequest, match=f"must add 1 to {CONTEXT} tokens"):
            ask(ours, "loglikelihood", ("Once", continuation))
    with pytest.raises(ContextLengthExceeded, match="max_gen_toks is 256"):
        ask(ours, "generate_until", ("Once", {}))
    with pytest.raises(InvalidRequest, match="penalty_alpha"):
        ask(ours, "generate_until", ("Once", {"max_gen_toks": 2, "penalty_alpha": 0.5}))
    with pytest.raises(InvalidRequest, match=f"max_length must be from 1 to {CONTEXT}"):
        gpt2_serve.lm_eval.Backend(llm, max_length=CONTEXT + 1)


def test_without_lm_eval_it_says_what_to_install(monkeypatch):
    monkeypatch.delitem(vars(gpt2_serve), "lm_eval", raising=False)
    monkeypatch.delitem(sys.modules, "gpt2_serve.lm_eval", raising=False)
    monkeypatch.setitem(sys.modules, "lm_eval.api.instance", None)
    with pytest.raises(ModuleNotFoundError, match="pip install lm-eval"):
        gpt2_serve.lm_eval  # noqa: B018
