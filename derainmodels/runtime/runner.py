"""Runs any network on one device, at one precision."""

import math
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from derainmodels.config import PRECISIONS
from derainmodels.errors import DerainError, summarize_error
from derainmodels.models.architectures import get_config
from derainmodels.models.folding import fold_weights
from derainmodels.models.forward import Maps, copy_module, run_model
from derainmodels.models.onnx_model import OnnxModel
from derainmodels.models.spec import ModelSpec
from derainops import accelerate_model

MAX_BATCH_SIZE = 16
# Pixels per batch. Larger batches use more memory and are no faster.
_CPU_BATCH_PIXELS, _GPU_BATCH_PIXELS = 1 << 17, 1 << 22


class ModelRunner:
    """An inference copy of `module`, as a pure function on device tensors.

    It never synchronises with the host, so callers can batch it and capture it in a CUDA graph.

    Args:
        module: left unchanged. Later changes to it do not reach the runner.
        spec: its constraints.
        device: by default the module's.
        precision: of the network's arithmetic; the image and the residual sum stay float32. By
            default float16 for a built-in network with bounded grids on a GPU, else float32.
    """

    def __init__(
        self,
        module: nn.Module,
        spec: ModelSpec,
        device: torch.device | str | None = None,
        precision: torch.dtype | str | None = None,
    ) -> None:
        self.spec, self.device = spec, _select_device(module, device)
        is_built_in = get_config(module) is not None
        if precision is None:
            # Recurrences over an unbounded grid can overflow float16.
            is_safe = is_built_in and spec.tile_size is not None
            precision = "float16" if is_safe and self.device.type == "cuda" else "float32"
        self.precision = str(precision).removeprefix("torch.")
        if self.precision not in PRECISIONS:
            raise DerainError(
                f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}"
            )
        self.dtype: torch.dtype = getattr(torch, self.precision)
        if isinstance(module, OnnxModel) and (self.device.type, self.dtype) != (
            "cpu",
            torch.float32,
        ):
            raise DerainError(
                f"{spec.name}: an ONNX model runs on the CPU at its own precision, "
                f"not with device={self.device} and precision={self.precision}"
            )
        self.tile_size = spec.tile_size
        if is_built_in and spec.tile_size and self.dtype != torch.float32:
            # Twice the pixels fit the same memory, and these networks' tiling is exact.
            self.tile_size = math.ceil(spec.tile_size * math.sqrt(2))
        module = copy_module(module).float().eval().requires_grad_(False)
        if is_built_in:
            module = fold_weights(module).to(self.dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        else:
            module = accelerate_model(module)
        # Built-in networks cast their own inputs. Autocast keeps others' residual sums in float32.
        self._uses_autocast = not is_built_in and self.dtype != torch.float32
        # Other networks may call `view`, which needs the layout that they were written for.
        self._memory_format = torch.channels_last if is_built_in else torch.contiguous_format
        self.module = module.to(self.device).requires_grad_(False)

    def __call__(self, image: Tensor) -> tuple[Tensor, Maps]:
        """(N, 3, H, W) float32 RGB to the result in [0, 1], and the auxiliary maps."""
        image = image.contiguous(memory_format=self._memory_format)
        autocast: AbstractContextManager[object] = nullcontext()
        if self._uses_autocast:
            autocast = torch.autocast(self.device.type, self.dtype, cache_enabled=False)
        with autocast:
            result, maps = run_model(self.module, self.spec, image)
        return result.float().clamp(0, 1), maps

    def get_batch_size(self, size: tuple[int, ...]) -> int:
        """How many images or tiles of (height, width) to process in one call."""
        budget = _CPU_BATCH_PIXELS if self.device.type == "cpu" else _GPU_BATCH_PIXELS
        return max(1, min(budget // math.prod(size), MAX_BATCH_SIZE))


def _select_device(module: nn.Module, device: torch.device | str | None) -> torch.device:
    if device is None:
        return next(module.parameters(), torch.empty(0)).device
    try:
        # Allocating validates the device, and resolves "cuda" to an index.
        return torch.empty(1, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise DerainError(f"cannot use device {device}: {summarize_error(error, 160)}") from error
