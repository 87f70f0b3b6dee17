"""Runs a job through each of gpt2-serve's interfaces, as the manual describes them.

Nothing here imports the package outside a worker, so another checkout can be timed in the same run.
"""

import contextlib
import json
import logging
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import httpx
from more_itertools import chunked

from benchmarks.features.jobs import STREAMS, Answers, Contender, Job, conversation
from benchmarks.features.worker import Run, in_own_process
from tests.cli.memory import COMMAND
from tests.servers import OURS, running

TEXTS_IN_A_REQUEST = 16
POLL_S = 0.05
ROUTES = {
    "stream": "/v1/completions",
    "generate": "/v1/completions",
    "chat": "/v1/chat/completions",
    "score": "/score",
    "embed": "/v1/embeddings",
}
COLUMNS = {"generate": "completion", "score": "logprob", "embed": "embedding"}  # of the rows of a file


def side_by_side(ask: Callable[[Any], Any], requests: list[Any]) -> list[Any]:
    with ThreadPoolExecutor(STREAMS) as clients:
        return list(clients.map(ask, requests))


def load_llm(model: str) -> Run:
    from gpt2_serve import LLM

    llm = LLM(model)

    def run(job: Job) -> Answers:
        if job.method == "stream":
            return side_by_side(lambda text: "".join(llm.stream(text, **job.options)), job.texts)
        inputs = list(map(conversation, job.texts)) if job.method == "chat" else job.texts
        results = getattr(llm, job.method)(inputs, progress=False, **job.options)
        if job.method == "embed":
            return list(results)
        return [result.logprob if job.method == "score" else result.text for result in results]

    return run


def command_takes(job: Job) -> bool:
    """The command streams, or chats, with one text at a time."""
    return job.method in COLUMNS or len(job.texts) == 1


def run_command(checkout: Path, where: list[str], job: Job) -> Answers:
    """`where` has the flags that say what runs the model. Many texts go from a file to a file."""
    command = [*COMMAND, job.method if job.method in COLUMNS else "generate", *where]
    for name, value in job.options.items():
        flag = name.removeprefix("guided_").replace("_", "-")
        if isinstance(value, bool):
            command.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            command.append(f"--{flag}={value}")
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    call = partial(
        subprocess.check_output, cwd=checkout, env=environment, stdin=subprocess.DEVNULL, text=True
    )
    if job.method not in COLUMNS:
        chat = ["--chat"] if job.method == "chat" else []
        return [call([*command, *chat, "--", *job.texts]).removesuffix("\n")]
    with tempfile.TemporaryDirectory() as folder:
        texts, output = Path(folder, "in.jsonl"), Path(folder, "out")
        texts.write_text("".join(json.dumps({"text": text}) + "\n" for text in job.texts))
        call([*command, f"--file={texts}", f"--output={output}", "--format=jsonl"])
        files = sorted(output.glob("*.jsonl")) if output.is_dir() else [output]  # --ray writes shards
        return [
            json.loads(row)[COLUMNS[job.method]] for file in files for row in file.read_bytes().splitlines()
        ]


def run_with_no_server(checkout: Path, model: str, mode: str, job: Job) -> Answers:
    # On `embed`, a GPT-2's name would ask for its hidden states.
    return run_command(checkout, [mode] if job.method == "embed" else [mode, f"--model={model}"], job)


def request_body(job: Job, texts: list[str]) -> dict[str, Any]:
    if job.method == "chat":
        (text,) = texts
        return job.options | {"messages": conversation(text)}
    return job.options | {"input" if job.method in ("score", "embed") else "prompt": texts}


def answers_in(job: Job, reply: Any) -> Answers:
    if job.method == "score":
        return [result["logprob"] for result in reply["results"]]
    if job.method == "embed":
        return [entry["embedding"] for entry in reply["data"]]
    return [each["message"]["content"] if job.method == "chat" else each["text"] for each in reply["choices"]]


def run_over_http(http: httpx.Client, job: Job) -> Answers:
    def post(texts: list[str]) -> Answers:
        reply = http.post(ROUTES[job.method], json=request_body(job, texts))
        return answers_in(job, reply.raise_for_status().json())

    def stream(text: str) -> str:
        with http.stream(
            "POST", ROUTES["stream"], json=request_body(job, [text]) | {"stream": True}
        ) as reply:
            events = (line.removeprefix("data: ") for line in reply.raise_for_status().iter_lines())
            chunks = (json.loads(event) for event in events if event.startswith("{"))
            return "".join(piece for chunk in chunks for piece in answers_in(job, chunk))

    if job.method == "stream":
        return side_by_side(stream, job.texts)
    requests = list(chunked(job.texts, 1 if job.method == "chat" else TEXTS_IN_A_REQUEST))
    return [answer for answers in side_by_side(post, requests) for answer in answers]


def run_in_the_queue(http: httpx.Client, job: Job) -> Answers:
    """Uploads a batch with a line for each text, waits for it, and downloads its results."""

    def call(method: str, path: str, **content: Any) -> httpx.Response:
        return http.request(method, path, **content).raise_for_status()

    route = ROUTES[job.method]
    lines = "".join(
        json.dumps({"custom_id": str(i), "method": "POST", "url": route, "body": request_body(job, [text])})
        + "\n"
        for i, text in enumerate(job.texts)
    )
    file = call("POST", "/v1/files", data={"purpose": "batch"}, files={"file": ("in.jsonl", lines.encode())})
    batch = call("POST", "/v1/batches", json={"input_file_id": file.json()["id"], "endpoint": route}).json()
    while batch["status"] in ("validating", "in_progress", "finalizing"):
        time.sleep(POLL_S)
        batch = call("GET", f"/v1/batches/{batch['id']}").json()
    if batch["error_file_id"]:
        raise RuntimeError(call("GET", f"/v1/files/{batch['error_file_id']}/content").text[:500])
    results = call("GET", f"/v1/files/{batch['output_file_id']}/content").content.splitlines()
    return [answer for line in results for answer in answers_in(job, json.loads(line)["response"]["body"])]


def load_ray_data(model: str) -> Run:
    """Starts a cluster, which ends with this process. Each job is a dataset, and so has a new actor."""
    from gpt2_serve.cluster.private_home import isolate  # or Ray would listen on every interface

    isolate()
    import ray.data

    from gpt2_serve import data

    ray.init(include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
    ray.data.DataContext.get_current().enable_progress_bars = False

    def run(job: Job) -> Answers:
        rows = [{"row": row, "text": text} for row, text in enumerate(job.texts)]
        dataset = ray.data.from_items(rows, override_num_blocks=1).map_batches(
            getattr(data, job.method.capitalize()),
            fn_constructor_kwargs=job.options if job.method == "embed" else job.options | {"model": model},
            batch_format="pyarrow",
            batch_size=1024,
            num_cpus=ray.cluster_resources()["CPU"],
        )
        return [row[COLUMNS[job.method]] for row in sorted(dataset.take_all(), key=lambda row: row["row"])]

    return run


def in_bulk(job: Job) -> bool:
    return job.method in COLUMNS


@contextlib.contextmanager
def with_no_ray(checkout: Path, model: str) -> Iterator[list[Contender]]:
    local = partial(run_with_no_server, checkout, model, "--local")
    with in_own_process(partial(load_llm, model), checkout) as llm:
        yield [Contender("LLM", llm), Contender("local", local, command_takes, loads_each_time=True)]


@contextlib.contextmanager
def with_a_server(checkout: Path, model: str) -> Iterator[list[Contender]]:
    with (
        running(model, OURS, checkout, {"PYTHONPATH": str(checkout)}) as (url, _),
        httpx.Client(base_url=url, timeout=600, trust_env=False) as http,
    ):
        yield [
            Contender("http", partial(run_over_http, http)),
            Contender("client", partial(run_command, checkout, [f"--url={url}"]), command_takes),
            Contender("queue", partial(run_in_the_queue, http), lambda job: job.method != "stream"),
        ]


@contextlib.contextmanager
def with_ray_data(checkout: Path, model: str) -> Iterator[list[Contender]]:
    with in_own_process(partial(load_ray_data, model), checkout) as run:
        yield [Contender("data", run, in_bulk, loads_each_time=True)]


@contextlib.contextmanager
def with_the_ray_flag(checkout: Path, model: str) -> Iterator[list[Contender]]:
    yield [
        Contender("ray", partial(run_with_no_server, checkout, model, "--ray"), in_bulk, loads_each_time=True)
    ]


# The stages run one after another, since an idle cluster takes time from all that runs beside it.
STAGES = {
    ("LLM", "local"): with_no_ray,
    ("http", "client", "queue"): with_a_server,
    ("data",): with_ray_data,
    ("ray",): with_the_ray_flag,
}
INTERFACES = [name for names in STAGES for name in names]
