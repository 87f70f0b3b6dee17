"""`LLM`, in this process, has the bits of the server."""

from dataclasses import asdict

import numpy as np

from gpt2_serve import LLM
from tests.conftest import GPT2

TEXTS = ["Once upon a time,", "Zoë's naïve café-owner said: 🙂 unbelievably, 12,345 times!"]


def test_it_generates_scores_and_embeds_exactly_as_the_routes_do(http):
    def post(path, **body):
        return http.post(path, json=body).raise_for_status().json()

    options = {"seed": 7, "n": 2, "max_tokens": 8, "top_p": 0.9, "logprobs": 3, "echo": True}
    options |= {"return_token_ids": True, "prompt_logprobs": 2}
    with LLM(GPT2, device="cpu") as llm:
        choices = llm.generate(TEXTS, **options)
        scores = llm.score(TEXTS, detail="words", top=2, truncate=9)
        vectors = llm.embed(TEXTS)
        states = llm.embed(TEXTS, layer=6, pooling="none")

    assert list(map(asdict, choices)) == post("/v1/completions", prompt=TEXTS, **options)["choices"]
    results = post("/score", input=TEXTS, detail="words", top=2, truncate=9)["results"]
    assert list(map(asdict, scores)) == [{"tokens": []} | result for result in results]
    assert vectors.tobytes() == np.array(post("/embed", inputs=TEXTS), np.float32).tobytes()
    assert [each.tolist() for each in states] == post("/embed", inputs=TEXTS, layer=6, pooling="none")
