"""A teacher model's results on unlabeled images, stored with the run."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

import derainops
from derainmodels.data.image_pairs import ImageSource, Pair
from derainmodels.data.video_frames import CLIP_LENGTH, MAX_FRAME_COUNT
from derainmodels.inference.derainer import Derainer
from derainmodels.inference.temporal import derain_clip
from derainmodels.io.images import write_image
from derainmodels.models.registry import ModelReference
from derainmodels.runtime.executor import Executor

_GPU_SIZE_MULTIPLE = 128
_WRITER_THREADS = 4


@dataclass(frozen=True)
class PseudoLabels:
    """Unlabeled images, each paired with the file of its label."""

    photos: Sequence[Pair] = ()
    #: Runs of consecutive frames, whose labels also use the neighboring frames.
    clips: Sequence[Sequence[Pair]] = ()

    @property
    def frames(self) -> list[Pair]:
        return [pair for clip in self.clips for pair in clip]

    @property
    def pairs(self) -> list[Pair]:
        return [*self.photos, *self.frames]


def subsample_evenly[T](items: Sequence[T], max_count: int = MAX_FRAME_COUNT) -> Sequence[T]:
    return items[:: max(1, -(-len(items) // max_count))]


def plan_pseudo_labels(
    unlabeled: Sequence[ImageSource], clips: Sequence[Sequence[ImageSource]], directory: Path
) -> PseudoLabels:
    """Select the images to label, and name their files. `clips` are runs within `unlabeled`."""
    frames = {frame for clip in clips for frame in clip}
    photos = subsample_evenly([image for image in unlabeled if image not in frames])
    if len(frames) > MAX_FRAME_COUNT:
        parts = [part for clip in clips for part in itertools.batched(clip, CLIP_LENGTH)]
        clips = subsample_evenly(parts, MAX_FRAME_COUNT // CLIP_LENGTH)
    paths = (directory / f"{index:05}.png" for index in itertools.count())

    def pair_images(images: Sequence[ImageSource]) -> list[Pair]:
        return [Pair(image.path.name, image, ImageSource(next(paths))) for image in images]

    return PseudoLabels(pair_images(photos), [pair_images(clip) for clip in clips])


def generate_pseudo_labels(
    labels: PseudoLabels, teacher: ModelReference, device: torch.device
) -> None:
    """Write the file of each label."""
    derainer = Derainer(teacher, device=device, precision="float32", scale=1)
    # Each image runs once, so on a GPU, compiling kernels or capturing graphs would not pay off.
    derainer.executor = Executor(device)
    writes: deque[Future[None]] = deque()
    with (
        derainops.backend("reference") if device.type == "cuda" else nullcontext(),
        ThreadPoolExecutor(_WRITER_THREADS) as pool,
    ):
        pairs = tqdm(labels.pairs, "pseudo-labeling", delay=3, disable=None)
        for pair, label in zip(pairs, _compute_labels(labels, derainer, device), strict=True):
            writes.append(pool.submit(write_image, pair.clean.path, label))
            if len(writes) > _WRITER_THREADS:
                writes.popleft().result()
        for write in writes:
            write.result()


def _compute_labels(
    labels: PseudoLabels, derainer: Derainer, device: torch.device
) -> Iterator[Tensor]:
    # cuDNN plans its convolutions again for each new size, so padding saves time there.
    multiple = _GPU_SIZE_MULTIPLE if device.type == "cuda" else 1
    for pair in labels.photos:
        image = pair.rainy.read()
        height, width = image.shape[1:]
        padded = F.pad(image, (0, -width % multiple, 0, -height % multiple), mode="replicate")
        yield derainer.process_pixels(padded).pixels[:, :height, :width]
    for clip in labels.clips:
        yield from derain_clip(derainer, (pair.rainy.read() for pair in clip))
