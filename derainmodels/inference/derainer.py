"""A model with its settings, applied to stored pixels."""

import math
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import batched, groupby
from numbers import Real
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from derainmodels.config import DEFAULT_MODEL
from derainmodels.errors import DerainError
from derainmodels.inference import rescaling
from derainmodels.inference.batch_pixels import convert_from_rgb, convert_to_rgb
from derainmodels.inference.scale_selection import select_scales
from derainmodels.inference.streak_isolation import isolate_streaks
from derainmodels.inference.tiling import run_tiled
from derainmodels.models.forward import Maps
from derainmodels.models.onnx_model import OnnxModel
from derainmodels.models.registry import ModelReference, resolve_model
from derainmodels.models.spec import ModelSpec
from derainmodels.runtime.cuda_graphs import Outputs
from derainmodels.runtime.executor import Executor, PendingOutputs, create_executor
from derainmodels.runtime.runner import ModelRunner

type Scales = tuple[float, ...]


class DerainResult(NamedTuple):
    """The result for one image, on the input's device.

    Attributes:
        pixels: (C, H, W), in the input's dtype and channels.
        maps: the (1, h, w) float32 auxiliary maps of the first pass, each at its own resolution.
        scales: the scales that ran, fine to coarse. Empty if the image is rain-free: `pixels` is
            then the input itself, and there are no maps.
    """

    pixels: Tensor
    maps: Maps
    scales: Scales


class Derainer:
    """A loaded model with its settings. Call it with whatever `derain` takes.

    It holds the folded weights and the CUDA graphs, so create one and reuse it.

    Args:
        model: a bundled name, a weights file, `file.py:Class`, `package.module:Class`, an `.onnx`
            file, a checkpoint that spandrel recognises, or any `nn.Module`, which is copied.
        weights: a safetensors file or a PyTorch state dict to load into the model.
        device: by default the device of a given module, or else a GPU if there is one.
        precision: `"float32"`, `"float16"` or `"bfloat16"`, for the network's arithmetic. The
            default is float16 for the bundled models on a GPU, and float32 otherwise.
        strength: how much of the model's change to apply, from 0 to 1.
        scale: the network works on the image reduced this many times, and its change is applied
            at full size. Several scales run fine to coarse, and the later passes remove only
            parallel streaks. `"auto"` selects them for each image and returns a rain-free one
            unchanged. The default is `"auto"` for the bundled models, and 1 for all others.
        channel_order: `"rgb"`, or `"bgr"` for OpenCV's arrays. Files and PIL images ignore it.
    """

    def __init__(
        self,
        model: ModelReference = DEFAULT_MODEL,
        *,
        weights: str | os.PathLike[str] | None = None,
        device: torch.device | str | None = None,
        precision: torch.dtype | str | None = None,
        strength: float = 1.0,
        scale: float | Sequence[float] | Literal["auto"] | None = None,
        channel_order: Literal["rgb", "bgr"] = "rgb",
    ) -> None:
        if not 0 <= strength <= 1:
            raise DerainError(f"strength must be between 0 and 1, not {strength!r}")
        if str(channel_order).lower() not in ("rgb", "bgr"):
            raise DerainError(f"channel_order must be 'rgb' or 'bgr', not {channel_order!r}")
        self.strength: float = float(strength)
        self.channel_order: str = channel_order.lower()
        module, spec = resolve_model(model, weights)
        self.model: nn.Module = module
        self.spec: ModelSpec = spec
        scale = self.spec.default_scale if scale is None else scale
        #: `"auto"`, or the scales that run on every image, fine to coarse.
        self.scale: Scales | Literal["auto"] = "auto" if scale == "auto" else _parse_scales(scale)
        keeps_device = isinstance(model, nn.Module) or isinstance(self.model, OnnxModel)
        if device is None and not keeps_device and torch.cuda.is_available():
            device = "cuda"
        self.runner: ModelRunner = ModelRunner(self.model, self.spec, device, precision)
        self.device: torch.device = self.runner.device
        self.precision: str = self.runner.precision
        self.executor: Executor = create_executor(self.device)

    def __call__(
        self, source: Any, output: str | os.PathLike[str] | None = None, *, overwrite: bool = False
    ) -> Any:
        """`derain(source, output, overwrite=overwrite)` with this model and these settings."""
        from derainmodels.inference.api import derain_source  # It imports this module.

        return derain_source(self, source, output, overwrite)

    def select_scales(self, pixels: Tensor, cmyk: bool = False) -> Scales:
        """The scales that this derainer uses for (C, H, W) pixels; empty if they are rain-free."""
        if self.scale != "auto":
            return self.scale
        return select_scales(pixels.to(self.device), cmyk)

    def process_pixels(
        self, pixels: Tensor, cmyk: bool = False, scales: Sequence[float] | None = None
    ) -> DerainResult:
        """Derain (C, H, W) grey, RGB or CMYK pixels, with or without alpha.

        Values are uint8, uint16 or floats in [0, 1]. A given `scales` overrides the selection.
        """
        return next(self.process_frames([pixels], cmyk, scales))

    def process_frames(
        self, frames: Iterable[Tensor], cmyk: bool = False, scales: Sequence[float] | None = None
    ) -> Iterator[DerainResult]:
        """`process_pixels` for each of `frames`, which may be an (N, C, H, W) tensor.

        Consecutive frames of equal shape and scales are batched, and on a GPU transfers overlap
        with compute. At most two batches of 16 frames are read ahead, and must not be overwritten.
        """
        fixed = None if scales is None else _parse_scales(scales) if len(scales) else ()
        selected = ((x, self.select_scales(x, cmyk) if fixed is None else fixed) for x in frames)
        pending: deque[tuple[PendingOutputs, Scales]] = deque()
        for (shape, _, _, batch_scales), group in groupby(selected, _get_batch_key):
            images = (pixels for pixels, _ in group)
            if not batch_scales:
                while pending:
                    yield from self._collect_results(*pending.popleft())
                yield from (DerainResult(pixels, {}, ()) for pixels in images)
                continue
            for batch in batched(images, self.runner.get_batch_size(shape[1:])):
                pending.append((self._submit_batch(batch, cmyk, batch_scales), batch_scales))
                if len(pending) > self.executor.queue_depth:
                    yield from self._collect_results(*pending.popleft())
        while pending:
            yield from self._collect_results(*pending.popleft())

    def _submit_batch(self, batch: Sequence[Tensor], cmyk: bool, scales: Scales) -> PendingOutputs:
        # The caller's modes must not change the precision, or the kind of a graph's static tensors.
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(self.device.type, enabled=False),
        ):
            return self.executor.submit(self.derain_batch, batch, cmyk, scales, self.strength)

    def _collect_results(self, wait: PendingOutputs, scales: Scales) -> Iterator[DerainResult]:
        maps = dict(wait())
        pixels, checksum = maps.pop("pixels"), maps.pop("checksum")
        if math.isnan(checksum):
            raise DerainError(f"{self.spec.name}: returned NaN at precision {self.precision}")
        for index, image in enumerate(pixels):
            yield DerainResult(image, {name: x[index] for name, x in maps.items()}, scales)

    def derain_batch(self, pixels: Tensor, cmyk: bool, scales: Scales, strength: float) -> Outputs:
        """Stored pixels to stored pixels on the device, as a pure function that never synchronises.

        Returns `"pixels"`, the maps, and a `"checksum"` that is NaN if any value was.
        """
        size, output = pixels.shape[2:], torch.empty_like(pixels)
        checksum = torch.zeros((), device=pixels.device)

        def write_region(rows: slice, columns: slice, clean: Tensor, weight: float) -> None:
            original = pixels[..., rows, columns]
            if weight != 1:
                clean = convert_to_rgb(original, cmyk).lerp(clean, weight)
            checksum.add_(clean.sum())
            output[..., rows, columns] = convert_from_rgb(clean, original, cmyk)

        source = pixels
        maps: Maps = {}
        if scales[0] == 1:
            maps = run_tiled(
                self.runner,
                size,
                lambda rows, columns: convert_to_rgb(pixels[..., rows, columns], cmyk),
                partial(write_region, weight=strength if len(scales) == 1 else 1),
            )
            source = output
        change: Tensor | None = None
        for scale in (scale for scale in scales if scale > 1):
            image = rescaling.reduce_pixels(source, scale, cmyk)
            if change is not None:
                image = rescaling.resample(change, image.shape[2:]).add_(image).clamp_(0, 1)
            pass_change, pass_maps = self._compute_change(image)
            if scale == scales[0]:
                maps = pass_maps
            else:
                pass_change = isolate_streaks(image, pass_change)
            if change is not None:
                pass_change = rescaling.resample(pass_change, change.shape[2:]).add_(change)
            change = pass_change
        if change is not None:
            columns = slice(0, size[1])
            for rows in rescaling.split_into_strips(pixels):
                clean = rescaling.enlarge_region(change, size, rows, columns)
                clean.add_(convert_to_rgb(source[:, :, rows], cmyk)).clamp_(0, 1)
                write_region(rows, columns, clean, strength)
        return {name: x.float() for name, x in maps.items()} | {
            "pixels": output,
            "checksum": checksum,
        }

    def _compute_change(self, image: Tensor) -> tuple[Tensor, Maps]:
        """What the network adds to (N, 3, H, W) RGB, and its maps."""
        change = torch.empty_like(image, memory_format=torch.channels_last)

        def write_region(rows: slice, columns: slice, clean: Tensor) -> None:
            torch.sub(clean, image[..., rows, columns], out=change[..., rows, columns])

        maps = run_tiled(self.runner, image.shape[2:], lambda y, x: image[..., y, x], write_region)
        return change, maps


def _get_batch_key(item: tuple[Tensor, Scales]) -> tuple[Any, ...]:
    pixels, scales = item
    return pixels.shape, pixels.dtype, pixels.device, scales


def _parse_scales(scale: Any) -> Scales:
    scales = scale if isinstance(scale, list | tuple) else [scale]
    if not scales or not all(isinstance(x, Real) and 1 <= float(x) < math.inf for x in scales):
        raise DerainError(f"scale must be 'auto' or a finite number of at least 1, not {scale!r}")
    return tuple(sorted({float(x) for x in scales}))
