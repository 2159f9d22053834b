"""The backend of the Triton kernels. Triton itself is imported only when one of them runs."""

import importlib.util
import os
import shutil

import torch

from derainops.backends import gpu

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def get_unavailable_reason() -> str | None:
    if not INTERPRETED and (reason := gpu.get_unavailable_reason()):
        return reason
    if importlib.util.find_spec("triton") is None:
        return "the triton package is not installed"
    # Triton builds its driver module on first use, with the first of these that it finds.
    if not (INTERPRETED or "CC" in os.environ or shutil.which("gcc") or shutil.which("clang")):
        return "Triton requires a C compiler; install GCC or Clang, or set CC"
    return None


def get_unsupported_reason(device: torch.device, dtype: torch.dtype) -> str | None:
    return gpu.get_unsupported_reason(device, dtype, emulated=INTERPRETED)
