"""The pipelines against transformers' own, on real models."""

import asyncio
import json
from contextlib import closing

import pytest
import transformers

from gpt2_serve.api.huggingface.forward import shaped
from gpt2_serve.errors import ContextLengthExceeded, InvalidRequest, ModelUnavailable
from gpt2_serve.messages import PipelineRequest
from gpt2_serve.services.pipeline import Pipeline
from gpt2_serve.settings import Settings
from tests.services.hosted.encoders import BERT, MINILM

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NER = "dslim/bert-base-NER"
PAIR = {"text": "I liked it.", "text_pair": "I did not."}
CASES = {
    "text-classification": (SENTIMENT, ["I liked it.", "I hated it.", "", PAIR, PAIR | {"text_pair": ""}]),
    "token-classification": (NER, ["Ada lives in Paris.", "Tom works in Berlin.", "nothing", ""]),
    "fill-mask": (BERT, ["Paris is a [MASK].", "[MASK] is a [MASK].", "The sky was very [MASK] then."]),
    "feature-extraction": (MINILM, ["red fox", "old dog", "one"]),
}


def run(service, inputs):
    """Returns the inputs' results, and the number of passes that they took."""
    before = service.runner.num_passes
    return asyncio.run(service.run(PipelineRequest(tuple(inputs)))), service.runner.num_passes - before


def close_to(expected):
    """The same structure, with NumPy's numbers as Python's, and a tolerance on those with a fraction."""
    if isinstance(expected, dict):
        return {key: close_to(value) for key, value in expected.items()}
    if isinstance(expected, list | tuple):
        return [close_to(value) for value in expected]
    expected = expected.item() if hasattr(expected, "item") else expected
    return pytest.approx(expected, abs=2e-5) if isinstance(expected, float) else expected


@pytest.mark.parametrize("name", CASES)
def test_a_task_gives_what_the_pipeline_gives_with_the_same_bits_in_a_batch(name, request):
    model, inputs = CASES[name]
    service = Pipeline(Settings(task=name, pipeline_model=model))
    request.addfinalizer(service.close)
    oracle = transformers.pipeline(name, model, device="cpu")
    together, passes = run(service, inputs)
    assert passes < len(inputs)
    assert together == [run(service, [one])[0][0] for one in inputs]
    for given in (inputs, inputs[:1], inputs[0], inputs[-1]):
        results, _ = run(service, given if isinstance(given, list) else [given])
        assert json.loads(json.dumps(shaped(name, given, {}, results))) == close_to(oracle(given))

    task = asyncio.run(service.runner.model())
    task.max_padding = 100  # as on a GPU
    assert run(service, inputs) == (close_to(together), 1)

    assert task.config["model_type"] == oracle.model.config.model_type
    with pytest.raises(ContextLengthExceeded, match=r"reads 512 tokens, but inputs\[1\] has 513"):
        run(service, [inputs[0], "a " * 511])
    if name == "fill-mask":
        with pytest.raises(InvalidRequest, match=r"inputs\[1\] has no \[MASK\]"):
            run(service, [inputs[0], "http://127.0.0.1/only-a-text"])


def test_a_model_with_no_head_for_the_task_is_refused():
    with (
        closing(Pipeline(Settings(task="text-classification", pipeline_model=MINILM))) as service,
        pytest.raises(ModelUnavailable, match=r"all-MiniLM-L6-v2.*classifier\.bias, which would be random"),
    ):
        asyncio.run(service.config())
