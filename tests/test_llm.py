"""`gpt2_serve.LLM`, against the HTTP routes and transformers."""

import asyncio
import dataclasses
import gc
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from starlette.testclient import TestClient
from tqdm import tqdm
from transformers import AutoTokenizer, GPT2LMHeadModel

import gpt2_serve
from gpt2_serve import LLM, ContextLengthExceeded, InvalidRequest, ServeError, StartupError
from gpt2_serve.settings import load_settings
from tests.loopback import ROOT, wait_for
from tests.models import oracle_greedy, oracle_logits
from tests.rig import app_of
from tests.services.hosted.encoders import save_tiny_encoder

TINY = {"device": "cpu", "precision": "float32", "threads": 2}
TEXTS = ["The cat sat.", "", "é🙂 hi", "A longer text, with more words in it than the others have."]


@pytest.fixture(scope="module")
def encoder_folder(tmp_path_factory):
    return save_tiny_encoder(tmp_path_factory.mktemp("encoder"), "bert")


@pytest.fixture(scope="module")
def llm(tiny_folder, encoder_folder):
    with LLM(tiny_folder, embedding_model=encoder_folder, **TINY) as llm:
        yield llm


@pytest.fixture(scope="module")
def post(tiny_pool, encoder_folder):
    settings = load_settings({"embedding_model": str(encoder_folder)})
    with TestClient(app_of(settings, tiny_pool)) as client:
        yield lambda path, **body: client.post(path, json=body).raise_for_status().json()


def engine_of(llm):
    return llm._runtime._pool.default.engine


def plain(results):
    return [dataclasses.asdict(result) for result in results]


def run_python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def test_text_and_scores_are_transformers(llm, tiny_folder):
    oracle, tokenizer = (
        GPT2LMHeadModel.from_pretrained(tiny_folder),
        AutoTokenizer.from_pretrained(tiny_folder),
    )
    ids = tokenizer.encode(TEXTS[0])
    (choice,) = llm.generate(TEXTS[0], max_tokens=9, temperature=0)
    assert (choice.text, choice.finish_reason) == (tokenizer.decode(oracle_greedy(oracle, ids, 9)), "length")
    expected = oracle_logits(oracle, [50256, *ids[:-1]]).log_softmax(-1)[range(len(ids)), ids]
    (score,) = llm.score(TEXTS[0], detail="tokens")
    assert [token.logprob for token in score.tokens] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"seed": 7, "n": 3, "top_p": 0.9, "logprobs": 2, "echo": True, "stop": "e"},
        {"seed": 0, "n": 2, "best_of": 3, "max_new_tokens": 4, "logit_bias": {"13": 5}},
    ],
)
def test_generate_has_the_bits_of_the_route(llm, post, options):
    unasked = dict.fromkeys(("token_ids", "prompt_token_ids", "prompt_logprobs"))
    expected = [unasked | choice for choice in post("/v1/completions", prompt=TEXTS, **options)["choices"]]
    assert plain(llm.generate(TEXTS, **options)) == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"input": TEXTS},
        {"input": ["word " * 700, "b"], "stride": 100, "bos": False, "detail": "tokens"},
        {"input": TEXTS, "context": "Once", "detail": "words", "bow_correction": True},
        {"input": TEXTS, "context": ["a", "b", "", "d"]},
        {"words": ["The", "old man", "."]},
        {"words": [["a", "b"], [], ["c"]]},
        {"input": TEXTS, "context": "Once upon a time", "top": 3, "truncate": 2},
        {"words": ["a", "b", ".", '"'], "separator": "-", "attach_punctuation": True, "top": 0, "bos": False},
    ],
)
def test_score_has_the_bits_of_the_route(llm, post, fields):
    expected = [{"tokens": [], "words": []} | result for result in post("/score", **fields)["results"]]
    assert plain(llm.score(**fields)) == expected


@pytest.mark.parametrize(
    "options", [{}, {"pooling": "mean", "normalize": True}, {"truncation_direction": "Left"}]
)
def test_embed_has_the_bits_of_the_route(llm, post, options):
    vectors = llm.embed(TEXTS, **options)
    assert (vectors.dtype, vectors.flags.writeable) == (np.float32, True)
    assert vectors.tolist() == post("/embed", inputs=TEXTS, **options)
    assert llm.embed(TEXTS[0], **options).tolist() == vectors[:1].tolist()


def test_hidden_states_have_the_bits_of_the_route_and_need_no_embedding_model(tiny_folder, post):
    texts = [*filter(None, TEXTS), TEXTS[0]]
    with LLM(tiny_folder, embedding_model="/none", max_hidden_values=1, **TINY) as llm:
        every = llm.embed(["", *texts], model="tiny", pooling="none")
        pooled = llm.embed(iter(texts), layer=1, pooling="last", normalize=True)
        assert (llm.embed([], layer=0).shape, llm.embed([], layer=0, pooling="none")) == ((0, 12), [])
        with pytest.raises(InvalidRequest, match=r"inputs\[600\] has no tokens"):
            llm.embed(["a"] * 600 + [""], layer=0)
    assert [each.tolist() for each in every] == post("/embed", inputs=["", *texts], layer=-1, pooling="none")
    assert (every[0].shape, every[1].dtype, np.shares_memory(every[1], every[-1])) == (
        (0, 12),
        np.float32,
        False,
    )
    assert pooled.tolist() == post("/embed", inputs=texts, layer=1, pooling="last", normalize=True)


def test_a_stream_is_the_whole_text_in_pieces(llm):
    options = {"max_tokens": 200, "seed": 3, "ignore_eos": True}
    pieces = list(llm.stream("Once", **options))
    assert "".join(pieces) == llm.generate("Once", **options)[0].text
    assert all(pieces)


def test_leaving_a_stream_stops_its_work(llm, monkeypatch):
    engine, first_read = engine_of(llm), threading.Event()
    step, generated = engine.step, engine.counters.generated

    def held_after_the_first_token():
        if engine.counters.generated > generated:
            first_read.wait()
        return step()

    monkeypatch.setattr(engine, "step", held_after_the_first_token)
    monkeypatch.setattr(engine, "speculator", None)
    stream = llm.stream("Once", max_tokens=250, logit_bias={257: 100})
    try:
        assert next(stream) == " a"  # before the second token exists
        stream.close()
        wait_for(lambda: not llm._runtime._pool.thread._open)
    finally:
        first_read.set()
    wait_for(lambda: engine.scheduler.idle)
    assert engine.counters.generated - generated <= 2


def test_inputs_may_come_in_any_sequence_or_iterator(llm):
    options = {"max_tokens": 3, "temperature": 0}
    generated, scored = llm.generate(TEXTS, **options), llm.score(TEXTS)
    for form in (tuple, iter, np.array, pa.array, lambda texts: pd.Series(texts, index=[9, 3, "columns", 0])):
        assert llm.generate(form(TEXTS), **options) == generated
        assert llm.score(form(TEXTS), context=form([""] * 4)) == scored
    ids = [464, 3797, 3332, 13]
    for form in (ids, iter(ids), [ids], np.array(ids), torch.tensor([ids]), list(np.array(ids))):
        assert llm.generate(form, **options) == generated[:1]
    assert (llm.generate([]), llm.score(iter([])), llm.score(words=[])) == ([], [], [])
    assert llm.embed([]).shape == (0, llm.embed("a").shape[1])


def test_no_input_is_lost_from_what_can_be_read_only_once(llm):
    class Lines:
        def __init__(self, texts):
            self.rest = iter(texts)

        def __iter__(self):
            yield from self.rest

    options = {"max_tokens": 3, "temperature": 0}
    for form in (
        Lines,
        lambda texts: tqdm(iter(texts), disable=True),
        lambda texts: tqdm((text for text in texts), total=len(texts), disable=True),
    ):
        assert llm.generate(form(TEXTS), **options) == llm.generate(TEXTS, **options)
        assert llm.score(form(TEXTS), context=form(TEXTS)) == llm.score(TEXTS, context=TEXTS)
        assert llm.score(words=form([["a"], ["b"]])) == llm.score(words=[["a"], ["b"]])


def test_keywords_may_be_python_and_numpy_values(llm):
    expected = llm.generate("a", seed=1, top_p=0.5, stop=["x", "y"], logit_bias={"13": 4.0})
    assert (
        llm.generate("a", seed=np.int64(1), top_p=np.float32(0.5), stop=("x", "y"), logit_bias={13: 4})
        == expected
    )


def test_results_make_a_dataframe(llm):
    scores = llm.score(["The cat sat.", "A dog."], detail="words")
    assert pd.DataFrame(scores)["perplexity"].tolist() == [score.perplexity for score in scores]
    assert pd.DataFrame(scores[0].words)["text"].tolist() == ["The", "cat", "sat."]
    assert pd.DataFrame(llm.generate(["a", "b"], n=2))["index"].tolist() == [0, 1, 2, 3]


def test_the_limits_on_a_requests_size_do_not_apply(tiny_folder, encoder_folder, llm, monkeypatch):
    for name in ("CHOICES", "TEXTS", "COMPUTED_TOKENS", "DETAILED_TOKENS", "WAITING_ROWS", "LOGPROB_ENTRIES"):
        monkeypatch.setenv(f"GPT2_SERVE_MAX_{name}", "1")
    texts = [f"text {i}" for i in range(2100)]
    with LLM(tiny_folder, embedding_model=encoder_folder, **TINY) as limited:
        choices = limited.generate(texts[:300], max_tokens=2, n=2, seed=1, logprobs=0)
        scores, vectors = limited.score(texts, detail="tokens"), limited.embed(texts)
    assert [choice.index for choice in choices] == list(range(600))
    assert [c.text for c in choices[-2:]] == [
        c.text for c in llm.generate(texts[299], max_tokens=2, n=2, seed=1)
    ]
    assert (len(scores), scores[-1:]) == (2100, llm.score(texts[-1], detail="tokens"))
    assert (len(vectors), vectors[-1:].tolist()) == (2100, llm.embed(texts[-1]).tolist())


def test_inputs_are_read_only_as_there_is_room_and_fill_the_batch(llm):
    engine, ahead = engine_of(llm), []
    generated = engine.counters.generated

    def prompts():
        for index in range(600):
            ahead.append(index - (engine.counters.generated - generated) // 6)
            yield [index]

    assert len(llm.generate(prompts(), max_tokens=6, ignore_eos=True)) == 600
    assert max(ahead) <= 2 * engine.scheduler.max_rows + 4
    assert engine.counters.most_rows >= engine.scheduler.max_rows


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda llm: llm.score(["a", float("nan")]),
            r"input\[1\] should be a text, or a list of token ids, but is nan",
        ),
        (
            lambda llm: llm.embed(iter(["a", None])),
            r"inputs\[1\] should be a text, or a list of token ids, but is None",
        ),
        (lambda llm: llm.embed(["a"] * 600 + ["b " * 600]), r"but inputs\[600\] has"),
        (lambda llm: llm.score("a\ud800"), r"input\[0\] should be valid Unicode"),
        (lambda llm: llm.score(pd.DataFrame({"text": ["a"]})), "but is a DataFrame"),
        (lambda llm: llm.generate({"prompt": "a"}), "but is a dict"),
        (lambda llm: llm.score({"a", "b"}), "but is a set"),
        (lambda llm: llm.generate(b"a"), "but is a bytes"),
        (lambda llm: llm.generate(["a", []]), r"prompt\[1\] should be a text, or a non-empty list"),
        (lambda llm: llm.generate(["a", "b", [50257]]), r"prompt\[2\]: .* token id 50257"),
        (lambda llm: llm.generate("a", temperature=-1), "temperature should be greater"),
        (lambda llm: llm.generate("a", temperature=float("nan")), "temperature should be a finite"),
        (lambda llm: llm.generate("a", stop=object()), "stop cannot be"),
        (lambda llm: llm.generate("a", streamer=object()), "'streamer' is not supported. Use stream"),
        (lambda llm: llm.generate("a", temprature=0), "'temprature' is not supported"),
        (lambda llm: llm.generate("a", n=10**9), "the limit is 100000"),
        (lambda llm: llm.generate("a", model="other"), "'other' is not served"),
        (lambda llm: llm.generate("a", stream=True), r"call llm\.stream"),
        (lambda llm: llm.stream("a", n=2), "For this n, use generate"),
        (lambda llm: llm.stream(["a", "b"]), "For this prompt, use generate"),
        (lambda llm: llm.stream("a", max_tokens=256), "context is 256 tokens"),
        (lambda llm: llm.score(), "either input or words"),
        (lambda llm: llm.score(words="a b"), r"words\[0\] should be a list of words"),
        (lambda llm: llm.score(["a", "b", "c"], context=["a", "b"]), "one for each text"),
        (lambda llm: llm.score(iter("abc"), context=iter("ab")), "one for each text"),
        (lambda llm: llm.score("a", stride=0), "stride must be from 1"),
    ],
)
def test_bad_input_is_refused_by_name(llm, call, message):
    with pytest.raises(InvalidRequest, match=message):
        call(llm)


def test_a_list_with_a_prompt_that_cannot_fit_is_refused_before_any_work(llm):
    steps = engine_of(llm).counters.steps
    with pytest.raises(ContextLengthExceeded, match=r"prompt\[777\]: .* the prompt has 300"):
        llm.generate(["a"] * 777 + [" a" * 300, "b"])
    assert engine_of(llm).counters.steps == steps


def test_a_start_that_fails_names_its_cause_and_leaves_no_thread(tiny_folder, tmp_path):
    threads = set(threading.enumerate())
    with pytest.raises(StartupError, match="did you mean precision"):
        LLM(tiny_folder, precison="int8")
    with pytest.raises(StartupError, match="has no config"):
        LLM(tmp_path)
    assert set(threading.enumerate()) <= threads


def test_keywords_win_over_the_environment(tiny_folder, monkeypatch):
    monkeypatch.setenv("GPT2_SERVE_MODEL", str(tiny_folder))
    monkeypatch.setenv("GPT2_SERVE_PRECISION", "int8")
    with LLM(**TINY) as llm:
        assert (engine_of(llm).kernels.precision, engine_of(llm).model.config.n_embd) == ("float32", 12)


def test_threads_and_a_running_event_loop_get_the_same_results(llm):
    def work(seed):
        return llm.generate(TEXTS, seed=seed), llm.score(TEXTS[seed % 4]), "".join(llm.stream("a", seed=seed))

    async def in_a_notebook():
        return [work(seed) for seed in range(8)]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == asyncio.run(in_a_notebook())


def test_ctrl_c_stops_the_work_and_the_llm_goes_on(llm):
    engine, expected = engine_of(llm), llm.score(TEXTS)
    steps, main = engine.counters.steps, threading.main_thread().ident

    def interrupt():
        wait_for(lambda: engine.counters.steps > steps + 3)
        signal.pthread_kill(main, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            llm.generate(itertools.repeat("a", 10**6), max_tokens=250, ignore_eos=True, progress=False)
    finally:
        signal.signal(signal.SIGINT, previous)
    wait_for(lambda: engine.scheduler.idle and not llm._runtime._pool.thread._open)
    assert engine.counters.steps - steps < 500  # the two batches in flight were not run to their end
    assert llm.score(TEXTS) == expected


def test_only_long_work_shows_a_progress_bar(llm, monkeypatch, capsys):
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    monkeypatch.setattr("gpt2_serve.library.calls.BAR_DELAY_S", 3600)
    llm.score(TEXTS)
    monkeypatch.setattr("gpt2_serve.library.calls.BAR_DELAY_S", 0)
    llm.score(TEXTS, progress=False)
    assert capsys.readouterr() == ("", "")
    llm.score(TEXTS)
    assert "4/4" in capsys.readouterr().err


@pytest.mark.parametrize("how", ["close", "drop"])
def test_closing_frees_the_threads_and_the_engine(tiny_folder, encoder_folder, how):
    threads = set(threading.enumerate())
    llm = LLM(tiny_folder, embedding_model=encoder_folder, **TINY)
    llm.score("word " * 5000 + "x" * 30_000)
    llm.embed("a")
    caches = weakref.ref(engine_of(llm).caches[0][0].array)
    if how == "close":
        gc.disable()
        try:
            llm.close()
            assert (set(threading.enumerate()) - threads, caches()) == (set(), None)
        finally:
            gc.enable()
        llm.close()
        for call in (llm.generate, llm.stream, llm.score, llm.embed):
            with pytest.raises(ServeError, match="closed"):
                call("a")
    else:
        del llm
        wait_for(lambda: set(threading.enumerate()) <= threads and caches() is None)


def test_an_embedding_model_that_cannot_load_is_named_and_keeps_nothing_alive(tiny_folder):
    threads, llm = set(threading.enumerate()), LLM(tiny_folder, embedding_model="./missing", **TINY)
    with pytest.raises(ServeError, match="missing' does not exist"):
        llm.embed("a")
    del llm
    gc.collect()
    wait_for(lambda: set(threading.enumerate()) <= threads)


def test_closing_ends_the_calls_of_other_threads(tiny_folder):
    with ThreadPoolExecutor(1) as pool:
        with LLM(tiny_folder, **TINY) as llm:
            call = pool.submit(llm.generate, itertools.repeat("a", 10**6), max_tokens=200, progress=False)
            wait_for(lambda: engine_of(llm).counters.steps)
        with pytest.raises(ServeError, match="closed"):
            call.result()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_loads_the_model_for_itself(llm):
    expected = llm.score("a")
    if not (child := os.fork()):
        try:
            os._exit(7 if llm.score("a") == expected else 1)
        finally:
            os._exit(2)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_the_callers_torch_settings_are_left_alone(tiny_folder, encoder_folder, llm, kernels):
    def state():
        with ThreadPoolExecutor(1) as pool:
            in_a_new_thread = pool.submit(torch.get_num_threads).result()
        flags = torch.is_grad_enabled(), torch.get_default_dtype(), torch.get_float32_matmul_precision()
        return torch.get_num_threads(), in_a_new_thread, flags, torch.get_rng_state().tolist()

    expected = llm.embed(TEXTS)
    torch.set_num_threads(3)
    before = state()
    with LLM(tiny_folder, embedding_model=encoder_folder, kernels=kernels, **TINY) as other:
        other.generate("a")
        assert other.embed(TEXTS).tolist() == expected.tolist()
        assert state() == before


def test_importing_the_package_imports_nothing_else():
    code = "import sys; old = set(sys.modules); import gpt2_serve; new = set(sys.modules) - old; import json"
    new = run_python(code + "; print(json.dumps(sorted(new)))")
    assert {name for name in new if name.partition(".")[0] not in sys.stdlib_module_names} == {
        "gpt2_serve",
        "gpt2_serve.errors",
    }
    assert all(isinstance(getattr(gpt2_serve, name), type) for name in gpt2_serve.__all__)


def test_a_script_starts_no_ray_opens_no_port_and_may_end_mid_stream(tiny_folder):
    script = """
import json, multiprocessing, sys, psutil
from gpt2_serve import LLM
LLM(sys.argv[1], device="cpu", tokenizer="openai-community/gpt2").score("a")
multiprocessing.set_start_method("spawn")  # which raises if anything has chosen one
stream = LLM(sys.argv[1], device="cpu").stream("a", max_tokens=250, logit_bias={257: 100})
first, process = next(stream), psutil.Process()
listening = [found for found in process.net_connections() if found.status == "LISTEN"]
print(json.dumps([first[:2], "ray" in sys.modules, listening, process.children()]))
"""
    assert run_python(script, tiny_folder) == [" a", False, [], []]


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_manuals_examples_run(page, capsys):
    for example in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S):
        exec(example, {})
    shown = capsys.readouterr().out
    assert " the world was a place of great beauty and great danger." in shown
    assert ", 384)" in shown


def test_one_seed_gives_different_prompts_noise_of_their_own(llm):
    """At this temperature the prompt hardly moves the odds, so equal noise would give equal texts."""
    options = {"max_tokens": 20, "temperature": 1e4, "seed": 1, "ignore_eos": True, "return_token_ids": True}
    first, other, again = (choice.token_ids for choice in llm.generate(["a", "b", "a"], **options))
    assert first == again
    assert sum(a == b for a, b in zip(first, other, strict=True)) < 3


def test_the_training_pages_examples_run(capsys):
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.S):
        exec(example, {})
    assert "(2, 50257)\n(4, 50257)\n(7, 4, 768)\n" in capsys.readouterr().out
