"""The peers that run in process: OpenVINO GenAI, llama.cpp, CTranslate2 and transformers."""

import contextlib
import json
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import ctranslate2
import torch
from transformers import AutoTokenizer

from benchmarks import llama
from gpt2_serve.text.vocabulary import load_vocabulary
from tests.oracle import greedy_contender
from tests.workloads import Contender, Request, Workload, timed

PAGED = {"scheduler_config": {"enable_prefix_caching": False, "max_num_batched_tokens": 1024}}
STATEFUL = {"ATTENTION_BACKEND": "SDPA"}
LOOKUP = PAGED | {"prompt_lookup": True}


@dataclass(frozen=True)
class Setup:
    """One choice of an entrant's settings."""

    generate: Contender
    seconds: Callable[[Workload], float]

    @classmethod
    def of(cls, generate: Contender) -> "Setup":
        return cls(generate, lambda workload: timed(partial(generate, workload)))


@dataclass(frozen=True, eq=False)
class Entrant:
    name: str
    bits: int  # of a weight
    setups: list[Setup]  # the fastest on each workload counts
    speculates: bool = False


@contextlib.contextmanager
def running(oracle: Any, model: str, gguf: dict[str, Path], folder: Path) -> Iterator[list[Entrant]]:
    saved = folder / "transformers"
    oracle.save_pretrained(saved)
    AutoTokenizer.from_pretrained(model).save_pretrained(saved)
    for kind in ("fp16", "int8"):
        export = "openvino-python", "-m", "optimum.commands.optimum_cli", "export", "openvino"
        options = "--task", "text-generation-with-past", "--weight-format", kind, "--model", str(saved)
        subprocess.run([*export, *options, folder / kind], check=True, capture_output=True)
    ctranslate2.converters.TransformersConverter(str(saved)).convert(str(folder / "ctranslate2"))

    with contextlib.ExitStack() as processes:

        def openvino(kind: str, *choices: dict[str, Any]) -> list[Setup]:
            return [Setup.of(processes.enter_context(_openvino(folder / kind, each))) for each in choices]

        yield [
            Entrant("OpenVINO fp16", 16, openvino("fp16", PAGED, STATEFUL)),
            Entrant("OpenVINO int8", 8, openvino("int8", PAGED, STATEFUL)),
            Entrant("OpenVINO fp16, prompt lookup", 16, openvino("fp16", LOOKUP), True),
            Entrant("OpenVINO int8, prompt lookup", 8, openvino("int8", LOOKUP), True),
            *(Entrant(f"llama.cpp {kind}", bits, _llama(gguf[kind])) for kind, bits in llama.KINDS.items()),
            Entrant("CTranslate2 float32", 32, [Setup.of(_ctranslate(folder / "ctranslate2", model))]),
            Entrant("transformers float32", 32, [Setup.of(_in_batches(greedy_contender(oracle)))]),
        ]


def _in_batches(generate: Contender) -> Contender:
    """Lets a contender that takes one batch run a workload with more requests than clients."""

    def run(workload: Workload) -> list[list[int]]:
        size, requests = workload.clients, workload.requests
        batches = (replace(workload, requests=requests[i : i + size]) for i in range(0, len(requests), size))
        return [output for batch in batches for output in generate(batch)]

    return run


@contextlib.contextmanager
def _openvino(folder: Path, properties: dict[str, Any]) -> Iterator[Contender]:
    script = Path(__file__).with_name("openvino_process.py")
    command = ["openvino-python", str(script), str(folder), json.dumps(properties)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def generate(workload: Workload) -> list[list[int]]:
            assert process.stdout
            prompts = [request.prompt for request in workload.requests]
            batch = prompts, workload.requests[0].new_tokens, workload.temperature, workload.top_p
            print(json.dumps(batch), file=process.stdin, flush=True)
            tokens: list[list[int]] = json.loads(process.stdout.readline())
            return tokens

        generate(Workload("warm-up", 1, [Request([1, 2], 2)]))
        yield _in_batches(generate)


def _llama(weights: Path) -> list[Setup]:
    return [
        Setup(partial(llama.generate, weights, flags), partial(llama.batch_seconds, weights, flags))
        for flags in llama.CANDIDATES
    ]


def _ctranslate(folder: Path, model: str) -> Contender:
    """In float32 alone: in int8 its text fails the check."""
    generator = ctranslate2.Generator(
        str(folder), compute_type="float32", intra_threads=torch.get_num_threads()
    )
    name = load_vocabulary(model).tokenizer.id_to_token

    def generate(workload: Workload) -> list[list[int]]:
        results = generator.generate_batch(
            [[name(token) for token in request.prompt] for request in workload.requests],
            max_length=workload.requests[0].new_tokens,
            end_token=[],
            include_prompt_in_result=False,  # or it reads the prompt a token at a time
        )
        return [result.sequences_ids[0] for result in results]

    return _in_batches(generate)
