"""Starts a generator's thread as a replica does, on a machine that may lack the server's libraries."""

import atexit
import gc
import sys
from dataclasses import asdict, fields
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from benchmarks.traffic import default_of
from gpt2_serve.engine.sizing import EngineOptions
from gpt2_serve.machine import heap
from gpt2_serve.services.generator.model_pool import ModelPool

SETTINGS = {field.name for field in fields(EngineOptions)} - {"fill_device", "shared"}


def start(folder: Path, options: EngineOptions) -> Any:
    settings: Any = SimpleNamespace(
        model=str(folder),
        names=("model",),
        models={},
        model_memory_bytes=None,
        work_timeout_s=None,
        revision=None,
        tokenizer=None,
        base_model=None,
        base_revision=None,
        max_model_len=None,
        generation_config="none",
        chat_template=None,
        max_waiting_rows=sys.maxsize,
        max_waiting_tokens=sys.maxsize,
        model_dump=lambda include: {k: v for k, v in asdict(options).items() if k in SETTINGS},
    )
    thread = default_of(ModelPool(settings))
    heap.freeze()
    atexit.register(gc.unfreeze)  # or Triton reports leaks at exit
    return thread
