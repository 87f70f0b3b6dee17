"""A loopback server that speaks the API with no model behind it, for measuring and testing the command line.

Its answers are simple functions of each text, so a result that lands in the wrong row shows.
"""

import contextlib
import json
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any


@dataclass
class Reply:
    body: Any  # bytes are sent as they are, and anything else as JSON
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)


def answer(path: str, body: dict[str, Any]) -> Reply:
    if path == "/v1/completions":
        texts = [prompt[::-1] for prompt in body["prompt"] for _ in range(body.get("n", 1))]
        choices = [{"index": i, "text": text, "finish_reason": "length"} for i, text in enumerate(texts)]
        if body.get("stream"):
            return Reply(f"data: {json.dumps({'choices': choices})}\n\ndata: [DONE]\n\n".encode())
        return Reply({"choices": choices})
    if path == "/score":
        word_lists = body.get("words") or map(str.split, body["input"])
        return Reply({"results": [_score(words, "detail" in body) for words in word_lists]})
    if path == "/embed":
        return Reply([[len(text), 0.5] for text in body["inputs"]])
    if path == "/v1/models":
        return Reply({"data": [{"id": "stand-in"}]})
    if path.startswith("/v1/models/"):
        return Reply({"system_fingerprint": None})
    return Reply(b"Not found", 404)


def _score(words: list[str], detailed: bool) -> dict[str, Any]:
    entries = [
        {
            "text": word,
            "start": 0,
            "end": 0,
            "num_tokens": len(word),
            "logprob": -1.0 - place,
            "surprisal_bits": 2.0,
        }
        for place, word in enumerate(words if detailed else ())
    ]
    logprob = -float(len("".join(words)))
    return {
        "num_tokens": len(words),
        "logprob": logprob,
        "mean_nll": 1.0,
        "perplexity": 2.5,
        "words": entries,
    }


class StandIn(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, port: int = 0) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answer: Callable[[str, dict[str, Any]], Reply | None] = answer  # None hangs up
        self.authorization: str | None = None  # of the last request

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Clients hang up on purpose."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: StandIn

    def do_POST(self) -> None:
        self.server.authorization = self.headers["Authorization"]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        reply = self.server.answer(self.path, json.loads(body or "{}"))
        if reply is None:
            self.close_connection = True
            return
        data = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
        self.send_response(reply.status)
        for name, value in (reply.headers | {"Content-Length": str(len(data))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST

    def log_message(self, format: str, *args: Any) -> None:
        pass


@contextlib.contextmanager
def serving(port: int = 0) -> Iterator[StandIn]:
    with StandIn(port) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
