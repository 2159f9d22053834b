"""The entry points of the temporal stage. They import OpenCV only when called."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from derainmodels.config import DEFAULT_MODEL
from derainmodels.errors import DerainError, require_extra
from derainmodels.inference.derainer import Derainer
from derainmodels.inference.image_types import decode_image
from derainmodels.models.registry import ModelReference

MAX_LOOKAHEAD = 2


def derain_frames(
    frames: Iterable[Any],
    model: ModelReference | Derainer = DEFAULT_MODEL,
    *,
    lookahead: int = MAX_LOOKAHEAD,
    **options: Any,
) -> Iterator[Any]:
    """Remove the rain from consecutive video frames, and yield one result of the same kind each.

    Memory does not grow with the number of frames, so `frames` may be a live source. Each frame
    is copied, so the source may reuse its buffer.

    Args:
        frames: (H, W) or (H, W, C) arrays, (C, H, W) tensors or PIL images, as `derain` takes.
        model: what `Derainer` takes as its model, or a `Derainer`.
        lookahead: how many later frames are read before a frame's result is yielded: 0, 1 or 2.
        options: further arguments of `Derainer`, such as `strength` or `channel_order`.
    """
    if isinstance(model, Derainer) and options:
        raise DerainError(f"{', '.join(options)} cannot be given with a Derainer as the model")
    derainer = model if isinstance(model, Derainer) else Derainer(model, **options)
    pending: deque[tuple[Callable[[Tensor], Any], torch.device]] = deque()

    def decode_frame(frame: Any) -> Tensor:
        image = decode_image(frame, derainer.channel_order)
        if image.cmyk:
            raise DerainError("video frames must be grey or RGB, not CMYK")
        pending.append((image.encode, image.pixels.device))
        return image.pixels.to("cpu", copy=True)

    def encode_frame(pixels: Tensor) -> Any:
        encode, device = pending.popleft()
        # A rain-free frame is still a neighbour of later ones, so the caller gets a copy.
        return encode(pixels.to(device, copy=True))

    return map(encode_frame, derain_clip(derainer, map(decode_frame, frames), lookahead=lookahead))


def derain_clip(
    derainer: Derainer, frames: Iterable[Tensor], *, lookahead: int = MAX_LOOKAHEAD
) -> Iterator[Tensor]:
    """`derain_frames` for (C, H, W) stored pixels on the CPU, which must not be overwritten.

    The result for a rain-free frame is the input tensor itself.
    """
    if not isinstance(lookahead, int) or not 0 <= lookahead <= MAX_LOOKAHEAD:
        raise DerainError(f"lookahead must be from 0 to {MAX_LOOKAHEAD}, not {lookahead!r}")
    with require_extra("video"):
        from derainmodels.inference.temporal.stage import TemporalStage
        from derainmodels.inference.temporal.windows import iterate_windows

    if derainer.strength == 0:
        return iter(frames)
    return map(TemporalStage(derainer).process_window, iterate_windows(frames, lookahead))
