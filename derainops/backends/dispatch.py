"""Selects the implementation of an op."""

import functools
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

from derainops import torch_internals
from derainops.backends import cpu, cuda, triton
from derainops.tensors import is_autocast_active

BACKENDS: dict[str, ModuleType] = {"cpu": cpu, "triton": triton, "cuda": cuda}
BACKEND_NAMES = ("reference", *BACKENDS)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.forced_backend: str | None = None
        #: The activation checkpoint that encloses the innermost `backend()` block.
        self.enclosing_checkpoint: Any = None


_state = _ThreadState()


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Force `"reference"`, `"cpu"`, `"triton"` or `"cuda"` in this thread.

    It also applies to the backward pass of whatever ran inside the block. An op that the backend
    does not implement selects its default; one that it implements but cannot run raises
    `RuntimeError` with the reason.
    """
    if name not in BACKEND_NAMES:
        raise ValueError(f"unknown backend {name!r}; expected one of {', '.join(BACKEND_NAMES)}")
    with _set_forced_backend(name):
        yield


@contextmanager
def _set_forced_backend(name: str | None) -> Iterator[None]:
    previous = _state.forced_backend, _state.enclosing_checkpoint
    _state.forced_backend = name
    _state.enclosing_checkpoint = torch_internals.get_checkpoint_frame()
    try:
        yield
    finally:
        _state.forced_backend, _state.enclosing_checkpoint = previous


def get_forced_backend() -> str | None:
    """The backend that the caller has forced, if any. ONNX export forces the reference."""
    if is_exporting_onnx():
        return "reference"
    name = _state.forced_backend
    frame = torch_internals.get_checkpoint_frame()
    # A checkpoint must recompute on the backend of its forward pass, wherever backward() is called.
    if frame not in (None, _state.enclosing_checkpoint) and not hasattr(frame, "forced_backend"):
        frame.forced_backend = name
        frame.recompute_fn = _set_forced_backend(name)(frame.recompute_fn)
    return name


def runs_eagerly_on_cpu(x: object) -> bool:
    """Whether a layer may take a path that exists only for the CPU kernels.

    Traced graphs never do, so that they stay portable to other devices.
    """
    return (
        isinstance(x, torch.Tensor)
        and not torch_internals.is_tracing()
        and x.is_cpu
        and x.itemsize >= 4
        and not is_autocast_active(x)
        and not torch_internals.is_function_transform_active()
        and get_forced_backend() in (None, "cpu")
        and cpu.get_unavailable_reason() is None
    )


def is_exporting_onnx() -> bool:
    return torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()


def backend_status() -> dict[str, str | None]:
    """For each backend, why it cannot run on this machine, or None if it can."""
    reasons = {name: module.get_unavailable_reason() for name, module in BACKENDS.items()}
    return {"reference": None} | reasons


def check_backend(name: str, device: torch.device, dtype: torch.dtype) -> None:
    """Raise `RuntimeError` if the backend cannot run on such tensors."""
    if reason := _get_rejection_reason(name, device, dtype):
        raise RuntimeError(f"the {name!r} backend cannot run: {reason}")


def select_default_backend(
    gpu_backends: Sequence[str], device: torch.device, dtype: torch.dtype
) -> str:
    """The first backend that can run on such tensors, or else `"reference"`.

    Falling back warns, unless no kernel exists for that device type and dtype.
    """
    candidates: Sequence[str] = ()
    if device.type in ("cpu", "meta"):
        candidates = ("cpu",)
    elif device.type == "cuda" and dtype != torch.float64:
        candidates = gpu_backends
    reasons = []
    for name in candidates:
        reasons.append(_get_rejection_reason(name, device, dtype))
        if reasons[-1] is None:
            return name
    if reasons:
        warn_of_fallback(reasons[0])
    return "reference"


@functools.cache
def warn_of_fallback(reason: str) -> None:
    """Warn once for each `reason`."""
    warnings.warn(f"derainops is falling back to its slower reference: {reason}", stacklevel=2)


def _get_rejection_reason(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type == "meta":
        return None
    module = BACKENDS[name]
    return module.get_unavailable_reason() or module.get_unsupported_reason(device, dtype)
