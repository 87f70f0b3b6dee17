"""The tokenizer's routes. A body's key chooses its dialect: transformers-cli's, vLLM's or TGI's."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import Field

from gpt2_serve.api.body import documented, read_body_as
from gpt2_serve.api.errors import ERRORS, IN_TGI_SHAPE
from gpt2_serve.api.replies import json_reply, long_json_reply
from gpt2_serve.core.fields import Body
from gpt2_serve.core.registry import Registry
from gpt2_serve.errors import InvalidRequest, check_limit, check_setting, served_name
from gpt2_serve.messages import Tokens
from gpt2_serve.services.hosted.task_names import pipeline_source
from gpt2_serve.services.interface import TokenizerService, WhichTokenizer, fixed
from gpt2_serve.services.token_counts import fewest_tokens
from gpt2_serve.settings import Settings, name_of

# What transformers' clean-up of spaces closes up, in its order.
CLEAN_UP = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
REPLY_BODIES = 2  # a text may have this many times max_body_bytes in characters, so any that was sent fits


class TokenizerBody(Body):
    model: str | None = Field(None, description="A GPT-2, or the pipeline's model. Its last part will do.")


class CliTokenize(TokenizerBody):
    text_input: str
    return_ids: bool = False


class DetokenizerBody(TokenizerBody):
    @classmethod
    def check_counts(cls, fields: dict[str, Any], settings: Settings) -> None:
        for name in DETOKENIZE:
            if isinstance(ids := fields.get(name), list):
                check_setting("The number of tokens", len(ids), settings, "max_computed_tokens", name)


class CliDetokenize(DetokenizerBody):
    tokens_ids: list[int] = Field(fail_fast=True)
    skip_special_tokens: bool = False
    cleanup_tokenization_spaces: bool = True


class VllmTokenize(TokenizerBody):
    prompt: str
    add_special_tokens: bool = Field(True, description="Any that the tokenizer adds. GPT-2's own adds none.")


class VllmDetokenize(DetokenizerBody):
    tokens: list[int] = Field(fail_fast=True)
    add_special_tokens: bool = Field(True, description="As in vLLM, no token is added either way.")


class TgiTruncation(Body):
    truncate: int | None = Field(default=None, ge=1, description="Keep this many tokens from the end.")


class TgiTokenize(TokenizerBody):
    inputs: str
    parameters: TgiTruncation = TgiTruncation()


TOKENIZE: dict[str, type[Body]] = {"text_input": CliTokenize, "prompt": VllmTokenize, "inputs": TgiTokenize}
DETOKENIZE: dict[str, type[Body]] = {"tokens_ids": CliDetokenize, "tokens": VllmDetokenize}
TOKENIZE_EXAMPLES: dict[str, dict[str, Any]] = {
    "transformers-cli": {"text_input": "Hello world", "return_ids": True},
    "vLLM": {"prompt": "Hello world"},
    "Text Generation Inference": {"inputs": "Hello world"},
}
DETOKENIZE_EXAMPLES = {"transformers-cli": {"tokens_ids": [15496, 995]}, "vLLM": {"tokens": [15496, 995]}}

Reply = TypeVar("Reply")


def tokenizer_routes(models: Registry) -> APIRouter:
    router = APIRouter(tags=["Tokenizer"], responses=ERRORS)
    settings, source = models.settings, pipeline_source(models.settings)
    of_pipeline = [name_of(source[0])] if source else []

    async def answer(model: str | None, work: Callable[[TokenizerService], Awaitable[Reply]]) -> Reply:
        if model is not None and of_pipeline:
            await models.catalog.look(model)
            model = served_name(model, (*(names := models.catalog.names), *of_pipeline))
            if model not in names:
                return await work(models.tokenizer(fixed(WhichTokenizer(model))))
        return await models.run(model, lambda flows: work(flows.tokenizer))

    async def read(request: Request, shapes: dict[str, type[Body]]) -> Any:
        def choose(fields: dict[str, Any]) -> type[Body]:
            keys = [key for key in shapes if fields.get(key) is not None]
            if len(keys) != 1:
                raise InvalidRequest(f"The body must have exactly one of these: {', '.join(shapes)}.")
            request.scope[IN_TGI_SHAPE] = keys == ["inputs"]
            return shapes[keys[0]]

        return await read_body_as(request, choose, settings)

    async def encode(
        tokenizer: TokenizerService, text: str, param: str, special: bool, with_spans: bool = False
    ) -> Tokens:
        fewest = await fewest_tokens(tokenizer, text, settings.max_computed_tokens)
        check_setting("The number of tokens", fewest, settings, "max_computed_tokens", param)
        (tokens,) = await tokenizer.tokenize([text], special, with_spans)
        check_setting("The number of tokens", len(tokens.ids), settings, "max_computed_tokens", param)
        return tokens

    async def decode(
        tokenizer: TokenizerService, ids: list[int], param: str, skip_special: bool = False
    ) -> str:
        if ids:
            array = np.array(ids)
            # This refuses an unknown id.
            await tokenizer.decode([ids[array.argmin()], ids[array.argmax()]], skip_special, param)
            counts = np.bincount(array)
            lengths = list(map(len, await tokenizer.ids_to_tokens(counts.nonzero()[0].tolist())))
            size, limit = int(counts[counts > 0] @ lengths), REPLY_BODIES * settings.max_body_bytes
            check_limit("The number of characters in the tokens", size, limit, param)
        return await tokenizer.decode(ids, skip_special, param)

    @router.post("/tokenize", openapi_extra=documented(list(TOKENIZE.values()), TOKENIZE_EXAMPLES))
    async def tokenize(request: Request) -> Response:
        """Text to tokens, in the dialect of the body's key."""
        body = await read(request, TOKENIZE)
        return await answer(body.model, partial(tokens_of, body))

    async def tokens_of(body: Any, tokenizer: TokenizerService) -> Response:
        if isinstance(body, VllmTokenize):
            ids = (await encode(tokenizer, body.prompt, "prompt", body.add_special_tokens)).ids.tolist()
            return json_reply({"tokens": ids, "count": len(ids)})
        if isinstance(body, CliTokenize):
            ids = (await encode(tokenizer, body.text_input, "text_input", special=False)).ids.tolist()
            distinct = list(set(ids))
            spelt = dict(zip(distinct, await tokenizer.ids_to_tokens(distinct), strict=True))
            return json_reply(
                {"tokens": list(map(spelt.get, ids)), "tokens_ids": ids if body.return_ids else None}
            )
        limit = settings.max_detailed_tokens
        if body.parameters.truncate is None or body.parameters.truncate > limit:
            fewest = await fewest_tokens(tokenizer, body.inputs, limit)
            check_setting("The number of tokens to detail", fewest, settings, "max_detailed_tokens", "inputs")
        tokens = await encode(tokenizer, body.inputs, "inputs", special=True, with_spans=True)
        kept = slice(-min(body.parameters.truncate or 0, len(tokens.ids)), None)
        check_setting(
            "The number of tokens to detail", len(tokens.ids[kept]), settings, "max_detailed_tokens", "inputs"
        )
        spanned = zip(tokens.ids[kept].tolist(), tokens.spans[kept].tolist(), strict=True)
        return await long_json_reply(
            {"id": i, "text": body.inputs[a:b], "start": a, "stop": b} for i, (a, b) in spanned
        )

    @router.post("/detokenize", openapi_extra=documented(list(DETOKENIZE.values()), DETOKENIZE_EXAMPLES))
    async def detokenize(request: Request) -> Response:
        """Token ids to text, in the dialect of the body's key."""
        body = await read(request, DETOKENIZE)
        return await answer(body.model, partial(text_of, body))

    async def text_of(body: Any, tokenizer: TokenizerService) -> Response:
        if isinstance(body, VllmDetokenize):
            return json_reply({"prompt": await decode(tokenizer, body.tokens, "tokens")})
        text = await decode(tokenizer, body.tokens_ids, "tokens_ids", body.skip_special_tokens)
        for spaced in CLEAN_UP if body.cleanup_tokenization_spaces else ():
            text = text.replace(spaced, spaced.strip())
        return json_reply({"text": text})

    @router.get("/tokenizer_info")
    async def tokenizer_info(model: str | None = None) -> dict[str, str | None]:
        """The special tokens, by role. lm-eval's remote tokenizer reads them."""
        return await answer(model, lambda tokenizer: tokenizer.special_tokens())

    return router
