"""/embed and /v1/embeddings, with the default embedding model."""

import uuid

import numpy as np
import openai
import pytest
from sentence_transformers import SentenceTransformer

from tests.services.hosted.encoders import MINILM, TEXTS

pytestmark = pytest.mark.tiny  # the generator, which these do not use


def fresh():
    return f"never seen {uuid.uuid4().int}"


def test_both_routes_give_what_sentence_transformers_gives(http, client):
    oracle = SentenceTransformer(MINILM, device="cpu")
    vectors = http.post("/embed", json={"inputs": TEXTS}).json()
    np.testing.assert_allclose(vectors, oracle.encode(TEXTS), atol=1e-6)
    assert http.post("/embed", json={"inputs": TEXTS[0]}).json() == vectors[:1]

    for options in ({}, {"encoding_format": "float", "dimensions": 384, "user": "u"}):  # base64 by default
        reply = client.embeddings.create(model="all-MiniLM-L6-v2", input=TEXTS, **options)
        assert [(entry.index, entry.embedding) for entry in reply.data] == list(enumerate(vectors))
        assert (reply.object, reply.model) == ("list", MINILM)
        tokens = sum(map(len, oracle.tokenizer(TEXTS).input_ids))
        assert reply.usage.prompt_tokens == reply.usage.total_tokens == tokens


def test_vectors_come_with_the_fingerprint_of_the_model_that_made_them(http):
    def sent(path, **body):  # computed, and then from the cache
        return {http.post(path, json=body).headers["X-System-Fingerprint"] for _ in range(2)}

    card = http.get("/v1/models/all-MiniLM-L6-v2?load=true").json()
    assert (card["status"], card["type"], card["max_model_len"]) == ("loaded", "embedding", 256)
    assert (
        sent("/embed", inputs=fresh())
        == sent("/v1/embeddings", input=fresh())
        == {card["system_fingerprint"]}
    )
    gpt2 = http.get("/health").json()["system_fingerprint"]
    for pooling in ("mean", "none"):
        assert sent("/embed", inputs=fresh(), layer=1, pooling=pooling) == {gpt2}


def test_only_misses_are_computed_and_repeats_once(server, http):
    a, b, c = fresh(), fresh(), fresh()
    first = http.post("/embed", json={"inputs": [a, b]})
    before = server.embedder.runner.num_rows
    second = http.post("/embed", json={"inputs": [c, b, c, a]})
    third = http.post("/v1/embeddings", json={"input": [b, c], "truncate": True})
    assert server.embedder.runner.num_rows == before + 1
    assert [reply.headers["X-Cache"] for reply in (first, second, third)] == ["MISS", "MISS", "HIT"]
    (of_a, of_b), of_c = first.json(), second.json()[0]
    assert second.json() == [of_c, of_b, of_c, of_a]
    assert of_c not in (of_a, of_b)


def test_each_option_has_its_own_entry(http):
    text = fresh()
    options = [{}, {"normalize": False}, {"pooling": "cls"}, {"pooling": "pooler"}]
    vectors = [http.post("/embed", json={"inputs": text} | option).json()[0] for option in options]
    assert len(set(map(tuple, vectors))) == 4
    assert [abs(np.linalg.norm(vector) - 1) < 1e-6 for vector in vectors] == [True, False, True, True]
    assert http.post("/embed", json={"inputs": text, "pooling": "mean"}).headers["X-Cache"] == "HIT"


def test_too_long_a_text_is_refused_unless_truncated_even_once_it_is_cached(http):
    body = {"inputs": ["short", "a " * 300 + fresh()]}
    refused = http.post("/embed", json=body)
    cut = http.post("/embed", json=body | {"truncate": True})
    assert cut.json()[1] == http.post("/embed", json={"inputs": "a " * 254}).json()[0]
    assert refused.status_code == 400
    assert "reads 256 tokens, but inputs[1] has 3" in refused.json()["error"]["message"]
    assert http.post("/embed", json=body).json() == refused.json()


@pytest.mark.parametrize(
    ("route", "body", "named"),
    [
        ("/embed", {}, "inputs"),
        ("/embed", {"inputs": []}, "inputs"),
        ("/embed", {"inputs": ["a", 1]}, "inputs"),
        ("/embed", {"inputs": "a", "pooling": "max"}, "pooling"),
        ("/embed", {"inputs": "a", "prompt_name": "query"}, "prompt_name"),
        ("/embed", {"inputs": ["a"] * 2049}, "2049, and the limit is 2048"),
        ("/v1/embeddings", {"input": [1, 2]}, "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": [[1, 2], [3]]}, "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": [[]]}, "input"),
        ("/v1/embeddings", {"input": "a", "dimensions": 64}, "dimensions is 64"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
    ],
)
def test_bad_input_is_refused_by_name(http, route, body, named):
    reply = http.post(route, json=body)
    assert reply.status_code == 400
    assert named in reply.json()["error"]["message"]


def test_another_model_is_not_found(client):
    with pytest.raises(openai.NotFoundError, match=MINILM):
        client.embeddings.create(model="gpt2", input="a")


def test_truncation_direction_chooses_the_side_that_is_cut(http):
    def embed(text, **options):
        return http.post("/embed", json={"inputs": text, "truncate": True} | options).json()[0]

    start = embed("A cat sat on the mat.", truncation_direction="Right")[:2]
    assert start == pytest.approx([0.120813, -0.023536], abs=1e-5)
    text = "cat " + "a " * 253 + "dog"
    assert embed(text, truncation_direction="right") == embed(text) == embed(text.removesuffix("dog"))
    assert embed(text, truncation_direction="Left") == embed(text.removeprefix("cat")) != embed(text)
