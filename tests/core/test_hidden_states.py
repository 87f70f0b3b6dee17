"""/embed with a GPT-2, on a tiny model with 2 layers, a width of 12 and a context of 256."""

import asyncio
from contextlib import closing

import numpy as np
import pytest
from starlette.testclient import TestClient
from transformers import AutoTokenizer, GPT2LMHeadModel

from gpt2_serve.cluster import resume
from gpt2_serve.core import per_text
from gpt2_serve.core.requests import EmbedBody
from gpt2_serve.core.runtime import Runtime
from gpt2_serve.errors import ReplicaLost, ServeError
from gpt2_serve.messages import StatesQuery
from gpt2_serve.models.catalog import Catalog
from gpt2_serve.services.generator.generator import Generator
from gpt2_serve.settings import load_settings
from tests.models import oracle_states, relative_error
from tests.prose import PROSE
from tests.rig import app_of

TEXTS = ["A", "é🙂 hi<|endoftext|>", PROSE[:400], "A"]


class Recording(Generator):
    def __init__(self, pool):
        super().__init__(pool)
        self.queries = []

    async def hidden_states(self, query):
        self.queries.append(query)
        return await super().hidden_states(query)


@pytest.fixture(scope="module")
def generator(tiny_pool):
    return Recording(tiny_pool)


@pytest.fixture(scope="module")
def post(tiny_pool, generator):
    """The embedding model cannot be loaded, so no test here passes by using it."""
    limits = {"max_texts": 600, "max_computed_tokens": 2000, "max_hidden_values": 6000}
    settings = load_settings(limits | {"embedding_model": "/none/encoder"})
    with TestClient(app_of(settings, tiny_pool, generator)) as client:
        yield lambda path="/embed", **body: client.post(path, json={"model": "gpt2"} | body)


@pytest.fixture(scope="module")
def expected(tiny_folder):
    model, tokenizer = (
        GPT2LMHeadModel.from_pretrained(tiny_folder),
        AutoTokenizer.from_pretrained(tiny_folder),
    )
    return lambda text, kept=slice(None): oracle_states(model, tokenizer(text).input_ids[kept])


@pytest.mark.parametrize("layer", [None, 0, 1, 2, -1, -3])
def test_each_layer_and_pooling_is_transformers(post, expected, layer, monkeypatch):
    monkeypatch.setattr(per_text, "PART_TOKENS", 10)
    replies = [post(inputs=TEXTS, layer=layer, pooling=each).json() for each in ("none", "last", "mean")]
    for text, every, last, mean in zip(TEXTS, *replies, strict=True):
        states = expected(text)[-1 if layer is None else layer]
        assert relative_error(every, states) < 1e-4
        assert relative_error(mean, states.mean(axis=0)) < 1e-4
        assert last == every[-1]
    assert post(inputs=TEXTS, layer=layer).json() == replies[2]


def test_a_layer_alone_chooses_the_default_gpt2(post):
    assert post(inputs="a", model=None, layer=-1).json() == post(inputs="a").raise_for_status().json()


def test_the_tokens_are_those_that_tokenize_gives_and_an_empty_text_has_none(post):
    found = post(inputs=["", *TEXTS, ""], pooling="none").json()
    assert list(map(len, found)) == [0, *(len(post("/tokenize", inputs=t).json()) for t in TEXTS), 0]


@pytest.mark.parametrize("pooling", ["none", "mean"])
def test_normalize_scales_each_vector(post, pooling):
    plain, scaled = (np.array(post(inputs="a b", pooling=pooling, normalize=n).json()) for n in (None, True))
    np.testing.assert_allclose(scaled, plain / np.linalg.norm(plain, axis=-1, keepdims=True), rtol=1e-6)


def test_truncation_keeps_either_end_and_each_has_its_own_entry(post, expected):
    first, last = (expected(PROSE * 2, kept)[-1].mean(axis=0) for kept in (slice(256), slice(-256, None)))
    for direction, states in {
        None: first,
        "Left": last,
        "right": first,
        "left": last,
        "Right": first,
    }.items():
        (found,) = post(inputs=PROSE * 2, truncate=True, truncation_direction=direction).json()
        assert relative_error(found, states) < 1e-4


def test_pooled_states_are_cached_by_text_layer_and_pooling(post, generator):
    post(inputs=["one", "two"])
    generator.queries.clear()
    reply = post(inputs=["two", "three", "three"])
    assert (reply.headers["X-Cache"], [len(query.texts) for query in generator.queries]) == ("MISS", [1])
    options = [{"layer": 2}, {"normalize": True}, {"layer": 1}, {"pooling": "last"}, {"pooling": "none"}]
    statuses = [post(inputs="two", **each).headers["X-Cache"] for each in options]
    assert statuses == ["HIT", "HIT", "MISS", "MISS", "BYPASS"]


def test_states_that_are_not_finite_fail_their_request_and_are_not_cached(post, tiny_pool, monkeypatch):
    kernels = tiny_pool.default.engine.kernels
    with monkeypatch.context() as patch:
        patch.setattr(kernels, "read", lambda x, read=kernels.read: read(x) * np.nan)
        assert post(inputs="overflow").json()["error"]["code"] == "generation_failed"
    assert np.isfinite(post(inputs="overflow").json()).all()


def test_a_query_outlives_its_generator(tiny_pool, monkeypatch):
    class Mortal(Recording):
        async def hidden_states(self, query):
            found = await super().hidden_states(query)
            if len(self.queries) == 1:
                raise ReplicaLost("died")
            return found

    monkeypatch.setattr(resume, "PAUSE_S", 0)
    mortal, query = Mortal(tiny_pool), StatesQuery((np.arange(3, dtype=np.int32),), (1,), "none")
    found = asyncio.run(
        resume.Resumer(load_settings({}), mortal.ping, lambda: None).repeat(mortal.hidden_states, query)
    )
    assert (found.texts[0].shape, [query.accepted for query in mortal.queries]) == ((1, 3, 12), [False, True])


@pytest.mark.parametrize(
    ("body", "status", "param", "says"),
    [
        ({"layer": 3}, 400, "layer", "from -3 to 2"),
        ({"layer": -4}, 400, "layer", "from -3 to 2"),
        ({"pooling": "cls"}, 400, "pooling", '"mean", "last" or "none"'),
        ({"model": None, "pooling": "last"}, 400, "pooling", "set model to 'openai-community/gpt2'"),
        ({"model": "encoder", "pooling": "none"}, 400, "pooling", "set model to"),
        ({"model": "encoder", "layer": 1}, 400, "layer", "set model to"),
        ({"model": "other"}, 404, "model", "encoder or openai-community/gpt2"),
        ({"truncation_direction": "up"}, 400, "truncation_direction", "'left'"),
        ({"inputs": ["a", ""]}, 400, "inputs", "inputs[1] has no tokens"),
        ({"inputs": ["a", " a" * 257]}, 400, "inputs", "reads 256 tokens, but inputs[1] has 257"),
        ({"inputs": ["a"] * 601}, 400, "inputs", "601, and the limit is 600"),
        ({"inputs": [" a" * 201] * 10}, 400, "inputs", "2010, and the limit is 2000"),
        ({"inputs": ["a"] * 501}, 400, "inputs", "6012 in all, and the limit is 6000"),
        ({"inputs": [" a" * 251] * 2, "pooling": "none"}, 400, "inputs", "502 vectors"),
    ],
)
def test_bad_input_is_refused_by_name_before_any_work(post, generator, body, status, param, says):
    generator.queries.clear()
    reply = post(**{"inputs": "never computed"} | body)
    assert (reply.status_code, reply.json()["error"]["param"], generator.queries) == (status, param, [])
    assert says in reply.json()["error"]["message"]


def test_openais_route_points_a_gpt2_to_embed(post):
    reply = post("/v1/embeddings", input="a")
    assert (reply.status_code, "POST /embed" in reply.json()["error"]["message"]) == (404, True)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({}, None),
        ({"model": "gpt2", "pooling": "mean"}, None),
        ({"model": "openai-community/gpt2"}, None),
        ({"model": "gpt2", "layer": -1}, "openai-community/gpt2"),
        ({"model": "gpt2", "pooling": "last"}, "openai-community/gpt2"),
        ({"model": "poems"}, "acme/poems"),
    ],
)
def test_a_gpt2_that_is_also_the_embedding_model_answers_only_what_that_cannot(fields, name):
    settings = load_settings({"embedding_model": "openai-community/gpt2", "models": {"acme/poems": "x/y"}})
    assert EmbedBody.model_validate(fields | {"inputs": "a"}).gpt2_name(Catalog(settings)) == name


@pytest.mark.parametrize(("fields", "needed"), [({}, "encoder"), ({"layer": 1}, "gpt2")])
def test_a_runtime_loads_only_the_model_that_is_asked_for(fields, needed):
    runtime = Runtime({"model": "/none/gpt2", "embedding_model": "/none/encoder"})
    body = EmbedBody.model_validate(fields | {"inputs": "a"})
    with closing(runtime), pytest.raises(ServeError, match=f"/none/{needed}"):
        runtime.embed(body).result()
