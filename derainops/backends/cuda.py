"""The backend of the CUDA C++ kernels, which are built only where nvcc is found."""

import functools
import importlib
import os
from collections.abc import Sequence
from types import ModuleType

import torch

from derainops import torch_internals
from derainops.backends import gpu
from derainops.backends.buffers import OptionalTensors, export_capsules

#: Runs the kernels' own code on CPU tensors, one GPU thread after another.
EMULATED = os.environ.get("DERAINOPS_EMULATE_CUDA") == "1"


@functools.cache
def _load_module() -> ModuleType:
    return importlib.import_module("derainops._cuda")


def get_unavailable_reason() -> str | None:
    try:
        module = _load_module()
    except ImportError as error:
        return f"the CUDA kernels did not load ({error}); reinstall with nvcc on the PATH"
    return None if EMULATED else gpu.get_unavailable_reason() or module.driver_error()


def get_unsupported_reason(device: torch.device, dtype: torch.dtype) -> str | None:
    return gpu.get_unsupported_reason(device, dtype, emulated=EMULATED)


def launch(
    kernel_name: str, inputs: OptionalTensors, outputs: OptionalTensors, options: Sequence[float]
) -> None:
    """Enqueue one kernel on torch's current stream for the device of `inputs[0]`."""
    assert inputs[0] is not None
    on_gpu = inputs[0].is_cuda
    stream = torch_internals.get_current_stream_handle(inputs[0].get_device()) if on_gpu else 0
    _load_module().run(
        on_gpu, stream, kernel_name, export_capsules(inputs), export_capsules(outputs), options
    )
