"""Calls a server's public API, waits while it is busy, and puts its failures into words."""

import contextlib
import functools
import json
import operator
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar
from urllib.parse import quote

import httpx
import tenacity

from gpt2_serve.cli.errors import Failure, Misuse, Outage, Refusal
from gpt2_serve.cli.terminal import Notes

T = TypeVar("T")

FIRST_WAIT_S, LONGEST_WAIT_S = 0.25, 30
WORK_TIMEOUT = httpx.Timeout(3600, connect=10)  # a long text on a busy CPU takes many minutes
LOOK_TIMEOUT = httpx.Timeout(20, connect=10)
BATCH_ROWS_LIFETIME_S = 5
_WRONG_SHAPE = (LookupError, TypeError, ValueError, RecursionError)  # from reading another program's reply


class Server:
    """Calls one server over HTTP. Threads may share it."""

    def __init__(self, url: str, api_key: str | None) -> None:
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

    def look(self, path: str, read: Callable[[Any], T]) -> T:
        """Sends a GET, once, and returns what `read` makes of the reply."""
        with self._exchange(can_run_locally=False):
            reply = self._http.get(path, timeout=LOOK_TIMEOUT)
            if not reply.is_success:
                raise self._failure(reply)
            return read(reply.json())

    def post(self, path: str, body: dict[str, Any], read: Callable[[Any], T], patience_s: float = 0) -> T:
        """Sends a POST, and returns what `read` makes of the reply. An outage is retried for `patience_s`."""

        def attempt() -> T:
            with self._exchange(), self._accepted(path, body) as reply:
                data = json.loads(reply.read())
                if path == "/embed":
                    data = {"vectors": data, "system_fingerprint": reply.headers.get("X-System-Fingerprint")}
                return read(data)

        return self._patiently(attempt, patience_s)

    def fingerprint(self, model: str | None, embeds: bool, patience_s: float = 0) -> str:
        def get(path: str) -> Any:
            with self._accepted(path, None) as reply:
                return json.loads(reply.read())

        def attempt() -> str:
            with self._exchange():
                name = model or get("/v1/models")["data"][-1 if embeds else 0]["id"]
                return str(get(f"/v1/models/{quote(name, safe='')}?load=true")["system_fingerprint"])

        return self._patiently(attempt, patience_s)

    def _patiently(self, attempt: Callable[[], T], patience_s: float) -> T:
        deadline = functools.cache(lambda: time.monotonic() + patience_s)  # counted from the first outage

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Outage),
            stop=lambda _: time.monotonic() >= deadline() or self._closed.is_set(),
            wait=lambda state: min(_backoff(state), deadline() - time.monotonic()),
            before_sleep=lambda state: self._notes.once(
                "outage", f"{_outcome(state).exception()} Trying again for {patience_s:g} s."
            ),
            sleep=self._pause,
            reraise=True,
        )(attempt)

    def stream(self, path: str, body: dict[str, Any], watch: Callable[[Any], None]) -> Iterator[str]:
        """Yields the pieces of one completion. Closing it hangs up, which stops the server's work."""
        with self._exchange(), self._accepted(path, body | {"stream": True}) as reply:
            for line in reply.iter_lines():
                if line == "data: [DONE]":
                    return
                if line.startswith("data: "):
                    event = json.loads(line.removeprefix("data: "))
                    if "error" in event:
                        raise Refusal(str(event["error"]["message"]), event["error"].get("code"))
                    watch(event)
                    for choice in event["choices"]:
                        piece = choice["delta"]["content"] if "delta" in choice else choice["text"]
                        if not isinstance(piece, str):
                            raise TypeError
                        yield piece
        raise Outage(f"The server at {self.url} ended its reply early.")

    def batch_rows(self) -> int:
        """Asks again from time to time, since a server adds generators. A failure changes nothing."""
        if time.monotonic() >= self._batch_rows_until:
            with contextlib.suppress(Failure):
                self._batch_rows = self.look("/health", lambda reply: operator.index(reply["batch_rows"]))
            self._batch_rows_until = time.monotonic() + BATCH_ROWS_LIFETIME_S
        return self._batch_rows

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

    def _failure(self, reply: httpx.Response) -> Failure:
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
