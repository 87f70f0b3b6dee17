"""GET / and POST /forward with the default task, which runs on the generator."""

import pytest
from transformers import GenerationConfig, TextGenerationPipeline

from gpt2_serve.api.huggingface.forward import PIPELINE_PARAMS


def test_the_root_has_the_models_config(http):
    infos = http.get("/").json()["infos"]
    assert (infos["model_type"], infos["n_layer"]) == ("gpt2", 12)


def test_the_defaults_are_the_pipelines():
    theirs, sampling = TextGenerationPipeline._default_generation_config, PIPELINE_PARAMS
    assert (PIPELINE_PARAMS.max_tokens, sampling.temperature) == (theirs.max_new_tokens, theirs.temperature)
    assert sampling.top_k == GenerationConfig._get_default_generation_params()["top_k"]


def test_a_text_is_continued_in_the_pipelines_shape_up_to_the_end_of_the_context(http):
    text = " 1 2" * 510
    ((key, generated),) = http.post("/forward", json={"inputs": text}).json()["output"][0].items()
    assert (key, generated[: len(text)]) == ("generated_text", text)
    assert 0 < len(generated.split()) - 1020 <= 4


@pytest.mark.tiny
@pytest.mark.parametrize("inputs", ["", [], {}])
def test_empty_inputs_give_an_empty_output(http, inputs):
    assert http.post("/forward", json={"inputs": inputs}).json() == {"output": []}


@pytest.mark.tiny
@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({}, "inputs"),
        ({"inputs": 0}, "inputs"),
        ({"inputs": [["a"]]}, "inputs"),
        ({"inputs": {"text": "a"}}, "text-generation"),
        ({"inputs": "a", "parameters": {"top_k": 1}}, "parameters"),
        ({"inputs": ["a"] * 2049}, "2049, and the limit is 2048"),
        ({"inputs": ["a", " a" * 1024]}, "inputs[1] has 1024"),
    ],
)
def test_bad_input_is_refused_by_name(http, body, named):
    reply = http.post("/forward", json=body)
    assert reply.status_code == 400
    assert named in reply.json()["error"]["message"]
