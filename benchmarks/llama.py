"""llama.cpp as a peer: its weights, its best settings, its server. scripts/install-peers builds it."""

import contextlib
import json
import os
import re
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import httpx

from gpt2_serve.text.vocabulary import load_vocabulary
from tests.loopback import free_port
from tests.workloads import Workload

KINDS = {"F16": 16, "Q8_0": 8}  # and the bits of their weights
CANDIDATES = (
    ("--flash-attn", "on", "--no-kv-unified"),
    ("--flash-attn", "off", "--no-kv-unified"),
    ("--flash-attn", "on", "--kv-unified"),
)
# Its own prompt lookup. The default n-gram, of 12 tokens, is too long for these short texts.
LOOKUPS = tuple(
    ("--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", n, "--spec-ngram-simple-size-m", m)
    for n, m in (("2", "3"), ("3", "7"))
)
NAMES = {"wte": "token_embd", "wpe": "position_embd", "ln_f": "output_norm", "h": "blk"}
NAMES |= {"ln_1": "attn_norm", "attn.c_attn": "attn_qkv", "attn.c_proj": "attn_output"}
NAMES |= {"ln_2": "ffn_norm", "mlp.c_fc": "ffn_up", "mlp.c_proj": "ffn_down"}


def write_weights(oracle: Any, model: str, folder: Path) -> dict[str, Path]:
    """Returns a file for each of KINDS."""
    source, files = folder / "f32.gguf", {kind: folder / f"{kind}.gguf" for kind in KINDS}
    config, bpe = oracle.config, json.loads(load_vocabulary(model).tokenizer.to_str())["model"]
    writer = gguf.GGUFWriter(source, "gpt2")
    writer.add_block_count(config.n_layer)
    writer.add_context_length(config.n_positions)
    writer.add_embedding_length(config.n_embd)
    writer.add_feed_forward_length(4 * config.n_embd)
    writer.add_head_count(config.n_head)
    writer.add_layer_norm_eps(config.layer_norm_epsilon)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
    writer.add_token_merges([" ".join(pair) for pair in bpe["merges"]])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_add_bos_token(False)
    for name, tensor in oracle.transformer.named_parameters():
        part, kind = name.rsplit(".", 1)
        parts = part.split(".", 2)
        array = tensor.detach().numpy()
        array = array.T.copy() if len(parts) > 1 and array.ndim == 2 else array  # Conv1D's are [in, out]
        writer.add_tensor(".".join([*(NAMES.get(each, each) for each in parts), kind]), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    for kind, file in files.items():
        subprocess.run(["llama-quantize", source, file, kind], check=True, capture_output=True)
    return files


def batch_seconds(weights: Path, flags: tuple[str, ...], workload: Workload) -> float:
    """Times a greedy workload's shape on its own benchmark, which does not even pick tokens.

    A sampled one is timed by its server's own clock, which leaves out HTTP.
    """
    if workload.temperature:
        timings = [reply["timings"] for reply in _replies(weights, flags, workload)]
        return float(
            sum(each["prompt_ms"] + each["predicted_ms"] for each in timings) / 1000 / workload.clients
        )
    request, batches = workload.requests[0], len(workload.requests) // workload.clients
    # The first new token comes of the prompt's pass.
    sizes = "-npp", str(len(request.prompt)), "-ntg", str(request.new_tokens - 1)
    command = ["llama-batched-bench", *_common(weights, workload, flags), *sizes, "--output-format", "jsonl"]
    command += ["-npl", ",".join([str(workload.clients)] * batches)]
    for _ in range(5):  # it sometimes exits before its last line is written
        output = subprocess.run(command, check=True, capture_output=True, text=True)
        times = re.findall(r'"t": ([0-9.]+)', output.stdout + output.stderr)
        if len(times) == batches:
            return sum(map(float, times))
    raise SystemExit(f"llama-batched-bench gave no time for {workload.name}: {output.stderr}")


@contextlib.contextmanager
def server(weights: Path, flags: tuple[str, ...], workload: Workload) -> Iterator[str]:
    """Yields its URL. Prompt caches are off, and so are its default top_k and min_p."""
    port = free_port()
    command = ["llama-server", *_common(weights, workload, flags), "--parallel", str(workload.clients)]
    command += ["--host", "127.0.0.1", "--port", str(port), "--offline", "--no-cache-prompt"]
    command += ["--cache-ram", "0", "--samplers", "temperature;top_p"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            for _ in range(600):
                with contextlib.suppress(httpx.HTTPError):
                    httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).raise_for_status()
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def generate(weights: Path, flags: tuple[str, ...], workload: Workload) -> list[list[int]]:
    """A batch workload's tokens, to be checked."""
    return [reply["tokens"] for reply in _replies(weights, flags, workload)]


def _replies(weights: Path, flags: tuple[str, ...], workload: Workload) -> list[dict[str, Any]]:
    body: dict[str, Any] = {"prompt": [request.prompt for request in workload.requests], "ignore_eos": True}
    body |= {"temperature": workload.temperature, "top_p": workload.top_p}
    body |= {"n_predict": workload.requests[0].new_tokens, "return_tokens": True}
    with server(weights, flags, workload) as url:
        replies = httpx.post(f"{url}/completion", json=body, timeout=600, trust_env=False).json()
    return replies if isinstance(replies, list) else [replies]


def _common(weights: Path, workload: Workload, flags: tuple[str, ...]) -> list[str]:
    """Its context is as small as the workload allows. It comes in multiples of 256 tokens."""
    longest = max(len(request.prompt) + request.new_tokens for request in workload.requests)
    context = workload.clients * -(-longest // 256) * 256
    return ["--model", str(weights), "--threads", str(os.cpu_count()), "--ctx-size", str(context), *flags]
