"""Prints Fast-DetectGPT's statistic for each text, from one call of a running server's /score.

    python examples/fast_detectgpt.py "A text." "Another text."

The statistic says how much likelier a text is than the model's own samples would
be, position by position, in standard deviations. Text that a model wrote tends to score higher. This is the
analytic form, with one model both to sample and to score. GPT2_SERVE_URL and GPT2_SERVE_API_KEY are read as
the command line reads them.
"""

import math
import os
import sys
from typing import Any

import httpx


def statistic(tokens: list[dict[str, Any]]) -> float:
    """At each position, a sample's log-probability has the mean -entropy, and the given variance."""
    scored = [token for token in tokens if token["logprob"] is not None]
    excess = math.fsum(token["logprob"] + token["entropy"] for token in scored)
    variance = math.fsum(token["variance"] for token in scored)
    return excess / math.sqrt(variance) if variance else math.nan


def main(texts: list[str]) -> None:
    url = os.environ.get("GPT2_SERVE_URL", "http://127.0.0.1:8000").rstrip("/")
    key = os.environ.get("GPT2_SERVE_API_KEY")
    reply = httpx.post(
        f"{url}/score",
        json={"input": texts, "detail": "tokens", "bos": False},  # so a text's first token is only context
        headers={"Authorization": f"Bearer {key}"} if key else {},
        timeout=600,
    )
    if reply.is_error:
        sys.exit(f"{reply.status_code}: {reply.text}")
    for text, result in zip(texts, reply.json()["results"], strict=True):
        print(f"{statistic(result['tokens']):.4f}\t{text[:60]!r}")


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
