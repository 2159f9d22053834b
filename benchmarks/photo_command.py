"""Times `derain run` on a 12-megapixel JPEG, file to file and start-up aside.

python -m benchmarks.photo_command [RAIN_FREE_PHOTO]

The photo, by default scikit-image's cup of coffee, is resized to 4000×3000.
"""

import contextlib
import io
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from torch.nn import functional

from derainmodels.cli.main import main
from derainmodels.io.images import read_rgb, write_image
from derainmodels.synthesis import add_rain
from tests.samples import load_photo


def measure_run(source: Path, *options: str) -> tuple[float, float, str]:
    """Return the wall-clock seconds, the CPU seconds and the command's summary."""
    arguments = ["run", str(source), "-o", str(source.with_stem("out")), "--overwrite", *options]
    start, cpu_start = time.perf_counter(), time.process_time()
    with contextlib.redirect_stdout(io.StringIO()) as summary:
        main(arguments)
    return time.perf_counter() - start, time.process_time() - cpu_start, summary.getvalue().strip()


def run_benchmark(directory: Path) -> None:
    photo = read_rgb(Path(sys.argv[1])) if sys.argv[1:] else load_photo(400, 600)
    clean = functional.interpolate(photo[None], (3000, 4000), mode="bicubic")[0].clamp(0, 1)
    rainy = add_rain(clean, np.random.default_rng(0), weather="shower", streak_scale=6).rainy
    for name, image in (("small", rainy[:, :512, :512]), ("dry", clean), ("rainy", rainy)):
        write_image(directory / f"{name}.jpg", image)
    measure_run(directory / "small.jpg")  # Imports, and the first call of each kernel.
    baseline = None
    for label, name, options in (
        ("wide streaks, --scale 1", "rainy", ("--scale", "1")),
        ("wide streaks", "rainy", ()),
        ("rain-free", "dry", ()),
    ):
        seconds, cpu_seconds, summary = measure_run(directory / f"{name}.jpg", *options)
        baseline = baseline or seconds
        print(f"{label:24} {seconds:5.2f} s ({seconds / baseline:4.0%}), ", end="")
        print(f"{cpu_seconds:5.2f} CPU s: {summary}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_benchmark(Path(temporary_directory))
