"""The comparison figure that papers print: a row per image, a column per method, with insets."""

from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

from derainmodels.evaluation.escaping import escape_unprintable
from derainmodels.evaluation.evaluator import Comparison, Example
from derainmodels.io.files import write_atomically

_PANEL_INCHES, _TITLE_INCHES, _DPI = 2.4, 0.42, 200
# An inset's source and displayed sides, as shares of the image's shorter side.
_SOURCE_SHARE, _INSET_SHARE = 0.15, 0.48
_COLOR = "red"


def write_figure(comparison: Comparison, path: Path) -> None:
    """Draw `comparison.named_examples`, in the format that the suffix of `path` names."""
    rows = [(x, y) for x, examples in comparison.named_examples.items() for y in examples]
    methods = comparison.processing_methods
    heights = [_PANEL_INCHES * x.clean.shape[1] / x.clean.shape[2] for _, x in rows]
    size = _PANEL_INCHES * (len(methods) + 2) + 0.3, sum(heights) + _TITLE_INCHES * len(rows)
    figure = Figure(size, _DPI, layout="compressed")
    grid = figure.subplots(len(rows), len(methods) + 2, squeeze=False, height_ratios=heights)
    for row, (dataset, example) in zip(grid, rows, strict=True):
        panels = [("Input", example.rainy)]
        for method in methods:
            scores = comparison.results[dataset, method].scores[example.name]
            title = (
                f"{escape_unprintable(method.name)}\n{scores['psnr']:.2f} / {scores['ssim']:.4f}"
            )
            panels.append((title, example.results[method]))
        panels.append(("Ground truth", example.clean))
        region = select_inset_region(example)
        for axes, (title, image) in zip(row, panels, strict=True):
            _draw_panel(axes, image, *region)
            axes.set_title(title, fontsize=8, pad=3, parse_math=False)
        row[0].set_ylabel(escape_unprintable(dataset.name), fontsize=8, parse_math=False)
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format=path.suffix[1:].lower())


def select_inset_region(example: Example) -> tuple[int, int, int]:
    """Return the top, left and side of the square with the most error, over input and results."""
    clean = example.clean.float().mean(0)
    images = example.rainy, *example.results.values()
    errors = [(image.float().mean(0) - clean).square() for image in images]
    # Each image counts equally, however good it is overall.
    error = torch.stack([x / x.mean().clamp_min(1) for x in errors]).mean(0, keepdim=True)
    side = round(_SOURCE_SHARE * min(clean.shape))
    stride = max(side // 4, 1)
    means = F.avg_pool2d(error, side, stride)[0]
    row, column = divmod(int(means.argmax()), means.shape[1])
    return row * stride, column * stride, side


def _draw_panel(axes: Axes, image: Tensor, top: int, left: int, side: int) -> None:
    pixels = image.expand(3, -1, -1).permute(1, 2, 0).numpy()
    height, width = pixels.shape[:2]
    axes.imshow(pixels)
    corner = left - 0.5, top - 0.5
    axes.add_patch(Rectangle(corner, side, side, fill=False, color=_COLOR, linewidth=0.8))
    inset_width, inset_height = (_INSET_SHARE * min(height, width) / x for x in (width, height))
    # The inset takes the bottom corner that is farther from its source.
    inset_left = 0 if left + side / 2 > width / 2 else 1 - inset_width
    inset = axes.inset_axes((inset_left, 0, inset_width, inset_height), xticks=[], yticks=[])
    inset.imshow(pixels[top : top + side, left : left + side], interpolation="nearest")
    inset.spines[:].set(color=_COLOR, linewidth=1)
    axes.set(xticks=[], yticks=[], frame_on=False)
