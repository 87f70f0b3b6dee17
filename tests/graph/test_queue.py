"""The queue on the real graph."""

import pytest

from tests.jobs.scripted import finish_batch, start_batch
from tests.loopback import wait_for
from tests.models import oracle_greedy


def test_a_queued_prompt_gets_the_oracles_text_and_shares_the_live_cache(http, gpt2_oracle, gpt2_vocabulary):
    text, tokenizer = "The queue at the bakery was", gpt2_vocabulary.tokenizer
    added = http.post("/add_prompt/", json={"text": text})
    assert (added.status_code, added.json()) == (200, {"status": "added"})
    result = http.get(added.headers["Location"], params={"wait": 60}).json()
    expected = tokenizer.decode(oracle_greedy(gpt2_oracle, tokenizer.encode(text).ids, 20))
    assert (result["status"], result["generated_text"]) == ("done", text + expected)
    live = http.post("/v1/completions", json={"prompt": text, "max_tokens": 20, "temperature": 0})
    assert live.headers["X-Cache"] == "HIT"


@pytest.mark.parametrize(
    ("url", "key", "bodies"),
    [
        (
            "/v1/completions",
            "choices",
            [{"prompt": f"Chapter {i}", "seed": i, "logprobs": 1} for i in range(9)],
        ),
        ("/score", "results", [{"input": f"Room {i} is free.", "detail": "words"} for i in range(3)]),
        ("/v1/embeddings", "data", [{"input": "A line in a batch.", "encoding_format": "base64"}]),
    ],
)
def test_a_batch_gives_what_its_route_gives(http, client, url, key, bodies):
    fresh = {"Cache-Control": "no-store"}
    batch = start_batch(client, [*bodies, {"colour": "red"}], url, extra_headers=fresh)
    batch, output, errors = finish_batch(client, batch, 300)
    assert batch.request_counts.to_dict() == {"total": len(bodies) + 1, "completed": len(bodies), "failed": 1}
    assert errors[0]["response"]["body"]["error"]["param"] == "colour"
    for body, line in zip(bodies, output, strict=True):
        live = http.post(url, json=body)
        assert (live.headers["X-Cache"], live.json()[key]) == ("MISS", line["response"]["body"][key])


def test_a_backlog_fills_the_generators_batch_and_later_work_passes_it(graph, http, client):
    batch = start_batch(client, [{"prompt": [i], "max_tokens": 8, "ignore_eos": True} for i in range(5000)])
    try:
        wait_for(lambda: graph.stats()["running_rows"] == 64)
        added = http.post("/add_prompt/", json={"text": "Me next", "max_tokens": 2})
        assert http.get(added.headers["Location"], params={"wait": 60}).json()["status"] == "done"
        assert http.post("/v1/completions", json={"max_tokens": 2}).status_code == 200
        assert http.get("/queue").json()["queued"] > 4000
    finally:
        client.batches.cancel(batch.id)
    batch, output, errors = finish_batch(client, batch)
    assert (batch.status, len(output) + len(errors)) == ("cancelled", 5000)
    wait_for(lambda: graph.stats()["running_rows"] == 0)
