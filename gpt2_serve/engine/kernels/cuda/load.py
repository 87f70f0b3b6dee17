"""Takes the fastest path that passes its checks: overlap, serial CUDA graphs, Triton, or the reference."""

import gc
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, cast

from gpt2_serve.engine.engine import Engine
from gpt2_serve.engine.kernels.cuda.cards import card_of
from gpt2_serve.engine.kernels.cuda.checks import (
    add_matching_tiles,
    check_kernels,
    lack_of_memory,
    reference_of,
    summary,
)
from gpt2_serve.engine.kernels.cuda.engine import GpuEngine
from gpt2_serve.engine.kernels.cuda.step_checks import check_graphs, check_overlap
from gpt2_serve.engine.kernels.cuda.stream import CudaStream, DeviceStream, empty_cache
from gpt2_serve.engine.kernels.reference import ReferenceKernels
from gpt2_serve.engine.model import Model
from gpt2_serve.engine.sizing import EngineOptions, precision_on, usable_vocabulary, wants_triton
from gpt2_serve.errors import StartupError, device_failed
from gpt2_serve.models.checkpoint import Checkpoint

if TYPE_CHECKING:  # they import Triton, whose absence is one more reason to fall back
    from gpt2_serve.engine.kernels.cuda.graphs import StepGraphs
    from gpt2_serve.engine.kernels.cuda.kernels import TritonKernels

# The logits of prompts being scored that exist at once: 1,024 rows of GPT-2's, or 256 for the reference
# kernels, which hold several copies.
SCORED_LOGITS, SCORED_LOGITS_OF_REFERENCE = 1024 * 50257, 256 * 50257


def load_gpu_engine(
    checkpoint: Checkpoint, device: str, options: EngineOptions, vocab_size: int | None
) -> Engine:
    """Builds an engine whose kernels and graphs have been checked on this card.

    A lack of memory may pass, so it fails the load, and never chooses a slower path.
    """
    reference = ReferenceKernels(device, precision_on("cuda", ReferenceKernels.name, options.precision))
    with reference.scope():
        try:
            return _load(checkpoint, reference, options, usable_vocabulary(checkpoint.config, vocab_size))
        except Exception as error:
            if not (cause := lack_of_memory(error)):
                raise
        _release_memory()  # out here, the traceback no longer holds what had been loaded
    raise StartupError(f"too little memory is free to load model {checkpoint.source!r} on {device} ({cause})")


def _load(
    checkpoint: Checkpoint, reference: ReferenceKernels, options: EngineOptions, vocab_size: int
) -> Engine:
    warnings: list[str] = []
    model = _triton_model(checkpoint, reference, vocab_size, warnings) if wants_triton(options) else None
    scored_logits = SCORED_LOGITS if model else SCORED_LOGITS_OF_REFERENCE
    _release_memory()  # of the checks, before the cache is sized
    engine = GpuEngine(model or Model(checkpoint, reference), options, vocab_size)
    engine.scorer.slice_rows = max(scored_logits // checkpoint.config.vocab_size, 1)
    with ExitStack() as on_failure:
        on_failure.callback(engine.close)
        if model and options.cuda_graphs:
            try:
                _add_graphs(engine)
            except Exception as error:
                engine.graphs = engine.capture = None
                warnings.append(_fallback("the CUDA graphs", "eager steps", "cuda_graphs: false", error))
        if engine.graphs and options.overlap:
            try:
                check_overlap(engine)
            except Exception as error:
                engine.overlap = False
                warnings.append(_fallback("the overlapped steps", "serial steps", "overlap: false", error))
        _release_memory()
        on_failure.pop_all()
    engine.warnings = tuple(warnings)
    return engine


def triton_kernels(device: str) -> "TritonKernels":
    from gpt2_serve.engine.kernels.cuda.kernels import TritonKernels

    return TritonKernels(device, card_of(device))


def device_stream() -> DeviceStream:
    return CudaStream()


def _triton_model(
    checkpoint: Checkpoint, reference_kernels: ReferenceKernels, vocab_size: int, warnings: list[str]
) -> Model[Any, Any, Any] | None:
    """Returns the model if its kernels pass. The card holds one copy of the weights at a time."""
    reference = reference_of(Model(checkpoint, reference_kernels), vocab_size)
    _release_memory()
    try:
        kernels = triton_kernels(reference_kernels.device)
        model, larger_tiles = Model(checkpoint, kernels), kernels.tiles[1:]
        kernels.tiles = kernels.tiles[:1]
        invariant = check_kernels(model, reference, vocab_size)
        refused = add_matching_tiles(model, kernels, larger_tiles)
    except Exception as error:
        warnings.append(_fallback("the Triton kernels", "the reference kernels", "kernels: reference", error))
        return None
    if kernels.batch_invariant and not invariant:
        kernels.batch_invariant = False
        warnings.append("On this card the Triton kernels' last bits depend on the batch, so answers can too.")
    for tile, cause in refused.items():
        warnings.append(f"The matmuls run without their {tile} tile, so large steps are slower: {cause}")
    return model


def _add_graphs(engine: GpuEngine) -> None:
    engine.capture, engine.graphs = _capture, (graphs := _capture(engine))
    check_graphs(engine, graphs.token_buckets, graphs.pick_buckets)


def _capture(engine: Engine) -> "StepGraphs":
    from gpt2_serve.engine.kernels.cuda.graphs import StepGraphs

    return StepGraphs(engine, cast("TritonKernels", engine.kernels), device_stream())


def _release_memory() -> None:
    gc.collect()
    empty_cache()


def _fallback(failed: str, instead: str, setting: str, error: Exception) -> str:
    """Returns the warning for a fallback. Raises for a lack of memory, and after a CUDA error."""
    cause = f"{failed} failed ({summary(error)})"
    if device_failed(error):  # the process is unusable
        raise StartupError(f"{cause}. Set `{setting}` to run without them") from error
    if lack_of_memory(error):
        raise error
    return f"FALLING BACK to {instead}, which are slower: {cause}"
