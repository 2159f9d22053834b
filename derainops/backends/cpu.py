"""The backend of the native CPU kernels."""

import importlib
from collections.abc import Sequence
from types import ModuleType

import torch

from derainops import torch_internals
from derainops.backends.buffers import OptionalTensors, export_capsules


def _load_module() -> tuple[ModuleType | None, int | None, str | None]:
    try:
        module = importlib.import_module("derainops._cpu")
        return module, torch_internals.get_parallel_for_address(), None
    except (ImportError, AttributeError, OSError) as error:
        return None, None, f"the native kernels did not load ({error}); reinstall with GCC or Clang"


def _get_supported_targets(built_targets: Sequence[str]) -> list[str]:
    capability = torch.backends.cpu.get_cpu_capability()
    extensions = {"AVX2": ["avx2"], "AVX512": ["avx2", "avx512"]}.get(capability, [])
    return [name for name in ("baseline", *extensions) if name in built_targets]


_module, _parallel_for_address, _load_error = _load_module()

#: The instruction sets that this machine supports, narrowest first, and the one in use.
targets = _get_supported_targets(_module.targets) if _module else []
target = targets[-1] if targets else None


def get_unavailable_reason() -> str | None:
    return _load_error


def get_unsupported_reason(device: torch.device, dtype: torch.dtype) -> str | None:
    return None if device.type == "cpu" else f"it requires CPU tensors, got device {device}"


def advise_huge_pages(x: torch.Tensor) -> None:
    """Speed up the page faults of a new dense tensor. Kernels do this for their own outputs."""
    assert _module is not None
    _module.advise_huge_pages(x.data_ptr(), x.nbytes)


def launch(
    kernel_name: str, inputs: OptionalTensors, outputs: OptionalTensors, options: Sequence[float]
) -> None:
    """Fill `outputs`. The kernels support float32 and float64; half precision is converted here."""
    assert _module is not None
    inputs = [x if x is None or x.itemsize > 2 else x.float() for x in inputs]
    buffers = [
        x if x is None or x.itemsize > 2 else torch.empty_like(x, dtype=torch.float32)
        for x in outputs
    ]
    _module.run(
        target,
        _parallel_for_address,
        torch.get_num_threads(),
        kernel_name,
        export_capsules(inputs),
        export_capsules(buffers),
        options,
    )
    for output, buffer in zip(outputs, buffers, strict=True):
        if output is not buffer and output is not None and buffer is not None:
            output.copy_(buffer)
