"""`derain`, the one-call Python interface."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, tee
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from derainmodels.config import DEFAULT_MODEL
from derainmodels.errors import DerainError
from derainmodels.inference.derainer import Derainer
from derainmodels.inference.file_jobs import derain_path
from derainmodels.inference.image_types import decode_image
from derainmodels.models.registry import ModelReference
from derainmodels.models.serialization import get_bundled_weights


def derain(
    source: Any,
    output: str | os.PathLike[str] | None = None,
    *,
    model: ModelReference = DEFAULT_MODEL,
    weights: str | os.PathLike[str] | None = None,
    device: torch.device | str | None = None,
    precision: torch.dtype | str | None = None,
    strength: float = 1.0,
    scale: float | Sequence[float] | Literal["auto"] | None = None,
    channel_order: Literal["rgb", "bgr"] = "rgb",
    overwrite: bool = False,
) -> Any:
    """Remove the rain from `source`, and return the same kind of object.

    The arguments from `model` to `channel_order` are those of `Derainer`.

    Args:
        source: the path of a photo, a video or a directory; a PIL image; an (H, W), (H, W, C) or
            (N, H, W, C) array; a (C, H, W) or (N, C, H, W) tensor; or a list of these. Values are
            uint8, uint16, or floats in [0, 1]. Channels are grey or colour, with or without alpha.
        output: where the result for a path goes; by default beside it, as `NAME-derained`.
        overwrite: replace existing results. An input is never replaced.
    """
    is_bundled = isinstance(model, str) and weights is None and model in get_bundled_weights()
    derainer = (_get_cached_derainer if is_bundled else Derainer)(
        model,
        weights=weights,
        device=device,
        precision=precision,
        strength=strength,
        scale=tuple(scale) if isinstance(scale, list) else scale,
        channel_order=channel_order,
    )
    return derain_source(derainer, source, output, overwrite)


# Files and modules can change between calls, so only bundled models are cached.
_get_cached_derainer: Callable[..., Derainer] = functools.lru_cache(maxsize=2)(Derainer)


def derain_source(
    derainer: Derainer, source: Any, output: str | os.PathLike[str] | None, overwrite: bool
) -> Any:
    """What calling a `Derainer` does."""
    if isinstance(source, str | os.PathLike):
        return derain_path(derainer, source, output, overwrite)
    if output is not None:
        raise DerainError(f"output applies to one path, but source is a {type(source).__name__}")
    if isinstance(source, list | tuple):
        if all(_is_single_image(item) for item in source):
            # Copies, so that a long list does not hold pinned memory.
            results = list(_derain_images(derainer, source, copy=True))
        else:
            results = [derain_source(derainer, item, None, overwrite) for item in source]
        return tuple(results) if isinstance(source, tuple) else results
    if _is_single_image(source):
        return next(_derain_images(derainer, [source]))
    batch: Any = torch.empty_like(source) if isinstance(source, Tensor) else np.empty_like(source)
    for index, result in enumerate(_derain_images(derainer, source)):
        batch[index] = result
    return batch


def _is_single_image(source: Any) -> bool:
    return (
        not isinstance(source, str | os.PathLike | list | tuple) and getattr(source, "ndim", 0) != 4
    )


def _derain_images(derainer: Derainer, sources: Iterable[Any], copy: bool = False) -> Iterator[Any]:
    decoded = (decode_image(source, derainer.channel_order) for source in sources)
    for cmyk, group in groupby(decoded, lambda image: image.cmyk):
        images, inputs = tee(group)
        results = derainer.process_frames((image.pixels for image in inputs), cmyk)
        for image, result in zip(images, results, strict=True):
            # The result for a rain-free image is the input, which the caller still owns.
            yield image.encode(
                result.pixels.clone() if copy or not result.scales else result.pixels
            )
