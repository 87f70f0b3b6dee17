"""`Generate`, `Score` and `Embed`, called as Ray Data calls them, with no cluster."""

import dataclasses
import datetime
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from ray.data.block import BlockAccessor

from gpt2_serve import LLM, InvalidRequest, ServeError, StartupError
from gpt2_serve.data import Embed, Generate, Score
from tests.services.hosted.encoders import save_tiny_encoder

TEXTS = ["The cat sat.", "é🙂 hi", "Once upon a time, there was"]
LONG = "a " * 300
FORMATS = ["numpy", "pandas", "pyarrow"]


def run(stage, table, batch_format="pyarrow"):
    """Converts a block to a batch and the result back, as Ray Data does."""
    return BlockAccessor.batch_to_block(stage(BlockAccessor.for_block(table).to_batch_format(batch_format)))


def texts(*values):
    return pa.table({"text": pa.array(values, pa.string())})


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_tiny_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def stages(tiny_folder, encoder):
    options = {"threads": 1, "device": "cpu"}
    return {
        "generate": Generate(tiny_folder, max_tokens=4, seed=7, n=2, logprobs=1, **options),
        "score": Score(model=tiny_folder, detail="words", **options),
        "embed": Embed(model=encoder, pooling="mean", **options),
    }


@pytest.mark.parametrize("batch_format", FORMATS)
@pytest.mark.parametrize("name", ["generate", "score", "embed"])
def test_the_schema_is_the_same_whichever_rows_fail(stages, name, batch_format):
    def added(table):
        return list(run(stages[name], table, batch_format).schema)[1:]

    whole = list(run(stages[name], texts(*TEXTS)).schema)[1:]
    assert "null" not in str(whole)
    for table in (texts(*TEXTS), texts(None, "a"), texts("", None), texts()):
        assert added(table) == whole


@pytest.mark.parametrize("batch_format", FORMATS)
def test_other_columns_keep_their_types_and_values(stages, batch_format):
    table = pa.table(
        {
            "Prompt": ["a", None],
            "id": pa.array([1, 2], pa.int16()),
            "when": [datetime.datetime(2020, 1, 2), datetime.datetime(2021, 3, 4)],
            "meta": [{"a": 1}, {"a": 2}],
            "Error": ["mine", "also mine"],
            "logprob": [0.5, 0.25],
        }
    )
    scored, generated = (run(stages[name], table, batch_format) for name in ("score", "generate"))
    assert scored.select(table.column_names).equals(table)
    assert generated.select(table.column_names).equals(table.take([0, 0, 1]))
    added = ["num_tokens", "logprob_2", "mean_nll", "perplexity", "tokens", "words", "error_2"]
    assert scored.column_names == table.column_names + added
    assert generated.column_names[6:] == ["choice", "completion", "finish_reason", "logprobs", "error_2"]
    assert generated["choice"].to_pylist() == [0, 1, None]


def test_scores_have_the_llms_bits(stages, llm):
    expected = [dataclasses.asdict(score) | {"error": None} for score in llm.score(TEXTS, detail="words")]
    assert run(stages["score"], texts(*TEXTS)).drop_columns("text").to_pylist() == expected


def test_each_row_is_scored_after_its_own_context(tiny_folder, llm):
    stage = Score(tiny_folder, column="target", context_column="before", threads=1)
    scored = stage({"target": [" sat", " sat", " sat"], "before": ["The cat", None, 7]})
    expected = llm.score([" sat", " sat"], context=["The cat", ""])
    assert list(scored)[2:] == ["num_tokens", "logprob", "mean_nll", "perplexity", "error"]
    assert scored["logprob"].to_pylist() == [expected[0].logprob, expected[1].logprob, None]
    assert scored["error"][2].as_py() == "The context should be a string, but is 7."


@pytest.mark.parametrize("batch_format", FORMATS)
def test_a_list_is_token_ids_and_a_bad_one_fails_alone(stages, llm, batch_format):
    good, bad = [[464, 3807], [13]], [None, [], [1, None], [-1]]
    for cells in (good + bad, good[:1]):  # NumPy holds lists of one length as a matrix
        scored = run(stages["score"], pa.table({"text": cells}), batch_format)
        expected = [score.logprob for score in llm.score(good)] + [None] * len(bad)
        assert scored["logprob"].to_pylist() == expected[: len(cells)]
    generated = run(stages["generate"], pa.table({"text": good}), batch_format)["completion"].to_pylist()
    assert generated[:2] == [choice.text for choice in llm.generate(good[0], max_tokens=4, seed=7, n=2)]


def test_a_tokenizers_matrix_is_scored_without_its_padding(tiny_folder, llm):
    options = {"temperature": 2, "layer": 1}
    stage = Score(tiny_folder, column="input_ids", threads=1, **options)
    batch = {"input_ids": np.array([[0, 13], [464, 3807]]), "attention_mask": np.array([[0, 1], [1, 1]])}
    expected = [score.logprob for score in llm.score([[13], [464, 3807]], **options)]
    for batch_format in FORMATS:
        assert (
            run(stage, BlockAccessor.batch_to_block(batch), batch_format)["logprob"].to_pylist() == expected
        )


@pytest.mark.parametrize("options", [{"layer": (0, -1)}, {"layer": "all", "pooling": "none"}])
def test_several_layers_add_an_axis(tiny_folder, llm, options):
    column = run(Embed(tiny_folder, threads=1, **options), pa.table({"text": [[464, 3807], None]}))[
        "embedding"
    ]
    assert column.to_pylist() == [llm.embed([464, 3807], **options)[0].tolist(), None]


def test_a_seeded_row_has_the_llms_text_in_any_batch(stages, llm):
    expected = [choice.text for choice in llm.generate(TEXTS[1], max_tokens=4, seed=7, n=2)]
    assert expected[0] != expected[1]
    for batch in ([TEXTS[1]], TEXTS, [LONG, *TEXTS * 20]):
        rows = run(stages["generate"], texts(*batch)).to_pylist()
        assert [row["completion"] for row in rows if row["text"] == TEXTS[1]][-2:] == expected


@pytest.mark.parametrize("batch_format", FORMATS)
def test_a_column_gives_each_row_its_seed(tiny_folder, llm, batch_format):
    stage = Generate(tiny_folder, seed_column="seed", max_tokens=4, return_token_ids=True, threads=1)
    rows = run(stage, pa.table({"prompt": ["a"] * 3, "seed": [0, 5, None]}), batch_format).to_pylist()
    for row, seed in zip(rows, (0, 5), strict=False):
        (choice,) = llm.generate("a", max_tokens=4, seed=seed, return_token_ids=True)
        assert (row["completion"], row["token_ids"]) == (choice.text, choice.token_ids)
    assert rows[2]["error"] == "The seed is null."


def test_vectors_have_the_llms_bits(stages, tiny_folder, encoder):
    with LLM(tiny_folder, embedding_model=encoder, device="cpu", threads=1) as llm:
        expected = llm.embed(TEXTS, pooling="mean")
    column = run(stages["embed"], texts(*TEXTS))["embedding"]
    assert column.type == pa.list_(pa.float32())
    assert column.to_pylist() == expected.tolist()


@pytest.mark.parametrize("make", [dict, lambda columns: pd.DataFrame(columns, dtype=object)])
@pytest.mark.parametrize("name", ["generate", "score", "embed"])
def test_a_bad_row_fails_alone(stages, name, make):
    bad = {None: "is null", float("nan"): "is null", "": "is empty", 7: "a string", "a\ud800": "surrogate"}
    if name != "score":
        bad[LONG] = "has 30"
    result = stages[name](make({"text": np.array(["a", *bad, "b"], object)}))
    errors = dict(zip(result["text"], pa.array(result["error"]).to_pylist(), strict=True))
    assert (errors.pop("a"), errors.pop("b")) == (None, None)
    for error, reason in zip(errors.values(), bad.values(), strict=True):
        assert reason in error
        assert "[0]" not in error


@pytest.mark.parametrize(
    ("stage", "keywords", "named"),
    [
        (Generate, {"temprature": 0}, "Did you mean temperature"),
        (Generate, {"max_tokens": 10_000}, "max_tokens"),
        (Generate, {"suppress_tokens": [60_000]}, "suppress_tokens"),
        (Generate, {"seed": 1, "seed_column": "id"}, "seed_column"),
        (Generate, {"prompt": "a"}, "column"),
        (Score, {"precision": "int3"}, "precision"),
        (Score, {"stride": 10_000}, "stride"),
        (Score, {"context": ["a"]}, "context_column"),
        (Embed, {"pooling": "sum"}, "pooling"),
    ],
)
def test_a_wrong_option_fails_the_constructor_by_name(tiny_folder, encoder, stage, keywords, named):
    with pytest.raises(ServeError, match=named):
        stage(encoder if stage is Embed else tiny_folder, threads=1, **keywords)


@pytest.mark.parametrize(
    ("columns", "problem"), [(["body"], "has no column named"), (["text", "prompt"], "has both")]
)
def test_a_batch_with_no_clear_text_column_is_refused(stages, columns, problem):
    with pytest.raises(InvalidRequest, match=f"{problem}.*Give column one of its columns: '{columns[0]}'"):
        stages["score"](dict.fromkeys(columns, np.array(["a"])))


def test_an_actor_with_no_gpu_refuses_to_use_one(tiny_folder, monkeypatch):
    monkeypatch.setattr("gpt2_serve.data.stages.actor_settings", lambda: {"threads": 1, "device": "cpu"})
    with pytest.raises(StartupError, match="pass num_gpus"):
        Score(tiny_folder, device="cuda")


def test_importing_imports_no_ray():
    script = "import sys, gpt2_serve.data, gpt2_serve.data.shards; print('ray' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_a_failure_of_the_encoder_fails_the_batch_and_writes_no_nulls(stages, monkeypatch):
    def run_out(*_):
        raise MemoryError

    monkeypatch.setattr("gpt2_serve.services.hosted.encoder.SentenceEncoder.run", run_out)
    with pytest.raises(ServeError, match="too little memory"):
        run(stages["embed"], texts("one", "two"))
