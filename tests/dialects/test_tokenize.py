"""The tokenizer's routes, in each dialect, against transformers' tokenizer."""

import pytest
from transformers import AutoTokenizer

from tests.conftest import GPT2
from tests.prose import PROSE

pytestmark = pytest.mark.tiny

TEXTS = ["", "é🙂 hi , it 's<|endoftext|>\n\n  x", PROSE * 60]


@pytest.fixture(scope="module")
def oracle():
    return AutoTokenizer.from_pretrained(GPT2)


@pytest.mark.parametrize("text", TEXTS, ids=["empty", "odd", "long"])
def test_every_dialect_gives_transformers_tokens(http, oracle, text):
    def post(path, **body):
        return http.post(path, json=body).raise_for_status().json()

    encoded = oracle(text, return_offsets_mapping=True)
    ids, spelt = encoded.input_ids, oracle.tokenize(text)
    assert post("/tokenize", text_input=text) == {"tokens": spelt, "tokens_ids": None}
    assert post("/tokenize", text_input=text, return_ids=True) == {"tokens": spelt, "tokens_ids": ids}
    assert post("/tokenize", prompt=text, model="gpt2", add_special_tokens=False) == {
        "tokens": ids,
        "count": len(ids),
    }
    spans = [
        {"id": i, "text": text[a:b], "start": a, "stop": b}
        for i, (a, b) in zip(ids, encoded.offset_mapping, strict=True)
    ]
    assert post("/tokenize", inputs=text) == spans
    assert post("/tokenize", inputs=text, parameters={"truncate": 2}) == spans[-2:]
    assert post("/detokenize", tokens=ids) == {"prompt": text}
    assert post("/detokenize", tokens_ids=ids, cleanup_tokenization_spaces=False) == {"text": text}


def test_the_old_detokenize_cleans_up_spaces_and_can_skip_special_tokens(http, oracle):
    text = "Well , I do n't ; it 's ' odd ' , we 're told . Is it ? I 'm sure we 've none !"
    body = {"tokens_ids": [*oracle(text).input_ids, 50256]}
    cleaned = oracle.clean_up_tokenization(text)
    assert http.post("/detokenize", json=body).json() == {"text": cleaned + "<|endoftext|>"}
    assert http.post("/detokenize", json=body | {"skip_special_tokens": True}).json() == {"text": cleaned}


def test_tokenizer_info_has_the_special_tokens(http, oracle):
    assert http.get("/tokenizer_info").json() == oracle.special_tokens_map | {"pad_token": None}


@pytest.mark.parametrize(
    ("path", "body", "status", "says"),
    [
        ("/tokenize", {}, 400, "exactly one of these: text_input, prompt, inputs"),
        ("/tokenize", {"prompt": "a", "inputs": "a"}, 400, "exactly one"),
        ("/tokenize", {"text_input": 5}, 400, "text_input should be a valid string"),
        ("/tokenize", {"prompt": "a", "return_ids": True}, 400, "'return_ids' is not supported"),
        ("/tokenize", {"prompt": "a", "model": "bert"}, 404, "'bert' is not served"),
        ("/tokenize", {"inputs": 5}, 400, '"error_type":"validation"'),
        ("/detokenize", {"tokens": [50257]}, 400, "tokens holds token id 50257"),
        ("/detokenize", {"tokens_ids": [-1]}, 400, "tokens_ids holds token id -1"),
        ("/detokenize", {"tokens_ids": [10**30]}, 400, "ids run from 0 to 50256"),
        ("/detokenize", {"tokens_ids": ["a"]}, 400, "valid integer"),
    ],
)
def test_bad_input_is_refused_by_name(http, path, body, status, says):
    reply = http.post(path, json=body)
    assert reply.status_code == status
    assert says in reply.text
