"""What stands in for a card: the interpreter, recorded launches, and a graph's semantics."""

import contextlib
import dataclasses
import inspect
from unittest import mock

import torch
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

from gpt2_serve.engine.kernels.cuda.cards import card_for, card_of
from gpt2_serve.engine.kernels.cuda.kernels import TritonKernels
from gpt2_serve.engine.kernels.cuda.stream import CudaStream
from tests.cuda import DEVICE


class Recording(TorchDispatchMode):
    """As a CUDA graph does, it keeps each operation's scalars and addresses, and none of the Python."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})

        def repeat():
            for old, new in zip(
                tree_leaves(result), tree_leaves(operation(*args, **kwargs or {})), strict=True
            ):
                old.copy_(new)

        if not operation.is_view:
            self.steps.append(repeat)
        return result

    def replay(self):
        for step in self.steps:
            step()


def record(step):
    with Recording() as recording:
        outputs = step()
    return recording.replay, outputs


def patching_once():
    """Saves a third of a launch: the interpreter patches its language anew at each call within a kernel."""
    if not hasattr(interpreter, "_patch_lang"):
        return contextlib.nullcontext()
    patch, scopes = interpreter._patch_lang, {}

    def once_for_each_module(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    return mock.patch.object(interpreter, "_patch_lang", once_for_each_module)


def without_overflow_checks():
    """Saves a third more: the interpreter tests integer arithmetic for overflow, and discards the answers."""
    builder = getattr(interpreter, "interpreter_builder", None)
    if builder is None or builder.options.debug or not hasattr(builder.options, "sanitize_overflow"):
        return contextlib.nullcontext()
    return mock.patch.object(
        builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)
    )


class InterpretedKernels(TritonKernels):
    def launch(self, kernel, grid, *arguments, **constants):
        # Older interpreters cannot loop up to a run-time value, and a card would not pipeline a `while`.
        named = zip(inspect.signature(kernel.fn).parameters, arguments, strict=False)
        arguments = [tl.constexpr(value) if name.endswith("depth") else value for name, value in named]

        def run():
            with patching_once(), without_overflow_checks():
                TritonKernels.launch(self, kernel, grid, *arguments, **constants)

        if isinstance(recording := _get_current_dispatch_mode(), Recording):
            recording.steps.append(run)  # and, as under a real capture, it does not run now
        else:
            with _disable_current_modes():
                run()


class DryKernels(TritonKernels):
    """On the meta device: shapes with no data. It notes each launch, and runs none."""

    def __init__(self, card):
        super().__init__(torch.device("meta"), card)
        self.launches = []

    def launch(self, kernel, grid, *arguments, **constants):
        if any(isinstance(argument, torch.Tensor) and not argument.is_meta for argument in arguments):
            raise RuntimeError("a kernel was given a tensor on the host")
        self.launches.append((kernel, arguments, constants))


def kernels_here(capability=(8, 0)):
    """On a GPU, its own card's kernels, unless a T4's are asked for."""
    if DEVICE.type == "cpu":
        return InterpretedKernels(DEVICE, card_for(capability))
    card = card_of(DEVICE)
    return TritonKernels(DEVICE, card_for(capability, amd=card.amd) if capability < (8, 0) else card)


def sum_in_order(patch):
    """Makes the interpreter add as tensor cores do, 16 terms at a time. BLAS's order depends on the shape."""

    def dot(self, a, b, sums, *options):
        result = sums.data
        for k in range(0, len(b.data), 16):
            terms = a.data[:, k : k + 16, None].astype(float) * b.data[k : k + 16]
            result = (result + terms.sum(axis=1)).astype(result.dtype)
        return interpreter.TensorHandle(result, sums.dtype.scalar)

    patch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)


class ImmediateStream:
    """Does at once whatever it is given."""

    def __init__(self, capture=record):
        self.capture = capture

    def copy(self, target, source):
        target.copy_(source)

    def mark(self):
        return lambda: None


def stream_here():
    return CudaStream() if DEVICE.type == "cuda" else ImmediateStream()
