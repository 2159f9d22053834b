"""The device requirements that the Triton and CUDA backends share."""

import torch

MIN_COMPUTE_CAPABILITY = (8, 0)


def get_unsupported_reason(device: torch.device, dtype: torch.dtype, emulated: bool) -> str | None:
    """With `emulated`, the kernels also accept CPU tensors."""
    if dtype == torch.float64:
        return "it has no float64 kernels"
    if device.type != "cuda":
        supported = emulated and device.type == "cpu"
        return None if supported else f"it requires GPU tensors, got device {device}"
    capability = torch.cuda.get_device_capability(device)
    if capability < MIN_COMPUTE_CAPABILITY:
        required, actual = (".".join(map(str, x)) for x in (MIN_COMPUTE_CAPABILITY, capability))
        return f"it requires compute capability {required} or newer, and {device} has {actual}"
    return None


def get_unavailable_reason() -> str | None:
    """None if at least one GPU is supported."""
    if not torch.cuda.is_available():
        return "torch finds no GPU"
    reasons = [
        get_unsupported_reason(torch.device("cuda", index), torch.float32, emulated=False)
        for index in range(torch.cuda.device_count())
    ]
    return reasons[0] if all(reasons) else None
