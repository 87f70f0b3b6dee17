"""The soak's requests, and how each is sent and judged."""

import asyncio
import json
import random
from dataclasses import dataclass
from typing import Any

import aiohttp

from tests.stress.worst_bodies_cases import SECOND_MODEL

MODELS = ("first", SECOND_MODEL, "third")
WORDS = ["the", "river", "ran", "é", "🙂", "under", "a", "grey", "sky", "\n", "and", "then", "12", "stopped"]
MALFORMED: list[tuple[str, bytes]] = [
    ("/v1/completions", b'{"prompt": "a", "max_tokens": 99999}'),
    ("/v1/completions", b'{"prompt": [50257]}'),
    ("/v1/completions", b'{"prompt": "\\ud800"}'),
    ("/v1/completions", b'{"temperature": NaN}'),
    ("/v1/completions", b"\xff\x00\xfe"),
    ("/v1/completions", b"[" * 500),
    ("/score", b'{"input": []}'),
    ("/score", b'{"input": "a", "stride": 0}'),
    ("/generate", b'{"inputs": ""}'),
    ("/detokenize", b'{"tokens": [-1]}'),
    ("/add_prompt/", b'{"text": 5}'),
    ("/embed", b'{"inputs": [1]}'),
]


@dataclass(frozen=True)
class Case:
    path: str
    body: bytes


def valid_cases(draw: random.Random, count: int) -> list[Case]:
    """Each has one right answer."""
    cases = []
    for seed in range(count):
        text, new = " ".join(draw.choices(WORDS, k=draw.randint(1, 60))), draw.randint(1, 48)
        sampled: dict[str, Any] = {"seed": seed, "top_p": 0.9, "n": draw.randint(1, 2)}
        sampling = draw.choice([{"temperature": 0}, sampled])
        completion: dict[str, Any] = {"prompt": text, "max_tokens": new, "stop": "the"} | sampling
        tgi = {"inputs": text, "parameters": {"max_new_tokens": new, "do_sample": True, "seed": seed}}
        kinds: list[tuple[str, dict[str, Any]]] = [
            ("/v1/completions", completion),
            ("/v1/completions", completion | {"stream": True}),
            ("/v1/completions", completion | {"stream": True, "logprobs": 1}),
            ("/score", {"input": [text, text[::-1]], "detail": "words"}),
            ("/generate_stream", tgi),
            ("/tokenize", {"prompt": text}),
        ]
        heavy: list[dict[str, Any]] = [
            {"num_beams": 40, "n": 1},
            {"n": 48, "seed": seed, "temperature": 1, "no_repeat_ngram_size": 2},
            {"n": 8, "seed": seed, "temperature": 1, "stop": None, "guided_regex": "( [a-z]{1,8}){3,9}"},
            {"num_beams": 3, "n": 1, "stop": None, "guided_grammar": "start: s\ns: s s | /[a-z]+ /"},
        ]
        path, body = kinds[seed % len(kinds)]
        if seed % 24 == 0:
            body |= heavy[seed // 24 % len(heavy)]
        if "inputs" not in body:
            body |= {"model": draw.choices(MODELS, (6, 3, 1))[0]}
        cases.append(Case(path, json.dumps(body).encode()))
    return cases


async def send(session: aiohttp.ClientSession, case: Case, cached: bool) -> tuple[int, Any]:
    """Returns the status, and the answer without what differs between runs: ids, times and chunking."""
    headers = {} if cached else {"Cache-Control": "no-store"}
    async with session.post(case.path, data=case.body, headers=headers) as reply:
        text = await reply.text()
    if reply.status != 200:
        return reply.status, reply.headers.get("Retry-After")
    parts = [json.loads(line.removeprefix("data: ")) for line in text.split("\n") if "{" in line]
    if any("error" in part for part in parts):
        return 503, parts[-1]
    if "choices" not in parts[0]:
        return 200, parts
    choices: dict[int, tuple[str, list[float], str | None]] = {}
    for choice in (choice for part in parts for choice in part["choices"]):
        so_far, logprobs, _ = choices.get(choice["index"], ("", [], None))
        logprobs += (choice["logprobs"] or {}).get("token_logprobs", [])
        choices[choice["index"]] = so_far + choice["text"], logprobs, choice["finish_reason"]
    return 200, choices


async def abandon(session: aiohttp.ClientSession, draw: random.Random) -> None:
    """Asks for a long text, and hangs up within a tenth of a second."""
    body = {"prompt": "a", "max_tokens": 900, "ignore_eos": True, "stream": draw.random() < 0.5}
    asking = asyncio.create_task(send(session, Case("/v1/completions", json.dumps(body).encode()), False))
    await asyncio.wait([asking], timeout=draw.uniform(0, 0.1))
    asking.cancel()
