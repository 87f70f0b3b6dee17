"""Reads server-sent events."""

import json


def events(reply):
    return [json.loads(line[5:]) for line in reply.text.splitlines() if line.startswith("data: {")]


def check_stream_joins(http, body):
    """Each choice's parts, streamed, must join to what the same request gives whole."""
    whole, stream = (
        http.post("/v1/completions", json=body | {"stream": stream}, headers={"Cache-Control": "no-store"})
        for stream in (False, True)
    )
    choices, parts = whole.json()["choices"], [event["choices"][0] for event in events(stream)]
    assert len(choices) == body["n"]
    for choice in choices:
        own = [part for part in parts if part["index"] == choice["index"]]
        assert "".join(part["text"] for part in own) == choice["text"]
        for name, values in choice["logprobs"].items():
            assert [value for part in own for value in part["logprobs"][name]] == values
