"""POST /score."""

from dataclasses import fields
from typing import Any

from fastapi import APIRouter, Request, Response
from typing_extensions import TypedDict

from gpt2_serve.api.access import caller_of
from gpt2_serve.api.body import documented, read_body
from gpt2_serve.api.errors import ERRORS
from gpt2_serve.api.replies import long_json_reply
from gpt2_serve.core.registry import Registry
from gpt2_serve.core.requests import ScoreBody
from gpt2_serve.core.score import ScoredTexts
from gpt2_serve.results import TextScore

_TOTALS = [field.name for field in fields(TextScore) if field.name not in ("tokens", "words")]


class ScoreUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class ScoreReply(TypedDict):
    results: list[TextScore]
    usage: ScoreUsage
    system_fingerprint: str


def score_reply(scored: ScoredTexts) -> dict[str, Any]:
    """Returns a ScoreReply, with iterators for its lists."""
    results = (
        {name: getattr(totals, name) for name in _TOTALS} | details for totals, details in scored.described()
    )
    usage: ScoreUsage = {"prompt_tokens": scored.prompt_tokens, "total_tokens": scored.prompt_tokens}
    return {"results": results, "usage": usage, "system_fingerprint": scored.fingerprint}


EXAMPLES: dict[str, dict[str, Any]] = {
    "Perplexity": {"input": ["The cat sat on the mat.", "The mat sat on the cat."]},
    "Choose an ending": {"context": "The capital of France is", "input": [" Paris", " Rome"]},
    "Surprisal of each word": {"words": [["The", "old", "man", "the", "boat."]], "bow_correction": True},
    "Punctuation as words": {"words": ["She", "fed", "the", "cat", "."], "attach_punctuation": True},
    "Alternatives": {"input": "The capital of France is Paris.", "top": 5, "truncate": 6},
}


def score_routes(models: Registry) -> APIRouter:
    router = APIRouter(tags=["Scoring"], responses=ERRORS)

    @router.post(
        "/score", openapi_extra=documented(ScoreBody, EXAMPLES), responses={200: {"model": ScoreReply}}
    )
    async def score(request: Request) -> Response:
        """How likely the model finds each text, in nats: as a whole, by token, or by word."""
        body = await read_body(request, ScoreBody, models.settings)
        scored = await models.run(body.model, lambda flows: flows.score.run(body, caller_of(request)))
        return await long_json_reply(score_reply(scored), scored.cache)

    return router
