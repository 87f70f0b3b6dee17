"""GET / and POST /forward with the default task, which runs on the generator."""

import pytest
from transformers import GenerationConfig, TextGenerationPipeline, pipeline

from gpt2_serve.api.huggingface.forward_generation import PIPELINE_PARAMS

TEXTS = ["Once upon a time,", "The"]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]


def forward(http, inputs, **parameters):
    reply = http.post("/forward", json={"inputs": inputs, "parameters": parameters})
    assert reply.status_code == 200, reply.text
    return reply.json()["output"]


@pytest.fixture(scope="module")
def oracle(long_folder):
    return pipeline("text-generation", str(long_folder), device="cpu")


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
        ({"inputs": "a", "parameters": []}, "parameters"),
        ({"inputs": ["a", CHAT]}, "inputs"),
        ({"inputs": ["a"] * 2049}, "2049, and the limit is 2048"),
        ({"inputs": ["a", " a" * 1024]}, "inputs[1] has 1024"),
    ],
)
def test_bad_input_is_refused_by_name(http, body, named):
    reply = http.post("/forward", json=body)
    assert reply.status_code == 400
    assert named in reply.json()["error"]["message"]


@pytest.mark.tiny
@pytest.mark.parametrize(
    ("inputs", "parameters"),
    [
        (TEXTS[0], {"max_new_tokens": 4}),
        (TEXTS[:1], {"max_new_tokens": 4, "return_full_text": False, "add_special_tokens": False}),
        (TEXTS, {"max_length": 9, "truncation": True, "no_repeat_ngram_size": 1, "pad_token_id": 50256}),
        (TEXTS, {"max_length": 9, "prefix": "A tale. ", "repetition_penalty": 1.5}),
        (TEXTS, {"max_length": 2, "truncation": True, "max_new_tokens": 3}),
        (TEXTS, {"max_new_tokens": 3, "num_beams": 3, "num_return_sequences": 2}),
        pytest.param("a b c" * 400, {"max_new_tokens": 2, "handle_long_generation": "hole"}, id="hole"),
    ],
)
def test_greedy_results_are_the_pipelines(http, oracle, inputs, parameters):
    parameters = parameters | {"do_sample": False}
    assert forward(http, inputs, **parameters) == oracle(inputs, **parameters)


@pytest.mark.tiny
def test_a_text_ends_with_the_whole_token_that_stopped_it(http, oracle):
    greedy = {"max_new_tokens": 6, "do_sample": False, "no_repeat_ngram_size": 1}
    ids = oracle("The", return_tensors=True, **greedy)[0]["generated_token_ids"]
    two, three = (oracle.tokenizer.decode(ids[:length]) for length in (2, 3))
    assert len(three) - len(two) > 1
    for stop in ({"stop_sequence": three[len(two) - 1 : -1]}, {"eos_token_id": ids[2]}):
        assert forward(http, "The", **greedy, **stop) == [{"generated_text": three}]
        assert oracle("The", **greedy, **stop) == [{"generated_text": three}]


@pytest.mark.tiny
def test_a_seed_repeats_a_texts_samples_whatever_its_neighbours(http):
    sampling = {"max_new_tokens": 4, "seed": 7, "num_return_sequences": 200, "top_p": 0.9, "temperature": 1}
    first, second = forward(http, TEXTS, **sampling)  # more than one completion holds
    assert len({record["generated_text"] for record in first}) > 100
    assert len(second) == 200
    assert second[:2] == forward(http, TEXTS[1], **sampling | {"num_return_sequences": 2})


@pytest.mark.tiny
def test_a_chat_gains_the_reply_that_the_chat_route_gives(http):
    greedy = {"max_new_tokens": 3, "do_sample": False}
    choice = http.post("/v1/chat/completions", json={"messages": CHAT, **greedy}).json()["choices"][0]
    text = choice["message"]["content"]
    assert forward(http, CHAT, **greedy) == [
        {"generated_text": [*CHAT, {"role": "assistant", "content": text}]}
    ]
    assert forward(http, [CHAT, CHAT], return_full_text=False, **greedy) == [[{"generated_text": text}]] * 2

    long = [{"role": "user", "content": " a" * 1024}, *CHAT]
    assert "chat 0 leaves too few" in http.post("/forward", json={"inputs": long}).json()["error"]["message"]
    cut = forward(http, long, handle_long_generation="hole", return_full_text=False, **greedy)
    assert cut == [{"generated_text": text}]


@pytest.mark.tiny
@pytest.mark.parametrize(
    ("inputs", "parameters", "named"),
    [
        (
            "a",
            {"max_tokens": 1, "top_p": 2, "stop_sequence": 1},
            ["Use max_new_tokens", "top_p", "stop_sequence"],
        ),
        ("a", {"stop_sequence": "a", "stop_strings": "b"}, ["stop_strings should agree with stop_sequence"]),
        ("a", {"max_new_tokens": 1024}, ["max_new_tokens is 1024", "Lower it"]),
        ("a", {"max_new_tokens": 2, "max_length": 9}, ["max_length (9) and max_new_tokens (2) disagree"]),
        ("a b", {"max_length": 2}, ["max_length (2) counts the prompt"]),
        (
            "a",
            {"num_beams": 2, "num_return_sequences": 3, "do_sample": True},
            ["do_sample", "sequences is 3"],
        ),
        ("a", {"num_return_sequences": 257, "num_beams": 65}, ["sequences is 257", "num_beams is 65"]),
        (["a" * 70000], {"num_return_sequences": 128, "handle_long_generation": "hole"}, ["is 8960000"]),
        ([{"role": "user", "content": "a" * 70000}], {"num_return_sequences": 128}, ["return_full_text"]),
        (["a"] * 2000, {"prefix": "a" * 5000}, ["the prefix's length is 10000000"]),
        (
            [*CHAT, {"role": "assistant", "content": "Hi"}],
            {"prefix": "a"},
            ["prefix", "continue_final_message"],
        ),
    ],
)
def test_bad_parameters_are_refused_together_by_the_pipelines_names(http, inputs, parameters, named):
    reply = http.post("/forward", json={"inputs": inputs, "parameters": parameters})
    assert reply.status_code == 400
    assert [words for words in named if words not in reply.json()["error"]["message"]] == []


@pytest.mark.tiny
@pytest.mark.parametrize(("model", "status"), [("gpt2", 200), ("openai-community/gpt2", 200), ("other", 404)])
def test_a_request_may_name_the_model(http, model, status):
    assert http.get("/", params={"model": model}).status_code == status
    assert http.post("/forward", json={"inputs": [], "model": model}).status_code == status
