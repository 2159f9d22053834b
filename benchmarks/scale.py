"""The figures of docs/scale.md.

python -m benchmarks.scale enlarged Rain100L
python -m benchmarks.scale native Rain100L Rain100H Rain800/test_syn
python -m benchmarks.scale wide PHOTOS
python -m benchmarks.scale detection PHOTOS...
python -m benchmarks.scale speed
"""

import contextlib
import io
import tempfile
import time
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean, median

import numpy as np
import torch
from skimage import data
from torch import Tensor

from derainmodels import Derainer
from derainmodels.cli.main import main as run_command
from derainmodels.data.layouts import find_pairs
from derainmodels.filters import resample, scale_size
from derainmodels.io.files import find_files
from derainmodels.io.images import read_rgb, write_image
from derainmodels.io.pixel_formats import from_unit_range
from derainmodels.metrics import luma, psnr
from derainmodels.synthesis import add_rain
from derainmodels.synthesis.streaks import StreakLayer

MOSAIC_TILE = 512


def enlarge(image: Tensor, factor: float) -> Tensor:
    """RGB in [0, 1] as uint8 pixels, `factor` times larger."""
    return from_unit_range(resample(image, scale_size(image.shape[1:], factor)))


def measure_psnr(result: Tensor, clean: Tensor) -> float:
    return psnr(luma(result[None] / 255), luma(clean[None] / 255)).item()


def measure_gain(derainer: Derainer, rainy: Tensor, clean: Tensor) -> tuple[float, tuple]:
    result = derainer.process_pixels(rainy)
    return measure_psnr(result.pixels, clean) - measure_psnr(rainy, clean), result.scales


def print_gains(label: str, results: Sequence[tuple[float, tuple]]) -> None:
    gains, scales = zip(*results, strict=True)
    print(f"{label}: mean gain {fmean(gains):.2f} dB, min {min(gains):.2f}", end="; ")
    print(f"scales {dict(Counter(scales).most_common(6))}", flush=True)


def create_mosaic(photos: Sequence[Tensor], row_count: int, column_count: int) -> Tensor:
    """A large photo that is sharp at full resolution."""
    tiles = [
        photos[index % len(photos)][:, :MOSAIC_TILE, :MOSAIC_TILE]
        for index in range(row_count * column_count)
    ]
    rows = [torch.cat(tiles[i : i + column_count], 2) for i in range(0, len(tiles), column_count)]
    return torch.cat(rows, 1)


def report_enlarged(directory: Path, stride: int) -> None:
    derainer = Derainer()
    pairs = [(x.rainy.read(), x.clean.read()) for x in find_pairs(directory, "test")[::stride]]
    for factor in (1, 2, 3, 4, 6, 8):
        gains = [measure_gain(derainer, *(enlarge(x, factor) for x in pair)) for pair in pairs]
        print_gains(f"{len(pairs)} pairs enlarged {factor}×", gains)


def report_native(directory: Path, stride: int) -> None:
    automatic, bare = Derainer(), Derainer(scale=1)
    pairs, total_change, scales = find_pairs(directory, "test")[::stride], 0.0, Counter()
    for pair in pairs:
        rainy, clean = (from_unit_range(x.read()) for x in (pair.rainy, pair.clean))
        scales[selected := automatic.select_scales(rainy)] += 1
        if selected != (1,):
            total_change += measure_gain(automatic, rainy, clean)[0]
            total_change -= measure_gain(bare, rainy, clean)[0]
    print(f"{directory}: {total_change / len(pairs):+.3f} dB against scale 1; {dict(scales)}")


def report_wide(directory: Path, stride: int) -> None:
    photos = [x for x in map(read_rgb, find_files(directory)) if min(x.shape[1:]) >= MOSAIC_TILE]
    derainer = Derainer()
    for width in (1, 2, 3, 4, 6):
        showers, distinct = [], []
        for seed in range(0, 8, stride):
            clean = create_mosaic(photos[8 * seed % len(photos) :], 2, 4)
            rng = np.random.default_rng(seed)
            scene = add_rain(clean, rng, weather="shower", streak_scale=width)
            showers.append(measure_gain(derainer, *map(from_unit_range, scene[:2])))
            layer = StreakLayer(0.12, 30 * width, 0.6 * width, 0.4, angle=rng.normal(0, 0.2))
            rainy = (clean + layer.render(rng, clean.shape[1:])).clamp(0, 1)
            distinct.append(measure_gain(derainer, from_unit_range(rainy), from_unit_range(clean)))
        print_gains(f"showers {width}× wide, faint ones included", showers)
        print_gains(f"distinct streaks {width}× wide", distinct)


def report_detection(directory: Path, stride: int) -> None:
    derainer, paths = Derainer(), find_files(directory)[::stride]
    for factor in (1, 3):
        changed = {}
        for path in paths:
            pixels = enlarge(read_rgb(path), factor)
            if (result := derainer.process_pixels(pixels)).scales:
                changed[path.name] = round(measure_psnr(result.pixels, pixels), 1)
        print(f"{directory} at {factor}×: {len(changed)} of {len(paths)} processed", end="; ")
        print(f"lowest PSNR {sorted(changed.items(), key=lambda x: x[1])[:5]}", flush=True)


def measure_time(function: Callable[[], object], count: int, clock: Callable[[], float]) -> float:
    durations = []
    for _ in range(count):
        start = clock()
        function()
        durations.append(clock() - start)
    return median(durations)


def report_speed(clock: Callable[[], float]) -> None:
    photo = torch.from_numpy(data.coffee()).permute(2, 0, 1) / 255
    small = add_rain(photo[:, :320, :480], np.random.default_rng(0), weather="shower").rainy
    pixels, derainer = from_unit_range(small), Derainer(scale=1)
    network = measure_time(lambda: derainer.process_pixels(pixels), 11, clock)
    automatic = Derainer()
    decision = measure_time(lambda: automatic.select_scales(pixels), 11, clock)
    print(f"480×320: decision {decision * 1e3:.1f} ms, {decision / network:.0%} of scale 1")

    large = resample(photo, (3000, 4000)).clamp(0, 1)
    wide = add_rain(large, np.random.default_rng(0), weather="shower", streak_scale=4).rainy
    with tempfile.TemporaryDirectory() as directory:

        def time_command(name: str, *options: str) -> float:
            arguments = ["run", f"{directory}/{name}", "-o", f"{directory}/out.jpg", "--overwrite"]
            with contextlib.redirect_stdout(io.StringIO()):
                return measure_time(lambda: run_command([*arguments, *options]), 1, clock)

        for name, image in {"small.jpg": small, "wide.jpg": wide, "dry.jpg": large}.items():
            write_image(Path(directory, name), image)
        time_command("small.jpg")  # Imports are start-up cost.
        baseline = time_command("wide.jpg", "--scale", "1")
        print(f"12 megapixels at scale 1: {baseline:.2f} s")
        for name in ("wide.jpg", "dry.jpg"):
            seconds = time_command(name)
            print(f"{name} by default: {seconds:.2f} s, {seconds / baseline:.0%} of scale 1")


def main() -> None:
    reports = {
        "enlarged": report_enlarged,
        "native": report_native,
        "wide": report_wide,
        "detection": report_detection,
    }
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("report", choices=[*reports, "speed"])
    parser.add_argument("directories", type=Path, nargs="*")
    parser.add_argument("--stride", type=int, default=1, help="use every Nth image")
    parser.add_argument("--cpu-time", action="store_true", help="in place of wall-clock time")
    options = parser.parse_args()
    if options.report == "speed":
        report_speed(time.process_time if options.cpu_time else time.perf_counter)
    for directory in options.directories:
        reports[options.report](directory, options.stride)


if __name__ == "__main__":
    main()
