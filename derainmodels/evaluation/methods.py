"""What can be scored: a model, the unprocessed input, or another tool's results."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

from torch import Tensor

from derainmodels.data.image_pairs import Pair
from derainmodels.errors import DerainError
from derainmodels.inference.derainer import Derainer
from derainmodels.inference.temporal import derain_clip
from derainmodels.io.files import find_files
from derainmodels.io.images import read_photo
from derainmodels.io.pixel_formats import to_rgb
from derainmodels.models.complexity import count_flops, count_parameters


@dataclass(frozen=True, eq=False)
class Dataset:
    name: str
    path: Path
    pairs: Sequence[Pair]


class Prediction(NamedTuple):
    #: (C, H, W) stored pixels.
    pixels: Tensor
    #: The time that computing them took, without reading files; None if it is unknown.
    seconds: float | None = None


def read_pixels(path: Path) -> Tensor:
    """Return an image's grey or RGB samples, without alpha."""
    photo = read_photo(path)
    if photo.cmyk:
        return to_rgb(photo.pixels, cmyk=True)
    return photo.pixels[: 3 if len(photo.pixels) >= 3 else 1]


class Method:
    """The unprocessed input, and the base class of the other methods."""

    #: What the method adds to the protocol.
    settings = ""

    def __init__(self, name: str) -> None:
        self.name = name

    def check_datasets(self, datasets: Sequence[Dataset]) -> None:
        """Raise if `predict` could not cover `datasets`, before any time is spent."""

    def predict(self, dataset: Dataset) -> Iterator[Prediction]:
        """Yield the result for each pair in turn."""
        return (Prediction(pair.rainy.read(read_pixels)) for pair in dataset.pairs)

    def measure_complexity(self) -> tuple[int | None, int | None]:
        """Return the counts of parameters and FLOPs, where they are known."""
        return None, None


class ModelMethod(Method):
    """What `derain run` would write. With a `lookahead`, each directory of frames is a clip."""

    def __init__(self, name: str, derainer: Derainer, lookahead: int | None = None) -> None:
        super().__init__(name)
        self._derainer, self._lookahead = derainer, lookahead
        scale = derainer.scale
        self.settings = "scale " + (scale if scale == "auto" else ",".join(f"{x:g}" for x in scale))
        if lookahead is not None:
            self.settings += f"; temporal stage with lookahead {lookahead}"

    def predict(self, dataset: Dataset) -> Iterator[Prediction]:
        read_seconds = 0.0

        def read_inputs(pairs: Iterable[Pair]) -> Iterator[Tensor]:
            nonlocal read_seconds
            for pair in pairs:
                start = perf_counter()
                pixels = pair.rainy.read(read_pixels)
                read_seconds += perf_counter() - start
                yield pixels

        for _, pairs in groupby(dataset.pairs, lambda pair: pair.rainy.path.parent):
            start = perf_counter() - read_seconds
            for pixels in self._process(read_inputs(pairs)):
                yield Prediction(pixels, perf_counter() - read_seconds - start)
                start = perf_counter() - read_seconds

    def _process(self, inputs: Iterator[Tensor]) -> Iterator[Tensor]:
        if self._lookahead is None:
            return (self._derainer.process_pixels(pixels).pixels for pixels in inputs)
        return derain_clip(self._derainer, inputs, lookahead=self._lookahead)

    def measure_complexity(self) -> tuple[int | None, int | None]:
        model = self._derainer.model
        return count_parameters(model), count_flops(model, self._derainer.spec)


class ResultsMethod(Method):
    """A directory of results, each named after its rainy image or else after its clean one."""

    def __init__(self, name: str, directory: Path) -> None:
        super().__init__(name)
        self._directory = directory
        self._paths: dict[Dataset, list[Path]] = {}

    def check_datasets(self, datasets: Sequence[Dataset]) -> None:
        owners: dict[Path, Pair] = {}
        for dataset in datasets:
            self._paths[dataset] = self._find_results(dataset)
            for pair, path in zip(dataset.pairs, self._paths[dataset], strict=True):
                if (owner := owners.setdefault(path, pair)) != pair:
                    raise DerainError(
                        f"{path} matches both {owner.rainy.path} and {pair.rainy.path}; give each "
                        "its own result, in a subdirectory named after its dataset"
                    )

    def predict(self, dataset: Dataset) -> Iterator[Prediction]:
        return (Prediction(read_pixels(path)) for path in self._paths[dataset])

    def _find_results(self, dataset: Dataset) -> list[Path]:
        candidates = self._directory / dataset.name, self._directory / dataset.path.parent.name
        directory = next((x for x in candidates if x.is_dir()), self._directory)
        paths_by_stem = defaultdict(list)
        for path in find_files(directory):
            paths_by_stem[path.stem].append(path)

        def find_result(pair: Pair) -> Path:
            paths = paths_by_stem[pair.rainy.path.stem] or paths_by_stem[pair.clean.path.stem]
            if len(paths) > 1:
                # The same name in several directories: the parent directories must agree too.
                parent = f"/{Path(pair.name).parent.as_posix()}"
                paths = [
                    path
                    for path in paths
                    if parent.endswith(f"/{path.parent.relative_to(directory).as_posix()}")
                ] or paths
            if not paths:
                raise DerainError(f"{pair.name}: has no result in {directory}")
            if len(paths) > 1:
                raise DerainError(
                    f"{pair.name}: both {paths[0]} and {paths[1]} match as its result"
                )
            return paths[0]

        return [find_result(pair) for pair in dataset.pairs]
