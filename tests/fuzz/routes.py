"""Targets for the real application, called in this process over tiny models.

No reply may be a 5xx. Each must be JSON in UTF-8, and an error must have its dialect's shape.
"""

import asyncio
import contextlib
import json
import re
from urllib.parse import unquote

from transformers import AutoTokenizer

from gpt2_serve.api.app import build_app
from gpt2_serve.api.queue.executors import EmbedderExecutor, GeneratorExecutor
from gpt2_serve.core.runtime import LocalServices
from gpt2_serve.jobs.queue import Queue
from gpt2_serve.jobs.store.database import Database
from gpt2_serve.jobs.store.location import database_url
from gpt2_serve.models.spec import GPT2_TOKENIZER
from gpt2_serve.services.generator.model_pool import ModelPool
from gpt2_serve.services.pipeline import Pipeline
from gpt2_serve.settings import load_settings
from tests.fuzz.targets import Target, as_bytes, lines
from tests.models import tiny_model
from tests.services.hosted.encoders import save_tiny_encoder

TGI = ("POST /", "POST /generate", "POST /generate_stream", "GET /info")
EITHER_SHAPE = ("POST /tokenize",)  # the body chooses the dialect
FORM = b"multipart/form-data; boundary=b"
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, "b"]}}, "required": ["a"]}
# Some values to try for any field of these names.
VALUES = {
    "temperature": 0.7, "do_sample": True, "top_k": 3, "top_p": 0.9, "min_p": 0.1, "typical_p": 0.9,
    "repetition_penalty": 1.2, "presence_penalty": 1, "frequency_penalty": 1, "logit_bias": {"13": 5},
    "no_repeat_ngram_size": 2, "bad_words_ids": [[1], [2, 3]], "suppress_tokens": [4], "stop": ["a", "\n"],
    "allowed_token_ids": [13, 127, 50256], "stop_token_ids": [13], "eos_token_id": [13], "model": "tiny",
    "guided_choice": ["a", "b"], "guided_regex": "[a-c]{2}", "guided_json": SCHEMA, "words": ["A", "cat"],
    "guided_grammar": 'root ::= "a"', "structured_outputs": {"regex": "a+"}, "stop_strings": ["a"],
    "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
    "grammar": {"type": "regex", "value": "a+"}, "stream_options": {"include_usage": True}, "detail": "words",
    "pooling": "none", "encoding_format": "base64", "truncation_direction": "left", "early_stopping": "never",
    "handle_long_generation": "hole", "metadata": {"a": "b"}, "max_length": 20,
    "output_expires_after": {"anchor": "created_at", "seconds": 3600},
}  # fmt: skip
BY_TYPE = {"boolean": True, "integer": 2, "number": 0.5, "string": "a b"}
BATCH_BODIES = {
    "/v1/completions": {"prompt": "A", "max_tokens": 2, "n": 2, "logprobs": 1, "stream": False},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2},
    "/v1/embeddings": {"input": ["A cat"], "dimensions": 3},
    "/score": {"input": "A cat", "detail": "words", "model": "tiny"},
}


class Server:
    def __init__(self, app, runner):
        self.app, self._runner = app, runner

    def call(self, method, target, body=b"", content_type=b"application/json"):
        """Returns the status, and the reply's JSON values: several for a stream or a file."""
        path, _, query = target.partition(b"?")
        scope = {"type": "http", "method": method, "path": unquote(path.decode("latin-1")), "raw_path": path}
        scope |= {"query_string": query, "scheme": "http", "server": ("127.0.0.1", 80)}
        scope["headers"] = [(b"host", b"127.0.0.1"), (b"content-type", content_type)]
        start, *parts = self._runner.run(self._exchange(scope, body))
        status, kind = start["status"], dict(start["headers"]).get(b"content-type", b"")
        content = b"".join(part["body"] for part in parts)
        assert status < 500, content
        if status < 400 and scope["path"].startswith(("/playground", "/docs")):
            return status, []
        found = content.decode().splitlines() if b"event-stream" in kind else content.decode().split("\n")
        found = [line.removeprefix("data: ") for line in found if line not in ("", "data: [DONE]")]
        values = [json.loads(line, parse_constant=_not_json) for line in found]
        if status >= 400:
            _check_error(f"{method} {scope['path']}", *values)
        elif b"event-stream" in kind and "error" in values[-1]:
            _check_error(f"{method} {scope['path']}", values[-1])
        return status, values

    def upload(self, content):
        return self.call("POST", b"/v1/files", _form(content), FORM)

    def pause(self):
        self._runner.run(asyncio.sleep(0.005))

    async def _exchange(self, scope, body):
        sent, unread = [], asyncio.Queue()
        unread.put_nowait({"type": "http.request", "body": body})

        async def send(message):
            sent.append(message)

        await self.app(scope, unread.get, send)
        return sent


def _not_json(name):
    raise AssertionError(f"{name} is not JSON")


def _check_error(route, reply):
    in_tgi_shape = "error_type" in reply
    assert in_tgi_shape == (route in TGI) or route in EITHER_SHAPE, reply
    if in_tgi_shape:
        assert reply["error"], reply
        assert reply["error_type"] != "generation", reply
    else:
        assert reply["error"].keys() == {"message", "type", "param", "code"}, reply
        assert reply["error"]["message"], reply
        assert reply["error"]["code"] not in ("internal_error", "generation_failed"), reply


@contextlib.contextmanager
def serving(folder):
    tiny_model(vocab_size=50257, n_embd=12, n_layer=1, n_positions=64, eos_token_id=50256).save_pretrained(
        folder / "tiny"
    )
    AutoTokenizer.from_pretrained(GPT2_TOKENIZER).save_pretrained(folder / "tiny")
    settings = load_settings(
        {"model": str(folder / "tiny"), "embedding_model": save_tiny_encoder(folder / "encoder")}
        | {"database_url": f"sqlite:///{folder}/queue.db", "device": "cpu", "threads": 1}
        | {"max_choices": 8, "max_beams": 4, "max_wait_s": 0.01, "max_body_bytes": 8000}
    )
    with contextlib.ExitStack() as stack:
        stack.callback((pool := ModelPool(settings)).stop)
        models = stack.enter_context(contextlib.closing(LocalServices(settings))).registry(pool)
        stack.callback((database := Database(database_url(settings), settings)).engine.dispose)
        queue = Queue(database, [GeneratorExecutor(models), EmbedderExecutor(models)])
        runner = stack.enter_context(asyncio.Runner())
        runner.get_loop().call_soon(queue.start)
        stack.callback(lambda: runner.run(queue.stop()))
        yield Server(build_app(models, Pipeline(settings), queue), runner)


def _form(content, *fields):
    named = [("purpose", "batch"), *fields]
    parts = [f'name="{name}"\r\n\r\n{value}'.encode() for name, value in named]
    parts.append(b'name="file"; filename="a.jsonl"\r\nContent-Type: text/plain\r\n\r\n' + content)
    return b"".join(b"--b\r\nContent-Disposition: form-data; %s\r\n" % part for part in parts) + b"--b--\r\n"


def _batch_line(url, custom_id="a"):
    return as_bytes({"custom_id": custom_id, "method": "POST", "url": url, "body": BATCH_BODIES[url]})


def _batch_of(file, endpoint):
    return {"input_file_id": file["id"], "endpoint": endpoint, "completion_window": "24h"}


def _every_field(schema, name=None):
    """Returns a value that has each field of a schema, for the mutator to borrow."""
    if name in VALUES:
        return VALUES[name]
    choices = schema.get("anyOf", [schema])
    if fields := {name: part for each in choices for name, part in each.get("properties", {}).items()}:
        return {name: _every_field(part, name) for name, part in fields.items()}
    first = choices[0]
    if "items" in first:
        return [_every_field(first["items"])]
    return first["enum"][-1] if "enum" in first else BY_TYPE.get(first.get("type"))


@contextlib.contextmanager
def bodies(folder):
    """An input is a route, and a body. The seeds come from the OpenAPI document, and so cover every route."""
    with serving(folder) as server:
        _, (file,) = server.upload(_batch_line("/score"))
        seeds = [lines("/v1/batches", _batch_of(file, "/score"))]
        for path, operations in server.app.openapi()["paths"].items():
            content = operations.get("post", {}).get("requestBody", {}).get("content", {})
            if body := content.get("application/json"):
                seeds += [lines(path, example["value"]) for example in body["examples"].values()]
                seeds.append(lines(path, _every_field(body["schema"])))
        paths = {seed.partition(b"\n")[0] for seed in seeds}

        def check(data):
            path, _, body = data.partition(b"\n")
            if path in paths:
                server.call("POST", path, body)

        yield Target(check, seeds)


@contextlib.contextmanager
def queries(folder):
    """An input is a method, and a path with its query string."""
    with serving(folder) as server:
        _, (file,) = server.upload(_batch_line("/score"))
        values = {"model": "tiny", "limit": 1, "wait": 0.001, "order": "asc", "purpose": "batch"}
        seeds = [b"GET /playground/main.js", b"GET /docs", b"PUT /nothing/%ff?a=%00"]
        for path, operations in server.app.openapi()["paths"].items():
            for method, operation in operations.items():
                names = [each["name"] for each in operation.get("parameters", ()) if each["in"] == "query"]
                query = "&".join(f"{name}={values.get(name, file['id'])}" for name in names)
                filled = re.sub(r"{(\w+)}", lambda name: values.get(name[1], file["id"]), path)
                seeds.append(f"{method.upper()} {filled}?{query}".encode())

        def check(data):
            if found := re.fullmatch(rb"(GET|POST|PUT|DELETE) (/[!-~]*?)/?(\?[!-~]*)?", data):
                server.call(found[1].decode(), found[2] + (found[3] or b""))

        yield Target(check, seeds)


@contextlib.contextmanager
def uploads(folder):
    """An input is a Content-Type, and a form."""
    expiry = ("expires_after[anchor]", "created_at"), ("expires_after[seconds]", 3600)
    forms = [_form(_batch_line("/score")), _form(_batch_line("/score"), *expiry)]
    with serving(folder) as server:

        def check(data):
            content_type, _, form = data.partition(b"\n")
            status, (file,) = server.call("POST", b"/v1/files", form, content_type)
            if status == 200:
                path = f"/v1/files/{file['id']}".encode()
                assert server.call("GET", path)[1] == [file]
                server.call("DELETE", path)

        kinds = [FORM, *(FORM + b"; charset=" + name for name in (b"latin-1", b"utf-7", b"unicode_escape"))]
        yield Target(check, [lines(kind, form) for kind in kinds for form in forms])


@contextlib.contextmanager
def batches(folder):
    """An input is a batch's file. If it is taken, it is run, and each of its lines must get one result."""
    with serving(folder) as server:

        def check(data):
            status, (file,) = server.upload(data)
            for endpoint in BATCH_BODIES if status == 200 else ():
                status, (batch,) = server.call("POST", b"/v1/batches", as_bytes(_batch_of(file, endpoint)))
                if status == 200:
                    return check_results(batch)

        def check_results(batch):
            while batch["status"] in ("validating", "in_progress", "finalizing"):
                server.pause()
                _, (batch,) = server.call("GET", f"/v1/batches/{batch['id']}".encode())
            assert batch["status"] == "completed", batch
            files = filter(None, (batch["output_file_id"], batch["error_file_id"]))
            results = [r for id in files for r in server.call("GET", f"/v1/files/{id}/content".encode())[1]]
            assert len({each["custom_id"] for each in results}) == batch["request_counts"]["total"]
            assert all(each["response"]["status_code"] < 500 for each in results), results

        seeds = [lines(_batch_line(url), b"", _batch_line(url, "é")) for url in BATCH_BODIES]
        yield Target(check, [*seeds, seeds[0].decode().replace("\n", "\r\n").encode("utf-16")])
