"""What a new process runs for its first score, imports included. It prints that, and its peak memory."""

import re
import sys
from pathlib import Path

TEXT = "The cat sat on the mat."


def with_llm(model: str) -> float:
    from gpt2_serve import LLM

    return LLM(model).score(TEXT)[0].logprob


def with_transformers(model: str) -> float:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = tokenizer(tokenizer.bos_token + TEXT, return_tensors="pt").input_ids
    with torch.inference_mode():
        loss = AutoModelForCausalLM.from_pretrained(model)(ids, labels=ids).loss
    return float(-loss * (ids.shape[1] - 1))


if __name__ == "__main__":
    logprob = {"LLM": with_llm, "transformers": with_transformers}[sys.argv[1]](sys.argv[2])
    # Not from getrusage, whose peak starts from that of the parent process.
    (peak_kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    print(logprob, peak_kib, flush=True)
