"""Recognizes dataset layouts and pairs their files by name.

Every image in a rainy or clean directory is paired or raises. Other images are named in a warning.
"""

import logging
import mimetypes
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from derainmodels.data.image_pairs import ImageSource, Pair, Side
from derainmodels.errors import DerainError
from derainmodels.io.files import PHOTO_SUFFIXES, find_files

type Purpose = Literal["train", "test"]
type _SceneKey = tuple[str, ...]

_log = logging.getLogger(__name__)

_RAINY_DIRECTORY = r"inputs?|rainy?(?:_images?)?|lq|degraded|real_world|.+_rain"
_CLEAN_DIRECTORY = (
    r"targets?|no[-_]?rain|clean|clear|hq|ground[-_ ]?truth|labels?|(?:.+_)?gt|leftImg8bit"
)
_DEPTH_DIRECTORY = r"depth(?:_rain)?"
_SPLIT_DIRECTORIES: dict[Purpose, tuple[str, ...]] = {
    "train": ("train", "training"),
    "test": ("test", "testing", "test_syn", "val", "validation"),
}
_RAINY_SIDES: dict[str, Side] = {"training": "right", "test_syn": "right", "train2018new": "left"}

_UNSUPPORTED_SUFFIXES = {
    suffix for suffix, kind in mimetypes.types_map.items() if kind.startswith("image/")
}.difference(PHOTO_SUFFIXES)

_ROLE = r"(?:no[-_]?rain|rainy?|clean|clear|gt|lq|hq|input|target|depth)"
_WITHOUT_ROLE = rf"(.*/)?(?:{_ROLE}[-_ ]?)?([^/]+?)(?:[-_ ]?{_ROLE}|x2)?"


@dataclass(frozen=True)
class _Naming:
    """Patterns for paths relative to their directory, less the suffix. Groups name the scene."""

    rainy: str
    clean: str
    depth: str | None = None
    #: Whether the set is published with clean images that have no rainy version.
    allows_unpaired_clean: bool = False
    ignores_case: bool = True


#: For separate rainy and clean directories, strictest first.
_NAMINGS = (
    _Naming(r"(.+)", r"(.+)", ignores_case=False),
    _Naming(r"(.+)", r"(.+)"),
    _Naming(rf"(?:X2/)?{_WITHOUT_ROLE}", _WITHOUT_ROLE),  # Rain200L and H, SPA-Data's test set
    _Naming(r"(.+)_\d+", r"(.+)"),  # Rain1400
    # SPA-Data's training set, which stores some images inside a directory with their name.
    _Naming(r".+/(\d+)-\d+_(\d+_\d+)(?:\.png/.+)?", r".+/(\d+)_(\d+_\d+)(?:\.png/.+)?"),
    _Naming(  # RainCityscapes
        r"(.+)_leftImg8bit_rain_.+",
        r"(.+)_leftImg8bit",
        r"(.+)_depth_rain",
        allows_unpaired_clean=True,
    ),
)
#: Rain100 and RainTrain, which keep clean images, and streak masks, in the dataset's root.
_FLAT_NAMING = _Naming(r"(?:rainy/)?rain-(\d+)", r"norain-(\d+)")
_FLAT_MASKS = r"(?:.+/)?rain(?:streak|region)-\d+"


@dataclass(frozen=True)
class _Listing:
    directory: Path
    paths: list[Path]

    def match_scenes(self, pattern: str, ignore_case: bool = True) -> dict[Path, _SceneKey]:
        scenes = {}
        for path in self.paths:
            stem = path.relative_to(self.directory).with_suffix("").as_posix()
            if match := _match(pattern, stem.lower() if ignore_case else stem):
                scenes[path] = match.groups("")
        return scenes

    def filter(self, pattern: str) -> "_Listing":
        return _Listing(self.directory, list(self.match_scenes(pattern)))


def find_pairs(
    root: Path,
    purpose: Purpose,
    rainy_side: Side | None = None,
    *,
    clean_directory: Path | None = None,
) -> list[Pair]:
    """Return the pairs of the dataset in `root`, sorted by the rainy image's path.

    Args:
        purpose: selects the split, if `root` holds both a training and a test split.
        rainy_side: the rainy half, if each file holds a pair side by side.
        clean_directory: holds the clean images; `root` then holds the rainy ones.
    """
    if clean_directory is not None:
        if rainy_side is not None:
            raise DerainError("a clean directory and a rainy side cannot both be given")
        rainy = _list_images(root, exclude=clean_directory)
        return _pair_by_name(root, _NAMINGS, rainy, _list_images(clean_directory, exclude=root))
    root = _select_split(root, purpose)
    if rainy_side is None and (pairs := _pair_subdirectories(root, purpose)):
        return pairs
    images = _list_images(root)
    if rainy_side is None and (rainy := images.filter(_FLAT_NAMING.rainy)).paths:
        clean = images.filter(_FLAT_NAMING.clean)
        used = {*rainy.paths, *clean.paths, *images.filter(_FLAT_MASKS).paths}
        _warn_unused(root, [path for path in images.paths if path not in used])
        return _pair_by_name(root, [_FLAT_NAMING], rainy, clean)
    return _pair_halves(images, rainy_side)


def _match(pattern: str, name: str) -> re.Match[str] | None:
    return re.fullmatch(pattern, name, re.IGNORECASE | re.DOTALL)


def _list_images(directory: Path, exclude: Path | None = None) -> _Listing:
    paths = find_files(directory, {*PHOTO_SUFFIXES, *_UNSUPPORTED_SUFFIXES})
    _warn_unused(directory, [x for x in paths if x.suffix.lower() in _UNSUPPORTED_SUFFIXES])
    paths = [path for path in paths if path.suffix.lower() in PHOTO_SUFFIXES]
    if exclude is not None and directory.resolve() in exclude.resolve().parents:
        nested = directory / exclude.resolve().relative_to(directory.resolve())
        paths = [path for path in paths if not path.is_relative_to(nested)]
    if not paths:
        raise DerainError(f"{directory}: holds no images")
    return _Listing(directory, paths)


def _list_subdirectories(root: Path) -> list[Path]:
    return sorted(path for path in root.glob("[!.]*") if path.is_dir())


def _select_split(root: Path, purpose: Purpose) -> Path:
    """Return the subdirectory for `purpose` if `root` holds both splits, or else `root`."""
    subdirectories = {path.name.lower(): path for path in _list_subdirectories(root)}
    splits = {
        key: next((subdirectories[name] for name in names if name in subdirectories), None)
        for key, names in _SPLIT_DIRECTORIES.items()
    }
    split = splits[purpose]
    if split is None or None in splits.values():
        return root
    _log.info("%s: using the split %s", root, split.name)
    return split


def _pair_subdirectories(root: Path, purpose: Purpose) -> list[Pair]:
    """Pair a rainy subdirectory with a clean one. Return [] if either is missing."""
    remaining, roles = _list_subdirectories(root), []
    if {"input", "target"} <= {path.name for path in remaining}:
        remaining = [path for path in remaining if path.name in ("input", "target", "depth")]
    # Rainy comes last: its pattern also matches no_rain and depth_rain.
    for pattern in (_DEPTH_DIRECTORY, _CLEAN_DIRECTORY, _RAINY_DIRECTORY):
        roles.append([path for path in remaining if _match(pattern, path.name)])
        remaining = [path for path in remaining if path not in roles[-1]]
    if not all(roles[1:]):
        return []
    for candidates in roles:
        if len(candidates) > 1:
            raise DerainError(
                f"{root}: cannot choose between {candidates[0].name} and {candidates[1].name}; "
                "give the rainy and the clean directory explicitly"
            )
    used = [path for candidates in roles for path in candidates]
    _warn_unused(root, [x for x in find_files(root) if not any(map(x.is_relative_to, used))])
    # RainCityscapes has its splits below the role directories, and no rainy version of `test`.
    split = _select_split(used[-1], purpose).relative_to(used[-1])
    *depth, clean, rainy = (_list_images(path / split) for path in used)
    return _pair_by_name(root, _NAMINGS, rainy, clean, *depth)


def _warn_unused(root: Path, paths: list[Path]) -> None:
    if paths:
        _log.warning(
            "%s: ignoring %d images that are unpaired or unsupported, such as %s",
            root,
            len(paths),
            paths[0],
        )


def _pair_by_name(
    root: Path,
    namings: Iterable[_Naming],
    rainy: _Listing,
    clean: _Listing,
    depth: _Listing | None = None,
) -> list[Pair]:
    """Pair by the first naming that fits every file, or report the closest one's first error."""
    attempts = []
    for naming in namings:
        scenes = rainy.match_scenes(naming.rainy, naming.ignores_case)
        clean_images = _group_by_scene(clean.match_scenes(naming.clean, naming.ignores_case))
        errors = list(_find_unpaired(rainy, scenes, clean_images, "clean image"))
        if depth:
            depth_pattern = naming.depth or naming.clean
            depth_maps = _group_by_scene(depth.match_scenes(depth_pattern, naming.ignores_case))
            errors += _find_unpaired(rainy, scenes, depth_maps, "depth map")
        if not naming.allows_unpaired_clean:
            paired = {path for scene in scenes.values() for path in clean_images.get(scene, [])}
            errors += [f"{path}: has no rainy image" for path in clean.paths if path not in paired]
        if not errors:
            return [
                Pair(
                    path.relative_to(root).as_posix(),
                    ImageSource(path),
                    ImageSource(clean_images[scene][0]),
                    ImageSource(depth_maps[scene][0]) if depth else None,
                )
                for path, scene in scenes.items()
            ]
        attempts.append((-sum(scene in clean_images for scene in scenes.values()), errors[0]))
    raise DerainError(min(attempts, key=lambda attempt: attempt[0])[1])


def _group_by_scene(scenes: dict[Path, _SceneKey]) -> dict[_SceneKey, list[Path]]:
    groups: dict[_SceneKey, list[Path]] = {}
    for path, scene in scenes.items():
        groups.setdefault(scene, []).append(path)
    return groups


def _find_unpaired(
    rainy: _Listing, scenes: dict[Path, _SceneKey], groups: dict[_SceneKey, list[Path]], role: str
) -> Iterator[str]:
    for path in rainy.paths:
        matches = groups.get(scenes.get(path, ()), [])
        if not matches:
            yield f"{path}: has no {role}"
        elif len(matches) > 1:
            yield f"{path}: both {matches[0]} and {matches[1]} match as its {role}"


def _pair_halves(images: _Listing, rainy_side: Side | None) -> list[Pair]:
    root = images.directory
    if rainy_side is None:
        sides = {_RAINY_SIDES.get(path.absolute().parent.name.lower()) for path in images.paths}
        rainy_side = sides.pop() if len(sides) == 1 else None
    if rainy_side is None:
        raise DerainError(
            f"{root}: unknown dataset layout. Put pairs in input/ and target/ under equal names, "
            "give the clean directory or, if each file holds a pair side by side, the rainy side"
        )
    _log.info("%s: the rainy image is the %s half", root, rainy_side)
    clean_side: Side = "left" if rainy_side == "right" else "right"
    return [
        Pair(
            path.relative_to(root).as_posix(),
            ImageSource(path, rainy_side),
            ImageSource(path, clean_side),
        )
        for path in images.paths
    ]
