"""Scores each method on each dataset."""

import heapq
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import NamedTuple

from torch import Tensor
from tqdm import tqdm

from derainmodels import metrics
from derainmodels.data.image_pairs import Pair
from derainmodels.errors import DerainError
from derainmodels.evaluation.methods import Dataset, Method, read_pixels
from derainmodels.io.pixel_formats import from_unit_range, to_unit_range

#: One image's score under each metric.
type Scores = dict[str, float]

METRICS = {"psnr": metrics.psnr, "ssim": metrics.ssim, "vif": metrics.vif}


@dataclass
class Result:
    """The scores of one method on one dataset."""

    scores: dict[str, Scores] = field(default_factory=dict)
    seconds: list[float] = field(default_factory=list)

    @property
    def means(self) -> Scores:
        return {metric: fmean(row[metric] for row in self.scores.values()) for metric in METRICS}

    @property
    def seconds_per_image(self) -> float | None:
        """The median, which leaves out warm-up."""
        return median(self.seconds) if self.seconds else None


class Example(NamedTuple):
    """One pair with every method's result, as (C, H, W) uint8."""

    name: str
    rainy: Tensor
    clean: Tensor
    results: dict[Method, Tensor]


@dataclass(frozen=True)
class Comparison:
    datasets: Sequence[Dataset]
    methods: Sequence[Method]
    metric_protocol: str
    results: dict[tuple[Dataset, Method], Result] = field(default_factory=dict)
    #: The pairs with the lowest PSNR, worst first, and the pairs that were asked for by name.
    worst_examples: dict[Dataset, list[Example]] = field(default_factory=dict)
    named_examples: dict[Dataset, list[Example]] = field(default_factory=dict)

    @property
    def processing_methods(self) -> list[Method]:
        """The methods other than the unprocessed input."""
        return [method for method in self.methods if type(method) is not Method]

    def get_protocol(self, method: Method | None = None) -> str:
        """Return how one method, or by default every method, was run and scored."""
        if method or len(self.methods) == 1:
            settings = [(method or self.methods[0]).settings]
        else:
            settings = [f"{x.name}: {x.settings}" for x in self.methods if x.settings]
        return "; ".join(filter(None, [self.metric_protocol, *settings]))

    def get_mean_psnr(self, dataset: Dataset, image_name: str) -> float:
        methods = self.processing_methods or self.methods
        return fmean(self.results[dataset, x].scores[image_name]["psnr"] for x in methods)

    def rank_images(self, dataset: Dataset) -> list[str]:
        """Return the images' names, worst first."""
        names = sorted(pair.name for pair in dataset.pairs)
        return sorted(names, key=lambda name: self.get_mean_psnr(dataset, name))


def compare_methods(
    datasets: Sequence[Dataset],
    methods: Sequence[Method],
    *,
    rgb: bool = False,
    worst_count: int = 0,
    example_pairs: Collection[Pair] = (),
) -> Comparison:
    """Images are kept only for each dataset's `worst_count` worst pairs, and `example_pairs`."""
    for dataset in datasets:
        for pair in dataset.pairs:
            pair.check_sizes()
    for method in methods:
        method.check_datasets(datasets)
    channels = "RGB" if rgb else "BT.601 studio-range luma, unrounded,"
    protocol = (
        f"{channels} of whole 8-bit images; 11x11 Gaussian SSIM; pixel-domain VIF; mean over images"
    )
    comparison = Comparison(datasets, methods, protocol)
    for dataset in datasets:
        comparison.results.update({(dataset, method): Result() for method in methods})
        comparison.named_examples[dataset] = []
        predictions = {method: method.predict(dataset) for method in methods}
        worst: list[tuple[float, str, Example]] = []
        for pair in tqdm(dataset.pairs, dataset.name, unit="image", delay=1, disable=None):
            clean, images = _quantize(pair.clean.read(read_pixels)), {}
            for method in methods:
                result = comparison.results[dataset, method]
                try:
                    pixels, seconds = next(predictions[method])
                    images[method] = _quantize(pixels)
                    result.scores[pair.name] = _score_image(images[method], clean, rgb)
                except DerainError as error:
                    raise DerainError(f"{method.name}: {pair.name}: {error}") from error
                if seconds is not None:
                    result.seconds.append(seconds)
            if worst_count or pair in example_pairs:
                example = Example(pair.name, _quantize(pair.rainy.read(read_pixels)), clean, images)
                entry = comparison.get_mean_psnr(dataset, pair.name), pair.name, example
                worst = heapq.nsmallest(worst_count, [*worst, entry])
                if pair in example_pairs:
                    comparison.named_examples[dataset].append(example)
        comparison.worst_examples[dataset] = [example for *_, example in worst]
    return comparison


def _quantize(pixels: Tensor) -> Tensor:
    return from_unit_range(to_unit_range(pixels))


def _score_image(result: Tensor, clean: Tensor, rgb: bool) -> Scores:
    if result.shape[1:] != clean.shape[1:]:
        sizes = [f"{x.shape[2]}×{x.shape[1]}" for x in (result, clean)]
        raise DerainError("its result is {}, but its clean image is {}".format(*sizes))
    result, clean = result[None].double() / 255, clean[None].double() / 255
    if result.shape[1] > clean.shape[1]:
        # A grey image that a tool saved as RGB: full-range luma gives back its levels.
        result = (255 * metrics.luma(result) - 16) / 219
    result = result.expand_as(clean)
    images = (result, clean) if rgb else (metrics.luma(result), metrics.luma(clean))
    return {name: metric(*images).item() for name, metric in METRICS.items()}
