"""Calls a server's public API, waits while it is busy, and puts its failures into words.

Replies are parsed into the types of results.py, as a model in this process gives them.
"""

import contextlib
import functools
import json
import operator
import ssl
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, Self, TypeVar
from urllib.parse import quote

import httpx
import tenacity

from gpt2_serve.corpus.notices import Failure, Misuse, Notes
from gpt2_serve.corpus.tasks import Options
from gpt2_serve.errors import InvalidRequest, ServeError
from gpt2_serve.results import (
    Alternative,
    Answer,
    ChatChoice,
    Choice,
    Logprobs,
    TextScore,
    TokenScore,
    WordScore,
)

T = TypeVar("T")

FIRST_WAIT_S, LONGEST_WAIT_S = 0.25, 30
WORK_TIMEOUT = httpx.Timeout(3600, connect=10)  # a long text on a busy CPU takes many minutes
GET_TIMEOUT = httpx.Timeout(20, connect=10)
MOST_MODEL_LINES = 20  # in `status`
BATCH_ROWS_LIFETIME_S = 5
_WRONG_SHAPE = (LookupError, TypeError, ValueError, RecursionError)  # from reading another program's reply


class Outage(Failure):
    """The server was there, and may come back."""


class Refusal(InvalidRequest):
    """The server turned down one request, and may well take another."""

    def __init__(self, message: str, code: str | None, param: str | None = None) -> None:
        super().__init__(message, param)
        self.code = code or "unknown"


class ServerBackend:
    def __init__(self, url: str, api_key: str | None, outage_wait_s: float = 0) -> None:
        """A request is tried again for `outage_wait_s`, if the server goes away."""
        self._outage_wait_s = outage_wait_s
        base = _base_url(url)
        self.url = str(base.copy_with(userinfo=b"")).rstrip("/")
        key = (api_key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise Failure("The API key holds a character that cannot be sent in a header.")
        self._has_key = bool(key)
        self._http = httpx.Client(
            base_url=base,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=WORK_TIMEOUT,
            limits=httpx.Limits(max_connections=None),
            # A proxy cannot reach this machine's loopback.
            trust_env=base.host not in ("localhost", "::1") and not base.host.startswith("127."),
            # Loading the certificates takes longer than most requests.
            verify=base.scheme == "https" or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        )
        self._notes = Notes()
        self._closed = threading.Event()
        self._reached = False
        self._batch_rows, self._batch_rows_until = 0, 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._http.close()

    def complete(self, request: Options) -> Future[Answer[Choice]]:
        count = len(request["prompt"]) * request.get("n", 1)
        return self._post(
            "/v1/completions", request, count, functools.partial(_choices, "logprobs" in request)
        )

    def chat(self, request: Options) -> Future[Answer[ChatChoice]]:
        return self._post("/v1/chat/completions", request, request.get("n", 1), _chat_choices)

    def score(self, request: Options) -> Future[Answer[TextScore]]:
        texts = request.get("words") or request["input"]
        return self._post("/score", request, len(texts), functools.partial(_scores, request.get("words")))

    def embed(self, request: Options) -> Future[Answer[Any]]:
        return self._post("/embed", request, len(request["inputs"]), _vectors)

    def stream(self, request: Options, on_dropped: Callable[[], None]) -> Iterator[str]:
        """Yields the pieces of one completion. Closing it hangs up, which stops the server's work."""
        path = "/v1/chat/completions" if "messages" in request else "/v1/completions"
        with self._exchange(), self._accepted(path, request | {"stream": True}) as reply:
            for line in reply.iter_lines():
                if line == "data: [DONE]":
                    return
                if line.startswith("data: "):
                    event = json.loads(line.removeprefix("data: "))
                    if "error" in event:
                        raise Refusal(str(event["error"]["message"]), event["error"].get("code"))
                    if event.get("dropped_messages"):
                        on_dropped()
                    for choice in event["choices"]:
                        piece = choice["delta"]["content"] if "delta" in choice else choice["text"]
                        if not isinstance(piece, str):
                            raise TypeError
                        yield piece
        raise Outage(f"The server at {self.url} ended its reply early.")

    def fingerprint(self, model: str | None, embeds: bool) -> str:
        def get(path: str) -> Any:
            with self._accepted(path, None) as reply:
                return json.loads(reply.read())

        def attempt() -> str:
            with self._exchange():
                name = model or get("/v1/models")["data"][-1 if embeds else 0]["id"]
                return str(get(f"/v1/models/{quote(name, safe='')}?load=true")["system_fingerprint"])

        return self._through_outages(attempt)

    def batch_rows(self) -> int:
        """Asks again from time to time, since a server adds generators. A failure changes nothing."""
        if time.monotonic() >= self._batch_rows_until:
            with contextlib.suppress(ServeError):
                self._batch_rows = self._get("/health", lambda reply: operator.index(reply["batch_rows"]))
            self._batch_rows_until = time.monotonic() + BATCH_ROWS_LIFETIME_S
        return self._batch_rows

    def status(self) -> dict[str, str]:
        """Returns the lines of `gpt2-serve status`. A route that fails hides no other's answer."""
        lines = {"server": self.url}
        try:
            lines |= self._get("/health", _health_lines)
        except Outage as outage:
            lines["status"] = f"not ready: {outage}"
        if lines["status"] == "ready":
            try:
                lines |= self._get("/v1/models", _model_lines)
            except ServeError as failure:
                lines["context"] = f"unknown: {failure}"
        try:
            lines["backlog"] = self._get("/queue", _backlog)
        except ServeError as failure:
            lines["backlog"] = f"unknown: {failure}"
        return lines

    def _get(self, path: str, read: Callable[[Any], T]) -> T:
        """Sends a GET, once, and returns what `read` makes of the reply."""
        with self._exchange(can_run_locally=False):
            reply = self._http.get(path, timeout=GET_TIMEOUT)
            if not reply.is_success:
                raise self._failure(reply)
            return read(reply.json())

    def _post(
        self, path: str, request: Options, count: int, parse: Callable[[httpx.Response], Answer[T]]
    ) -> Future[Answer[T]]:
        """Sends a request for `count` results. Its thread is a daemon, so that Ctrl-C waits for nothing."""
        future: Future[Answer[T]] = Future()
        future.set_running_or_notify_cancel()

        def attempt() -> Answer[T]:
            with self._exchange(), self._accepted(path, request) as reply:
                reply.read()
                answer = parse(reply)
                if len(answer.results) != count:
                    raise ValueError("a text has no result")
                return answer

        def send() -> None:
            try:
                future.set_result(self._through_outages(attempt))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=send, name="request", daemon=True).start()
        return future

    def _through_outages(self, attempt: Callable[[], T]) -> T:
        wait_s = self._outage_wait_s
        deadline = functools.cache(lambda: time.monotonic() + wait_s)  # counted from the first outage

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Outage),
            stop=lambda _: time.monotonic() >= deadline() or self._closed.is_set(),
            wait=lambda state: min(_backoff(state), deadline() - time.monotonic()),
            before_sleep=lambda state: self._notes.once(
                "outage", f"{_outcome(state).exception()} Trying again for {wait_s:g} s."
            ),
            sleep=self._pause,
            reraise=True,
        )(attempt)

    @contextlib.contextmanager
    def _accepted(self, path: str, body: dict[str, Any] | None) -> Iterator[httpx.Response]:
        """Opens the reply to a POST, or with no body a GET. It is sent again while the server answers 429."""
        # As ASCII, so that a lone surrogate gets as far as the server, which refuses it by name.
        content, headers = (
            None if body is None else json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )

        @tenacity.retry(
            retry=tenacity.retry_if_result(lambda reply: reply.status_code == 429),
            wait=lambda state: _backoff(state) + _retry_after(_outcome(state).result()),
            before_sleep=lambda _: self._notes.once("busy", "The server is busy. Waiting for room."),
            sleep=self._pause,
        )
        def attempt() -> httpx.Response:
            request = self._http.build_request(
                "POST" if content else "GET", path, content=content, headers=headers
            )
            reply = self._http.send(request, stream=True)
            self._reached |= reply.is_success or reply.status_code == 429
            if not reply.is_success:
                reply.read()  # which frees its connection
            return reply

        with contextlib.closing(attempt()) as reply:
            if not reply.is_success:
                raise self._failure(reply)
            yield reply

    def _pause(self, seconds: float) -> None:
        if self._closed.wait(seconds):
            raise Failure("The run has ended.")

    @contextlib.contextmanager
    def _exchange(self, can_run_locally: bool = True) -> Iterator[None]:
        """Turns a network error, or a reply of the wrong shape, into a Failure that names the cause."""
        try:
            yield
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            if self._reached:
                raise Outage(f"The server at {self.url} has gone away.") from None
            if "SSL" in str(error):
                raise Failure(f"There is no secure connection to {self.url}: {error}") from None
            advice = "Start one with `gpt2-serve start`, or give its --url."
            if can_run_locally:
                advice += " With --local, the command runs in this process and needs no server."
            raise Failure(f"No server answers at {self.url}. {advice}") from None
        except httpx.TimeoutException:
            raise Failure(f"The server at {self.url} did not answer in time.") from None
        except httpx.RequestError:
            self._reached = True
            raise Outage(f"The connection to {self.url} broke.") from None
        except _WRONG_SHAPE:
            raise Failure(f"{self.url} does not answer as gpt2-serve does. Check --url.") from None

    def _failure(self, reply: httpx.Response) -> ServeError:
        status, route = reply.status_code, f"{self.url} answered {reply.url.path} with"
        try:
            error = reply.json()["error"]
            message, code, param = str(error["message"]), error.get("code"), error.get("param")
        except _WRONG_SHAPE:
            message, code, param = f"{route} {status} {reply.reason_phrase}.", None, None
        if status == 401:
            problem = "refused the API key" if self._has_key else "wants an API key"
            return Failure(f"The server {problem}. Give --api-key, or set GPT2_SERVE_API_KEY.")
        if status in (400, 413, 500):
            return Refusal(message, code, param)
        # Serve's proxy answers 404 while a restarted server loads.
        loading = status == 404 and code is None and self._reached
        if loading or (status in (408, 502, 503, 504) and code != "model_unavailable"):
            return Outage(message)
        hint = " It may still be starting, or --url may be wrong." if status == 404 and code is None else ""
        return Failure(message + hint)


def _choices(with_tokens: bool, reply: httpx.Response) -> Answer[Choice]:
    data, choices = reply.json(), []
    for each in data["choices"]:
        tokens = (
            (_parsed(Logprobs, each["logprobs"]), each["token_ids"], each["prompt_token_ids"])
            if with_tokens
            else ()
        )
        choices.append(Choice(each["index"], each["text"], each["finish_reason"], *tokens))
    return Answer(sorted(choices, key=lambda choice: choice.index), str(data.get("system_fingerprint")))


def _chat_choices(reply: httpx.Response) -> Answer[ChatChoice]:
    data = dict(reply.json())
    dropped = data.get("dropped_messages", 0)
    choices = [
        ChatChoice(each["index"], each["message"]["content"], each["finish_reason"], dropped_messages=dropped)
        for each in data["choices"]
    ]
    return Answer(choices, str(data.get("system_fingerprint")))


def _scores(word_lists: list[list[str]] | None, reply: httpx.Response) -> Answer[TextScore]:
    data, scores = reply.json(), []
    for result in map(dict, data["results"]):
        tokens = [
            _parsed(
                TokenScore,
                token | {"top": token["top"] and [_parsed(Alternative, each) for each in token["top"]]},
            )
            for token in result.get("tokens", ())
        ]
        words = [_parsed(WordScore, word) for word in result.get("words", ())]
        scores.append(_parsed(TextScore, result | {"tokens": tokens, "words": words}))
    if word_lists and [len(score.words) for score in scores] != list(map(len, word_lists)):
        raise ValueError("a word has no entry")
    return Answer(scores, str(data.get("system_fingerprint")))


def _vectors(reply: httpx.Response) -> Answer[Any]:
    return Answer(list(map(_floats, reply.json())), str(reply.headers.get("X-System-Fingerprint")))


def _floats(vector: list[Any]) -> list[Any]:
    """There may be a vector for each layer, and for each token."""
    return list(map(_floats if vector and isinstance(vector[0], list) else float, vector))


def _parsed(kind: Any, fields: dict[str, Any]) -> Any:
    """Builds a dataclass. Fields that a later server has added are passed over."""
    return kind(**{name: fields[name] for name in kind.__dataclass_fields__ if name in fields})


def _health_lines(reply: Any) -> dict[str, str]:
    return {
        "status": "ready",
        "version": reply["version"],
        "model": reply["model"],
        "device": reply["device"],
        "kernels": reply["kernels"] + (", with CUDA graphs" if reply["cuda_graphs"] else ""),
        "precision": reply["precision"],
        "fingerprint": reply["system_fingerprint"],
    }


def _model_lines(reply: Any) -> dict[str, str]:
    """Gives the default model's context, and a line for each model if there are several.

    Of many, it counts each state, and shows the default one, those with a fault, and then those in memory.
    """
    cards = [card for card in reply["data"] if card.get("type") == "generation" and not card["alias_of"]]
    lines = {"context": f"{reply['data'][0]['max_model_len']:,} tokens"}
    if len(cards) > MOST_MODEL_LINES:
        counts = Counter(card["status"].replace("_", " ") for card in cards)
        states = ", ".join(f"{count:,} {state}" for state, count in sorted(counts.items()))
        lines["models"] = f"{len(cards):,}: {states}. /v1/models lists them all"
        others = sorted(cards[1:], key=lambda card: (not card["error"], card["status"] != "loaded"))
        cards = [cards[0], *others[: MOST_MODEL_LINES - 1]]
    for card in cards if len(cards) > 1 else ():
        lines[f"model {card['id']}"] = card["error"] if card["status"] == "failed" else _about_model(card)
    return lines


def _about_model(card: Any) -> str:
    about = [card["status"].replace("_", " ")]
    if card.get("parent"):
        about.append(f"adapter of {card['parent']}")
    if card["max_model_len"]:
        about += card["precision"], f"{card['max_model_len']:,} tokens", card["system_fingerprint"]
    if card["error"]:
        about.append(f"but its newest files are not in use: {card['error']}")
    return ", ".join(about)


def _backlog(reply: Any) -> str:
    return f"{reply['queued']:,} queued, {reply['running']:,} running"


def _backoff(state: tenacity.RetryCallState) -> float:
    """Returns an exponential back-off. Half is jitter, so that requests refused together spread out."""
    half = {"multiplier": FIRST_WAIT_S / 2, "max": LONGEST_WAIT_S / 2}
    return (tenacity.wait_exponential(**half) + tenacity.wait_random_exponential(**half))(state)


def _retry_after(reply: httpx.Response) -> float:
    asked = reply.headers.get("Retry-After", "")
    return min(float(asked), 3600) if asked.isdecimal() else 0


def _outcome(state: tenacity.RetryCallState) -> tenacity.Future:
    assert state.outcome is not None  # tenacity waits only after an attempt
    return state.outcome


def _base_url(url: str) -> httpx.URL:
    url = url.strip().rstrip("/").removesuffix("/v1")  # as OpenAI's clients are given it
    with contextlib.suppress(httpx.InvalidURL, ValueError):
        base = httpx.URL(url if "://" in url else f"http://{url}")
        if base.scheme in ("http", "https") and base.host and (base.port or 0) < 1 << 16 and not base.query:
            return base
    raise Misuse("--url should be an address such as http://127.0.0.1:8000.")
