"""The real routes, flows, queue and database on loopback, over a generator that fails when it is told to."""

import asyncio
import contextlib
import json
import threading
from dataclasses import dataclass, field, replace

import httpx
import openai

from gpt2_serve.api.app import build_app
from gpt2_serve.api.queue.executors import GeneratorExecutor
from gpt2_serve.core.registry import Registry
from gpt2_serve.errors import ModelChanged
from gpt2_serve.jobs.queue import Queue
from gpt2_serve.messages import Chunk, Encoded, ModelInfo, Update
from gpt2_serve.models.catalog import Catalog
from tests.loopback import wait_for
from tests.rig import serving

INFO = ModelInfo(
    "fp_1", 64, 0x110000, 0, "cpu", "none", "float32", True, model_digest="first", version="first"
)


class Characters:
    async def encode(self, texts, keep, special=True):
        return [Encoded(len(text), tuple(map(ord, text[-keep:]))) for text in texts]


@dataclass
class Generator:
    """Answers with the prompt in capitals. A prompt that starts with "slow" waits for `go`."""

    model: ModelInfo = INFO
    faults: dict = field(default_factory=dict)  # by prompt: what its next attempts raise, or call
    seen: list = field(default_factory=list)
    running: list = field(default_factory=list)
    go: threading.Event = field(default_factory=threading.Event)

    def replace_model(self, name):
        self.model = replace(self.model, fingerprint=f"fp_{name}", model_digest=name, version=name)

    async def info(self, background=False):
        return self.model

    async def describe(self, constraint=None, owner=""):
        return self.model

    async def generate(self, generation, incremental):
        texts = ["".join(map(chr, prompt.ids)) for prompt in generation.prompts]
        self.seen.append(generation)
        self.running.append(texts[0])
        try:
            while texts[0].startswith("slow") and not self.go.is_set():  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            if self.faults.get(texts[0]):
                fault = self.faults[texts[0]].pop(0)
                if isinstance(fault, BaseException):
                    raise fault
                fault()
        finally:
            self.running.remove(texts[0])
        if generation.version != self.model.version:
            raise ModelChanged("The model has changed.")
        chunks = (Chunk(i, text.upper(), (1,), finish_reason="length") for i, text in enumerate(texts))
        yield Update(self.model.fingerprint, tuple(chunks))


@dataclass
class Server:
    generator: Generator
    http: httpx.Client
    client: openai.OpenAI

    def add(self, text, headers=None, **options):
        reply = self.http.post("/add_prompt/", json={"text": text} | options, headers=headers)
        assert (reply.status_code, reply.json()) == (200, {"status": "added"})
        return reply.headers["Location"]

    def result(self, location):
        return self.http.get(location, params={"wait": 30}).json()


@contextlib.contextmanager
def scripted_server(database):
    settings, generator = database.settings, Generator()
    uncached = settings.model_copy(update={"cache_bytes": 0})
    models = Registry(Catalog(uncached), lambda _: Characters(), lambda _: generator, None, None)
    queue = Queue(database, [GeneratorExecutor(models)])
    key = settings.api_keys[0].get_secret_value() if settings.api_keys else "none"
    headers = {"Authorization": f"Bearer {key}"}
    with (
        serving(build_app(models, None, queue), queue) as url,
        httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False, verify=False) as http,
        openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0) as client,
    ):
        yield Server(generator, http, client)


def jsonl(bodies, url="/v1/completions"):
    lines = (
        {"custom_id": str(i), "method": "POST", "url": url, "body": body} for i, body in enumerate(bodies)
    )
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)


def start_batch(client, bodies, url="/v1/completions", **options):
    file = client.files.create(file=("in.jsonl", jsonl(bodies, url).encode()), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=url, completion_window="24h", **options)


def finish_batch(client, batch, seconds=60):
    """The batch once it has ended, and the lines of its output and error files."""
    ended = ("completed", "cancelled", "expired")
    wait_for(lambda: client.batches.retrieve(batch.id).status in ended, seconds)
    batch = client.batches.retrieve(batch.id)
    texts = (client.files.content(i).text if i else "" for i in (batch.output_file_id, batch.error_file_id))
    return batch, *([json.loads(line) for line in text.splitlines()] for text in texts)
