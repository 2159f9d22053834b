"""Writes a paired dataset from clean photos."""

from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from derainmodels.errors import DerainError
from derainmodels.io.files import find_files
from derainmodels.io.images import read_image_size, read_rgb, write_image
from derainmodels.synthesis.rain import add_rain

MAX_STREAK_SCALE = 16


def write_dataset(
    clean_source: Path,
    output_directory: Path,
    *,
    depth_source: Path | None = None,
    copy_count: int = 1,
    weather: str | None = None,
    streak_scale: float = 1.0,
    seed: int = 0,
) -> int:
    """Write input/, target/ and depth/ in `output_directory`, and return the number of pairs.

    The maps in `depth_source` have the names of their photos, and are bright where near.
    """
    if not 1 <= streak_scale <= MAX_STREAK_SCALE:
        raise DerainError(f"streak scale must be from 1 to {MAX_STREAK_SCALE}, not {streak_scale}")
    photo_paths = _index_by_stem(clean_source)
    depth_paths = _index_by_stem(depth_source) if depth_source else {}
    if output_directory.exists() and any(output_directory.iterdir()):
        raise DerainError(f"{output_directory}: is not empty")
    for stem, path in photo_paths.items():
        size = read_image_size(path)
        if depth_source and (stem not in depth_paths or read_image_size(depth_paths[stem]) != size):
            raise DerainError(f"{path}: has no depth map of its name and size in {depth_source}")
    for index, (stem, path) in enumerate(tqdm(photo_paths.items(), unit="photo", disable=None)):
        image = read_rgb(path).contiguous()
        depth = read_rgb(depth_paths[stem])[:1] if depth_source else None
        for copy_index in range(copy_count):
            rng = np.random.default_rng([seed, index, copy_index])
            scene = add_rain(image, rng, weather=weather, depth=depth, streak_scale=streak_scale)
            name = f"{stem}-{copy_index + 1}.png" if copy_count > 1 else f"{stem}.png"
            write_image(output_directory / "input" / name, scene.rainy)
            write_image(output_directory / "target" / name, scene.clean)
            depth_map = scene.depth if depth is None else depth
            write_image(output_directory / "depth" / name, depth_map, torch.uint16)
    return len(photo_paths) * copy_count


def _index_by_stem(source: Path) -> dict[str, Path]:
    """The images in `source`, keyed by their relative path without its suffix."""
    root, paths = (source.parent, [source]) if source.is_file() else (source, find_files(source))
    if not paths:
        raise DerainError(f"{source}: contains no images")
    paths_by_stem: dict[str, Path] = {}
    for path in paths:
        other = paths_by_stem.setdefault(path.relative_to(root).with_suffix("").as_posix(), path)
        if other != path:
            raise DerainError(f"{other} and {path} differ only in their suffix")
    return paths_by_stem
