"""Finds, checks and fingerprints the images of a run."""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from derainmodels.data.image_pairs import ImageSource, Pair, Side
from derainmodels.data.layouts import find_pairs
from derainmodels.data.parallel import map_in_threads
from derainmodels.data.splits import compute_thumbnail
from derainmodels.data.training_dataset import read_stored_pixels
from derainmodels.data.video_frames import CLIP_LENGTH, extract_frames
from derainmodels.errors import DerainError
from derainmodels.io.files import (
    PHOTO_SUFFIXES,
    VIDEO_SUFFIXES,
    find_files,
    is_video,
    sort_naturally,
)
from derainmodels.training.recipe import Recipe


@dataclass(frozen=True)
class DataSources:
    """The paths that `train_model` describes."""

    data: Path | None = None
    clean: Path | None = None
    rainy_side: Side | None = None
    backgrounds: Sequence[Path] = ()
    unlabeled: Path | None = None


@dataclass(frozen=True)
class SourceImages:
    pairs: list[Pair]
    backgrounds: list[ImageSource]
    unlabeled: list[ImageSource]
    thumbnails: dict[ImageSource, Tensor]
    #: A digest of the files' contents for each of the three lists, independent of their paths.
    fingerprints: dict[str, str]


def collect_images(recipe: Recipe, sources: DataSources, frame_directory: Path) -> SourceImages:
    """Decode every image once, so that a damaged one is reported before the first step.

    Video frames are written to `frame_directory`, which must outlive the result.
    """
    _check_sources(recipe, sources)
    pairs = []
    if sources.data:
        pairs = find_pairs(sources.data, "train", sources.rainy_side, clean_directory=sources.clean)
    map_in_threads(Pair.check_sizes, pairs, "checking pairs")
    background_files = [path for root in sources.backgrounds for path in _list_files(root)]
    unlabeled_files = sort_naturally(_list_files(sources.unlabeled)) if sources.unlabeled else []
    backgrounds = _list_images(background_files, frame_directory / "backgrounds", clip_length=1)
    clip_length = CLIP_LENGTH if recipe.data.temporal_labels else 1
    unlabeled = _list_images(unlabeled_files, frame_directory / "unlabeled", clip_length)

    pair_images = [x for pair in pairs for x in (pair.rainy, pair.clean, pair.depth) if x]
    images = list(dict.fromkeys([*pair_images, *backgrounds, *unlabeled]))
    # The two halves of a side-by-side file are adjacent, and so usually share one decoding.
    decode = functools.lru_cache(maxsize=16)(read_stored_pixels)
    thumbnails = map_in_threads(
        lambda image: compute_thumbnail(image.read(decode)), images, "reading images"
    )
    fingerprints = {
        "pairs": _compute_fingerprint(pair_images),
        "backgrounds": _compute_fingerprint(list(map(ImageSource, background_files))),
        "unlabeled images": _compute_fingerprint(list(map(ImageSource, unlabeled_files))),
    }
    return SourceImages(
        pairs, backgrounds, unlabeled, dict(zip(images, thumbnails, strict=True)), fingerprints
    )


def _check_sources(recipe: Recipe, sources: DataSources) -> None:
    settings = recipe.data
    if sources.clean and not sources.data:
        raise DerainError("`clean` needs `data`, the directory of the rainy images")
    if sources.backgrounds and not settings.uses_backgrounds:
        raise DerainError("`backgrounds` would be unused: the recipe's data.synthetic is 0")
    if not (sources.data or sources.backgrounds):
        alternative = " or `backgrounds`" if settings.uses_backgrounds else ""
        if not (sources.unlabeled and recipe.uses_pseudo_labels):
            raise DerainError(f"nothing to train on: this recipe needs `data`{alternative}")
    if settings.pseudo_labeled and not sources.unlabeled:
        raise DerainError(f"data.taught = {settings.pseudo_labeled} needs `unlabeled` images")


def _list_files(root: Path) -> list[Path]:
    paths = [root] if root.is_file() else find_files(root, (*PHOTO_SUFFIXES, *VIDEO_SUFFIXES))
    if not paths:
        raise DerainError(f"{root}: contains no photos or videos")
    return paths


def _list_images(paths: list[Path], frame_directory: Path, clip_length: int) -> list[ImageSource]:
    images = [ImageSource(path) for path in paths if not is_video(path)]
    for index, video in enumerate(filter(is_video, paths)):
        images += extract_frames(video, frame_directory / str(index), clip_length)
    return images


def _compute_fingerprint(images: list[ImageSource]) -> str:
    def hash_image(image: ImageSource) -> bytes:
        with image.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest() + (image.side or "").encode()

    return hashlib.sha256(b"".join(map_in_threads(hash_image, images, "hashing"))).hexdigest()
