"""Takes the fastest path that passes its checks: Triton with CUDA graphs, Triton, or the reference."""

import gc
from typing import TYPE_CHECKING, Any

import torch

from gpt2_serve.engine.checkpoint import Checkpoint
from gpt2_serve.engine.engine import Engine
from gpt2_serve.engine.kernels.cuda.checks import check_graphs, check_kernels
from gpt2_serve.engine.kernels.reference import ReferenceKernels
from gpt2_serve.engine.model import Model
from gpt2_serve.engine.sizing import EngineOptions, build_engine, usable_vocabulary
from gpt2_serve.errors import StartupError, device_failed

if TYPE_CHECKING:  # these import Triton, whose absence is one more reason to fall back
    from gpt2_serve.engine.kernels.cuda.graphs import Capture
    from gpt2_serve.engine.kernels.cuda.kernels import TritonKernels


def load_gpu_engine(
    checkpoint: Checkpoint, device: str, options: EngineOptions, vocab_size: int | None
) -> Engine:
    """Builds an engine whose kernels and graphs have been checked on this card."""
    reference = ReferenceKernels(device, options.precision)
    with reference.scope():
        return _load(checkpoint, reference, options, vocab_size)


def _load(
    checkpoint: Checkpoint, reference: ReferenceKernels, options: EngineOptions, vocab_size: int | None
) -> Engine:
    model: Model[Any, Any, Any] = Model(checkpoint, reference)
    warnings: list[str] = []
    kernels = None
    if options.kernels == "auto" and options.precision == "float16":
        try:
            kernels = triton_kernels(reference.device)
            model = _checked(
                checkpoint, kernels, model, usable_vocabulary(checkpoint.config, vocab_size), warnings
            )
        except Exception as error:
            kernels = None
            warnings.append(
                _fallback("the Triton kernels", "the reference kernels", "kernels: reference", error)
            )
    _release_memory()  # of the model that lost, before the cache is sized

    engine = build_engine(model, options, vocab_size)
    if kernels and options.cuda_graphs:
        try:
            _add_graphs(engine, kernels)
        except Exception as error:
            engine.graphs = None
            warnings.append(_fallback("the CUDA graphs", "eager steps", "cuda_graphs: false", error))
    _release_memory()
    engine.warnings = tuple(warnings)
    return engine


def triton_kernels(device: str) -> "TritonKernels":
    from gpt2_serve.engine.kernels.cuda.cards import card_for
    from gpt2_serve.engine.kernels.cuda.kernels import TritonKernels

    return TritonKernels(device, card_for(torch.cuda.get_device_capability(device)))


def graph_capture() -> "Capture":
    from gpt2_serve.engine.kernels.cuda.graphs import CudaCapture

    return CudaCapture()


def _checked(
    checkpoint: Checkpoint,
    kernels: "TritonKernels",
    reference: Model[Any, Any, Any],
    vocab_size: int,
    warnings: list[str],
) -> Model[Any, Any, Any]:
    model = Model(checkpoint, kernels)
    if not check_kernels(model, reference, vocab_size) and kernels.batch_invariant:
        kernels.batch_invariant = False
        warnings.append("On this card the Triton kernels' last bits depend on the batch, so answers can too.")
    return model


def _add_graphs(engine: Engine, kernels: "TritonKernels") -> None:
    from gpt2_serve.engine.kernels.cuda.graphs import DecodeGraphs

    max_rows = engine.scheduler.max_rows
    graphs = DecodeGraphs(engine.model, kernels, engine.caches, engine.vocab_size, max_rows, graph_capture())
    engine.graphs = graphs
    check_graphs(engine, [below + 1 for below in (0, *graphs.buckets[:-1])])  # each as padded as it can be


def _release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _fallback(failed: str, instead: str, setting: str, error: Exception) -> str:
    """Returns the warning for a fallback. Raises after a CUDA error, which leaves the process unusable."""
    cause = f"{failed} failed ({type(error).__name__}: {' '.join(str(error).split())[:300]})"
    if device_failed(error):
        raise StartupError(f"{cause}. Set `{setting}` to run without them") from error
    return f"FALLING BACK to {instead}, which are slower: {cause}"
