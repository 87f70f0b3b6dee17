"""/forward's tasks and their parameters against transformers' own pipelines, on tiny random models."""

import asyncio
import copy
import inspect
import string
from functools import cache
from types import SimpleNamespace

import pytest
import torch
import transformers
from fastapi import FastAPI
from tokenizers.pre_tokenizers import ByteLevel
from transformers.pipelines import SUPPORTED_TASKS, TASK_ALIASES, check_task

from gpt2_serve.api.errors import handle_error
from gpt2_serve.api.huggingface.forward import EXAMPLES, body_of, forward_routes
from gpt2_serve.api.huggingface.forward_parameters import PARAMETERS
from gpt2_serve.errors import ServeError, StartupError
from gpt2_serve.services.hosted.task_names import (
    ALIASES,
    DEFAULT_MODELS,
    REFUSED_TASKS,
    TASKS,
    pipeline_source,
    task_of,
)
from gpt2_serve.services.hosted.tasks import PIPELINES
from gpt2_serve.services.pipeline import Pipeline
from gpt2_serve.settings import Settings
from tests.rig import client_of
from tests.services.hosted.test_task import close_to

CLASSES, TOKENS, ZERO_SHOT = "text-classification", "token-classification", "zero-shot-classification"
MASKS, FEATURES, TABLES = "fill-mask", "feature-extraction", "table-question-answering"
REWARD = "reward"  # a GPT-2 for text classification, with one label and no padding token

CHARACTERS = string.ascii_lowercase + string.digits + ".{}"
VOCABULARY = ["[PAD]", "[EMPTY]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "this", "example", "is", *CHARACTERS]
VOCABULARY += [f"##{character}" for character in CHARACTERS]
LABELS = {TOKENS: ["O", "B-PER", "I-PER"], ZERO_SHOT: ["contradiction", "neutral", "entailment"]}
TEXTS = ["a red fox", "an old cat", "one"]
LONG = "the quick brown fox jumps over 12 lazy dogs " * 2
PAIR = {"text": "a red fox", "text_pair": "an old cat"}
COLUMNS = {"name": ["ada", "tom"], "age": ["36", "7"]}
TABLE = {"table": COLUMNS, "query": "who"}
LARGE_TABLE = {"table": {"name": ["a", "b"] * 20}, "query": "who"}


def save_model(name, folder):
    """The model reads 32 tokens."""
    torch.manual_seed(0)
    folder.mkdir()
    if name == REWARD:
        symbols = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
        tokenizer = transformers.GPT2Tokenizer({symbol: i for i, symbol in enumerate(symbols)}, [])
        kind, options = "gpt2", {"num_labels": 1, "bos_token_id": 0, "eos_token_id": 0}
    elif name == TABLES:
        (folder / "vocab.txt").write_text("\n".join(VOCABULARY))
        tokenizer = transformers.TapasTokenizer(str(folder / "vocab.txt"))
        kind, options = (
            "tapas",
            {"type_vocab_sizes": [3, 8, 256, 2, 256, 256, 10], "num_aggregation_labels": 2},
        )
        options |= {"aggregation_labels": {0: "NONE", 1: "SUM"}, "no_aggregation_label_index": 0}
    else:
        tokenizer = transformers.BertTokenizer({token: i for i, token in enumerate(VOCABULARY)})
        labels = LABELS.get(name, ["bad", "fair", "good"])
        kind = "bert"
        options = {"id2label": dict(enumerate(labels)), "label2id": {x: i for i, x in enumerate(labels)}}
    tokenizer.model_max_length = 32
    tokenizer.save_pretrained(folder)
    options |= {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 32}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=len(tokenizer), max_position_embeddings=32, initializer_range=0.3, **options
    )
    check_task(CLASSES if name == REWARD else name)[1]["pt"][0].from_config(config).save_pretrained(folder)


class Served:
    def __init__(self, name, folder):
        save_model(name, folder)
        settings = Settings(task=CLASSES if name == REWARD else name, pipeline_model=str(folder))
        self.oracle = transformers.pipeline(settings.task, str(folder), device="cpu")
        self.service = Pipeline(settings, batcher=self._batch)
        self.app = FastAPI(exception_handlers={ServeError: handle_error})
        self.app.include_router(forward_routes(SimpleNamespace(settings=settings), self.service))
        self._together, self._waiting = 1, []

    async def _batch(self, chunk):
        """Stands in for `@serve.batch`, and waits for a chunk of each request."""
        self._waiting.append((chunk, answer := asyncio.Future()))
        if len(self._waiting) == self._together:
            (chunks, answers), self._waiting = zip(*self._waiting, strict=True), []
            for each, results in zip(answers, await self.service.runner.run_batch(chunks), strict=True):
                each.set_result(results)
        return await answer

    def replies(self, *bodies):
        """Sends requests that share one batch."""

        async def send():
            async with client_of(self.app) as http:
                return await asyncio.gather(*(http.post("/forward", json=body) for body in bodies))

        self._together = len(bodies)
        return asyncio.run(send())

    def reply(self, inputs, parameters):
        return self.replies({"inputs": inputs, "parameters": parameters})[0]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder, started = tmp_path_factory.mktemp("tasks"), []

    @cache
    def start(name):
        started.append(Served(name, folder / name))
        return started[-1]

    yield start
    for each in started:
        each.service.close()


CASES = {
    CLASSES: [
        *((given, {"top_k": k}) for given in (TEXTS, TEXTS[0], PAIR) for k in (None, 1, 2)),
        (TEXTS, {"function_to_apply": "none", "add_special_tokens": False}),
        (TEXTS[:1], {"function_to_apply": "SIGMOID", "top_k": None}),
        ([LONG, PAIR], {"truncation": True, "padding": True}),
        (LONG, {"max_length": 6}),
        (PAIR, {"truncation": "only_second", "max_length": 12}),
    ],
    REWARD: [(TEXTS, {}), (PAIR, {"function_to_apply": "none"}), (LONG, {"truncation": True, "top_k": None})],
    TOKENS: [
        *((TEXTS, {"aggregation_strategy": way}) for way in ("none", "simple", "first", "average", "max")),
        (TEXTS[0], {"ignore_labels": []}),
        (TEXTS[:1], {"ignore_labels": ["B-PER"]}),
        ([LONG, "one"], {"stride": 5, "aggregation_strategy": "simple"}),
        (LONG, {"stride": 0}),
        (["a", "red", "fox"], {"is_split_into_words": True}),
        ([["a", "fox"], ["one"]], {"is_split_into_words": True, "delimiter": "--", "ignore_labels": []}),
    ],
    ZERO_SHOT: [
        (TEXTS[0], {"candidate_labels": ["cat", "dog", "bird"]}),
        (TEXTS, {"candidate_labels": "cat, dog,", "multi_label": True}),
        (TEXTS[:1], {"candidate_labels": ["{0.x}"], "hypothesis_template": "{{a}} {0}"}),
        (LONG, {"candidate_labels": ["cat", "bird"], "truncation": True}),
    ],
    MASKS: [
        ("a [MASK] fox", {"top_k": 2}),
        (["a [MASK] fox", "[MASK] or [MASK]"], {"top_k": 7}),
        (["a [MASK] fox"], {"targets": ["b", "example", "cat", "c"]}),
        ("a [MASK] fox", {"targets": "b"}),
        (f"[MASK] {LONG}", {"tokenizer_kwargs": {"truncation": True}, "top_k": 1}),
    ],
    FEATURES: [
        (LONG, {"truncation": True}),
        (TEXTS, {"tokenize_kwargs": {"max_length": 4, "add_special_tokens": False}}),
        (TEXTS[:1], {"truncation": True, "tokenize_kwargs": {"max_length": 4}}),
    ],
    TABLES: [
        *((given, {}) for given in (TABLE, [TABLE], [TABLE, TABLE | {"query": "how old"}])),
        ({"table": [{"name": "ada", "age": ""}], "query": ["who", "how old"]}, {}),
        (TABLE | {"query": ["who", "how old"]}, {"sequential": True}),
        (LARGE_TABLE, {"truncation": "drop_rows_to_fit"}),
    ],
}


@pytest.mark.parametrize("name", CASES)
def test_parameters_give_the_pipelines_results_with_the_same_bits_beside_other_parameters(served, name):
    server = served(name)
    runner, alone = server.service.runner, []
    for inputs, parameters in CASES[name]:
        alone.append(server.reply(inputs, parameters).json())
        expected = server.oracle(copy.deepcopy(inputs), **copy.deepcopy(parameters))
        assert alone[-1] == {"output": close_to(expected)}, parameters

    passes, bodies = runner.num_passes, [{"inputs": x, "parameters": y} for x, y in CASES[name]]
    assert [reply.json() for reply in server.replies(*bodies)] == alone
    if name in (CLASSES, TOKENS, MASKS):
        assert runner.num_passes - passes < passes


def test_a_reward_model_gives_its_logit_even_where_rows_would_be_batched(served, monkeypatch):
    server = served(REWARD)
    model, tokenizer = server.oracle.model, server.oracle.tokenizer
    assert (model.config.pad_token_id, tokenizer.pad_token) == (None, None)
    texts, raw = ["good", "poor"], {"function_to_apply": "none", "batch_size": 8, "padding": True}
    logits = [model(**tokenizer(text, return_tensors="pt")).logits.item() for text in texts]
    expected = {"output": close_to([{"label": "LABEL_0", "score": logit} for logit in logits])}
    assert server.reply(texts, raw).json() == expected
    monkeypatch.setattr(asyncio.run(server.service.runner.model()), "can_batch", True)
    assert server.reply(texts, raw).json() == expected


def test_a_row_that_fails_in_a_shared_pass_fails_only_its_request(served):
    server = served(CLASSES)
    table = asyncio.run(server.service.runner.model())._model.get_input_embeddings().weight
    table.data[VOCABULARY.index("{")] = float("nan")
    good, bad = server.replies({"inputs": "a"}, {"inputs": ["b", "{"]})
    assert good.json() == server.reply("a", {}).json()
    assert (bad.status_code, "failed on inputs[1]" in bad.text) == (400, True)


def labelled(**parameters):
    return {"candidate_labels": ["a"]} | parameters


REFUSALS = [
    (
        CLASSES,
        "a",
        {"top_k": 0, "return_all_scores": True, "padding": "max_length"},
        ["top_k s", "null", "padding"],
    ),
    (CLASSES, "a", {"max_length": 5, "truncation": False}, ["max_length should go with truncation"]),
    (CLASSES, "a", {"max_length": 2}, ["the 2 special tokens"]),
    (CLASSES, PAIR, {"max_length": 3}, ["the 3 special tokens"]),
    (CLASSES, LONG, {"max_length": 40}, ["reads 32 tokens, but inputs[0] has 40"]),
    (CLASSES, LONG, {"truncation": "only_second"}, ["inputs[0]"]),
    (REWARD, ["a", ""], {}, ["inputs[1] has no tokens"]),
    (TOKENS, LONG, {}, ["Set stride"]),
    (TOKENS, LONG, {"stride": 30}, ["stride is 30, and the limit is 29"]),
    (TOKENS, "a " * 40_000, {"stride": 29}, ["values in the reply is 1279072"]),
    (TOKENS, "a", {"stride": 1, "aggregation_strategy": "none", "delimiter": "-"}, ["stride", "delimiter"]),
    (TOKENS, "a", {"is_split_into_words": True}, ["a list of words"]),
    (TOKENS, [["a"]], {}, ["is_split_into_words"]),
    (ZERO_SHOT, "a", None, ["parameters.candidate_labels' is required"]),
    (ZERO_SHOT, "a", {"candidate_labels": " , "}, ["1 to 1000 entries, and not 0"]),
    (ZERO_SHOT, "a", {"candidate_labels": ["a", LONG]}, ["candidate_labels[1]"]),
    (ZERO_SHOT, ["a"] * 66, {"candidate_labels": ["a"] * 1000}, ["is 66000, and the limit is 65536"]),
    (ZERO_SHOT, "a " * 3000, {"candidate_labels": ["a"] * 1000, "truncation": True}, ["tokens to compute"]),
    (ZERO_SHOT, LONG, labelled(), ["Set truncation"]),
    (ZERO_SHOT, ["a", ""], labelled(), ["inputs[1] is empty"]),
    *(
        (ZERO_SHOT, "a", labelled(hypothesis_template=template), ["hypothesis_template should have one {}"])
        for template in ("none", "{} {}", "{0.__class__}", "{0[0]}", "{:>999999999}", "{!r}", "{label}", "{")
    ),
    (MASKS, "[MASK]", {"top_k": 999, "tokenizer_kwargs": {"max_length": 1}}, ["top_k is 999", "max_length"]),
    (MASKS, "[MASK]", {"targets": ["a", " "]}, ["targets has ' '"]),
    (MASKS, "[MASK]", {"truncation": True}, ["tokenizer_kwargs"]),
    (MASKS, ["[MASK]" * 30] * 20, {"top_k": 80}, ["values in the reply"]),
    (MASKS, f"{LONG} [MASK]", {"tokenizer_kwargs": {"truncation": True}}, ["No mask_token"]),
    (FEATURES, "a", {"truncation": True, "tokenize_kwargs": {"truncation": False}}, ["should agree"]),
    (FEATURES, PAIR, {"return_tensors": True}, ["for the task feature-extraction", "return_tensors"]),
    (TABLES, LARGE_TABLE, {}, ["reads 32 tokens", "Set truncation"]),
    (TABLES, TABLE | {"table": {"a": ["1"], "b": []}}, {}, ["equally long columns"]),
    (TABLES, TABLE | {"table": {"a": [1]}}, {}, ["every cell must be a text"]),
    (TABLES, TABLE | {"table": {"a": [""] * 4097}}, {}, ["at most 4096 cells"]),
    (TABLES, TABLE | {"table": {name: ["a"] for name in "abcdefgh"}}, {}, ["at most 7 columns"]),
    (TABLES, TABLE | {"query": ["a"] * 33}, {}, ["at most 32 queries"]),
]


@pytest.mark.parametrize(("name", "inputs", "parameters", "named"), REFUSALS, ids=[x[3][0] for x in REFUSALS])
def test_bad_input_is_refused_by_name(served, name, inputs, parameters, named):
    reply = served(name).reply(inputs, parameters)
    assert reply.status_code == 400
    message = reply.json()["error"]["message"]
    assert all(words in message for words in named), message


def test_a_request_may_name_only_the_pipelines_model(served):
    for model, status in ((REWARD, 200), ("gpt2", 404)):
        assert served(REWARD).replies({"inputs": "a", "model": model})[0].status_code == status


def test_each_of_transformers_tasks_is_served_or_refused_for_a_reason():
    theirs = {*SUPPORTED_TASKS, *TASK_ALIASES}
    removed = {task for task, reason in REFUSED_TASKS.items() if "no longer" in reason}
    assert theirs == {*TASKS, *ALIASES, *REFUSED_TASKS} - removed
    of_text = {task for task, about in SUPPORTED_TASKS.items() if about["type"] == "text"}
    assert of_text - {"text-to-audio"} == set(TASKS)
    assert ALIASES.items() <= TASK_ALIASES.items()
    assert DEFAULT_MODELS.keys() == PIPELINES.keys() == PARAMETERS.keys()


@pytest.mark.parametrize("task", DEFAULT_MODELS)
def test_a_task_has_transformers_default_model_and_answers_for_each_of_its_parameters(served, task):
    assert pipeline_source(Settings(task=task)) == SUPPORTED_TASKS[task]["default"]["model"]
    assert pipeline_source(Settings(task=task, pipeline_model="a/b")) == ("a/b", None)
    theirs = inspect.signature(served(task).oracle._sanitize_parameters).parameters.values()
    named = {each.name for each in theirs if each.kind != each.VAR_KEYWORD}
    assert named <= {*PARAMETERS[task].model_fields, *PARAMETERS[task].field_advice}
    assert "parameters" in str(served(task).app.openapi()["paths"]["/forward"])
    assert all(body_of(task).model_validate(example).inputs for example in EXAMPLES[task].values())


@pytest.mark.parametrize(
    ("task", "reason"),
    [
        ("summarization", "no longer has"),
        ("translation_en_to_fr", "no longer has"),
        ("document-question-answering", "paths and URLs"),
        ("text-to-speech", "makes audio"),
        ("sentiment", "is not one"),
    ],
)
def test_another_task_stops_the_start_and_says_why(task, reason):
    with pytest.raises(StartupError, match=f"{reason}.*zero-shot-classification"):
        task_of(Settings(task=task))
